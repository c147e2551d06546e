"""A common representation for the columns of any DataFrame or array."""

from collections.abc import Callable, Hashable
from datetime import tzinfo
from functools import cached_property, wraps
from typing import Any, TypeVar

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from skmpg._base.row_warnings import MissingValues, record_missing_values, warn_about_rows
from skmpg._preprocessing.normalization import normalize_text, to_category

# An all-missing column raises a warning if its probability under the missing fraction in fit is
# below this value. A few missing rows in a column that is often missing are expected.
_EMPTY_COLUMN_P_VALUE = 1e-6
# Missing values come in clusters, such as one shop or one year, so only a large increase raises a
# warning. It must reach this count, this fraction, and this ratio to the fraction in fit.
_MIN_MISSING_COUNT = 10
_MIN_MISSING_FRACTION = 0.2
_MIN_MISSING_RATIO = 5
_Parsed = TypeVar("_Parsed")


class ColumnData:
    """The values of one column. Strings are parsed once per unique value."""

    # Set by `encode`. It stays None if no value can be missing.
    missing_mask: np.ndarray | None = None

    def __init__(self, name: Hashable, values: Any) -> None:
        self.name = name
        self.values = _infer_numeric_dtype(values)  # A NumPy or a pandas array.
        self.parse_cache: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.values)

    @property
    def has_categorical_dtype(self) -> bool:
        return isinstance(self.values.dtype, pd.CategoricalDtype)

    @property
    def declared_order(self) -> list[Any]:
        """The categories from lowest to highest, if the dtype is an ordered categorical."""
        dtype = self.values.dtype
        return dtype.categories.tolist() if getattr(dtype, "ordered", False) else []

    @cached_property
    def type_code(self) -> str:
        """NumPy's ``dtype.kind``, with ``"O"`` for a categorical and ``"M"`` for a period dtype."""
        if isinstance(self.values.dtype, pd.PeriodDtype):
            return "M"
        return "O" if self.has_categorical_dtype else self.values.dtype.kind

    @property
    def codes(self) -> np.ndarray:
        """The index of each row's value in ``unique_values``."""
        return self._factorized[0]

    @cached_property
    def unique_values(self) -> list[Any]:
        """The unique values, followed by an empty string that represents all null values."""
        return [*_convert_to_list(self._factorized[1]), ""]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self._factorized[1]) + 1)

    @cached_property
    def texts(self) -> list[str]:
        return [normalize_text(value) for value in self.unique_values]

    @cached_property
    def categories(self) -> list[str]:
        return [to_category(text) for text in self.texts]

    def sample_texts(self, size: int) -> list[str]:
        """Return the normalized text of a random sample of up to ``size`` unique values."""
        values = self._factorized[1]
        if len(values) > size:  # A fixed stride could alias with a periodic pattern in the rows.
            values = values[np.random.default_rng(0).choice(len(values), size, replace=False)]
        return [normalize_text(value) for value in _convert_to_list(values)]

    def to_floats(self) -> np.ndarray:
        """Return the values of a numeric dtype as floats. The result may be a view."""
        if isinstance(self.values, np.ndarray):
            return self.values.astype(float, copy=False)
        return self.values.to_numpy(float, na_value=np.nan)

    @property
    def times(self) -> np.ndarray:
        """The values as datetime64 or timedelta64 in their own unit, in UTC if time zone aware."""
        values = self.values
        if isinstance(values.dtype, pd.ArrowDtype):
            return values.__arrow_array__().to_numpy()
        if isinstance(values.dtype, pd.DatetimeTZDtype):
            return values.to_numpy(f"datetime64[{values.unit}]")
        return np.asarray(values.to_timestamp() if hasattr(values, "to_timestamp") else values)

    @property
    def zone(self) -> tzinfo | None:
        dtype = getattr(self.values.dtype, "pyarrow_dtype", self.values.dtype)
        zone = getattr(dtype, "tz", None)
        return pd.DatetimeTZDtype(tz=zone).tz if isinstance(zone, str) else zone

    def warn(self, message: str) -> None:
        warn_about_rows(f"Column {self.name!r} {message}")

    def check_missing_fraction(self, fitted_fraction: float) -> None:
        """Record ``missing_mask``, and warn if its mean is far above ``fitted_fraction``."""
        if self.missing_mask is None or not (count := int(np.count_nonzero(self.missing_mask))):
            return
        fraction = count / len(self)
        is_empty = fraction == 1 and count > 1 and fitted_fraction**count < _EMPTY_COLUMN_P_VALUE
        threshold = max(_MIN_MISSING_FRACTION, _MIN_MISSING_RATIO * fitted_fraction)
        has_increased = count >= _MIN_MISSING_COUNT and fraction >= threshold
        is_unexpected = is_empty or has_increased or not fitted_fraction
        record_missing_values(self.name, MissingValues(self.missing_mask, is_unexpected))
        if is_empty:
            self.warn(
                f"is empty in all {count} rows, but had values in fit. They are treated as "
                "missing values. Check that the column was loaded."
            )
        elif has_increased:
            self.warn(
                f"has missing values in {fraction:.0%} of the rows, against "
                f"{fitted_fraction:.0%} in fit."
            )

    @cached_property
    def _factorized(self) -> tuple[np.ndarray, Any]:
        if len(self) == 1 and isinstance(self.values[0], str | np.integer | np.bool):
            return np.zeros(1, int), self.values  # Fast path for single-row latency.
        try:
            codes, values = pd.factorize(self.values)
        except (TypeError, NotImplementedError) as error:
            raise _make_nested_values_error(self.name) from error
        return np.where(codes < 0, len(values), codes), values


