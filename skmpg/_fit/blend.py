"""Weigh the trained members against the linear model, and match the total of the target."""

from dataclasses import replace

import numpy as np

from skmpg._base.arrays import invert_scale, winsorize
from skmpg._base.validation import TrainingData, impute_targets
from skmpg._fit.linear import LinearFit
from skmpg._fit.problem import Problem
from skmpg._intervals.held_out import HeldOutRows
from skmpg._model.model import Model
from skmpg._model.network import DenseNetwork, Weights

_HEAVY_TAIL = 5  # In 90% quantiles of the distance from the median.
_TOLERANCE = 0.25  # In standard errors. A smaller gain over the linear model may be noise.
_WEIGHTS = np.linspace(0, 1, 21)  # The loss is flat enough near its minimum for steps of 5%.


def select_held_out_rows(problem: Problem, members: np.ndarray) -> HeldOutRows:
    split = problem.split
    is_held_out = split.is_validation & members[:, None]
    return HeldOutRows.select(
        is_held_out, problem.features, problem.y, problem.data.weight, split.group
    )


def blend_models(
    problem: Problem, model: Model, linear: LinearFit | None
) -> tuple[Model, np.ndarray]:
    """Return the blend, and the weight of the networks in it, as (members, 1, targets)."""
    weights = np.ones((model.network.member_count, 1, problem.y.shape[1]))
    is_validated = problem.split.has_validation and problem.config.settings.early_stopping
    if linear is None or model.linear is None or not is_validated:
        return model, weights
    network = model.network
    assert isinstance(network, DenseNetwork)
    alternative = linear.model
    for members in filter(np.any, (~model.is_fallback, model.is_fallback)):
        rows = select_held_out_rows(problem, members)
        start = rows.predict(lambda member: alternative.select_members(member).lower())
        end = rows.predict(lambda member: model.select_members(member).lower_members())
        blends = problem.loss.to_mean(start + _WEIGHTS[:, None, None] * (end - start))
        losses = problem.loss.compute(np, rows.y, blends)
        losses = np.nan_to_num(losses, posinf=1e100).clip(max=1e100)
        # One member has a higher error than the served average, which favors the linear model.
        # To compensate, the linear model's weight is squared.
        weights[members] = 1 - np.square(1 - _WEIGHTS[_select_weight(losses, rows.weight)])
    blended = replace(
        alternative,
        kernel=alternative.kernel + weights * (model.linear.kernel - alternative.kernel),
        bias=alternative.bias + weights * (model.linear.bias - alternative.bias),
    )
    network = replace(network, weights=scale_outputs(network.weights, weights))
    return replace(model, network=network, linear=blended), weights


def _select_weight(losses: np.ndarray, row_weight: np.ndarray) -> np.ndarray:
    """Return for each target the first index into (weights, rows, targets) that is nearly best."""
    best = (row_weight @ losses).argmin(axis=0)
    excess = losses - np.take_along_axis(losses, best[None, None], axis=0)
    standard_error = np.sqrt(np.square(row_weight) @ np.square(excess))
    return (row_weight @ excess <= _TOLERANCE * standard_error).argmax(axis=0)


def scale_outputs(weights: Weights, factor: np.ndarray) -> Weights:
    """Return ``weights`` with each target's output multiplied by ``factor``."""
    scaled = {name: weights[name].copy() for name in ("output/kernel", "output/bias")}
    for array in scaled.values():
        array[..., : factor.shape[-1]] *= factor
    return weights | scaled


def match_total(problem: Problem, data: TrainingData, model: Model) -> Model:
    """Return the model whose weighted total on the training rows equals that of the target.

    A network that stops early has not matched the mean, the quantile outputs pull it towards the
    median, and a gamma or Tweedie fit does not match it even at its optimum.
    """
    loss = problem.loss
    if problem.config.settings.is_chunk or not (
        loss.has_log_link or _has_heavy_tails(problem, model)
    ):
        return model
    network = model.network
    assert isinstance(network, DenseNetwork)
    rows = data.trainable_rows
    y = data.y[rows]
    X = data.X if len(rows) == len(data.y) else data.X[rows]
    weight = data.weight[rows, None] * ~np.isnan(y)
    weight *= invert_scale(weight.sum(axis=0))
    actual = np.nansum(weight * y, axis=0)
    predicted = np.nansum(weight * model.lower().predict(X), axis=0)
    shift = (actual - predicted) * invert_scale(model.target_scaling.scale)
    if loss.has_log_link:
        ratio = actual * invert_scale(predicted)
        shift = np.log(np.where(ratio > 0, ratio, 1))
    if model.linear is not None:
        return replace(model, linear=replace(model.linear, bias=model.linear.bias + shift))
    bias = network.weights["output/bias"].copy()
    bias[..., : len(shift)] += shift
    return replace(model, network=replace(network, weights=network.weights | {"output/bias": bias}))


def _has_heavy_tails(problem: Problem, model: Model) -> bool:
    """Return whether the mean may be far from the median. If not, a pass over X is saved."""
    y = impute_targets(problem.y[problem.split.train_rows])
    estimates_mean = model.linear is not None and not problem.loss.is_robust
    return estimates_mean and bool((y != winsorize(y, _HEAVY_TAIL)).any())
