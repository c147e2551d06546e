"""The numeric and temporal encoders in ONNX. They take typed columns, and parse no strings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skmpg._onnx.graph import (
    DOUBLE,
    INT64,
    STRING,
    Blocks,
    DenseBlock,
    Graph,
    SparseBlock,
    Tensor,
    make_export_error,
)
from skmpg._onnx.inputs import NOT_A_TIME, get_ticks_per_second
from skmpg._preprocessing.column_data import ColumnData
from skmpg._preprocessing.date_parsing import DAY, Timestamps, is_valid_timestamp
from skmpg._preprocessing.numeric import NumericEncoding, is_near
from skmpg._preprocessing.temporal import CYCLES, TemporalEncoding

# The graph lists a time zone's UTC offset changes between these days since 1970 (1900 to 2200).
_TIME_ZONE_DAY_RANGE = (-25_567, 84_006)


def write_numbers(
    graph: Graph, encodings: list[NumericEncoding], columns: list[DenseBlock]
) -> Blocks:
    """Return the imputed values of all columns, followed by all their indicators."""
    values = []
    indicators = []
    for encoding, column in zip(encodings, columns, strict=True):
        imputed, *column_indicators = _write_numeric_column(graph, encoding, column)
        values.append(imputed)
        indicators += column_indicators
    return [DenseBlock(output.name) for output in values + indicators]


def _write_numeric_column(graph: Graph, encoding: NumericEncoding, column: DenseBlock) -> list[Any]:
    if not encoding.medians:
        zero = Tensor(graph, graph("Expand", 0.0, graph("Shape", column.tensor)))
        return [zero, *(zero + 1 for _ in encoding.get_extra_names(""))]
    if len(encoding.medians) > 1:
        fix = "Convert it to one unit, and fit again"
        raise make_export_error(column.column_name, f"holds {encoding.describe()}", fix)
    if encoding.dates or column.has_timestamps:
        x = _write_seconds(graph, column, encoding.dates.ticks if encoding.dates else None) / DAY
    elif column.type == STRING:
        problem = f"holds {encoding.describe()} as strings, which the graph cannot parse"
        fix = "Convert it to floats in X, with NaN for missing values"
        raise make_export_error(column.column_name, problem, fix)
    else:
        x = Tensor(graph, graph.to_matrix([column]))
    is_imputed = np.isnan(x * 0) + sum(is_near(x, sentinel) for sentinel in encoding.sentinels)
    # Infinity is the only non-numeric token that a float can equal. NaN equals nothing.
    indicators = [
        x == float(token if token in ("inf", "-inf") else "nan") for token in encoding.tokens
    ]
    (median,) = encoding.medians.values()
    outputs = [np.where(is_imputed, median, x), *indicators]
    if encoding.missing_fraction:
        outputs.append(is_imputed > sum(indicators))
    return outputs


def write_times(graph: Graph, encoding: TemporalEncoding, column: DenseBlock) -> Blocks:
    seconds = _write_seconds(graph, column, encoding.format.ticks)
    is_missing = np.isnan(seconds)
    local_time: Any = np.where(is_missing, 0, seconds)
    if column.data and column.data.zone:
        local_time = Tensor(graph, _write_local_time(graph, encoding, column.data, local_time.name))

    def write_one_hot(index: Any, width: int) -> SparseBlock:
        index = np.where(is_missing, width, index)
        return SparseBlock(graph("Cast", index.name, to=INT64), width)

    blocks: list[DenseBlock | SparseBlock] = [
        DenseBlock(part.name) for part in encoding.compute_dense_parts(local_time, is_missing)
    ]
    day = local_time // DAY
    for name in encoding.cycles:
        cycle = CYCLES[name]
        blocks.append(write_one_hot(cycle.get_index(day), len(cycle.names)))
    if day_count := len(encoding.days):
        day_indices = {value: index for index, value in enumerate(encoding.days.tolist())}
        day_index = graph.to_double(graph.look_up(day.name, day_indices, day_count))
        blocks.append(write_one_hot(Tensor(graph, day_index), day_count))
    return blocks


def _write_seconds(graph: Graph, column: DenseBlock, ticks_per_second: float | None) -> Any:
    """Return a duration, or the time since 1970, in seconds. A missing value is NaN."""
    if column.data and column.has_timestamps:
        ticks_per_second = get_ticks_per_second(column.data)
    elif not ticks_per_second or column.type not in (DOUBLE, INT64):
        problem = "holds timestamps as strings or digits, which the graph cannot parse"
        fix = "Convert it with pandas.to_datetime in X"
        raise make_export_error(column.column_name, problem, fix)
    ticks: Any = Tensor(graph, graph.to_double(column.tensor))
    seconds = ticks / ticks_per_second
    return np.where((ticks > NOT_A_TIME) & is_valid_timestamp(seconds), seconds, np.nan)


def _write_local_time(graph: Graph, encoding: TemporalEncoding, data: ColumnData, utc: str) -> str:
    def compute_utc_offset(seconds: np.ndarray) -> np.ndarray:
        return encoding.zone.to_local_time(data, Timestamps.in_zone(seconds, data.zone)) - seconds

    grid = np.arange(*_TIME_ZONE_DAY_RANGE) * DAY
    transitions = _find_transitions(compute_utc_offset, grid)
    offsets = compute_utc_offset(np.r_[grid[0], transitions])
    if not len(transitions):
        return graph("Add", utc, offsets)
    is_too_early = graph("Less", utc, float(grid[0]))
    is_too_late = graph("Greater", utc, float(grid[-1]))
    message = f"column {data.name!r} has a timestamp outside the years 1900 to 2200"
    utc = graph.fail_if(utc, graph("Or", is_too_early, is_too_late), message)
    is_after = graph("GreaterOrEqual", utc, transitions.astype(float))
    offset_index = graph("ReduceSum", graph("Cast", is_after, to=INT64), [1])
    return graph("Add", utc, graph("Gather", offsets, offset_index))


def _find_transitions(function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray) -> np.ndarray:
    """Find, by bisection, the integers at which a step function takes a new value."""
    values = function(grid)
    steps = np.flatnonzero(np.diff(values))
    before = grid[steps]
    after = grid[steps + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_unchanged = function(middle) == values[steps]
        before = np.where(is_unchanged, middle, before)
        after = np.where(is_unchanged, after, middle)
    return after
