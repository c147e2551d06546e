"""Encoding of timestamps, dates and times of day as calendar features."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from skmpg._base.schema import Column
from skmpg._preprocessing.blocks import Block, encode_one_hot
from skmpg._preprocessing.column_data import ColumnData
from skmpg._preprocessing.date_parsing import DAY, HOUR, DateFormat, Timestamps

YEAR = 365.2425 * DAY

# The hour and the season are each encoded as a sawtooth, which suits abrupt changes, and as sine
# and cosine, which are continuous across the end of a period.
_PERIODS = {"hour": float(DAY), "season": YEAR}
_WAVEFORMS: dict[str, Callable[[Any], Any]] = {
    "": lambda phase: phase,
    "_sin": lambda phase: np.sin(2 * np.pi * phase),
    "_cos": lambda phase: np.cos(2 * np.pi * phase),
}


def _get_weekday(day: Any) -> Any:
    """Return the weekday, with Sunday as 0. Day 0, 1 January 1970, was a Thursday."""
    return (day + 4) % 7


def _count_days_since_march(day: Any) -> Any:
    """Return the days since the last 1 March, so that a leap day shifts no other index."""
    day = (day + 719_468) % 146_097  # The calendar repeats every 400 years, from 1 March 2000.
    years = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    return day - (365 * years + years // 4 - years // 100)


def _count_days_since_month_start(day: Any) -> Any:
    # From March on, the lengths of the months repeat every five months, or 153 days.
    return (5 * _count_days_since_march(day) + 2) % 153 // 5


def _get_index_in_month(day: Any) -> Any:
    """Return the zero-based day of the month. The last day of every month has the index 30."""
    index = _count_days_since_month_start(day)
    is_month_end = _count_days_since_month_start(day + 1) == 0
    return np.maximum(index, 30 * is_month_end)


def _get_index_in_year(day: Any) -> Any:
    """Return the zero-based day of a leap year, so that a date has one index in every year."""
    return (_count_days_since_march(day) + 31 + 29) % 366


class Cycle(NamedTuple):
    """A calendar cycle, with a one-hot output for each of its days."""

    day_count: int
    names: Sequence[str]
    get_index: Callable[[Any], Any]  # Maps days since 1970 to an index into `names`.


_WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_LEAP_YEAR = np.arange("2000", "2001", dtype="datetime64[D]")
CYCLES = {
    "week": Cycle(7, _WEEKDAYS, _get_weekday),
    "month": Cycle(30, [*(f"day_{day}" for day in range(1, 31)), "month_end"], _get_index_in_month),
    "year": Cycle(
        365, [str(date).removeprefix("2000-") for date in _LEAP_YEAR], _get_index_in_year
    ),
}


# Within one period, a cycle and the trend are confounded, and a model that splits the trend
# between them jumps back when the next period starts. Some overlap separates them.
_MIN_PERIODS_FOR_DENSE = 1.25
# A one-hot block learns each day of its cycle separately, so the cycle must have repeated.
_MIN_PERIODS_FOR_ONE_HOT = 2
_MIN_DAYS_PER_INDEX = 1.3  # Weekly or irregular dates seldom repeat a day of the year.
# Each date is a category if there are enough rows per date to estimate its effect. With few
# dates, they would absorb the weekday effect, which unlike them extrapolates to future dates.
_MIN_ROWS_PER_DAY = 3
_MIN_DAYS = 50


@dataclass(frozen=True)
class Zone:
    """The time zone in which a column's calendar features are computed."""

    name: str | None
    # For an unnamed zone: its minimum, median and maximum UTC offset, in seconds.
    offsets: list[float]

    @classmethod
    def fit(cls, data: ColumnData, timestamps: Timestamps) -> "Zone":
        offsets = timestamps.offset[~np.isnan(timestamps.offset)]
        if name := _get_zone_name(data.zone):
            return cls(name, [])
        if 2 * len(offsets) <= np.count_nonzero(~np.isnan(timestamps.local)):
            return cls(None, [])  # Most values must have an offset for the column to have a zone.
        if not offsets.any():
            return cls("UTC", [])
        return cls(None, np.quantile(offsets, [0, 0.5, 1], method="lower").tolist())

    def to_local_time(self, data: ColumnData, timestamps: Timestamps) -> np.ndarray:
        """Return the local times in this zone. Timestamps without an offset are already local."""
        is_local = np.isnan(timestamps.offset)
        if is_local.all() or (self.name and self.name == _get_zone_name(data.zone)):
            return timestamps.local
        if self.name:
            converted = Timestamps.in_zone(timestamps.utc, self.name)
            return np.where(is_local, timestamps.local, converted.local)
        if not self.offsets:
            return timestamps.local if data.type_code == "M" else timestamps.utc
        low, median, high = self.offsets
        # Daylight saving time shifts a local offset by an hour, but UTC is not a local time.
        tolerance = np.where(timestamps.offset == 0, 0, HOUR)
        is_local |= (timestamps.offset >= low - tolerance) & (timestamps.offset <= high + tolerance)
        if low < high and not is_local.all():
            data.warn(
                "had UTC offsets but no named time zone in fit, so timestamps from another zone "
                "may be an hour off. Set a named zone with .dt.tz_convert(), in fit or here."
            )
        return np.where(is_local, timestamps.local, timestamps.utc + median)


