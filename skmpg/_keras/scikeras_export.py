"""Export a fitted model to scikeras, compiled so that Keras can continue training it."""

from typing import Any

import keras
import numpy as np
from keras import ops

from skmpg._base.losses import LOSSES, Loss
from skmpg._base.parameters import Settings
from skmpg._keras.export import make_keras_optimizer, to_keras
from skmpg._keras.user_model.trainer import UserModel
from skmpg._model.state import FitState


@keras.saving.register_keras_serializable("skmpg")
class ScaledLoss(keras.losses.Loss):
    """A built-in loss, computed on targets and predictions divided by ``scale``."""

    def __init__(self, loss: str, quantile: float, scale: list[float], **kwargs: Any) -> None:
        super().__init__(**{"name": loss, **kwargs})
        self.loss = loss
        # `quantile` holds the parameter of any loss. Saved models use this config key.
        self.quantile = quantile
        self.scale = scale

    def call(self, y_true: Any, y_pred: Any) -> Any:
        y = ops.reshape(y_true, ops.shape(y_pred))
        loss = LOSSES[self.loss](self.quantile)
        values = loss.compute(ops, y / self.scale, y_pred / self.scale)
        return ops.mean(values, axis=-1)

    def get_config(self) -> dict[str, Any]:
        config = {"loss": self.loss, "quantile": self.quantile, "scale": self.scale}
        return super().get_config() | config


def to_scikeras(fitted: FitState, settings: Settings) -> Any:
    """Wrap a copy of the model, compiled so that Keras's ``fit`` continues from its weights."""
    from scikeras.wrappers import KerasRegressor

    scale = fitted.predictor.target_scaling.scale
    X = np.zeros((2, fitted.predictor.input_count))
    y = np.full((2, len(scale)), 0.5)
    if fitted.is_target_1d:
        y = y[:, 0]
    model = to_keras(fitted.predictor)
    if settings.model is None:
        # Keras's Adam has no warm-up, per-layer learning rates or weight averaging, so it needs a
        # lower learning rate to be stable.
        learning_rate = settings.learning_rate / (50 if settings.optimizer == "auto" else 1)
        optimizer = make_keras_optimizer(settings, learning_rate)
        model.compile(optimizer, **_make_loss_arguments(settings.loss, scale))
    else:
        user_model = UserModel(settings, X, y)
        if user_model.builtin_loss:
            loss_arguments = _make_loss_arguments(user_model.builtin_loss, scale)
        else:
            loss_arguments = {"loss": user_model.model.loss}
        optimizer = user_model.model.optimizer
        model.compile(type(optimizer).from_config(optimizer.get_config()), **loss_arguments)
    wrapper = KerasRegressor(
        model, warm_start=True, batch_size=fitted.resumable.batch_size, verbose=0
    )
    return wrapper.initialize(X, y)


def _make_loss_arguments(loss: Loss, scale: np.ndarray) -> dict[str, Any]:
    """Return ``compile`` arguments that give the same gradient magnitude as the training loop."""
    scale = np.where(scale > 0, scale, 1)
    if loss.keras_name and len(scale) == 1:
        return {"loss": loss.keras_name, "loss_weights": float(scale[0] ** -loss.degree)}
    return {"loss": ScaledLoss(loss.name, loss.parameter, scale.tolist())}
