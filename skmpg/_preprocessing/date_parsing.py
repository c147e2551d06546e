"""Convert dates and times, from a datetime dtype or from strings, to seconds since 1970.

A string is split into its date, its time of day and its UTC offset. ``strptime`` is not used,
because its month names and its AM and PM depend on the locale of the process.
"""

import math
import re
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from skmpg._preprocessing.column_data import ColumnData, cache_per_column
from skmpg._preprocessing.normalization import NUMERIC_MISSING_TOKENS, has_digit

HOUR = 3600
DAY = 24 * HOUR

_YEAR = r"(?:1[6-9]|2[0-2])\d\d"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME = rf"(?:{'|'.join(_MONTHS)})(?:[a-z]*(?:ary|ch|il|ust|ber)|[ety])?"
_ORDINAL = rf"{_DAY}(?:st|nd|rd|th)?"
_COMPACT_DATE = rf"{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_ISO_WEEK = rf"{_YEAR}[- ]?w(?:[0-4]?\d|5[0-3])(?:(?<=\d\d)-?[1-7])?"
_DATE_PATTERNS = (
    rf"{_YEAR}[-/.\u5e74\ub144] ?{_MONTH}[-/.\u6708\uc6d4] ?{_DAY}[.\u65e5\uc77c]?",
    rf"{_DAY}[-/.] ?{_DAY}[-/.] ?{_YEAR}",
    # With periods, all fields need two digits, since 1.2.10 is more often a version number.
    rf"{_DAY}[-/]{_DAY}[-/]\d\d|\d\d[-/]{_MONTH}[-/]{_DAY}|[0-3]\d\.[0-3]\d\.\d\d",
    rf"(?:{_ORDINAL}[-/. ]*{_MONTH_NAME}|{_MONTH_NAME}[-/. ]*{_ORDINAL}(?=\D)|{_MONTH_NAME})"
    rf"[-/., ]*(?:{_YEAR}|\d\d)",
    rf"{_YEAR}[-/ ]{_MONTH_NAME}(?:[-/ ]{_DAY})?",
    rf"{_YEAR}[-/](?:0[1-9]|1[0-2])|{_MONTH}/{_YEAR}|{_YEAR}\u5e74{_MONTH}\u6708",
    rf"{_YEAR}[- ]?q[1-4]|q[1-4][- ]{_YEAR}",
    _ISO_WEEK,
    _COMPACT_DATE,
)
_TIME_OF_DAY = (
    r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?|24:00(?::00)?"
    rf"|{_MONTH} ?[ap]m|(?<=\dt)\d{{4}}(?:\d\d)?|(?<=\d{{8}})(?:[01]\d|2[0-3])(?:[0-5]\d){{1,2}}"
)
_TIMESTAMP = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    rf"(?P<date>{'|'.join(_DATE_PATTERNS)})?"
    rf"(?:(?(date)(?:,? (?:at )?|t|(?<=\d{{8}})))(?P<time>{_TIME_OF_DAY})"
    r" ?(?P<utc>z|utc|gmt)?(?:(?P<hours>[-+]\d\d):?(?P<minutes>\d\d)?)?(?: [a-z]{1,3}t)?)?",
    re.IGNORECASE,
)
# Less common formats, each with the substitution that converts it to a format of _TIMESTAMP.
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(\w+ \w+ \d\d?) (\d\d?:.*) (\d{4})", r"\1 \3 \2"),  # Mon Jan 4 10:30:00 2021
        (r"(\d\d?:[\d:]+(?: ?[ap]m)?),? (.{6,})", r"\2 \1"),  # 10:30 04/01/2021
        (r"(.{6,11})[:_](\d\d:\d\d.*)", r"\1 \2"),  # 04/Jan/2021:10:30:00
        (r"(.{6,11})[ _t](\d\d)[-.](\d\d)[-.](\d\d)", r"\1 \2:\3:\4"),  # 2021-01-04_10-30-00
        (r"(.{6,11}) (\d\d?)[.h](\d\d)", r"\1 \2:\3"),  # 4.1.2021 10.30
        (r"(.*:\d\d) ?\[?[a-z]+/[a-z_/]+\]?", r"\1"),  # 2021-01-04 10:30 Europe/Paris
        (r"(\d+)\.0", r"\1"),  # 20210104.0, from a column of floats
    )
]
_PLAIN_ISO = re.compile(
    rf"{_YEAR}-\d\d-\d\d(?:[ T](?:[01]\d|2[0-3]):\d\d(?::\d\d(?:\.\d+)?)?)?"
    rf"|{_COMPACT_DATE}(?:T\d{{6}})?"
)
_COMPACT_NUMBER = re.compile(rf"{_COMPACT_DATE}((?:[01]\d|2[0-3])(?:[0-5]\d){{1,2}})?\.0")
# Databases use these years as placeholders for a missing date.
_PLACEHOLDER_DATE = re.compile(r"(0000|0001|9999)[-/.]\d\d[-/.]|\d\d[-/.]\d\d[-/.](0000|0001|9999)")
_EPOCH = datetime(1970, 1, 1)
# A date's shape has Y for four digits, n for fewer, and b for a month name. These shapes determine
# the order of year, month and day. Any other shape uses the order inferred for its column.
_UNAMBIGUOUS_SHAPES = {
    **dict.fromkeys(("Ynn", "Ybn", "Yn", "Yb"), "ymd"),
    **dict.fromkeys(("nbY", "nbn"), "dmy"),
    **dict.fromkeys(("bnY", "bnn"), "mdy"),
    **dict.fromkeys(("nY", "bY", "bn"), "my"),
}
_ORDERS = {"day first": "dmy", "month first": "mdy", "year first": "ymd"}
# Unix time in seconds is below this until the year 5000, so a larger value is in a finer unit.
_MAX_SECONDS = 1e11


