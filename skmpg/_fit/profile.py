"""Compute statistics of the training rows, for ``summarize`` and the checks of ``predict``."""

import numpy as np
from scipy.stats import rankdata

from skmpg._base.arrays import subsample_indices
from skmpg._base.schema import Schema
from skmpg._base.validation import TrainingData, impute_targets, to_dense
from skmpg._model.state import PROFILE_LEVELS, Profile

# These limit the computation time and the size of a stored model.
_MAX_INPUTS = 1000
_MAX_ROWS = 5000
_MAX_ELEMENTS = 500_000
_MAX_CORRELATION_ROWS = 500
_MAX_CORRELATED_INPUTS = 4

# A weaker rank correlation cannot explain a large shift in a column's distribution.
_MIN_CORRELATION = 0.25
_MIN_ROWS_PER_CATEGORY = 4
# With fewer effective values, a smooth effect is indistinguishable from an irregular one. A count
# with a long tail has many distinct values, and few effective ones.
_MIN_EFFECTIVE_VALUES = 7


def measure_profile(data: TrainingData, columns: Schema, previous: Profile | None) -> Profile:
    """Return the profile of ``data``, merged with ``previous`` after a warm start.

    ``columns`` is ``data.columns`` plus the categorical and text columns inferred from ``data.X``.
    """
    rows = data.trainable_rows
    inputs = previous.inputs if previous else _select_numeric_inputs(data, columns)
    sample_rows = subsample_indices(rows, min(_MAX_ROWS, _MAX_ELEMENTS // max(len(inputs), 1)))
    sample_count = len(sample_rows)
    values = to_dense(data.X[sample_rows][:, inputs]).astype(float)
    y = impute_targets(data.y[sample_rows])

    order = values.argsort(axis=0)
    ordered = np.take_along_axis(values, order, axis=0)
    quantiles = ordered[(np.array(PROFILE_LEVELS) * (sample_count - 1)).astype(int)]
    quantiles[3] = ordered[(sample_count - 1) // 2] / 2 + ordered[sample_count // 2] / 2  # Median.
    if sample_count < len(rows) and len(inputs):  # The minimum and maximum are those of all rows.
        for chunk in np.array_split(rows, len(rows) * len(inputs) // _MAX_ELEMENTS + 1):
            chunk_values = to_dense(data.X[chunk][:, inputs])
            quantiles[0] = np.minimum(quantiles[0], chunk_values.min(axis=0))
            quantiles[-1] = np.maximum(quantiles[-1], chunk_values.max(axis=0))

    is_first = np.vstack([np.ones((1, len(inputs)), bool), ordered[1:] > ordered[:-1]])
    value_counts = [np.diff(np.flatnonzero(mask), append=sample_count) for mask in is_first.T]
    # Halving avoids an overflow in the differences.
    half_steps = np.diff(ordered / 2, axis=0).min(axis=0, where=is_first[1:], initial=np.inf)
    sorted_target_ranks = rankdata(y[:, 0])[order.T]
    correlated_inputs, target_correlation = _find_correlations(values, y)
    max_category_count = len(rows) / _MIN_ROWS_PER_CATEGORY
    categorical_inputs = tuple(
        column.categories
        for column in columns
        if column.column_type != "time" and 2 < len(column.categories) <= max_category_count
    )
    profile = Profile(
        row_count=len(rows),
        categorical_inputs=categorical_inputs,
        inputs=inputs,
        quantiles=quantiles,
        sample_count=sample_count,
        distinct_counts=is_first.sum(axis=0),
        step=2 * half_steps.clip(max=1e300) * np.isfinite(half_steps),
        mode_fraction=np.array([counts.max() for counts in value_counts]) / sample_count,
        correlated_inputs=correlated_inputs,
        target_correlation=target_correlation,
        is_code_like=np.array(list(map(_is_code_like, sorted_target_ranks, value_counts)), bool),
    )
    return previous.merge(profile) if previous else profile


def _select_numeric_inputs(data: TrainingData, columns: Schema) -> np.ndarray:
    """Return the indices of up to ``_MAX_INPUTS`` inputs that no pipeline has derived.

    The inferred categories and words of ``columns`` are excluded only above that limit.
    """
    is_numeric = np.ones(data.X.shape[1], bool)
    for column in data.columns:
        derived = column.outputs if column.value is None else column.outputs[1:]
        is_numeric[derived] = False
    if is_numeric.sum() > _MAX_INPUTS:
        for column in columns:
            is_numeric[column.categories] = is_numeric[column.words] = False
    return np.flatnonzero(is_numeric)[:_MAX_INPUTS]


def _find_correlations(values: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``Profile.correlated_inputs`` and ``Profile.target_correlation``."""
    input_count = values.shape[1]
    rows = subsample_indices(np.arange(len(values)), _MAX_CORRELATION_ROWS)
    correlations = _compute_rank_correlations(np.column_stack([values[rows], y[rows]]))
    with_inputs, with_targets = np.split(correlations[:, :input_count], [input_count])
    strongest = np.argsort(-with_inputs, axis=0)[:_MAX_CORRELATED_INPUTS]
    identity = np.arange(input_count)
    is_correlated = with_inputs[strongest, identity] > _MIN_CORRELATION
    return np.where(is_correlated, strongest, identity), with_targets.max(axis=0)


def _compute_rank_correlations(values: np.ndarray) -> np.ndarray:
    """Return absolute Spearman correlations, with 0 on the diagonal and for constant columns."""
    ranks = rankdata(values, axis=0) - (len(values) + 1) / 2
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 1e-300)
    return np.abs(ranks.T @ ranks) * (1 - np.eye(values.shape[1]))


def _is_code_like(y: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the mean of ``y`` depends on an input's value, but not on the values' order.

    ``y`` is sorted by the input, and ``counts`` has the row count of each distinct value.
    """
    effective_count = len(y) ** 2 / np.square(counts).sum()
    if effective_count < _MIN_EFFECTIVE_VALUES or len(counts) > len(y) / _MIN_ROWS_PER_CATEGORY:
        return False
    means = np.add.reduceat(y, counts.cumsum() - counts) / counts
    between_variance = counts @ np.square(means - y.mean()) / len(y)
    noise_variance = y.var() * len(counts) / len(y)
    pair_weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
    # For unordered codes, this equals `between_variance`.
    adjacent_variance = pair_weights @ np.square(np.diff(means)) / len(y)
    return bool(adjacent_variance > max(0.7 * between_variance, 5 * noise_variance))