def warn_of_unused_values(data: ColumnData, examples: list[Any]) -> None:
    data.warn(
        f"has data that the fitted preprocessing has no outputs for, such as {examples[:3]}. The "
        "warm start ignores it. Set warm_start=False to use it."
    )


def cache_per_column(parse: Callable[..., _Parsed]) -> Callable[..., _Parsed]:
    """Cache a parser's result on its ``ColumnData``, since ``fit_transform`` needs it twice."""

    @wraps(parse)
    def parse_with_cache(data: ColumnData, *options: Hashable) -> _Parsed:
        if (parse, options) not in data.parse_cache:
            data.parse_cache[parse, options] = parse(data, *options)
        return data.parse_cache[parse, options]

    return parse_with_cache


def get_columns(X: Any, names: list[str] | None = None) -> list[ColumnData]:
    """Return all columns of ``X``, or only those in ``names`` if ``X`` is a DataFrame."""
    if isinstance(X, pd.DataFrame) and names and len(X) == 1:
        # Creating a Series for each column would take longer than encoding the row.
        row = dict(zip(X.columns.tolist(), X.to_numpy(object)[0], strict=True))
        return [ColumnData(name, _convert_scalar(row[name], X, name)) for name in names]
    if isinstance(X, pd.DataFrame):
        pairs = X.items() if names is None else ((name, X[name]) for name in names)
        return [ColumnData(name, _convert_pandas(column)) for name, column in pairs]
    if isinstance(frame := as_eager(X), nw.DataFrame):
        names = names or frame.columns
        return [ColumnData(name, _convert_narwhals(frame.get_column(name))) for name in names]
    array = check_array(X, dtype=None, ensure_all_finite=False)
    return [ColumnData(index, column) for index, column in enumerate(array.T)]


def as_eager(X: Any) -> Any:
    """Wrap a DataFrame in narwhals, and raise for a lazy frame. Return any other ``X`` as is."""
    if isinstance(frame := nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise TypeError("X is a lazy frame. Call its .collect() first.")
    return frame


def _convert_scalar(value: Any, X: pd.DataFrame, name: str) -> Any:
    if type(value) in (bool, int, float, str):
        return np.array([value], object if isinstance(value, str) else None)
    return _convert_pandas(X[name])


def _convert_pandas(column: pd.Series) -> Any:
    if isinstance(column.dtype, pd.ArrowDtype):
        return _convert_arrow(column.name, column.array.__arrow_array__())
    return column.values if isinstance(column.dtype, np.dtype) else column.array


def _convert_arrow(name: Hashable, array: Any) -> Any:
    """Convert an Arrow chunked array to a pandas or a NumPy array."""
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):
        return array.to_pandas().array
    if pa.types.is_run_end_encoded(array.type):
        array = pa.chunked_array([pa.array(array.to_pylist(), array.type.value_type)])
    if pa.types.is_nested(array.type):
        raise _make_nested_values_error(name)
    if pa.types.is_interval(array.type):
        raise TypeError(
            f"Column {name!r} has the type {array.type}, whose months have no fixed length. Cast "
            "it to a duration."
        )
    if pa.types.is_temporal(array.type) or pa.types.is_integer(array.type):
        return pd.arrays.ArrowExtensionArray(array)  # Keeps the time zone and all digits of ids.
    if isinstance(array.type, pa.BaseExtensionType):
        return _infer_numeric_dtype(np.array(array.to_pylist(), object))
    return array.to_numpy()


def _convert_narwhals(column: nw.Series) -> Any:
    if column.implementation.is_pyarrow():
        return _convert_arrow(column.name, column.to_native())
    dtype = column.dtype
    if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such dtype, and strings keep all digits.
        return column.cast(nw.String).to_numpy()
    if dtype.is_nested():
        raise _make_nested_values_error(column.name)
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(column.cast(nw.String).to_numpy(), dtype.categories, ordered=True)
    if dtype == nw.Categorical:
        return pd.Categorical(column.cast(nw.String).to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.DatetimeIndex(utc, tz="UTC").tz_convert(dtype.time_zone).array
    if dtype.is_integer() and column.null_count():  # As floats, long ids would lose digits.
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return column.to_numpy()


def _infer_numeric_dtype(values: Any) -> Any:
    """Convert an object array of numbers, such as a column of a mixed array, to a numeric dtype."""
    if isinstance(values, np.ndarray) and values.dtype == object:
        inferred = pd.api.types.infer_dtype(values, skipna=False)
        if inferred == "floating" or (inferred == "integer" and np.abs(values).max() < 2**63):
            return np.array(values.tolist())
    return values


def _convert_to_list(values: Any) -> list[Any]:
    if values.dtype.kind in "mM":  # NumPy would turn nanoseconds into integers.
        return list(pd.Index(values))
    return np.asarray(values, dtype=object).tolist()


def _make_nested_values_error(name: Hashable) -> TypeError:
    # scikit-learn's estimator checks match "argument must be a string.* number".
    return TypeError(
        f"Column {name!r} holds lists, dicts or arrays, but each value of the argument must be "
        "a string, a number or a date. Join each list into one string, or give each item a "
        "column."
    )