class Timestamps(NamedTuple):
    """Local times as seconds since 1970, and their UTC offsets in seconds."""

    local: np.ndarray  # NaN for a missing value.
    offset: np.ndarray  # NaN if the value has no offset.

    @classmethod
    def in_zone(cls, utc: np.ndarray, zone: str | tzinfo | None) -> Self:
        """Convert seconds in UTC to the time zone ``zone``."""
        utc_times = np.floor(utc).astype("datetime64[s]")
        local = pd.DatetimeIndex(utc_times, tz="UTC").tz_convert(zone).tz_localize(None)
        offset = (local.to_numpy() - utc_times) / np.timedelta64(1, "s")
        return cls(utc + offset, offset)

    @property
    def utc(self) -> np.ndarray:
        return self.local - np.nan_to_num(self.offset)


@dataclass(frozen=True)
class DateFormat:
    """The date format of one column. Any format accepts datetime dtypes and ISO dates."""

    order: str | None = None  # A key of _ORDERS.
    ticks: float | None = None  # For a column of Unix times, the number of units per second.
    has_dates: bool = True  # False for times of day.

    @classmethod
    def fit(cls, data: ColumnData) -> "DateFormat":
        if data.type_code == "M":
            return cls()
        if data.type_code in "iuf" and not has_compact_dates(data.to_floats()):
            magnitudes = np.abs(data.to_floats())
            largest = magnitudes[np.isfinite(magnitudes)].max(initial=0)
            candidates = (ticks for ticks in (1.0, 1e3, 1e6) if largest < _MAX_SECONDS * ticks)
            return cls(ticks=next(candidates, 1e9))
        components = list(filter(None, _split_timestamps(data)))
        dates = list(dict.fromkeys(date for date, _, _ in components if date))
        has_dates = bool(dates) or not components or any(map(_PLAIN_ISO.fullmatch, data.texts))
        return cls(_infer_date_order(data, dates), has_dates=has_dates)

    def parse(self, data: ColumnData) -> Timestamps:
        if data.type_code == "M":
            seconds = (data.times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        elif self.ticks and data.type_code in "iuf":
            seconds = data.to_floats() / self.ticks
        else:
            local, offset = _parse_texts(data, self)
            return Timestamps(local[data.codes], offset[data.codes])
        # Mask placeholders such as the year 9999 first, since time zone conversion fails on them.
        seconds = np.where(is_valid_timestamp(seconds), seconds, np.nan)
        if data.zone is None:
            return Timestamps(seconds, np.full(len(data), np.nan))
        return Timestamps.in_zone(seconds, data.zone)


def is_valid_timestamp(seconds: Any) -> Any:
    """Return a mask of the timestamps between about the years 70 and 8300."""
    return (seconds > -6e10) & (seconds < 2e11)


def is_timestamp_text(text: str) -> bool:
    return has_digit(text) and bool(_match_timestamp(text) or _PLACEHOLDER_DATE.match(text))


def has_compact_dates(numbers: np.ndarray) -> bool:
    """Return whether all ``numbers`` except NaN are dates such as 20240131 or 202401311030."""
    if not np.fmin.reduce(numbers, initial=np.inf) > 19e6:
        return False
    texts = map(str, map(float, pd.unique(numbers[~np.isnan(numbers)])))
    return not np.isnan(numbers).all() and all(map(_COMPACT_NUMBER.fullmatch, texts))


def _match_timestamp(text: str) -> re.Match[str] | None:
    if match := _TIMESTAMP.fullmatch(text):
        return match
    rewritten = (
        match.expand(replacement)
        for pattern, replacement in _REWRITES
        if (match := pattern.fullmatch(text))
    )
    return next(filter(None, map(_TIMESTAMP.fullmatch, rewritten)), None)


@cache_per_column
def _split_timestamps(data: ColumnData) -> list[tuple[str, str, float] | None]:
    """Split each unique value into its date, its time of day and its UTC offset.

    The result is None for a plain ISO timestamp, and for a value that is not a timestamp.
    """
    components: list[tuple[str, str, float] | None] = []
    for text in data.texts:
        if text and not _PLAIN_ISO.fullmatch(text) and (match := _match_timestamp(text)):
            components.append((match["date"] or "", match["time"] or "", _parse_offset(match)))
        else:
            components.append(None)
    return components


def _parse_offset(match: re.Match[str]) -> float:
    if hours := match["hours"]:
        return int(hours) * HOUR + int(hours[0] + (match["minutes"] or "0")) * 60
    return 0 if match["utc"] else math.nan


@cache_per_column
def _parse_texts(data: ColumnData, date_format: DateFormat) -> Timestamps:
    """Return the timestamp of each unique value."""
    parse_date = cache(_parse_date)
    parse_time = cache(_parse_time_of_day)
    seconds, offsets = [], []
    for text, components in zip(data.texts, _split_timestamps(data), strict=True):
        date, time, offset = components or ("", "", math.nan)
        if not components:
            seconds.append(_parse_iso(text) if _PLAIN_ISO.fullmatch(text) else math.nan)
        elif date_format.has_dates or not time:
            seconds.append(parse_date(date, date_format.order) + parse_time(time))
        else:
            seconds.append(parse_time(time))
        offsets.append(offset)
    local = np.array(seconds, float)
    unparsed = [data.texts[index] for index in np.flatnonzero(np.isnan(local))]
    _report_unparsed_values(data, date_format, unparsed)
    return Timestamps(local, np.array(offsets, float))


def _report_unparsed_values(data: ColumnData, date_format: DateFormat, texts: list[str]) -> None:
    unparsed = [
        text
        for text in texts
        if text.casefold() not in NUMERIC_MISSING_TOKENS and not _PLACEHOLDER_DATE.match(text)
    ]
    if invalid := next(filter(has_digit, unparsed), None):
        if not date_format.has_dates:
            expected = "time of day"
        elif date_format.order:
            expected = f"date written {date_format.order}"
        else:
            expected = "date of the form 2024-01-31"
        raise ValueError(
            f"Column {data.name!r} holds dates, but {invalid!r} is not a {expected}. Convert the "
            "column with pandas.to_datetime(..., format=), or list it in `categorical` if its "
            "values are categories."
        )
    if unparsed:
        data.warn(f"holds dates, but also {unparsed[:5]}. These are treated as missing values.")


def _parse_iso(text: str) -> float:
    try:
        return (datetime.fromisoformat(text) - _EPOCH).total_seconds()
    except ValueError:
        return math.nan


def _parse_date(date: str, order: str | None) -> float:
    """Return midnight of ``date`` in seconds since 1970, or NaN if it is invalid in ``order``."""
    date = date.lower()
    if date.isdigit():
        return _parse_iso(date)
    if week := re.fullmatch(r"(\d{4})[- ]?w(\d\d?)-?(\d?)", date):
        return _parse_iso(f"{week[1]}-W{int(week[2]):02}-{week[3] or 1}")
    if quarter := re.search(r"q([1-4])", date):
        date = f"{date.replace(quarter[0], '')} {3 * int(quarter[1]) - 2}"
    fields = re.findall(rf"\d+|{_MONTH_NAME}", date)
    shape = "".join(map(_get_field_shape, fields))
    field_order = _UNAMBIGUOUS_SHAPES.get(shape) or _ORDERS.get(order or "", "")
    field_by_key = dict(zip(field_order, fields, strict=False))
    year, month, day = (field_by_key.get(key, "1") for key in "ymd")
    if len(year) == 2:
        year = ("19" if year >= "69" else "20") + year
    month_number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
    return _parse_iso(f"{year}-{month_number:02}-{int(day):02}")


def _get_field_shape(field: str) -> str:
    if field.isalpha():
        return "b"
    return "Y" if len(field) == 4 else "n"


def _parse_time_of_day(time: str) -> float:
    """Return the seconds since midnight, or NaN if ``time`` is invalid."""
    fields = re.findall(r"\d\d?(?:\.\d+)?", time.replace(",", "."))
    hours, minutes, seconds = map(float, [*fields, 0, 0, 0][:3])
    meridiem = re.search("[ap]", time.lower())
    if hours > (12 if meridiem else 24) or max(minutes, seconds) >= 60:
        return math.nan
    if meridiem:
        hours = hours % 12 + (12 if meridiem[0] == "p" else 0)
    return hours * HOUR + minutes * 60 + seconds


def _infer_date_order(data: ColumnData, dates: list[str]) -> str | None:
    """Return the key of ``_ORDERS`` that parses most ``dates``, or None if none depends on it."""
    ambiguous = [date for date in dates if re.fullmatch(r"(\d\d?[-/.] ?){2}\d+", date)]
    if not ambiguous:
        return None
    parsed = {order: [_parse_date(date, order) for date in ambiguous] for order in _ORDERS}
    error_counts = {order: np.isnan(seconds).sum() for order, seconds in parsed.items()}
    min_error_count = min(error_counts.values())
    best_orders = [order for order in parsed if error_counts[order] == min_error_count]
    if min_error_count:
        return best_orders[0]  # Parsing then raises an error that names the first invalid date.
    if "day first" in best_orders and "month first" in best_orders:
        raise ValueError(
            f"Column {data.name!r} holds dates such as {ambiguous[0]!r}, whose day and month could "
            "be swapped in every row. Convert it with pandas.to_datetime(..., format=) or "
            "dayfirst=."
        )
    # 15/01/24 also parses as the year 2015. Days parsed as years span decades, so choose the
    # order with the smallest range.
    return min(best_orders, key=lambda order: np.ptp(parsed[order]))
