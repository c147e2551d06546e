"""Fit each member's linear model on its own training rows: a ridge regression, or a GLM.

A feature's tails get slopes of their own, so an outlier or a sentinel value does not flatten the
slope of the other rows. Beyond the training range, a slope is shrunk by its significance.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skmpg._base.arrays import is_continuous, winsorize
from skmpg._base.losses import Loss
from skmpg._base.ridge import RidgeFit, RidgeProblem
from skmpg._fit.problem import Problem
from skmpg._model.encoder import FeatureType
from skmpg._model.model import LinearModel

_TAIL_START = 4.0  # In robust standard deviations.
# A slope continues for this many training ranges. More would suit long trends, and would amplify
# an erroneous input. Under a log link the prediction grows exponentially.
_EXTRAPOLATION_RANGE = 1.0
_TIME_EXTRAPOLATION_RANGE = 3.0
_LOG_LINK_EXTRAPOLATION_RANGE = 0.5
_OUTER_FRACTION = 0.3  # The slope at each end is checked on this fraction of the rows.
_HALF_EVIDENCE = 4.0  # A coefficient of this many standard errors keeps half its slope.
_MAX_GLM_STEP = 2.0  # A longer step can overshoot on one huge target and never recover.
_GLM_TOLERANCE = 0.02
_MAX_GLM_ITERATIONS = 15


class Segments(NamedTuple):
    """The design matrix is ``clip(features[:, columns], low, high) / unit``."""

    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray


@dataclass(frozen=True)
class LinearFit:
    segments: Segments
    model: LinearModel  # Its segments are these, and then those beyond the training range.
    left_out: np.ndarray  # For each sample row, the output of a fit that did not see it.
    t_values: np.ndarray  # (features,): the largest among its segments and the targets.


def fit_linear_model(problem: Problem) -> LinearFit:
    """Fit all members on all features."""
    segments = _make_segments(problem, _TAIL_START)
    is_used = np.ones(len(problem.encoder.feature_types), bool)
    model, left_out, t_values = _fit_all_members(problem, segments, is_used)
    # Collinear columns only cancel while none is split, so their tails must start further out.
    wide = _make_segments(problem, 3 * _TAIL_START)
    if len(wide.columns) < len(segments.columns) and not problem.loss.has_log_link:
        wide_model, wide_left_out, wide_t_values = _fit_all_members(problem, wide, is_used)
        error = np.square(compute_residuals(problem, left_out)).sum()
        wide_error = np.square(compute_residuals(problem, wide_left_out)).sum()
        if wide_error < error / 2:
            segments = wide
            model, left_out, t_values = wide_model, wide_left_out, wide_t_values
    max_t_values = np.zeros(len(is_used))
    np.maximum.at(max_t_values, segments.columns, np.abs(t_values).max(axis=1, initial=0))
    model = _append_trends(problem, segments, model, left_out)
    return LinearFit(segments, model, left_out, max_t_values)


def fit_offset(
    problem: Problem, fit: LinearFit, is_used: np.ndarray, has_trend: np.ndarray
) -> LinearModel:
    """Return ``fit.model`` refitted on the features in ``is_used``, with some of its trends."""
    model = fit.model
    count = len(fit.segments.columns)
    if is_used[fit.segments.columns].all():
        return model
    refitted, *_ = _fit_all_members(problem, fit.segments, is_used)
    trends = model.kernel[:, count:] * has_trend[model.columns[count:], None]
    start = problem.sample[:1, model.columns[count:]].clip(model.low[count:], model.high[count:])
    kernel = np.hstack([refitted.kernel, trends])
    bias = refitted.bias - start @ trends
    return replace(model, kernel=kernel, bias=bias)


def _fit_all_members(
    problem: Problem, segments: Segments, is_used: np.ndarray
) -> tuple[LinearModel, np.ndarray, np.ndarray]:
    """As ``_fit_members`` for the main members, with the fallback members added to the model."""
    is_fallback = problem.split.is_fallback
    model, left_out, t_values = _fit_members(problem, segments, is_used, ~is_fallback)
    if is_fallback.any():
        is_used = is_used & ~problem.is_entity_feature
        fallback, *_ = _fit_members(problem, segments, is_used, is_fallback)
        model = replace(
            model, kernel=model.kernel + fallback.kernel, bias=model.bias + fallback.bias
        )
    return model, left_out, t_values


def _make_segments(problem: Problem, tail_start: float) -> Segments:
    encoder, sample = problem.encoder, problem.sample
    columns = encoder.find_features_of_type(FeatureType.NUMERIC, FeatureType.ENCODING)
    low, high = sample.min(axis=0)[columns], sample.max(axis=0)[columns]
    columns, low, high = (values[low < high] for values in (columns, low, high))
    limit = tail_start if problem.config.settings.rescale_inputs else np.inf
    inner_low, inner_high = low.clip(-limit, limit), high.clip(-limit, limit)
    has_lower, has_upper = low < inner_low, high > inner_high
    tail_low = np.append(low[has_lower], inner_high[has_upper])
    tail_high = np.append(inner_low[has_lower], high[has_upper])
    # A target encoding is about linear in the target at any size, so its tails only add to it.
    if encoder.groups is not None:
        is_encoding = columns >= encoder.groups.first_feature
        inner_low[is_encoding], inner_high[is_encoding] = -np.inf, np.inf
    return Segments(
        np.concatenate([columns, columns[has_lower], columns[has_upper]]),
        np.append(inner_low, tail_low),
        np.append(inner_high, tail_high),
        np.append(np.ones(len(columns)), np.maximum((tail_high - tail_low) / _TAIL_START, 1)),
    )


def _fit_members(
    problem: Problem, segments: Segments, is_used: np.ndarray, members: np.ndarray
) -> tuple[LinearModel, np.ndarray, np.ndarray]:
    """Return the model, its left-out outputs on the sample, and the segments' t values."""
    rows, split, loss = problem.sample_rows, problem.split, problem.loss
    design = problem.sample[:, segments.columns].clip(segments.low, segments.high) / segments.unit
    signs = problem.monotonic_cst[segments.columns]
    target_count = problem.y.shape[1]
    fold = None if split.is_independent or split.time is not None else split.fold[rows] % 5
    kernel = np.zeros((len(members), len(signs), target_count))
    bias = np.zeros((len(members), 1, target_count))
    t_values = np.zeros(kernel.shape[1:])
    left_out = np.zeros((len(rows), target_count))
    for target, y in enumerate(problem.y[rows].T):
        has_y = ~np.isnan(y)
        y = y[has_y]
        weight = problem.data.weight[rows][has_y]
        if not len(y):
            continue
        response = winsorize(y, _TAIL_START) if loss.is_robust else y
        is_active = is_used[segments.columns]
        target_fold = None if fold is None else fold[has_y]
        while True:  # Coefficients that violate their constraint are removed.
            X = design[has_y][:, is_active]
            ridge, working, fit = _fit_glm(X, response, weight, target_fold, loss)
            is_violated = fit.coef * signs[is_active] < 0
            if not is_violated.any():
                break
            is_active[np.flatnonzero(is_active)[is_violated]] = False
        shift = 0
        if loss.is_robust:
            shift = loss.compute_best_constant((y - fit.left_out)[:, None], weight)[0]
        left_out[has_y, target] = fit.left_out + shift
        t_values[is_active, target] = ridge.compute_t_values(working, fit)
        for member in np.flatnonzero(members):
            is_held_out = ~split.is_train[member, rows[has_y]]
            coef, intercept = ridge.fit_without(working, fit.penalty, is_held_out)
            kernel[member, is_active, target] = coef * (coef * signs[is_active] >= 0)
            bias[member, 0, target] = intercept + shift
    kernel /= segments.unit[:, None]
    return LinearModel(*segments[:3], kernel, bias), left_out, t_values


