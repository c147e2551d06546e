"""Unit tests of the ridge solver, and the linear model through the public API."""

import numpy as np
import pytest
from conftest import make_regressor
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV, TweedieRegressor

from skmpg._base.ridge import PENALTIES, RidgeProblem


@pytest.mark.parametrize("shape", [(60, 5), (30, 80)])
def test_ridge_equals_scikit_learn(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    weight = rng.uniform(0.5, 2, shape[0])
    weight /= weight.mean()
    y = 5 * X[:, 0] + rng.normal(size=shape[0])
    problem = RidgeProblem(X, weight)
    fit = problem.fit(y)
    expected = RidgeCV(PENALTIES).fit(X, y, weight)
    assert_allclose((X + 1) @ fit.coef + fit.intercept, expected.predict(X + 1), atol=1e-6)

    is_excluded = np.arange(len(y)) % 4 == 0
    coef, intercept = problem.fit_without(y, 2.0, is_excluded)
    expected = Ridge(2.0).fit(X[~is_excluded], y[~is_excluded], weight[~is_excluded])
    assert_allclose(X @ coef + intercept, expected.predict(X), atol=1e-6)


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_log_linear_data_gives_the_slopes_of_a_glm(loss, power):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, size=(2000, 4))
    exposure = rng.uniform(0.1, 1, 2000)
    y = rng.gamma(20, np.exp(X @ [0.4, -0.2, 0.1, 0.3]) / 20)
    # At this learning rate the networks keep their initial weights, so the linear model predicts.
    model = make_regressor(loss=loss, learning_rate=1e-12).fit(X, y, exposure)
    expected = TweedieRegressor(power=power, alpha=0, tol=1e-8).fit(X, y, exposure).coef_
    slopes = np.log(model.predict(np.eye(4)) / model.predict(np.zeros((4, 4))))
    assert_allclose(slopes, expected, atol=3e-3)
