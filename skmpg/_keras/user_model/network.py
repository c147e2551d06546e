"""A trained user model, and the specification needed to rebuild it."""

import inspect
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from skmpg._base.forks import check_fork_safety
from skmpg._model.operations import Call, Operations

# The random generators are global, so only one thread at a time may build a model.
_build_lock = threading.RLock()


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the global generators that Keras layers draw from, and restore their state on exit."""
    with _build_lock, tf.device("/CPU:0"):
        python_state = random.getstate()
        numpy_state = np.random.get_state()  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


@dataclass(frozen=True)
class ModelSpec:
    """The arguments needed to rebuild a user model."""

    model: Any  # The estimator's `model` parameter at fit time.
    input_count: int
    target_shape: tuple[int, ...]  # y.shape[1:]
    seed: int


@dataclass(frozen=True)
class UserNetwork:
    """Holds an uncompiled functional model from (rows, inputs) to (rows, targets)."""

    model: keras.Model
    spec: ModelSpec | None = None

    @property
    def member_count(self) -> int:
        return 1

    def lower(self, dropout: float) -> Operations:
        return (Call(self),)

    def select_members(self, members: np.ndarray) -> Self:
        return self

    def __call__(self, z: np.ndarray) -> np.ndarray:
        check_fork_safety()
        with tf.device("/CPU:0"):
            predicted = self.model(z.astype(np.float32), training=False)
        return np.asarray(predicted, dtype=float)


def find_custom_objects(model: keras.Model) -> dict[str, Any]:
    """Return the custom classes and functions in ``model``, so they need no registration."""
    component_types = (
        keras.Layer,
        keras.Regularizer,
        keras.Initializer,
        keras.constraints.Constraint,
        keras.Loss,
    )
    custom_objects = {}
    visited_ids = set()
    pending = [model, *model.layers]
    while pending:
        item = pending.pop()
        if id(item) in visited_ids:
            continue
        visited_ids.add(id(item))
        if isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, component_types):
            pending += [type(item), *vars(item).values()]
        elif callable(item) and hasattr(item, "__qualname__"):
            package = str(getattr(item, "__module__", "keras")).partition(".")[0]
            if package not in ("keras", "tensorflow") and not inspect.ismethod(item):
                custom_objects[keras.saving.get_registered_name(item)] = item
    return custom_objects
