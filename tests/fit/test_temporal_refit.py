"""A temporal split selects the epoch on the latest rows, and a refit then trains on them too."""

import numpy as np
import pytest
from conftest import compute_rmse, make_plain_regressor, make_regressor
from numpy.testing import assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

from skmpg import predict_interval

rng = np.random.default_rng(0)
day = np.arange(440.0)
X = np.column_stack([day, rng.normal(size=(440, 3))])
noise = 0.2 * rng.normal(size=440)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson"])
def test_late_level_shift_is_extrapolated(loss):
    y = 5 + 5 * (day > 350) + X[:, 1] + noise
    model = make_regressor(loss=loss, validation_split=TimeSeriesSplit(5)).fit(X[:400], y[:400])
    assert compute_rmse(model.predict(X[400:]), y[400:]) < 1.5
    assert_array_equal(model.validation_indices_[0], np.arange(334, 400))


def test_trend_is_extrapolated():
    y = day / 20 + X[:, 1] + noise
    model = make_regressor(validation_split=TimeSeriesSplit(5)).fit(X[:300], y[:300])
    assert compute_rmse(model.predict(X[300:]), y[300:]) < 0.4


def test_plain_network_is_refitted_and_can_warm_start():
    y = 5 * (day > 350) + noise
    model = make_plain_regressor(
        validation_split=TimeSeriesSplit(5), warm_start=True, learning_rate=0.01
    )
    for _ in range(2):
        assert model.fit(X[:400], y[:400]).predict(X[380:400]).mean() > 3
        assert predict_interval(model, X).shape == (440, 2)
    assert model.n_iter_ == 40


def test_x_val_rows_are_never_trained_on():
    y = 5 * (day > 350) + X[:, 1] + noise
    model = make_regressor().fit(X[:334], y[:334], X_val=X[334:400], y_val=y[334:400])
    assert abs(model.predict(X[400:]).mean()) < 1
