"""A warm start keeps the optimizer state that still applies, and resets the rest."""

import pickle

import keras
import pytest
from conftest import make_nonlinear_data, make_plain_regressor
from numpy.testing import assert_allclose, assert_array_equal

X, y = make_nonlinear_data()
STEPS_PER_EPOCH = 8  # 240 training rows in batches of 32.


class StepCounter(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.step_count = int(self.model.optimizer.iterations.numpy())


@pytest.fixture
def model():
    return make_plain_regressor(warm_start=True, epochs=1, callbacks=[StepCounter()]).fit(X, y)


def get_step_count(model):
    return model.callbacks_[0].step_count


def test_pickle_preserves_the_optimizer_state(model):
    loaded = pickle.loads(pickle.dumps(model.set_params(callbacks=None)))
    loaded.set_params(callbacks=[StepCounter()])
    assert_array_equal(loaded.fit(X, y).predict(X), model.fit(X, y).predict(X))
    assert get_step_count(loaded) == 2 * STEPS_PER_EPOCH


def test_two_warm_started_epochs_equal_one_fit_of_two_epochs():
    batch = X[:32], y[:32]  # With one batch in an epoch, the row order has no effect.
    expected = make_plain_regressor(validation_split=0, epochs=2).fit(*batch)
    model = make_plain_regressor(validation_split=0, epochs=1, warm_start=True)
    model.fit(*batch).fit(*batch)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-5)


def test_the_optimizer_restarts_if_no_state_was_stored():
    model = make_plain_regressor(epochs=1, callbacks=[StepCounter()]).fit(X, y)
    assert get_step_count(model.set_params(warm_start=True).fit(X, y)) == STEPS_PER_EPOCH
    assert model.n_iter_ == 2


def test_a_change_of_dropout_keeps_the_optimizer_state(model):
    assert get_step_count(model.set_params(dropout=0.1).fit(X, y)) == 2 * STEPS_PER_EPOCH
    assert get_step_count(model.set_params(dropout=0.0).fit(X, y)) == 3 * STEPS_PER_EPOCH


def test_a_change_of_optimizer_keeps_only_the_weights(model):
    expected = model.predict(X)
    model.set_params(optimizer="sgd", learning_rate=1e-12).fit(X, y)
    assert get_step_count(model) == STEPS_PER_EPOCH
    assert_allclose(model.predict(X), expected, atol=1e-6)
