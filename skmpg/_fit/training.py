"""The epoch loop: early stopping, history and callbacks, for any ``Trainer``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skmpg._base.validation import impute_targets
from skmpg._fit.backend import Backend, Trainer
from skmpg._fit.config import FitConfig
from skmpg._fit.history import DivergenceError, HistoryRecorder, show_progress
from skmpg._fit.problem import Problem
from skmpg._fit.warm_start import InitialState
from skmpg._model import operations as op
from skmpg._model.model import Model
from skmpg._model.network import Network
from skmpg._model.predictor import Predictor
from skmpg._model.state import Checkpoint, History

_PLAIN_PATIENCE = 10  # In epochs, for the plain network and a user model on a small dataset.


@dataclass(frozen=True)
class TrainingResult:
    network: Network
    history: History
    best_epoch: int
    is_converged: bool
    steps_per_epoch: int
    learning_rates: list[float | None]  # Of each epoch.
    checkpoint: Checkpoint | None


@dataclass
class _EarlyStopping:
    config: FitConfig
    steps_per_epoch: int
    best_loss: float = np.inf
    best_epoch: int = -1
    best_snapshot: Any = None
    loss_threshold: float = np.inf
    stalled_count: int = 0  # Epochs since the last improvement by min_delta.
    patience: float = np.inf

    def update(self, loss: float, epoch: int, epoch_count: int, trainer: Trainer) -> None:
        if loss < self.best_loss:
            self.best_loss = loss
            self.best_epoch = epoch
            self.best_snapshot = trainer.get_snapshot()
        self.stalled_count += 1
        if loss < self.loss_threshold:
            min_delta = self.config.settings.min_delta
            self.loss_threshold = loss - min_delta * abs(loss)
            self.stalled_count = 0
            self.patience = self._get_patience(epoch_count)

    @property
    def should_stop(self) -> bool:
        return self.stalled_count >= max(self.patience, 1)

    def _get_patience(self, epoch_count: int) -> float:
        if self.config.settings.patience is not None:
            return self.config.settings.patience
        preset = self.config.preset
        base = preset.patience_steps / self.steps_per_epoch
        max_extra = preset.max_extra_patience / self.steps_per_epoch
        if not self.config.is_full_model:
            base = min(_PLAIN_PATIENCE, max(20 * base, 2))
            max_extra = 2 * base
        return base + min(preset.patience_growth * epoch_count, max_extra)


def train_model(
    problem: Problem,
    model: Model,
    trainer: Trainer,
    initial: InitialState,
    make_predictor: Callable[[Network], Predictor],
    backend: Backend,
    learning_rates: Sequence[float | None] = (),
) -> TrainingResult:
    """Train until early stopping or the last epoch. ``learning_rates`` replays an earlier run's."""
    settings = problem.config.settings
    first_epoch = initial.epoch_count
    recorder = _make_recorder(problem, model, trainer, first_epoch)
    requested_rate = trainer.learning_rate
    changed = initial.checkpoint.learning_rate_override if initial.checkpoint else None
    if changed and changed[0] == requested_rate:  # Unless the user has requested another.
        trainer.learning_rate = changed[1]
    stopping = _EarlyStopping(problem.config, trainer.steps_per_epoch)
    if first_epoch and problem.split.has_validation:  # A warm start must beat its initial weights.
        stopping.best_loss = trainer.evaluate()[0].mean()
        stopping.best_epoch = initial.best_epoch
        stopping.best_snapshot = trainer.get_snapshot()

    used_rates: list[float | None] = []
    callbacks = None
    if settings.callbacks:
        callbacks = backend.make_callback_runner(settings, trainer, recorder, make_predictor)
        callbacks.begin_training()
    with show_progress(settings.verbose, settings.epochs, recorder) as show_epoch:
        for index in range(settings.epochs):
            if callbacks and callbacks.should_stop:
                break
            if settings.early_stopping and stopping.should_stop:
                break
            if callbacks:
                callbacks.begin_epoch()
            if index < len(learning_rates):
                trainer.learning_rate = learning_rates[index]
            used_rates.append(trainer.learning_rate)
            metrics = trainer.train_epoch()
            recorder.append(metrics)
            if settings.early_stopping:
                stopping.update(metrics[-1, 0].mean(), first_epoch + index, index + 1, trainer)
            show_epoch()
            if callbacks:
                callbacks.end_epoch()

    kept_epoch = last_epoch = first_epoch + len(recorder) - 1
    if settings.early_stopping and len(recorder):
        kept_epoch = stopping.best_epoch
        if kept_epoch < 0:
            raise DivergenceError
        if kept_epoch != last_epoch:
            trainer.load_snapshot(stopping.best_snapshot)
    recorder.check_recovered(kept_epoch)
    kept_epoch = callbacks.end_training(kept_epoch) if callbacks else kept_epoch

    checkpoint = trainer.make_checkpoint() if settings.warm_start else None
    if checkpoint and requested_rate and trainer.learning_rate not in (None, requested_rate):
        checkpoint = replace(
            checkpoint, learning_rate_override=(requested_rate, trainer.learning_rate)
        )
    is_stopped = stopping.should_stop or bool(callbacks and callbacks.should_stop)
    has_stalled = stopping.stalled_count > settings.epochs / 10
    return TrainingResult(
        network=trainer.make_network(trainer.get_snapshot()),
        history=recorder.history,
        best_epoch=max(kept_epoch, 0),
        is_converged=is_stopped or has_stalled or not settings.early_stopping,
        steps_per_epoch=trainer.steps_per_epoch,
        learning_rates=used_rates,
        checkpoint=checkpoint,
    )


def _make_recorder(
    problem: Problem, model: Model, trainer: Trainer, first_epoch: int
) -> HistoryRecorder:
    y = impute_targets(problem.y[problem.sample_rows])
    with np.errstate(all="ignore"):
        units = problem.target_scaling.scale ** np.array([[trainer.loss_degree], [1], [2]])
        predicted = problem.loss.to_mean(op.run(model.lower_members(), problem.sample[:32]))
        initial_error = max(np.abs(predicted - y[:32]).mean(), np.abs(y).mean())
    return HistoryRecorder(units, first_epoch, initial_error, np.abs(y - y.mean(axis=0)).mean())
