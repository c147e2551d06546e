"""Intervals widen for out-of-distribution rows, and only for those."""

import numpy as np
import pandas as pd
import pytest
from conftest import (
    compute_coverage,
    compute_interval_width,
    compute_rmse,
    make_default_pipeline,
    make_regressor,
    make_visits,
)
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skmpg import predict_interval

pytestmark = pytest.mark.filterwarnings("ignore:Column", "ignore:Found unknown categories")

X, y = make_visits(2000, 80)
X_known, y_known = make_visits(2000, 80, 1)
X_unseen, y_unseen = make_visits(2000, np.arange(100, 900), 2)


def assert_only_unseen_categories_widen(model, transform_y=lambda y: y):
    assert_allclose(compute_coverage(model, X_known, transform_y(y_known)), 0.9, atol=0.06)
    assert_allclose(compute_coverage(model, X_unseen, transform_y(y_unseen)), 0.89, atol=0.1)
    known_width = compute_interval_width(model, X_known).mean(axis=0)
    assert (compute_interval_width(model, X_unseen).mean(axis=0) > 3 * known_width).all()


def make_positive(y):
    return np.exp(y / 4)


@pytest.fixture(scope="module")
def default_model():
    return make_default_pipeline().fit(X, y)


@pytest.mark.parametrize(
    "loss",
    [
        "squared_error",
        *(
            pytest.param(loss, marks=pytest.mark.slow)
            for loss in ("absolute_error", "huber", "quantile")
        ),
    ],
)
def test_unseen_category_widens_intervals(loss):
    assert_only_unseen_categories_widen(make_default_pipeline(loss=loss).fit(X, y))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["auto", "poisson", "tweedie", "gamma"])
def test_unseen_category_with_positive_target(loss):
    assert_only_unseen_categories_widen(
        make_default_pipeline(loss=loss).fit(X, make_positive(y)), make_positive
    )


def test_unseen_category_with_target_transform():
    model = TransformedTargetRegressor(make_default_pipeline(), func=np.log, inverse_func=np.exp)
    assert_only_unseen_categories_widen(model.fit(X, make_positive(y)), make_positive)


def test_unseen_category_with_multiple_targets():
    def make_two_targets(y):
        return np.column_stack([y, 40 - 9 * y])

    assert_only_unseen_categories_widen(
        make_default_pipeline().fit(X, make_two_targets(y)), make_two_targets
    )


def test_unseen_category_with_sample_weight():
    weight = np.arange(len(y)) % 4
    model = make_default_pipeline().fit(
        X, np.where(weight, y, 1e5), regressor__sample_weight=weight
    )
    assert_only_unseen_categories_widen(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "params", [{"monotonic_cst": {"dose": 1}}, {"validation_split": TimeSeriesSplit(5)}], ids=str
)
def test_unseen_category_with_constraint_or_temporal_split(params):
    assert_only_unseen_categories_widen(make_default_pipeline(**params).fit(X, y))


def test_unseen_category_with_validation_set():
    X_val, y_val = make_visits(600, 80, 3)
    model = make_default_pipeline().fit(X, y, regressor__X_val=X_val, regressor__y_val=y_val)
    assert_only_unseen_categories_widen(model)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_unseen_category_with_user_column_transformer(is_sparse):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=is_sparse)
    columns = make_column_transformer((StandardScaler(), ["dose"]), (encoder, ["clinic"]))
    assert_only_unseen_categories_widen(make_pipeline(columns, make_regressor()).fit(X, y))


def test_unseen_category_of_low_cardinality_feature():
    model = make_default_pipeline().fit(*make_visits(1500, 12))
    assert compute_coverage(model, X_unseen, y_unseen) > 0.6
    assert (
        compute_interval_width(model, X_unseen).mean()
        > 3 * compute_interval_width(model, make_visits(500, 12, 1)[0]).mean()
    )


def test_unseen_category_is_predicted_as_average_category(default_model):
    assert compute_rmse(default_model.predict(X_unseen), y_unseen) < 1.1 * compute_rmse(
        X_unseen["dose"], y_unseen
    )


def test_unseen_category_of_irrelevant_feature_does_not_widen_intervals():
    model = make_default_pipeline().fit(
        X, X["dose"] + 0.3 * np.random.default_rng(5).normal(size=len(X))
    )
    assert (
        compute_interval_width(model, X_unseen).mean()
        < 1.15 * compute_interval_width(model, X_known).mean()
    )


def make_random_walk(seed, step):
    """Return a daily random walk with observation noise."""
    rng = np.random.default_rng([seed, 3])
    return np.cumsum(step * rng.normal(size=900)) + 0.4 * rng.normal(size=900)


TIME_FEATURES = {
    "date": pd.DataFrame({"when": pd.date_range("2019-03-01", periods=900)}),
    "number": pd.DataFrame({"year": 2019 + np.arange(900) / 365}),
}


@pytest.mark.slow
@pytest.mark.parametrize("time_feature", TIME_FEATURES)
@pytest.mark.parametrize(
    "validation_split", ["auto", TimeSeriesSplit(5)], ids=["shuffled", "ordered"]
)
def test_intervals_widen_with_forecast_horizon(time_feature, validation_split):
    X = TIME_FEATURES[time_feature]
    train_rows = np.random.default_rng(0).permutation(750)
    train_rows = (
        np.sort(train_rows)
        if time_feature == "number" and validation_split != "auto"
        else train_rows
    )
    coverages, widths = [], []
    # A temporal split calibrates on one validation period, so its coverage varies more by series.
    for y in (
        make_random_walk(seed, 0.2) for seed in range(10 if validation_split == "auto" else 20)
    ):
        model = make_default_pipeline(validation_split=validation_split).fit(
            X.iloc[train_rows], y[train_rows]
        )
        coverages.append(compute_coverage(model, X[750:], y[750:]))
        widths.append(compute_interval_width(model, X[750:]))
    assert 0.78 < np.mean(coverages) < 0.99
    assert np.mean(widths, axis=0)[-15:].mean() > 1.5 * np.mean(widths, axis=0)[:15].mean()


@pytest.mark.parametrize("time_feature", TIME_FEATURES)
def test_stationary_series_keeps_narrow_intervals(time_feature):
    X = TIME_FEATURES[time_feature]
    model = make_default_pipeline().fit(X[:750], make_random_walk(0, 0)[:750])
    assert compute_interval_width(model, X[750:]).mean() < 1.2 * 2 * 1.645 * 0.4


def test_interval_is_independent_of_other_rows(default_model):
    mixed = pd.concat([X_known, X_unseen, X_known[:300].assign(dose=6.0)]).sample(
        frac=1, random_state=0
    )
    assert_allclose(
        predict_interval(default_model, mixed)[-40:], predict_interval(default_model, mixed[-40:])
    )


def test_an_interval_widens_along_a_trend_up_to_a_limit():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=(600, 1))
    model = make_default_pipeline().fit(dose, dose[:, 0] + 0.1 * rng.normal(size=600))
    low, high = predict_interval(model, np.array([[0.0], [10], [1e3], [1e9]])).T
    assert low[1] < 10 < high[1]
    widths = high - low
    assert 5 * widths[0] < widths[1] < widths[2] < 10 * np.ptp(dose)
    assert widths[3] == pytest.approx(widths[2], rel=0.01)
