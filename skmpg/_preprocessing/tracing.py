"""Trace each output of fitted transformers back to the columns of ``X``."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    SplineTransformer,
)

from skmpg._base.schema import Column, Schema
from skmpg._base.wrappers import Branch, flatten_steps, iter_branches
from skmpg._preprocessing.scalers import get_scaler_arithmetic

# Each output of these depends on one input, and is named after it.
_COLUMNWISE_TYPES = (
    KBinsDiscretizer,
    MissingIndicator,
    OneHotEncoder,
    OneToOneFeatureMixin,
    SelectorMixin,
    SimpleImputer,
    SplineTransformer,
)
_INCREASING_FUNCTIONS = np.arcsinh, np.cbrt, np.exp, np.log, np.log10, np.log1p, np.log2, np.sqrt


@dataclass(frozen=True)
class Source:
    """A group of outputs with one origin.

    For an unknown transformer, ``columns`` and ``value`` are a guess from the output names, which
    suits a report. ``dependencies`` and ``is_verified`` tell what is certain.
    """

    outputs: np.ndarray
    columns: frozenset[int]
    dependencies: frozenset[int]  # All columns that may affect the outputs.
    layout: Column | None = None  # The roles of the first outputs.
    is_verified: bool = False  # Whether all steps since the reader are known to keep those roles.
    is_increasing: bool = False  # Whether the value is known to increase with the column.
    reader: tuple[Any, int] | None = None  # The step that parsed or encoded it, and its input.
    units: tuple[float, ...] | None = None  # As in `Column`.
    inverses: tuple[Callable[[np.ndarray], np.ndarray], ...] | None = None  # To the column's unit.

    @property
    def value(self) -> int | None:
        """The output that holds the column's number, possibly in another unit."""
        return int(self.outputs[0]) if self.layout and self.layout.value is not None else None


def get_input_names(*estimators: Any) -> list[str]:
    """Return the names of the inputs, from the first of these estimators that recorded any."""
    for estimator in estimators:
        if isinstance(estimator, FeatureUnion):  # It only reports those of its first branch.
            branches = (flatten_steps(branch) for _, branch in estimator.transformer_list)
            if names := get_input_names(*(steps[0] for steps in branches if steps)):
                return names
        if hasattr(estimator, "feature_names_in_"):
            return list(estimator.feature_names_in_)
        is_vectorizer = hasattr(estimator, "build_analyzer")  # It takes one list of strings.
        if count := getattr(estimator, "n_features_in_", int(is_vectorizer)):
            return _make_names(count)
    return []


def trace_outputs(steps: list[Any], output_names: list[str]) -> list[Source]:
    """Return the sources of the outputs of flattened ``steps``.

    ``output_names`` are those that the next estimator knows. They stand in where the last step has
    no ``get_feature_names_out``.
    """
    sources = []
    for index, name in enumerate(get_input_names(*steps) or output_names):
        columns, layout = frozenset([index]), Column(name, "numeric", index)
        source = Source(np.array([index]), columns, columns, layout, True, True)
        sources.append(replace(source, units=(1.0, 0.0), inverses=()))
    return _trace_steps(steps, sources, output_names)


def describe_columns(steps: list[Any], output_count: int) -> Schema:
    """Return the roles of the outputs that can be traced with certainty.

    A column that also affects other outputs gets one more entry without outputs. That prevents a
    monotonic constraint which could not be guaranteed.
    """
    described, hidden = [], set()
    output_names = _make_names(output_count)
    for source in sorted(trace_outputs(steps, output_names), key=lambda s: min(s.columns or [0])):
        is_complete = False
        if source.layout and source.is_verified:
            column = source.layout.relocate(source.outputs)
            described.append(replace(column, units=source.units))
            is_complete = len(column.outputs) == len(source.outputs)
        if not (is_complete and source.is_increasing):
            hidden.add(source.dependencies)
    names = get_input_names(*steps) or output_names
    return *described, *(Column(names[i], "categorical") for i in sorted(set().union(*hidden)))


