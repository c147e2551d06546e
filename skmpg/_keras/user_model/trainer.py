"""Build a user model with scikeras, and train it in one compiled function."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from sklearn.base import clone

from skmpg._base.losses import AbsoluteError
from skmpg._base.parameters import Settings
from skmpg._fit.backend import AVERAGING_LAG
from skmpg._fit.batches import BatchLoader, get_block_steps, normalize_weights
from skmpg._fit.problem import Problem
from skmpg._keras.compilation import CompiledFunction, get_compiled_function
from skmpg._keras.user_model import model_checks
from skmpg._keras.user_model.cache_key import compute_cache_key
from skmpg._keras.user_model.model_checks import MAX_CAUSE_LENGTH, WORKAROUND_HINT
from skmpg._keras.user_model.network import ModelSpec, UserNetwork
from skmpg._keras.user_model.scikeras_bridge import as_wrapper, build_network
from skmpg._model.network import Network
from skmpg._model.state import Checkpoint

Arrays = list[np.ndarray]


class UserModel:
    """A user model, built and validated for the shapes of ``X`` and ``y``."""

    def __init__(self, settings: Settings, X: np.ndarray, y: np.ndarray) -> None:
        self.build = partial(build_network, as_wrapper(settings.model), X, y, settings.seed)
        self.model, network = self.build()
        model_checks.check_model(self.model, network, y.size // len(y))
        # A later set_params must not modify the spec of this network.
        source = settings.model if callable(settings.model) else clone(settings.model)
        spec = ModelSpec(source, X.shape[1], y.shape[1:], settings.seed)
        self.network = UserNetwork(network, spec)
        self.builtin_loss = model_checks.get_builtin_loss(self.model)
        compiled_loss = str(self.model.get_compile_config()["loss"])
        self.loss_name = self.builtin_loss.name if self.builtin_loss else compiled_loss
        self.target_scaling = model_checks.choose_target_scaling(self.model)
        self.metric_keys: dict[str, str] = {}  # Compiled metric name -> history key.
        for name, metric in model_checks.get_compiled_metrics(self.model).items():
            is_mae = isinstance(model_checks.as_builtin_loss(metric), AbsoluteError)
            self.metric_keys[name] = "mae" if is_mae else "mse"

    def make_trainer(
        self,
        problem: Problem,
        network: Network,
        checkpoint: Checkpoint | None,
        rng: np.random.Generator,
    ) -> "UserTrainer":
        return UserTrainer(self, problem, network, checkpoint, rng)


class UserTrainer:
    """A ``Trainer`` whose snapshot is the values of the model's variables."""

    def __init__(
        self,
        user_model: UserModel,
        problem: Problem,
        network: Network,
        checkpoint: Checkpoint | None,
        rng: np.random.Generator,
    ) -> None:
        self.user_model = user_model
        self._problem = problem
        self._rng = rng
        self.loss = user_model.builtin_loss
        # Any other loss is computed in the original units of the target.
        self.loss_degree = self.loss.degree if self.loss else 0

        split = problem.split
        keras_model = user_model.network.model
        self._train_rows = np.flatnonzero(split.is_train[0])
        self._validation_rows = np.flatnonzero(split.is_validation[0])
        batch_size = problem.config.get_batch_size(len(self._train_rows))
        input_count = keras_model.input_shape[1]
        self.steps_per_epoch = ceil(len(self._train_rows) / batch_size)
        masks = np.vstack([split.is_train, split.is_validation])
        sample_weight = normalize_weights(problem.data.weight, masks).sum(axis=0)
        labels = np.hstack([problem.y, sample_weight[:, None]], dtype=np.float32)
        self._loader = BatchLoader(
            problem.features, labels, slice(-1, None), input_count, batch_size
        )

        self._weights = self._average = self.make_snapshot(network)
        if _get_shapes(self._weights) != _get_shapes(keras_model.variables):
            raise ValueError(
                "`model` builds weights whose shapes differ from the fitted weights. Set "
                "warm_start=False, or clone the estimator, to fit from scratch."
            )
        optimizer = user_model.model.optimizer
        with tf.device("/CPU:0"):
            optimizer.build(keras_model.trainable_variables)
        self._slots = _read_variables(optimizer.variables)
        self.step_count = 0
        # A scheduled learning rate is not a variable, and a MultiOptimizer has no learning rate.
        rate_variable = getattr(optimizer, "learning_rate", None)
        self._rate_indices = [
            index for index, variable in enumerate(optimizer.variables) if variable is rate_variable
        ]
        self.learning_rate = (
            float(self._slots[self._rate_indices[0]]) if self._rate_indices else None
        )
        self._optimizer_name = re.sub(r"_\d*", "", optimizer.name).lower()
        if checkpoint is not None and checkpoint.optimizer == self._optimizer_name:
            self._restore_checkpoint(checkpoint)

        key = compute_cache_key(user_model.model, keras_model)
        shape = batch_size, input_count, problem.y.shape[1]
        with _wrap_compilation_errors(TypeError, NotImplementedError, AttributeError):
            self._run_steps = get_compiled_function(
                key and (key, shape, keras.config.floatx()),
                lambda: _compile_steps(user_model, *shape),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def train_epoch(self) -> np.ndarray:
        for index in self._rate_indices:
            self._slots[index] = np.array(self.learning_rate, self._slots[index].dtype)
        metrics = [self._run_batches(self._rng.permutation(self._train_rows), is_training=True)]
        if len(self._validation_rows):
            metrics.append(self.evaluate())
        return np.array(metrics)

    def evaluate(self) -> np.ndarray:
        return self._run_batches(self._validation_rows, is_training=False)

    def get_snapshot(self) -> Arrays:
        return self._average

    def load_snapshot(self, snapshot: Arrays) -> None:
        self._weights = self._average = snapshot

    def make_snapshot(self, network: Any) -> Arrays:
        return _read_variables(network.model.variables)

    def make_network(self, snapshot: Arrays) -> UserNetwork:
        for variable, array in zip(self.user_model.network.model.variables, snapshot, strict=True):
            variable.assign(array)
        return self.user_model.network

    def make_checkpoint(self) -> Checkpoint:
        slots = {"weights": self._weights, "optimizer": self._slots}
        indexed_slots = {
            name: {str(index): array for index, array in enumerate(arrays)}
            for name, arrays in slots.items()
        }
        return Checkpoint(self._optimizer_name, self.step_count, indexed_slots)

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        weights = list(checkpoint.slots["weights"].values())
        slots = list(checkpoint.slots["optimizer"].values())
        if _get_shapes(weights + slots) == _get_shapes(self._weights + self._slots):
            self._weights = weights
            self.step_count = checkpoint.step_count
            self._slots = [
                np.asarray(stored, current.dtype)
                for stored, current in zip(slots, self._slots, strict=True)
            ]

    def _run_batches(self, rows: np.ndarray, *, is_training: bool) -> np.ndarray:
        """Train or evaluate on ``rows``. Return the loss, MAE and MSE, as (3, targets)."""
        scaling = self._problem.target_scaling
        scale_and_offset = np.array([scaling.scale, scaling.offset], np.float32)
        averaging = self._problem.config.settings.weight_averaging
        step_count = ceil(len(rows) / self._loader.batch_size)
        variable_count = len(self._weights)
        total = np.zeros(())
        for block, block_steps in self._loader.iter_blocks(rows, step_count, repeats_rows=False):
            phase_steps = (block_steps, 0) if is_training else (0, block_steps)
            scalars = np.array([self.step_count, *phase_steps, averaging], np.float32)
            weights = self._weights if is_training else self._average
            state = *weights, *self._average, *self._slots
            with _wrap_compilation_errors(
                tf.errors.InvalidArgumentError, tf.errors.UnimplementedError
            ):
                sums, *new_state = self._run_steps(block, scalars, scale_and_offset, *state)
            total = total + sums
            if is_training:
                self._weights = new_state[:variable_count]
                self._average = new_state[variable_count : 2 * variable_count]
                self._slots = new_state[2 * variable_count :]
                self.step_count += block_steps
        return total[:3] / np.maximum(total[3], 1e-300)


def _compile_steps(
    user_model: UserModel, batch_size: int, input_count: int, target_count: int
) -> CompiledFunction:
    # The cached function outlives this fit, so it uses a separate instance of the model.
    model, network = user_model.build()
    optimizer = model.optimizer
    trainable_variables = network.trainable_variables
    builtin_loss = user_model.builtin_loss
    with tf.device("/CPU:0"):
        optimizer.build(trainable_variables)
    variables = network.variables
    variable_count = len(variables)

    def compute_loss(batch: Any, scale_and_offset: Any, is_training: bool) -> tuple[Any, Any]:
        """Return the loss to minimize, and the weighted sums of the metrics."""
        x, y, weight = tf.split(tf.transpose(batch), [input_count, target_count, 1], axis=1)
        row_count = tf.maximum(tf.reduce_sum(tf.sign(weight)), 1.0)
        is_missing = tf.math.is_nan(y)
        y = tf.where(is_missing, 1.0, y)
        weight = tf.where(is_missing, 0.0, weight)
        predicted = tf.cast(tf.reshape(model(x, training=is_training), y.shape), tf.float32)
        if builtin_loss:
            penalty = sum(tf.reduce_sum(tf.cast(value, tf.float32)) for value in model.losses)
            losses = builtin_loss.compute(keras.ops, y, predicted)
            objective = tf.reduce_sum(losses * weight) / (row_count * target_count) + penalty
            losses += penalty
        else:  # Any other loss may depend on the scale and offset of the target.
            y_true = y * scale_and_offset[0] + scale_and_offset[1]
            y_pred = predicted * scale_and_offset[0] + scale_and_offset[1]
            row_weight = weight[:, 0] * (batch_size / row_count)
            objective = tf.cast(model.compute_loss(x, y_true, y_pred, row_weight), tf.float32)
            losses = tf.math.divide_no_nan(objective * batch_size, tf.reduce_sum(row_weight))
        metrics = losses, tf.abs(predicted - y), tf.square(predicted - y), 1.0
        return objective, tf.stack([tf.reduce_sum(weight * metric, axis=0) for metric in metrics])

    def run_steps(block: Any, scalars: Any, scale_and_offset: Any, *state: Any) -> list[Any]:
        first_step, train_steps, validation_steps, averaging = tf.unstack(scalars)
        values = state[:variable_count] + state[2 * variable_count :]
        for variable, value in zip(variables + optimizer.variables, values, strict=True):
            variable.value.assign(value)

        def train_batch(index: Any, sums: Any, averages: list[Any]) -> tuple[Any, ...]:
            with tf.GradientTape() as tape:
                objective, batch_sums = compute_loss(block[index], scale_and_offset, True)
                objective = optimizer.scale_loss(objective)
            optimizer.apply(tape.gradient(objective, trainable_variables), trainable_variables)
            step = first_step + tf.cast(index + 1, tf.float32)
            average_decay = tf.minimum(averaging, step / (step + AVERAGING_LAG))
            averages = [
                variable.value + tf.cast(average_decay, variable.dtype) * (average - variable.value)
                if variable.trainable
                else variable.value.read_value()
                for variable, average in zip(variables, averages, strict=True)
            ]
            return index + 1, sums + batch_sums, averages

        def evaluate_batch(index: Any, sums: Any) -> tuple[Any, ...]:
            return index + 1, sums + compute_loss(block[index], scale_and_offset, False)[1]

        def run_loop(step_count: Any, body: Callable[..., Any], *initial_values: Any) -> Any:
            return tf.while_loop(
                lambda index, *_: tf.cast(index, tf.float32) < step_count,
                body,
                (0, *initial_values),
            )[1:]

        averages = list(state[variable_count : 2 * variable_count])
        sums, averages = run_loop(train_steps, train_batch, tf.zeros((4, target_count)), averages)
        (sums,) = run_loop(validation_steps, evaluate_batch, sums)
        weights = [variable.value.read_value() for variable in variables]
        slots = [variable.value.read_value() for variable in optimizer.variables]
        return [sums, *weights, *averages, *slots]

    block_steps = get_block_steps(input_count, batch_size)
    shapes = (block_steps, input_count + target_count + 1, batch_size), (4,), (2, target_count)
    specs = [tf.TensorSpec(shape, tf.float32) for shape in shapes]
    state_variables = 2 * variables + optimizer.variables
    specs += [tf.TensorSpec(variable.shape, variable.dtype) for variable in state_variables]
    return CompiledFunction(run_steps, specs)


def _get_shapes(arrays: list[Any]) -> list[tuple[int, ...]]:
    return [tuple(array.shape) for array in arrays]


def _read_variables(variables: list[keras.Variable]) -> Arrays:
    return [np.asarray(variable.numpy()) for variable in variables]


@contextmanager
def _wrap_compilation_errors(*error_types: type[Exception]) -> Iterator[None]:
    """Convert ``error_types``, raised if XLA cannot compile a layer or loss, to ValueError."""
    try:
        yield
    except error_types as error:
        cause = str(error).strip()[:MAX_CAUSE_LENGTH]
        raise ValueError(
            f"XLA cannot compile the model. {WORKAROUND_HINT} Cause: {cause}"
        ) from error
