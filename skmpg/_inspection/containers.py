"""Concatenate, compare and mix rows, preserving the container type that an estimator expects."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from skmpg._base.validation import to_dense
from skmpg._preprocessing.records import convert_records


@dataclass
class RowContainer:
    """Row operations on a NumPy array. Subclasses handle sparse matrices and DataFrames."""

    data: Any

    @property
    def container_type(self) -> object:
        """Two containers can be concatenated only if this is equal."""
        return type(self)

    @property
    def column_names(self) -> list[Hashable]:
        return [f"x{index}" for index in range(self.data.shape[1])]

    @property
    def row_count(self) -> int:
        return self.data.shape[0]

    @property
    def values_per_row(self) -> int:
        """The maximum number of stored values in a row."""
        return self.data.shape[1]

    def get_first_row(self) -> list[Any]:
        return list(to_dense(self.data[:1])[0])

    def take_rows(self, row_indices: np.ndarray) -> Self:
        return type(self)(self.data[row_indices])

    def align_columns(self, column_names: list[Hashable]) -> Self:
        """Return this background with the columns of ``X``, in the order of ``column_names``."""
        column_count = self.data.shape[1]
        if column_count != len(column_names):
            raise ValueError(
                f"X has {len(column_names)} columns, but background has {column_count}."
            )
        return self

    def concatenate(self, background: Self) -> Self:
        """Return these rows followed by those of ``background``, which has the same columns."""
        return type(self)(np.vstack([self.data, background.data]))

    def find_differences(self, first_rows: np.ndarray, second_rows: np.ndarray) -> Any:
        """Return a (pairs, columns) mask of the values that differ within each pair of rows."""
        first_values = self._comparable_values[first_rows]
        second_values = self._comparable_values[second_rows]
        both_missing = np.isnan(first_values) & np.isnan(second_values)
        return (first_values != second_values) & ~both_missing

    def mix_rows(
        self,
        first_rows: np.ndarray,
        second_rows: np.ndarray,
        coalitions: np.ndarray,
        column_players: np.ndarray,
    ) -> Any:
        """Return one synthetic row for each pair of row indices, in the type of ``data``.

        Column ``k`` comes from ``first_rows`` where ``coalitions[:, column_players[k]]`` is true,
        and from ``second_rows`` elsewhere.
        """
        is_from_first = coalitions.take(column_players, axis=1)
        return np.where(is_from_first, self.data[first_rows], self.data[second_rows])

    @cached_property
    def _comparable_values(self) -> np.ndarray:
        """A numeric array in which equal values of a column of ``data`` are equal numbers."""
        if self.data.dtype.kind in "biuf":
            return self.data
        return np.column_stack([_factorize_column(column) for column in self.data.T])


class _SparseContainer(RowContainer):
    @property
    def values_per_row(self) -> int:
        return int(np.diff(self.data.indptr).max())

    def concatenate(self, background: Self) -> Self:
        return type(self)(sparse.vstack([self.data, background.data], format="csr"))

    def find_differences(self, first_rows: np.ndarray, second_rows: np.ndarray) -> Any:
        return self.data[first_rows] != self.data[second_rows]

    def mix_rows(
        self,
        first_rows: np.ndarray,
        second_rows: np.ndarray,
        coalitions: np.ndarray,
        column_players: np.ndarray,
    ) -> Any:
        def mask_rows(row_indices: np.ndarray, keep_members: bool) -> Any:
            matrix = self.data[row_indices]
            pair_indices = np.repeat(np.arange(len(row_indices)), np.diff(matrix.indptr))
            is_member = coalitions[pair_indices, column_players[matrix.indices]]
            matrix.data[is_member != keep_members] = 0
            return matrix

        return mask_rows(first_rows, keep_members=True) + mask_rows(second_rows, keep_members=False)


class _DataFrameContainer(RowContainer):
    @cached_property
    def _frame(self) -> Any:
        return nw.from_native(self.data, eager_only=True)

    @property
    def container_type(self) -> object:
        return self._frame.implementation

    @property
    def column_names(self) -> list[Hashable]:
        return self._frame.columns

    def get_first_row(self) -> list[Any]:
        return [column.item(0) for column in self._frame.iter_columns()]

    def take_rows(self, row_indices: np.ndarray) -> Self:
        return type(self)(self._frame[row_indices].to_native())

    def align_columns(self, column_names: list[Hashable]) -> Self:
        index_by_name = {name: index for index, name in enumerate(self.column_names)}
        if missing_names := [name for name in column_names if name not in index_by_name]:
            raise ValueError(f"background is missing these columns of X: {missing_names}.")
        column_indices = [index_by_name[name] for name in column_names]
        return type(self)(self._frame[:, column_indices].to_native())

    def concatenate(self, background: Self) -> Self:
        # narwhals raises if a column is integer in one DataFrame and float in the other.
        library = nw.get_native_namespace(self._frame)
        frames = [self.data, background.data]
        if self.container_type is nw.Implementation.POLARS:
            return type(self)(library.concat(frames, how="vertical_relaxed"))
        if self.container_type is nw.Implementation.PYARROW:
            return type(self)(library.concat_tables(frames, promote_options="permissive"))
        # pandas drops the categorical dtype if the categories differ. Restore it, so that
        # integer categories are not parsed as a numeric feature.
        dtypes = {name: "category" for frame in frames for name in frame.select_dtypes("category")}
        return type(self)(library.concat(frames, ignore_index=True).astype(dtypes))

    def mix_rows(
        self,
        first_rows: np.ndarray,
        second_rows: np.ndarray,
        coalitions: np.ndarray,
        column_players: np.ndarray,
    ) -> Any:
        columns = {
            column.name: column[np.where(coalitions[:, player], first_rows, second_rows)]
            for player, column in zip(column_players, self._frame.iter_columns(), strict=True)
        }
        return nw.maybe_reset_index(nw.from_dict(columns)).to_native()

    @cached_property
    def _comparable_values(self) -> np.ndarray:
        if isinstance(self.data, pd.DataFrame):
            columns = (column for _, column in self.data.items())
        else:
            # Conversion to NumPy would round large integers to floats in a column with nulls.
            value_lists = self._frame.to_dict(as_series=False).values()
            columns = (pd.Series(values, dtype=object) for values in value_lists)
        return np.column_stack([_factorize_column(column) for column in columns])


def as_row_container(data: Any, input_name: str = "X") -> RowContainer:
    """Wrap a non-empty DataFrame, list of dicts, sparse matrix or 2-D array."""
    data = convert_records(data)
    frame = nw.from_native(data, pass_through=True)
    container: RowContainer
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{input_name} is a lazy frame. Call .collect() on it first.")
    if isinstance(frame, nw.DataFrame):
        container = _DataFrameContainer(data)
    elif sparse.issparse(data):
        container = _SparseContainer(data.tocsr())
    else:
        array = np.asarray(data)
        # NumPy converts the numbers in a list to strings if any element is a string.
        container = RowContainer(np.asarray(data, object) if array.dtype.kind in "US" else array)
    shape = container.data.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"{input_name} must be 2-dimensional and non-empty; got shape {shape}. "
            "Select one row as X.iloc[[i]] or X[i : i + 1]."
        )
    return container


def _factorize_column(values: Any) -> np.ndarray:
    """Return an integer code for each of ``values``. All missing values get the same code."""
    try:
        return pd.factorize(values)[0]
    except (TypeError, NotImplementedError):
        # Lists are unhashable. Treating equal values as distinct only costs extra predictions.
        return np.arange(len(values))
