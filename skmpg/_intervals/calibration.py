"""A fixed-size summary of held-out errors, from which any quantile of any row follows.

A quantile is the prediction plus the row's scale times a quantile of the standardized residuals.
The scale differs below and above the center, so intervals can be asymmetric. It is then widened
for out-of-distribution rows.

The formulas use only NumPy's element-wise functions and ``run``, so ONNX export can trace them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from skmpg._base.validation import Matrix
from skmpg._model import operations as op
from skmpg._model.predictor import Predictor

Run = Callable[[op.Operations, Any], Any]

_MAX_STEPS = 10  # The distance at which the widening stops, so that an outlier keeps a usable one.
_DISAGREEMENT_FACTOR = 1.5  # Members share their data and so understate the error.
_MIN_PREDICTION, _MAX_LOG_WIDENING = 1e-30, 3.0


def make_segment_sum(segments: np.ndarray, slopes: np.ndarray) -> op.Operations:
    """Return operations that sum ``slopes`` times the distance along each segment.

    ``segments`` has three rows: the column, the start and the end.
    """
    if not len(slopes):
        segments, slopes = np.zeros((3, 1)), np.zeros((1, slopes.shape[1]))
    columns, start, end = segments
    shift = op.Standardize("start", start, np.sign(end - start) * 1.0)
    clip = op.Clip(np.zeros(len(start)), np.abs(end - start) * 1.0)
    return (
        op.Take(columns.astype(int)),
        shift,
        clip,
        op.Dense("sum", slopes, np.zeros(slopes.shape[1])),
    )


@dataclass(frozen=True)
class OutOfDistribution:
    """The variance, on the link's scale, that an out-of-distribution row adds."""

    known: sparse.csr_array  # (inputs, columns). Its product with a row is 1 for a seen category.
    known_offset: np.ndarray  # What a scaler adds to that product.
    category_std: np.ndarray  # (columns, targets): the error that an unseen category adds.
    columns: np.ndarray  # The continuous features.
    limits: np.ndarray  # (2, columns): their training range.
    step: np.ndarray  # (columns,): the unit of the distance beyond that range.
    step_variance: np.ndarray  # (columns, targets)
    members: op.Operations  # From features to each member's output, or () for one member.
    member_weights: np.ndarray  # (members, 1, 1)
    reference_disagreement: np.ndarray  # The variance among the members that most rows stay within.
    base_variance: np.ndarray  # Of the drift after a temporal split.

    def compute_variance(self, run: Run, X: Any, features: Any) -> Any:
        unseen, distance = self._operations
        variance = self.base_variance + run(distance, features)
        if self.known.shape[1]:  # One entity may be named in several columns, so errors add.
            variance = variance + np.square(run(unseen, X))
        if self.members:
            excess = np.maximum(
                self.compute_disagreement(run, features) - self.reference_disagreement, 0
            )
            variance = variance + _DISAGREEMENT_FACTOR**2 * excess
        return variance

    def compute_disagreement(self, run: Run, features: Any) -> Any:
        outputs, average = run(self.members, features), (op.AverageMembers(),)
        deviations = outputs - run(average, outputs * self.member_weights)
        return run(average, np.square(deviations) * self.member_weights)

    @cached_property
    def _operations(self) -> tuple[op.Operations, ...]:
        zeros = np.zeros(self.category_std.shape[1])
        unseen = (
            op.Project(self.known),
            op.Rescale("is_unseen", -np.ones_like(self.known_offset), 1 + self.known_offset),
            op.Clip(np.array(0.0), np.array(1.0)),
            op.Dense("sum", self.category_std, zeros),
        )
        columns, step = np.tile(self.columns, 2), np.tile(self.step, 2)
        start = self.limits.ravel()
        end = start + _MAX_STEPS * np.append(-self.step, self.step)
        segments = np.array([columns, start, end])
        slopes = np.tile(self.step_variance, (2, 1)) / step[:, None]
        return unseen, make_segment_sum(segments, slopes)


