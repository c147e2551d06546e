"""Choose the offsets and scales of the features and the targets."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.stats import skew

from skmpg._base.arrays import invert_scale
from skmpg._base.validation import Matrix, iter_measured_targets, to_dense
from skmpg._model import operations as op

TargetScaling = Literal["standard", "positive", "none"]

ROUNDING_ERROR = 1e-12  # A column whose relative range is smaller is constant.
_CHUNK_ELEMENTS = 2**18


class Moments(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    span: np.ndarray
    is_binary: np.ndarray


def compute_moments(X: Matrix, rows: np.ndarray, weight: np.ndarray) -> Moments:
    """Return the weighted moments of the columns of ``X[rows]``, a chunk of rows at a time."""
    chunks = np.array_split(rows, min(len(rows) * X.shape[1] // _CHUNK_ELEMENTS + 1, len(rows)))
    dense_chunks = (to_dense(X[chunk]) for chunk in chunks)
    extremes = np.array([(values.min(axis=0), values.max(axis=0)) for values in dense_chunks])
    low = extremes[:, 0].min(axis=0).astype(float)
    high = extremes[:, 1].max(axis=0).astype(float)
    span = (high - low) * (high - low > ROUNDING_ERROR * np.abs(high))
    sums = np.zeros((2, X.shape[1]))
    is_binary = np.ones(X.shape[1], bool)
    for chunk in chunks:
        values = to_dense(X[chunk])
        is_binary &= ((values == low) | (values == high)).all(axis=0)
        unit = (values - low) * invert_scale(span)  # In [0, 1], squares cannot overflow.
        sums += weight[chunk] @ unit, weight[chunk] @ np.square(unit, out=unit)
    mean, mean_square = sums / weight[rows].sum()
    std = np.sqrt(np.maximum(mean_square - np.square(mean), 0))
    return Moments(low + mean * span, std * span, span, is_binary)


def compute_robust_scaling(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and a scale from its distances to it, which may be 0.

    A value's weight is the square root of its count, so a frequent sentinel value moves neither.
    """
    centers, scales = np.zeros((2, sample.shape[1]))
    for index, column in enumerate(sample.T):
        values, counts = np.unique(column, return_counts=True)
        weight = np.sqrt(counts)
        total = weight.sum()
        centers[index] = values[np.cumsum(weight).searchsorted(0.4999 * total)]
        distances = np.abs(values - centers[index])
        order = distances.argsort()
        quantile = distances[order[np.cumsum(weight[order]).searchsorted(0.7499 * total)]]
        scales[index] = quantile / 1.15  # For a normal distribution, its standard deviation.
    return centers, scales


def choose_logarithms(sample: np.ndarray, is_eligible: np.ndarray) -> op.Asinh | None:
    """Take the logarithm of columns where that halves a skewness of over 1.

    Under a log link, the linear model then follows a power of the column and not an exponential.
    A scaler hides the column's zero, so its minimum is the origin.
    """
    origin = sample.min(axis=0)
    unit = np.zeros(sample.shape[1])
    for index in np.flatnonzero(is_eligible & (sample.max(axis=0) > origin)):
        values = (sample[:, index] - origin[index]) / np.ptp(sample[:, index])
        low = np.quantile(values[values > 0], 0.1)
        skewness = skew(values)
        if skewness > 1 and abs(skew(np.arcsinh(values / low))) < skewness / 2:
            unit[index] = low * np.ptp(sample[:, index])
    return op.Asinh(origin, unit) if unit.any() else None


def fit_target_scaling(
    y: np.ndarray,
    rows: np.ndarray,
    weight: np.ndarray,
    method: TargetScaling,
    previous: op.Rescale | None,
) -> op.Rescale:
    """Return the map from scaled targets to ``y``. A scale of 0 marks a constant target."""
    if previous is not None and previous.scale.all():
        return previous
    mean, std = np.zeros((2, y.shape[1]))
    for targets, is_measured in iter_measured_targets(y[rows]):
        if not len(rows[is_measured]):
            raise ValueError(f"Target {targets.start} of y is NaN in all training rows.")
        mean[targets], std[targets], *_ = compute_moments(y[:, targets], rows[is_measured], weight)
    if previous is not None:
        scale = np.where(previous.scale > 0, previous.scale, np.hypot(std, mean - previous.offset))
        return op.Rescale(previous.name, scale, previous.offset)
    zeros = np.zeros_like(mean)
    options = {
        "standard": (std, mean),
        "positive": (np.abs(mean), zeros),
        "none": (zeros + 1, zeros),
    }
    return op.Rescale("target_units", *options[method])
