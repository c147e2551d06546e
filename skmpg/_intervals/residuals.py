"""Standardize one target's held-out residuals, and tabulate their quantiles.

A row group_sizes in proportion to its weight, so with exposure as the weight, a 90% interval covers
90% of the exposure. A score is a standardized residual.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from skmpg._base.ridge import RidgeProblem

_MIN_RELATIVE_SCALE = 0.03  # Of the mean scale. A predicted scale may be zero or negative.
_SPREAD_WEIGHTS = np.array([0, 0.5, 0.75, 1])
# This fraction of the mean absolute score is added to each, since a score near zero would have a
# large negative logarithm.
_ERROR_FLOOR = 0.15
_MAX_SQUARED_SCORE = 25  # Limits the influence of one row on a scale.
_MAX_SCALE_FEATURES = 40
_SCALE_POWERS = (1, 0.5, 0)
_PINBALL_LEVELS = np.array([0.05, 0.25, 0.75, 0.95])
_PRIOR_ROWS = 20  # The overall fraction on a bound group_sizes as this many rows at each score.
_EPSILON = 1e-30


class ScaleFit(NamedTuple):
    coef: np.ndarray
    intercept: float
    limits: np.ndarray
    out_of_fold: np.ndarray  # Each row's scale from a fit without that row.


def shrink_spread(
    residuals: np.ndarray, spread: np.ndarray, weight: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the factor, offset and floor that calibrate a predicted (center, lower, upper).

    The prediction is shrunk towards a constant, by the factor that maximizes the likelihood of
    ``residuals``.
    """
    mean = weight @ spread
    best: tuple[float, float, np.ndarray, np.ndarray] | None = None
    min_scale = _MIN_RELATIVE_SCALE * np.abs(mean[1:]).mean() + _EPSILON
    floor = np.array([-np.inf, min_scale, min_scale])
    for factor in _SPREAD_WEIGHTS:
        offset = (1 - factor) * mean
        errors = residuals - factor * spread[:, 0] - offset[0]
        offset[0] += np.quantile(errors, 0.5, weights=weight, method="inverted_cdf")
        center, lower, upper = np.maximum(factor * spread + offset, floor).T
        errors = residuals - center
        scores = np.abs(errors) / np.where(errors > 0, upper, lower)
        loss = weight @ np.log(lower + upper) + np.log(weight @ scores + _EPSILON)
        if best is None or loss < best[0]:
            best = loss, factor, offset, floor
    assert best is not None
    return best[1:]


def fit_log_scale(
    design: np.ndarray, scores: np.ndarray, weight: np.ndarray, group: np.ndarray, forced_count: int
) -> ScaleFit:
    """Regress the logarithm of ``abs(scores)`` on the significant columns of ``design``.

    The last ``forced_count`` columns are exempt from the significance test.
    """
    magnitude = np.abs(scores)
    response = np.log(magnitude + _ERROR_FLOOR * (weight @ magnitude) + _EPSILON)
    centered = design - weight @ design
    weighted_response = weight * (response - weight @ response)
    std = np.sqrt(weight @ np.square(centered))
    z_statistic = np.abs(weighted_response @ centered) / (
        np.linalg.norm(weighted_response) * std + _EPSILON
    )
    # At worst, the rows of a group are duplicates, with the information of one row.
    _, group_indices, group_sizes = np.unique(group, return_inverse=True, return_counts=True)
    z_statistic *= np.sqrt(len(group_sizes) / len(group))
    z_statistic[len(z_statistic) - forced_count :] = np.inf
    is_significant = (z_statistic > -ndtri(0.1 / (len(z_statistic) + 1))) & (std > 1e-12)
    strongest = np.argsort(-z_statistic, kind="stable")[:_MAX_SCALE_FEATURES]
    columns = strongest[is_significant[strongest]]

    ridge = RidgeProblem(design[:, columns] / std[columns], weight)
    fold = None if len(group_sizes) > 0.9 * len(group) else group_indices % 5
    # The out-of-fold prediction of a high-leverage row can be far outside the response's range.
    valid_range = response.min() - 1, response.max() + 1
    initial_log_scale = ridge.fit(response, fold).left_out.clip(*valid_range)
    # A scoring step towards the variance, which follows the tails better than a logarithm does.
    squares = np.square(magnitude / np.exp(initial_log_scale)).clip(max=_MAX_SQUARED_SCORE)
    fit = ridge.fit(initial_log_scale + squares / (2 * (weight @ squares) + _EPSILON), fold)
    coef = np.zeros(design.shape[1])
    coef[columns] = fit.coef / std[columns]
    # Leaving a row out biases the intercept against its error, so a constant uses the full fit.
    out_of_fold = fit.left_out if len(columns) else np.full(len(scores), fit.intercept)
    limits = np.quantile(out_of_fold, [0.005, 0.995]).clip(*valid_range)
    return ScaleFit(coef, fit.intercept, limits, np.exp(out_of_fold.clip(*limits)))


