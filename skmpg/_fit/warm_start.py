"""Build and validate the state that ``warm_start`` and ``partial_fit`` resume from."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from skmpg._base.losses import MULTIPLICATIVE, Auto, SquaredError
from skmpg._base.parameters import Settings
from skmpg._base.scaler_signatures import check_same_scaler
from skmpg._base.schema import Schema
from skmpg._base.validation import TrainingData
from skmpg._model import operations as op
from skmpg._model.encoder import FeatureType, InputEncoder
from skmpg._model.model import Model
from skmpg._model.network import DenseNetwork
from skmpg._model.state import Checkpoint, FitState

_HINT = "Set warm_start=False and call fit, or clone the estimator, to fit from scratch."


@dataclass(frozen=True)
class InitialState:
    """What a training run takes over from an earlier fit. By default, nothing."""

    model: Model | None = None
    frozen_model: op.Operations = ()  # New members add to it, if there is no `model` to resume.
    target_scaling: op.Rescale | None = None
    checkpoint: Checkpoint | None = None
    epoch_count: int = 0
    best_epoch: int = -1


def get_initial_state(previous: FitState | None) -> InitialState:
    if previous is None:
        return InitialState()
    state, predictor = previous.resumable, previous.predictor
    frozen: op.Operations = ()
    if state.model is None:
        encoder = _select_inputs(predictor.encoder, sparse.eye_array(predictor.input_count).tocsr())
        frozen = (*encoder, *predictor.body)
        if state.has_log_link:
            frozen += (op.Log(),)
    return InitialState(
        model=state.model,
        frozen_model=frozen,
        target_scaling=predictor.target_scaling,
        checkpoint=state.checkpoint,
        epoch_count=len(previous.history["loss"]),
        best_epoch=previous.best_epoch,
    )


def resolve_settings(settings: Settings, previous: FitState) -> Settings:
    """Return the settings with the seed, and for ``"auto"`` the loss, of the previous fit."""
    if isinstance(settings.loss, Auto):
        loss = MULTIPLICATIVE if previous.resumable.has_log_link else SquaredError()
        settings = replace(settings, loss=loss)
    return replace(settings, seed=previous.resumable.seed)


def check_warm_start(settings: Settings, data: TrainingData, previous: FitState) -> None:
    """Raise ValueError if the fitted model does not match these settings or this data."""
    state = previous.resumable
    target_count = previous.predictor.target_count
    if data.y.shape[1] != target_count:
        raise ValueError(
            f"y has {data.y.shape[1]} targets, but the fitted model has {target_count}. {_HINT}"
        )
    y = data.y[data.weight > 0]
    if isinstance(settings.loss, Auto) and state.has_log_link and np.mean(y < 0) > 0.02:
        raise ValueError(
            "y has many negative values, but loss='auto' chose a model that can only predict "
            f"positive ones. {_HINT}"
        )
    if state.scaler_signatures is not None and not settings.is_chunk:
        check_same_scaler(state.scaler_signatures, data)

    constraints = (
        None if signs is None else signs.tolist()
        for signs in (data.monotonic_cst, previous.monotonic_cst)
    )
    comparisons: dict[str, Any] = {
        "rescale": ((settings.rescale_inputs, settings.rescale_target), state.rescale),
        "model": (settings.model is not None, previous.predictor.calls_keras),
        "monotonic_cst": tuple(constraints),
        "loss": (resolve_settings(settings, previous).loss.has_log_link, state.has_log_link),
    }
    network = state.model.network if state.model else None
    if isinstance(network, DenseNetwork):
        for name, requested, fitted in [
            ("hidden_layer_sizes", settings.hidden_layer_sizes, network.hidden_layer_sizes),
            ("embedding_size", settings.embedding_size, state.embedding_size),
            ("n_networks", settings.n_networks, network.member_count),
            ("activation", settings.get_activations(len(network.activations)), network.activations),
        ]:
            if requested is not None:
                comparisons[name] = requested, fitted
    for name, (requested, fitted) in comparisons.items():
        if requested != fitted:
            raise ValueError(f"A warm start cannot resume after this change of {name}. {_HINT}")


def compute_target_digest(y: np.ndarray) -> tuple[int, str]:
    return len(y), hashlib.sha256(np.ascontiguousarray(y).tobytes()).hexdigest()


def has_previous_rows(data: TrainingData, previous: FitState) -> bool:
    """Return whether the data begins with the rows of the previous fit, in their order."""
    digest = previous.resumable.target_digest
    return digest is not None and digest == compute_target_digest(data.y[: digest[0]])


def add_new_categories(fitted: FitState, columns: Schema, input_count: int) -> FitState:
    """Widen a fit for the categories that a pipeline has added. No prediction changes.

    ``columns`` are the fitted ones, each with its new categories after its old outputs.
    """
    state = fitted.resumable
    old_count = fitted.predictor.input_count
    source = np.zeros(input_count, int)  # The old index of each input, or -1.
    sibling = source - 1  # For a new category, an old input of the same column.
    for old, new in zip(fitted.columns, columns, strict=False):
        source[new.outputs[len(old.outputs) :]] = -1
        sibling[new.categories] = old.categories[0] if len(old.categories) else -1
    source[source == 0] = np.arange(old_count)
    selection = sparse.csr_array(sparse.eye_array(old_count + 1, old_count, format="csr")[source])
    sibling = np.where(source < 0, sibling, source)

    constraints = fitted.monotonic_cst
    if constraints is not None:
        constraints = np.append(constraints, np.int8(0))[source]
    model, checkpoint = state.model, state.checkpoint
    if model is not None:
        encoder, constraints = _widen_encoder(
            model.encoder, selection, sibling, columns, constraints
        )
        model = replace(model, encoder=encoder)
        if state.embedding_size == 0 or encoder.groups is None:
            model = _add_indicators(model, selection, columns)
            checkpoint = None
    predictor = fitted.predictor
    is_used = np.append(predictor.is_used, False)[source]
    predictor = replace(
        predictor, encoder=_select_inputs(predictor.encoder, selection), is_used=is_used
    )
    intervals = fitted.intervals and fitted.intervals.select_inputs(selection, fitted.predictor)
    profile = fitted.profile
    if profile:
        profile = profile.reorder_inputs(np.where(source < 0, old_count, source))
    return replace(
        fitted,
        predictor=predictor,
        intervals=intervals,
        columns=columns,
        profile=profile,
        monotonic_cst=constraints,
        warm_start=replace(state, model=model, checkpoint=checkpoint),
    )


def _select_inputs(operations: op.Operations, selection: sparse.csr_array) -> op.Operations:
    """Return ``operations`` for inputs that ``selection`` maps to the old ones."""
    first, *others = operations
    if isinstance(first, op.Concatenate):
        branches = tuple(_select_inputs(branch, selection) for branch in first.branches)
        return replace(first, branches=branches), *others
    if isinstance(first, op.Project):
        return op.Project(selection @ first.matrix), *others
    return op.Project(selection), *operations


def _widen_encoder(
    encoder: InputEncoder,
    selection: sparse.csr_array,
    sibling: np.ndarray,
    columns: Schema,
    constraints: np.ndarray | None,
) -> tuple[InputEncoder, np.ndarray | None]:
    projection = selection if encoder.projection is None else selection @ encoder.projection
    is_new = np.diff(selection.indptr) == 0
    groups = encoder.groups
    if groups is not None:
        groups = replace(
            groups,
            group=np.append(groups.group, -1)[sibling].astype(np.int32),
            baseline=selection @ groups.baseline,
            support=(selection @ groups.support).astype(np.float32),
            entity_role=np.append(groups.entity_role, np.int8(0))[sibling],
        )
    for column in columns:
        if column.ranks is None or constraints is None:
            continue
        has_rank = ~np.isnan(column.ranks)
        inputs = column.categories[has_rank]
        ranks = column.ranks[has_rank]
        is_old = ~is_new[inputs]
        old = projection[inputs[is_old]]
        signs = constraints[inputs[is_old]]
        if signs.any() and np.ptp(signs) == 0:
            constraints[inputs] = signs[0]
        if signs.any() and old.nnz:  # New ranks are interpolated into the old ones' feature.
            known = np.sort(ranks[is_old])
            values = np.interp(ranks, known, np.sort(old.sum(axis=1)))
            values = values + ranks - ranks.clip(known[0], known[-1])
            indices = inputs, np.full(len(inputs), old.indices[0])
            projection += sparse.csr_array((values * is_new[inputs], indices), projection.shape)
    frozen = encoder.frozen_model and _select_inputs(encoder.frozen_model, selection)
    return replace(encoder, projection=projection, groups=groups, frozen_model=frozen), constraints


def _add_indicators(model: Model, selection: sparse.csr_array, columns: Schema) -> Model:
    """Without target encodings, each new category becomes a feature whose weights are zero."""
    encoder, network = model.encoder, model.network
    assert isinstance(network, DenseNetwork) and encoder.projection is not None
    is_new = np.zeros(selection.shape[0], bool)
    for column in columns:
        is_new[column.categories] = column.column_type == "categorical"
    is_new &= (np.diff(selection.indptr) == 0) & (abs(encoder.projection).sum(axis=1) == 0)
    count = int(is_new.sum())
    first = len(encoder.factor)
    indicators = sparse.eye_array(len(is_new), format="csc")[:, is_new]
    logarithms = encoder.logarithms
    if logarithms:
        logarithms = op.Asinh(*(np.pad(array, (0, count)) for array in vars(logarithms).values()))
    encoder = replace(
        encoder,
        projection=sparse.hstack([encoder.projection, indicators], format="csr"),
        logarithms=logarithms,
        offset=np.pad(encoder.offset, (0, count)),
        factor=np.pad(encoder.factor, (0, count), constant_values=1),
        feature_types=np.insert(encoder.feature_types, first, [FeatureType.INDICATOR] * count),
    )
    name = f"{network.layer_names[0]}/kernel"
    weights = network.weights | {name: np.pad(network.weights[name], [(0, 0), (0, count), (0, 0)])}
    network_columns = np.append(network.columns, first + np.arange(count))
    linear = model.linear
    if linear is not None:  # The offsets of a frozen model come after the new features.
        linear = replace(linear, columns=linear.columns + count * (linear.columns >= first))
    limits = network.limits
    if limits is not None:
        limits = np.hstack([limits, np.tile([[-np.inf], [np.inf]], count)])
    network = replace(network, columns=network_columns, weights=weights, limits=limits)
    return replace(model, encoder=encoder, network=network, linear=linear)
