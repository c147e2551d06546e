"""Detect whether this process was forked from one in which TensorFlow was running."""

import os
import sys
import threading

# Held while TensorFlow is imported. In a child forked meanwhile, no thread would release it.
import_lock = threading.Lock()
_is_unsafe_fork = False


def check_fork_safety() -> None:
    """Raise RuntimeError if TensorFlow would hang, waiting for threads that a fork did not copy."""
    if _is_unsafe_fork:
        raise RuntimeError(
            "This process was forked after its parent started TensorFlow, which would "
            "hang here. Use joblib's default loky backend, or multiprocessing's "
            "'spawn' start method."
        )


def _is_tensorflow_running() -> bool:
    """Return whether its thread pools exist. An import alone, as in a fork server, creates none."""
    if (tf := sys.modules.get("tensorflow")) is None:
        return False
    try:
        # The only public indication is that changing the thread count then raises RuntimeError.
        thread_count = tf.config.threading.get_inter_op_parallelism_threads()
        tf.config.threading.set_inter_op_parallelism_threads(thread_count + 1)
        tf.config.threading.set_inter_op_parallelism_threads(thread_count)
    except (RuntimeError, AttributeError):  # The latter if the fork interrupted the import.
        return True
    return False


def _record_fork() -> None:
    global _is_unsafe_fork
    _is_unsafe_fork = import_lock.locked() or _is_tensorflow_running()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
