"""The array operations that a fitted model consists of, implemented in NumPy.

A model is lowered once to a tuple of these. ``predict`` runs the tuple, and the Keras model and
the ONNX graph are built from it.

A value has shape (rows, columns), or (members, rows, columns) between ``RepeatMembers`` and
``AverageMembers``. An operation does not modify its argument, unless its docstring says so.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from skmpg._base.activations import ACTIVATIONS

Operation: TypeAlias = Callable[[np.ndarray], np.ndarray]
Operations: TypeAlias = tuple[Operation, ...]

FIRST_CODE = 2**14  # The code of the first category of a `CategoryEmbedding`.


def run(operations: Operations, x: Any) -> np.ndarray:
    """Apply the operations in order. ``x`` may be sparse."""
    if not isinstance(x, np.ndarray) and not isinstance(operations[0], Project | Concatenate):
        x = x.toarray()
    for operation in operations:
        x = operation(x)
    return x


def run_in_chunks(operations: Operations, x: Any, chunk_rows: int) -> np.ndarray:
    """Apply the operations to ``chunk_rows`` rows at a time, which bounds the memory."""
    if x.shape[0] <= chunk_rows:
        return run(operations, x)
    starts = range(0, x.shape[0], chunk_rows)
    return np.concatenate([run(operations, x[start : start + chunk_rows]) for start in starts], -2)


def flatten(operations: Operations) -> Iterator[Operation]:
    """Yield the operations, and those of their branches."""
    for operation in operations:
        yield operation
        if isinstance(operation, Add | Product):
            yield from flatten(operation.first + operation.second)
        elif isinstance(operation, Concatenate):
            yield from flatten(sum(operation.branches, ()))


def apply_soft_clip(x: np.ndarray, limit: float) -> np.ndarray:
    x = x.clip(-1e150, 1e150)  # Its square must not overflow.
    return x / np.sqrt(1 + np.square(x / limit))


@dataclass(frozen=True)
class Project:
    """``x @ matrix``, for a sparse matrix."""

    matrix: sparse.csr_array

    def __call__(self, x: Any) -> np.ndarray:
        if not isinstance(x, np.ndarray):
            return (x @ self.matrix).toarray()
        used, rows = self._used_rows
        return x.take(used, axis=1) @ rows

    @cached_property
    def _used_rows(self) -> tuple[np.ndarray, sparse.csr_array]:
        # SciPy copies the dense operand, so unused inputs are dropped first.
        used = np.flatnonzero(np.diff(self.matrix.indptr))
        return used, self.matrix[used]


@dataclass(frozen=True)
class Take:
    """Select columns by index. An index may repeat."""

    columns: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x.take(self.columns, axis=-1)


@dataclass(frozen=True)
class Asinh:
    """``asinh((x - origin) / unit)`` where ``unit`` is positive, and ``x`` where it is 0.

    That is a logarithm a few units above the origin, and is finite at and below it.
    """

    origin: np.ndarray
    unit: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        columns, x = np.flatnonzero(self.unit), x.astype(float)
        x[..., columns] = np.arcsinh((x[..., columns] - self.origin[columns]) / self.unit[columns])
        return x


@dataclass(frozen=True)
class Log:
    """The natural logarithm, with ``floor`` in place of smaller values."""

    floor: float = 1e-30

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(x, self.floor))


@dataclass(frozen=True)
class Standardize:
    """``(x - offset) * factor``. Subtracting first keeps the precision of large values."""

    name: str
    offset: np.ndarray
    factor: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        result = x - self.offset
        result *= self.factor
        return result


@dataclass(frozen=True)
class Rescale:
    """``x * scale + offset``."""

    name: str
    scale: np.ndarray
    offset: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x * self.scale + self.offset

    def invert(self, x: np.ndarray) -> np.ndarray:
        """Return the argument that gives ``x``, or 0 where ``scale`` is 0."""
        return (x - self.offset) / np.where(self.scale > 0, self.scale, np.inf)


@dataclass(frozen=True)
class Clip:
    low: np.ndarray
    high: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x.clip(self.low, self.high)


@dataclass(frozen=True)
class SoftClip:
    """``x / sqrt(1 + (x / limit) ** 2)``."""

    limit: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return apply_soft_clip(x, self.limit)


@dataclass(frozen=True)
class Dense:
    """``activation(x @ kernel + bias)``. A kernel of three axes has the members first."""

    name: str
    kernel: np.ndarray
    bias: np.ndarray
    activation: str = "linear"

    def __call__(self, x: np.ndarray) -> np.ndarray:
        kernel, bias = self._float64_weights
        x = x @ kernel
        x += bias
        return ACTIVATIONS[self.activation](x)

    @cached_property
    def _float64_weights(self) -> tuple[np.ndarray, np.ndarray]:
        return np.ascontiguousarray(self.kernel, float), np.asarray(self.bias, float)


@dataclass(frozen=True)
class Activation:
    """One of ``ACTIVATIONS``. It may overwrite its argument."""

    name: str
    activation: str

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return ACTIVATIONS[self.activation](x)


@dataclass(frozen=True)
class Dropout:
    """The identity. It marks where the Keras model has a dropout layer."""

    index: int
    rate: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class RepeatMembers:
    """Give each member the same rows. NumPy leaves that to broadcasting."""

    count: int

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class AverageMembers:
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.add.reduce(x) / len(x)


@dataclass(frozen=True)
class Add:
    """Run two branches on the same value, and add their results."""

    name: str
    first: Operations  # It must not be empty, since its result is overwritten.
    second: Operations

    def __call__(self, x: np.ndarray) -> np.ndarray:
        total = run(self.first, x)
        total += run(self.second, x)
        return total


@dataclass(frozen=True)
class Product:
    """Run two branches on the same value, and multiply their results."""

    name: str
    first: Operations
    second: Operations

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return run(self.first, x) * run(self.second, x)


@dataclass(frozen=True)
class Concatenate:
    """Run several branches on the same value, and join their columns."""

    name: str
    branches: tuple[Operations, ...]

    def __call__(self, x: Any) -> np.ndarray:
        return np.concatenate([run(branch, x) for branch in self.branches], axis=-1)


@dataclass(frozen=True)
class Call:
    """Run a user's Keras model."""

    network: Operation

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.network(x)


