"""Build a model of built-in Keras layers from a predictor's operations."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from skmpg._base.parameters import Settings
from skmpg._keras.user_model.network import UserNetwork
from skmpg._keras.user_model.serialization import copy_model
from skmpg._model import operations as op
from skmpg._model.predictor import Predictor

USER_NETWORK_NAME = "network"

# Weights are assigned after the build. The default initializer would consume global random state.
_LAYER_OPTIONS: dict[str, Any] = {"kernel_initializer": "zeros", "dtype": "float32"}
# A column whose mean exceeds this multiple of its scale, such as a timestamp, would keep fewer than
# four of float32's seven significant digits. It is scaled in float64.
_MAX_FLOAT32_OFFSET = 1000


def make_reported_loss(loss: Any, scale: np.ndarray) -> Callable[[Any, Any], Any]:
    """Return ``loss`` as a function of targets and predictions in the original units of ``y``."""
    scale = np.where(scale > 0, scale, 1)

    def compute_row_losses(y: Any, prediction: Any) -> Any:
        y = ops.reshape(y, ops.shape(prediction))
        values = loss.compute(ops, y / scale, prediction / scale)
        return ops.mean(values * scale**loss.degree, axis=-1)

    return compute_row_losses


def make_keras_optimizer(settings: Settings, learning_rate: float) -> keras.optimizers.Optimizer:
    name = "adam" if settings.optimizer == "auto" else settings.optimizer
    config = {"learning_rate": learning_rate, "weight_decay": settings.weight_decay or None}
    return keras.optimizers.get({"class_name": name, "config": config | {"name": name}})


def to_keras(predictor: Predictor) -> keras.Model:
    """Return a model that maps the estimator's inputs to predictions in the units of ``y``."""
    scaled_offsets = [
        operation.offset * operation.factor
        for operation in op.flatten(predictor.encoder)
        if isinstance(operation, op.Standardize)
    ]
    dtype = _choose_dtype(np.concatenate(scaled_offsets), 1)
    with tf.device("/CPU:0"):
        x = keras.Input((predictor.input_count,), dtype=dtype, name="inputs")
        output = _GraphBuilder().apply_operations(predictor.operations, x)
        model = keras.Model(x, output, name="skmpg")
    assign_weights(model, predictor)
    return model


def assign_weights(model: keras.Model, predictor: Predictor) -> None:
    """Copy the weights of ``predictor`` into ``model``, which must have the same structure."""
    name_counts = Counter[str]()
    for operation in op.flatten(predictor.operations):
        for name, arrays in _iter_weights(operation):
            layer = model.get_layer(_make_unique_name(name, name_counts))
            for variable, array in zip(layer.weights, arrays, strict=True):
                variable.assign(np.reshape(array, variable.shape))


def _iter_weights(operation: op.Operation) -> Iterator[tuple[str, list[np.ndarray]]]:
    match operation:
        case op.Project(matrix):
            yield "reduce_inputs", [matrix.toarray()]
        case op.Dense(name, kernel, bias):
            yield name, [kernel, bias]
        case op.PiecewiseLinear(slope, shift, kernel):
            yield "bins", [slope, shift]
            yield "embedding", [kernel]
        case op.CategoryEmbedding(kernel):
            yield "categories", [kernel]
        case op.Multiply(name, factor):
            yield name, [factor]
        case op.Call(UserNetwork(model)):
            yield USER_NETWORK_NAME, model.get_weights()


def _make_unique_name(name: str, name_counts: Counter[str]) -> str:
    """Add a suffix to a repeated ``name``. A frozen model, built first, may use the same names."""
    name_counts[name] += 1
    return name if name_counts[name] == 1 else f"{name}_part_{name_counts[name]}"