@dataclass(frozen=True)
class Calibration:
    row_count: int
    spread: op.Operations  # From features to each target's center, lower scale and upper scale.
    log_scale: op.Operations  # From features to a correction of those scales.
    log_scale_by_prediction: op.Operations  # The same, from the prediction on the link's scale.
    log_scale_limits: np.ndarray  # (2, targets)
    variance_power: float  # 0, or under a log link the power of the mean that the variance follows.
    scores: np.ndarray  # (levels, targets): the quantiles of the standardized residuals.
    residual_std: np.ndarray  # On the link's scale.
    out_of_distribution: OutOfDistribution
    bounds: np.ndarray  # (2, targets), in the target's units.
    target_range: np.ndarray | None
    is_bounded_by_range: bool = False

    def predict_quantiles(
        self, predictor: Predictor, X: Matrix, levels: np.ndarray, extra_std: np.ndarray
    ) -> np.ndarray:
        """Return (levels, rows, targets). ``extra_std`` is each row's added error, scaled."""

        def predict_rows(inputs: Matrix, rows: slice) -> np.ndarray:
            chunks, end = [], 0
            for features, predicted in predictor.iter_chunks(inputs):
                chunk = slice(end, end + len(features))
                end = chunk.stop
                arguments = features.clip(-1e100, 1e100), predicted, levels, extra_std[rows][chunk]
                scaling = predictor.target_scaling
                chunks.append(self.compute_quantiles(op.run, scaling, inputs[chunk], *arguments))
            return np.concatenate(chunks, axis=1)

        return np.concatenate(predictor.map_rows(predict_rows, X), axis=1)

    def compute_quantiles(
        self,
        run: Run,
        target_scaling: op.Rescale,
        X: Any,
        features: Any,
        predicted: Any,
        levels: np.ndarray,
        extra_std: Any = 0.0,
    ) -> Any:
        stored_levels = get_stored_levels(self.row_count, len(self.scores))
        scores = np.array([np.interp(levels, stored_levels, s) for s in self.scores.T]).T[:, None]
        linked, unit = predicted, 1.0
        if self.variance_power:
            predicted = np.maximum(predicted, _MIN_PREDICTION)
            linked, unit = np.log(predicted), predicted ** (self.variance_power / 2)
            extra_std = np.log1p(extra_std / predicted)
        spread = run(self.spread, features)
        targets = np.arange(self.scores.shape[1])
        center, lower, upper = (
            run((op.Take(targets + n * len(targets)),), spread) for n in range(3)
        )
        log_scale = run(self.log_scale, features) + run(self.log_scale_by_prediction, linked)
        scale = np.exp(_clip(log_scale, self.log_scale_limits))
        errors = center + scale * (lower * scores.clip(max=0) + upper * scores.clip(min=0))
        values = predicted + unit * errors

        variance = self.out_of_distribution.compute_variance(run, X, features)
        variance = variance + np.square(extra_std)
        widening = np.sqrt(np.square(self.residual_std) + variance) - self.residual_std
        normal_quantiles = ndtri(levels)[:, None, None]
        if self.variance_power:
            factor = np.exp(normal_quantiles * np.minimum(widening, _MAX_LOG_WIDENING))
            values = np.where(values > 0, values * factor, values)
        else:
            values = values + normal_quantiles * widening
        return _clip(run((target_scaling,), values), self.bounds)

    def select_inputs(self, selection: sparse.csr_array, predictor: Predictor) -> Self:
        """Return this for inputs that ``selection`` maps to the old ones."""
        known = selection @ self.out_of_distribution.known
        return replace(self, out_of_distribution=replace(self.out_of_distribution, known=known))


def get_stored_levels(row_count: int, count: int) -> np.ndarray:
    """Return ``count`` quantile levels for ``row_count`` errors, densest at the ends."""
    ranks = 1 + (row_count - 1) * (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    # A new error is equally likely to fall in each of the n + 1 intervals around n others.
    return ranks / (row_count + 1)


def _clip(values: Any, limits: np.ndarray) -> Any:
    return np.minimum(np.maximum(values, limits[0]), limits[1])
