"""Choose which inputs become features of their own, and which are target-encoded in groups."""

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from skmpg._base.schema import Column
from skmpg._base.validation import TrainingData, impute_targets, to_dense
from skmpg._fit.config import FitConfig
from skmpg._fit.schema import get_baseline, select_sparse
from skmpg._fit.split import ValidationSplit
from skmpg._model.encoder import FeatureType, InputGroups

# An indicator lets a category change a slope or a curve, and costs time in every step.
_MAX_INDICATORS = 160
_MIN_INDICATOR_ROWS = 4  # Outside the category's largest fold. Fewer would only add noise.
_MAX_INDICATOR_CYCLE = 16  # A longer calendar cycle is only target-encoded.
_TOPIC_COUNT = 8
_MIN_TOPIC_ROWS = 1000  # On fewer rows, topics add more noise than signal.
_MAX_RARE_DENSITY = 0.05
_MAX_ENCODED_TARGETS = 4  # More targets are encoded by their principal components.


def choose_projection(
    data: TrainingData, split: ValidationSplit, config: FitConfig
) -> tuple[sparse.csr_array | None, np.ndarray, InputGroups | None]:
    """Return the projection to the features that do not depend on ``y``, and their types.

    The projection is None if it would be the identity.
    """
    input_count = data.X.shape[1]
    rows = split.train_rows
    # One chunk of a stream has too few of the categories to encode them.
    is_encoded = config.is_full_model and not config.settings.is_chunk
    is_numeric = np.ones(input_count, bool)
    is_candidate = np.zeros(input_count, bool)
    groups, mixtures = [], []
    for column in data.columns:
        is_timestamp = column.column_type == "time" and column.value is not None
        if is_timestamp and not data.is_unconstrained[column.value]:
            is_numeric[column.outputs[1:]] = False  # Calendar features would break the constraint.
        elif (constrained := find_constrained_ranks(column, data.monotonic_cst)) is not None:
            inputs, ranks = constrained
            is_numeric[inputs] = False
            mixtures.append(_scatter_rows(inputs, ranks[:, None] - ranks.mean(), input_count))
        elif is_encoded:
            for inputs in (column.categories, column.words, *column.cycles):
                groups.append(inputs[data.is_unconstrained[inputs]])
            is_candidate[column.categories] = column.column_type != "time"
            for cycle in column.cycles:
                is_candidate[cycle] = len(cycle) <= _MAX_INDICATOR_CYCLE
            words = column.words[data.is_unconstrained[column.words]]
            if len(words) > 2 * _TOPIC_COUNT and len(rows) >= _MIN_TOPIC_ROWS:
                values = select_sparse(data.X, rows, words, np.zeros(len(words)))
                axes = randomized_svd(values, _TOPIC_COUNT, n_iter=2, random_state=0)[2]
                mixtures.append(_scatter_rows(words, axes.T, input_count))
    for inputs in groups:
        is_numeric[inputs] = False
    if is_encoded:
        groups.append(_find_rare_inputs(data, rows, is_numeric & data.is_unconstrained))
        is_numeric[groups[-1]] = False
    if is_numeric.all():
        return None, np.full(input_count, FeatureType.NUMERIC), None

    group = np.full(input_count, -1, np.int32)
    baseline = get_baseline(data)
    for index, inputs in enumerate(filter(len, groups)):
        group[inputs] = index
    indicators = _choose_indicators(data, split, np.flatnonzero(is_candidate & (group >= 0)))
    identity = sparse.eye_array(input_count, format="csc")
    parts = [identity[:, is_numeric], *mixtures, identity[:, indicators]]
    projection = sparse.hstack(parts, format="csr")
    types = np.full(projection.shape[1], FeatureType.NUMERIC)
    types[len(types) - len(indicators) :] = FeatureType.INDICATOR
    if (group < 0).all():
        return projection, types, None
    support = np.zeros(input_count, np.float32)
    mixing = _choose_target_mixing(data.y[rows])
    input_groups = InputGroups(group, baseline, support, split.entity_roles, mixing, len(types))
    return projection, types, input_groups


def find_constrained_ranks(
    column: Column, monotonic_cst: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the inputs and the ranks of an ordered category, if it is constrained."""
    if column.ranks is None or monotonic_cst is None:
        return None
    has_rank = ~np.isnan(column.ranks)
    inputs = column.categories[has_rank]
    is_constrained = abs(monotonic_cst[inputs].sum(dtype=int)) == len(inputs) > 0
    return (inputs, column.ranks[has_rank]) if is_constrained else None


def _choose_indicators(
    data: TrainingData, split: ValidationSplit, inputs: np.ndarray
) -> np.ndarray:
    """Return the most frequent of the categories in ``inputs``."""
    if not len(inputs):
        return inputs
    rows = split.train_rows
    is_set = select_sparse(data.X, rows, inputs, get_baseline(data)[inputs]) != 0
    is_in_fold = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), split.fold[rows])))
    counts = is_set.T @ is_in_fold
    support = counts.sum(axis=1) - np.ravel(to_dense(counts.max(axis=1)))
    most_frequent = np.argsort(-support, kind="stable")[:_MAX_INDICATORS]
    return np.sort(inputs[most_frequent[support[most_frequent] >= _MIN_INDICATOR_ROWS]])


def _find_rare_inputs(data: TrainingData, rows: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
    """Return the mostly zero inputs, less those that correlate most with the target."""
    inputs = np.flatnonzero(is_eligible)
    if len(inputs) <= _MAX_INDICATORS:
        return inputs[:0]
    counts = np.ravel((data.X != 0).T @ np.isin(np.arange(len(data.y)), rows).astype(np.int32))
    inputs = inputs[counts[inputs] < _MAX_RARE_DENSITY * len(rows)]
    if len(inputs) <= _MAX_INDICATORS:
        return inputs[:0]
    values = select_sparse(data.X, rows, inputs, np.zeros(len(inputs)))
    y = impute_targets(data.y[rows])
    y = (y - y.mean(axis=0)) / (np.ptp(y, axis=0) + 1e-300)
    strength = np.square(values.T @ y).sum(axis=1) / (values.power(2).sum(axis=0) + 1e-300)
    strongest = np.argsort(-strength, kind="stable")[: _MAX_INDICATORS // 2]
    return np.delete(inputs, strongest[counts[inputs[strongest]] >= _MIN_INDICATOR_ROWS])


def _scatter_rows(inputs: np.ndarray, values: np.ndarray, input_count: int) -> sparse.csr_array:
    return sparse.eye_array(input_count, format="csc")[:, inputs] @ sparse.csr_array(values)


def _choose_target_mixing(y: np.ndarray) -> np.ndarray:
    if y.shape[1] <= _MAX_ENCODED_TARGETS:
        return np.eye(y.shape[1])
    y = impute_targets(y)
    y = (y - y.mean(axis=0)) / np.where(y.std(axis=0) > 0, y.std(axis=0), np.inf)
    return randomized_svd(y, _MAX_ENCODED_TARGETS, random_state=0)[2].T
