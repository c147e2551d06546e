"""Import TensorFlow on first use, with its startup logs filtered and joblib's thread limit set."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from types import ModuleType

from skmpg._base.forks import check_fork_safety, import_lock
from skmpg._fit.backend import Backend

_LOG_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"

_FILTER_SCRIPT = r"""
import os, re, sys
for line in sys.stdin.buffer:
    if not re.match(rb"I\d{4} |WARNING: All log messages before absl", line):
        os.write(2, line)
"""
# The filter exits immediately, unless another thread started a process that inherited its pipe.
_FILTER_TIMEOUT_SECONDS = 1


@contextlib.contextmanager
def filter_startup_logs() -> Iterator[None]:
    """Filter the standard error of the whole process. The caller must hold ``import_lock``."""
    if _LOG_LEVEL_VARIABLE in os.environ or "tensorflow" in sys.modules or not _can_filter_stderr():
        yield
        return
    command = [sys.executable, "-I", "-S", "-c", _FILTER_SCRIPT]
    # In a new session, the filter does not receive the SIGINT of Ctrl-C.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert process.stdin is not None
    with process.stdin as pipe, open(os.dup(2), "wb") as stderr:
        os.environ[_LOG_LEVEL_VARIABLE] = "3"
        os.dup2(pipe.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            os.environ.pop(_LOG_LEVEL_VARIABLE, None)
            pipe.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_FILTER_TIMEOUT_SECONDS)


def _can_filter_stderr() -> bool:
    """Return whether there is an interpreter to run the filter, and a stderr for it to inherit."""
    try:
        return bool(sys.executable) and not hasattr(sys, "frozen") and os.get_inheritable(2)
    except OSError:  # A daemon or a GUI application has closed stderr.
        return False


_INSTALL_HINT = (
    "Training, model_ and pickles with `model` or `callbacks` need TensorFlow: run "
    "`pip install tensorflow keras scikeras`. Other fitted models predict without it."
)
_BACKEND_HINT = (
    "skmpg trains with TensorFlow. Set the environment variable KERAS_BACKEND=tensorflow before "
    'Keras is imported, or "backend": "tensorflow" in ~/.keras/keras.json.'
)


def load_backend() -> Backend:
    """Return the subpackage that depends on TensorFlow, importing it on first use."""
    check_fork_safety()
    with import_lock:
        return _initialize_backend()


@functools.cache
def _initialize_backend() -> Backend:
    with filter_startup_logs():
        tf = _import_tensorflow_and_keras()

    # joblib passes each worker's thread limit in this variable, which TensorFlow does not read.
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    has_user_limit = (
        tf.config.threading.get_intra_op_parallelism_threads()
        or "TF_NUM_INTRAOP_THREADS" in os.environ
    )
    if thread_limit.isdecimal() and not has_user_limit:
        with contextlib.suppress(RuntimeError):  # TensorFlow is already initialized.
            tf.config.threading.set_intra_op_parallelism_threads(int(thread_limit))

    from skmpg import _keras

    return _keras


def _import_tensorflow_and_keras() -> ModuleType:
    try:
        import tensorflow as tf
    except ImportError as error:
        raise ImportError(f"Could not import TensorFlow ({error}). {_INSTALL_HINT}") from error
    try:
        import keras
    except (ImportError, ValueError) as error:  # Its backend is not installed, or unknown.
        hint = _INSTALL_HINT if getattr(error, "name", None) == "keras" else _BACKEND_HINT
        raise ImportError(f"Could not import Keras ({error}). {hint}") from error
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(f"Keras's backend is {backend!r}, but {_BACKEND_HINT}")
    return tf
