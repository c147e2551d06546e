"""Encoding of a numeric column, with its units, non-numeric tokens and missing values."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from skmpg._preprocessing.column_data import ColumnData, cache_per_column
from skmpg._preprocessing.date_parsing import DAY, DateFormat
from skmpg._preprocessing.normalization import NUMERIC_MISSING_TOKENS, has_digit, sort_by_count
from skmpg._preprocessing.quantities import (
    CURRENCY,
    NO_UNIT,
    has_durations,
    infer_decimal_mark,
    parse_quantity,
)

# The most frequent units and non-numeric tokens get outputs. The rest count as missing values.
_MAX_UNITS = 8
_MAX_TOKENS = 8
# A sentinel value such as 1e20 is one of the few largest magnitudes, and exceeds all others by
# this ratio. A heavy tail has no such jump, and a smaller jump leaves a scaler enough precision.
_MIN_SENTINEL_RATIO = 1e4
_MAX_SENTINELS = 3
_SENTINEL_TOLERANCE = 1e-6


class _ParsedValues(NamedTuple):
    """The parse result for each unique value of a string column."""

    numbers: np.ndarray  # NaN for missing values and non-numeric tokens.
    keys: list[str]  # The unit of a number, the text of a token, or NO_UNIT for a missing value.


@dataclass(frozen=True)
class NumericEncoding:
    """The fitted encoding of one numeric column."""

    medians: dict[str, float]  # By unit, most frequent first. Empty for an empty column.
    missing_fraction: float
    tokens: list[str] = field(default_factory=list)  # Non-numeric values, such as "nd" or "inf".
    sentinels: list[float] = field(default_factory=list)  # Magnitudes that mean a missing value.
    decimal: str = "."
    durations: bool | None = False  # None if loaded from format 1, which did not record it.
    dates: DateFormat | None = None  # Set if dates are converted to days since 1970.

    @classmethod
    def fit(cls, data: ColumnData, has_timestamps: bool) -> Self:
        date_format = DateFormat.fit(data) if has_timestamps else None
        if date_format and not date_format.has_dates:
            date_format = None  # Times of day are parsed as durations.
        decimal = "."
        durations = data.type_code == "m"
        numbers = _convert_to_numbers(data, date_format, durations)
        if numbers is not None:
            numbers_by_unit = {NO_UNIT: numbers[np.isfinite(numbers)]}
            # Infinity, as from a division by zero, is a non-numeric token.
            infinities = map(str, numbers[np.isinf(numbers)].tolist())
            token_counts = sort_by_count(Counter(infinities), _MAX_TOKENS)
        else:
            formatted = [text for text in data.texts if not text.replace(".", "", 1).isdigit()]
            inferred_mark = infer_decimal_mark(formatted)
            if inferred_mark is None:
                raise _make_decimal_mark_error(data)
            decimal = inferred_mark
            durations = has_durations(formatted)
            parsed = _parse_texts(data, decimal, durations)
            numbers_by_unit, token_counts = _group_by_unit(data, parsed)
        if unparsed := list(filter(has_digit, token_counts)):
            data.warn(
                f"holds numbers, but also {unparsed[:5]}. These are encoded as indicators, not "
                "parsed as numbers."
            )
        sentinels = [
            sentinel for values in numbers_by_unit.values() for sentinel in _find_sentinels(values)
        ]
        medians = {}
        present_count = sum(token_counts.values())
        for unit, values in numbers_by_unit.items():
            values = values[~_is_sentinel(values, sentinels)]
            if len(values):
                medians[unit] = float(np.median(values, overwrite_input=True))
                present_count += len(values)
        missing_fraction = 1 - present_count / len(data)
        tokens = list(token_counts)
        return cls(medians, missing_fraction, tokens, sentinels, decimal, durations, date_format)

    @property
    def _has_only_plain_numbers(self) -> bool:
        return set(self.medians) <= {NO_UNIT} and not self.tokens

    def get_extra_names(self, column_name: str) -> list[str]:
        """Return the names of all outputs except the column's main output."""
        units = [unit or "no_unit" for unit in list(self.medians)[1:]]
        suffixes = [suffix for unit in units for suffix in (f"in_{unit}", f"is_{unit}")]
        suffixes += self.tokens
        if self.missing_fraction:
            suffixes.append("missing")
        return [f"{column_name}_{suffix}" for suffix in suffixes]

    def describe(self) -> str:
        if not self.medians:
            return "empty"
        if self.dates:
            value_type = "dates as days"
        elif self.durations:
            value_type = "durations"
        else:
            value_type = "numbers"
        if any(self.medians):
            value_type += " in " + " or ".join(unit or "no unit" for unit in self.medians)
        items = [value_type, *self.tokens, *(f"{sentinel:g}" for sentinel in self.sentinels)]
        if self.missing_fraction:
            items.append("missing values")
        return ", ".join(items)

    def encode(self, data: ColumnData) -> list[np.ndarray]:
        """Return the main output, followed by the outputs of ``get_extra_names``."""
        if not self.medians:
            data.missing_mask = data.codes == len(data.counts) - 1
            return [np.zeros(len(data)), *(np.ones(len(data)) for _ in self.get_extra_names(""))]
        needs_conversion = self.sentinels or self.dates or self.durations
        if self._has_only_plain_numbers and not needs_conversion and data.type_code in "iuf":
            numbers = data.to_floats()
            if np.isfinite(numbers).all():  # Fast path for the common case.
                return [numbers, np.zeros(len(data))] if self.missing_fraction else [numbers]
        numbers, indices = self._parse_rows(data)
        if self.sentinels:
            indices = np.where(_is_sentinel(numbers, self.sentinels), -1, indices)
        data.missing_mask = indices < 0
        outputs = []
        for unit_index, median in enumerate(self.medians.values()):
            has_unit = indices == unit_index
            outputs.append(np.where(has_unit, numbers, median))
            if unit_index:
                outputs.append(has_unit)
        outputs += [indices == len(self.medians) + index for index in range(len(self.tokens))]
        if self.missing_fraction:
            outputs.append(data.missing_mask)
        return outputs

    def _parse_rows(self, data: ColumnData) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's number, and its index in ``[*medians, *tokens]`` or -1 if missing."""
        unit_indices = {unit: index for index, unit in enumerate(self.medians)}
        token_indices = {token: index for index, token in enumerate(self.tokens, len(self.medians))}
        numbers = _convert_to_numbers(data, self.dates, self.durations)
        if numbers is not None:
            is_finite = np.isfinite(numbers)
            unit_index = self._get_default_unit_index(data) if is_finite.any() else -1
            indices = np.where(is_finite, unit_index, -1)
            for token in map(str, np.unique(numbers[np.isinf(numbers)]).tolist()):
                indices[numbers == float(token)] = token_indices.get(token, -1)
                if token not in token_indices:
                    self._report_unknown_values(data, [token])
            return numbers, indices

        parsed = _parse_texts(data, self.decimal, self.durations)
        unique_indices = []
        unknown_values = []
        for text, number, key in zip(data.texts, parsed.numbers.tolist(), parsed.keys, strict=True):
            if math.isnan(number):
                index = token_indices.get(key, -1)
            else:
                if key == NO_UNIT and key not in unit_indices:
                    unit_indices[key] = self._get_default_unit_index(data)
                index = unit_indices.get(key, -1)
            unique_indices.append(index)
            if index < 0 and key != NO_UNIT:
                unknown_values.append(text)
        self._report_unknown_values(data, unknown_values)
        return parsed.numbers[data.codes], np.array(unique_indices)[data.codes]

    def _report_unknown_values(self, data: ColumnData, texts: list[str]) -> None:
        if self._has_only_plain_numbers and (invalid := next(filter(has_digit, texts), None)):
            raise _make_invalid_number_error(data, invalid)
        if texts:
            data.warn(
                f"holds {self.describe()}, but also {texts[:5]}. These are treated as missing "
                "values."
            )

    def _get_default_unit_index(self, data: ColumnData) -> int:
        """Return the index of the unit for numbers that have none, or -1 if it is ambiguous."""
        units = list(self.medians)
        if NO_UNIT in units:
            return units.index(NO_UNIT)
        if len(units) > 1:
            data.warn(
                f"holds {self.describe()}. Numbers without a unit are treated as missing values."
            )
            return -1
        if not CURRENCY.fullmatch(units[0]):
            data.warn(f"has numbers without a unit. They are read as {units[0]}, as in fit.")
        return 0


