"""Lay out shuffled batches in blocks of one fixed shape.

A compiled function only sees these blocks, so it serves any number of rows, and sparse rows are
made dense a block at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from skmpg._fit.encoding import Features

_BLOCK_ELEMENTS = 2**20
_MAX_BLOCK_STEPS = 64


def get_block_steps(width: int, batch_size: int) -> int:
    return int(np.clip(_BLOCK_ELEMENTS // (width * batch_size), 1, _MAX_BLOCK_STEPS))


def allocate_aligned_array(shape: tuple[int, ...]) -> np.ndarray:
    """Return float32 zeros at a multiple of 64 bytes, which TensorFlow reads without a copy."""
    buffer = np.zeros(prod(shape) + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + prod(shape)].reshape(shape)


@dataclass(frozen=True)
class BatchLoader:
    """A block is (steps, columns, batch): the features, zeros up to ``width``, and the labels."""

    features: Features
    labels: np.ndarray  # (rows, columns): the targets, then weights, then any other values.
    weight_columns: slice
    width: int
    batch_size: int

    def iter_blocks(
        self, rows: np.ndarray, step_count: int, *, repeats_rows: bool
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Yield each block and its step count. The next block overwrites it.

        A short last batch is filled with the first rows, so that batch normalization sees real
        ones. Those have weight zero, unless ``repeats_rows`` is set.
        """
        batches = np.resize(rows, (step_count, self.batch_size))
        block = self._block
        for start in range(0, step_count, len(block)):
            chunk = batches[start : start + len(block)]
            for first, source in ((0, self.features), (self.width, self.labels)):
                values = source.take(chunk.ravel(), 0).reshape(*chunk.shape, -1)
                block[: len(chunk), first : first + values.shape[2]] = values.mT
            if not repeats_rows and start + len(chunk) == step_count:
                real_count = len(rows) - (step_count - 1) * self.batch_size
                block[len(chunk) - 1, self.width :][self.weight_columns, real_count:] = 0
            yield block, len(chunk)

    @cached_property
    def _block(self) -> np.ndarray:
        step_count = get_block_steps(self.width, self.batch_size)
        return allocate_aligned_array(
            (step_count, self.width + self.labels.shape[1], self.batch_size)
        )


def normalize_weights(weight: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return (masks, rows) of weights, which average 1 inside each mask and are 0 outside."""
    weights = masks * weight
    return weights * (masks.sum(axis=1) / np.maximum(weights.sum(axis=1), 1e-300))[:, None]
