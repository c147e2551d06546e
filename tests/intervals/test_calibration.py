"""Calibration of fixed predictors, which separates coverage errors from training errors."""

import keras
import numpy as np
import pytest
from conftest import make_linear_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.model_selection import PredefinedSplit, TimeSeriesSplit

from skmpg import predict_quantiles

pytestmark = pytest.mark.filterwarnings("ignore:Column")

INTERVAL_LEVELS = np.array([0.05, 0.95])


def make_fixed_regressor(kernel, bias=0):
    """Return a regressor that predicts `X @ kernel + bias` before and after `fit`."""
    feature_count, target_count = kernel.shape

    def build_model():
        model = keras.Sequential([keras.Input((feature_count,)), keras.layers.Dense(target_count)])
        model.set_weights([kernel, np.full(target_count, bias)])
        model.compile(keras.optimizers.SGD(learning_rate=0.0), "mse")
        return model

    return make_regressor(
        model=build_model, rescale=False, epochs=1, early_stopping=False, batch_size=32
    )


def make_glm_regressor(loss):
    """Return a generalized linear model, for the losses whose log link a user model lacks."""
    return make_linear_regressor(
        loss=loss, optimizer="adam", learning_rate=0.01, weight_averaging=0.997, epochs=30
    )


def make_quantile_function(model):
    """Return a function from rows and quantile levels to quantiles, levels first."""

    def compute_quantiles(X, levels=INTERVAL_LEVELS):
        return np.moveaxis(predict_quantiles(model, X, levels), -1, 0).squeeze()

    return compute_quantiles


def calibrate(X, y, model=None, *, weight=None):
    """Calibrate on all rows. The default `model` predicts the first column."""
    if model is None:
        model = make_fixed_regressor(np.eye(X.shape[1], 1))
    model.fit(X, y, weight, X_val=X, y_val=y, sample_weight_val=weight)
    return make_quantile_function(model)


def calibrate_grouped(X, y, groups):
    """Calibrate on all rows, by a splitter, since `X_val` takes no groups."""
    # The training rows span the same range, and are neither duplicates nor of the same groups.
    model = make_fixed_regressor(np.eye(X.shape[1], 1))
    model.set_params(validation_split=PredefinedSplit(np.repeat([0, -1], len(y))))
    all_groups = np.append(groups, groups + groups.max() + 1)
    model.fit(np.vstack([X, X + 1e-6]), np.append(y, y + 1e-6), groups=all_groups)
    return make_quantile_function(model)


def compute_coverage(quantile_function, X, y, weight=None):
    low, high = quantile_function(X)
    return np.average((low <= y) & (y <= high), weights=weight, axis=0)


def make_noisy_data(n_rows, seed, n_columns=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    return X, X[:, 0] + rng.normal(size=n_rows)


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "n_columns"), [(40, 3), (200, 30), (300, 2000)])
def test_irrelevant_features_keep_coverage_and_width(n_rows, n_columns):
    X, y = make_noisy_data(1000, 99, n_columns)
    quantile_functions = [
        calibrate(*make_noisy_data(n_rows, seed, n_columns)) for seed in range(20)
    ]
    assert (
        0.88
        < np.mean(
            [compute_coverage(quantile_function, X, y) for quantile_function in quantile_functions]
        )
        < 0.93
    )
    assert (
        np.mean([np.diff(quantile_function(X), axis=0) for quantile_function in quantile_functions])
        < 1.25 * 2 * 1.645
    )


@pytest.mark.slow
@pytest.mark.parametrize("n_columns", [3, 32, 81, 2000])
def test_covers_noisy_subgroup_marked_by_last_feature(n_columns):
    def make_data(n_rows, seed):
        X, y = make_noisy_data(n_rows, seed, n_columns)
        X[:, -1] = X[:, -1] > 1.28
        return X, X[:, 0] + (y - X[:, 0]) * np.where(X[:, -1], 3, 0.3)

    quantile_functions = [calibrate(*make_data(1500, seed)) for seed in range(5)]
    X, y = make_data(4000, 9)
    for mask in (X[:, -1] == 1, X[:, -1] == 0):
        coverages = [
            compute_coverage(quantile_function, X[mask], y[mask])
            for quantile_function in quantile_functions
        ]
        assert np.mean(coverages) == pytest.approx(0.9, abs=0.06)


