"""Calibrate the intervals of any model on its held-out rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from skmpg._base.arrays import drop_violated_bounds, subsample_indices, winsorize
from skmpg._intervals.calibration import (
    Calibration,
    OutOfDistribution,
    get_stored_levels,
    make_segment_sum,
)
from skmpg._intervals.held_out import HeldOutRows
from skmpg._intervals.legacy import ShiftedIntervals
from skmpg._intervals.probes import ServedModel, probe_model
from skmpg._intervals.residuals import (
    compute_score_quantiles,
    fit_log_scale,
    shrink_spread,
    temper_scale,
)
from skmpg._model import operations as op
from skmpg._model.model import Model
from skmpg._model.network import QUANTILE_LEVELS, DenseNetwork
from skmpg._model.state import FitState

_QUANTILE_LEVEL_COUNT = 65
# The weight of the ensemble average, against the held-out members, in `_estimate_error_ratio`.
_AVERAGING_GAIN = 0.25
_MIN_ERROR_RATIO = 0.8
# One validation period is a single sample of a series' drift, and the next is often far larger.
# So its mean error is multiplied by the first factor, or by the second if a feature encodes time.
_DRIFT_FACTORS = 3.0, 1.0


class _TargetCalibration(NamedTuple):
    """The parameters of one target. Once stacked, each has the targets as its last axis."""

    spread_factor: Any
    spread_offset: np.ndarray
    spread_floor: np.ndarray
    log_scale_coef: np.ndarray
    log_scale_intercept: Any
    log_scale_limits: np.ndarray
    score_quantiles: np.ndarray


def calibrate_intervals(
    validated: Model,
    rows: HeldOutRows,
    predicted: np.ndarray,
    served: ServedModel,
    bounds: np.ndarray,
    is_temporal: bool,
) -> Calibration:
    """Calibrate the intervals of ``served`` on the held-out predictions of ``validated``.

    ``predicted`` corresponds to ``rows``. The two models differ after a refit.
    """
    scaling = served.model.target_scaling
    power = served.loss.variance_power
    y = scaling.invert(served.data.y[rows.indices])
    predicted = scaling.invert(predicted)
    target_count = y.shape[1]
    out_of_distribution = probe_model(served)
    if is_temporal:
        predicted, out_of_distribution = _remove_drift(
            served, rows, y, predicted, out_of_distribution
        )
    linked = np.log(np.maximum(predicted, 1e-30)) if power else predicted
    unit = np.exp(linked * power / 2) if power else np.ones_like(y)
    unit_ratio = scaling.invert(validated.target_scaling.scale + scaling.offset) ** (1 - power / 2)
    spread = rows.predict(lambda member: _lower_spread(validated.select_members(member)))
    spread = (spread.reshape(len(y), 3, target_count) * unit_ratio).clip(-1e100, 1e100)

    training_y = served.data.y[served.data.weight > 0]
    if power and not (training_y < 0).any():
        bounds = np.maximum(bounds, 0)
    finite_bounds = np.nan_to_num(bounds, neginf=0, posinf=0)
    scaled_bounds = np.where(np.isfinite(bounds), scaling.invert(finite_bounds), bounds)
    # The width must not change along a constrained input. So the scale depends neither on such an
    # input nor, if there is one, on the prediction.
    features = served.features[rows.indices].astype(float)
    segments, design = _make_segments(features, np.flatnonzero(served.monotonic_cst == 0))
    prediction_segments, prediction_design = _make_segments(linked, np.arange(target_count))
    segment_offsets = np.array([] if served.monotonic_cst.any() else [0, target_count], int)
    row_count = int((~np.isnan(y)).sum(axis=0).max())
    levels = get_stored_levels(row_count, _QUANTILE_LEVEL_COUNT)

    results = [
        _calibrate_target(
            y[:, target],
            predicted[:, target],
            rows,
            unit=unit[:, target],
            spread=spread[:, :, target],
            bounds=scaled_bounds[:, [target]],
            design=design,
            prediction_design=prediction_design[:, target + segment_offsets],
            levels=levels,
        )
        for target in range(target_count)
    ]
    stacked = _TargetCalibration(*(np.array(field).T for field in zip(*results, strict=True)))
    coef, segment_coef = np.split(stacked.log_scale_coef, [design.shape[1]])
    is_selected = coef.any(axis=1)
    targets = np.arange(target_count)
    prediction_coef = np.zeros((2 * target_count, target_count))
    prediction_coef[segment_offsets[:, None] + targets, targets] = segment_coef

    errors = winsorize(np.nan_to_num(y - predicted), 10)
    error_variance = rows.weight @ np.square(errors - rows.weight @ errors)
    mean_square = rows.weight @ np.square(predicted) if power else 1
    return Calibration(
        row_count=row_count,
        spread=(
            *_lower_spread(served.model),
            op.Rescale("shrink", np.tile(stacked.spread_factor, 3), stacked.spread_offset.ravel()),
            op.Clip(stacked.spread_floor.ravel(), np.array(np.inf)),
        ),
        log_scale=make_segment_sum(segments[:, is_selected], coef[is_selected]),
        log_scale_by_prediction=(
            *make_segment_sum(prediction_segments, prediction_coef),
            op.Rescale("intercept", np.ones(target_count), stacked.log_scale_intercept),
        ),
        log_scale_limits=stacked.log_scale_limits,
        variance_power=float(power),
        scores=stacked.score_quantiles * _estimate_error_ratio(validated, rows),
        residual_std=np.sqrt(error_variance / np.maximum(mean_square, 1e-60)),
        out_of_distribution=out_of_distribution,
        bounds=bounds,
        target_range=np.array([np.fmin.reduce(training_y), np.fmax.reduce(training_y)]),
    )


def _calibrate_target(
    y: np.ndarray,
    predicted: np.ndarray,
    rows: HeldOutRows,
    *,
    unit: np.ndarray,
    spread: np.ndarray,
    bounds: np.ndarray,
    design: np.ndarray,
    prediction_design: np.ndarray,
    levels: np.ndarray,
) -> _TargetCalibration:
    """Calibrate one target on the rows in which ``y`` is not missing.

    Residuals are divided by ``unit``. ``spread`` is (rows, 3), and ``bounds`` is (2, 1). The log
    scale is regressed on selected columns of ``design`` and on all of ``prediction_design``.
    """
    has_y = ~np.isnan(y)
    design = np.hstack([design[has_y], prediction_design[has_y]])
    if not has_y.any():
        coef = np.zeros(design.shape[1])
        ones = np.ones(3)
        return _TargetCalibration(0.0, ones, ones, coef, 0.0, np.zeros(2), levels * np.nan)
    weight = rows.weight[has_y] / (rows.weight[has_y].sum() or 1)
    group = rows.group[has_y]
    unit = unit[has_y]
    spread = spread[has_y]

    # Residuals and scores are (3, rows): those of y, of the lower bound and of the upper bound.
    values = np.vstack([y[has_y], np.tile(bounds, len(weight))])
    residuals = (values - predicted[has_y]) / unit
    factor, offset, floor = shrink_spread(residuals[0], spread, weight)
    center, lower, upper = np.maximum(factor * spread + offset, floor).T
    scores = (residuals - center) / np.where(residuals > center, upper, lower)

    scale = fit_log_scale(design, scores[0], weight, group, forced_count=prediction_design.shape[1])
    scale = temper_scale(scale, scores, weight, group, (lower + upper) * unit)
    scores /= scale.out_of_fold
    quantiles = compute_score_quantiles(scores[0], scores[1:], weight, group, levels)
    return _TargetCalibration(
        factor, offset, floor, scale.coef, scale.intercept, scale.limits, quantiles
    )


def merge_warm_start_intervals(
    previous: FitState, calibrated: Calibration | None, served: ServedModel
) -> Any:
    """Return the intervals after a warm start, with the rows of all fits as in-distribution.

    If ``calibrated`` is None the previous calibration stays, since training rows understate the
    error.
    """
    previous_intervals = previous.intervals
    if not isinstance(previous_intervals, Calibration):
        return calibrated or ShiftedIntervals.wrap(previous_intervals, previous.predictor)
    old = previous_intervals.out_of_distribution
    if calibrated is None:
        new = probe_model(served)
        merged = replace(
            old, members=new.members, reference_disagreement=new.reference_disagreement
        )
        y = served.data.y[served.data.weight > 0]
        bounds = drop_violated_bounds(previous_intervals.bounds, y)
        calibrated = replace(previous_intervals, bounds=bounds)
    else:
        new = merged = calibrated.out_of_distribution
    if new.known.shape == old.known.shape:
        known = sparse.csr_array(new.known.maximum(old.known))
        known_offset = np.minimum(new.known_offset, old.known_offset)
        merged = replace(merged, known=known, known_offset=known_offset)
    limits = merged.limits.copy()
    for other in (old, new):
        _, indices, other_indices = np.intersect1d(
            merged.columns, other.columns, return_indices=True
        )
        stacked = np.vstack([limits[:, indices], other.limits[:, other_indices]])
        limits[:, indices] = stacked.min(axis=0), stacked.max(axis=0)
    return replace(calibrated, out_of_distribution=replace(merged, limits=limits))


def _lower_spread(model: Model) -> op.Operations:
    """Return the operations from features to each target's center, lower and upper scale."""
    network = model.network
    target_count = len(model.target_scaling.scale)
    if not isinstance(network, DenseNetwork) or network.quantile_scale is None:
        constant = np.repeat([0.0, 1, 1], target_count)
        return op.Take(np.zeros(1, int)), op.Rescale("constant", np.zeros(len(constant)), constant)
    masks = np.abs(QUANTILE_LEVELS - 0.5) < 0.1, QUANTILE_LEVELS < 0.2, QUANTILE_LEVELS > 0.8
    center, low, high = (mask / mask.sum() for mask in masks)
    contrasts = np.array([center, center - low, high - center])
    is_main = ~model.is_fallback
    factor = (is_main / is_main.mean())[:, None, None, None] * network.quantile_scale

    def apply_contrasts(weight_name: str) -> np.ndarray:
        array = network.weights[weight_name][..., target_count:]
        quantiles = array.reshape(*array.shape[:2], target_count, -1)
        return (contrasts @ quantiles.mT * factor).reshape(*array.shape[:2], -1)

    output = op.Dense("spread", apply_contrasts("output/kernel"), apply_contrasts("output/bias"))
    return *network.lower_hidden_layers(), output, op.AverageMembers()


