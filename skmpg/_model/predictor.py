"""The fitted function, as the lists of operations that ``predict`` runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from sklearn.utils import gen_batches

from skmpg._base.threads import map_on_threads
from skmpg._base.validation import Matrix
from skmpg._model import operations as op

_CHUNK_ELEMENTS = 2**18  # The size of a chunk's widest layer, which should fit in the cache.
_MIN_CHUNK_ROWS = 512  # On fewer rows, interpreter overhead outweighs the array work.
_MAX_INPUT_ELEMENTS = 2**21  # Bounds the memory of one copy of the inputs.
_KERAS_CHUNK_ROWS = 4096  # Amortizes the overhead of a call to a user model.
_SPARSE_CHUNK_ROWS = 2048  # Amortizes the overhead of slicing a sparse matrix.
_MIN_PARALLEL_ROWS = 15_000  # On fewer rows, starting threads costs more than it saves.


@dataclass(frozen=True)
class Predictor:
    """``encoder`` maps the inputs to features, and ``body`` maps those to scaled predictions."""

    encoder: op.Operations
    body: op.Operations
    target_scaling: op.Rescale
    bounds: op.Clip | None
    is_used: np.ndarray  # Whether each input can change a prediction.

    @property
    def input_count(self) -> int:
        return len(self.is_used)

    @property
    def target_count(self) -> int:
        return len(self.target_scaling.scale)

    @property
    def decoder(self) -> op.Operations:
        return (self.target_scaling, self.bounds) if self.bounds else (self.target_scaling,)

    @property
    def operations(self) -> op.Operations:
        return *self.encoder, *self.body, *self.decoder

    @cached_property
    def calls_keras(self) -> bool:
        return any(isinstance(step, op.Call) for step in op.flatten(self.body))

    @cached_property
    def chunk_rows(self) -> int:
        if self.calls_keras:
            return _KERAS_CHUNK_ROWS
        kernels = [step.kernel for step in op.flatten(self.body) if isinstance(step, op.Dense)]
        width = max(prod(kernel.shape[:-2]) * max(kernel.shape[-2:]) for kernel in kernels)
        return max(_CHUNK_ELEMENTS // width, _MIN_CHUNK_ROWS)

    def iter_chunks(self, X: Matrix) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the features and the scaled predictions of each chunk of rows."""
        stride = self._get_stride(X)
        for first in range(0, X.shape[0], stride):
            rows = X[first : first + stride] if X.shape[0] > stride else X
            features = op.run(self.encoder, rows)
            for start in range(0, len(features), self.chunk_rows):
                chunk = features[start : start + self.chunk_rows]
                yield chunk, op.run(self.body, chunk)

    def predict_scaled(self, features: np.ndarray) -> np.ndarray:
        return op.run_in_chunks(self.body, features, self.chunk_rows)

    def predict(self, X: Matrix) -> np.ndarray:
        def predict_rows(rows: Matrix, _: slice) -> np.ndarray:
            return np.concatenate([predicted for _, predicted in self.iter_chunks(rows)])

        return op.run(self.decoder, np.concatenate(self.map_rows(predict_rows, X)))

    def map_rows(
        self, function: Callable[[Matrix, slice], np.ndarray], X: Matrix
    ) -> list[np.ndarray]:
        """Return ``function(X[rows], rows)`` for consecutive slices, on threads if X is large."""
        row_count = X.shape[0]
        if row_count < _MIN_PARALLEL_ROWS or self.calls_keras:  # TensorFlow has its own threads.
            return [function(X, slice(0, row_count))]
        slices = list(gen_batches(row_count, min(self._get_stride(X), -(-row_count // 2))))
        return map_on_threads(lambda rows: function(X[rows], rows), slices)

    def _get_stride(self, X: Matrix) -> int:
        """Return the number of rows to encode at once."""
        row_count, width = self.chunk_rows, X.shape[1]
        if not isinstance(X, np.ndarray):
            row_count = max(row_count, _SPARSE_CHUNK_ROWS)
            if isinstance(self.encoder[0], op.Project):
                width = self.encoder[0].matrix.shape[1]
        return max(min(row_count, _MAX_INPUT_ELEMENTS // width), 1)
