"""``loss="auto"`` selects a log link where it has the lower held-out error."""

import pickle

import keras
import numpy as np
import pytest
from conftest import (
    compute_coverage,
    compute_interval_width,
    make_clinics,
    make_default_pipeline,
    make_plain_regressor,
    make_visits,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

from skmpg import make_mpg_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:Column")


def make_bills(n_rows, seed, n_clinics=30):
    """Return clinics whose sizes differ a thousandfold, their bills, and the expected bills."""
    X, effect, noise = make_clinics(n_rows, n_clinics, seed)
    mean = np.exp(4 + 2 * effect + 0.2 * X["dose"].to_numpy())
    return X, mean * np.exp(0.1 * noise - 0.005), mean


X, y, _ = make_bills(1500, 0)
X_test, y_test, mean = make_bills(1000, 1)
is_small = mean < np.quantile(mean, 0.2)


def assert_errors_are_proportional(model):
    assert model[-1].loss_ == "tweedie"
    predicted = model.predict(X_test).reshape(1000, -1)[:, 0]
    widths = compute_interval_width(model, X_test).reshape(1000, -1)[:, 0]
    assert np.abs(predicted / mean - 1)[is_small].mean() < 0.1
    assert 0.25 < np.median((widths / mean)[is_small]) < 0.7


@pytest.fixture(scope="module")
def fitted():
    return make_default_pipeline().fit(X, y)


def test_errors_are_proportional_to_the_target_scale(fitted):
    assert_errors_are_proportional(fitted)
    assert 0.84 < compute_coverage(fitted, X_test, y_test) < 0.96
    assert fitted.predict(X).sum() == pytest.approx(y.sum())


def test_log_link_is_selected_with_weights_and_groups():
    weight = np.arange(len(y)) % 4
    arguments = {"regressor__sample_weight": weight, "regressor__groups": np.arange(len(y)) // 3}
    assert_errors_are_proportional(
        make_default_pipeline().fit(X, np.where(weight, y, -1), **arguments)
    )


def test_log_link_is_selected_with_x_val():
    X_val, y_val, _ = make_bills(1500, 3)
    assert_errors_are_proportional(
        make_default_pipeline().fit(X, y, regressor__X_val=X_val, regressor__y_val=y_val)
    )


def test_log_link_is_selected_with_a_temporal_split():
    assert_errors_are_proportional(
        make_default_pipeline(validation_split=TimeSeriesSplit(5)).fit(X, y)
    )


@pytest.mark.slow
def test_log_link_is_selected_for_multiple_targets_with_missing_values():
    second = np.where(np.arange(len(y)) % 3, 7 * y, np.nan)
    assert_errors_are_proportional(make_default_pipeline().fit(X, np.column_stack([y, second])))


def test_warm_start_keeps_the_link_after_pickling(fitted):
    model = pickle.loads(pickle.dumps(fitted)).set_params(regressor__warm_start=True)
    assert_errors_are_proportional(model.fit(*make_bills(1500, 2, n_clinics=35)[:2]))


def test_warm_start_with_negative_targets_raises_under_a_log_link(fitted):
    model = pickle.loads(pickle.dumps(fitted)).set_params(regressor__warm_start=True)
    with pytest.raises(ValueError, match="loss='auto' chose.*from scratch"):
        model.fit(X, y - 20)
    assert_array_equal(model.predict(X_test), fitted.predict(X_test))


def test_no_op_callback_does_not_change_the_link(fitted):
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: None)
    assert_allclose(
        make_default_pipeline(callbacks=[callback]).fit(X, y).predict(X),
        fitted.predict(X),
        rtol=1e-5,
    )


def test_callback_logs_match_history():
    losses = []
    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: losses.append(logs["loss"])
    )
    expected = make_default_pipeline(callbacks=[callback]).fit(X, y)[-1].history_["loss"]
    assert losses == expected


def test_additive_effects_keep_the_identity_link_for_a_skewed_target():
    X, y = make_visits(1500, 30)
    X["dose"] = np.exp(X["dose"])
    assert make_default_pipeline().fit(X, 10 + y + 5 * X["dose"])[-1].loss_ == "squared_error"


def test_explicit_loss_and_plain_network_keep_the_identity_link():
    for model in (
        make_default_pipeline(loss="squared_error"),
        make_mpg_pipeline(make_plain_regressor()),
    ):
        assert model.fit(X, y)[-1].loss_ == "squared_error"
