"""Convert the regressor to its stored form, which ``schema`` defines, and back."""

from dataclasses import fields, is_dataclass
from typing import Any

from scipy import sparse

from skmpg._backend import load_backend
from skmpg._model.state import FitState
from skmpg._serialization.migrations.format_1 import from_format_1
from skmpg._serialization.migrations.format_2 import from_format_2
from skmpg._serialization.migrations.format_3 import from_format_3
from skmpg._serialization.schema import KERAS_TYPE, SPARSE_KEYS, SPARSE_TYPE, TYPE_KEY, TYPES
from skmpg._serialization.versions import Stored, add_format_version, migrate_state

_FIT_STATE_KEY = "_fitted"
_MIGRATIONS = {1: from_format_1, 2: from_format_2, 3: from_format_3}
_TYPE_NAMES = {cls: name for name, (cls, _) in TYPES.items()}


def write_estimator(attributes: dict[str, Any], fit_state: FitState | None) -> Stored:
    """Return the state to pickle. ``attributes`` are parameters and scikit-learn attributes."""
    return add_format_version(attributes | {_FIT_STATE_KEY: _serialize(fit_state)})


def read_estimator(
    stored: Stored, defaults: dict[str, Any]
) -> tuple[dict[str, Any], FitState | None]:
    """Return the attributes and the fit state. A parameter not in ``stored`` gets its default."""
    attributes = defaults | migrate_state(stored, _MIGRATIONS)
    return attributes, _deserialize(attributes.pop(_FIT_STATE_KEY))


def _serialize(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_serialize, value))
    if sparse.issparse(value):
        return {TYPE_KEY: SPARSE_TYPE} | {key: getattr(value, key) for key in SPARSE_KEYS}
    if not is_dataclass(value):
        return value
    if (name := _TYPE_NAMES.get(type(value))) is None:
        return {TYPE_KEY: KERAS_TYPE} | load_backend().save_network(value)
    values = (_serialize(getattr(value, field.name)) for field in fields(value))
    return {TYPE_KEY: name} | dict(zip(TYPES[name][1], values, strict=True))


def _deserialize(stored: Any) -> Any:
    if isinstance(stored, tuple):
        return tuple(map(_deserialize, stored))
    if not isinstance(stored, dict) or TYPE_KEY not in stored:
        return stored
    if stored[TYPE_KEY] == SPARSE_TYPE:
        *arrays, shape = (stored[key] for key in SPARSE_KEYS)
        return sparse.csr_array(tuple(arrays), shape)
    if stored[TYPE_KEY] == KERAS_TYPE:
        return load_backend().load_network(stored)
    cls, keys = TYPES[stored[TYPE_KEY]]
    return cls(*(_deserialize(stored[key]) for key in keys))
