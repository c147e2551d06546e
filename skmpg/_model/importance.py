"""Compute feature importances from summary statistics, without storing any training row.

On request, synthetic rows measure the sensitivity of the prediction to each input. If the fit
measured each column's effect on held-out rows, the sensitivities only divide that effect among
the column's inputs.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from skmpg._base.arrays import invert_scale
from skmpg._model.predictor import Predictor

# Densest in the tails, so that the quantiles include both values of a rare indicator.
_QUANTILE_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2
_ROWS_PER_LEVEL = 16  # With 25 quantile levels, an importance is accurate to about 5%.
_MAX_SORTED_ROWS = 2000  # Enough to estimate the extreme quantiles, and fast to sort.


def compute_feature_quantiles(features: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
    """Return ``ImportanceBasis.quantiles``, as (quantile levels, features).

    A warm start may see few rows, or a narrow range. So each feature keeps its ``previous``
    quantiles if their standard deviation is larger, and the minimum and maximum of both.
    """
    sorted_values = np.sort(features[:: len(features) // _MAX_SORTED_ROWS + 1], axis=0)
    quantiles = sorted_values[np.round(_QUANTILE_LEVELS * (len(sorted_values) - 1)).astype(int)]
    if previous is not None and previous.shape == quantiles.shape:
        stacked = np.stack([quantiles.clip(-1e30, 1e30), previous])
        std, previous_std = stacked.std(axis=1)
        quantiles = np.where(std > previous_std, *stacked)
        quantiles[0] = stacked[:, 0].min(axis=0)
        quantiles[-1] = stacked[:, -1].max(axis=0)
    return quantiles.clip(-1e30, 1e30).astype(np.float32)


@dataclass(frozen=True)
class ColumnEffects:
    column_of_input: np.ndarray
    effects: np.ndarray  # (columns,)


@dataclass(frozen=True)
class ImportanceBasis:
    quantiles: np.ndarray  # (quantile levels, features)
    attribution: sparse.csr_array  # (inputs, features): the fraction that each input contributes.
    held_out: ColumnEffects | None = None


def compute_importances(predictor: Predictor, basis: ImportanceBasis) -> np.ndarray:
    """Return each input's importance. They sum to 1."""
    quantiles = basis.quantiles
    row_count = len(_QUANTILE_LEVELS) * _ROWS_PER_LEVEL
    level_weights = np.gradient(_QUANTILE_LEVELS)
    level_weights /= level_weights.sum()
    sampled = np.searchsorted(np.cumsum(level_weights), (np.arange(row_count) + 0.5) / row_count)
    features = np.random.default_rng(0).permuted(quantiles[sampled].astype(float), axis=0)
    baseline = predictor.predict_scaled(features)

    level_indices = np.arange(row_count) % len(_QUANTILE_LEVELS)
    sensitivities = np.zeros(quantiles.shape[1])
    for feature in np.flatnonzero(quantiles[0] < quantiles[-1]):
        original_values = features[:, feature].copy()
        features[:, feature] = quantiles[level_indices, feature]
        squared_changes = np.square(predictor.predict_scaled(features) - baseline).mean(axis=1)
        sensitivities[feature] = np.sqrt(level_weights[level_indices] @ squared_changes)
        features[:, feature] = original_values

    importances = basis.attribution @ sensitivities
    if basis.held_out is not None:
        columns = basis.held_out.column_of_input
        column_totals = np.bincount(columns, importances)
        importances *= (basis.held_out.effects * invert_scale(column_totals))[columns]
    total = importances.sum()
    return importances / total if total > 0 else np.full(len(importances), 1 / len(importances))
