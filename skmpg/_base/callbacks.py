"""Copy Keras callbacks for one fit, sharing the external objects that they report to."""

import copy
import inspect
from collections import deque
from types import MethodType
from typing import Any

# Instances from these packages are state to copy, such as a best score or a list of losses.
_DATA_PACKAGES = {"builtins", "collections", "keras", "numpy", "pandas", "random", "types"}


def copy_callbacks(callbacks: Any) -> Any:
    """Deep-copy a callback or a list of them, so that no two fits share early-stopping state.

    External objects, such as an Optuna trial, a logger or an open file, are shared with the
    original, because anything reported to a copy would be lost.
    """
    external_objects: dict[int, Any] = {}
    _collect_external_objects(callbacks, None, external_objects, set())
    return copy.deepcopy(callbacks, memo=external_objects)


def _collect_external_objects(
    value: Any, owner_module: str | None, external_objects: dict[int, Any], visited_ids: set[int]
) -> None:
    """Add the external objects reachable from ``value`` to ``external_objects``, keyed by id.

    Instances of classes from ``owner_module`` are internal to the object that holds ``value``.
    It is None for a constructor argument, which is external even if it is from the same module.
    """
    if id(value) in visited_ids:
        return
    visited_ids.add(id(value))
    value_type = type(value)
    module = value_type.__module__
    if isinstance(value, MethodType):
        _collect_external_objects(value.__self__, None, external_objects, visited_ids)
    elif isinstance(value, dict | list | tuple | set | deque):
        for item in value.values() if isinstance(value, dict) else value:
            _collect_external_objects(item, owner_module, external_objects, visited_ids)
    elif hasattr(value_type, "on_epoch_end") or module == owner_module:
        init_parameters = inspect.signature(value_type.__init__).parameters
        for name, item in getattr(value, "__dict__", {}).items():
            item_owner_module = None if name.lstrip("_") in init_parameters else module
            _collect_external_objects(item, item_owner_module, external_objects, visited_ids)
    elif module.partition(".")[0] not in _DATA_PACKAGES:
        external_objects[id(value)] = value
