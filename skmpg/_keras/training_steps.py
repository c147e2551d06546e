"""The compiled function that runs a block of training steps for the built-in networks.

All state is passed as arguments, so fits and threads can share it. Counts are floats, because XLA
treats an integer argument that is used as an index as a constant and recompiles for each value.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from skmpg._fit.architecture import Architecture, apply_layers, compute_errors
from skmpg._fit.backend import AVERAGING_LAG, FULL_MODEL_AVERAGING_LAG
from skmpg._fit.batches import get_block_steps
from skmpg._keras.compilation import CompiledFunction, get_compiled_function
from skmpg._model.network import SOFT_CLIP_LIMIT

# TensorFlow functions under their NumPy names, for functions that take an `xp` namespace.
_TF_OPS = SimpleNamespace(
    **{name: getattr(tf, name) for name in ("abs", "exp", "maximum", "minimum", "reshape")},
    **{name: getattr(tf, name) for name in ("square", "stack", "stop_gradient", "where")},
    clip=lambda x, low, high: tf.minimum(tf.maximum(x, low), high),
    isnan=tf.math.is_nan,
    log=tf.math.log,
    power=tf.pow,
    sum=tf.reduce_sum,
)

# Both losses are in units of the quantile scale.
_MEAN_LOSS_WEIGHT = 0.105
_PINBALL_WEIGHT = 1.225
_BETA_1, _BETA_2 = 0.9, 0.92
_WARMUP_STEPS = 20
_DECAY_STEPS = 400  # The learning rate decays as 1 / sqrt(1 + step / _DECAY_STEPS).
_MIN_RATE_FACTOR = 0.15  # Lower bound of the decay, so that incremental training keeps learning.
# The quintic that moves singular values toward 1 fastest (Jordan et al., "Muon", 2024).
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_MUON_STEP = 0.8


def compile_steps(architecture: Architecture) -> Callable[..., list[np.ndarray]]:
    """Return the compiled ``_run_steps`` for ``architecture``, from the cache if possible."""
    parameter_count = sum(map(prod, architecture.shapes.values()))
    block_steps = get_block_steps(architecture.input_width, architecture.batch_size)
    shapes = [
        (
            block_steps,
            architecture.input_width + architecture.label_width,
            architecture.batch_size,
        ),  # block
        (4, parameter_count),  # constants
        (4, parameter_count),  # state
        (architecture.member_count, architecture.target_count),  # running_loss
        (7,),  # scalars
        (5, architecture.input_width),  # input_table
        (2, architecture.target_count, 1),  # scales
    ]
    specs = [tf.TensorSpec(shape, tf.float32) for shape in shapes]
    run_steps = partial(_run_steps, architecture)
    return get_compiled_function(architecture, lambda: CompiledFunction(run_steps, specs))


def _run_steps(
    architecture: Architecture,
    block: tf.Tensor,
    constants: tf.Tensor,
    state: tf.Tensor,
    running_loss: tf.Tensor,
    scalars: tf.Tensor,
    input_table: tf.Tensor,
    scales: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """Train on the batches in ``block``. Return the state, the running loss and the metric sums."""
    first_step, step_count, base_rate, averaging, dropout, loss_parameter, seed = tf.unstack(
        scalars
    )
    relative_rate, weight_decay, lower_bound, upper_bound = tf.unstack(constants)
    columns, center, slope, gate_index, is_bin = tf.unstack(input_table)
    columns = tf.cast(columns, tf.int32)
    gate_index = tf.cast(gate_index, tf.int32)
    loss = architecture.loss(loss_parameter)
    scales = tf.unstack(scales)
    member_count = architecture.member_count
    target_count = architecture.target_count

    def compute_outputs(
        weights: dict[str, tf.Tensor], inputs: tf.Tensor, batch_index: tf.Tensor
    ) -> tf.Tensor:
        kernel = weights[f"{architecture.layer_names[0]}/kernel"]
        if architecture.is_full_model:
            x = (tf.gather(inputs, columns) - center[:, None]) * slope[:, None]
            soft_clipped = x * tf.math.rsqrt(1 + tf.square(x) / SOFT_CLIP_LIMIT**2)
            inputs = tf.where(is_bin[:, None] > 0, _TF_OPS.clip(x, -1.0, 1.0), soft_clipped)
            gate = tf.transpose(tf.gather(tf.transpose(weights["gate"][:, 0]), gate_index))
            kernel *= gate[:, None]

        def apply_activation(layer_index: int, x: tf.Tensor) -> tf.Tensor:
            x = keras.activations.get(architecture.activations[layer_index])(x)
            if not architecture.has_dropout:
                return x
            layer_count = len(architecture.activations)
            dropout_seed = [tf.cast(seed, tf.int32), batch_index * layer_count + layer_index]
            return tf.nn.experimental.stateless_dropout(x, dropout, dropout_seed)

        projected = tf.reshape(kernel, (-1, architecture.input_width)) @ inputs
        projected = tf.reshape(projected, (member_count, -1, architecture.batch_size))
        return apply_layers(architecture, weights, projected, apply_activation, _multiply_kernel)

    def run_step(batch_index: tf.Tensor, *loop_variables: tf.Tensor) -> tuple[tf.Tensor, ...]:
        flat_weights, momentum, velocity, average, running_loss, sums = loop_variables
        inputs, y, sample_weight, offset = tf.split(
            block[batch_index], [architecture.input_width, target_count, member_count, -1]
        )
        labels = y, sample_weight[:, None], tf.reshape(offset, (member_count, target_count, -1))
        row_counts = tf.maximum(tf.reduce_sum(tf.sign(sample_weight), axis=1, keepdims=True), 1.0)
        weights = _split_buffer(architecture, flat_weights)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            outputs = compute_outputs(weights, inputs, batch_index)
            errors = compute_errors(_TF_OPS, architecture, loss, outputs, labels, scales)
            objective = tf.reduce_sum(errors.weight * errors.loss, axis=2) / row_counts
            if architecture.is_full_model:
                quantile_scale = scales[1][:, 0]
                if loss.is_quadratic:
                    # Dividing by the square root of the running loss keeps this term balanced
                    # against the pinball loss at any noise level.
                    scaled_loss = tf.stop_gradient(objective) * (0.35 / quantile_scale) ** 2
                    running_loss += 0.1 * (scaled_loss - running_loss)
                    objective *= 0.35 / quantile_scale * tf.math.rsqrt(running_loss + 1e-8)
                else:
                    objective *= 4
                pinball = tf.reduce_sum(errors.weight * errors.pinball, axis=2) / row_counts
                objective = _MEAN_LOSS_WEIGHT * objective + _PINBALL_WEIGHT * pinball
                objective /= quantile_scale
            objective = tf.reduce_sum(objective) / target_count
        gradient = _join_buffer(architecture, tape.gradient(objective, weights))

        step = first_step + tf.cast(batch_index + 1, tf.float32)
        update, momentum, velocity = _compute_update(
            architecture, gradient, momentum, velocity, step, is_bin
        )
        learning_rate = base_rate
        if architecture.optimizer in ("auto", "muon"):
            schedule = tf.maximum(tf.math.rsqrt(1 + step / _DECAY_STEPS), _MIN_RATE_FACTOR)
            learning_rate *= tf.minimum(step / _WARMUP_STEPS, 1.0) * schedule
        flat_weights -= learning_rate * (relative_rate * update + weight_decay * flat_weights)
        if architecture.is_constrained:
            flat_weights = _TF_OPS.clip(flat_weights, lower_bound, upper_bound)
        lag = FULL_MODEL_AVERAGING_LAG if architecture.is_full_model else AVERAGING_LAG
        average_decay = tf.minimum(averaging, step / (step + lag))
        average = flat_weights + average_decay * (average - flat_weights)
        batch_index += 1
        sums += errors.sum_metrics(_TF_OPS)
        return batch_index, flat_weights, momentum, velocity, average, running_loss, sums

    initial_values = 0, *tf.unstack(state), running_loss, tf.zeros((4, member_count, target_count))
    _, *slots, running_loss, sums = tf.while_loop(
        lambda index, *_: tf.cast(index, tf.float32) < step_count, run_step, initial_values
    )
    return tf.stack(slots), running_loss, sums


@tf.custom_gradient
def _multiply_kernel(kernel: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, Any]:
    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # XLA's fast matrix product cannot read its left operand transposed. The minimum changes
        # no value, but keeps the transposition from being folded into the product.
        transposed = tf.minimum(tf.linalg.matrix_transpose(kernel), 1e38)
        return tf.matmul(upstream, x, transpose_b=True), transposed @ upstream

    return kernel @ x, compute_gradients


def _compute_update(
    architecture: Architecture, gradient: Any, momentum: Any, velocity: Any, step: Any, is_bin: Any
) -> tuple[tf.Tensor, ...]:
    """Return the update, momentum and velocity. SGD, Adam and RMSprop use Keras's defaults."""
    if architecture.optimizer == "sgd":
        return gradient, momentum, velocity
    beta_2 = {"adam": 0.999, "rmsprop": 0.9}.get(architecture.optimizer, _BETA_2)
    velocity += (1 - beta_2) * (tf.square(gradient) - velocity)
    if architecture.optimizer == "rmsprop":
        return gradient * tf.math.rsqrt(velocity + 1e-7), momentum, velocity
    momentum += (1 - _BETA_1) * (gradient - momentum)
    correction = tf.sqrt(1 - beta_2**step) / (1 - _BETA_1**step)
    if architecture.optimizer == "adam":
        return correction * momentum / (tf.sqrt(velocity) + 1e-7), momentum, velocity
    update = correction * momentum * tf.math.rsqrt(velocity + 1e-18)
    if architecture.optimizer == "muon":
        parts = _split_buffer(architecture, update)
        nesterov = _split_buffer(architecture, momentum + (1 - _BETA_1) * (gradient - momentum))
        first_kernel, *hidden_kernels = (f"{name}/kernel" for name in architecture.layer_names[:-1])
        max_dimension = tf.maximum(tf.reduce_sum(is_bin), float(architecture.hidden_layer_sizes[0]))
        orthogonal = _orthogonalize(
            nesterov[first_kernel] * is_bin, _MUON_STEP * tf.sqrt(max_dimension)
        )
        parts[first_kernel] = tf.where(is_bin > 0, orthogonal, parts[first_kernel])
        for name in hidden_kernels:
            scale = _MUON_STEP * max(architecture.shapes[name][1:]) ** 0.5
            parts[name] = _orthogonalize(nesterov[name], scale)
        update = _join_buffer(architecture, parts)
    return update, momentum, velocity


def _orthogonalize(x: tf.Tensor, scale: Any) -> tf.Tensor:
    """Return each member's matrix with its singular values moved to about ``scale``."""
    gram = tf.matmul(x, x, transpose_b=True)
    identity = tf.eye(x.shape[1])
    norm = tf.reduce_sum(gram * identity, axis=(1, 2), keepdims=True) + 1e-30
    gram /= norm
    factor = None
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(3):  # More iterations did not lower the error.
        polynomial = linear * identity + cubic * gram
        polynomial += quintic * (gram @ gram)
        factor = polynomial if factor is None else polynomial @ factor
        gram = polynomial @ gram @ polynomial
    return (factor * (scale * tf.math.rsqrt(norm))) @ x


def _split_buffer(architecture: Architecture, flat_values: tf.Tensor) -> dict[str, tf.Tensor]:
    parts = tf.split(flat_values, list(map(prod, architecture.shapes.values())))
    return {
        name: tf.reshape(part, architecture.shapes[name])
        for name, part in zip(architecture.shapes, parts, strict=True)
    }


def _join_buffer(architecture: Architecture, parts: dict[str, tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(parts[name], [-1]) for name in architecture.shapes], axis=0)