def _convert_to_numbers(
    data: ColumnData, date_format: DateFormat | None, durations: bool | None
) -> np.ndarray | None:
    """Return each row's number, or None if the values must be parsed as text."""
    if date_format:
        return date_format.parse(data).utc / DAY
    if data.type_code in "biuf" and not durations:
        return data.to_floats()
    if data.type_code == "m" and durations is not False:
        return data.times / np.timedelta64(1, "D")
    return None


@cache_per_column
def _parse_texts(data: ColumnData, decimal: str, durations: bool | None) -> _ParsedValues:
    numbers, keys = [], []
    for value, text in zip(data.unique_values, data.texts, strict=True):
        if text.casefold() in NUMERIC_MISSING_TOKENS:
            number, key = math.nan, NO_UNIT
        elif quantity := parse_quantity(text, decimal, bool(durations)):
            number, key, is_duration = quantity
            if math.isnan(number):
                raise _make_invalid_number_error(data, value)
            if math.isinf(number):
                number, key = math.nan, str(number)
            elif number and key == NO_UNIT and durations not in (is_duration, None):
                raise ValueError(
                    f"Column {data.name!r} holds {'durations' if durations else 'numbers'}, but "
                    f"also {text!r}, and the time unit of a plain number is ambiguous. Convert "
                    "with pandas.to_timedelta(..., unit=), or use numbers throughout."
                )
        else:
            number, key = math.nan, text.casefold()
        numbers.append(number)
        keys.append(key)
    return _ParsedValues(np.array(numbers), keys)


