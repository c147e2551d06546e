"""Predict quantiles, intervals and standard deviations from a fit's calibration."""

import math
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from skmpg._base.row_warnings import MissingValues, collect_missing_values, rows_are_synthetic
from skmpg._base.validation import Matrix, check_predict_input
from skmpg._base.wrappers import unwrap_regressor
from skmpg._intervals.held_out import MAX_HELD_OUT_ROWS
from skmpg._intervals.target_transform import (
    infer_natural_bounds,
    infer_zero_floor,
    invert_target_transform,
)
from skmpg._model.drift import DataDrift, estimate_drift_std, warn_of_drift
from skmpg._model.state import FitState
from skmpg._preprocessing.records import convert_records
from skmpg._preprocessing.transform import apply_steps

# The standard deviation integrates the quantile function at these normal scores.
_NORMAL_SCORES = np.linspace(-3, 3, 17)
_STD_TAIL = 0.25  # The held-out rows must support at least the quartiles.


def predict_quantiles(estimator: Any, X: Any, quantiles: ArrayLike) -> np.ndarray:
    """Predict any quantiles of the target from one fit. They never cross.

    They are calibrated on the rows that ``fit`` held out. A fraction of about ``q`` of
    new rows falls below quantile ``q``, on average over the training distribution.

    Parameters
    ----------
    estimator : estimator
        A fitted ``KerasMPGRegressor``, alone or inside any nesting of ``Pipeline``,
        search and ``TransformedTargetRegressor``.
    X : array-like of shape (n_samples, n_features)
        Samples, in any format that ``estimator.predict`` accepts.
    quantiles : float or array-like of shape (n_quantiles,)
        Quantile levels in (0, 1), in any order.

    Returns
    -------
    ndarray of shape (n_samples, n_quantiles) or (n_samples, n_targets, n_quantiles)
        The second shape is for several targets.

    Raises
    ------
    ValueError
        If too few rows were held out for the most extreme level, or if there are
        none, as after ``validation_split=0`` or ``partial_fit``.
    """
    levels = check_quantile_levels(quantiles)
    extreme = levels[np.abs(levels - 0.5).argmax()]
    return _predict_at_levels(estimator, X, levels, request=f"The quantile {extreme}")


def predict_interval(estimator: Any, X: Any, coverage: float = 0.9) -> np.ndarray:
    """Predict intervals that contain the target for about ``coverage`` of new rows.

    The intervals are calibrated on the rows that ``fit`` held out, so they need no
    second fit. They can be asymmetric, and are narrower where errors were smaller.
    Coverage is approximate, and holds on average over the training distribution.

    Parameters
    ----------
    estimator : estimator
        A fitted ``KerasMPGRegressor``, alone or inside any nesting of ``Pipeline``,
        search and ``TransformedTargetRegressor``.
    X : array-like of shape (n_samples, n_features)
        Samples, in any format that ``estimator.predict`` accepts.
    coverage : float, default=0.9
        The fraction of rows to cover, in (0, 1).

    Returns
    -------
    ndarray of shape (n_samples, 2), or (n_samples, n_targets, 2) for several targets
        The lower and upper bounds.

    Raises
    ------
    ValueError
        If too few rows were held out for ``coverage``, or if there are none, as
        after ``validation_split=0`` or ``partial_fit``.
    """
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise ValueError(f"coverage must be a number in (0, 1), such as 0.9; got {coverage!r}.")
    tail = (1 - float(coverage)) / 2
    levels = np.array([tail, 1 - tail])
    return _predict_at_levels(estimator, X, levels, request=f"coverage={coverage}")


def check_quantile_levels(quantiles: ArrayLike) -> np.ndarray:
    levels = np.atleast_1d(quantiles)
    is_float_vector = levels.dtype.kind == "f" and levels.ndim == 1 and len(levels) > 0
    if not is_float_vector or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            f"quantiles must be numbers in (0, 1), such as [0.1, 0.5, 0.9]; got {quantiles!r}."
        )
    return levels.astype(float)


