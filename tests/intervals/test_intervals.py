import pickle

import numpy as np
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    PowerTransformer,
    QuantileTransformer,
)

from skmpg import make_mpg_pipeline, predict_interval, predict_quantiles

LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def make_heteroscedastic_data(n_rows, seed):
    """Return data with skewed noise, whose scale depends on an otherwise irrelevant feature."""
    X, y = make_nonlinear_data(n_rows, seed, noise=0)
    noise = np.random.default_rng(seed + 9).exponential(size=n_rows) - 1
    return X, y + noise * np.exp(X[:, 3].clip(-1, 1))


def make_gamma_data(n_rows, seed, zero_fraction=0.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, rng.gamma(0.7, np.exp(X[:, 0])) * (rng.random(n_rows) >= zero_fraction)


def compute_coverage(model, X, y):
    low, high = predict_interval(model, X).T
    return np.mean((low <= y) & (y <= high))


def wrap_regressor(regressor, transformer):
    return TransformedTargetRegressor(regressor, transformer=transformer, check_inverse=False)


def make_transformer(forward, inverse):
    return FunctionTransformer(forward, inverse, check_inverse=False)


@pytest.fixture(scope="module")
def model():
    return make_regressor().fit(*make_heteroscedastic_data(1500, 0))


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
def test_achieves_requested_coverage(model, coverage):
    X, y = make_heteroscedastic_data(5000, 1)
    low, high = predict_interval(model, X, coverage).T
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(
        coverage, abs=0.1 * np.sqrt(coverage * (1 - coverage))
    )


def test_intervals_are_asymmetric_and_heteroscedastic(model):
    X, _ = make_heteroscedastic_data(2000, 1)
    low, high = predict_interval(model, X).T
    predicted = model.predict(X)
    assert np.mean(high - predicted) > 1.3 * np.mean(predicted - low)
    assert np.mean((high - low)[X[:, 3] > 1]) > 2.5 * np.mean((high - low)[X[:, 3] < -1])


def test_quantiles_are_calibrated(model):
    X, y = make_heteroscedastic_data(5000, 1)
    is_below = y[:, None] <= predict_quantiles(model, X, LEVELS)
    assert_allclose(is_below.mean(axis=0), LEVELS, atol=0.035)


def test_quantiles_are_monotonic_and_in_requested_order(model):
    X = 10 * make_nonlinear_data()[0]
    levels = np.linspace(0.001, 0.999, 301)
    values = predict_quantiles(model, X, levels)
    assert (np.diff(values) >= 0).all()
    indices = [300, 7, 150, 7]
    assert_allclose(predict_quantiles(model, X, levels[indices]), values[:, indices])
    assert_allclose(predict_quantiles(model, X[:1], 0.5), values[:1, [150]])


def test_interval_equals_two_quantiles(model):
    X, _ = make_nonlinear_data()
    assert_array_equal(predict_interval(model, X, 0.8), predict_quantiles(model, X, [0.1, 0.9]))


@pytest.mark.parametrize("levels", [[], [0.0], [0.5, 1], [5, 95], [np.nan], [[0.5]], "0.5", None])
def test_invalid_quantile_levels_raise(model, levels):
    with pytest.raises(ValueError, match="quantiles must be numbers in"):
        predict_quantiles(model, make_nonlinear_data()[0], levels)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "quantile", "tweedie"])
def test_zero_inflated_target(loss):
    model = make_regressor(loss=loss, quantile=0.8).fit(
        *make_gamma_data(2000, 0, zero_fraction=0.6)
    )
    X, y = make_gamma_data(5000, 1, zero_fraction=0.6)
    values = predict_quantiles(model, X, [0.05, 0.3, 0.8, 0.95])
    assert_array_equal(values[:, :2], 0)
    assert_allclose((y[:, None] <= values[:, 2:]).mean(axis=0), [0.8, 0.95], atol=0.03)


@pytest.mark.parametrize("upper_bound", [1, 100])
def test_intervals_of_proportions_stay_in_range(upper_bound):
    X, y = make_nonlinear_data(1000, noise=1)
    bounds = predict_interval(
        make_regressor().fit(X, upper_bound / (1 + np.exp(-2 * y))), 2 * X, 0.99
    )
    assert (bounds.min(), bounds.max()) == (0, upper_bound)


TRANSFORMS = {
    "none": [make_transformer(None, None)],
    "root": [make_transformer(np.sqrt, np.square)],
    "power": [PowerTransformer()],
    "quantile": [QuantileTransformer(n_quantiles=200, output_distribution="normal")],
    "decreasing": [make_transformer(lambda y: 1 / (1 + y), lambda y: 1 / y - 1)],
    "nested": [
        make_transformer(np.sqrt, np.square),
        make_transformer(np.negative, np.negative),
        MinMaxScaler(),
    ],
}


