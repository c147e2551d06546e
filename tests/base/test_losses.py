"""Unit tests of the built-in losses."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_tweedie_deviance

from skmpg._base.losses import LOSSES

LOSS_PARAMETERS = {None: 0.0, "quantile": 0.8, "tweedie_power": 1.3}
LOSS_BY_NAME = {
    loss_class.name: loss_class(LOSS_PARAMETERS[loss_class.parameter_name])
    for loss_class in LOSSES.values()
}
parametrize_losses = pytest.mark.parametrize("loss", LOSS_BY_NAME.values(), ids=LOSS_BY_NAME)

rng = np.random.default_rng(0)
y = rng.gamma(1, 2, (200, 2))
weight = rng.uniform(0, 2, 200)


@parametrize_losses
def test_best_constant_minimizes_the_loss(loss):
    best = loss.compute_best_constant(y, weight)
    for perturbed in (best * 0.98, best * 1.02):
        assert (weight @ loss.compute(np, y, best) < weight @ loss.compute(np, y, perturbed)).all()


@parametrize_losses
def test_loss_is_homogeneous_of_its_degree(loss):
    y_small = y / 100  # In the quadratic region of the Huber loss.
    expected = 2**loss.degree * loss.compute(np, y_small, y_small[::-1])
    assert_allclose(loss.compute(np, 2 * y_small, 2 * y_small[::-1]), expected, rtol=1e-6)


@parametrize_losses
def test_keras_and_numpy_agree(loss):
    assert_allclose(
        loss.compute(keras.ops, y, y[::-1]), loss.compute(np, y, y[::-1]), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie"])
def test_deviances_are_half_of_scikit_learns(name):
    loss = LOSS_BY_NAME[name]
    y_true, y_pred = y.T
    expected = mean_tweedie_deviance(y_true, y_pred, power=loss.variance_power)
    assert_allclose(2 * loss.compute(np, y_true, y_pred).mean(), expected)