def temper_scale(
    scale: ScaleFit, scores: np.ndarray, weight: np.ndarray, group: np.ndarray, unit: np.ndarray
) -> ScaleFit:
    """Return the power of ``scale`` whose quantiles have the least pinball loss within the bounds.

    A row on a bound has a censored error, which biases the regression. ``scores`` is (3, rows):
    those of the target, the floor and the ceiling. ``unit`` is the error at a score of 1.
    """
    if not ((scores[0] <= scores[1]) | (scores[0] >= scores[2])).any():
        return scale

    def compute_loss(power: float) -> float:
        row_scale = scale.out_of_fold**power
        quantiles = compute_score_quantiles(
            scores[0] / row_scale, scores[1:] / row_scale, weight, group, _PINBALL_LEVELS
        )
        errors = scores[0] - (quantiles[:, None] * row_scale).clip(scores[1], scores[2])
        return ((errors * (_PINBALL_LEVELS[:, None] - (errors < 0))) @ (weight * unit)).sum()

    power = min(_SCALE_POWERS, key=compute_loss)
    return ScaleFit(
        scale.coef * power, scale.intercept * power, scale.limits * power, scale.out_of_fold**power
    )


def compute_score_quantiles(
    scores: np.ndarray,
    bounds: np.ndarray,
    weight: np.ndarray,
    group: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """Return the scores that minimize the pinball loss of quantiles that are clipped to bounds.

    ``bounds`` is (2, rows): the score at which each row's quantile reaches the floor and the
    ceiling. With no row on a bound, these are weighted quantiles with a finite-sample correction.
    """
    effective_count = _count_effective_rows(scores, weight, group)
    levels = ((levels * (effective_count + 1) - 0.5) / effective_count).clip(1e-9, 1 - 1e-9)
    order = scores.argsort()
    grid = scores[order]
    floor_mass = weight @ (scores <= bounds[0])
    ceiling_mass = weight @ (scores >= bounds[1])
    if not (floor_mass or ceiling_mass):
        return np.interp(levels, np.cumsum(weight[order]) - weight[order] / 2, grid)

    def sum_weight_below(values: np.ndarray) -> np.ndarray:
        return np.cumsum(np.bincount(grid.searchsorted(values), weight, len(grid) + 1))[:-1]

    below, above_floor, at_ceiling = map(sum_weight_below, (scores, *bounds))
    # The loss's slope, from the rows whose quantile is inside the bounds.
    slopes = below - at_ceiling - levels[:, None] * (above_floor - at_ceiling)
    prior = (floor_mass - levels).clip(min=0) - (ceiling_mass - (1 - levels)).clip(min=0)
    slopes += prior[:, None] * _PRIOR_ROWS / effective_count
    losses = np.cumsum(np.pad(slopes[:, :-1] * np.diff(grid), [(0, 0), (1, 0)]), axis=1)
    best = losses.argmin(axis=1)
    quantiles = np.where((best == 0) & (prior > 0), -1e6, grid[best])
    quantiles[(grid[best] == grid[-1]) & (prior < 0)] = 1e6
    return np.maximum.accumulate(quantiles)


def _count_effective_rows(scores: np.ndarray, weight: np.ndarray, group: np.ndarray) -> float:
    """Return the effective sample size, given unequal weights and correlation within groups."""
    signs = np.sign(scores - np.median(scores)) * weight
    totals = np.bincount(np.unique(group, return_inverse=True)[1], signs)
    design_effect = max(totals @ totals / (signs @ signs + 1e-300), 1)
    return max(1 / (weight @ weight) / design_effect, 1)
