"""Find the categorical column whose categories are entities, such as shops or firms.

A model that reads such a column assigns an entity's size to its category, and so predicts the
average for an unseen entity. The fallback members ignore the column, and validate on whole
entities.
"""

import numpy as np

from skmpg._base.validation import TrainingData, impute_targets
from skmpg._fit.schema import compute_category_codes, get_baseline
from skmpg._model.encoder import PRIMARY_ENTITY, SECONDARY_ENTITY

_MIN_ENTITIES = 8  # A column with fewer categories is seldom given a new one.
# With more singletons, unseen categories are common among the held-out rows, so the main
# members learn to predict them.
_MAX_SINGLETON_FRACTION = 0.05
_MIN_EXPLAINED_VARIANCE = 0.05  # Below this, ignoring the column changes little.


def find_entity_roles(data: TrainingData) -> np.ndarray:
    """Return ``InputGroups.entity_role``."""
    roles = np.zeros(data.X.shape[1], np.int8)
    rows = data.trainable_rows
    baseline = get_baseline(data)
    columns = [
        column
        for column in data.columns
        if column.column_type != "time" and data.is_unconstrained[column.categories].all()
    ]
    columns.sort(key=lambda column: -len(column.categories))
    ranks = impute_targets(data.y[rows])[:, 0].argsort(kind="stable").argsort()
    for column in columns:
        if len(column.categories) < _MIN_ENTITIES:
            break
        codes = compute_category_codes(data, column.categories, baseline)[rows] + 1
        counts = np.bincount(codes)
        between = np.square(np.bincount(codes, ranks - ranks.mean())) @ (1 / np.maximum(counts, 1))
        explained = (between / (ranks.var() + 1e-300) - np.count_nonzero(counts)) / len(rows)
        is_repeated = np.sum(counts == 1) <= _MAX_SINGLETON_FRACTION * len(rows)
        if is_repeated and explained > _MIN_EXPLAINED_VARIANCE:
            for other in columns:
                if 2 * len(other.categories) >= len(column.categories):
                    roles[other.categories] = SECONDARY_ENTITY
            roles[column.categories] = PRIMARY_ENTITY
            break
    return roles
