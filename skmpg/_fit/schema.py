"""Find the one-hot and text columns among inputs that no pipeline has described.

In a run of one-hot or TF-IDF columns, the squares of a row's values sum to 1. This is the only
module that infers what a column is.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from skmpg._base.arrays import subsample_indices
from skmpg._base.schema import Column
from skmpg._base.validation import Matrix, TrainingData, to_dense

_TOLERANCE = 1e-4  # Above the rounding error of a float32 sum of squares.
# A run that covers only some rows may have a dropped first category, which must not be taken for
# an unseen one. Such a run stays numeric up to this width.
_MAX_NUMERIC_RUN = 256
_MIN_COVERAGE = 0.2  # Unrelated sparse columns can be disjoint, but then cover few rows.
_MAX_DENSITY = 0.2  # Denser columns are a normalized measurement, such as a spectrum.


def infer_columns(data: TrainingData) -> TrainingData:
    """Return ``data`` with the categorical and text columns among its numbers described."""
    is_numeric = data.is_unconstrained
    for column in data.columns:
        derived = column.outputs[1:] if column.column_type == "numeric" else column.outputs
        is_numeric[derived] = False
    rows = data.trainable_rows
    inputs = np.flatnonzero(is_numeric)
    if isinstance(data.X, np.ndarray):
        sample = data.X[subsample_indices(rows, 500)][:, inputs]
        is_binary = ((sample == sample.min(axis=0)) | (sample == sample.max(axis=0))).all(axis=0)
        inputs = inputs[is_binary | ((sample != 0).mean(axis=0) < 1 - _MAX_DENSITY)]
        rows = subsample_indices(rows, 200_000)
    if len(inputs) < 2:
        return data

    values, indicator_values = _unscale_indicators(data.X, rows, inputs)
    inferred = []
    for run, is_one_hot in _find_runs(values, np.flatnonzero(np.diff(inputs) > 1) + 1):
        name = f"x{inputs[run][0]} to x{inputs[run][-1]}"
        if is_one_hot:
            column = Column(
                name,
                "categorical",
                categories=inputs[run],
                indicator_values=indicator_values[:, run],
            )
        else:
            column = Column(name, "text", words=inputs[run])
        inferred.append(column)
        is_numeric[inputs[run]] = False
    is_kept = is_numeric | ~data.is_unconstrained
    declared = [
        column
        for column in data.columns
        if column.column_type != "numeric" or is_kept[column.value]
    ]
    return replace(data, columns=(*declared, *inferred)) if inferred else data


def select_sparse(
    X: Matrix, rows: np.ndarray, inputs: np.ndarray, baseline: np.ndarray
) -> sparse.csr_array:
    """Return ``X[rows][:, inputs] - baseline`` as a sparse matrix, which a sparse X has as 0."""
    if isinstance(X, np.ndarray):
        chunks = np.array_split(rows, len(rows) * X.shape[1] // 2**20 + 1)
        return sparse.vstack([sparse.csr_array(X[chunk][:, inputs] - baseline) for chunk in chunks])
    values = sparse.csr_array(X[rows][:, inputs], dtype=float)
    values.sum_duplicates()
    values.eliminate_zeros()
    return values


def get_baseline(data: TrainingData) -> np.ndarray:
    """Return each input's value in the rows of other categories."""
    baseline = np.zeros(data.X.shape[1])
    for column in data.columns:
        if column.indicator_values is not None:
            baseline[column.categories] = column.indicator_values[0]
    return baseline


def compute_category_codes(
    data: TrainingData, inputs: np.ndarray, baseline: np.ndarray
) -> np.ndarray:
    """Return the index of each row's category among ``inputs``, or -1."""
    rows = np.arange(len(data.y))
    indicators = select_sparse(data.X, rows, inputs, baseline[inputs]).tocoo()
    codes = np.full(len(rows), -1)
    codes[indicators.row] = indicators.col
    return codes


def _unscale_indicators(
    X: Matrix, rows: np.ndarray, inputs: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the values with any scaling of binary columns undone, and each one's two values."""
    off = np.zeros(len(inputs))
    if isinstance(X, np.ndarray):
        chunks = np.array_split(rows, len(rows) * X.shape[1] // 2**20 + 1)
        off += np.min([X[chunk].min(axis=0)[inputs] for chunk in chunks], axis=0)
    values = select_sparse(X, rows, inputs, off)
    step = np.ravel(to_dense(values.max(axis=0)))
    is_binary = np.bincount(values.indices, values.data != step[values.indices], len(inputs)) == 0
    # A word that occurs once has two values too, but its weight is not from a scaler.
    step = np.where(is_binary & (step > 0) & ((off != 0) | (step > 1)), step, 1)
    values.data /= step[values.indices]
    return values, np.array([off, off + step])


def _find_runs(values: sparse.csr_array, breaks: np.ndarray) -> list[tuple[slice, bool]]:
    """Return each run of columns, and whether it is one-hot. None crosses a break."""
    row_count, column_count = values.shape
    ends = _find_run_ends(values, breaks)
    squares = np.square(values.data.clip(0, 2))
    mass = np.bincount(values.indices, squares, column_count) / row_count
    cumulative_mass = np.append(0, np.cumsum(mass))
    counts = np.bincount(values.indices, minlength=column_count)
    # Runs that cover every row are fixed first, or a rare indicator just before one could take
    # its first categories.
    min_mass = 1 - min(_TOLERANCE, 0.5 / row_count)
    is_complete = (cumulative_mass[ends] - cumulative_mass[:-1] > min_mass) & (mass > 0)
    next_complete = _compute_suffix_minimum(
        np.where(is_complete, np.arange(column_count), column_count)
    )
    runs = []
    start = 0
    while start < column_count:
        end = ends[start] if is_complete[start] else min(ends[start], next_complete[start])
        end = max(end, start + 1)
        size = end - start
        nonzeros = counts[start:end].sum() / row_count
        coverage = cumulative_mass[end] - cumulative_mass[start]
        is_one_hot = nonzeros < coverage + _TOLERANCE
        min_partial_size = _MAX_NUMERIC_RUN if is_one_hot else 0
        min_size = 1 if is_complete[start] else min_partial_size
        is_sparse = is_one_hot or nonzeros < _MAX_DENSITY * size
        if size > min_size and coverage > _MIN_COVERAGE and is_sparse:
            runs.append((slice(start, end), bool(is_one_hot)))
        start = end
    return runs


def _find_run_ends(values: sparse.csr_array, breaks: np.ndarray) -> np.ndarray:
    """Return, for a run that starts at each column, the first column that it cannot include."""
    column_count = values.shape[1]
    squares = np.where(values.data < 0, 2, np.square(values.data.clip(0, 2)))
    cumulative = np.cumsum(squares)
    # For each element, the later one at which the sum of squares from it on exceeds 1.
    exceeding = np.searchsorted(cumulative, cumulative - squares + 1 + _TOLERANCE)
    is_in_row = exceeding < np.repeat(values.indptr[1:], np.diff(values.indptr))
    ends = np.full(column_count, column_count)
    ends[breaks - 1] = breaks
    np.minimum.at(ends, values.indices[is_in_row], values.indices[exceeding[is_in_row]].astype(int))
    return _compute_suffix_minimum(ends)


def _compute_suffix_minimum(values: np.ndarray) -> np.ndarray:
    return np.minimum.accumulate(values[::-1])[::-1]
