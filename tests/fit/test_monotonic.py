"""``monotonic_cst`` holds even where the data contradicts it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from conftest import (
    compute_rmse,
    make_default_pipeline,
    make_nonlinear_data,
    make_plain_regressor,
    make_regressor,
    make_visits,
)
from scipy import sparse
from sklearn.model_selection import TimeSeriesSplit

from skmpg import make_mpg_pipeline, predict_quantiles

X, y = make_nonlinear_data()
MONOTONIC_CST = [1, -1, 0, 0]
SWEEP = np.concatenate([[-1e12, -999, -20], np.linspace(-5, 5, 60), [20, 1e12]])


def assert_monotonic(predict, rows, tolerance=1e-12):
    for column, direction in enumerate(MONOTONIC_CST[:2]):
        swept = rows.repeat(len(SWEEP), axis=0)
        swept[:, column] = np.tile(SWEEP, len(rows))
        curves = np.reshape(predict(swept), (len(rows), len(SWEEP), -1))
        steps = direction * np.diff(curves, axis=1)
        assert (steps >= -tolerance * (1 + np.abs(curves[:, 1:]))).all()


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (make_regressor(), y - X[:, 0] + X[:, 1]),
        (make_regressor(validation_split=TimeSeriesSplit(3)), y),
        pytest.param(
            make_regressor(loss="poisson", dropout=0.1),
            np.exp(np.column_stack([y, -y]) / 3),
            marks=pytest.mark.slow,
        ),
        (make_plain_regressor(), y),
    ],
)
def test_constraint_holds_for_any_row_despite_the_data(model, target):
    X_with_sentinels = X.copy()
    X_with_sentinels[::30, 0], X_with_sentinels[::20, 2] = -999, -999
    model.set_params(monotonic_cst=MONOTONIC_CST).fit(X_with_sentinels, target)
    rows = np.vstack([X_with_sentinels[:20], 10 * X[:10]])
    assert_monotonic(model.predict, rows)
    assert_monotonic(model.model_, rows, tolerance=1e-5)
    assert_monotonic(pickle.loads(pickle.dumps(model)).partial_fit(X, target).predict, rows)


@pytest.mark.slow
def test_constraint_barely_increases_rmse_on_a_monotonic_target():
    def make_data(n_rows, seed):
        X, _ = make_nonlinear_data(n_rows, seed)
        y = np.tanh(2 * X[:, 0]) * (1 + (X[:, 2] > 0)) - X[:, 1] ** 3 / 8 + np.sin(2 * X[:, 3])
        return X, y + 0.3 * np.random.default_rng([seed, 1]).normal(size=n_rows)

    X_test, y_test = make_data(2000, 1)
    unconstrained_rmse, constrained_rmse = (
        compute_rmse(
            make_regressor(monotonic_cst=monotonic_cst).fit(*make_data(600, 0)).predict(X_test),
            y_test,
        )
        for monotonic_cst in (None, MONOTONIC_CST)
    )
    assert constrained_rmse < 1.02 * unconstrained_rmse


@pytest.mark.slow
def test_constraint_holds_with_target_encoded_features():
    shop = sparse.csr_array((np.ones(300), (np.arange(300), np.arange(300) % 50)))
    wide = sparse.hstack([X[:, :3], shop]).toarray()
    model = make_regressor(monotonic_cst=MONOTONIC_CST[:2] + [0] * 51).fit(wide, y)
    assert_monotonic(model.predict, wide[:20])


def test_constraint_keys_are_dataframe_column_names():
    def make_frame(X):
        return pd.DataFrame(
            {"kind": np.where(X[:, 3] > 0, "a", "b"), "b": X[:, 1], "a": X[:, 0], "c": X[:, 2]}
        )

    pipe = make_mpg_pipeline(make_regressor(monotonic_cst={"a": 1, "b": -1})).fit(make_frame(X), y)
    assert_monotonic(lambda rows: pipe.predict(make_frame(rows)), X[:10])
    with pytest.raises(ValueError, match="'kind'"):
        make_mpg_pipeline(make_regressor(monotonic_cst={"kind": 1})).fit(make_frame(X), y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monotonic_cst": [1, 0]}, "2 values.*4 inputs"),
        ({"monotonic_cst": [2, 0, 0, 0]}, "1, 0 and -1"),
        ({"monotonic_cst": "up"}, "1, 0 and -1"),
        ({"monotonic_cst": {"a": 1}}, "no names"),
        ({"monotonic_cst": MONOTONIC_CST, "activation": "silu"}, "'silu'"),
        ({"monotonic_cst": MONOTONIC_CST, "model": print}, "user model"),
    ],
)
def test_invalid_or_unsupported_constraint_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        make_regressor(**settings).fit(X, y)


def test_warm_start_with_a_new_constraint_raises():
    model = make_plain_regressor(warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match="change of monotonic_cst"):
        model.set_params(monotonic_cst=MONOTONIC_CST).fit(X, y)


@pytest.mark.slow
def test_named_constraint_keeps_accuracy_of_categorical_features():
    (X, y), (X_test, y_test) = make_visits(2100, 130), make_visits(2000, 130, seed=1)
    unconstrained_rmse, constrained_rmse = (
        compute_rmse(
            make_default_pipeline(monotonic_cst=monotonic_cst).fit(X, y).predict(X_test), y_test
        )
        for monotonic_cst in (None, {"dose": 1})
    )
    assert constrained_rmse < 1.05 * unconstrained_rmse


@pytest.mark.parametrize("n_sizes", [2, 5, 25])
@pytest.mark.parametrize("direction", [1, -1])
def test_constraint_follows_the_order_of_an_ordered_categorical(n_sizes, direction):
    # The order is not that of the names, some sizes are missing, and the target is not monotonic.
    sizes = pd.CategoricalDtype([f"size {n_sizes - n}" for n in range(n_sizes)], ordered=True)
    codes = np.random.default_rng(0).integers(-1, n_sizes, len(y))
    frame = pd.DataFrame({"size": pd.Categorical.from_codes(codes, dtype=sizes), "x": X[:, 0]})
    target = 3 * direction * codes / n_sizes + np.sin(3 * codes) / 2 + X[:, 0] + 0.3 * X[:, 1]
    model = make_default_pipeline(monotonic_cst={"size": direction}).fit(frame, target)
    swept = pd.DataFrame({"size": pd.Series(sizes.categories, dtype=sizes), "x": 0.5})
    curves = np.column_stack([model.predict(swept), predict_quantiles(model, swept, [0.1, 0.9])])
    assert (direction * np.diff(curves, axis=0) >= -1e-9).all()
    assert direction * (curves[-1, 0] - curves[0, 0]) > 1


@pytest.mark.slow
def test_constraint_holds_for_a_date_with_weekday_effects():
    day = pd.date_range("2023-02-01", periods=400)
    frame = pd.DataFrame({"day": day})
    target = np.arange(400) / 100 + (day.weekday > 4)
    model = make_default_pipeline(monotonic_cst={"day": 1}).fit(
        frame[:300], target[:300] + 0.1 * X[:, 0]
    )
    curves = np.column_stack([model.predict(frame), predict_quantiles(model, frame, [0.1, 0.9])])
    assert (np.diff(curves, axis=0) >= -1e-9).all()
    assert curves[299, 0] - curves[0, 0] > 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"loss": "poisson"}, marks=pytest.mark.slow),
        {"validation_split": TimeSeriesSplit(3)},
    ],
    ids=str,
)
def test_constraint_holds_for_quantiles_under_heteroscedasticity(settings):
    noise_scale = np.where(X[:, 0] > 0, 1.5, 0.1) + (X[:, 1] > 0)
    target = (2 + 0.3 * np.sin(X[:, 0]) - 0.2 * X[:, 1] + noise_scale * X[:, 3]).clip(0)
    model = make_regressor(monotonic_cst=MONOTONIC_CST, **settings).fit(X * [1, 1, 1, 0], target)
    assert_monotonic(lambda rows: predict_quantiles(model, rows, [0.1, 0.5, 0.9]), X[:10], 1e-9)