def _fit_glm(
    X: np.ndarray, y: np.ndarray, weight: np.ndarray, fold: np.ndarray | None, loss: Loss
) -> tuple[RidgeProblem, np.ndarray, RidgeFit]:
    """Return the problem, response and fit of the last iteration of reweighted least squares."""
    if not loss.has_log_link:
        ridge = RidgeProblem(X, weight)
        return ridge, y, ridge.fit(y, fold)
    linked = np.full(len(y), np.log(max(weight @ y / weight.sum(), 1e-12)))
    for _ in range(_MAX_GLM_ITERATIONS):
        mean = np.exp(linked)
        ridge = RidgeProblem(X, weight * mean ** (2 - loss.variance_power))
        working = linked + y / mean - 1
        fit = ridge.fit(working, fold)
        fitted = X @ fit.coef + fit.intercept
        step = fitted - linked
        linked = (linked + step * _MAX_GLM_STEP / max(step.max(), _MAX_GLM_STEP)).clip(-30, 30)
        if np.average(np.abs(step), weights=weight) < _GLM_TOLERANCE:
            break
    left_out = fitted + (fit.left_out - fitted).clip(-_MAX_GLM_STEP, _MAX_GLM_STEP)
    return ridge, working, replace(fit, left_out=left_out.clip(-30, 30))


