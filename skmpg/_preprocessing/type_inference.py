"""Infer the type of a column from its dtype and its values."""

import re

from skmpg._base.schema import ColumnType
from skmpg._preprocessing.column_data import ColumnData
from skmpg._preprocessing.date_parsing import has_compact_dates, is_timestamp_text
from skmpg._preprocessing.normalization import (
    BOOLEAN_TOKENS,
    MISSING_TOKENS,
    NUMERIC_MISSING_TOKENS,
    has_digit,
    to_category,
)
from skmpg._preprocessing.quantities import has_durations, parse_quantity
from skmpg._preprocessing.text import DELIMITERS, find_delimiter, has_several_words

# The sample holds unique values, not rows, so a non-numeric token counts once at any frequency.
_SAMPLE_SIZE = 100
# A numeric column may have this many units, and this many non-numeric tokens (or this fraction
# of its values). More of either indicates codes or addresses.
_MAX_UNITS = 5
_MAX_TOKENS = 5
_MAX_UNPARSED_FRACTION = 0.1
# One-hot encoding loses nothing for so few values, each in several rows. Ambiguous numbers such
# as "2BR", or "1.1" with "1.10", are then categories, but a known unit as in "8GB" is numeric.
_MAX_LOW_CARDINALITY = 20
_MIN_ROWS_PER_VALUE = 4
_KNOWN_UNIT = re.compile(r"[kcm]?[glmw]|[kmgt](b|hz)|cc|hp|lb|oz|ft|mph|min|k", re.IGNORECASE)
_MULTIPLIERS = set("kmbgt")
_ZERO_PADDED_CODE = re.compile(r"0\d{4,}")  # A postal code or an id that was stored as a string.
# A column is text if it has too many values to learn each separately, and enough are phrases.
_MAX_REPEATED_PHRASES = 32
_MAX_UNREPEATED_PHRASES = 10
_MIN_PHRASE_FRACTION = 0.25


def infer_column_type(data: ColumnData) -> ColumnType:
    if data.type_code in "iuf":
        return "time" if has_compact_dates(data.to_floats()) else "numeric"
    if data.type_code in "bmM":
        column_types: dict[str, ColumnType] = {"b": "categorical", "m": "numeric", "M": "time"}
        return column_types[data.type_code]
    sample = data.sample_texts(_SAMPLE_SIZE)
    texts = _drop_missing(sample)
    if not texts:  # Only missing values, or categories such as "none" and "unknown".
        is_empty = all(text.casefold() in MISSING_TOKENS for text in sample)
        return "numeric" if is_empty and not data.has_categorical_dtype else "categorical"
    unique_count = len(data.counts) - 1
    values_repeat = unique_count * _MIN_ROWS_PER_VALUE <= len(data)
    if not data.has_categorical_dtype:
        # Times of day also parse as durations, and one value outside the sample can prove that
        # they are durations. In that case, check all values.
        if _are_timestamps(texts) and (
            not parse_quantity(texts[0]) or _are_timestamps(_drop_missing(data.texts))
        ):
            return "time"
        is_low_cardinality = values_repeat and len(texts) <= _MAX_LOW_CARDINALITY
        if _are_numbers(texts, is_low_cardinality):
            return "numeric"
    max_phrases = _MAX_REPEATED_PHRASES if values_repeat else _MAX_UNREPEATED_PHRASES
    has_many_values = unique_count > max_phrases
    if has_many_values and sum(map(has_several_words, texts)) >= _MIN_PHRASE_FRACTION * len(texts):
        return "text"
    has_delimiter = any(delimiter in text for text in texts for delimiter in DELIMITERS)
    may_be_tags = has_delimiter and (has_many_values or not data.has_categorical_dtype)
    return "text" if may_be_tags and find_delimiter(data) else "categorical"


def _drop_missing(texts: list[str]) -> list[str]:
    """Return the unique ``texts`` that are not missing-value tokens."""
    return [text for text in dict.fromkeys(texts) if text.casefold() not in NUMERIC_MISSING_TOKENS]


def _is_mostly_parsed(parsed_count: int, total_count: int) -> bool:
    unparsed_count = total_count - parsed_count
    max_unparsed = max(_MAX_TOKENS, _MAX_UNPARSED_FRACTION * total_count)
    return unparsed_count < parsed_count and unparsed_count <= max_unparsed


def _are_timestamps(texts: list[str]) -> bool:
    unparsed = [text for text in texts if not is_timestamp_text(text)]
    # An unparsed value with digits raises an error in a date column. Many of them mean that the
    # rest only resemble dates, and "25:10" means that "12:30" is a duration.
    invalid = list(filter(has_digit, unparsed))
    if len(invalid) > _MAX_UNPARSED_FRACTION * len(texts) or any(map(parse_quantity, invalid)):
        return False
    return _is_mostly_parsed(len(texts) - len(unparsed), len(texts))


def _are_numbers(texts: list[str], is_low_cardinality: bool) -> bool:
    if all(text.lower() in BOOLEAN_TOKENS for text in texts):
        return False
    candidates = [
        text for text in texts if not text[:4].isalpha() or text.lower() in BOOLEAN_TOKENS
    ]
    if not _is_mostly_parsed(len(candidates), len(texts)):
        return False
    durations = has_durations(candidates)
    parse_results = (parse_quantity(text, durations=durations) for text in candidates)
    quantities = [quantity for quantity in parse_results if quantity]
    units = {quantity.unit for quantity in quantities}
    if not _is_mostly_parsed(len(quantities), len(texts)) or len(units) > _MAX_UNITS:
        return False
    if len(units) > 1 and _resemble_names(units, len(quantities)):
        return False
    if len({len(text) for text in texts}) == 1 and any(map(_ZERO_PADDED_CODE.fullmatch, texts)):
        return False
    if not is_low_cardinality:
        return True
    return len(quantities) == len(texts) and len(units) == 1 and not _resemble_codes(texts, units)


def _resemble_names(units: set[str], value_count: int) -> bool:
    if all(len(unit) > 1 for unit in units) and len(units) == value_count:
        return True  # Such as "1Fam" and "2fmCon", where no two values share a unit.
    letters = {unit.lower() for unit in units if len(unit) == 1 and unit.isalpha()}
    are_seat_numbers = len(letters) > 2 and not letters <= _MULTIPLIERS  # Such as "12A", "12C".
    are_street_addresses = sum(" " in unit for unit in units) > 2
    return are_seat_numbers or are_street_addresses


def _resemble_codes(texts: list[str], units: set[str]) -> bool:
    if all(" " not in text and text[0].isdigit() and text[-1].isalpha() for text in texts):
        return not all(map(_KNOWN_UNIT.fullmatch, units))
    # Two spellings of one number, such as "1.1" and "1.10", indicate version numbers.
    decimals = [category for category in map(to_category, texts) if "." in category]
    return len(set(decimals)) < len(decimals)
