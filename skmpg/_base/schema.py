"""Map the raw columns of the user's data to the columns of the regressor's input matrix."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Literal, Protocol, Self, TypeAlias

import numpy as np

ColumnType: TypeAlias = Literal["numeric", "time", "categorical", "text"]


def _make_empty_indices() -> np.ndarray:
    return np.zeros(0, int)


@dataclass(frozen=True)
class Column:
    """One raw column, and the indices of its preprocessed outputs in the input matrix."""

    name: str
    column_type: ColumnType
    # The output that increases with the column: a numeric value, or a timestamp's elapsed time.
    value: int | None = None
    # Other dense outputs, such as the missing-value indicator or calendar features.
    parts: np.ndarray = field(default_factory=_make_empty_indices)
    # One-hot outputs, all zero for an unseen category. A timestamp's categories are its dates.
    categories: np.ndarray = field(default_factory=_make_empty_indices)
    words: np.ndarray = field(default_factory=_make_empty_indices)
    # The one-hot outputs of each periodic feature of a timestamp, such as the day of the week.
    cycles: tuple[np.ndarray, ...] = ()
    # The rank of each category, if they are ordered. It is NaN for the missing-value category.
    ranks: np.ndarray | None = None
    # (2, categories): the two values of each one-hot output, if a scaler changed them from 0 and 1.
    indicator_values: np.ndarray | None = None
    # (factor, offset) of a numeric column under an affine scaler: output = raw * factor + offset.
    units: tuple[float, ...] | None = None

    @property
    def outputs(self) -> np.ndarray:
        """All output indices. Categories come last, so that new ones are only appended."""
        return np.concatenate(self._output_groups).astype(int)

    def relocate(self, outputs: np.ndarray) -> Self:
        """Return a copy whose output indices are the leading entries of ``outputs``."""
        boundaries = accumulate(map(len, self._output_groups), initial=0)
        groups = (outputs[start:stop] for start, stop in pairwise(boundaries))
        value_indices, parts, words, *cycles, categories = groups
        value = int(value_indices[0]) if len(value_indices) else None
        return replace(
            self, value=value, parts=parts, words=words, cycles=tuple(cycles), categories=categories
        )

    @property
    def _output_groups(self) -> list[Any]:
        value_indices = [] if self.value is None else [self.value]
        return [value_indices, self.parts, self.words, *self.cycles, self.categories]


Schema: TypeAlias = tuple[Column, ...]


class Preprocessing(Protocol):
    """The fitted steps before the regressor, which its pipeline attaches for one ``fit``."""

    def describe(self, output_count: int) -> Schema:
        """Return the columns whose outputs can be traced."""

    def transform(self, X: Any) -> Any: ...
