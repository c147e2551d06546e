"""Group duplicate rows, as from a join or oversampling, so that the split keeps them together.

A validation row whose duplicate is a training row would reward memorization. A join may leave
one column that differs between the duplicates, such as a line number.
"""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skmpg._base.arrays import mix_bits, subsample_indices
from skmpg._base.validation import Matrix, TrainingData
from skmpg._fit.schema import compute_category_codes, get_baseline

# Two rows agree by chance about once in exp(entropy) pairs. With this much entropy beyond the
# logarithm of the row count, under 5% of the rows have a duplicate by chance.
_EXCESS_ENTROPY = 3
_MIN_CONTINUOUS_VALUES = 100  # A column with this many values is a measurement.
# A differing column must give this fraction of the rows a duplicate, and this fraction of the
# rows that agree in the other columns must have equal targets.
_MIN_DUPLICATE_FRACTION = 0.05
_MIN_AGREEMENT = 0.95


def assign_groups(data: TrainingData) -> np.ndarray:
    """Return a code for each row, which is equal within the user's groups and among duplicates.

    Codes follow the order of first appearance, so appending rows changes no earlier code.
    """
    codes = np.arange(len(data.y))
    rows = data.trainable_rows
    duplicates = _find_duplicates(data, rows)
    if data.groups is None:
        codes[rows] = rows[duplicates]
        return codes
    groups = pd.factorize(data.groups[rows], use_na_sentinel=False)[0]
    links = sparse.coo_array((np.ones(len(rows)), (groups, groups[duplicates])), (len(rows),) * 2)
    merged = connected_components(links, directed=False)[1][groups]
    # Groups that share a duplicate are merged, unless that merges most of the rows.
    groups = merged if np.bincount(merged).max() <= len(rows) / 2 else groups
    codes[rows] = rows[_find_first_occurrences(groups)]
    return codes


def _find_duplicates(data: TrainingData, rows: np.ndarray) -> np.ndarray:
    """Return, for each of ``rows``, the index in ``rows`` of its first duplicate."""
    identity = np.arange(len(rows))
    y_hash = mix_bits(_hash_rows(data.y[rows]))
    is_tied = pd.Index(y_hash).duplicated(keep=False)
    if not is_tied.any():
        return identity
    keys = _make_keys(data.X.shape[1])
    x_hash = _hash_rows(data.X, keys)[rows]
    differing = _find_differing_inputs(data, rows, x_hash, y_hash, is_tied)
    if len(differing):
        keys[differing] = 0
        x_hash = _hash_rows(data.X, keys)[rows]
    first = _find_first_occurrences(x_hash + y_hash)
    distinct = np.flatnonzero(first == identity)
    if len(distinct) == len(rows):
        return identity
    has_recurring_x = pd.Index(x_hash[distinct]).duplicated(keep=False)
    has_recurring_y = pd.Index(y_hash[distinct]).duplicated(keep=False)
    # Where equal inputs also occur with other targets, rows agree by chance, and only a target
    # that occurs nowhere else shows a duplicate.
    is_diverse = _has_high_entropy(data.X, rows[distinct], keys, len(rows))
    is_duplicate = np.zeros(len(rows), bool)
    is_duplicate[distinct] = np.where(has_recurring_x, ~has_recurring_y, is_diverse)
    first = np.where(is_duplicate[first], first, identity)
    return identity if _is_identified_by_category(data, rows, first) else first