@pytest.mark.parametrize("zero_fraction", [0, pytest.param(0.6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_coverage_through_target_transform(name, zero_fraction):
    model = make_regressor()
    for transformer in reversed(TRANSFORMS[name]):
        model = wrap_regressor(model, transformer)
    model.fit(*make_gamma_data(2000, 0, zero_fraction))
    X, y = make_gamma_data(5000, 1, zero_fraction)
    assert compute_coverage(model, X, y) == pytest.approx(0.95 if zero_fraction else 0.9, abs=0.03)
    values = predict_quantiles(model, X, [0.001, 0.8, 0.999])
    assert np.mean(y <= values[:, 1]) == pytest.approx(0.8, abs=0.03)
    assert 0 <= values.min() < values.max() < 100 * y.max()


def test_min_max_scaled_target_can_exceed_training_range():
    X, _ = make_nonlinear_data(1000)
    y = X[:, 0] + 0.1 * np.random.default_rng(1).normal(size=1000)
    model = wrap_regressor(make_regressor(), MinMaxScaler()).fit(X, y)
    low, high = predict_interval(model, [[8, 0, 0, 0]])[0]
    assert y.max() < low < model.predict([[8, 0, 0, 0]])[0] < high


def test_target_transform_may_reverse_but_not_mix_targets():
    X, y = make_nonlinear_data()
    Y = np.column_stack([y, 100 * y + X[:, 3]])

    def negate_second_target(Y):
        return Y * [1, -1]

    values = predict_quantiles(
        wrap_regressor(
            make_plain_regressor(), make_transformer(negate_second_target, negate_second_target)
        ).fit(X, Y),
        X,
        [0.2, 0.6],
    )
    reference = predict_quantiles(
        make_plain_regressor().fit(X, negate_second_target(Y)), X, [0.2, 0.6, 0.8, 0.4]
    )
    assert_allclose(values, np.stack([reference[:, 0, :2], -reference[:, 1, 2:]], axis=1))
    with pytest.raises(ValueError, match="PCA mixes the targets"):
        predict_interval(wrap_regressor(make_plain_regressor(), PCA()).fit(X, Y), X)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 1])
def test_covers_skewed_errors_of_linear_target(slope):
    def make_data(n_rows, seed):
        X, _ = make_nonlinear_data(n_rows, seed)
        return X, slope * X[:, 0] + np.random.default_rng(seed + 50).exponential(size=n_rows)

    coverages = [
        compute_coverage(make_regressor().fit(*make_data(300, seed)), *make_data(2000, 99))
        for seed in range(8)
    ]
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.025)


@pytest.mark.slow
def test_covers_drifting_series():
    coverages = []
    for seed in range(8):
        X, y = make_nonlinear_data(1200, seed, noise=0.3)
        X[:, 3] = np.arange(1200)
        y += np.cumsum(0.15 * np.random.default_rng(seed + 50).normal(size=1200))
        model = make_regressor(validation_split=TimeSeriesSplit(5)).fit(X[:1000], y[:1000])
        coverages.append(compute_coverage(model, X[1000:], y[1000:]))
    assert 0.82 < np.mean(coverages) < 0.98


def test_supports_nested_meta_estimators(auto_mpg):
    X, y = auto_mpg
    inner = TransformedTargetRegressor(
        make_plain_regressor(), func=np.negative, inverse_func=np.negative
    )
    search = GridSearchCV(
        make_mpg_pipeline(inner), {"regressor__regressor__epochs": [20]}, cv=2
    ).fit(X, y)
    reference = make_mpg_pipeline(make_plain_regressor()).fit(X, -y)
    assert_allclose(predict_interval(search, X), -predict_interval(reference, X)[:, ::-1])


def test_multioutput_intervals():
    X, y = make_nonlinear_data()
    bounds = predict_interval(make_plain_regressor().fit(X, np.column_stack([y, 100 * y])), X[:7])
    assert bounds.shape == (7, 2, 2)
    assert 50 < np.diff(bounds[:, 1]).mean() / np.diff(bounds[:, 0]).mean() < 200


def test_invalid_requests_raise():
    X, y = make_nonlinear_data(90)
    model = make_plain_regressor().fit(X, y)
    assert predict_interval(model, X, 0.8).shape == (90, 2)
    with pytest.raises(ValueError, match="at least 19 held-out rows.*calibrated on 18"):
        predict_interval(model, X)
    with pytest.raises(ValueError, match="quantile 0.99 needs at least 99 held-out rows"):
        predict_quantiles(model, X, [0.5, 0.99])
    with pytest.raises(ValueError, match="coverage must be"):
        predict_interval(model, X, 90)
    with pytest.raises(ValueError, match="validation_split=0"):
        predict_interval(make_plain_regressor(validation_split=0).fit(X, y), X)
    with pytest.raises(TypeError, match="got Ridge"):
        predict_interval(Ridge().fit(X, y), X)
    with pytest.raises(NotFittedError):
        predict_interval(make_plain_regressor(), X)


@pytest.mark.slow
def test_pickle_size_is_independent_of_row_count():
    def get_pickle_size(n_rows):
        model = make_plain_regressor(epochs=2).fit(
            make_nonlinear_data(n_rows)[0], np.random.default_rng(7).normal(size=n_rows)
        )
        return len(pickle.dumps(model)) - model.validation_indices_[0].nbytes

    assert abs(get_pickle_size(42_000) - get_pickle_size(21_000)) < 50
