"""The stored form of the column transformers: their parameters, and a dict for each column.

A column's keys are the fields of its dataclass, except for those in ``_STORED_KEYS``.
"""

import re
from ast import literal_eval
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from skmpg._preprocessing.categorical import CategoricalEncoding
from skmpg._preprocessing.date_parsing import DateFormat
from skmpg._preprocessing.normalization import MISSING_CATEGORY, normalize_text, to_category
from skmpg._preprocessing.numeric import NumericEncoding
from skmpg._preprocessing.temporal import TemporalEncoding, Zone
from skmpg._preprocessing.text import TextEncoding
from skmpg._serialization.versions import Stored, add_format_version, migrate_state

_COLUMNS_KEY = "columns_"
_STORED_KEYS = {
    "categories": "levels",
    "has_rare_categories": "had_rare",
    "missing_fraction": "gap_share",
    "sentinels": "fills",
    "tokens": "markers",
}
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}
# Format 1 stored only whether a column had missing values. Any fraction in (0, 1) encodes that.
UNKNOWN_MISSING_FRACTION = 0.5
_BYTES_REPR = re.compile(r"""b(['"])((?!\1|\\)[ -~]|\\[\\'nrt]|\\x[0-9a-f]{2})*\1""")


@dataclass(frozen=True)
class StepFormat:
    """The reader and the migrations for one class of column transformer."""

    read_column: Callable[[Stored], Any]
    from_format_1: Callable[[Stored], Stored] = dict
    column_from_format_2: Callable[[Stored], Stored] = dict

    def write(self, attributes: dict[str, Any]) -> Stored:
        return _map_columns(add_format_version(attributes), _to_dict)

    def read(self, stored: Stored, defaults: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes. A parameter not in ``stored`` gets its default."""
        state = migrate_state(stored, {1: self.from_format_1, 2: self._from_format_2})
        return _map_columns(defaults | state, self.read_column)

    def _from_format_2(self, state: Stored) -> Stored:
        state["_container"] = state.get("_sklearn_output_config", {}).get("transform")
        return _map_columns(state, self.column_from_format_2)


def _map_columns(state: Stored, convert: Callable[[Any], Any]) -> Stored:
    if _COLUMNS_KEY not in state:
        return state
    return state | {_COLUMNS_KEY: list(map(convert, state[_COLUMNS_KEY]))}


def _to_dict(value: Any) -> Any:
    if not is_dataclass(value):
        return value
    items = ((field.name, getattr(value, field.name)) for field in fields(value))
    return {_STORED_KEYS.get(name, name): _to_dict(item) for name, item in items}


def _make_reader(cls: Any, **nested_types: Any) -> Callable[[Stored], Any]:
    """Return the inverse of ``_to_dict``. ``nested_types`` maps field names to dataclasses."""

    def read_fields(stored: Stored) -> Any:
        values = {_FIELD_NAMES.get(key, key): value for key, value in stored.items()}
        for name, nested_type in nested_types.items():
            values[name] = values[name] and _make_reader(nested_type)(values[name])
        return cls(**values)

    return read_fields


def _add_feature_names(state: Stored) -> Stored:
    column_names = state["labels_"]
    if column_names and all(isinstance(name, str) for name in column_names):
        state["feature_names_in_"] = np.array(column_names, dtype=object)
    return state


def _numeric_from_format_1(state: Stored) -> Stored:
    if "medians_" not in state:
        return state
    columns_with_missing = state.pop("flagged_")
    medians = state.pop("medians_")
    is_date = state.pop("is_date_")
    state[_COLUMNS_KEY] = [
        {
            "medians": {} if np.isnan(median) else {"": float(median)},
            "gap_share": UNKNOWN_MISSING_FRACTION if index in columns_with_missing else 0.0,
            "durations": None,
            "dates": {"has_dates": True} if is_date[index] else None,
        }
        for index, median in enumerate(medians)
    ]
    return _add_feature_names(state)


def _categorical_from_format_1(state: Stored) -> Stored:
    if "levels_" not in state:
        return state
    state[_COLUMNS_KEY] = [
        {
            "levels": list(categories),
            "had_rare": has_rare,
            "gap_share": UNKNOWN_MISSING_FRACTION if MISSING_CATEGORY in categories else 0.0,
        }
        for categories, has_rare in zip(state.pop("levels_"), state.pop("had_rare_"), strict=True)
    ]
    return _add_feature_names(state | {"sparse_output_": False})


def _temporal_from_format_2(column: Stored) -> Stored:
    column = column | {"cycles": ["week"] if column["weekdays"] else []}
    del column["weekdays"]
    return column


def _categorical_from_format_2(column: Stored) -> Stored:
    # Format 2 named a bytes category by its repr. Bytes are now decoded, so map them to that name.
    bytes_reprs = filter(_BYTES_REPR.fullmatch, [*column["levels"], *column.get("ranks", ())])
    variants = {to_category(normalize_text(literal_eval(name))): [name] for name in bytes_reprs}
    return column | {"variants": variants | column.get("variants", {})}


def _text_from_format_2(column: Stored) -> Stored:
    return column | {"levels": column["levels"] and _categorical_from_format_2(column["levels"])}


NUMBER_READER = StepFormat(_make_reader(NumericEncoding, dates=DateFormat), _numeric_from_format_1)
TIME_ENCODER = StepFormat(
    _make_reader(TemporalEncoding, format=DateFormat, zone=Zone),
    column_from_format_2=_temporal_from_format_2,
)
LEVEL_ENCODER = StepFormat(
    _make_reader(CategoricalEncoding), _categorical_from_format_1, _categorical_from_format_2
)
TEXT_ENCODER = StepFormat(
    _make_reader(TextEncoding, categories=CategoricalEncoding),
    column_from_format_2=_text_from_format_2,
)


def _selector_from_format_1(state: Stored) -> Stored:
    # A format 1 preprocessor has only two transformers, which must cover all columns on a refit.
    kinds = {"numeric": ["numeric", "time"], "categorical": ["categorical", "text"]}
    listed = {"numeric": state["numeric"], "categorical": state["categorical"]}
    return {"kinds": kinds[state["role"]], "listed": listed}


def write_selector(kinds: list[str], listed: dict[str, list[Any]]) -> Stored:
    return add_format_version({"kinds": kinds, "listed": listed})


def read_selector(stored: Stored) -> tuple[list[str], dict[str, list[Any]]]:
    state = migrate_state(stored, {1: _selector_from_format_1})
    return state["kinds"], state["listed"]
