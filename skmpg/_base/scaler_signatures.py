"""Detect misuse of a scaler in a plain scikit-learn ``Pipeline``.

Such a pipeline refits its scaler on a warm start, and does not apply it to validation rows. The
regressor has no access to the scaler, but a scaler's output on its own training rows has exact
statistics, such as mean 0 and standard deviation 1. Unscaled data seldom has such a signature.
"""

import numpy as np

from skmpg._base.validation import Matrix, TrainingData, to_dense

_NONE, _STANDARD, _ROBUST, _UNIT_RANGE, _UNIT_STD = range(5)  # Scaler types, stored in pickles.
# A scaler treats all its columns alike, so checking a few is enough and is cheap.
_MAX_SEARCHED_COLUMNS = 64
_MAX_SIGNATURE_COLUMNS = 6
_PROBE_COUNT = 5  # Values stored per column. If they recur, the column's scale is unchanged.
_TOLERANCE = 1e-5  # Larger than the rounding error of float32.


def get_pipeline_inputs(data: TrainingData, X: Matrix) -> Matrix:
    """Return some numeric columns of ``X`` in the units that an ``MPGPipeline`` received."""
    if not data.columns:
        return X
    columns = [column for column in data.columns if column.units and column.value is not None]
    columns = columns[:_MAX_SEARCHED_COLUMNS]
    factor, offset = np.reshape([column.units for column in columns], (-1, 2)).T
    indices = np.array([column.value for column in columns], int)
    return (to_dense(X[:, indices]) - offset) / factor


def find_scaler_signatures(data: TrainingData) -> np.ndarray | None:
    """Return (column index, scaler type, *probe values) for a few columns, or None if unscaled."""
    row_count = len(data.y) - data.validation_count
    X = get_pipeline_inputs(data, data.X)[:row_count, :_MAX_SEARCHED_COLUMNS]
    sample = np.sort(to_dense(X[:: X.shape[0] // 200 + 1]), axis=0)
    is_continuous = ((sample > sample[0]) & (sample < sample[-1])).any(axis=0)
    has_small_median = np.abs(sample[len(sample) // 2]) < 2
    indices = np.flatnonzero(is_continuous & has_small_median)[:_MAX_SIGNATURE_COLUMNS]
    if not len(indices):
        return None
    column_values = np.ascontiguousarray(to_dense(X[:, indices]).T, float)
    scaler_types = [detect_scaler(values) for values in column_values]
    if not any(scaler_types):
        return None
    # Among unscaled columns, one whose maximum is 1 is more likely a fraction than scaled.
    has_unscaled_columns = len(indices) < min(is_continuous.sum(), _MAX_SIGNATURE_COLUMNS)
    is_conclusive = _STANDARD in scaler_types or _ROBUST in scaler_types
    if data.columns and has_unscaled_columns and not is_conclusive:
        return None
    probe_rows = np.arange(1, _PROBE_COUNT + 1) * len(sample) // (_PROBE_COUNT + 1)
    return np.column_stack([indices, scaler_types, sample[probe_rows][:, indices].T])


def check_same_scaler(signatures: np.ndarray, data: TrainingData) -> None:
    """Raise ValueError if the scaler that left ``signatures`` has been refitted on ``data``."""
    row_count = len(data.y) - data.validation_count
    X = get_pipeline_inputs(data, data.X)
    is_refitted = []
    for index, scaler_type, *probes in signatures:
        values = to_dense(X[:row_count, [int(index)]])[:, 0]
        tolerance = 8 * np.finfo(values.dtype).eps
        # The probes recur for the same rows, or for values on a fixed grid, at an unchanged scale.
        recurring_count = sum(np.abs(values - probe).min() <= tolerance for probe in probes)
        has_signature = scaler_type != _NONE and detect_scaler(values.astype(float)) == scaler_type
        is_refitted.append(has_signature and recurring_count < _PROBE_COUNT - 1)
    # An unscaled fraction can have a maximum of 1, and a large standard normal sample a standard
    # deviation of nearly 1. So those two signatures only count if every column has them.
    is_conclusive = np.array(is_refitted, bool) & np.isin(signatures[:, 1], (_STANDARD, _ROBUST))
    if is_conclusive.any() or all(is_refitted):
        raise ValueError(
            "warm_start=True requires the scaling of the previous fit, but the scaler of X was "
            "refitted on these rows. Pipeline.fit refits every step. Use make_mpg_pipeline, call "
            "pipe[-1].fit(pipe[:-1].transform(X), y), or set warm_start=False."
        )


def detect_scaler(values: np.ndarray) -> int:
    """Return the type of scaler whose training output ``values`` matches, or 0 for none."""
    max_magnitude = np.abs(values).max()
    if max_magnitude > 1e100:
        return _NONE
    if abs(values.std() - 1) < _TOLERANCE:
        return _STANDARD if abs(values.mean()) < _TOLERANCE else _UNIT_STD
    if abs(max_magnitude - 1) < _TOLERANCE:
        return _UNIT_RANGE
    if abs(np.sign(values).sum()) <= (values == 0).sum():  # The median is zero.
        low, high = np.quantile(values, [0.25, 0.75])
        return _ROBUST if abs(high - low - 1) < _TOLERANCE else _NONE
    return _NONE
