"""Array functions shared by several subpackages."""

import numpy as np


def subsample_indices(row_indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to ``max_count`` of ``row_indices``, sampled without replacement, in order."""
    if len(row_indices) <= max_count:
        return row_indices
    # A fixed stride could alias with periodic rows, such as days of the week or stores.
    chosen = np.random.default_rng(0).choice(len(row_indices), max_count, replace=False)
    return row_indices[np.sort(chosen)]


def invert_scale(scale: np.ndarray) -> np.ndarray:
    """Return ``1 / scale``, or 0 where ``scale`` is 0."""
    return np.divide(1, scale, out=np.zeros(np.shape(scale)), where=scale > 0)


def compute_bin_codes(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the quantile bin of each element of ``values``, column by column."""
    sample = np.sort(values[subsample_indices(np.arange(len(values)), 1000)], axis=0)
    codes = np.zeros(values.shape, np.uint8)
    for edges in sample[np.arange(1, bin_count) * len(sample) // bin_count]:
        codes += values > edges
    return codes


def is_continuous(values: np.ndarray) -> np.ndarray:
    """Return whether each column has more than two distinct values."""
    return ((values > values.min(axis=0)) & (values < values.max(axis=0))).any(axis=0)


def mix_bits(bits: np.ndarray) -> np.ndarray:
    """Hash each uint64 so that its high bits affect the low ones. Zero stays zero."""
    bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> 29)


def drop_violated_bounds(bounds: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return ``bounds`` of shape (2, targets), with infinity for those that ``y`` violates."""
    is_violated = np.array([(y < bounds[0]).any(axis=0), (y > bounds[1]).any(axis=0)])
    return np.where(is_violated, [[-np.inf], [np.inf]], bounds)


def winsorize(values: np.ndarray, limit: float) -> np.ndarray:
    """Clip each column at ``limit`` times the 90% quantile of its distances from the median."""
    median = np.median(values, axis=0)
    radius = limit * np.quantile(np.abs(values - median), 0.9, axis=0)
    radius = np.where(radius > 0, radius, np.inf)
    return values.clip(median - radius, median + radius)
