"""Threads, forks, interrupts and global state."""

import _thread
import os
import random
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor, run_python
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

X, y = make_nonlinear_data()


def test_concurrent_fits_match_serial_fits():
    def fit_predict(seed):
        return make_plain_regressor(random_state=seed, epochs=200).fit(X, y).predict(X)

    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(fit_predict, range(8))), list(map(fit_predict, range(8))))


def test_predictions_do_not_depend_on_the_thread_limit():
    def fit_with_limit(thread_limit):
        with threadpool_limits(thread_limit):
            return make_plain_regressor(epochs=600, n_networks=2).fit(X, y)

    assert_array_equal(fit_with_limit(2).predict(X), fit_with_limit(1).predict(X))


def test_fit_does_not_modify_global_state():
    def get_global_state():
        rng_states = random.getstate(), repr(np.random.get_state())  # noqa: NPY002
        return rng_states, list(warnings.filters), dict(os.environ)

    expected = get_global_state()
    model = make_regressor(random_state=None, dropout=0.1, n_networks=2, validation_split=0.5)
    model.fit(X, y)
    assert model.model_.count_params() > 0
    assert get_global_state() == expected


@pytest.fixture
def default_sigint_handler():
    """Install Python's SIGINT handler, because a shell's background job ignores the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_interrupted_refit_keeps_the_previous_fit(default_sigint_handler):
    model = make_plain_regressor().fit(X, y)
    expected = model.predict(X)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.set_params(epochs=10**5).fit(X[:, :2], -y)
    assert_array_equal(model.predict(X), expected)
    assert_array_equal(model.set_params(epochs=20).fit(X, y).predict(X), expected)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_new_process_logs_nothing_limits_threads_and_raises_on_fit_after_fork(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    code = """
        import os, warnings, numpy as np
        from skmpg import KerasMPGRegressor
        X = np.random.default_rng(0).normal(size=(50, 2))
        model = KerasMPGRegressor(embedding_size=0, n_networks=1).fit(X, X[:, 0] > 0)
        import tensorflow as tf
        print(tf.config.threading.get_intra_op_parallelism_threads(), flush=True)
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork():
            os.wait()
        else:
            try:
                print(len(model.predict(X)))
                model.fit(X, X[:, 1])
            except RuntimeError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
    """
    assert run_python(code, env={"OMP_NUM_THREADS": "1"}) == ("1\n50\nTrue\n", "")
