"""Limit the threads of BLAS, and run NumPy code on a thread pool within the user's limit."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Return the controller of the loaded BLAS libraries. Finding them takes milliseconds."""
    return ThreadpoolController().select(user_api="blas")


class _SharedBlasLimit:
    """A reference-counted limit of one thread on the BLAS libraries.

    threadpoolctl requires the thread that set a limit to restore it, and the first caller may
    finish before the others. So a dedicated thread does both.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.original_thread_counts: list[int] = []  # Per library, while the limit is held.

    def acquire(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.original_thread_counts = _get_thread_counts()
                self._is_set = threading.Event()
                self._is_released = threading.Event()
                self._owner_thread = threading.Thread(target=self._hold_limit, daemon=True)
                self._owner_thread.start()
            self.reference_count += 1

    def wait_until_set(self) -> None:
        self._is_set.wait()

    def release(self) -> None:
        with self.lock:
            self.reference_count -= 1
            if not self.reference_count:
                self._is_released.set()
                self._owner_thread.join()

    def _hold_limit(self) -> None:
        try:
            _get_blas_controller().limit(limits=1)
        finally:
            self._is_set.set()
        self._is_released.wait()
        self.restore_thread_counts()

    def restore_thread_counts(self) -> None:
        thread_counts = self.original_thread_counts
        self.original_thread_counts = []
        libraries = _get_blas_controller().lib_controllers
        for library, thread_count in zip(libraries, thread_counts, strict=False):
            if library.get_num_threads() == 1:  # Otherwise the user has set a new limit meanwhile.
                library.set_num_threads(thread_count)


_shared_limit = _SharedBlasLimit()


def get_thread_limit() -> int:
    """Return the user's BLAS thread count, which joblib and ``OMP_NUM_THREADS`` already limit."""
    with _shared_limit.lock:
        return min(_shared_limit.original_thread_counts or _get_thread_counts(), default=1)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS calls on the calling thread only, and restore the user's limit on exit.

    Multithreaded BLAS rounds differently for each thread count, so a fit would depend on
    ``n_jobs``. Its threads also busy-wait after a call, and so compete with this package's.
    """
    limit = _shared_limit  # A fork rebinds the global, and this instance must be the one released.
    limit.acquire()
    try:
        limit.wait_until_set()
        # In some libraries, such as MKL, the limit is thread-local.
        needs_local_limit = max(_get_thread_counts(), default=1) > 1
        with _get_blas_controller().limit(limits=1) if needs_local_limit else nullcontext():
            yield
    finally:
        limit.release()


def map_on_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Return ``function(item)`` for each item, using up to ``get_thread_limit()`` threads."""
    thread_count = min(get_thread_limit(), len(items))
    if thread_count <= 1:
        return [function(item) for item in items]
    with limit_blas_threads(), ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(limit_blas_threads()(function), items))


def _get_thread_counts() -> list[int]:
    return [library.get_num_threads() for library in _get_blas_controller().lib_controllers]


def _reset_limit_after_fork() -> None:
    """A fork does not copy the threads that hold the limit, so none would release it."""
    global _shared_limit
    inherited_limit = _shared_limit
    _shared_limit = _SharedBlasLimit()
    if inherited_limit.original_thread_counts:
        inherited_limit.restore_thread_counts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_limit_after_fork)
