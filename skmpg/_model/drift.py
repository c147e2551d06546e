"""Detect inputs whose values in a batch differ clearly from those in the training data.

Valid batches differ too: the rows of one shop, later rows, or a partial dependence grid. But they
shift several columns together, or contain few categories of a categorical feature, whereas a data
error affects one column. So an input is reported if it lies far outside its training range, or if
no other input has changed with it.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from skmpg._base.row_warnings import rows_are_synthetic, warn_about_rows
from skmpg._base.schema import Column
from skmpg._base.validation import Matrix, to_dense
from skmpg._model.state import PROFILE_LEVELS, FitState, Profile

_SAMPLE_SIZE = 400  # Estimates a fraction to within 5%, at a cost independent of the batch size.
_SAMPLE_POSITIONS = np.random.default_rng(0).random(_SAMPLE_SIZE)  # Fractions of the batch size.
_MAX_DENSE_ELEMENTS = 50_000  # Up to this size, densifying is faster than sparse slicing.
# Distributions are not compared on fewer rows.
_MIN_BATCH_ROWS = 20
_MIN_TRAINING_ROWS = 100
# Tolerated distances from the training range, in multiples of its width. A trend can exceed the
# range by a few widths, and a single row from a heavy tail by more.
_BATCH_MARGIN = 4
_ROW_MARGIN = 30
# The minimum width of a range, in multiples of `Profile.step`, so that ten years may follow two.
_MIN_RANGE_STEPS = 10
_MIN_AFFECTED_FRACTION = 0.25  # Of the rows, for a change to be reported for the batch.
_MIN_UNIT_RATIO = 1.5  # The smallest detected ratio of two units, such as miles to kilometers.
_SIGNIFICANT_RATIO = 10  # Fractions or magnitudes do not differ by this factor by chance.
# A partial dependence grid has every value of an input with up to _GRID_SIZE distinct values.
# Otherwise it omits at least the fraction _GRID_TAIL at each end.
_GRID_SIZE = 100
_GRID_TAIL = 0.04
_MINIMUM, _P01, _P10, _MEDIAN, _P90, _P99, _MAXIMUM = range(7)  # Indices into PROFILE_LEVELS.


class DataDrift(NamedTuple):
    input: int
    change: str  # The message, without the subject that names the input.
    low: float = -np.inf  # The affected rows have values from `low` to `high`.
    high: float = np.inf

    def find_affected_rows(self, X: Matrix) -> np.ndarray:
        values = to_dense(X[:, [self.input]])[:, 0].astype(float)
        return (self.low <= values) & (values <= self.high)


def warn_of_drift(fitted: FitState, X: Matrix, names: np.ndarray | None) -> list[DataDrift]:
    drifts = [] if rows_are_synthetic.get() else find_drift(fitted, X)
    for drift in drifts:
        column = _find_column(fitted, drift.input)
        if column is not None:
            message = f"Column {column.name!r} {drift.change}"
        elif names is not None:
            message = f"Column {names[drift.input]!r} {drift.change}"
        else:
            message = (
                f"Input {drift.input} of the regressor {drift.change} "
                "Call summarize(model, X) to identify its column."
            )
        warn_about_rows(message)
    return drifts


def estimate_drift_std(
    fitted: FitState, X: Matrix, unreliable_rows: dict[int, np.ndarray]
) -> np.ndarray:
    """Return the RMS change of each scaled prediction when unreliable values are replaced.

    ``unreliable_rows`` maps an input's index to a row mask. The replacements are that input's
    10th, 50th and 90th training percentiles.
    """
    predictor = fitted.predictor
    profile = fitted.profile
    variance = np.zeros((X.shape[0], predictor.target_count))

    def predict_scaled(rows: Matrix) -> np.ndarray:
        return np.concatenate([predicted for _, predicted in predictor.iter_chunks(rows)])

    for input_index, mask in unreliable_rows.items():
        if profile is None or input_index not in profile.inputs or not mask.any():
            continue
        rows = X[np.flatnonzero(mask)]
        baseline = predict_scaled(rows)
        replacements = profile.quantiles[_P10 : _P90 + 1, profile.inputs == input_index].ravel()
        for value in replacements:
            shift = predict_scaled(_replace_input(rows, input_index, value)) - baseline
            variance[mask] += np.square(shift.clip(-1e100, 1e100)) / len(replacements)
    return np.sqrt(variance)


def _replace_input(X: Matrix, input_index: int, value: float) -> Matrix:
    is_replaced = np.arange(X.shape[1]) == input_index
    if isinstance(X, np.ndarray):
        return np.where(is_replaced, value, X)
    column = sparse.csr_array(np.full((X.shape[0], 1), value)) @ sparse.csr_array([is_replaced])
    return sparse.csr_array(X.multiply(~is_replaced) + column)


def find_drift(fitted: FitState, X: Matrix) -> list[DataDrift]:
    profile = fitted.profile
    if profile is None or not len(profile.inputs):
        return []
    X = _densify_if_small(X)
    drifts = list(_find_batch_changes(fitted, profile, X))
    reported_inputs = {drift.input for drift in drifts}
    outliers = _find_extreme_outliers(fitted, profile, X)
    return drifts + [drift for drift in outliers if drift.input not in reported_inputs]


def _densify_if_small(X: Matrix) -> Matrix:
    return to_dense(X) if X.shape[0] * X.shape[1] <= _MAX_DENSE_ELEMENTS else X


def _find_column(fitted: FitState, input_index: int) -> Column | None:
    return next((column for column in fitted.columns if column.value == input_index), None)


def _is_monitored(fitted: FitState, input_index: int, column: Column | None) -> bool:
    """Timestamps are expected to leave their range, and unused inputs change no prediction."""
    is_timestamp = column is not None and column.column_type == "time"
    return not is_timestamp and fitted.predictor.is_used[input_index]


def _find_extreme_outliers(fitted: FitState, profile: Profile, X: Matrix) -> Iterator[DataDrift]:
    """Yield each input that is far outside its training range in at least one row."""
    low, p01, *_, p99, high = profile.quantiles.clip(-1e300, 1e300)
    # An outlier at one end of the training range must not widen the margin at the other end.
    widths = np.maximum([p99 - low, high - p01], _MIN_RANGE_STEPS * profile.step)
    minimum, maximum = _find_extremes(X, profile.inputs)
    is_below = minimum < low - _ROW_MARGIN * widths[0]
    is_above = maximum > high + _ROW_MARGIN * widths[1]
    for index in np.flatnonzero((is_below | is_above) & (profile.distinct_counts > 2)):
        input_index = profile.inputs[index]
        column = _find_column(fitted, input_index)
        if not _is_monitored(fitted, input_index, column):
            continue
        extreme = minimum if is_below[index] else maximum
        value = _format_range(extreme[[index]].astype(float), column) or "a value"
        change = f"holds {value} far outside its training range"
        if training_range := _format_range(profile.quantiles[[_MINIMUM, _MAXIMUM], index], column):
            change += f" of {training_range}"
        # No row is marked as affected: its distance from the range already widens its interval.
        yield DataDrift(input_index, f"{change}. Check for a data entry error.", np.inf, -np.inf)


def _find_extremes(X: Matrix, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of each of ``inputs``, without copying a dense ``X``."""
    if isinstance(X, np.ndarray):
        return X.min(axis=0)[inputs], X.max(axis=0)[inputs]
    values = X[:, inputs]
    return np.ravel(to_dense(values.min(axis=0))), np.ravel(to_dense(values.max(axis=0)))