def test_low_weight_rows_have_little_influence():
    X, y = make_noisy_data(3000, 0)
    is_outlier = np.arange(3000) % 3 == 0
    y[is_outlier] *= 50
    quantile_function = calibrate(X, y, weight=np.where(is_outlier, 1e-4, 1))
    assert np.diff(quantile_function(X), axis=0).mean() == pytest.approx(2 * 1.645, rel=0.06)


def test_integer_weight_equals_repeated_rows():
    X, y = make_noisy_data(1500, 0)
    weight = np.where(np.abs(y - X[:, 0]) > 1, 3, 1)
    rows = np.arange(1500).repeat(weight)
    weighted = calibrate(X, y, weight=weight)
    repeated = calibrate_grouped(X[rows], y[rows], rows)
    assert np.abs(weighted(X) - repeated(X)).mean() < 0.05


@pytest.mark.slow
def test_duplicate_rows_do_not_reduce_coverage():
    rows = np.arange(60).repeat(20)
    X_test, y_test = make_noisy_data(2000, 99, 25)
    datasets = (make_noisy_data(60, seed, 25) for seed in range(15))
    coverages = [
        compute_coverage(calibrate_grouped(X[rows], y[rows], rows), X_test, y_test)
        for X, y in datasets
    ]
    assert 0.88 < np.mean(coverages) < 0.95


@pytest.mark.slow
def test_covers_unseen_groups_after_fit_on_few_groups():
    def make_data(n_groups, seed):
        rng = np.random.default_rng(seed)
        group = np.arange(n_groups).repeat(30)
        X, y = make_noisy_data(n_groups, seed + 100, 6)
        return X[group], y[group] + 0.2 * rng.normal(size=len(group)), group

    X_test, y_test, _ = make_data(500, 99)
    datasets = (make_data(25, seed) for seed in range(20))
    coverages = [
        compute_coverage(calibrate_grouped(X, y, group), X_test, y_test) for X, y, group in datasets
    ]
    assert 0.87 < np.mean(coverages) < 0.97


def test_claim_frequency_coverage_is_weighted_by_exposure():
    def make_policies(n_rows, seed):
        rng = np.random.default_rng(seed)
        X = rng.normal(-1, 0.8, size=(n_rows, 3))
        exposure = rng.uniform(0.05, 1, n_rows)
        return X, rng.poisson(np.exp(X[:, 0]) * exposure) / exposure, exposure

    X, y, exposure = make_policies(5000, 0)
    quantile_function = calibrate(X, y, make_glm_regressor("poisson"), weight=exposure)
    X, y, exposure = make_policies(20_000, 1)
    low, median, high = quantile_function(X, np.array([0.05, 0.5, 0.95]))
    assert_array_equal(low, 0)
    assert_array_equal(median[X[:, 0] < -1], 0)
    for mask in (X[:, 0] < -1, X[:, 0] > 0):
        fraction_below = np.average((y <= high)[mask], weights=exposure[mask])
        assert fraction_below == pytest.approx(0.95, abs=0.02)


def test_log_link_widths_grow_beyond_the_training_range():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    quantile_function = calibrate(X, rng.gamma(4, np.exp(X[:, 0]) / 4), make_glm_regressor("gamma"))
    low, high = quantile_function(np.array([[7.0, 0]]))
    expected = stats.gamma(4, 0, np.exp(7) / 4).ppf(INTERVAL_LEVELS)
    assert 0 <= low < 1.3 * expected[0]
    assert 0.7 * expected[1] < high < 4 * expected[1]  # Extrapolation widens the interval.


def test_intervals_far_from_target_bound_do_not_reach_it():
    X, y = make_noisy_data(2000, 0)
    is_at_bound = X[:, 1] > 1.7
    X[:, 0] = np.where(is_at_bound, 0, X[:, 0] + 50)
    y = np.where(is_at_bound, 0, y + 50)
    low, high = calibrate(X, y)(X)
    assert low[~is_at_bound].min() > 40
    assert_array_equal(low[is_at_bound], 0)
    assert high[is_at_bound].max() < 3