def _trace_steps(steps: list[Any], sources: list[Source], output_names: list[str]) -> list[Source]:
    for index, step in enumerate(steps):
        next_names = get_input_names(steps[index + 1]) if steps[index + 1 :] else output_names
        traced_count = max((source.outputs.max() + 1 for source in sources), default=0)
        names = get_input_names(step) or _make_names(traced_count)
        if hasattr(step, "_make_schema"):
            sources = list(_trace_reader(step, sources))
        elif branches := _get_sized_branches(step, len(names), len(next_names)):
            sources = list(_trace_branches(branches, sources, len(names)))
        else:
            sources = list(_trace_by_name(step, sources, names, next_names))
    return sources


def _trace_reader(step: Any, sources: list[Source]) -> Iterator[Source]:
    """Trace one of the steps of ``skmpg.columns``."""
    inputs = _get_input_sources(sources, step.n_features_in_)
    default_names = (s.layout.name if s.layout else f"x{i}" for i, s in enumerate(inputs))
    layouts = step._make_schema(list(map(str, step.labels_ or default_names)))
    for index, (source, layout) in enumerate(zip(inputs, layouts, strict=True)):
        if source.value != index:
            source = Source(source.outputs, source.columns, source.dependencies)
        if len(layout.outputs):
            source = replace(source, outputs=layout.outputs, layout=layout, reader=(step, index))
            yield replace(source, is_verified=True, units=layout.units and source.units)


def _get_sized_branches(step: Any, input_count: int, output_count: int) -> list[Branch]:
    """Return the branches of ``step``, unless the output counts of several are unknown."""
    branches = list(iter_branches(step, input_count))
    counts = [b.output_count or _count_outputs(b.transformer, input_count) for b in branches]
    remainder = output_count - sum(counts)
    if counts.count(0) > (remainder > 0):
        return []
    return [b._replace(output_count=n or remainder) for b, n in zip(branches, counts, strict=True)]


def _count_outputs(transformer: Any, count: int) -> int:
    """Return the number of outputs for ``count`` inputs, or 0 if it is unknown."""
    for step in flatten_steps(transformer):
        count = len(_get_output_names(step)) or count * _is_columnwise(step)
    return count


def _trace_branches(
    branches: list[Branch], sources: list[Source], input_count: int
) -> Iterator[Source]:
    start = 0
    for _, transformer, inputs, output_count, weight in branches:
        assert output_count
        selected = _move_outputs(sources, dict(zip(inputs, range(input_count), strict=False)))
        for source in _trace_steps(flatten_steps(transformer), selected, [""] * output_count):
            if weight is not None:
                is_increasing = source.is_increasing and weight > 0
                source = replace(source, is_increasing=is_increasing, units=None, inverses=None)
            yield replace(source, outputs=start + source.outputs)
        start += output_count


def _trace_by_name(
    step: Any, sources: list[Source], names: list[str], next_names: list[str]
) -> Iterator[Source]:
    """scikit-learn names an output after its input: ``age``, ``town_Rome``, ``indicator_age``."""
    inputs, merged = _get_input_sources(sources, len(names)), _merge_sources(sources)
    is_columnwise, is_encoder = _is_columnwise(step), hasattr(step, "categories_")
    output_names = _get_output_names(step)
    output_names = output_names or (names if len(next_names) in (0, len(names)) else next_names)
    indices = {} if hasattr(step, "norm") else {name: index for index, name in enumerate(names)}
    kept, derived = {}, defaultdict(list)
    for output, name in enumerate(output_names):
        if name in indices and not is_encoder:
            kept[indices[name]] = output
        else:
            derived[_match_inputs(name, indices)].append(output)

    traced = _transform_values(step, _move_outputs(sources, kept), len(output_names))
    for matches, outputs in derived.items():
        candidates = [inputs[index] for index in matches] or [merged]
        reader = (step, matches[0]) if is_encoder and matches else candidates[0].reader
        dependencies = _merge_sources(candidates).dependencies
        traced.append(Source(np.array(outputs), candidates[0].columns, dependencies, reader=reader))
    for source in traced:
        yield source if is_columnwise else replace(source, dependencies=merged.dependencies)


