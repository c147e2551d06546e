"""Invalid parameters and data raise an error that names the cause, and degenerate data fits."""

import numpy as np
import pandas as pd
import pytest
from conftest import compute_rmse, make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

X, y = make_nonlinear_data()


def corrupt_rows(values, value):
    """Return a copy of `values` with its first three rows set to `value`."""
    values = values.astype(object if isinstance(value, str) else float)
    values[:3] = value
    return values


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_layer_sizes", (64, 0)),
        ("hidden_layer_sizes", "64"),
        ("hidden_layer_sizes", None),
        ("activation", "rleu"),
        ("activation", ["relu"] * 3),
        ("dropout", 1),
        ("embedding_size", -1),
        ("n_networks", True),
        ("loss", "squared"),
        ("quantile", 0),
        ("optimizer", "lbfgs"),
        ("learning_rate", 0),
        ("learning_rate", np.nan),
        ("weight_decay", -1),
        ("weight_averaging", 1),
        ("batch_size", 1.5),
        ("epochs", 0),
        ("validation_split", 20),
        ("validation_split", "0.2"),
        ("early_stopping", "no"),
        ("patience", -1),
        ("min_delta", np.inf),
        ("rescale", "inputs"),
        ("model", "mlp"),
        ("callbacks", [print]),
        ("warm_start", None),
        ("verbose", -1),
        ("random_state", "seed"),
    ],
)
def test_invalid_parameter_raises(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be .*; got "):
        make_regressor(**{name: value}).fit(X, y)


def test_numpy_types_are_accepted_as_parameters():
    model = make_plain_regressor(
        hidden_layer_sizes=np.array([64, 64]),
        activation=[np.str_("relu")] * 2,
        epochs=np.int64(20),
        learning_rate=np.float64(0.001),
        early_stopping=np.False_,
        random_state=np.int32(0),
    )
    assert_array_equal(model.fit(X, y).predict(X), make_plain_regressor().fit(X, y).predict(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": corrupt_rows(X, np.nan)}, "X contains NaN.*make_mpg_pipeline"),
        ({"X": corrupt_rows(X, np.inf)}, "X contains infinity"),
        ({"X": corrupt_rows(X, "USA")}, "'USA'.*make_mpg_pipeline"),
        ({"y": corrupt_rows(y, np.nan)}, "y contains NaN: 3 of 300"),
        ({"y": pd.Series(corrupt_rows(y, np.nan), dtype="Float64")}, "y contains NaN: 3 of 300"),
        ({"y": corrupt_rows(y, "?")}, "y has text in 3 of 300"),
        ({"y": corrupt_rows(y, np.inf)}, "y contains infinity"),
        ({"y": y[1:]}, "X has 300 rows, but y has 299"),
        ({"sample_weight": corrupt_rows(y**2, np.nan)}, "sample_weight contains NaN"),
        ({"sample_weight": corrupt_rows(y**2, -1)}, "sample_weight has 3 negative"),
        ({"sample_weight": 0 * y}, "sample_weight is all zero"),
        ({"groups": [1, 2]}, "groups must have shape"),
        ({"groups": 0 * y}, "1 group.*validation_split=0"),
        ({"X": X[:1, :2], "y": y[:1]}, "1 sample.*validation_split=0"),
        ({"X_val": X}, "both X_val and y_val"),
        ({"X_val": X[:, :2], "y_val": y}, "transform_input"),
        ({"X_val": X, "y_val": X}, "y_val has 4"),
        ({"X_val": X, "y_val": y, "sample_weight_val": -1}, "sample_weight_val has"),
        ({"X": sparse.csr_array((300, 20_000_000))}, "limit is 10,000,000"),
        ({"X": np.broadcast_to(0.0, (10**9, 4))}, "limit is 100,000,000"),
    ],
)
def test_invalid_data_raises_and_keeps_the_fitted_state(arguments, message):
    model = make_plain_regressor().fit(X, y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": y} | arguments)
    assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize(("scale", "offset"), [(800, 3000), (50, 0), (2, 30)])
def test_unscaled_x_val_raises(scale, offset):
    X_raw = X * scale + offset
    pipe = make_pipeline(StandardScaler(), make_plain_regressor(), transform_input=None)
    with pytest.raises(ValueError, match="transform_input"):
        pipe.fit(X_raw, y, kerasmpgregressor__X_val=X_raw[:50], kerasmpgregressor__y_val=y[:50])


def test_untransformed_y_val_raises():
    y_raw = np.exp(y + 9)
    model = TransformedTargetRegressor(make_plain_regressor(), func=np.log, inverse_func=np.exp)
    with pytest.raises(ValueError, match="y_val must be in the units of y"):
        model.fit(X, y_raw, X_val=X[:50], y_val=y_raw[:50])


def test_drifting_validation_rows_are_accepted():
    drift = np.linspace(0, 30, len(y))
    X_drifted = X + drift[:, None]
    y_drifted = y + drift
    model = make_plain_regressor()
    model.fit(X_drifted[:200], y_drifted[:200], X_val=X_drifted[200:], y_val=y_drifted[200:])
    assert model.n_iter_ == 20


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("start", "stop"), [(2000, 2012), (2000, 2600), (8000, 9000)])
def test_validation_rows_later_in_time_are_accepted(start, stop, shuffled, scaled):
    def make_time_series(days):
        noise = np.random.default_rng(0).normal(size=(len(days), 2))
        return np.column_stack([days, 20 + 5 * noise[:, 0]]), 50 + days / 100 + noise[:, 1]

    days = np.random.default_rng(0).permutation(2000) if shuffled else np.arange(2000)
    X, y = make_time_series(days)
    X_val, y_val = make_time_series(np.arange(start, stop))
    if scaled:
        X, X_val = map(StandardScaler().fit(X).transform, (X, X_val))
    column_subsets = [[0, 1]] if shuffled and scaled else [[0, 1], [0]]
    for columns in column_subsets:
        model = make_plain_regressor(epochs=1).fit(
            X[:, columns], y, X_val=X_val[:, columns], y_val=y_val
        )
        expected_mse = compute_rmse(model.predict(X_val[:, columns]), y_val) ** 2
        assert model.history_["val_mse"][0] == pytest.approx(expected_mse, rel=1e-3)


def test_poisson_loss_raises_on_negative_targets():
    with pytest.raises(ValueError, match=r"needs y >= 0"):
        make_regressor(loss="poisson").fit(X, y)


@pytest.mark.parametrize(
    "params",
    [{"hidden_layer_sizes": (10**5, 10**5)}, {"embedding_size": 10**7}, {"n_networks": 10**9}],
)
def test_oversized_network_raises(params):
    with pytest.raises(ValueError, match="limit is|at most"):
        make_regressor(**params).fit(X, y)


@pytest.mark.parametrize("row_count", [2, 5, 10])
def test_tiny_dataset_gives_finite_losses_and_bounded_predictions(row_count):
    model = make_regressor(batch_size=10**9).fit(X[:row_count], y[:row_count])
    assert np.isfinite(model.history_["val_loss"]).all()
    assert np.abs(model.predict(X[:row_count]) - y[:row_count].mean()).max() < 2 * np.ptp(
        y[:row_count]
    )


@pytest.mark.parametrize("make_estimator", [make_regressor, make_plain_regressor])
def test_constant_target_is_predicted_exactly(make_estimator):
    assert_array_equal(make_estimator().fit(X, np.full(len(y), 0.3)).predict(X * 3), 0.3)


@pytest.mark.parametrize("make_estimator", [make_regressor, make_plain_regressor])
def test_feature_constant_in_training_has_no_influence(make_estimator):
    model = make_estimator().fit(np.insert(X, 1, 0.1, axis=1), y)
    assert_allclose(
        model.predict(np.insert(X, 1, 1e6, axis=1)), model.predict(np.insert(X, 1, 0.1, axis=1))
    )


def test_extreme_feature_outliers_do_not_degrade_fit_or_prediction():
    X_test, y_test = make_nonlinear_data(seed=1)
    X_outliers = X.copy()
    X_outliers[7, 0] = 1e12
    X_outliers[9, 3] = -1e300
    model = make_regressor().fit(X_outliers, y)
    baseline_rmse = compute_rmse(make_regressor().fit(X, y).predict(X_test), y_test)
    assert compute_rmse(model.predict(X_test), y_test) < 1.15 * baseline_rmse
    assert np.abs(model.predict(np.diag([1e12, -1e12, 1e300, 1e6]))).max() < 3 * np.ptp(y)
