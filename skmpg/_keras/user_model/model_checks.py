"""Validate a compiled user model, and determine its loss, metrics and target scaling."""

from typing import Any

import keras
from keras import layers

from skmpg._base.losses import LOSSES, AbsoluteError, Loss, SquaredError
from skmpg._fit.config import MAX_PARAMETERS
from skmpg._fit.scaling import TargetScaling

WORKAROUND_HINT = "Train this model with scikeras's KerasRegressor alone, which uses Keras's fit."
MAX_CAUSE_LENGTH = 400  # Keras and XLA errors state the cause first, then a long config dump.

# Built-in losses that can replace a Keras loss on the scaled target, by normalized name.
_BUILTIN_LOSSES = {
    name.replace("_", ""): loss()
    for name, loss in LOSSES.items()
    if loss in (SquaredError, AbsoluteError)
}
_POSITIVE_ACTIVATIONS = ("relu", "softplus", "exponential", "squareplus")
# Layers whose outputs span the same range as their inputs.
_RANGE_PRESERVING_LAYERS = (
    layers.Flatten,
    layers.Reshape,
    layers.Concatenate,
    layers.Dropout,
    layers.Identity,
)


def as_functional(model: keras.Model, input_count: int) -> keras.Model:
    """Return an uncompiled view of the same layers, from (rows, inputs) to (rows, targets)."""
    if isinstance(model, keras.Sequential) and not model.built:
        model.build((None, input_count))
    if getattr(model, "inputs", None):
        inputs, outputs = model.inputs, model.outputs
    else:  # A subclassed model.
        inputs = [keras.Input((input_count,), name="inputs")]
        outputs = keras.tree.flatten(model(inputs[0]))
    shapes = [tuple(tensor.shape[1:]) for tensor in inputs]
    if shapes != [(input_count,)] or len(outputs) != 1:
        raise ValueError(
            f"The model must have one input of shape ({input_count},) and one output; it has "
            f"inputs {shapes} and {len(outputs)} outputs. Read the input size from "
            'meta["n_features_in_"], and split, reshape or concatenate inside the model.'
        )
    output = outputs[0]
    if len(output.shape) == 1:
        output = keras.ops.expand_dims(output, 1)
    return keras.Model(inputs[0], output, name="network")


def check_model(model: keras.Model, network: keras.Model, target_count: int) -> None:
    for method in ("train_step", "test_step"):
        if _is_overridden(model, method):
            raise ValueError(f"The compiled loop cannot run a custom {method}. {WORKAROUND_HINT}")
    if network.output_shape[1:] != (target_count,):
        raise ValueError(
            f"The model has outputs of shape {network.output_shape[1:]}, but y has "
            f"{target_count} targets. Use Dense({target_count}) as the last layer."
        )
    if network.count_params() > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {network.count_params():,} parameters; the limit is "
            f"{MAX_PARAMETERS:,}. {WORKAROUND_HINT}"
        )
    if model.loss is None and not _is_overridden(model, "compute_loss"):
        raise ValueError("The model was compiled without a loss. Pass loss= to compile.")
    if model.optimizer.use_ema:
        raise ValueError(
            "The optimizer's use_ema would be ignored. Set weight_averaging on "
            "KerasMPGRegressor instead."
        )
    if model.run_eagerly:
        raise ValueError(
            f"run_eagerly=True would be ignored by the compiled loop. {WORKAROUND_HINT}"
        )
    for name in get_compiled_metrics(model).values():
        if not as_builtin_loss(name):
            raise ValueError(
                f"The metric {name!r} would be ignored: history_ holds the loss, mae "
                "and mse. Compute it in a scikit-learn scorer or a callback instead."
            )


def get_compiled_metrics(model: keras.Model) -> dict[str, str]:
    """Map the log name of each metric passed to ``compile`` to its class or function name."""

    def collect_metrics(metrics: Any) -> dict[str, str]:
        if isinstance(metrics, dict) and "class_name" in metrics:
            class_name = metrics["class_name"]
            config = metrics["config"]
            if class_name == "function":
                return {config: config}
            return {config.get("name", class_name): class_name}
        if isinstance(metrics, dict | list | tuple):  # Nested, or by output.
            parts = metrics.values() if isinstance(metrics, dict) else metrics
            return {
                name: identifier
                for part in parts
                for name, identifier in collect_metrics(part).items()
            }
        return {} if metrics is None else {metrics: metrics}

    compile_config = model.get_compile_config()
    return collect_metrics([compile_config.get("metrics"), compile_config.get("weighted_metrics")])


def as_builtin_loss(loss: Any) -> Loss | None:
    """Return the built-in equivalent of a Keras MSE or MAE (name, function or object), or None."""
    if not isinstance(loss, str):
        is_keras_loss = str(getattr(loss, "__module__", "")).startswith("keras.")
        reduction = getattr(loss, "reduction", "mean")
        if not is_keras_loss or reduction not in ("mean", "sum_over_batch_size"):
            return None
        loss = getattr(loss, "__name__", type(loss).__name__)
    return _BUILTIN_LOSSES.get(loss.lower().replace("_", ""))


def get_builtin_loss(model: keras.Model) -> Loss | None:
    """Return the model's loss if rescaling the target only scales it by a constant, else None."""
    if _is_overridden(model, "compute_loss") or model.get_compile_config()["loss_weights"]:
        return None
    return as_builtin_loss(model.loss)


def choose_target_scaling(model: keras.Model) -> TargetScaling:
    """Return a scaling that keeps the target within the output range of the last layers."""
    for layer in reversed(model.layers):
        if isinstance(layer, keras.Model):
            return choose_target_scaling(layer)
        if isinstance(layer, _RANGE_PRESERVING_LAYERS):
            continue
        if isinstance(layer, layers.ReLU):
            return "positive" if layer.max_value is None else "none"
        activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
        if activation in _POSITIVE_ACTIVATIONS:
            return "positive"
        is_unbounded = layer.trainable_weights or isinstance(
            layer, layers.Add | layers.Average | layers.Activation
        )
        return "standard" if is_unbounded and activation == "linear" else "none"
    return "none"


def _is_overridden(model: keras.Model, method: str) -> bool:
    function = getattr(getattr(model, method), "__func__", None)
    return function is not getattr(keras.Model, method)