def _get_zone_name(zone: Any) -> str | None:
    """Return the name of a zone from zoneinfo, pytz or dateutil, if it has one."""
    # Before version 3, dateutil exposes only the path of the zone file.
    path = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(\w[\w/+-]*)'\)", repr(zone))
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or (path[1] if path else None)


@dataclass(frozen=True)
class TemporalEncoding:
    """The fitted encoding of one column of timestamps, dates or times of day."""

    format: DateFormat
    zone: Zone
    start: float  # The earliest local time in fit, in seconds since 1970.
    span: float  # The range of the local times in fit, in seconds.
    parts: dict[str, float]  # The name of each dense feature, and its imputed value.
    cycles: list[str]  # The keys of CYCLES that get a one-hot block.
    days: np.ndarray  # The dates that are categories, in days since 1970.
    missing_fraction: float

    @classmethod
    def fit(cls, data: ColumnData, sparse: bool) -> Self:
        date_format = DateFormat.fit(data)
        timestamps = date_format.parse(data)
        zone = Zone.fit(data, timestamps)
        seconds = zone.to_local_time(data, timestamps)
        missing_fraction = float(np.isnan(seconds).mean())
        seconds = seconds[~np.isnan(seconds)] if missing_fraction < 1 else np.zeros(1)
        days = np.unique(seconds // DAY)
        span = float(np.ptp(seconds))
        # In monthly data, the weekday and the day of the month carry no information.
        is_submonthly = np.diff(days).min(initial=np.inf) < 28
        spans_days = span >= _MIN_PERIODS_FOR_DENSE * DAY
        spans_weeks = span >= _MIN_PERIODS_FOR_DENSE * 7 * DAY
        spans_years = span >= _MIN_PERIODS_FOR_DENSE * YEAR

        names = ["elapsed"] if date_format.has_dates else []
        if is_submonthly and spans_weeks and np.ptp(_get_weekday(days)):
            names.append("weekend")
        if (spans_days and np.ptp(seconds % DAY)) or not date_format.has_dates:
            names += [f"hour{suffix}" for suffix in _WAVEFORMS]
        if spans_years and np.ptp((seconds + 2 * DAY) % YEAR) > 4 * DAY:
            names += [f"season{suffix}" for suffix in _WAVEFORMS]
        candidates = [name for name in CYCLES if is_submonthly and (sparse or name != "year")]
        cycles = [name for name in candidates if _can_fit_cycle(CYCLES[name], days)]
        if not (sparse and _MIN_DAYS <= len(days) <= len(seconds) / _MIN_ROWS_PER_DAY):
            days = days[:0]
        start = float(seconds.min())
        encoding = cls(date_format, zone, start, span or DAY, {}, cycles, days, missing_fraction)
        imputed_values = {
            name: 0.0 if name == "weekend" else float(encoding._compute_part(name, seconds).mean())
            for name in names
        }
        return replace(encoding, parts=imputed_values)

    def extend(self, data: ColumnData, max_width: int | None) -> Self:
        """If dates are categories, return a copy with the unseen dates of ``data`` appended."""
        if not len(self.days):
            return self
        days = self.zone.to_local_time(data, self.format.parse(data)) // DAY
        return replace(self, days=np.r_[self.days, np.setdiff1d(days[~np.isnan(days)], self.days)])

    @property
    def width(self) -> int:
        return sum(self._block_widths) + len(self.days)

    @property
    def _block_widths(self) -> list[int]:
        """The number of dense outputs, followed by the number of outputs of each cycle."""
        dense_width = len(self.parts) + bool(self.missing_fraction)
        return [dense_width, *(len(CYCLES[name].names) for name in self.cycles)]

    def get_feature_names(self, column_name: str) -> list[str]:
        suffixes = list(self.parts)
        if self.missing_fraction:
            suffixes.append("missing")
        for name in self.cycles:
            suffixes += CYCLES[name].names
        suffixes += self.days.astype("datetime64[D]").astype(str).tolist()
        return [f"{column_name}_{suffix}" for suffix in suffixes]

    def describe(self) -> str:
        if {"elapsed", "hour"} <= set(self.parts):
            value_type = "timestamps"
        else:
            value_type = "dates" if self.format.has_dates else "times of day"
        return ", ".join(filter(None, [value_type, self.format.order, self.zone.name]))

    def make_schema(self, name: str, start: int) -> Column:
        """Return the roles of the outputs, the first of which has the index ``start``."""
        outputs = start + np.arange(self.width)
        parts, *cycles, days = np.split(outputs, np.cumsum(self._block_widths))
        if "elapsed" in self.parts:
            return Column(name, "time", start, parts[1:], days, cycles=tuple(cycles))
        return Column(name, "time", None, parts, days, cycles=tuple(cycles))

    def encode(self, data: ColumnData) -> Iterator[Block]:
        seconds = self.zone.to_local_time(data, self.format.parse(data))
        data.missing_mask = is_missing = np.isnan(seconds)
        seconds = np.where(is_missing, 0, seconds)
        yield np.array(self.compute_dense_parts(seconds, is_missing)).T
        days = (seconds // DAY).astype(int)
        for name in self.cycles:
            cycle = CYCLES[name]
            yield encode_one_hot(np.where(is_missing, -1, cycle.get_index(days)), len(cycle.names))
        if len(self.days):
            order = self.days.argsort()
            indices = order.take(np.searchsorted(self.days, days, sorter=order), mode="clip")
            is_known = (self.days[indices] == days) & ~is_missing
            yield encode_one_hot(np.where(is_known, indices, -1), len(self.days))

    def compute_dense_parts(self, seconds: Any, is_missing: Any) -> list[Any]:
        """Compute the dense outputs from local times, given as arrays or as ONNX tensors."""
        outputs = [
            np.where(is_missing, imputed_value, self._compute_part(name, seconds))
            for name, imputed_value in self.parts.items()
        ]
        return [*outputs, is_missing] if self.missing_fraction else outputs

    def _compute_part(self, name: str, seconds: Any) -> Any:
        if name == "elapsed":
            return (seconds - self.start) / self.span
        if name == "weekend":
            return _get_weekday(seconds // DAY) % 6 == 0
        period_name, separator, waveform = name.partition("_")
        period = _PERIODS[period_name]
        return _WAVEFORMS[separator + waveform](seconds % period / period)


def _can_fit_cycle(cycle: Cycle, days: np.ndarray) -> bool:
    """Return whether the sorted, unique ``days`` suffice to fit each day of ``cycle``."""
    index_count = len(np.unique(cycle.get_index(days)))
    has_repeated = days[-1] - days[0] + 1 >= _MIN_PERIODS_FOR_ONE_HOT * cycle.day_count
    return has_repeated and 1 < index_count <= len(days) / _MIN_DAYS_PER_INDEX
