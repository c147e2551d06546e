"""The result of a fit."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from skmpg._base.schema import Schema
from skmpg._model.importance import ImportanceBasis
from skmpg._model.model import Model
from skmpg._model.network import Weights
from skmpg._model.predictor import Predictor

PROFILE_LEVELS = (0, 0.01, 0.1, 0.5, 0.9, 0.99, 1)


@dataclass(frozen=True)
class Profile:
    """Summary statistics of the training inputs.

    The last axis of ``quantiles`` and of the arrays after it corresponds to ``inputs``.
    """

    row_count: int
    # The one-hot inputs of each categorical feature whose categories repeat.
    categorical_inputs: tuple[np.ndarray, ...]
    inputs: np.ndarray  # The indices of the numeric inputs.
    # (PROFILE_LEVELS, inputs). The minimum and maximum are of all rows, and the rest of a sample.
    quantiles: np.ndarray
    sample_count: int
    distinct_counts: np.ndarray  # The number of distinct values in the sample.
    step: np.ndarray  # The minimum difference between two distinct values.
    mode_fraction: np.ndarray  # The fraction of the rows that have the most frequent value.
    # (k, inputs): indices into `inputs` of the most correlated ones, padded with the input's index.
    correlated_inputs: np.ndarray
    target_correlation: np.ndarray  # The maximum absolute rank correlation with any target.
    is_code_like: np.ndarray  # Whether the target's mean varies irregularly with the value.

    def reorder_inputs(self, old_indices: np.ndarray) -> Self:
        """Return the profile for a new input order.

        ``old_indices`` has each input's previous index, or the previous input count if it is new.
        """
        new_indices = np.argsort(old_indices)
        return replace(
            self,
            inputs=new_indices[self.inputs],
            categorical_inputs=tuple(new_indices[inputs] for inputs in self.categorical_inputs),
        )

    def merge(self, other: Self) -> Self:
        """Return the profile with the larger ``row_count``, its quantiles widened to cover both."""
        larger = self if self.row_count > other.row_count else other
        stacked = np.stack([self.quantiles, other.quantiles])
        lower = stacked[:, :3].min(axis=0)
        upper = stacked[:, 4:].max(axis=0)
        return replace(larger, quantiles=np.vstack([lower, larger.quantiles[3], upper]))


History = dict[str, list[float]]


@dataclass(frozen=True)
class Checkpoint:
    """The optimizer's state at the end of a fit."""

    optimizer: str  # Another optimizer cannot use the slots.
    step_count: int
    slots: dict[str, Weights]  # Such as "momentum", and the "weights" before averaging.
    # The requested learning rate, and the last one that a callback set.
    learning_rate_override: tuple[float, float] | None = None


@dataclass(frozen=True)
class WarmStartState:
    """The state that a warm start resumes from. No prediction reads it."""

    model: Model | None  # If None, new members are added to the frozen predictor.
    checkpoint: Checkpoint | None
    has_log_link: bool
    embedding_size: int
    batch_size: int
    validation_fraction: float | None
    rescale: tuple[bool, bool]  # Whether the inputs and the target are scaled.
    seed: int
    # The row count and one digest of all targets, if no member has trained on its validation rows.
    target_digest: tuple[int, str] | None
    scaler_signatures: np.ndarray | None


@dataclass(frozen=True)
class FitState:
    predictor: Predictor
    intervals: Any  # A calibration from `skmpg._intervals`, or None.
    history: History
    validation_indices: list[np.ndarray]
    best_epoch: int
    loss_name: str
    is_target_1d: bool
    columns: Schema = ()  # Empty unless a pipeline passed the schema.
    profile: Profile | None = None
    importance: ImportanceBasis | None = None
    monotonic_cst: np.ndarray | None = None
    warm_start: WarmStartState | None = None
    oob_score: float = np.nan

    @property
    def resumable(self) -> WarmStartState:
        """Only the snapshot that a callback receives during a fit lacks this state."""
        if self.warm_start is None:
            raise ValueError(
                "A callback's snapshot of a running fit has no warm start state, so it cannot "
                "resume training."
            )
        return self.warm_start
