"""One fit, from validated data to a fitted state."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from skmpg._base.arrays import drop_violated_bounds
from skmpg._base.parameters import Settings
from skmpg._base.scaler_signatures import find_scaler_signatures
from skmpg._base.validation import TrainingData, impute_targets, to_dense
from skmpg._fit.backend import Backend
from skmpg._fit.blend import blend_models, match_total, scale_outputs, select_held_out_rows
from skmpg._fit.config import FitConfig, make_config
from skmpg._fit.ensemble_trainer import EnsembleTrainer
from skmpg._fit.history import concatenate_histories
from skmpg._fit.initialization import initialize_model, resume_model
from skmpg._fit.link import fit_linear_model_and_link
from skmpg._fit.problem import Problem, encode_problem
from skmpg._fit.profile import measure_profile
from skmpg._fit.quality import compute_r2, measure_column_effects
from skmpg._fit.schema import infer_columns
from skmpg._fit.split import ValidationSplit, make_validation_split
from skmpg._fit.target_range import infer_bounds, warn_of_target_outliers
from skmpg._fit.training import TrainingResult, train_model
from skmpg._fit.warm_start import (
    InitialState,
    check_warm_start,
    compute_target_digest,
    get_initial_state,
    has_previous_rows,
    resolve_settings,
)
from skmpg._intervals.calibrate import calibrate_intervals, merge_warm_start_intervals
from skmpg._intervals.held_out import HeldOutRows
from skmpg._intervals.probes import ServedModel
from skmpg._model import operations as op
from skmpg._model.importance import ImportanceBasis, compute_feature_quantiles
from skmpg._model.model import Model
from skmpg._model.network import Network
from skmpg._model.predictor import Predictor
from skmpg._model.state import FitState, WarmStartState

# If the latest rows differ from all before them, no epoch predicts them and the best epoch is
# arbitrary. The refit still needs about this many steps to learn that difference.
_MIN_REFIT_STEPS = 150

_HeldOut = tuple[HeldOutRows, np.ndarray]  # The rows, and their predictions in the target's units.


@dataclass(frozen=True)
class _Run:
    problem: Problem
    model: Model
    result: TrainingResult
    loss_name: str


def fit(
    settings: Settings, declared: TrainingData, previous: FitState | None, backend: Backend
) -> FitState:
    """Fit from scratch, or resume from ``previous``, which is not modified."""
    settings.loss.check_targets(declared.y[declared.weight > 0])
    if previous:
        check_warm_start(settings, declared, previous)
        settings = resolve_settings(settings, previous)
    initial = get_initial_state(previous)
    data = declared if settings.is_chunk else infer_columns(declared)
    config = make_config(settings, data, previous)
    split, is_unseen = _split_rows(data, config, previous)

    train = _train_ensemble if settings.model is None else _train_user_model
    validated = served = train(data, split, config, initial, backend)
    if split.time is not None:
        refit_split, refit_config = _configure_refit(data, validated, initial)
        learning_rates = validated.result.learning_rates
        served = train(data, refit_split, refit_config, initial, backend, learning_rates)
    held_out = _predict_held_out_rows(validated) if split.has_validation else None
    model, intervals = _calibrate(data, validated, served, held_out, previous, is_unseen)
    unseen = held_out if is_unseen else None

    predictor = model.lower(settings.dropout)
    _warn_of_fit_problems(data, validated, predictor)
    previous_history = previous.history if previous else {}
    row_count = len(data.y) - data.validation_count  # Without the rows of X_val.
    return FitState(
        predictor=predictor,
        intervals=intervals,
        oob_score=_score_held_out_rows(validated, unseen, predictor),
        history=concatenate_histories(previous_history, validated.result.history),
        validation_indices=[np.flatnonzero(mask[:row_count]) for mask in split.is_validation],
        best_epoch=validated.result.best_epoch,
        loss_name=validated.loss_name,
        is_target_1d=previous.is_target_1d if previous else data.is_target_1d,
        columns=declared.columns,
        profile=measure_profile(declared, data.columns, previous.profile if previous else None),
        importance=_measure_importance(validated, served, unseen, previous),
        monotonic_cst=data.monotonic_cst,
        warm_start=_make_warm_start_state(declared, served, model, previous, is_unseen),
    )


def _split_rows(
    data: TrainingData, config: FitConfig, previous: FitState | None
) -> tuple[ValidationSplit, bool]:
    """Return the split, and whether no member has trained on the rows that it validates on."""
    if previous is None:
        return make_validation_split(data, config, None, None), True
    digest = previous.resumable.target_digest
    indices = previous.validation_indices
    is_extended = has_previous_rows(data, previous)
    old_count = digest[0] if digest else 0
    has_same_rows = is_extended and old_count == len(data.y)
    reused = indices if has_same_rows and len(indices[0]) else None
    split = make_validation_split(data, config, previous.resumable.model, reused)
    is_unseen = is_extended and all(
        np.isin(np.flatnonzero(mask[:old_count]), rows).all()
        for mask, rows in zip(split.is_validation, indices, strict=True)
    )
    return split, is_unseen or data.validation_count > 0


def _train_ensemble(
    data: TrainingData,
    split: ValidationSplit,
    config: FitConfig,
    initial: InitialState,
    backend: Backend,
    learning_rates: Sequence[float | None] = (),
) -> _Run:
    """Encode the inputs, fit the linear model, train the built-in networks, and blend the two."""
    rng = _make_rng(config, initial)
    problem, linear = fit_linear_model_and_link(data, split, config, initial)
    if initial.model:
        model = resume_model(problem, initial.model)
    else:
        model = initialize_model(problem, linear, rng)

    def make_predictor(network: Network) -> Predictor:
        blended, _ = blend_models(problem, replace(model, network=network), linear)
        return match_total(problem, data, blended).lower(config.settings.dropout)

    with EnsembleTrainer(problem, model, initial.checkpoint, rng, backend) as trainer:
        result = train_model(
            problem, model, trainer, initial, make_predictor, backend, learning_rates
        )
    model, weights = blend_models(problem, replace(model, network=result.network), linear)
    checkpoint = result.checkpoint
    if checkpoint and (weights < 1).any():
        slots = dict(checkpoint.slots)
        slots |= {name: scale_outputs(slots[name], weights) for name in ("weights", "average")}
        result = replace(result, checkpoint=replace(checkpoint, slots=slots))
    is_converged = result.is_converged or not weights.any()
    model = match_total(problem, data, model)
    return _Run(problem, model, replace(result, is_converged=is_converged), problem.loss.name)


def _train_user_model(
    data: TrainingData,
    split: ValidationSplit,
    config: FitConfig,
    initial: InitialState,
    backend: Backend,
    learning_rates: Sequence[float | None] = (),
) -> _Run:
    """Build the network of the ``model`` parameter, encode the inputs, and train it."""
    meta_rows = split.train_rows[:1000]  # scikeras computes its `meta` from these rows.
    X = to_dense(data.X[meta_rows])
    y = impute_targets(data.y[meta_rows])
    user_model = backend.build_user_model(config.settings, X, y[:, 0] if data.is_target_1d else y)
    problem = encode_problem(data, split, config, initial, user_model.target_scaling)
    network = initial.model.network if initial.model else user_model.network
    model = Model(
        problem.encoder,
        problem.target_scaling,
        network,
        linear=None,
        is_fallback=split.is_fallback,
        has_log_link=False,
    )

    def make_predictor(network: Network) -> Predictor:
        return replace(model, network=network).lower(config.settings.dropout)

    rng = _make_rng(config, initial)
    with user_model.make_trainer(problem, network, initial.checkpoint, rng) as trainer:
        result = train_model(
            problem, model, trainer, initial, make_predictor, backend, learning_rates
        )
    return _Run(problem, replace(model, network=result.network), result, user_model.loss_name)


def _make_rng(config: FitConfig, initial: InitialState) -> np.random.Generator:
    return np.random.default_rng([config.settings.seed, 1 + initial.epoch_count])


def _configure_refit(
    data: TrainingData, run: _Run, initial: InitialState
) -> tuple[ValidationSplit, FitConfig]:
    """After a temporal split, a refit includes the latest rows and runs to the best epoch."""
    config = run.problem.config
    min_epochs = min(ceil(_MIN_REFIT_STEPS / run.result.steps_per_epoch), config.settings.epochs)
    epochs = max(run.result.best_epoch + 1 - initial.epoch_count, min_epochs)
    settings = replace(
        config.settings, epochs=epochs, early_stopping=False, callbacks=[], verbose=0
    )
    split = run.problem.split.include_latest_rows(data.trainable_rows)
    return split, replace(config, settings=settings)


def _predict_held_out_rows(run: _Run) -> _HeldOut:
    problem, model = run.problem, run.model
    rows = select_held_out_rows(problem, ~model.is_fallback)
    linked = rows.predict(lambda member: model.select_members(member).lower_members())
    return rows, problem.target_scaling(problem.loss.to_mean(linked))


def _score_held_out_rows(run: _Run, held_out: _HeldOut | None, predictor: Predictor) -> float:
    if held_out is None:
        return np.nan
    rows, predicted = held_out
    bounded = predictor.bounds(predicted) if predictor.bounds else predicted
    scale = run.problem.target_scaling.invert
    return compute_r2(scale(run.problem.data.y[rows.indices]), scale(bounded), rows.weight)


def _measure_importance(
    validated: _Run, served: _Run, held_out: _HeldOut | None, previous: FitState | None
) -> ImportanceBasis:
    """Without ``held_out``, a warm start keeps the effects that the previous fit measured."""
    old = previous.importance if previous and previous.resumable.model else None
    attribution = served.model.encoder.attribution
    effects = old.held_out if old and old.attribution.shape == attribution.shape else None
    if held_out is not None:
        effects = measure_column_effects(validated.problem, validated.model, *held_out)
    quantiles = compute_feature_quantiles(served.problem.sample, old.quantiles if old else None)
    return ImportanceBasis(quantiles, attribution, effects)


def _calibrate(
    data: TrainingData,
    validated: _Run,
    served: _Run,
    held_out: _HeldOut | None,
    previous: FitState | None,
    is_unseen: bool,
) -> tuple[Model, object]:
    """Return the served model with its bounds, and its intervals."""
    problem, model = validated.problem, served.model
    y = data.y[data.weight > 0]
    bounds = np.array([[-np.inf], [np.inf]]).repeat(y.shape[1], axis=1)
    intervals = None
    if previous and previous.predictor.bounds:
        bounds = np.array([previous.predictor.bounds.low, previous.predictor.bounds.high])
        bounds = drop_violated_bounds(bounds, y)
    if held_out is not None:
        rows, predicted = held_out
        interval_bounds = infer_bounds(y, data.y[rows.indices], predicted)
        bounds = bounds if previous else interval_bounds
        final = served.problem
        served_model = ServedModel(
            model,
            data,
            final.features,
            final.sample_rows,
            final.sample,
            final.monotonic_cst,
            final.loss,
        )
        if is_unseen:
            is_temporal = problem.split.time is not None
            intervals = calibrate_intervals(
                validated.model, rows, predicted, served_model, interval_bounds, is_temporal
            )
        if previous and previous.intervals:
            intervals = merge_warm_start_intervals(previous, intervals, served_model)
    if problem.config.is_full_model and np.isfinite(bounds).any():
        model = replace(model, bounds=op.Clip(*bounds))
    return model, intervals


def _make_warm_start_state(
    declared: TrainingData, served: _Run, model: Model, previous: FitState | None, is_unseen: bool
) -> WarmStartState:
    config, split = served.problem.config, served.problem.split
    if previous:
        signatures = previous.resumable.scaler_signatures
    else:
        signatures = find_scaler_signatures(declared)
    is_resumable = is_unseen and split.has_validation and not declared.validation_count
    return WarmStartState(
        model=model,
        checkpoint=served.result.checkpoint,
        has_log_link=model.has_log_link,
        embedding_size=config.embedding_size,
        batch_size=config.get_batch_size(len(split.train_rows)),
        validation_fraction=config.validation_fraction,
        rescale=(config.settings.rescale_inputs, config.settings.rescale_target),
        seed=config.settings.seed,
        target_digest=compute_target_digest(declared.y) if is_resumable else None,
        scaler_signatures=signatures,
    )


def _warn_of_fit_problems(data: TrainingData, run: _Run, predictor: Predictor) -> None:
    config = run.problem.config
    loss = config.settings.loss
    if config.is_full_model and not (
        loss.is_robust or loss.has_log_link or config.settings.is_chunk
    ):
        warn_of_target_outliers(data, predictor)
    if not run.result.is_converged:
        warnings.warn(
            f"The loss was still falling after epochs={config.settings.epochs}. The best "
            "epoch so far is kept; raise epochs to train further.",
            ConvergenceWarning,
            stacklevel=5,
        )