def _match_inputs(output_name: str, indices: dict[str, int]) -> tuple[int, ...]:
    """Return the inputs that ``output_name`` may be named after, the most likely first."""
    parts = output_name.split("_")
    prefixes = ["_".join(parts[:end]) for end in range(len(parts), 0, -1)]
    matches = [name for name in prefixes if name in indices] or ["_".join(parts[1:])]
    return tuple(indices[name] for name in matches if name in indices)


def _transform_values(step: Any, sources: list[Source], output_count: int) -> list[Source]:
    """Return the sources after a step that gives their outputs the names of its inputs."""
    is_function = isinstance(step, FunctionTransformer)
    if isinstance(step, SelectorMixin | SimpleImputer) or (is_function and step.func is None):
        return sources
    is_increasing = step.func in _INCREASING_FUNCTIONS if is_function else _is_columnwise(step)
    is_invertible = step.inverse_func if is_function else hasattr(step, "inverse_transform")
    is_invertible = is_invertible and output_count == len(get_input_names(step))
    arithmetic, transformed = get_scaler_arithmetic(step), []
    for source in sources:
        layout, units = source.layout, None
        inverses: Any = None
        if source.value is not None and source.units and arithmetic is not None:
            units = _scale_units(source.units, arithmetic, source.value)
        if source.value is not None and source.inverses is not None:
            if is_invertible:
                inverses = partial(_invert_values, step, source.value), *source.inverses
            elif hasattr(step, "add_indicator"):  # An imputer leaves measured values as they are.
                inverses = source.inverses
        source = replace(
            source,
            # One-hot outputs may no longer be 0 and 1.
            layout=layout and Column(layout.name, layout.column_type, layout.value, layout.parts),
            is_verified=source.is_verified and is_increasing,
            is_increasing=source.is_increasing and is_increasing,
        )
        transformed.append(replace(source, units=units, inverses=inverses))
    return transformed


def _scale_units(units: tuple[float, ...], arithmetic: Any, index: int) -> tuple[float, ...]:
    factor, zero = units
    for function, operand in arithmetic:
        if function in (np.multiply, np.divide):
            factor = function(factor, operand[index])
        if function not in (np.minimum, np.maximum):
            zero = function(zero, operand[index])
    return float(factor), float(zero)


def _invert_values(step: Any, index: int, values: np.ndarray) -> np.ndarray:
    rows = np.tile(values[:, None], step.n_features_in_)
    if hasattr(step, "feature_names_in_"):
        rows = pd.DataFrame(rows, columns=step.feature_names_in_)
    with np.errstate(all="ignore"):  # These values may be invalid in the other columns.
        return np.asarray(step.inverse_transform(rows), float)[:, index]


def _move_outputs(sources: list[Source], new_indices: dict[int, int]) -> list[Source]:
    """Return the sources with only the outputs in ``new_indices``, renumbered."""
    moved = []
    for source in sources:
        outputs = [new_indices[i] for i in source.outputs.tolist() if i in new_indices]
        if not outputs:
            continue
        layout = source.layout
        if layout and len(outputs) < len(source.outputs):
            # A row of a dropped category would be taken for one of an unseen category.
            layout = (
                Column(layout.name, layout.column_type, 0) if source.value in new_indices else None
            )
        moved.append(replace(source, outputs=np.array(outputs), layout=layout))
    return moved


def _get_input_sources(sources: list[Source], input_count: int) -> list[Source]:
    by_output = {output: source for source in sources for output in source.outputs.tolist()}
    merged = _merge_sources(sources)
    return [by_output.get(index, merged) for index in range(input_count)]


def _merge_sources(sources: list[Source]) -> Source:
    columns = frozenset[int]().union(*{source.columns for source in sources})
    dependencies = frozenset[int]().union(*{source.dependencies for source in sources})
    return Source(np.zeros(0, int), columns, dependencies)


def _is_columnwise(step: Any) -> bool:
    if isinstance(step, FunctionTransformer):
        return step.func is None or isinstance(step.func, np.ufunc)
    return isinstance(step, _COLUMNWISE_TYPES) and not hasattr(step, "norm")  # A norm mixes a row.


def _get_output_names(step: Any) -> list[str]:
    try:
        return list(step.get_feature_names_out())
    except (AttributeError, ValueError):
        return []


def _make_names(count: int) -> list[str]:
    return [f"x{index}" for index in range(count)]