def compute_residuals(problem: Problem, linked: np.ndarray) -> np.ndarray:
    """Return the sample's Pearson residuals, with 0 where a target was not measured."""
    mean = problem.loss.to_mean(linked)
    residuals = (problem.y[problem.sample_rows] - mean) / mean ** (problem.loss.variance_power / 2)
    return np.nan_to_num(residuals)


def _append_trends(
    problem: Problem,
    segments: Segments,
    model: LinearModel,
    left_out: np.ndarray,
) -> LinearModel:
    """Continue each outermost segment beyond the training range."""
    sample = problem.sample
    is_main = ~problem.split.is_fallback
    low, high = sample.min(axis=0)[segments.columns], sample.max(axis=0)[segments.columns]
    reach = np.full(sample.shape[1], _EXTRAPOLATION_RANGE)
    time_inputs = [
        column.value
        for column in problem.data.columns
        if column.column_type == "time" and column.value is not None
    ]
    reach[problem.encoder.find_features(np.array(time_inputs, int))] = _TIME_EXTRAPOLATION_RANGE
    if problem.loss.has_log_link:
        reach[:] = _LOG_LINK_EXTRAPOLATION_RANGE
    length = (reach * is_continuous(sample))[segments.columns] * (high - low)

    errors = problem.y[problem.sample_rows] - problem.loss.to_mean(left_out)
    errors = np.nan_to_num(errors / np.exp(left_out) if problem.loss.has_log_link else errors)
    coef = model.kernel[is_main].mean(axis=0)
    # The standard error ignores the other columns: collinear slopes must continue together.
    design = sample[:, segments.columns].clip(segments.low, segments.high)
    signal = np.square(coef) * design.var(axis=0)[:, None] * len(sample)
    evidence = signal / (signal + _HALF_EVIDENCE**2 * errors.var(axis=0) + 1e-300)
    parts = [model]
    for side, end, segment_end in ((-1, low, segments.low), (1, high, segments.high)):
        outermost = np.flatnonzero((segment_end == end) & (length > 0))
        slope = coef[outermost] + side * _estimate_outer_slopes(side * design[:, outermost], errors)
        slope = slope.clip(coef[outermost].clip(max=0), coef[outermost].clip(min=0))
        slope *= evidence[outermost]
        first, last = np.sort([end, end + side * length], axis=0)[:, outermost]
        kernel = np.broadcast_to(slope, (len(is_main), *slope.shape))
        bias = -end[None, outermost] @ kernel
        parts.append(LinearModel(segments.columns[outermost], first, last, kernel, bias))
    return LinearModel(
        np.concatenate([part.columns for part in parts]),
        np.concatenate([part.low for part in parts]),
        np.concatenate([part.high for part in parts]),
        np.hstack([part.kernel for part in parts]),
        np.sum([part.bias for part in parts], axis=0),
    )


def _estimate_outer_slopes(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the slope of ``errors`` along the top of each column, shrunk by its own noise."""
    sample = values[:: len(values) // 1000 + 1]
    threshold = np.quantile(sample, 1 - _OUTER_FRACTION, axis=0, method="lower")
    is_outer = values >= threshold
    # At least the two largest values count, or a discrete column would have no slope.
    second = np.where(values < values.max(axis=0), values, -np.inf).max(axis=0, initial=-np.inf)
    is_outer |= values >= second
    centered = (values - (values * is_outer).sum(axis=0) / is_outer.sum(axis=0)) * is_outer
    moments = centered.T @ errors
    squares = np.square(centered)
    noise = squares.T @ np.square(errors)
    shrinkage = np.square(moments) / (np.square(moments) + 4 * noise + 1e-300)
    return shrinkage * moments / (squares.sum(axis=0)[:, None] + 1e-300)
