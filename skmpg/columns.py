"""The column steps of :func:`skmpg.make_preprocessor`, one for each column type.

Pickled pipelines refer to these classes by this module's path, so it must not move.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn import compose, get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skmpg._base.row_warnings import suppress_row_warnings
from skmpg._base.schema import Column, ColumnType
from skmpg._preprocessing.blocks import Block, build_dense_matrix, build_sparse_matrix
from skmpg._preprocessing.categorical import CategoricalEncoding, get_max_dense_width
from skmpg._preprocessing.column_data import ColumnData, get_columns, warn_of_unused_values
from skmpg._preprocessing.normalization import MISSING_TOKENS
from skmpg._preprocessing.numeric import NumericEncoding
from skmpg._preprocessing.records import convert_records
from skmpg._preprocessing.temporal import TemporalEncoding
from skmpg._preprocessing.text import TextEncoding
from skmpg._preprocessing.type_inference import infer_column_type
from skmpg._serialization import columns as storage

__all__ = [
    "ColumnSelector",
    "ColumnTransformer",
    "LevelEncoder",
    "NumberReader",
    "Selection",
    "TextEncoder",
    "TimeEncoder",
]

# A step's output stays dense up to this many columns and elements, where dense is faster.
_MAX_DENSE_COLUMNS = 200
_MAX_DENSE_ELEMENTS = 10_000_000

# A warm start warns if outputs that it cannot add would hold this fraction of a column's encoding.
# It is above zero because any new text has some unseen words.
_MAX_UNUSED_FRACTION = 0.2


class ColumnTransformer(compose.ColumnTransformer):
    """scikit-learn's ``ColumnTransformer``, extended to accept a list of dicts."""

    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Any:
        """Fit all transformers, and return their concatenated outputs."""
        return super().fit_transform(convert_records(X), y, **params)

    def transform(self, X: Any, **params: Any) -> Any:
        """Return the concatenated outputs of all transformers."""
        return super().transform(convert_records(X, self), **params)


class Selection(list[int]):
    """Column indices. ``str`` returns the column names, for the estimator's HTML display."""

    names: Sequence[Hashable] = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self.names)) or repr(self)