def _find_batch_changes(fitted: FitState, profile: Profile, X: Matrix) -> Iterator[DataDrift]:
    """Yield each input whose distribution in a sample of ``X`` differs from that in training."""
    if X.shape[0] > _SAMPLE_SIZE:
        X = X[(_SAMPLE_POSITIONS * X.shape[0]).astype(int)]
    X = _densify_if_small(X)
    has_enough_rows = X.shape[0] >= _MIN_BATCH_ROWS
    if has_enough_rows and _matches_profile(X, profile):
        return
    # Clipped, so that no difference overflows.
    values = to_dense(X[:, profile.inputs]).astype(float).clip(-1e300, 1e300)
    low, *_, high = profile.quantiles
    margin = np.maximum(high - low, _MIN_RANGE_STEPS * profile.step)
    margin *= _BATCH_MARGIN if has_enough_rows else _ROW_MARGIN
    is_below = values < low - margin
    outlier_counts = (is_below | (values > high + margin)).sum(axis=0)
    is_out_of_range = outlier_counts >= _MIN_AFFECTED_FRACTION * len(values)
    if not (has_enough_rows or is_out_of_range.any()):
        return

    column_by_input = {column.value: column for column in fitted.columns}
    columns = [column_by_input.get(input_index) for input_index in profile.inputs.tolist()]
    batch = _BatchStatistics.from_values(values, profile)
    is_stuck = has_changed = np.zeros_like(is_out_of_range)
    if has_enough_rows and profile.row_count >= _MIN_TRAINING_ROWS:
        scaled_zero = np.array(
            [column.units[1] if column and column.units else 0 for column in columns]
        )
        is_preprocessed = np.array([column is not None for column in columns])
        is_stuck = _is_stuck(batch, profile, scaled_zero, is_preprocessed)
        # Rescaling is the weakest evidence, so a shift in a correlated input overrides it.
        has_changed = _is_rescaled(batch, profile) & ~_has_correlated_shift(batch, profile)
        has_changed |= is_stuck | _is_near_zero(batch, profile, scaled_zero)

    for index in np.flatnonzero((is_out_of_range | has_changed) & (profile.distinct_counts > 2)):
        input_index = profile.inputs[index]
        column = columns[index]
        if not _is_monitored(fitted, input_index, column):
            continue
        if not is_out_of_range[index] and _is_subpopulation(int(index), batch, profile, X):
            continue
        if is_stuck[index] or (batch.has_point_mass[index] and outlier_counts[index]):
            mode = batch.mode[index]
            change = _describe_point_mass(mode, batch.mode_fraction[index], column)
            yield DataDrift(input_index, change, mode, mode)
            continue
        change = _describe_shift(batch.quantiles[:, index], profile.quantiles[:, index], column)
        is_median_in_range = low[index] <= batch.quantiles[_MEDIAN, index] <= high[index]
        # If only a minority of the rows is out of range, the others are unaffected.
        if not (is_out_of_range[index] and is_median_in_range):
            yield DataDrift(input_index, change)
        elif is_below[:, index].any():
            yield DataDrift(input_index, change, high=low[index])
        else:
            yield DataDrift(input_index, change, low=high[index])


