"""Blocks of adjacent output columns, and their concatenation into one matrix."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse


class SparseBlock(NamedTuple):
    """The nonzero entries of ``width`` adjacent columns, in coordinate format, sorted by row."""

    width: int
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


Block: TypeAlias = SparseBlock | np.ndarray  # An array has the shape (rows, width).


def encode_one_hot(indices: np.ndarray, width: int) -> SparseBlock:
    """Return the one-hot encoding of ``indices``. A negative index gives a row of zeros."""
    (rows,) = (indices >= 0).nonzero()
    return SparseBlock(width, rows, indices[rows], np.ones(len(rows)))


def build_dense_matrix(blocks: Iterable[Block], shape: tuple[int, int]) -> np.ndarray:
    matrix = np.zeros(shape)
    start = 0
    for block in blocks:
        if isinstance(block, SparseBlock):
            matrix[block.rows, start + block.columns] = block.values
            start += block.width
        elif block.shape == shape:
            return block
        else:
            matrix[:, start : start + block.shape[1]] = block
            start += block.shape[1]
    return matrix


def build_sparse_matrix(blocks: Iterable[Block], shape: tuple[int, int]) -> sparse.csr_matrix:
    """Return a ``csr_matrix`` with 32-bit indices.

    CatBoost does not accept a ``csr_array``, and scikit-learn's trees require 32-bit indices.
    """
    rows, columns, values = [], [], []
    start = 0
    for block in blocks:
        if not isinstance(block, SparseBlock):
            # Calling eliminate_zeros at the end is faster than finding the zeros here.
            grid = np.indices(block.shape, np.int32).reshape(2, -1)
            block = SparseBlock(block.shape[1], grid[0], grid[1], block.ravel())
        rows.append(block.rows.astype(np.int32, copy=False))
        columns.append((start + block.columns).astype(np.int32, copy=False))
        values.append(block.values)
        start += block.width
    data = np.concatenate(values)
    indices = np.concatenate(columns)
    if shape[0] == 1:  # Fast path for single-row latency: the entries are already sorted.
        matrix = sparse.csr_matrix((data, indices, np.array([0, len(data)], np.int32)), shape)
    else:
        matrix = sparse.csr_matrix((data, (np.concatenate(rows), indices)), shape)
    matrix.eliminate_zeros()
    return matrix
