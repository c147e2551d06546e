"""Choose for ``loss="auto"`` whether effects add or multiply, by the linear models' errors."""

from dataclasses import replace

import numpy as np
from scipy.stats import skew

from skmpg._base.arrays import invert_scale
from skmpg._base.losses import MULTIPLICATIVE, Auto, Loss, SquaredError
from skmpg._base.validation import TrainingData, impute_targets
from skmpg._fit.config import FitConfig
from skmpg._fit.linear import LinearFit, fit_linear_model
from skmpg._fit.problem import Problem, encode_problem
from skmpg._fit.split import ValidationSplit
from skmpg._fit.warm_start import InitialState

# These two only skip the second linear fit where it would not be selected.
_MIN_SKEWNESS = 0.5
_MAX_NEGATIVE_FRACTION = 0.02
# The squared error decides, since users score by it. It gives small targets little weight, so the
# deviance is a factor too: halving it offsets a 15% higher squared error.
_DEVIANCE_WEIGHT = 0.2
_MAX_LOSS_RATIO = 1.1  # Networks compensate for much of what an additive linear model lacks.


def fit_linear_model_and_link(
    data: TrainingData, split: ValidationSplit, config: FitConfig, initial: InitialState
) -> tuple[Problem, LinearFit | None]:
    """Return the problem under the selected loss, and its linear fit if the model has a new one."""
    settings = config.settings

    def encode_with_loss(loss: Loss) -> Problem:
        chosen = replace(config, settings=replace(settings, loss=loss))
        return encode_problem(data, split, chosen, initial)

    is_auto = isinstance(settings.loss, Auto)
    problem = encode_with_loss(SquaredError() if is_auto else settings.loss)
    if initial.target_scaling or settings.is_chunk or not config.is_full_model:
        return problem, None
    linear = fit_linear_model(problem)
    if not (
        is_auto and settings.rescale_target and _may_be_multiplicative(data.y[split.train_rows])
    ):
        return problem, linear

    log_problem = encode_with_loss(MULTIPLICATIVE)
    with np.errstate(all="ignore"):  # A candidate that overflows has NaN losses, and is rejected.
        log_linear = fit_linear_model(log_problem)
        ratio = _compute_score(log_problem, log_linear) / _compute_score(problem, linear)
    return (log_problem, log_linear) if ratio < _MAX_LOSS_RATIO else (problem, linear)


def _may_be_multiplicative(y: np.ndarray) -> bool:
    y = impute_targets(y)
    unit = (y - y.min(axis=0)) * invert_scale(np.ptp(y, axis=0))
    if not unit.any(axis=0).all() or (np.mean(y < 0, axis=0) > _MAX_NEGATIVE_FRACTION).any():
        return False
    return bool((skew(unit) > _MIN_SKEWNESS).all() and (y.mean(axis=0) > 0).all())


def _compute_score(problem: Problem, linear: LinearFit) -> float:
    """Return the left-out squared error, times a power of the deviance."""
    y = problem.data.y[problem.sample_rows].clip(0)
    weight = problem.data.weight[problem.sample_rows]
    predicted = problem.target_scaling(problem.loss.to_mean(linear.left_out))
    unit = impute_targets(y).mean(axis=0)
    # An additive model can go below zero, where the deviance is undefined.
    floor = np.min(np.where(y > 0, y, np.inf), axis=0) / 2
    predicted = predicted.clip(floor)

    def compute_mean_loss(loss: Loss) -> float:
        row_losses = np.nansum(loss.compute(np, y / unit, predicted / unit), axis=1)
        return float(np.average(row_losses, weights=weight))

    squared_error = compute_mean_loss(SquaredError())
    deviance = compute_mean_loss(MULTIPLICATIVE)
    return float(squared_error * deviance**_DEVIANCE_WEIGHT)
