"""The log-link losses: totals, exposure and weak signals."""

import numpy as np
import pytest
from conftest import make_regressor
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import TimeSeriesSplit


def make_policies(n_rows, seed):
    rng = np.random.default_rng(seed)
    X, exposure = rng.normal(size=(n_rows, 4)), rng.uniform(0.1, 1, n_rows)
    rate = np.exp(-1 + 0.4 * X[:, 0] - 0.2 * X[:, 1])
    return X, rng.poisson(rate * exposure) / exposure, exposure, rate


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "poisson"},
        {"loss": "poisson", "early_stopping": False, "epochs": 2},
        {"loss": "poisson", "validation_split": TimeSeriesSplit(5)},
        {"loss": "tweedie", "tweedie_power": 1.8},
        {"loss": "gamma"},
    ],
)
def test_weighted_total_of_predictions_equals_that_of_the_target(settings):
    X, y, exposure, _ = make_policies(300, 0)
    y = (y + (settings["loss"] == "gamma")) * np.random.default_rng(0).lognormal(7, 1.5, len(y))
    y[0] = 100 * y.max()  # One huge claim is part of the total, not a data error.
    predicted = make_regressor(**settings).fit(X, y, exposure).predict(X)
    assert exposure @ predicted == pytest.approx(exposure @ y, rel=1e-4)


@pytest.mark.slow
def test_a_weak_signal_is_fitted_as_well_as_by_a_glm():
    X_test, _, _, rate = make_policies(2000, 99)
    errors = [
        [
            mean_poisson_deviance(rate, model.fit(*make_policies(400, seed)[:3]).predict(X_test))
            for model in (make_regressor(loss="poisson"), PoissonRegressor(alpha=1e-3))
        ]
        for seed in range(6)
    ]
    deviance, glm_deviance = np.mean(errors, axis=0)
    assert deviance < 1.25 * glm_deviance
