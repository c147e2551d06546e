"""Run Keras callbacks between epochs."""

from collections.abc import Callable
from typing import Any

import keras
from keras.callbacks import Callback, CallbackList

from skmpg._base.callbacks import copy_callbacks
from skmpg._base.parameters import Settings
from skmpg._fit.backend import Trainer
from skmpg._fit.history import HistoryRecorder
from skmpg._fit.sklearn_callbacks import EpochReporter
from skmpg._keras.internals import get_restored_epoch, is_profiling
from skmpg._keras.live_model import LiveModel
from skmpg._model.network import Network
from skmpg._model.predictor import Predictor

_BATCH_HOOKS = [
    f"on_{phase}batch_{event}" for phase in ("", "train_", "test_") for event in ("begin", "end")
]


def check_callbacks(callbacks: list[Any]) -> list[Callback]:
    """Validate ``callbacks`` and return copies, so that no state persists between fits."""
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ValueError(
                f"callbacks must be instances of keras.callbacks.Callback; got {callback!r}. "
                "Pass scikit-learn callbacks to set_callbacks()."
            )
        base_class = _get_base_with_skippable_batch_hooks(callback)
        for hook in _BATCH_HOOKS:
            function = getattr(getattr(callback, hook), "__func__", None)
            if function is not getattr(base_class, hook):
                raise ValueError(
                    f"{type(callback).__name__} uses {hook}, but the compiled loop does "
                    "not return to Python between batches. Use epoch-level hooks, or "
                    "train with Keras's fit through to_scikeras()."
                )
    return copy_callbacks(callbacks)


def _get_base_with_skippable_batch_hooks(callback: Callback) -> type[Callback]:
    """Return the base class of ``callback`` whose batch hooks are safe to skip."""
    match callback:
        case keras.callbacks.ModelCheckpoint(save_freq="epoch"):
            return keras.callbacks.ModelCheckpoint
        case keras.callbacks.BackupAndRestore(save_freq="epoch"):
            return keras.callbacks.BackupAndRestore
        case keras.callbacks.TensorBoard(update_freq="epoch") if not is_profiling(callback):
            return keras.callbacks.TensorBoard
        case keras.callbacks.ProgbarLogger():
            return keras.callbacks.ProgbarLogger
        case keras.callbacks.TerminateOnNaN():  # Training already stops at a non-finite loss.
            return keras.callbacks.TerminateOnNaN
    return Callback


class ReportingCallback(Callback):
    """Forwards epoch events to scikit-learn callbacks."""

    def __init__(self, reporter: EpochReporter) -> None:
        super().__init__()
        self._reporter = reporter

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._reporter.begin_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._reporter.end_epoch(epoch, logs, self.model.make_predictor):
            self.model.stop_training = True


class CallbackRunner:
    """Calls the callbacks of one training run, and applies their changes to the trainer."""

    def __init__(
        self,
        settings: Settings,
        trainer: Trainer,
        history: HistoryRecorder,
        make_predictor: Callable[[Network], Predictor],
    ) -> None:
        self._trainer = trainer
        self._history = history
        self._model = LiveModel(settings, trainer, make_predictor)
        self._model.epoch = history.first_epoch - 1
        self._logs: dict[str, float] = {}
        # The epoch index passed to callbacks. `BackupAndRestore` may advance its initial value.
        self._epoch = history.first_epoch
        self._end_epoch = history.first_epoch + settings.epochs
        self._callbacks = CallbackList(
            settings.callbacks,
            add_history=True,
            model=self._model,
            verbose=settings.verbose,
            epochs=self._end_epoch,
            steps=trainer.steps_per_epoch,
        ).callbacks

    @property
    def should_stop(self) -> bool:
        is_resumed = self._epoch > self._history.first_epoch + len(self._history)
        return bool(self._model.stop_training) or (is_resumed and self._epoch >= self._end_epoch)

    def begin_training(self) -> None:
        self._call_hook("on_train_begin", {})
        self._epoch = max(self._epoch, get_restored_epoch(self._model))

    def begin_epoch(self) -> None:
        self._call_hook("on_epoch_begin", self._epoch, {})

    def end_epoch(self) -> None:
        self._model.epoch = self._history.first_epoch + len(self._history) - 1
        self._logs = logs = self._history.get_logs()
        metric_keys = self._model.metric_keys.items()
        logs |= {name: logs[key] for name, key in metric_keys}
        if "val_loss" in logs:
            logs |= {f"val_{name}": logs[f"val_{key}"] for name, key in metric_keys}
            self._call_hook("on_test_begin", {})
            self._call_hook(
                "on_test_end", {key: logs[f"val_{key}"] for key in ("loss", "mae", "mse")}
            )
        self._call_hook("on_epoch_end", self._epoch, logs)
        self._history.append_logged(logs)
        self._epoch += 1

    def end_training(self, kept_epoch: int) -> int:
        self._model.epoch = kept_epoch
        self._call_hook("on_train_end", self._logs)
        for callback in self._callbacks:  # An overridden `set_model` may reject None.
            Callback.set_model(callback, None)
        return self._model.epoch

    def _call_hook(self, hook: str, *arguments: Any) -> None:
        trainer = self._trainer
        optimizer = self._model.optimizer
        if trainer.learning_rate is not None:
            optimizer.learning_rate = trainer.learning_rate
            optimizer.iterations.assign(trainer.step_count)
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)
        self._model.apply_changes()
        if trainer.learning_rate is not None:
            learning_rate = optimizer.learning_rate.numpy()
            if learning_rate != learning_rate.dtype.type(trainer.learning_rate):
                trainer.learning_rate = float(learning_rate)
