"""Train the built-in members, as two fixed halves that share no state.

Each half has its own shuffling and runs the same compiled function, so one thread and two give
the same result.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import ceil
from threading import Event
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from skmpg._base.activations import ACTIVATIONS
from skmpg._base.arrays import subsample_indices
from skmpg._base.losses import Loss, SquaredError, SquaredOrTweedie, Tweedie
from skmpg._base.threads import get_thread_limit
from skmpg._fit.architecture import Architecture, apply_layers, compute_errors, round_width
from skmpg._fit.backend import Backend
from skmpg._fit.batches import BatchLoader, allocate_aligned_array, normalize_weights
from skmpg._fit.encoding import SparseFeatures
from skmpg._fit.initialization import (
    compute_learning_rates,
    compute_weight_bounds,
    get_input_sources,
)
from skmpg._fit.problem import Problem
from skmpg._model import operations as op
from skmpg._model.model import Model
from skmpg._model.network import DenseNetwork
from skmpg._model.state import Checkpoint

SLOT_NAMES = "weights", "momentum", "velocity", "average"

_MIN_EPOCH_STEPS = 4  # On a small dataset, `patience` epochs must still be enough steps.
_MAX_VALIDATION_ELEMENTS = 2**23  # For each member. More rows are subsampled.
_NUMPY = SimpleNamespace(**vars(np), stop_gradient=np.asarray)


@dataclass
class _Worker:
    rng: np.random.Generator
    rows: np.ndarray
    loader: BatchLoader
    state: np.ndarray  # (slots, buffer)
    running_loss: np.ndarray
    constants: np.ndarray  # (4, buffer): the rates, the decay and the bounds.
    validation: tuple[np.ndarray, tuple[np.ndarray, ...]] | None  # The inputs, and the labels.


class EnsembleTrainer:
    """A ``Trainer`` whose snapshot is (workers, buffer)."""

    def __init__(
        self,
        problem: Problem,
        model: Model,
        checkpoint: Checkpoint | None,
        rng: np.random.Generator,
        backend: Backend,
    ) -> None:
        network = model.network
        assert isinstance(network, DenseNetwork)
        self._problem = problem
        self._network = network
        self._is_fallback = model.is_fallback
        settings = problem.config.settings
        sources = get_input_sources(network)
        self._input_count = len(sources)
        self._bounds = compute_weight_bounds(network, problem.monotonic_cst[sources])
        architecture = _make_architecture(problem, network, bool(self._bounds))
        self._architecture = architecture
        self._run_steps = backend.compile_steps(architecture)
        self._input_table = _make_input_table(network, architecture.input_width)
        self._gate_index = self._input_table[3].astype(int)
        quantile_scale = (
            network.output_scale if network.quantile_scale is None else network.quantile_scale
        )
        self._scales = np.array([network.output_scale, quantile_scale], np.float32)[..., None]

        self.learning_rate: float | None = settings.learning_rate
        self.loss_degree = 1 if architecture.is_full_model else settings.loss.degree
        self.loss: Loss | None = settings.loss
        self.step_count = 0
        snapshot = self.make_snapshot(network)
        state = np.zeros((len(SLOT_NAMES), *snapshot.shape), np.float32)
        state[0] = state[3] = snapshot
        if checkpoint is not None and checkpoint.optimizer == architecture.optimizer:
            self.step_count = checkpoint.step_count
            for name, weights in checkpoint.slots.items():
                state[SLOT_NAMES.index(name)] = self._flatten(weights)

        self._workers = self._make_workers(model, state, rng)
        row_count = max(len(worker.rows) for worker in self._workers)
        self._repeats_rows = settings.optimizer == "auto"
        self.steps_per_epoch = ceil(row_count / architecture.batch_size)
        if self._repeats_rows and settings.batch_size is None:
            self.steps_per_epoch = max(self.steps_per_epoch, _MIN_EPOCH_STEPS)
        self._best_fallback: tuple[float, np.ndarray | None] = np.inf, None
        self._is_cancelled = Event()
        is_parallel = len(self._workers) > 1 and get_thread_limit() > 1
        self._pool = ThreadPoolExecutor(1) if is_parallel else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._is_cancelled.set()
        if self._pool is not None:
            self._pool.shutdown()

    def train_epoch(self) -> np.ndarray:
        def train_worker(worker: _Worker) -> np.ndarray:
            phases = [self._train_worker(worker)]
            if worker.validation:
                phases.append(self._validate_worker(worker))
            return np.array(phases)

        metrics = self._compute_metrics(train_worker)
        self.step_count += self.steps_per_epoch
        if len(metrics) > 1 and self._is_fallback.any():  # Their best epoch is tracked separately.
            loss = metrics[1, 0, self._is_fallback].mean()
            if loss < self._best_fallback[0]:
                self._best_fallback = loss, self._workers[-1].state[3].copy()
        return metrics[:, :, ~self._is_fallback].mean(axis=2)

    def evaluate(self) -> np.ndarray:
        return self._compute_metrics(self._validate_worker)[:, ~self._is_fallback].mean(axis=1)

    def get_snapshot(self) -> np.ndarray:
        return np.array([worker.state[3] for worker in self._workers])

    def load_snapshot(self, snapshot: np.ndarray) -> None:
        for worker, weights in zip(self._workers, snapshot, strict=True):
            worker.state = np.array([weights, *worker.state[1:3], weights])

    def make_snapshot(self, network: DenseNetwork) -> np.ndarray:
        return self._flatten(network.weights | {"gate": np.ones(())})

    def make_network(self, snapshot: np.ndarray) -> DenseNetwork:
        weights = self._architecture.unflatten_weights(snapshot, self._input_count)
        _, fallback_snapshot = self._best_fallback
        if fallback_snapshot is not None:  # It holds the members of the last worker.
            best = self._architecture.unflatten_weights(fallback_snapshot[None], self._input_count)
            for name, array in weights.items():
                array[self._is_fallback] = best[name][self._is_fallback[-len(best[name]) :]]
        for name in self._bounds.keys() & weights.keys():  # A callback may have set them.
            weights[name] = weights[name].clip(*self._bounds[name]).astype(np.float32)
        if "gate" in weights:
            gate = weights.pop("gate")[:, self._gate_index[: self._input_count]]
            weights[f"{self._network.layer_names[0]}/kernel"] *= gate
        return replace(self._network, weights=weights)

    def make_checkpoint(self) -> Checkpoint:
        state = np.stack([worker.state for worker in self._workers], axis=1)
        slots = {
            name: self._architecture.unflatten_weights(flat, self._input_count)
            for name, flat in zip(SLOT_NAMES, state, strict=True)
            if flat.any()
        }
        return Checkpoint(self._architecture.optimizer, self.step_count, slots)

    def _flatten(self, weights: dict[str, np.ndarray], fill: float = 0.0) -> np.ndarray:
        count = self._network.member_count
        return self._architecture.flatten_weights(weights, count, self._input_count, fill)

    def _make_workers(
        self, model: Model, state: np.ndarray, rng: np.random.Generator
    ) -> list[_Worker]:
        problem, architecture, network = self._problem, self._architecture, self._network
        lower_bounds = {name: low for name, (low, _) in self._bounds.items()}
        upper_bounds = {name: high for name, (_, high) in self._bounds.items()}
        rates, decay = compute_learning_rates(problem, network)
        constants = [
            self._flatten(rates),
            self._flatten(decay),
            self._flatten(lower_bounds, -np.inf),
            self._flatten(upper_bounds, np.inf),
        ]
        features = problem.features
        if isinstance(features, SparseFeatures):
            features = replace(
                features, operations=(*features.operations, op.Take(network.columns))
            )
        elif len(network.columns) < features.shape[1]:
            features = features.take(network.columns, axis=1)

        row_count, target_count = problem.y.shape
        offsets = np.zeros((network.member_count, row_count, target_count), np.float32)
        if model.linear is not None:
            offsets[:] = op.run_in_chunks(model.linear.lower(), problem.features, 2048)
        weights = normalize_weights(problem.data.weight, problem.split.is_train)
        weight_columns = slice(target_count, target_count + architecture.member_count)
        workers = []
        for index, worker_rng in enumerate(rng.spawn(state.shape[1])):
            members = np.arange(architecture.member_count) + index * architecture.member_count
            labels = np.hstack([problem.y, weights[members].T, *offsets[members]], dtype=np.float32)
            aligned = allocate_aligned_array((len(constants), state.shape[2]))
            aligned[:] = [values[index] for values in constants]
            loader = BatchLoader(
                features, labels, weight_columns, architecture.input_width, architecture.batch_size
            )
            worker = _Worker(
                rng=worker_rng,
                rows=np.flatnonzero(weights[members].any(axis=0)),
                loader=loader,
                state=state[:, index].copy(),
                running_loss=np.ones((architecture.member_count, target_count), np.float32),
                constants=aligned,
                validation=self._encode_validation_rows(members, offsets),
            )
            workers.append(worker)
        return workers

    def _encode_validation_rows(
        self, members: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]] | None:
        problem = self._problem
        if not problem.split.has_validation:
            return None
        max_count = _MAX_VALIDATION_ELEMENTS // max(self._input_count, 64) + 1
        masks = problem.split.is_validation[members]
        parts = [subsample_indices(np.flatnonzero(mask), max_count) for mask in masks]
        rows = np.array([np.resize(part, max(map(len, parts))) for part in parts])
        is_real = np.arange(rows.shape[1]) < np.array([[len(part)] for part in parts])
        weight = normalize_weights(problem.data.weight[rows], is_real)[:, :, None]
        labels = problem.y[rows], weight, offsets[members[:, None], rows]
        distinct = rows[:1] if (rows == rows[0]).all() else rows
        inputs = [
            op.run(self._network.lower_inputs(), problem.features[part].astype(float))
            for part in distinct
        ]
        return _transpose_values(np.array(inputs)), tuple(map(_transpose_values, labels))

    def _compute_metrics(self, sum_metrics: Callable[[_Worker], np.ndarray]) -> np.ndarray:
        """Return the means of the sums that each worker gives, as (..., 3, members, targets)."""
        first, *others = self._workers
        if self._pool is None:
            parts = [sum_metrics(worker) for worker in self._workers]
        else:
            future = self._pool.submit(sum_metrics, *others)
            parts = [sum_metrics(first), future.result()]
        sums = np.concatenate(parts, axis=-2, dtype=float)
        return sums[..., :3, :, :] / np.maximum(sums[..., 3:, :, :], 1e-300)

    def _train_worker(self, worker: _Worker) -> np.ndarray:
        settings = self._problem.config.settings
        batch_size = self._architecture.batch_size
        if self._repeats_rows:
            step_count = self.steps_per_epoch
            pass_count = ceil(step_count * batch_size / len(worker.rows))
        else:
            step_count = ceil(len(worker.rows) / batch_size)
            pass_count = 1
        order = np.concatenate([worker.rng.permutation(worker.rows) for _ in range(pass_count)])
        blocks = worker.loader.iter_blocks(order, step_count, repeats_rows=self._repeats_rows)
        step = self.step_count
        total = np.zeros(())
        for block, block_steps in blocks:
            if self._is_cancelled.is_set():
                break
            scalars = [
                step,
                block_steps,
                self.learning_rate,
                settings.weight_averaging,
                settings.dropout,
                settings.loss.parameter,
                worker.rng.integers(2**24),
            ]
            worker.state, worker.running_loss, sums = self._run_steps(
                block,
                worker.constants,
                worker.state,
                worker.running_loss,
                np.array(scalars, np.float32),
                self._input_table,
                self._scales,
            )
            step += block_steps
            total = total + sums
            if not np.isfinite(sums[0]).all():  # Training has diverged.
                break
        return total

    def _validate_worker(self, worker: _Worker) -> np.ndarray:
        assert worker.validation is not None
        architecture = self._architecture
        inputs, labels = worker.validation
        weights = architecture.split_buffer(worker.state[3])
        kernel = weights[f"{architecture.layer_names[0]}/kernel"][..., : self._input_count]

        def apply_activation(index: int, x: np.ndarray) -> np.ndarray:
            return ACTIVATIONS[architecture.activations[index]](x)

        with np.errstate(all="ignore"):  # The history reports a divergence.
            if "gate" in weights:
                gate = weights["gate"].take(self._gate_index[: self._input_count], axis=2)
                kernel = kernel * gate
            outputs = apply_layers(architecture, weights, kernel @ inputs, apply_activation)
            errors = compute_errors(
                _NUMPY, architecture, self._problem.loss, outputs, labels, self._scales
            )
            return errors.sum_metrics(_NUMPY)


def _make_architecture(
    problem: Problem, network: DenseNetwork, is_constrained: bool
) -> Architecture:
    config = problem.config
    loss = type(problem.loss)
    is_full_model = network.bins is not None
    if is_full_model and loss in (SquaredError, Tweedie):
        loss = SquaredOrTweedie  # The losses that "auto" chooses between share a compilation.
    worker_count = 2 if network.member_count % 2 == 0 else 1
    return Architecture(
        member_count=network.member_count // worker_count,
        batch_size=config.get_batch_size(int(problem.split.is_train.sum(axis=1).max())),
        input_width=round_width(len(get_input_sources(network)), is_full_model),
        hidden_layer_sizes=network.hidden_layer_sizes,
        activations=network.activations,
        target_count=problem.y.shape[1],
        is_full_model=is_full_model,
        loss=loss,
        optimizer=config.optimizer,
        has_dropout=config.settings.dropout > 0,
        is_constrained=is_constrained,
    )


def _make_input_table(network: DenseNetwork, width: int) -> np.ndarray:
    """Return for each input of the first layer its block column, center, slope, gate and type."""
    table = np.zeros((5, width), np.float32)
    column, center, slope, gate, is_bin = table  # Views of its rows.
    bins = network.bins
    bin_count = len(bins.columns) if bins else 0
    direct = slice(bin_count, bin_count + len(network.columns))
    column[direct] = np.arange(len(network.columns))
    slope[direct] = 1
    gate[:] = np.arange(width)
    if bins is not None:
        column[:bin_count] = network.columns.searchsorted(bins.columns)
        center[:bin_count] = bins.center
        slope[:bin_count] = bins.slope
        gate[:bin_count] = bins.columns.searchsorted(bins.columns)  # One gate for each feature.
        is_bin[:bin_count] = 1
    return table


def _transpose_values(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values.mT, np.float32)
