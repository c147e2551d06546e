"""The BLAS thread limit is restored when the last call that holds it returns."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
from conftest import make_linear_regressor, make_nonlinear_data
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

TIMEOUT_SECONDS = 120


def fit_with_hook(hook):
    """Fit one epoch, and call `hook()` while `fit` is running."""
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: hook())
    make_linear_regressor(callbacks=[callback]).fit(*make_nonlinear_data())


def get_thread_counts(blas):
    return {library["num_threads"] for library in blas.info()}


@pytest.fixture
def blas():
    """The BLAS libraries, set to two threads."""
    controller = ThreadpoolController().select(user_api="blas")
    with controller.limit(limits=2):
        yield controller


def test_user_limit_removed_during_fit_is_not_reapplied():
    with threadpool_limits(2):
        expected = threadpool_info()
        user_limit = threadpool_limits(1)
        fit_with_hook(user_limit.restore_original_limits)
        assert threadpool_info() == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_during_fit_restores_its_thread_counts(blas):
    observed = {}

    def fork_child():
        if not (child_pid := os.fork()):
            try:
                os._exit(0 if get_thread_counts(blas) == {2} else 1)
            finally:
                os._exit(2)  # An exception must not resume pytest in the child.
        observed["child_exit_code"] = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        observed["parent_thread_counts"] = get_thread_counts(blas)

    fit_with_hook(fork_child)
    assert observed == {"child_exit_code": 0, "parent_thread_counts": {1}}


def test_concurrent_fits_hold_the_limit_until_the_last_one_returns(blas):
    first_started, second_started = threading.Event(), threading.Event()
    thread_counts = []

    def wait_for_second_fit():
        first_started.set()
        assert second_started.wait(TIMEOUT_SECONDS)

    def wait_for_first_fit():
        second_started.set()
        first_fit.result(TIMEOUT_SECONDS)
        thread_counts.append(get_thread_counts(blas))

    with ThreadPoolExecutor(1) as executor:
        first_fit = executor.submit(fit_with_hook, wait_for_second_fit)
        assert first_started.wait(TIMEOUT_SECONDS)
        fit_with_hook(wait_for_first_fit)
    assert thread_counts == [{1}]
    assert get_thread_counts(blas) == {2}
