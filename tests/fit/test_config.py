"""The values that "auto" resolves to, and training on two threads."""

import pickle
import threading

import keras
import numpy as np
import pytest
from conftest import make_nonlinear_data, make_regressor
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from skmpg import predict_interval

pytestmark = pytest.mark.slow

X, y = make_nonlinear_data(6500)


def count_networks(row_count):
    X = np.random.default_rng(0).normal(size=(row_count, 4))
    model = make_regressor(epochs=1, early_stopping=False).fit(X, X[:, 0])
    return len(model.validation_indices_)


def test_larger_datasets_get_fewer_networks():
    assert [count_networks(n) for n in (300, 6000, 6001, 300_000)] == [8, 8, 4, 4]


def test_explicit_parameters_override_the_preset():
    # No epoch after the first can meet this min_delta, so patience alone sets the epoch count.
    model = make_regressor(n_networks=7, hidden_layer_sizes=(256,), patience=20, min_delta=0.99)
    model.fit(*make_nonlinear_data(30_000, noise=1))
    assert len(model.validation_indices_) == 7
    assert len({rows.tobytes() for rows in model.validation_indices_}) == 7
    assert any(256 in array.shape for array in model.model_.get_weights())
    assert model.n_iter_ == 21


def test_a_list_of_activations_must_match_the_layers():
    with pytest.raises(ValueError, match="set hidden_layer_sizes too"):
        make_regressor(activation=["relu", "tanh"]).fit(*make_nonlinear_data(7000))


def test_results_do_not_depend_on_thread_count():
    results = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            model = make_regressor().fit(X, y)
            results.append((model.predict(X), model.history_["val_loss"]))
    assert_array_equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    assert model.best_epoch_ == np.argmin(model.history_["val_loss"])

    X_test, y_test = make_nonlinear_data(3000, seed=1)
    assert model.score(X_test, y_test) > 0.98
    low, high = predict_interval(model, X_test).T
    assert 0.87 < np.mean((low <= y_test) & (y_test <= high)) < 0.94


def test_both_workers_resume_from_a_pickled_checkpoint():
    model = make_regressor(warm_start=True, epochs=3, early_stopping=False).fit(X, y)
    losses = pickle.loads(pickle.dumps(model)).fit(X, y).history_["val_loss"]
    assert losses == sorted(losses, reverse=True)
    assert len(losses) == 6


def raise_in_second_epoch(epoch, logs):
    if epoch == 1:
        raise ValueError("The callback failed.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": 1e12}, "Training diverged"),
        (
            {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=raise_in_second_epoch)]},
            "The callback failed",
        ),
    ],
)
def test_a_failed_fit_leaves_no_worker_thread(settings, message):
    thread_count = threading.active_count()
    with threadpool_limits(2), pytest.raises(ValueError, match=message):
        make_regressor(**settings).fit(X, y)
    assert threading.active_count() == thread_count
