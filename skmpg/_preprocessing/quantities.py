"""Parse strings as a number and a unit: ``70%``, ``$1,200``, ``23.4 kmpl``, ``2h 50m``."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from skmpg._preprocessing.normalization import BOOLEAN_TOKENS, parse_number

NO_UNIT = ""
_CURRENCY = r"(?:[a-z]{0,2}[$\u00a2-\u00a5\u20a0-\u20bf]|usd|eur|gbp|chf|inr|jpy|cad|aud|rs\.?)"
CURRENCY = re.compile(_CURRENCY)
_QUANTITY = re.compile(
    rf"(?P<bound>[<>~\u2264\u2265\u2248]=?)? ?(?P<sign>[-+\u2212])? ?(?P<currency>{_CURRENCY})? ?"
    r"(?P<inner_sign>[-\u2212])?(?P<digits>\d(?:[\d.,'\u2019 ]*\d)?|[.,]\d+)"
    r"(?P<exponent>e[-+]?\d+)?"
    r" ?(?P<unit>[^\d\s,.:;()_-][^\d,:;()]{0,15}(?:(?<=[mtn])[23]|100 ?km)?)?",
    re.IGNORECASE,
)
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.*\d)-")  # (17) or 17-
# The valid digit groupings for each decimal mark. Indian numbering uses groups of two.
_DIGITS = {
    ".": re.compile(r"([1-9]\d{0,2}([,'\u2019 ]\d{2,3})*[,'\u2019 ]\d{3}|\d*)(\.\d+)?"),
    ",": re.compile(r"([1-9]\d{0,2}([.'\u2019 ]\d{3})+|\d*)(,\d+)?"),
}
# Case distinguishes milli from mega in these units. All other units are case-insensitive.
_CASE_SENSITIVE_UNIT = re.compile(r"m(.?|pa|hz|wh)", re.IGNORECASE)
_PLURAL = re.compile(r"(?<=[a-z]{2})s$")

_TIME_UNIT = r"(?:d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)"
_SPAN = rf"(\d+(?:\.\d+)?) ?({_TIME_UNIT})(?![a-z]),? ?"
_SPANS = re.compile(rf"(?:{_SPAN})+", re.IGNORECASE)
_DURATION = re.compile(
    rf"(?:{_SPAN}){{2,}}|(-?\d+ days?,? \+?)?-?\d+:[0-5]\d:[0-5]\d(\.\d+)?"
    r"|(?-i:P(\d+D)?T(?=\d)(\d+H)?(\d+M)?([\d.]+S)?)",
    re.IGNORECASE,
)
_TWO_PART_TIME = re.compile(r"(\d+):([0-5]\d(?:\.\d+)?)")
_DAY = pd.Timedelta(days=1)


class Quantity(NamedTuple):
    """``value`` is NaN if the separators are ambiguous, or a duration cannot be converted."""

    value: float
    unit: str
    is_duration: bool = False


def parse_quantity(text: str, decimal: str = ".", durations: bool = False) -> Quantity | None:
    """Parse normalized ``text``, or return None if it is not a number. Durations become days."""
    if (number := parse_number(BOOLEAN_TOKENS.get(text.lower(), text))) is not None:
        return Quantity(number, NO_UNIT)
    if _DURATION.fullmatch(text) or (durations and _SPANS.fullmatch(text)):
        return Quantity(_parse_duration_days(text), NO_UNIT, is_duration=True)
    if time_match := _TWO_PART_TIME.fullmatch(text):
        # This may be h:mm or m:ss, so it gets its own unit, separate from other durations.
        return Quantity(int(time_match[1]) + float(time_match[2]) / 60, "0:00")
    accounting = _ACCOUNTING_NEGATIVE.fullmatch(text)
    match = _QUANTITY.fullmatch(accounting[1] or accounting[2] if accounting else text)
    if not match or not any(pattern.fullmatch(match["digits"]) for pattern in _DIGITS.values()):
        return None
    unit = _get_unit(match)
    if not unit or not _DIGITS[decimal].fullmatch(match["digits"]):
        return Quantity(math.nan, unit)
    digits = re.sub(rf"[^\d{decimal}]", "", match["digits"]).replace(",", ".")
    is_negative = accounting or match["inner_sign"] or match["sign"] in ("-", "\u2212")
    magnitude = float(digits + (match["exponent"] or ""))
    return Quantity(-magnitude if is_negative else magnitude, unit)


def infer_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of the ``texts`` that have a unit, or None if it is ambiguous."""
    matches = [match for match in map(_QUANTITY.fullmatch, texts) if match and _get_unit(match)]
    numbers = [match["digits"] for match in matches]
    point_count = sum(bool(_DIGITS["."].fullmatch(number)) for number in numbers)
    comma_count = sum(bool(_DIGITS[","].fullmatch(number)) for number in numbers)
    if point_count != comma_count:
        return "." if point_count > comma_count else ","
    # Every separator is followed by three digits. If the column also has integers, 3.459 is
    # ambiguous. A comma separates thousands, except that locales with a trailing euro sign use
    # a decimal comma.
    ambiguous_count = sum(
        "." in match["digits"] or ("," in match["digits"] and match["unit"] == "\u20ac")
        for match in matches
    )
    return None if 0 < ambiguous_count < len(matches) else "."


def has_durations(texts: list[str]) -> bool:
    """Return whether ``texts`` are durations: ``45m`` is minutes next to ``2h 50m`` or ``3h``."""
    units = {span[2][0].lower() for text in texts if (span := _SPANS.fullmatch(text))}
    return len(units) > 1 or any(map(_DURATION.fullmatch, texts))


def _get_unit(match: re.Match[str]) -> str:
    unit = (match["unit"] or "").rstrip(". ")
    if not _CASE_SENSITIVE_UNIT.fullmatch(unit):
        unit = _PLURAL.sub("", unit.lower())
    return (match["bound"] or "") + (match["currency"] or "").lower() + unit


def _parse_duration_days(text: str) -> float:
    if _SPANS.fullmatch(text):  # pandas accepts only some spellings of each unit.
        pandas_units = {"d": "D", "h": "h", "m": "min", "s": "s"}
        spans = re.findall(_SPAN, text.lower())
        text = " ".join(number + pandas_units[unit[0]] for number, unit in spans)
    try:
        return pd.Timedelta(text) / _DAY
    except (ValueError, OverflowError):
        return math.nan
