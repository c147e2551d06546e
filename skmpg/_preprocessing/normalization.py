"""Text normalization, and the tokens that represent a missing value."""

import math
import unicodedata
from collections.abc import Mapping
from typing import Any

MISSING_CATEGORY = "(missing)"
MISSING_TOKENS = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null"})
# These are valid categories, but mean a missing value in a numeric or date column.
NUMERIC_MISSING_TOKENS = MISSING_TOKENS | {
    "-",
    "--",
    "\u2013",
    "\u2014",
    ".",
    "none",
    "missing",
    "unknown",
}
BOOLEAN_TOKENS = {"true": "1", "false": "0"}


def normalize_text(value: Any) -> str:
    """Return ``value`` as a string in Unicode form NFKC, with whitespace collapsed."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return " ".join((text if text.isascii() else unicodedata.normalize("NFKC", text)).split())


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def sort_by_count(counts: Mapping[str, int], limit: int | None = None) -> dict[str, int]:
    """Sort by descending count. Ties sort by key, so the result is independent of row order."""
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:limit])


def parse_number(text: str) -> float | None:
    try:
        # float() accepts 1_000, but in tabular data a value such as 1_2 is a code.
        return None if "_" in text else float(text.replace("\u2212", "-"))
    except ValueError:
        return None


def to_category(text: str) -> str:
    """Return the canonical form of normalized ``text``, ignoring case and number format.

    Pickles store these category names, so a change here needs a migration.
    """
    text = text.casefold()
    if text in MISSING_TOKENS:
        return MISSING_CATEGORY
    text = BOOLEAN_TOKENS.get(text, text)
    if text[0].isalpha() or text[0] == "\u2212":
        return text
    if text.isascii() and text.isdecimal():
        return text.lstrip("0") or "0"  # Long ids would lose digits in a float.
    number = parse_number(text)
    if number is None or not math.isfinite(number):
        return text
    return str(int(number)) if number.is_integer() else repr(number)
