"""What a fit needs from TensorFlow. ``skmpg._keras`` provides it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from skmpg._base.losses import Loss
from skmpg._base.parameters import Settings
from skmpg._fit.architecture import Architecture
from skmpg._fit.history import HistoryRecorder
from skmpg._fit.problem import Problem
from skmpg._fit.scaling import TargetScaling
from skmpg._fit.sklearn_callbacks import EpochReporter
from skmpg._model.network import Network
from skmpg._model.predictor import Predictor
from skmpg._model.state import Checkpoint, FitState

# After t steps, the running average moves by at least lag / (t + lag).
AVERAGING_LAG, FULL_MODEL_AVERAGING_LAG = 3, 10


class Trainer(AbstractContextManager["Trainer"], Protocol):
    """The training state of one run. A snapshot is its averaged weights, in an opaque format."""

    steps_per_epoch: int
    step_count: int
    learning_rate: float | None  # None if it follows a schedule.
    loss: Loss | None  # None for the loss of a user model.
    loss_degree: float  # The loss in the target's units is the scaled one times scale ** degree.

    def train_epoch(self) -> np.ndarray:
        """Return the loss, MAE and MSE in scaled units, as (phases, 3, targets)."""

    def evaluate(self) -> np.ndarray:
        """Return the validation metrics, as (3, targets)."""

    def get_snapshot(self) -> Any: ...

    def load_snapshot(self, snapshot: Any) -> None: ...

    def make_network(self, snapshot: Any) -> Network: ...

    def make_snapshot(self, network: Any) -> Any: ...

    def make_checkpoint(self) -> Checkpoint: ...


class UserModel(Protocol):
    network: Any
    loss_name: str
    target_scaling: TargetScaling

    def make_trainer(
        self,
        problem: Problem,
        network: Network,
        checkpoint: Checkpoint | None,
        rng: np.random.Generator,
    ) -> Trainer: ...


class CallbackRunner(Protocol):
    @property
    def should_stop(self) -> bool: ...

    def begin_training(self) -> None: ...

    def begin_epoch(self) -> None: ...

    def end_epoch(self) -> None: ...

    def end_training(self, kept_epoch: int) -> int:
        """Return the epoch whose weights are loaded, which a callback may have changed."""


class Backend(Protocol):
    def compile_steps(self, architecture: Architecture) -> Callable[..., list[np.ndarray]]: ...

    def build_user_model(self, settings: Settings, X: np.ndarray, y: np.ndarray) -> UserModel:
        """Build the user model, given sample rows ``X`` and ``y``."""

    def check_callbacks(self, callbacks: list[Any]) -> list[Any]:
        """Return the copies of ``callbacks`` for one fit to run."""

    def make_reporting_callback(self, reporter: EpochReporter) -> Any: ...

    def make_callback_runner(
        self,
        settings: Settings,
        trainer: Trainer,
        history: HistoryRecorder,
        make_predictor: Callable[[Network], Predictor],
    ) -> CallbackRunner: ...

    def to_keras(self, predictor: Predictor) -> Any: ...

    def to_scikeras(self, fitted: FitState, settings: Settings) -> Any: ...

    def save_network(self, network: Any) -> dict[str, Any]:
        """Return the serialized network of a user model."""

    def load_network(self, stored: dict[str, Any]) -> Network: ...
