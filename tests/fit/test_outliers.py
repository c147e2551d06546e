"""Sentinel values such as -999 in X, and outliers in X and y."""

import pickle

import numpy as np
import pytest
from conftest import compute_rmse, make_nonlinear_data, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse


def make_linear_data(n_rows, seed, sentinel, period):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    y = X.sum(axis=1) + 0.3 * rng.normal(size=n_rows)
    X[::period, 0] = sentinel
    return X, y


@pytest.mark.parametrize(("sentinel", "period"), [(-999, 150), (9999, 20), (-99, 3)])
def test_sentinel_is_treated_like_a_missing_value(sentinel, period):
    model = make_regressor().fit(*make_linear_data(600, 0, sentinel, period))
    X, y = make_linear_data(2000, 1, sentinel, 2)
    # Without the first column, no model can do better than 1.04.
    assert compute_rmse(model.predict(X[::2]), y[::2]) < 1.5
    assert compute_rmse(model.predict(X[1::2]), y[1::2]) < 0.36


def test_a_single_outlier_is_read_as_an_extreme_value():
    X_train, y_train = make_linear_data(600, 0, 1e20, 600)
    X, y = make_linear_data(2000, 1, 1e20, 2)
    predicted = make_regressor().fit(X_train, y_train).predict(X)
    assert compute_rmse(predicted[::2], y[::2]) < X_train[1:, 0].max()
    assert compute_rmse(predicted[1::2], y[1::2]) < 0.36


def test_different_sentinels_get_different_predictions():
    X, y = make_linear_data(600, 0, -999, 10)
    X[5::10, 0] = -9999
    y[::10] += 8
    model = make_regressor().fit(X, y)
    rows = np.array([[-999.0, 0, 0, 0], [-9999, 0, 0, 0], [1, 0, 0, 0]])
    assert_allclose(model.predict(rows), [8, 0, 1], atol=0.6)
    assert_allclose(model.model_(rows)[:, 0], model.predict(rows), atol=1e-4)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(rows), model.predict(rows))
    assert_allclose(make_regressor().fit(sparse.csr_array(X), y).predict(rows), model.predict(rows))


@pytest.mark.parametrize("seed", range(5))
def test_long_tails_and_clusters_are_not_outliers(seed):
    rng = np.random.default_rng(seed)
    columns = np.column_stack(
        [
            rng.lognormal(0, 1.5, 2000),
            rng.poisson(0.1, 2000),
            rng.integers(3, size=2000) + 100 * (rng.random(2000) < 0.7),
        ]
    )
    model = make_regressor(epochs=1, early_stopping=False).fit(columns, rng.normal(size=2000))
    # An outlier is replaced by a constant, so a small change to it would not move the prediction.
    step = 1e-3 * np.ptp(columns, axis=0)
    for extremes, inward in [(columns.min(axis=0), step), (columns.max(axis=0), -step)]:
        rows = np.where(np.eye(3), extremes, np.median(columns, axis=0))
        assert (np.abs(model.predict(rows + np.diag(inward)) - model.predict(rows)) > 1e-12).all()


@pytest.mark.parametrize(("sentinel", "fraction"), [(1e20, 0.5), (-1e20, 0.6), (0, 0.85)])
def test_sentinel_in_most_rows_does_not_flatten_the_slope(sentinel, fraction):
    def make_data(n_rows, seed):
        X, y = make_nonlinear_data(n_rows, seed)
        is_sentinel = np.arange(n_rows) < fraction * n_rows
        y = np.where(is_sentinel, 0, 2 * X[:, 0]) + X[:, 1]
        X[:, 0] = np.where(is_sentinel, sentinel, 1e6 + X[:, 0])
        return X, y

    (X, y), (X_test, y_test) = make_data(600, 0), make_data(1000, 1)
    assert compute_rmse(make_regressor().fit(sparse.csr_array(X), y).predict(X_test), y_test) < 0.05


@pytest.mark.slow
def test_sentinels_in_a_large_sparse_matrix_are_treated_as_in_a_dense_one():
    X, y = make_linear_data(
        250_000, 0, -999, 10
    )  # Large enough to be densified one batch at a time.
    X[5::10, 0] = -9999
    row_fraction = np.arange(len(y)) / len(y)
    is_sentinel = row_fraction[:, None] < [0.5, 0.6, 0.85]
    X[:, 1:] = np.where(is_sentinel, [1e20, -1e20, 0], 1e6 + X[:, 1:])
    model = make_regressor(epochs=1, early_stopping=False)
    rows = X[::997]
    expected = model.fit(X, y).predict(rows)
    assert_allclose(model.fit(sparse.csr_array(X), y).predict(rows), expected)


def test_large_inputs_that_predict_the_target_are_kept():
    def make_orders(seed):
        X, _ = make_nonlinear_data(2000, seed)
        rng = np.random.default_rng([seed, 1])
        X[:, 0] = rng.integers(1, 7, 2000)
        X[::130, 0] = rng.uniform(400, 2500, 16)
        return X, 3 * X[:, 0] + X[:, 1] + rng.normal(size=2000)

    model = make_regressor().fit(*make_orders(0))
    X, y = make_orders(1)
    assert_allclose(model.predict(X[::130]), y[::130], rtol=0.05)


@pytest.mark.parametrize("outlier_count", [1, 3, 8])
def test_target_outliers_warn_and_absolute_error_ignores_them(outlier_count):
    X, y = make_nonlinear_data(900)
    X_test, y_test = make_nonlinear_data(1000, seed=1)
    y[:outlier_count] = 1e6 * np.arange(1, outlier_count + 1)
    with pytest.warns(UserWarning, match=f"y has {outlier_count} outliers") as caught:
        model = make_regressor().fit(X, y)
    assert caught[0].filename == __file__
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.1)
    assert make_regressor(loss="absolute_error").fit(X, y).score(X_test, y_test) > 0.85


@pytest.mark.filterwarnings("error::UserWarning")
def test_large_targets_that_an_input_predicts_do_not_warn():
    X, y = make_nonlinear_data(900)
    X[:, 3] = np.arange(900) < 8
    predicted = make_regressor().fit(X, y + 2000 * X[:, 3]).predict([[0, 0, 0, 1]])
    assert predicted[0] == pytest.approx(2000, rel=0.1)
