"""Predictions and intervals share the target's bounds, which are inferred from the data."""

import numpy as np
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from scipy.special import expit

from skmpg import predict_interval

X, _ = make_nonlinear_data(900)
X_test = 1.5 * make_nonlinear_data(2000, seed=1)[0]


def assert_within_bounds(model, low, high):
    for values in (model.predict(X_test), predict_interval(model, X_test, 0.98)):
        assert low <= values.min()
        assert values.max() <= high


@pytest.mark.parametrize("loss", ["auto", "squared_error", "absolute_error"])
def test_a_count_is_never_negative(loss):
    y = np.random.default_rng(1).poisson(np.exp(1.2 * X[:, 1] - 0.5))
    assert_within_bounds(make_regressor(loss=loss).fit(X, y), 0, np.inf)


@pytest.mark.parametrize("upper_bound", [1, 100])
@pytest.mark.parametrize("loss", ["auto", "poisson"])
def test_fraction_or_percentage_stays_within_its_bounds(upper_bound, loss):
    y = np.random.default_rng(1).binomial(8, expit(2 * X[:, 0] - 2 * X[:, 2])) / 8 * upper_bound
    assert_within_bounds(make_regressor(loss=loss).fit(X, y), 0, upper_bound)


def test_target_below_100_by_chance_has_no_upper_bound():
    y = 60 + 15 * X[:, 0] + np.random.default_rng(1).normal(size=len(X))
    model = make_regressor().fit(X[y < 99.5], y[y < 99.5])
    beyond = [[3.5, 0, 0, 0]]
    [(low, high)] = predict_interval(model, beyond)
    assert 100 < low < model.predict(beyond)[0] < high


def test_decreasing_trend_may_cross_zero():
    week = np.arange(70.0)[:, None]
    y = 160 - 2 * week[:, 0] + np.random.default_rng(1).normal(size=70)
    model = make_regressor().fit(week, y)
    assert model.predict([[95.0]])[0] == pytest.approx(-30, abs=4)
    assert predict_interval(model, [[95.0]])[0, 0] < -30


def test_rows_with_zero_weight_do_not_affect_bounds():
    y = (X[:, 0] + 0.3 * make_nonlinear_data(900, 2)[0][:, 0]).clip(0)
    is_excluded = np.arange(900) < 50
    assert_within_bounds(
        make_regressor().fit(X, np.where(is_excluded, -5, y), 1.0 - is_excluded), 0, np.inf
    )


def test_warm_start_drops_a_bound_that_its_targets_violate():
    y = X[:, 0] + 0.3 * make_nonlinear_data(900, 2)[0][:, 0]
    model = make_regressor(loss="squared_error", warm_start=True).fit(X, y.clip(0))
    assert_within_bounds(model.fit(X, y.clip(0)), 0, np.inf)
    assert model.fit(X, y).predict(X_test).min() < -1.5


def test_plain_network_predictions_are_not_bounded():
    assert make_plain_regressor().fit(X, X[:, 0].clip(0)).predict(X_test).min() < 0
