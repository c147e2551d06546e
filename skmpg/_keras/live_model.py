"""The proxy that a Keras callback receives as ``self.model``."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from skmpg._base.parameters import Settings
from skmpg._fit.backend import Trainer
from skmpg._keras.export import (
    USER_NETWORK_NAME,
    assign_weights,
    make_keras_optimizer,
    make_reported_loss,
    to_keras,
)
from skmpg._keras.internals import MODEL_ACCESS_ATTRIBUTE
from skmpg._keras.user_model.network import UserNetwork
from skmpg._keras.user_model.trainer import UserTrainer
from skmpg._model.network import DenseNetwork, Network
from skmpg._model.predictor import Predictor

_METRICS = {"mae": keras.metrics.MeanAbsoluteError, "mse": keras.metrics.MeanSquaredError}


class _RecordedWeights(list[np.ndarray]):
    """The result of ``get_weights``, with the training state that the Keras model lacks."""

    snapshot: Any
    epoch: int
    checksum: int


class LiveModel:
    """A lazy proxy for ``model_`` with the current weights of the trainer.

    Building a Keras model takes longer than most epochs, so it is deferred until a callback uses
    an attribute or method that requires it.
    """

    def __init__(
        self, settings: Settings, trainer: Trainer, make_predictor: Callable[[Network], Predictor]
    ) -> None:
        self.stop_training = False
        self.epoch = -1  # The epoch that produced the current weights.
        self.metric_keys = {key: key for key in _METRICS}  # Metric name -> history key.
        if isinstance(trainer, UserTrainer):
            self.optimizer = trainer.user_model.model.optimizer
            self.metric_keys |= trainer.user_model.metric_keys
        else:
            self.optimizer = make_keras_optimizer(settings, settings.learning_rate)
        self._trainer = trainer
        self._make_predictor = make_predictor
        self._model: keras.Model | None = None
        # Checksum of the weights exposed to callbacks, or None if `_model` may be stale.
        self._exposed_checksum: int | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == MODEL_ACCESS_ATTRIBUTE:
            raise AttributeError(name)
        return getattr(self._get_model(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_model()(*args, **kwargs)

    @cached_property
    def metrics(self) -> list[keras.Metric]:
        """The logged metrics, from which ``mode="auto"`` infers that lower is better."""
        # Keras only lists metrics that were passed to `compile` and updated with a batch.
        dummy_model = keras.Model()
        batch = np.zeros((1, 1))
        metrics = [_METRICS[key](name) for name, key in self.metric_keys.items()]
        dummy_model.compile(optimizer=None, metrics=metrics)
        dummy_model.compute_metrics(batch, batch, batch)
        return dummy_model.metrics

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Return the loss, MAE and MSE of the whole model, in the target's units."""
        self._get_model()
        return self._compiled_view.evaluate(*args, **kwargs)

    def get_weights(self) -> list[np.ndarray]:
        self._get_model()
        self.apply_changes()
        weights = _RecordedWeights(self._get_model().get_weights())
        weights.snapshot = self._trainer.get_snapshot()
        weights.epoch = self.epoch
        weights.checksum = _compute_checksum(weights)
        return weights

    def set_weights(self, weights: list[np.ndarray]) -> None:
        if isinstance(weights, _RecordedWeights) and weights.checksum == _compute_checksum(weights):
            self._trainer.load_snapshot(weights.snapshot)
            self.epoch = weights.epoch
            self._exposed_checksum = None
        else:
            self._get_model().set_weights(weights)

    def make_predictor(self) -> Predictor:
        return self._make_predictor(self._trainer.make_network(self._trainer.get_snapshot()))

    def apply_changes(self) -> None:
        """Copy any weights that a callback has assigned to the trainer."""
        exposed_checksum = self._exposed_checksum
        self._exposed_checksum = None
        if self._model is None or exposed_checksum is None:
            return
        if exposed_checksum != _compute_checksum(self._model.get_weights()):
            network = self._read_network(self._model)
            self._trainer.load_snapshot(self._trainer.make_snapshot(network))

    def _read_network(self, model: keras.Model) -> Network:
        network = self._trainer.make_network(self._trainer.get_snapshot())
        if not isinstance(network, DenseNetwork):
            return UserNetwork(model.get_layer(USER_NETWORK_NAME))
        weights = {name: array.copy() for name, array in network.weights.items()}
        for name in network.layer_names:
            # A frozen model's layer of the same name comes first, and has no suffix.
            matches = [layer for layer in model.layers if layer.name.partition("_part_")[0] == name]
            layer = max(matches, key=lambda match: len(match.name))
            for key, array in zip(("kernel", "bias"), layer.get_weights(), strict=True):
                destination = weights[f"{name}/{key}"][..., : array.shape[-1]]
                destination[:] = array.reshape(destination.shape)
        return replace(network, weights=weights)

    @cached_property
    def _compiled_view(self) -> keras.Model:
        """A compiled model that shares the layers, so that checkpoints reference no skmpg loss."""
        view = keras.Model(self._get_model().input, self._get_model().output)
        trainer = self._trainer
        scale = self.make_predictor().target_scaling.scale
        if isinstance(trainer, UserTrainer) and trainer.loss is None:
            loss = trainer.user_model.model.loss
        else:
            loss = make_reported_loss(trainer.loss, scale)
        view.compile(optimizer=None, loss=loss, metrics=list(_METRICS))
        return view

    def _get_model(self) -> keras.Model:
        if self._model is None:
            self._model = to_keras(self.make_predictor())
        elif self._exposed_checksum is None:
            assign_weights(self._model, self.make_predictor())
        if self._exposed_checksum is None:
            self._exposed_checksum = _compute_checksum(self._model.get_weights())
        return self._model


def _compute_checksum(weights: list[np.ndarray]) -> int:
    return zlib.crc32(b"".join(np.asarray(array).tobytes() for array in weights))
