"""Estimate the additional error of a model on out-of-distribution rows.

Training rows are perturbed and predicted again. A categorical feature is set to an unseen category.
A continuous feature is shifted by one step towards its median, since the networks are constant
beyond the training range.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from skmpg._base.arrays import invert_scale, is_continuous, subsample_indices
from skmpg._base.losses import Loss
from skmpg._base.schema import Column
from skmpg._base.validation import TrainingData, to_dense
from skmpg._intervals.calibration import OutOfDistribution
from skmpg._model import operations as op
from skmpg._model.model import Model

# These bound the run time.
_MAX_PROBED_ROWS = 192
_MAX_PROBES = 3072
_MAX_CONTINUOUS_FEATURES = 48
# Factors on the probed variance. The model smooths a drift, and an encoding of the days of the year
# absorbs about half of the rest.
_STEP_FACTOR = 1.75
_CALENDAR_FACTOR = 2


@dataclass(frozen=True)
class ServedModel:
    """The model that will predict, and the rows that it was trained on."""

    model: Model
    data: TrainingData
    features: Any
    sample_rows: np.ndarray
    sample: np.ndarray
    monotonic_cst: np.ndarray  # For each feature.
    loss: Loss

    @cached_property
    def _probed_members(self) -> op.Operations:
        main_count = np.sum(~self.model.is_fallback)
        return self.model.select_members(np.unique([0, main_count - 1])).lower_members()

    def predict_linked(self, features: np.ndarray) -> np.ndarray:
        """Return the mean output of two members, for features of any leading shape."""
        rows = features.reshape(-1, features.shape[-1])
        outputs = op.run_in_chunks(self._probed_members, rows, 512)
        return outputs.reshape(-1, *features.shape[:-1], outputs.shape[-1]).mean(axis=0)


def probe_model(served: ServedModel) -> OutOfDistribution:
    data = served.data
    model = served.model
    categorical = [
        column
        for column in data.columns
        if len(column.categories) and data.is_unconstrained[column.categories].all()
    ]
    columns = _find_continuous_features(served)
    probes_per_row = len(categorical) + len(columns) + 1
    row_count = int(np.clip(_MAX_PROBES // probes_per_row, 32, _MAX_PROBED_ROWS))
    rows = subsample_indices(np.arange(len(served.sample)), row_count)
    features = served.sample[rows]
    outputs = served.predict_linked(features)
    weight = data.weight[served.sample_rows[rows]]
    weight = weight / weight.sum()

    known, baseline = _find_known_categories(data, categorical)
    unseen = op.run(model.encoder.operations, baseline[None])[0]
    category_std = np.zeros((len(categorical), outputs.shape[1]))
    for index, column in enumerate(categorical):
        masked = model.encoder.find_features(column.categories)
        probe = features.copy()
        probe[:, masked] = unseen[masked]
        category_std[index] = np.sqrt(weight @ np.square(served.predict_linked(probe) - outputs))

    values = served.sample[:, columns]
    limits = np.array([values.min(axis=0), values.max(axis=0)])
    limits += np.abs(limits) * [[-1e-6], [1e-6]]  # The sample was rounded to float32.
    step = np.ptp(np.quantile(values[:: len(values) // 1000 + 1], [0.16, 0.84], axis=0), axis=0) / 2
    step = np.where(step > 0, step, values.std(axis=0))
    step_variance = _probe_continuous_features(
        served, features, outputs, weight, columns, limits, step
    )

    is_main = ~model.is_fallback
    zeros = np.zeros(outputs.shape[1])
    result = OutOfDistribution(
        known=known,
        known_offset=baseline @ known,
        category_std=category_std,
        columns=columns,
        limits=limits,
        step=step,
        step_variance=step_variance,
        # The disagreement changes along a constrained input, which the width must not.
        members=model.lower_members() if len(is_main) > 1 and data.monotonic_cst is None else (),
        member_weights=(is_main / is_main.mean())[:, None, None],
        reference_disagreement=zeros,
        base_variance=zeros,
    )
    if not result.members:
        return result
    disagreement = result.compute_disagreement(op.run, features)
    return replace(result, reference_disagreement=np.quantile(disagreement, 0.8, axis=0))


def _find_known_categories(
    data: TrainingData, columns: list[Column]
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return ``OutOfDistribution.known``, and each input's value for an unseen category."""
    shape = data.X.shape[1], len(columns)
    baseline = np.zeros(data.X.shape[1])
    if not columns:
        return sparse.csr_array(shape), baseline
    for column in columns:
        if column.indicator_values is not None:
            baseline[column.categories] = column.indicator_values[0]
    inputs = np.concatenate([column.categories for column in columns])
    category_counts = [len(column.categories) for column in columns]
    column_indices = np.repeat(np.arange(len(columns)), category_counts)
    # A category that a user's encoder knows may still have had no row in this fit.
    maxima = np.ravel(to_dense(data.X[data.trainable_rows].max(axis=0)))
    factors = invert_scale((maxima - baseline)[inputs])
    return sparse.csr_array((factors, (inputs, column_indices)), shape), baseline


def _find_continuous_features(served: ServedModel) -> np.ndarray:
    """Return the continuous features that hold the value of an unconstrained column."""
    sample = served.sample[:: len(served.sample) // 1000 + 1]
    is_value = served.data.is_unconstrained
    for column in served.data.columns:
        derived_outputs = column.outputs if column.value is None else column.outputs[1:]
        is_value[derived_outputs] = False
    encoder = served.model.encoder
    if encoder.groups is not None:
        is_value &= encoder.groups.group < 0
    columns = encoder.find_features(np.flatnonzero(is_value))
    columns = columns[is_continuous(sample[:, columns])]
    if len(columns) > _MAX_CONTINUOUS_FEATURES:
        centered = sample[:, columns] - sample[:, columns].mean(axis=0)
        strength = np.abs(centered.T @ served.predict_linked(sample)).max(axis=1) / centered.std(0)
        columns = np.sort(columns[np.argsort(-strength)[:_MAX_CONTINUOUS_FEATURES]])
    return columns


def _probe_continuous_features(
    served: ServedModel,
    features: np.ndarray,
    outputs: np.ndarray,
    weight: np.ndarray,
    columns: np.ndarray,
    limits: np.ndarray,
    step: np.ndarray,
) -> np.ndarray:
    """Return the variance of one step along each column that its linear trend does not explain."""
    if not len(columns):
        return np.zeros((0, outputs.shape[1]))
    index = np.arange(len(columns))
    limit_probes = np.tile(np.median(features, axis=0), (2, 2, len(columns), 1))
    limit_probes[:, :, index, columns] = limits, limits + np.array([-step, step])
    at_limits, beyond_limits = served.predict_linked(limit_probes)
    trend = beyond_limits - at_limits

    is_high = (features[:, columns] > np.median(features[:, columns], axis=0)).T
    probes = np.tile(features, (len(columns), 1, 1))
    probes[index, :, columns] -= np.where(is_high, 1, -1) * step[:, None]
    expected = np.where(is_high[..., None], trend[1][:, None], trend[0][:, None])
    variance = weight @ np.square(outputs - served.predict_linked(probes) - expected)
    date_inputs = [
        column.value
        for column in served.data.columns
        if column.value is not None and _encodes_days_of_year(column)
    ]
    is_date = np.isin(columns, served.model.encoder.find_features(np.array(date_inputs, int)))
    return variance * _STEP_FACTOR * np.where(is_date, _CALENDAR_FACTOR, 1)[:, None]


def _encodes_days_of_year(column: Column) -> bool:
    return any(len(part) >= 365 for part in (column.categories, *column.cycles))
