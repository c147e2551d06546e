"""Evaluate the intervals of models that were fitted in formats 1 to 3. No fit creates these.

A row's quantile is ``prediction + scale * quantile``, with a lookup table indexed by quantile
level and prediction bin. Levels within the point mass on a target bound get exactly that bound.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from skmpg._base.arrays import invert_scale
from skmpg._base.validation import Matrix
from skmpg._intervals.calibration import get_stored_levels
from skmpg._model import operations as op
from skmpg._model.predictor import Predictor


@dataclass(frozen=True)
class ScaleFeatures:
    predictions: np.ndarray
    inputs: np.ndarray
    moments: np.ndarray  # (2, columns): each one's mean and standard deviation.

    def __call__(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        inputs = features[:, self.inputs].clip(-1e6, 1e6)
        columns = np.hstack([predicted[:, self.predictions], inputs])
        standardized = op.apply_soft_clip((columns - self.moments[0]) / self.moments[1], 4.0)
        return np.hstack([standardized, np.abs(standardized)])


@dataclass(frozen=True)
class ClippedLinear:
    coef: np.ndarray
    intercept: np.ndarray
    limits: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features @ self.coef + self.intercept).clip(*self.limits)


@dataclass(frozen=True)
class ClippedTrend:
    """The change in a prediction if the linear model's inputs were not clipped."""

    limits: np.ndarray  # (2, features)
    slopes: np.ndarray  # (2, features, targets): below the limits, and above them.
    is_relative: bool  # Whether the slopes are those of the prediction's logarithm.

    def __call__(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        excess = (features - features.clip(*self.limits)).clip(-1e100, 1e100)
        change = excess.clip(max=0) @ self.slopes[0] + excess.clip(min=0) @ self.slopes[1]
        return change * predicted if self.is_relative else change


@dataclass(frozen=True)
class BinnedTable:
    knots: np.ndarray  # (bins, targets): increasing scaled predictions.
    table: np.ndarray  # (entries, bins, targets)

    def interpolate(self, predicted: np.ndarray, entry: np.ndarray) -> np.ndarray:
        """Read the table at fractional entries, which broadcast to (..., rows, targets)."""
        entry_count, bin_count, target_count = self.table.shape
        widths = np.maximum(np.diff(self.knots, axis=0), 1e-12)[:, None]
        position = ((predicted - self.knots[:-1, None]) / widths).clip(0, 1).sum(axis=0)
        bins, bin_weight = _split_position(position, bin_count)
        entries, entry_weight = _split_position(entry, entry_count)
        index = entries * self.knots.size + bins * target_count + np.arange(target_count)
        bin_stride = target_count if bin_count > 1 else 0
        below, above = (
            self.table.take(start) * (1 - bin_weight)
            + self.table.take(start + bin_stride) * bin_weight
            for start in (index, index + self.knots.size)
        )
        return below + entry_weight * (above - below)


@dataclass(frozen=True)
class Drift:
    variance: np.ndarray
    step_variance: np.ndarray
    center: np.ndarray


@dataclass(frozen=True)
class LegacyOutOfDistribution:
    known: sparse.csr_array  # Its product with a row is under `min_known` for an unseen category.
    min_known: np.ndarray
    category_variance: np.ndarray
    features: np.ndarray
    limits: np.ndarray
    step: np.ndarray
    step_variance: np.ndarray
    drift: Drift | None

    def compute_category_variance(self, X: Matrix) -> np.ndarray:
        is_unseen = op.Project(self.known)(X) < self.min_known
        return is_unseen @ self.category_variance

    def compute_widening(self, features: np.ndarray, variance: np.ndarray) -> np.ndarray:
        values = features[:, self.features]
        steps = (np.abs(values - values.clip(*self.limits)) / self.step).clip(max=1e6)
        drift = self.drift
        base = np.sqrt(drift.variance + steps @ drift.step_variance) if drift else 1.0
        return base + np.sqrt(variance + steps @ self.step_variance)


@dataclass(frozen=True)
class ResidualModel:
    row_count: int
    features: ScaleFeatures
    log_scale: ClippedLinear
    category_log_scale: op.CategoryEmbedding | None
    power: np.ndarray
    out_of_distribution: LegacyOutOfDistribution | None
    quantiles: BinnedTable
    bound_fractions: BinnedTable | None
    bounds: np.ndarray
    target_range: np.ndarray | None
    is_bounded_by_range: bool  # Formats 1 and 2 take their bounds from the range.
    extrapolation: ClippedTrend | None

    def predict_quantiles(
        self, predictor: Predictor, X: Matrix, levels: np.ndarray, extra_std: np.ndarray
    ) -> np.ndarray:
        variance = np.zeros((X.shape[0], 1))
        if self.out_of_distribution is not None:
            variance = self.out_of_distribution.compute_category_variance(X)
        floor, ceiling = self.bounds
        chunks = []
        start = 0
        for features, predicted in predictor.iter_chunks(X):
            rows = slice(start, start + len(features))
            start = rows.stop
            extra_variance = np.square(extra_std[rows])
            if self.extrapolation is not None:
                extra_variance += np.square(self.extrapolation(features, predicted))
            values, interior_levels = self._compute_chunk(
                features, predicted, levels, variance[rows], extra_variance
            )
            values = predictor.target_scaling(values).clip(floor, ceiling)
            values = np.where(interior_levels >= 1, ceiling, values)
            chunks.append(np.where(interior_levels <= 0, floor, values))
        return np.concatenate(chunks, axis=1)

    def select_inputs(
        self, selection: sparse.csr_array, predictor: Predictor
    ) -> "ShiftedIntervals":
        return ShiftedIntervals(self, predictor, selection)

    def _compute_chunk(
        self,
        features: np.ndarray,
        predicted: np.ndarray,
        levels: np.ndarray,
        variance: np.ndarray,
        extra_variance: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled quantiles, and the levels conditional on not being at a bound."""
        levels = levels[:, None, None]
        if self.bound_fractions is not None:
            entries = np.arange(2)[:, None, None]
            floor_mass, ceiling_mass = self.bound_fractions.interpolate(predicted, entries)
            levels = (levels - floor_mass) / np.maximum(1 - floor_mass - ceiling_mass, 1e-12)
        log_scale = self.log_scale(self.features(features, predicted))
        if self.category_log_scale:
            log_scale = log_scale + self.category_log_scale(features)[0]
        scale = np.exp(log_scale)
        unit = np.maximum(predicted, 1e-12) ** self.power

        def compute_errors(levels: np.ndarray) -> np.ndarray:
            entry = np.interp(levels, self._levels, np.arange(len(self._levels)))
            return scale * self.quantiles.interpolate(predicted, entry)

        errors = compute_errors(levels)
        if self.out_of_distribution is not None:
            low, median, high = compute_errors(np.array([0.16, 0.5, 0.84])[:, None, None])
            variance = variance + extra_variance * np.square(invert_scale(unit * (high - low) / 2))
            drift = self.out_of_distribution.drift
            center = drift.center if drift else median
            widening = self.out_of_distribution.compute_widening(features, variance)
            errors = center + (errors - center) * widening
        return predicted + errors * unit, levels

    @cached_property
    def _levels(self) -> np.ndarray:
        return get_stored_levels(self.row_count, len(self.quantiles.table))


@dataclass(frozen=True)
class ShiftedIntervals:
    """An older model's intervals, shifted by the change in its prediction after a warm start."""

    residual_model: ResidualModel
    predictor: Predictor
    selection: sparse.csr_array | None  # From the current inputs to those of `predictor`.

    @classmethod
    def wrap(cls, intervals: Any, predictor: Predictor) -> Self:
        return intervals if isinstance(intervals, cls) else cls(intervals, predictor, None)

    def __getattr__(self, name: str) -> Any:
        if name in ("row_count", "target_range", "is_bounded_by_range"):
            return getattr(self.residual_model, name)
        raise AttributeError(name)

    def predict_quantiles(
        self, predictor: Predictor, X: Matrix, levels: np.ndarray, extra_std: np.ndarray
    ) -> np.ndarray:
        old_X = X if self.selection is None else X @ self.selection
        values = self.residual_model.predict_quantiles(self.predictor, old_X, levels, extra_std)
        floor, ceiling = self.residual_model.bounds
        change = predictor.predict(X) - self.predictor.predict(old_X)
        return (values + change * ((floor < values) & (values < ceiling))).clip(floor, ceiling)

    def select_inputs(self, selection: sparse.csr_array, predictor: Predictor) -> Self:
        if self.selection is not None:
            selection = selection @ self.selection
        return replace(self, selection=selection)


def _split_position(position: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower table index and the interpolation weight of each fractional position."""
    index = np.minimum(position.astype(int), max(count - 2, 0))
    return index, position - index