def _estimate_error_ratio(model: Model, rows: HeldOutRows) -> np.ndarray:
    """Return the ratio of the ensemble's absolute error to that of the held-out members.

    Most members trained on a held-out row, so only part of the ensemble's gain on it generalizes.
    """
    rows = rows.take(subsample_indices(np.arange(len(rows.indices)), 300))
    main_members = np.flatnonzero(~model.is_fallback)
    if rows.is_held_out[main_members].all():
        return np.ones(rows.y.shape[1])
    held_out = rows.predict(lambda member: model.select_members(member).lower_members())
    average = op.run(model.select_members(main_members).lower_members(), rows.features).mean(axis=0)
    outputs = np.array([held_out, held_out + _AVERAGING_GAIN * (average - held_out)])
    errors = rows.y - (np.exp(outputs) if model.has_log_link else outputs)
    held_out_error, ensemble_error = rows.weight @ np.abs(np.nan_to_num(errors)) + 1e-300
    return (ensemble_error / held_out_error).clip(_MIN_ERROR_RATIO, 1)


def _make_segments(values: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a segment from each column's median to each tail, and each row's distance on them."""
    sample = values[subsample_indices(np.arange(len(values)), 1000)][:, columns]
    low, median, high = np.quantile(sample, [0.002, 0.5, 0.998], axis=0, method="nearest")
    segments = np.array([np.tile(columns, 2), np.tile(median, 2), np.append(low, high)])
    operations = make_segment_sum(segments, np.zeros((2 * len(columns), 1)))
    return segments, op.run(operations[:-1], values)[:, : 2 * len(columns)]


def _remove_drift(
    served: ServedModel,
    rows: HeldOutRows,
    y: np.ndarray,
    predicted: np.ndarray,
    out_of_distribution: OutOfDistribution,
) -> tuple[np.ndarray, OutOfDistribution]:
    """Convert the latest rows' bias to a variance, since future drift may have either sign."""

    def compute_bias(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray) -> np.ndarray:
        y_mean, predicted_mean = (
            weight @ np.where(np.isnan(y), 0, values) / weight.sum() for values in (y, predicted)
        )
        if served.loss.has_log_link:
            return np.log((y_mean + 1e-9) / (predicted_mean + 1e-9))
        return y_mean - predicted_mean

    sample = subsample_indices(np.arange(len(served.sample)), 1000)
    training_rows = served.sample_rows[sample]
    training_predicted = served.loss.to_mean(served.predict_linked(served.sample[sample]))
    training_y = served.model.target_scaling.invert(served.data.y[training_rows])
    training_bias = compute_bias(training_y, training_predicted, served.data.weight[training_rows])
    drift = compute_bias(y, predicted, rows.weight) - training_bias
    predicted = predicted * np.exp(drift) if served.loss.has_log_link else predicted + drift

    # A feature encodes time if nearly all of the latest rows lie on one side of its median.
    latest = served.features[rows.indices][:, out_of_distribution.columns]
    median = np.median(served.sample[:, out_of_distribution.columns], axis=0)
    has_time_feature = bool((np.abs(np.sign(latest - median).mean(axis=0)) > 0.95).any())
    variance = np.square(_DRIFT_FACTORS[has_time_feature] * drift)
    return predicted, replace(out_of_distribution, base_variance=variance)
