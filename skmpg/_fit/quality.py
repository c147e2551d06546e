"""Measure on held-out rows how well a fit predicts, and how much each column helps."""

from dataclasses import replace

import numpy as np
from scipy.special import expit
from sklearn.metrics import r2_score
from sklearn.utils import gen_batches

from skmpg._base.arrays import subsample_indices
from skmpg._fit.problem import Problem
from skmpg._intervals.held_out import HeldOutRows
from skmpg._model.importance import ColumnEffects
from skmpg._model.model import Model

# These bound the time. Each column is permuted in its fraction of the total rows.
_TOTAL_ROWS = 4000
_MIN_ROWS = 48
_MAX_ROWS = 600
_MAX_COLUMNS = 1000  # The time grows with the square of their number.
_CHUNK_COLUMNS = 64


def compute_r2(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> float:
    """Return the weighted R², averaged over the targets that were measured in two rows or more."""
    is_scored = ~np.isnan(y.T) & (weight > 0)
    scores = [
        r2_score(true[rows], mean[rows].clip(-1e100, 1e100), sample_weight=weight[rows])
        for true, mean, rows in zip(y.T, predicted.T, is_scored, strict=True)
        if rows.sum() >= 2
    ]
    return float(np.mean(scores)) if scores else np.nan


def measure_column_effects(
    problem: Problem, model: Model, rows: HeldOutRows, predicted: np.ndarray
) -> ColumnEffects | None:
    """Return a permutation importance, or None for too many columns.

    A column's effect is the root mean square change in the prediction when another row's values
    replace its own, times the probability that this change raises the held-out error.
    """
    column_of_input = _assign_columns(problem)
    column_count = column_of_input.max() + 1
    if column_count > _MAX_COLUMNS:
        return None
    row_count = int(np.clip(_TOTAL_ROWS // column_count, _MIN_ROWS, _MAX_ROWS))
    order = np.random.default_rng(0).permutation(len(problem.sample))
    donors = problem.sample[np.resize(order, len(rows.indices))]
    attribution = model.encoder.attribution.tocoo()
    feature_masks = np.zeros((column_count, donors.shape[1]), bool)
    feature_masks[column_of_input[attribution.row], attribution.col] = True
    predicted = problem.target_scaling.invert(predicted)

    effects = np.zeros(column_count)
    for chunk in gen_batches(column_count, _CHUNK_COLUMNS):
        # Only rows that differ from their donor are predicted, so a rare indicator is measured.
        differing = [
            np.flatnonzero((rows.features[:, mask] != donors[:, mask]).any(axis=1))
            for mask in feature_masks[chunk]
        ]
        sampled = [subsample_indices(indices, row_count) for indices in differing]
        indices = np.concatenate(sampled)
        counts = np.array(list(map(len, sampled)))
        if not len(indices):
            continue
        probes = rows.take(indices)
        is_permuted = feature_masks[chunk].repeat(counts, axis=0)
        features = np.where(is_permuted, donors[indices], probes.features)
        linked = replace(probes, features=features).predict(
            lambda member: model.select_members(member).lower_members()
        )
        changes = problem.loss.to_mean(linked) - predicted[indices]
        inflation = np.array(list(map(len, differing))) / np.maximum(counts, 1)
        weight = rows.weight[indices] * inflation.repeat(counts)
        effects[chunk] = _compute_effects(changes, probes.y - predicted[indices], weight, counts)
    return ColumnEffects(column_of_input, effects)


def _assign_columns(problem: Problem) -> np.ndarray:
    """Return a code for each input, which is equal among the inputs that are permuted together."""
    codes = np.arange(problem.data.X.shape[1])
    for column in problem.data.columns:
        codes[column.outputs] = column.outputs[:1]
    return np.unique(codes, return_inverse=True)[1].astype(np.int32)


def _compute_effects(
    changes: np.ndarray, residuals: np.ndarray, weight: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return the effect of each column, whose probes are a run of ``counts`` rows."""
    changes = np.where(np.isnan(residuals), 0, changes).clip(-1e30, 1e30)
    products = weight * (changes * np.nan_to_num(residuals).clip(-1e30, 1e30)).sum(axis=1)
    column = np.arange(len(counts)).repeat(counts)
    square, product, variance = (
        np.bincount(column, values, len(counts))
        for values in (weight * np.square(changes).sum(axis=1), products, np.square(products))
    )
    # The squared error rises by `square - 2 * product`. So `product` is about 0 for a real effect,
    # and half of `square` for one that the model learned from noise.
    log_odds = square * (square / 4 - product) / (2 * variance + 1e-100)
    return np.sqrt(square) * expit(log_odds)