class _GraphBuilder:
    def __init__(self) -> None:
        self._name_counts = Counter[str]()

    def apply_operations(self, operations: op.Operations, x: Any) -> Any:
        for operation in operations:
            x = self._apply_operation(operation, x)
        return x

    def _allocate_name(self, name: str) -> str:
        return _make_unique_name(name, self._name_counts)

    def _apply_operation(self, operation: op.Operation, x: Any) -> Any:
        match operation:
            case op.Project(matrix):
                options = _LAYER_OPTIONS | {"dtype": x.dtype, "use_bias": False, "trainable": False}
                name = self._allocate_name("reduce_inputs")
                return layers.Dense(matrix.shape[1], name=name, **options)(x)
            case op.Take(columns):
                return ops.take(x, columns.tolist(), axis=-1) if len(columns) else x[..., :0]
            case op.Asinh(origin, unit):
                factor = 1 / np.where(unit > 0, unit, 1)
                offset = -origin * factor * (unit > 0)
                x = self._apply_rescaling(x, factor, offset, "log_units", x.dtype)
                return ops.where(unit > 0, ops.arcsinh(x), x)
            case op.Log(floor):
                return ops.log(ops.maximum(x, floor))
            case op.Standardize(name, offset, factor):
                dtype = _choose_dtype(offset * factor, 1)
                x = self._apply_rescaling(x, factor, -offset * factor, name, dtype)
                return x if x.dtype == "float32" else ops.cast(x, "float32")
            case op.Rescale(name, scale, offset):
                return self._apply_rescaling(x, scale, offset, name, _choose_dtype(offset, scale))
            case op.Clip(low, high) if x.dtype == "float64":
                # Keras's minimum and maximum would return float32.
                return ops.where(x < low, low, ops.where(x > high, high, x))
            case op.Clip(low, high):
                return ops.minimum(ops.maximum(x, _to_float32(low)), _to_float32(high))
            case op.SoftClip(limit):  # A nested model occupies one row of `summary()`.
                unclipped = keras.Input(batch_shape=x.shape, dtype="float32", name="unclipped")
                bounded = ops.clip(unclipped, -1e15, 1e15)  # Prevents overflow in the square.
                clipped = bounded * ops.rsqrt(1 + ops.square(bounded / limit))
                return keras.Model(unclipped, clipped, name=self._allocate_name("soft_clip"))(x)
            case op.Dense(name, kernel, _, activation) if kernel.ndim == 2:
                name = self._allocate_name(name)
                return layers.Dense(kernel.shape[-1], activation, name=name, **_LAYER_OPTIONS)(x)
            case op.Dense(name, kernel, _, activation):
                layer = self._make_einsum_layer(
                    name, "kbi,kio->kbo", kernel.shape[-1:], activation, "ko"
                )
                layer.trainable = name != "member_weights"
                return layer(x)
            case op.Activation(name, activation):
                return layers.Activation(
                    activation, name=self._allocate_name(name), dtype="float32"
                )(x)
            case op.Dropout(index, rate):
                name = self._allocate_name(f"dropout_{index}")
                if not rate:
                    return x
                return layers.Dropout(rate, seed=index + 1, name=name, dtype="float32")(x)
            case op.RepeatMembers(count):
                return ops.repeat(ops.expand_dims(x, 0), count, axis=0)
            case op.AverageMembers():
                return ops.mean(x, axis=0)
            case op.Add(name, first, second) | op.Product(name, first, second):
                merge = layers.Add if isinstance(operation, op.Add) else layers.Multiply
                parts = [self.apply_operations(first, x), self.apply_operations(second, x)]
                return merge(name=self._allocate_name(name), dtype="float32")(parts)
            case op.Concatenate(name, branches):
                parts = [self.apply_operations(branch, x) for branch in branches]
                return layers.Concatenate(name=self._allocate_name(name), dtype="float32")(parts)
            case op.Call(UserNetwork() as network):
                return copy_model(network, USER_NETWORK_NAME)(x)
        return self._apply_legacy_operation(operation, x)

    def _apply_legacy_operation(self, operation: op.Operation, x: Any) -> Any:
        match operation:
            case op.ReplaceOutliers(low, high, inside, outside):
                is_outlier = ops.logical_or(x < _to_float32(low), x > _to_float32(high))
                inliers = self._apply_rescaling(
                    x, inside, np.zeros_like(inside), "keep_inputs", x.dtype
                )
                replacement = outside if x.dtype == "float64" else _to_float32(outside)
                return ops.where(is_outlier, replacement, inliers)
            case op.PiecewiseLinear(slope, _, kernel):
                bins = self._make_einsum_layer(
                    "bins", "kbi,kir->kbir", slope.shape[1:], "hard_tanh", "kir"
                )
                bins.trainable = False
                embedding = self._make_einsum_layer(
                    "embedding", "kbir,kiro->kbo", kernel.shape[-1:]
                )
                return embedding(bins(x[:, :, : slope.shape[1]]))
            case op.CategoryEmbedding(kernel, column_count):
                member_count, category_count, width = kernel.shape
                codes = ops.round(x[0, :, -column_count:] - op.FIRST_CODE)
                codes = ops.cast(ops.clip(codes, -1, category_count), "int32")
                indicators = ops.sum(ops.one_hot(codes, category_count, dtype="float32"), axis=1)
                name = self._allocate_name("categories")
                shape = member_count, width
                layer = layers.EinsumDense("bl,klo->bko", shape, name=name, **_LAYER_OPTIONS)
                return ops.transpose(layer(indicators), (1, 0, 2))
            case op.Multiply(name, factor):
                name = self._allocate_name(name)
                return layers.EinsumDense("bt,t->bt", len(factor), name=name, **_LAYER_OPTIONS)(x)
        raise NotImplementedError(type(operation).__name__)

    def _make_einsum_layer(
        self, name: str, equation: str, shape: tuple[int, ...], *options: str
    ) -> Any:
        return layers.EinsumDense(
            equation, (None, *shape), *options, name=self._allocate_name(name), **_LAYER_OPTIONS
        )

    def _apply_rescaling(
        self, x: Any, scale: np.ndarray, offset: np.ndarray, name: str, dtype: str
    ) -> Any:
        if (scale == 1).all() and not offset.any():
            return x
        # Rescaling rounds lists to float32, but preserves the dtype of arrays.
        arguments = (scale, offset) if dtype == "float64" else (scale.tolist(), offset.tolist())
        return layers.Rescaling(*arguments, name=self._allocate_name(name), dtype=dtype)(x)


def _choose_dtype(mean: np.ndarray, scale: np.ndarray | float) -> str:
    has_large_offset = (np.abs(mean) > _MAX_FLOAT32_OFFSET * scale) & (scale > 0)
    return "float64" if has_large_offset.any() else "float32"


def _to_float32(bounds: np.ndarray) -> Any:
    float32_max = np.finfo(np.float32).max
    values = np.asarray(bounds.clip(-float32_max, float32_max), np.float32)
    return values if values.ndim else float(values)
