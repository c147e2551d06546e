"""Update fitted transformers for a warm start, without changing what their outputs mean."""

from copy import deepcopy
from typing import Any

import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator

from skmpg._base.row_warnings import suppress_row_warnings
from skmpg._base.wrappers import flatten_steps, has_nested_type, iter_branches
from skmpg._preprocessing.column_data import ColumnData, get_columns, warn_of_unused_values
from skmpg._preprocessing.records import convert_records
from skmpg._preprocessing.tracing import get_input_names, trace_outputs


def update_transformers(transformers: list[Any], X: Any, *, can_add_categories: bool) -> list[Any]:
    """Return copies of ``transformers`` that have seen ``X``, and warn of what they cannot use.

    With ``can_add_categories``, an encoder that no other step follows gets new outputs.
    """
    updated = []
    for index, transformer in enumerate(transformers):
        is_last = not flatten_steps(*transformers[index + 1 :])
        is_frozen = has_nested_type(transformer, FrozenEstimator)
        copy = deepcopy(transformer) if _has_encoder(transformer) else transformer
        for step in (steps := flatten_steps(copy)):
            is_output = is_last and step is steps[-1]
            if _has_encoder(step):
                columns = _get_fitted_columns(step, X)
                _update_step(step, columns, can_add_categories and is_output and not is_frozen)
            with suppress_row_warnings():
                X = X if is_output else step.transform(X)
        updated.append(transformer if is_frozen else copy)
    return updated


def _has_encoder(transformer: Any) -> bool:
    return any(source.reader for source in trace_outputs(flatten_steps(transformer), []))


def _update_step(step: Any, columns: list[ColumnData], can_add_categories: bool) -> int:
    """Update ``step`` in place, and return the number of outputs that it gained."""
    if hasattr(step, "_update"):
        return step._update(columns, can_add_categories)
    for column, categories in zip(columns, getattr(step, "categories_", ()), strict=False):
        unknown = pd.Index(column.unique_values[:-1]).difference(categories, sort=False)
        if len(unknown):
            warn_of_unused_values(column, unknown.tolist())
    total = 0
    for branch in list(iter_branches(step, len(columns))):
        first, *others = flatten_steps(branch.transformer) or [None]
        inputs = [columns[index] for index in branch.inputs]
        count = _update_step(first, inputs, can_add_categories and not others)
        if isinstance(step, ColumnTransformer):
            outputs = step.output_indices_[branch.name]
            step.output_indices_[branch.name] = slice(
                outputs.start + total, outputs.stop + total + count
            )
            step.sparse_output_ |= bool(count and getattr(first, "sparse_output_", False))
        total += count
    return total


def _get_fitted_columns(step: Any, X: Any) -> list[ColumnData]:
    X = convert_records(X, step)
    with suppress_row_warnings():
        step.transform(getattr(X, "iloc", X)[:1])  # It checks the columns.
    names = get_input_names(step)
    return get_columns(X, names if set(names) <= set(getattr(X, "columns", ())) else None)