def _matches_profile(X: Matrix, profile: Profile) -> bool:
    """A fast check that most batches pass: no input has shifted, shrunk or gained a point mass."""
    row_count = X.shape[0]
    sorted_values = to_dense(X[:, profile.inputs]).T.copy()
    sorted_values.sort()
    low = sorted_values[:, row_count // 6]
    high = sorted_values[:, -1 - row_count // 6]
    _, p01, p10, _, p90, p99, _ = profile.quantiles
    has_shifted = (low < p01) | (high > p99)
    has_shrunk = (high / 2 - low / 2 < p90 / 16 - p10 / 16) & (profile.distinct_counts > 2)
    lag = int(_MIN_AFFECTED_FRACTION * row_count) - 1
    has_point_mass = (sorted_values[:, lag:] == sorted_values[:, :-lag]).any(axis=1)
    has_point_mass &= profile.mode_fraction * _SIGNIFICANT_RATIO <= 1
    return not (has_shifted | has_shrunk | has_point_mass).any()


class _BatchStatistics(NamedTuple):
    """The last axis of each array corresponds to ``Profile.inputs``."""

    values: np.ndarray
    quantiles: np.ndarray
    mode: np.ndarray
    mode_fraction: np.ndarray
    has_point_mass: np.ndarray  # Whether the mode is far more frequent than any training value.
    is_imputed: np.ndarray  # Whether the mode is the training median, which an imputer inserts.

    @classmethod
    def from_values(cls, values: np.ndarray, profile: Profile) -> Self:
        row_count = len(values)
        sorted_values = np.sort(values, axis=0)
        ranks = np.round(np.array(PROFILE_LEVELS) * (row_count - 1)).astype(int)
        # A value that occurs in a quarter of the rows has one of these four ranks.
        candidates = sorted_values[np.arange(1, 8, 2) * row_count // 8]
        fractions = (values == candidates[:, None]).mean(axis=1)
        mode = np.choose(fractions.argmax(axis=0), candidates)
        mode_fraction = fractions.max(axis=0)
        has_point_mass = (
            (mode_fraction >= _MIN_AFFECTED_FRACTION)
            & (mode_fraction >= _SIGNIFICANT_RATIO * profile.mode_fraction)
            & (mode_fraction * row_count >= _MIN_BATCH_ROWS / 2)
        )
        tolerance = 1e-6 * _compute_interdecile_range(profile.quantiles)
        is_imputed = np.abs(mode - profile.quantiles[_MEDIAN]) <= tolerance
        return cls(values, sorted_values[ranks], mode, mode_fraction, has_point_mass, is_imputed)


def _compute_interdecile_range(quantiles: np.ndarray) -> np.ndarray:
    return quantiles[_P90] - quantiles[_P10]


def _is_stuck(
    batch: _BatchStatistics, profile: Profile, scaled_zero: np.ndarray, is_preprocessed: np.ndarray
) -> np.ndarray:
    """Return whether each input has a new point mass that indicates a data error."""
    low, *_, high = profile.quantiles
    is_zero = np.abs(batch.mode - scaled_zero) <= 1e-9 * (high - low)
    is_zero &= profile.mode_fraction < _GRID_TAIL
    # What-if analyses and partial dependence set all rows to one plausible value.
    is_implausible = is_zero | batch.is_imputed | (batch.mode > 2 * high - low)
    is_implausible &= profile.distinct_counts > _GRID_SIZE
    is_implausible |= batch.mode < low
    # The rows of a few shops have a point mass for each shop. After a data error, the remaining
    # rows still have many distinct values.
    other_value_counts = (np.diff(np.sort(batch.values, axis=0), axis=0) > 0).sum(axis=0)
    other_row_counts = (1 - batch.mode_fraction) * len(batch.values)
    is_only_point_mass = other_value_counts >= np.maximum(other_row_counts / 4, _MIN_BATCH_ROWS / 2)
    is_suspicious = np.where(batch.mode_fraction == 1, is_implausible, is_only_point_mass)
    # The preprocessor imputes missing values with the median, and has already warned about them.
    tolerance = _compute_interdecile_range(profile.quantiles) / 20
    is_near_median = np.abs(batch.mode - profile.quantiles[_MEDIAN]) < tolerance
    is_in_range = (low <= batch.mode) & (batch.mode <= high)
    return batch.has_point_mass & is_suspicious & ~(is_preprocessed & is_near_median & is_in_range)


def _is_near_zero(batch: _BatchStatistics, profile: Profile, scaled_zero: np.ndarray) -> np.ndarray:
    """Return whether each input has far smaller magnitudes than in training."""
    magnitude, training_magnitude = (
        np.abs(quantiles[[_P10, _P90]] - scaled_zero).max(axis=0)
        for quantiles in (batch.quantiles, profile.quantiles)
    )
    is_smaller = magnitude * 2 * _SIGNIFICANT_RATIO < training_magnitude
    return is_smaller & (batch.mode_fraction < _MIN_AFFECTED_FRACTION)


def _is_rescaled(batch: _BatchStatistics, profile: Profile) -> np.ndarray:
    """A change of unit changes both location and scale. A trend changes only the location."""
    low, p01, *_, p99, high = profile.quantiles
    fraction_below = (batch.values < p01).mean(axis=0)
    fraction_above = (batch.values > p99).mean(axis=0)
    scale = _compute_interdecile_range(batch.quantiles)
    training_scale = _compute_interdecile_range(profile.quantiles)
    minimum = batch.quantiles[_MINIMUM]
    continues_range = (minimum >= high) & (minimum < high + (high - low) / 2)
    is_larger = (scale > _MIN_UNIT_RATIO * training_scale) & ~continues_range
    is_larger &= fraction_below + fraction_above > 1.5 * _MIN_AFFECTED_FRACTION
    is_smaller = scale * _MIN_UNIT_RATIO < training_scale
    is_smaller &= fraction_below > 1 - _MIN_AFFECTED_FRACTION
    return (is_larger | is_smaller) & (scale > 0) & (profile.distinct_counts > _MIN_RANGE_STEPS)


def _has_correlated_shift(batch: _BatchStatistics, profile: Profile) -> np.ndarray:
    """Return whether each input has shifted along with a correlated one, as price with year."""
    median = batch.quantiles[_MEDIAN]
    has_shifted = (median < profile.quantiles[_P10]) | (median > profile.quantiles[_P90])
    is_other_input = profile.correlated_inputs != np.arange(len(median))
    return has_shifted & (has_shifted[profile.correlated_inputs] & is_other_input).any(axis=0)


def _is_subpopulation(index: int, batch: _BatchStatistics, profile: Profile, X: Matrix) -> bool:
    """Return whether the other inputs show that ``X`` covers only a few entities or days."""
    is_other_input = np.arange(len(profile.inputs)) != index
    if (batch.has_point_mass & ~batch.is_imputed & is_other_input).any():
        return True
    for indicators in profile.categorical_inputs:
        codes = X[:, indicators] @ np.sqrt(np.arange(2, len(indicators) + 2))
        category_count = len(np.unique(codes.round(6)))
        if category_count <= max(min(len(indicators), X.shape[0]) / _SIGNIFICANT_RATIO, 1):
            return True
    return False


def _describe_point_mass(value: float, fraction: float, column: Column | None) -> str:
    formatted = _format_range(np.array([value]), column) or "one value"
    return (
        f"holds {formatted} in {fraction:.0%} of the rows, unlike in fit. "
        "Check for a stuck or imputed value."
    )


def _describe_shift(
    quantiles: np.ndarray, training_quantiles: np.ndarray, column: Column | None
) -> str:
    if training_range := _format_range(training_quantiles[[_P10, _P90]], column):
        batch_range = _format_range(quantiles[[_P10, _P90]], column)
        change = f"is mostly {batch_range}, but was mostly {training_range} in fit."
    else:
        direction = "lower" if quantiles[_MEDIAN] < training_quantiles[_MEDIAN] else "higher"
        change = f"has far {direction} values than in fit."
    return f"{change} Check whether it is in another unit."


def _format_range(values: np.ndarray, column: Column | None) -> str:
    """Format scaled ``values`` in the column's original unit, or return "" if that is unknown."""
    if column is None or column.units is None:
        return ""
    factor, offset = column.units
    shifted = np.where(np.isclose(values, offset, rtol=1e-12, atol=0), 0, values - offset)
    rounded = (float(f"{value:.5g}") for value in shifted / factor)
    return " to ".join(dict.fromkeys(f"{value:.12g}" for value in rounded))