def test_quantiles_of_target_clipped_at_both_bounds_are_accurate():
    X, y = make_noisy_data(5000, 0)
    levels = np.array([0.05, 0.3, 0.5, 0.7, 0.95])
    values = calibrate(X, y.clip(0, 1))(X, levels)
    expected = (X[:, 0] + stats.norm.ppf(levels)[:, None]).clip(0, 1)
    assert (values.min(), values.max()) == (0, 1)
    assert np.abs(values - expected).mean() < 0.05


def fit_random_walk(seed, step, offset=0):
    """Calibrate on 1,000 days that drift from day 800. Also return the next 200 days."""
    X, y = make_noisy_data(1200, seed)
    walk = np.cumsum(step * np.random.default_rng(seed + 500).normal(size=1200))
    y[800:1000] += walk[800:1000] - walk[799]
    y[1000:] += walk[1000:] - walk[999]
    model = make_fixed_regressor(np.eye(3, 1), bias=offset)
    model.set_params(validation_split=TimeSeriesSplit(4)).fit(X[:1000], y[:1000])
    return make_quantile_function(model), X[1000:], y[1000:]


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 0.1, 0.5])
def test_covers_the_next_rows_of_a_drifting_series(step):
    assert (
        0.83
        < np.mean([compute_coverage(*fit_random_walk(seed, step)) for seed in range(60)])
        < 0.96
    )


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 1.28])
def test_stationary_series_is_not_widened_by_constant_bias(offset):
    runs = (fit_random_walk(seed, 0, offset) for seed in range(20))
    bounds = np.mean(
        [(quantile_function(X) - X[:, 0]).mean(axis=1) for quantile_function, X, _ in runs], axis=0
    )
    assert_allclose(bounds, [-1.645, 1.645], rtol=0.1)


@pytest.mark.slow
def test_scale_of_each_target_follows_its_prediction():
    def make_data(n_rows, seed):
        rng = np.random.default_rng(seed)
        X = rng.uniform(1, 5, size=(n_rows, 100))
        return X, X + X * np.arange(1, 101) * rng.normal(size=X.shape)

    quantile_function = calibrate(*make_data(1000, 0), make_fixed_regressor(np.eye(100)))
    X, y = make_data(2000, 1)
    low, high = quantile_function(X)
    is_covered = (low <= y) & (y <= high)
    assert_allclose(is_covered.mean(axis=0), 0.9, atol=0.04)
    assert_allclose([is_covered[X < 2].mean(), is_covered[X > 4].mean()], 0.9, atol=0.04)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(60))
def test_quantiles_of_random_data_are_finite_and_monotonic(seed):
    rng = np.random.default_rng(seed)
    n_rows = rng.choice([2, 3, 7, 30, 200])
    X, y = make_noisy_data(n_rows, seed, rng.choice([1, 40]))
    y = np.column_stack([np.exp(y), y > 0, y.clip(0).round(), 0 * y])
    X = X.round(seed % 3)  # So that predictions tie.
    weight = rng.random(n_rows) ** rng.choice([0, 1, 30])
    groups = rng.permutation(n_rows) % rng.choice([2, 3, 1000])
    validation_split = "auto"
    if rng.random() < 0.5:
        validation_split = PredefinedSplit(np.where(np.arange(n_rows) < n_rows // 2, -1, 0))
    model = make_regressor(
        loss=rng.choice(["squared_error", "poisson"]), validation_split=validation_split, epochs=3
    )
    model.fit(X, y, weight, groups=groups)
    # n held-out rows support the quantile levels from 1 / (n + 1) to n / (n + 1).
    held_out = np.unique(np.concatenate(model.validation_indices_))
    distinct_count = len(np.unique(np.column_stack([X, y])[held_out], axis=0))
    tail = max(0.01, 1 / (distinct_count + 1))
    values = predict_quantiles(model, np.vstack([X, 1e200 * X]), np.linspace(tail, 1 - tail, 50))
    assert np.isfinite(values).all()
    assert (np.diff(values) >= -1e-12 * (1 + np.abs(values[..., 1:]))).all()