def symmetrize_levels(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each level ``q`` and ``1 - q``, sorted, and the index of each pair's lower level.

    A decreasing target transform swaps ``q`` with ``1 - q``, so both are computed.
    """
    tails, tail_index = np.unique(np.minimum(levels, 1 - levels).round(15), return_inverse=True)
    return np.concatenate([tails, 1 - tails[::-1]]), tail_index


def _predict_at_levels(estimator: Any, X: Any, levels: np.ndarray, request: str) -> np.ndarray:
    composition = unwrap_regressor(estimator)
    regressor = composition.final
    with collect_missing_values() as missing_values:
        X = apply_steps(composition.steps, convert_records(X, estimator))
    fitted = regressor._get_fit_state()
    X = check_predict_input(regressor, X)
    drifts = warn_of_drift(fitted, X, getattr(regressor, "feature_names_in_", None))
    mirrored, tail_index = symmetrize_levels(levels)
    intervals = check_intervals(fitted, mirrored[0], request)
    extra_std = compute_extra_std(fitted, X, drifts, missing_values)
    values = intervals.predict_quantiles(fitted.predictor, X, mirrored, extra_std)
    target_range = intervals.target_range
    for transformer in composition.target_transformers:
        values, target_range = invert_target_transform(transformer, values, target_range)
    if target_range is not None and intervals.is_bounded_by_range:
        values = values.clip(*infer_natural_bounds(target_range))
    elif target_range is not None and target_range is not intervals.target_range:
        values = np.maximum(values, infer_zero_floor(target_range))
    level_indices = np.where(levels <= 0.5, tail_index, -1 - tail_index)
    values = np.sort(np.moveaxis(values, 0, -1))[..., level_indices]
    return values[:, 0] if values.shape[1] == 1 else values


def compute_extra_std(
    fitted: FitState,
    X: Matrix,
    drifts: list[DataDrift],
    missing_values: Mapping[Hashable, MissingValues],
) -> np.ndarray:
    """Return each row's additional error from data drift and unexpected missing values."""
    masks = {drift.input: drift.find_affected_rows(X) for drift in drifts}
    unexpected_rows = {
        str(name): missing.rows for name, missing in missing_values.items() if missing.is_unexpected
    }
    for column in fitted.columns:
        if column.name in unexpected_rows and column.value is not None:
            masks[column.value] = unexpected_rows[column.name] | masks.get(column.value, False)
    # That error changes along a constrained input, which the width of an interval must not.
    is_ignored = fitted.monotonic_cst is not None or rows_are_synthetic.get()
    return estimate_drift_std(fitted, X, {} if is_ignored else masks)


def predict_std(fitted: FitState, X: Matrix, extra_std: np.ndarray) -> np.ndarray:
    """Return the standard deviation of a new observation, as (rows, targets)."""
    intervals = check_intervals(fitted, _STD_TAIL, "return_std=True")
    values = intervals.predict_quantiles(fitted.predictor, X, ndtr(_NORMAL_SCORES), extra_std)
    weight = np.exp(-np.square(_NORMAL_SCORES) / 2)
    deviations = np.abs(values - np.average(values, axis=0, weights=weight))
    weight /= weight @ np.square(_NORMAL_SCORES)  # So that it is exact for a normal distribution.
    return np.hypot.reduce(deviations * np.sqrt(weight)[:, None, None])


def check_intervals(fitted: FitState, tail: float, request: str) -> Any:
    """Return the fit's intervals, or raise if too few rows were held out for the level ``tail``."""
    intervals = fitted.intervals
    if intervals is None:
        raise ValueError(
            "Intervals require held-out rows that the networks never trained on, "
            "and there are none after validation_split=0 or partial_fit. Fit from scratch "
            "with a validation split, or pass new rows as X_val."
        )
    min_row_count = math.ceil(1 / max(tail, 1e-15) - 1 - 1e-6)
    if min_row_count > intervals.row_count:
        raise ValueError(
            f"{request} needs at least {min_row_count} held-out rows, but the intervals were "
            f"calibrated on {intervals.row_count} (the maximum is {MAX_HELD_OUT_ROWS}). Request a "
            "lower coverage or a less extreme quantile, or hold out more rows with "
            "validation_split or more data."
        )
    return intervals
