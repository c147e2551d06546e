"""Map quantiles through inverse target transforms, within the range where those are valid.

``values`` is (quantile levels, rows, targets). ``target_range`` is (2, targets): the minimum and
maximum of the training targets, on the same scale as ``values``.
"""

import threading
import warnings
from typing import Any

import numpy as np

# Distances outside the target range, in multiples of its width, at which an inverse is evaluated.
_PROBE_DISTANCES = np.append(0, 2.0 ** np.arange(-12, 3.5, 0.5))
# The rounding error at zero, relative to the target range, of a float32 round trip through a
# transform and its inverse.
_ZERO_TOLERANCE = 1e-6
_SIGNIFICANT_DIGITS = 12  # A float64 round trip preserves this many digits of any other value.
# A non-negative target whose maximum lies in one of these ranges is treated as a fraction or a
# percentage. Wider ranges would bound more targets that are neither.
_PROPORTION_MAXIMUM_RANGES = ((0.8, 1.0), (97.0, 100.0))
# The largest ratio of minimum to maximum at which zero is a bound. A trend whose minimum is
# further from zero may still cross it.
_MAX_ZERO_BOUND_RATIO = 0.01
_WARNING_FILTER_LOCK = threading.Lock()  # Concurrent calls would restore each other's filters.


def invert_target_transform(
    transformer: Any, values: np.ndarray, target_range: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return ``values`` and ``target_range`` on the scale of the input of ``transformer``."""
    if target_range is None:
        return _apply_inverse(transformer, values), None
    _check_targets_are_not_mixed(transformer, target_range)
    if (values < target_range[0]).any() or (values > target_range[1]).any():
        values = values.clip(*find_invertible_range(transformer, target_range))
    inverted_range = _remove_rounding_error(_apply_inverse(transformer, target_range))
    inverted = _apply_inverse(transformer, values)
    # An interval that missed a target bound by a rounding error would exclude all rows on it.
    for limit, inverted_limit in zip(target_range, inverted_range, strict=True):
        inverted = np.where(values == limit, inverted_limit, inverted)
    return inverted, np.sort(inverted_range, axis=0)


def infer_natural_bounds(target_range: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bounds that preserve a target's sign, and limit a proportion to 1 or 100."""
    low, high = target_range
    upper_bound = np.where(high <= 0, 0, np.inf)
    for threshold, bound in _PROPORTION_MAXIMUM_RANGES:
        upper_bound[(low >= 0) & (threshold < high) & (high <= bound)] = bound
    return np.where(low >= 0, 0, -np.inf), upper_bound


def infer_zero_floor(target_range: np.ndarray) -> np.ndarray:
    """Return a lower bound of 0 for non-negative targets that approach zero, and else -inf.

    The regressor cannot infer this bound itself from a transformed target.
    """
    low, high = target_range
    return np.where((low >= 0) & (low < _MAX_ZERO_BOUND_RATIO * high), 0, -np.inf)


def _apply_inverse(transformer: Any, values: np.ndarray) -> np.ndarray:
    inverted = transformer.inverse_transform(values.reshape(-1, values.shape[-1]))
    return np.asarray(inverted, float).reshape(*values.shape[:-1], -1)


def find_invertible_range(transformer: Any, target_range: np.ndarray) -> np.ndarray:
    """Return the range around ``target_range`` in which the inverse is finite and monotonic.

    For example, a square has a turning point at zero, and an inverse power transform has a pole.
    """
    outward = np.array([[-1], [1]])
    width = target_range[1] - target_range[0]
    probes = target_range + _PROBE_DISTANCES[:, None, None] * outward * width
    with _WARNING_FILTER_LOCK, warnings.catch_warnings(), np.errstate(all="ignore"):
        # PowerTransformer overrides NumPy's error state, and would warn of probes past its pole.
        warnings.filterwarnings("ignore", "invalid value encountered in power", RuntimeWarning)
        inverted = _apply_inverse(transformer, probes)  # (probes, 2, targets)
        direction = np.sign(inverted[0, 1] - inverted[0, 0])
        steps = np.diff(inverted, axis=0) * outward * direction
    is_invalid = ~(np.isfinite(steps) & (steps >= 0))
    # The last valid probe may be just past a turning point, or close to a pole.
    limit_index = np.maximum(is_invalid.argmax(axis=0) - 2, 0)
    limits = np.take_along_axis(probes, limit_index[None], axis=0)[0]
    return np.where(is_invalid.any(axis=0), limits, outward * np.inf)


def _remove_rounding_error(limits: np.ndarray) -> np.ndarray:
    rounded = np.array([float(f"{limit:.{_SIGNIFICANT_DIGITS}g}") for limit in limits.flat])
    is_zero = np.abs(limits) < _ZERO_TOLERANCE * np.abs(limits[1] - limits[0])
    return np.where(is_zero, 0, rounded.reshape(limits.shape))


def _check_targets_are_not_mixed(transformer: Any, target_range: np.ndarray) -> None:
    """Raise if the inverse of one target depends on another target.

    Each probe sets every target to its minimum or maximum. The probes follow the bits of the
    target's index, so any two targets differ in at least one probe.
    """
    target_count = target_range.shape[1]
    bit_count = (target_count - 1).bit_length()
    bits = (np.arange(target_count) >> np.arange(bit_count)[:, None]) & 1
    is_maximum = np.vstack([np.zeros(target_count), np.ones(target_count), bits]) > 0
    inverted = _apply_inverse(transformer, np.where(is_maximum, target_range[1], target_range[0]))
    tolerance = 1e-9 * np.abs(inverted[:2]).max(axis=0)
    if (
        inverted.shape != is_maximum.shape
        or (np.abs(inverted - np.where(is_maximum, inverted[1], inverted[0])) > tolerance).any()
    ):
        raise ValueError(
            f"{type(transformer).__name__} mixes the targets, so the quantiles of its outputs do "
            "not determine those of the targets. Use a target transformer that transforms each "
            "target independently."
        )
