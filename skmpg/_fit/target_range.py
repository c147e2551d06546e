"""Infer the bounds of the target, and warn of its outliers."""

import warnings

import numpy as np

from skmpg._base.validation import TrainingData
from skmpg._model.predictor import Predictor

# A value that no target exceeds is a bound if the predictions plus the held-out errors would:
# in this many rows for 0, or in this fraction of the rows for 1 or 100.
_CROSSING_ROWS = 2
_CROSSING_FRACTION = 0.02
_OUTLIER_GAP = 20  # In ranges of the other targets. Heavy tails seldom leave such a gap.


def infer_bounds(y: np.ndarray, held_out_y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return each target's lower and upper bound as (2, targets): 0, 1, 100 or infinity."""
    bounds = []
    for values, true, mean in zip(y.T, held_out_y.T, predicted.T, strict=True):
        values = values[~np.isnan(values)]
        is_measured = ~np.isnan(true)
        errors = (true - mean)[is_measured]
        mean = mean[is_measured]
        candidates = (0, 1, 100) if (values >= 0).all() else (0,)
        high = _infer_upper_bound(values, mean, errors, candidates)
        low = 0.0 - _infer_upper_bound(
            -values, -mean, -errors, (0,)
        )  # A unary minus would give -0.0.
        bounds.append([low, high])
    return np.array(bounds).T


def _infer_upper_bound(
    y: np.ndarray, predicted: np.ndarray, errors: np.ndarray, candidates: tuple[int, ...]
) -> float:
    if not len(errors) or np.ptp(y) == 0:
        return np.inf
    bound = min((value for value in candidates if value >= y.max()), default=np.inf)
    crossing = 1 - np.sort(errors).searchsorted(bound - predicted, "right").mean() / len(errors)
    is_bound = crossing >= (_CROSSING_FRACTION if bound else _CROSSING_ROWS / len(y))
    return bound if is_bound else np.inf


def warn_of_target_outliers(data: TrainingData, predictor: Predictor) -> None:
    """Warn of targets far beyond all others, unless the model predicts them from their inputs."""
    outliers = []
    for target, y in enumerate(data.y.T):
        rows = data.trainable_rows[~np.isnan(y[data.trainable_rows])]
        if len(rows) < 20:
            continue
        ordered = np.sort(y[rows])
        outer_count = max(len(rows) // 100, 1)
        low, high = ordered[outer_count], ordered[-1 - outer_count]
        distances = np.abs(y[rows] - y[rows].clip(low, high))
        steps = np.unique(distances)
        is_gap = np.diff(steps, prepend=0) > _OUTLIER_GAP * (high - low)
        if high > low and is_gap.any():
            rows = rows[distances >= steps[is_gap.argmax()]]
            errors = np.abs(predictor.predict(data.X[rows])[:, target] - y[rows])
            outliers += y[rows][errors > np.abs(y[rows] - low) / 2].tolist()
    if outliers:
        warnings.warn(
            f"y has {len(outliers)} outliers such as {outliers[:3]}, over {_OUTLIER_GAP} times "
            "the range of the other values away from them, and X does not predict them. They "
            "count in the predicted mean. If they are errors, drop their rows or use "
            "loss='absolute_error'.",
            stacklevel=6,
        )