# Only models that were fitted in formats 1 to 3 have the operations below.


@dataclass(frozen=True)
class ReplaceOutliers:
    """Replace values beyond the bounds by ``outside``, and multiply the others by ``inside``."""

    low: np.ndarray
    high: np.ndarray
    inside: np.ndarray
    outside: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.where((x < self.low) | (x > self.high), self.outside, x * self.inside)


@dataclass(frozen=True)
class PiecewiseLinear:
    """``clip(x * slope + shift, -1, 1) @ kernel`` for each member's bins of the first columns."""

    slope: np.ndarray  # (members, columns, bins)
    shift: np.ndarray  # (members, 1, columns, bins)
    kernel: np.ndarray  # (members, columns, bins, width)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        member_count, column_count, bin_count, width = self.kernel.shape
        repeated = x[:, :column_count].repeat(bin_count, axis=1)
        result = np.empty((member_count, len(x), width))
        for member in range(member_count):  # One member's encoding fits in the cache.
            encoded = repeated * self.slope[member].ravel()
            encoded += self.shift[member].ravel()
            kernel = self.kernel[member].reshape(-1, width)
            np.matmul(encoded.clip(-1, 1, out=encoded), kernel, out=result[member])
        return result


@dataclass(frozen=True)
class CategoryEmbedding:
    """Add the embeddings of the codes in the last columns. An unknown code adds zero."""

    kernel: np.ndarray  # (members, categories, width)
    column_count: int

    def __call__(self, x: np.ndarray) -> np.ndarray:
        codes = x[:, -self.column_count :].round() - FIRST_CODE
        indices = codes.clip(-1, self.kernel.shape[1]).astype(int)
        return reduce(np.add, (self.table.take(column, axis=1) for column in indices.T))

    @cached_property
    def table(self) -> np.ndarray:
        """The kernel with a row of zeros, which is both the one after the last and row -1."""
        return np.pad(self.kernel, [(0, 0), (0, 1), (0, 0)])


@dataclass(frozen=True)
class Multiply:
    """Multiply each column by a factor."""

    name: str
    factor: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x * self.factor
