"""Undocumented behavior of Keras and TensorFlow. ``test_internals.py`` fails if it changes."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from tensorflow.core.protobuf.config_pb2 import CallableOptions

# Keras looks up this attribute on the model at each access to ``callback.model``.
MODEL_ACCESS_ATTRIBUTE = "state_sync"

# Large enough that one step of decay changes a float32 weight at any usable learning rate.
_PROBE_WEIGHT_DECAY = 1e6


def make_session_callable(
    session: Any, inputs: list[Any], outputs: list[Any]
) -> Callable[..., list[np.ndarray]]:
    """Return a function that feeds ``inputs`` and fetches ``outputs`` directly in C++.

    ``Session.make_callable`` validates each argument in Python. That holds the GIL for longer than
    an epoch on a small dataset takes.
    """
    options = CallableOptions(
        feed=[tensor.name for tensor in inputs], fetch=[tensor.name for tensor in outputs]
    )
    return session._make_callable_from_options(options)


def is_profiling(callback: keras.callbacks.TensorBoard) -> bool:
    """Return whether ``profile_batch`` enables profiling."""
    return callback._should_trace


def get_restored_epoch(model: object) -> int:
    """Return the initial epoch that ``BackupAndRestore`` has set on ``model``, or 0."""
    return vars(model).get("_initial_epoch", 0)


def find_decayed_weights(model: keras.Model) -> tuple[bool, ...]:
    """Return, for each trainable weight, whether the model's optimizer applies weight decay to it.

    The optimizer config omits ``exclude_from_weight_decay``, so this applies zero gradients and
    checks which weights changed. The weights are restored; the optimizer state is not.
    """
    if not model.optimizer.weight_decay:
        return ()
    variables = model.trainable_variables
    original_values = [variable.numpy() for variable in variables]
    for variable in variables:
        variable.assign(np.ones(variable.shape))
    weight_decay = model.optimizer.weight_decay
    model.optimizer.weight_decay = _PROBE_WEIGHT_DECAY
    model.optimizer.apply([keras.ops.zeros_like(variable) for variable in variables], variables)
    model.optimizer.weight_decay = weight_decay
    is_decayed = tuple(bool((variable.numpy() != 1).any()) for variable in variables)
    for variable, array in zip(variables, original_values, strict=True):
        variable.assign(array)
    return is_decayed