def _is_identified_by_category(data: TrainingData, rows: np.ndarray, first: np.ndarray) -> bool:
    """Return whether a categorical column identifies the groups, as a product does its price.

    New rows then belong to known groups, so held-out rows should too.
    """
    is_repeated = np.bincount(first)[first] > 1
    group_count = len(np.unique(first[is_repeated]))
    baseline = get_baseline(data)
    for column in data.columns:
        if column.column_type != "time" and len(column.categories) >= group_count > 0:
            codes = compute_category_codes(data, column.categories, baseline)[rows]
            pairs = np.unique(codes * len(rows) + first)
            has_one_group = np.bincount(pairs // len(rows) + 1)[codes + 1] == 1
            if has_one_group[is_repeated].mean() > _MIN_AGREEMENT:
                return True
    return False


def _find_differing_inputs(
    data: TrainingData,
    rows: np.ndarray,
    x_hash: np.ndarray,
    y_hash: np.ndarray,
    is_tied: np.ndarray,
) -> np.ndarray:
    """Return the inputs of the one column in which duplicates differ, if there is one."""
    # Rows are sampled by their target, so that duplicates are sampled together.
    tied = np.flatnonzero(is_tied)
    sample = tied[np.argsort(y_hash[tied], kind="stable")[:3000]]
    keys = _make_keys(data.X.shape[1])
    X = data.X[rows[sample]]
    X = X if isinstance(X, np.ndarray) else X.tocsc()
    candidates = [column.outputs for column in data.columns]
    undescribed = np.setdiff1d(np.arange(X.shape[1]), np.concatenate([[], *candidates]))
    candidates += list(undescribed[:300, None])

    hashes = x_hash[sample] + y_hash[sample]
    counts = [
        _count_duplicates(hashes - _hash_rows(X[:, inputs], keys[inputs])) for inputs in candidates
    ]
    min_gain = _MIN_DUPLICATE_FRACTION * len(sample) * len(rows) / len(tied)
    if max(counts) <= _count_duplicates(hashes) + min_gain:
        return np.zeros(0, int)
    inputs = candidates[np.argmax(counts)]
    x_hash = x_hash - _hash_rows(data.X[:, inputs], keys[inputs])[rows]
    equal_count = _count_duplicates(x_hash)
    disagreeing_count = equal_count - _count_duplicates(x_hash + y_hash)
    # Among a few large sets of equal rows, a target with few values would agree by chance.
    compared_count = min(equal_count, len(rows) - equal_count)
    return inputs if disagreeing_count <= (1 - _MIN_AGREEMENT) * compared_count else inputs[:0]


def _has_high_entropy(X: Matrix, rows: np.ndarray, keys: np.ndarray, row_count: int) -> bool:
    """Return whether the inputs vary too much for rows to agree in all of them by chance."""
    rows = subsample_indices(rows, 2000)
    values = sparse.coo_array(X[rows][:, keys > 0])
    counts = pd.DataFrame({"column": values.col, "value": values.data}).value_counts()
    column = counts.index.get_level_values("column")
    frequencies = counts.to_numpy() / len(rows)
    frequencies = np.append(frequencies, 1 - np.bincount(column, frequencies))  # The zeros.
    frequencies = frequencies[frequencies > 1e-9]
    entropy = -frequencies @ np.log(frequencies)
    is_continuous = np.bincount(column).max(initial=0) >= _MIN_CONTINUOUS_VALUES
    return is_continuous or entropy > np.log(row_count) + _EXCESS_ENTROPY


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _count_duplicates(hashes: np.ndarray) -> int:
    return len(hashes) - len(pd.unique(hashes))


def _make_keys(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64) * 2 + 1


def _hash_rows(X: Matrix, keys: np.ndarray | None = None) -> np.ndarray:
    """Return a sum over each row's nonzero elements, so sparse and dense forms hash equally."""
    keys = _make_keys(X.shape[1]) if keys is None else keys

    def to_bits(values: np.ndarray) -> np.ndarray:
        return mix_bits(np.add(values, 0.0, dtype=float).view(np.uint64))  # -0.0 becomes 0.0.

    if not isinstance(X, np.ndarray):
        return type(X)((to_bits(X.data), X.indices, X.indptr), X.shape) @ keys
    chunks = np.array_split(X, X.size // 2**17 + 1)
    return np.concatenate([to_bits(chunk) @ keys for chunk in chunks])