def _group_by_unit(
    data: ColumnData, parsed: _ParsedValues
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Return the rows' numbers by unit, and the row count of each token, most frequent first."""
    unit_counts: Counter[str] = Counter()
    token_counts: Counter[str] = Counter()
    number_mask = ~np.isnan(parsed.numbers)
    for key, is_number, count in zip(parsed.keys, number_mask, data.counts.tolist(), strict=True):
        if is_number:
            unit_counts[key] += count
        elif key:
            token_counts[key] += count
    if token_counts and not unit_counts:
        first_token = next(iter(token_counts))
        raise _make_invalid_number_error(data, data.unique_values[parsed.keys.index(first_token)])
    units = np.array(parsed.keys, dtype=object)[number_mask]
    numbers = parsed.numbers[number_mask]
    counts = data.counts[number_mask]
    if len(unit_counts) == 2 and NO_UNIT in unit_counts and CURRENCY.fullmatch(max(unit_counts)):
        # An amount without a currency symbol is in the column's only currency.
        del unit_counts[NO_UNIT]
        units[:] = max(unit_counts)
    numbers_by_unit = {
        unit: numbers[units == unit].repeat(counts[units == unit])
        for unit in sort_by_count(unit_counts, _MAX_UNITS)
    }
    return numbers_by_unit, sort_by_count(token_counts, _MAX_TOKENS)


def _find_sentinels(numbers: np.ndarray) -> list[float]:
    magnitudes = np.abs(numbers)
    largest = magnitudes.max(initial=0)
    candidates: list[float] = []
    sentinels = []
    while largest >= _MIN_SENTINEL_RATIO - 1 and len(candidates) < _MAX_SENTINELS:
        candidates.append(float(largest))
        magnitudes = magnitudes[magnitudes < largest * (1 - _SENTINEL_TOLERANCE)]
        next_largest = magnitudes.max(initial=0)
        if 0 < next_largest < largest / _MIN_SENTINEL_RATIO and magnitudes.min() < next_largest:
            sentinels = list(candidates)
        largest = next_largest
    return sentinels


def is_near(numbers: Any, sentinel: float) -> Any:
    """Return a mask of the ``numbers`` whose magnitude is ``sentinel``, up to float32 rounding."""
    return abs(abs(numbers) - sentinel) < _SENTINEL_TOLERANCE * sentinel


def _is_sentinel(numbers: np.ndarray, sentinels: list[float]) -> np.ndarray:
    return sum((is_near(numbers, sentinel) for sentinel in sentinels), np.zeros(len(numbers), bool))


def _make_invalid_number_error(data: ColumnData, value: object) -> ValueError:
    return ValueError(
        f"Column {data.name!r} holds numbers, but {value!r} is not a plain number. Convert "
        "the column first (pandas.read_csv takes decimal=, thousands= and na_values=), or "
        "list it in `categorical` if its values are categories."
    )


def _make_decimal_mark_error(data: ColumnData) -> ValueError:
    example = next(text for text in data.texts if re.search(r"\d[.,]\d", text))
    return ValueError(
        f"Column {data.name!r} holds numbers such as {example!r}, whose separator could mark "
        "either decimals or thousands. Remove the unit, and convert the column to floats."
    )
