"""Validation rows, and their predictions by only the members that did not train on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from skmpg._base.arrays import subsample_indices
from skmpg._model import operations as op

# More rows would slow every fit, and change coverage by under 0.5 percentage points.
MAX_HELD_OUT_ROWS = 5_000
_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class HeldOutRows:
    indices: np.ndarray
    is_held_out: np.ndarray  # (members, rows)
    features: np.ndarray
    y: np.ndarray  # Scaled.
    weight: np.ndarray  # It sums to 1.
    group: np.ndarray

    @classmethod
    def select(
        cls,
        is_held_out: np.ndarray,
        features: Any,
        y: np.ndarray,
        weight: np.ndarray,
        group: np.ndarray,
    ) -> Self:
        """Return the rows that any member holds out, or a sample of them."""
        rows = subsample_indices(np.flatnonzero(is_held_out.any(axis=0)), MAX_HELD_OUT_ROWS)
        weight = weight[rows] / (weight[rows].sum() or 1)
        features = features[rows].astype(float)
        return cls(rows, is_held_out[:, rows], features, y[rows], weight, group[rows])

    def take(self, rows: np.ndarray) -> Self:
        arrays = {name: getattr(self, name)[rows] for name in ("indices", "features", "y", "group")}
        weight = self.weight[rows] / self.weight[rows].sum()
        return replace(self, is_held_out=self.is_held_out[:, rows], weight=weight, **arrays)

    def predict(self, lower_member: Callable[[np.ndarray], op.Operations]) -> np.ndarray:
        """Return each row's mean output of the members that hold it out.

        ``lower_member`` maps an array of member indices to those members' operations.
        """
        total = np.zeros(())
        for member in np.flatnonzero(self.is_held_out.any(axis=1)):
            mask = self.is_held_out[member]
            operations = lower_member(np.array([member]))
            output = op.run_in_chunks(operations, self.features[mask], _CHUNK_ROWS)
            if not total.ndim:
                total = np.zeros((len(mask), output.shape[-1]))
            total[mask] += output.reshape(-1, output.shape[-1])
        return total / self.is_held_out.sum(axis=0)[:, None]