class ColumnSelector:
    """Select the columns of ``X`` by column type.

    Parameters
    ----------
    *kinds : {"numeric", "time", "categorical", "text"}
        The column types to select.
    listed : dict, default=None
        Maps a column type to the names or indices of the columns declared to have it. The
        type of any other column is inferred from its values.
    """

    def __init__(self, *kinds: str, listed: Mapping[str, Iterable[Hashable]] | None = None) -> None:
        self.kinds = list(kinds)
        self.listed = {column_type: list(names) for column_type, names in (listed or {}).items()}

    def __call__(self, X: Any) -> Selection:
        columns = _get_nonempty_columns(X)
        names = [data.name for data in columns]
        declared_types: dict[int, str] = {}
        for column_type, keys in self.listed.items():
            for key in keys:
                index = _get_column_index(key, names)
                first_type = declared_types.setdefault(index, column_type)
                if first_type != column_type:
                    raise ValueError(
                        f"Column {names[index]!r} is listed in both `{first_type}` and "
                        f"`{column_type}`."
                    )
        selection = Selection()
        for index in range(len(names)):
            # Type inference caches a code for every row, so release each column after it.
            data = columns.pop(0)
            if (declared_types.get(index) or infer_column_type(data)) in self.kinds:
                selection.append(index)
        selection.names = [names[index] for index in selection]
        return selection

    def __repr__(self) -> str:
        return f"<{' and '.join(self.kinds)} columns>"

    def __getstate__(self) -> dict[str, Any]:
        return storage.write_selector(self.kinds, self.listed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.kinds, self.listed = storage.read_selector(state)


def _get_column_index(key: Hashable, names: list[Hashable]) -> int:
    if key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return int(key) % len(names)
    raise ValueError(f"The listed column {key!r} is not in X, whose columns are {names}.")


def _get_nonempty_columns(X: Any) -> list[ColumnData]:
    columns = get_columns(X)
    if not columns or not len(columns[0]):
        raise ValueError(f"X needs at least one row and one column; got the shape {X.shape}.")
    return columns


class _ColumnStep(TransformerMixin, BaseEstimator):
    """Base class that fits one encoding per column, and validates the columns in ``transform``."""

    _format: ClassVar[storage.StepFormat]
    columns_: list[Any]  # The encoding of each column.
    _container: str | None = None  # The argument of `set_output`, which has no public getter.

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the output container. A DataFrame output also sets ``sparse=False``."""
        self._container = transform or self._container
        if hasattr(self, "sparse") and transform not in (None, "default"):
            self.sparse = False
        return super().set_output(transform=transform)

    def __sklearn_clone__(self) -> Self:
        cloned = super().__sklearn_clone__()
        cloned._container = self._container
        return cloned

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit an encoding for each column."""
        self._fit(X, y)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit an encoding for each column, and return the outputs."""
        return self._encode(self._fit(X, y))

    def transform(self, X: Any) -> Any:
        """Return the outputs, in the order of ``get_feature_names_out``."""
        check_is_fitted(self, "columns_")
        columns = _get_nonempty_columns(X)
        names = [data.name for data in columns] if hasattr(X, "columns") else None
        names_differ = names and self.labels_ and names != self.labels_
        if names_differ and not hasattr(self, "feature_names_in_"):
            # ColumnTransformer aligns columns by name only if the names are strings.
            raise ValueError(
                f"Expected the columns {self.labels_}, got {names}. Put the columns in the "
                "order of fit, or use strings as column names."
            )
        if names_differ or len(columns) != self.n_features_in_:
            validate_data(self, X, reset=False, skip_check_array=True)
        return self._encode(columns)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """Return the output feature names. A duplicate name gets a numeric suffix."""
        check_is_fitted(self, "columns_")
        names = self._get_output_names(self._get_input_names(input_features))
        used_names = set(names)
        if len(used_names) < len(names):
            seen_names: set[str] = set()
            for index, name in enumerate(names):
                if name in seen_names:
                    candidates = (f"{name}_{suffix}" for suffix in count(2))
                    names[index] = next(new for new in candidates if new not in used_names)
                    used_names.add(names[index])
                seen_names.add(name)
        return np.array(names, dtype=object)

    @property
    def read_as_(self) -> dict[str, str]:
        """A short description of how each column was parsed, by column name."""
        pairs = zip(self._get_input_names(None), self.columns_, strict=True)
        return {name: encoding.describe() for name, encoding in pairs}

    def _fit_encodings(self, columns: list[ColumnData], y: Any) -> list[Any]:
        raise NotImplementedError

    def _encode(self, columns: list[ColumnData]) -> Any:
        raise NotImplementedError

    def _get_output_names(self, input_names: list[str]) -> list[str]:
        raise NotImplementedError

    def _make_schema(self, names: list[str]) -> list[Column]:
        """Return the roles of each column's outputs."""
        raise NotImplementedError

    def _fit(self, X: Any, y: Any) -> list[ColumnData]:
        columns = _get_nonempty_columns(X)
        self.columns_ = self._fit_encodings(columns, y)
        validate_data(self, X, skip_check_array=True)
        self.n_features_in_ = len(columns)
        self.n_samples_seen_ = len(columns[0])
        self.gap_shares_ = [encoding.missing_fraction for encoding in self.columns_]
        self.labels_ = [data.name for data in columns] if hasattr(X, "columns") else None
        return columns

    @property
    def _missing_fractions(self) -> list[float]:
        """Each column's fraction of missing values over all fits.

        A pickle from an older release has only the fractions of the first fit.
        """
        fractions = vars(self).get("gap_shares_")
        return fractions or [encoding.missing_fraction for encoding in self.columns_]

    def _update(self, columns: list[ColumnData], can_add_categories: bool) -> int:
        """Count the missing values of more rows, and return the number of outputs added."""
        row_count = len(columns[0])
        with suppress_row_warnings():
            self._encode(list(columns))  # This sets each column's `missing_mask`.
        new_missing = [
            0 if data.missing_mask is None else data.missing_mask.sum() for data in columns
        ]
        previous_count = getattr(self, "n_samples_seen_", row_count)
        previous_missing = previous_count * np.array(self._missing_fractions)
        total_count = previous_count + row_count
        self.gap_shares_ = ((previous_missing + new_missing) / total_count).tolist()
        self.n_samples_seen_ = total_count
        return 0

    def _get_input_names(self, input_features: Sequence[str] | None) -> list[str]:
        if input_features is None:
            default_names = [f"x{index}" for index in range(self.n_features_in_)]
            return [str(name) for name in self.labels_ or default_names]
        if list(input_features) != list(getattr(self, "feature_names_in_", input_features)):
            raise ValueError("input_features is not equal to feature_names_in_.")
        if len(input_features) != self.n_features_in_:
            raise ValueError(
                f"input_features should have length equal to {self.n_features_in_}, the number "
                f"of columns in fit; got {len(input_features)}."
            )
        return list(input_features)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return self._format.write(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(self._format.read(state, type(self)().get_params()))


class NumberReader(_ColumnStep):
    """Parse numbers to floats, and impute missing values.

    Strings such as ``" 12.5"``, ``"70%"`` or ``"$1,200"`` are numbers. A duration is converted
    to days, and a date to days since 1970. An empty string, ``"?"`` or a sentinel value such
    as 1e20 is a missing value, and is imputed with the column's median.

    The first outputs are one per column, under the column's name. They are followed by a value
    and a 0/1 indicator for each additional unit, an indicator for each non-numeric token such
    as ``"ND"`` or infinity, and the indicator ``<column>_missing`` if ``fit`` saw missing values.

    Attributes
    ----------
    read_as_ : dict
        A short description of how each column was parsed, by column name.
    """

    _format = storage.NUMBER_READER

    def _fit_encodings(self, columns: list[ColumnData], y: Any) -> list[NumericEncoding]:
        return [NumericEncoding.fit(data, infer_column_type(data) == "time") for data in columns]

    def _encode(self, columns: list[ColumnData]) -> np.ndarray:
        matrix = np.empty((len(columns[0]), len(columns)), order="F")
        extra_outputs = []
        pairs = zip(columns, self._missing_fractions, strict=True)
        for index, (data, fitted_fraction) in enumerate(pairs):
            matrix[:, index], *outputs = self.columns_[index].encode(data)
            data.check_missing_fraction(fitted_fraction)
            extra_outputs += outputs
        return np.column_stack([matrix, *extra_outputs]) if extra_outputs else matrix

    def _update(self, columns: list[ColumnData], can_add_categories: bool) -> int:
        for encoding, data in zip(self.columns_, columns, strict=True):
            if not encoding.medians:  # The column was empty in fit.
                values = [text for text in data.texts if text.casefold() not in MISSING_TOKENS]
                if values:
                    warn_of_unused_values(data, values)
        return super()._update(columns, can_add_categories)

    def _get_output_names(self, input_names: list[str]) -> list[str]:
        names = list(input_names)
        for name, encoding in zip(input_names, self.columns_, strict=True):
            names += encoding.get_extra_names(name)
        return names

    def _make_schema(self, names: list[str]) -> list[Column]:
        schema = []
        start = len(names)
        for index, (name, encoding) in enumerate(zip(names, self.columns_, strict=True)):
            extra_outputs = start + np.arange(len(encoding.get_extra_names(name)))
            column_type: ColumnType = "time" if encoding.dates else "numeric"
            schema.append(Column(name, column_type, index, extra_outputs, units=(1.0, 0.0)))
            start += len(extra_outputs)
        return schema


class _BlockStep(_ColumnStep):
    """Base class that encodes each column as a contiguous block of mostly zero outputs."""

    def __init__(self, sparse: bool = False) -> None:
        self.sparse = sparse

    @property
    def _allows_sparse(self) -> bool:
        return bool(self.sparse) and get_config()["transform_output"] == "default"

    def _get_max_width(self, columns: list[ColumnData]) -> int | None:
        return None if self._allows_sparse else get_max_dense_width(columns)

    def _fit(self, X: Any, y: Any) -> list[ColumnData]:
        columns = super()._fit(X, y)
        self.sparse_output_ = self._should_be_sparse(len(columns[0]))
        return columns

    @property
    def _width(self) -> int:
        return sum(encoding.width for encoding in self.columns_)

    def _should_be_sparse(self, row_count: int) -> bool:
        is_large = self._width > _MAX_DENSE_COLUMNS or self._width * row_count > _MAX_DENSE_ELEMENTS
        return self._allows_sparse and is_large

    def _update(self, columns: list[ColumnData], can_add_categories: bool) -> int:
        previous_width = self._width
        if can_add_categories:
            pairs = zip(self.columns_, columns, strict=True)
            max_width = self._get_max_width(columns)
            self.columns_ = [encoding.extend(data, max_width) for encoding, data in pairs]
            if self._width > previous_width:
                self.sparse_output_ |= self._should_be_sparse(len(columns[0]))
        for encoding, data in zip(self.columns_, columns, strict=True):
            with suppress(ValueError):  # These rows alone may not determine a date format.
                self._warn_of_missing_outputs(encoding, data)
        return super()._update(columns, can_add_categories) + self._width - previous_width

    def _warn_of_missing_outputs(self, encoding: Any, data: ColumnData) -> None:
        """Warn if a fit from scratch would put much of ``data`` in outputs not in ``encoding``."""
        with suppress_row_warnings():
            (refitted,) = self._fit_encodings([data], None)
            matrix = build_sparse_matrix(refitted.encode(data), (len(data), refitted.width))
        names = np.array(refitted.get_feature_names(""), object)
        is_missing = ~pd.Index(names).isin(encoding.get_feature_names(""))
        squared_norms = np.bincount(matrix.indices, matrix.data**2, len(names)) * is_missing
        if squared_norms.sum() > _MAX_UNUSED_FRACTION * len(data):
            largest = np.argsort(-squared_norms, kind="stable")[: is_missing.sum()]
            warn_of_unused_values(data, [name.removeprefix("_") for name in names[largest[:3]]])

    def _make_schema(self, names: list[str]) -> list[Column]:
        schema = []
        start = 0
        for name, encoding in zip(names, self.columns_, strict=True):
            schema.append(encoding.make_schema(name, start))
            start += encoding.width
        return schema

    def _encode(self, columns: list[ColumnData]) -> Any:
        is_sparse = self.sparse_output_ and self._allows_sparse
        build_matrix = build_sparse_matrix if is_sparse else build_dense_matrix
        shape = len(columns[0]), self._width
        return build_matrix(self._blocks(columns), shape)

    def _blocks(self, columns: list[ColumnData]) -> Iterator[Block]:
        """Yield the output blocks. This empties ``columns``, to release each parse cache early."""
        for encoding, fitted_fraction in zip(self.columns_, self._missing_fractions, strict=True):
            data = columns.pop(0)
            yield from encoding.encode(data)
            data.check_missing_fraction(fitted_fraction)

    def _get_output_names(self, input_names: list[str]) -> list[str]:
        pairs = zip(input_names, self.columns_, strict=True)
        return [output for name, encoding in pairs for output in encoding.get_feature_names(name)]


class TimeEncoder(_BlockStep):
    """Encode timestamps, dates and times of day as calendar features.

    The features are computed in the column's own time zone. They are the elapsed time (0 to 1
    over the training rows) and each cycle that the training period is long enough to separate
    from a trend: a weekend indicator, the hour and the season (each as a fraction of its cycle,
    with sine and cosine), and the one-hot weekday and day of the month. Numbers are parsed as
    dates such as 20240131, or else as Unix time.

    Parameters
    ----------
    sparse : bool, default=False
        Also one-hot encode the day of the year, for fixed holidays. If there are several rows
        per date, make each date a category. Return a sparse matrix if the output is large.

    Attributes
    ----------
    read_as_ : dict
        A short description of how each column was parsed, by column name.
    """

    _format = storage.TIME_ENCODER

    def _fit_encodings(self, columns: list[ColumnData], y: Any) -> list[TemporalEncoding]:
        return [TemporalEncoding.fit(data, self._allows_sparse) for data in columns]


class LevelEncoder(_BlockStep):
    """One-hot encode categorical features, with normalized spelling.

    Missing values form their own category. Values that differ only in case, whitespace or number
    format are one category, unless the column's dtype is categorical or ``y`` differs
    significantly between the spellings. An unseen category is encoded as the group of rare
    categories, or as all zeros if there is no such group.

    Parameters
    ----------
    sparse : bool, default=False
        Keep every category, and return a sparse matrix if the output is large. Otherwise, in a
        column of more than 20 categories, those with fewer than 5 rows or outside the 100 most
        frequent are grouped as rare.

    Attributes
    ----------
    read_as_ : dict
        A short description of how each column was parsed, by column name.
    """

    _format = storage.LEVEL_ENCODER

    def _fit_encodings(self, columns: list[ColumnData], y: Any) -> list[CategoricalEncoding]:
        max_width = self._get_max_width(columns)
        return [CategoricalEncoding.fit(data, y, max_width) for data in columns]


class TextEncoder(_BlockStep):
    """Encode titles, names and short descriptions, in any language.

    If values repeat, they are one-hot encoded as by :class:`LevelEncoder`. The remaining outputs
    are the L2-normalized TF-IDF weights of the words that occur in at least two rows. A column of
    delimited tags, such as ``"wifi;pool"``, gives one binary output for each tag instead.

    Parameters
    ----------
    sparse : bool, default=False
        Keep every category and up to 100,000 words per column, and return a sparse matrix if
        the output is large. Otherwise group rare categories, and keep up to 200 words.

    Attributes
    ----------
    read_as_ : dict
        A short description of how each column was parsed, by column name.
    """

    _format = storage.TEXT_ENCODER

    def _fit_encodings(self, columns: list[ColumnData], y: Any) -> list[TextEncoding]:
        max_width = self._get_max_width(columns)
        return [TextEncoding.fit(data, y, max_width) for data in columns]
