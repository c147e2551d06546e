"""Target-encode groups of sparse inputs, such as categories and words, by one ridge regression.

A row's own target must not reach its features, or the networks would overfit the encoding.
So each fold of the training rows is encoded by a fit to the other folds.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from skmpg._base.arrays import compute_bin_codes
from skmpg._base.losses import Loss
from skmpg._base.ridge import SparseRidge
from skmpg._base.validation import impute_targets, to_dense

_CONTROL_BINS = 12  # Enough for the hours of a day to show their shape.
_MAX_CONTROLS = 24  # Each costs as much time as a categorical column.
_INTERCEPT_VALUE = 10.0  # Large enough that the penalty hardly shrinks the intercept.
# An encoding must predict held-out targets by this many standard errors, or it is set to zero.
_MIN_EVIDENCE = 2.0


@dataclass(frozen=True)
class GroupedInputs:
    """The training rows of the inputs that are target-encoded."""

    values: sparse.coo_array  # (rows, inputs)
    group: np.ndarray  # (inputs,)
    fold: np.ndarray  # (rows,)

    def sum_groups(self, coef: np.ndarray) -> np.ndarray:
        """Return (rows, groups): each row's values times its fold's column of ``coef``."""
        row, column = self.values.row.astype(int), self.values.col
        count = self.group.max() + 1
        terms = self.values.data * coef[column, self.fold[row]]
        sums = np.bincount(row * count + self.group[column], terms, len(self.fold) * count)
        return sums.reshape(-1, count)


def fit_target_encoding(
    inputs: GroupedInputs, controls: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return coefficients as (targets, inputs, folds + 1). The last column is for new rows.

    The regression includes the binned ``controls``, so a group gets only the effect that the
    numeric columns do not explain.
    """
    row_count, input_count = inputs.values.shape
    largest = np.ravel(to_dense(abs(inputs.values).max(axis=0)))
    unit = 1 / np.where(largest > 0, largest, 1)  # A group shares a penalty, and so a scale.
    weight = weight / weight.mean()
    is_measured = ~np.isnan(y)
    y = impute_targets(y)
    y = y - weight @ y / row_count
    y_scale = np.abs(y).mean(axis=0) + 1e-300
    y = y / y_scale

    binned = _bin_controls(controls, y)
    control_group = np.full(binned.shape[1], inputs.group.max() + 1)
    design = sparse.hstack([inputs.values * unit, binned], format="csr")
    ridge = SparseRidge(design, np.append(inputs.group, control_group))
    ridge.tune_penalties(y, weight)

    coefs = []
    for target, target_weight in zip(y.T, weight * is_measured.T, strict=True):
        solution = ridge.fit_folds(target, target_weight, inputs.fold)
        coef = solution[:input_count] * unit[:, None]
        encodings = inputs.sum_groups(coef)
        controlled = (binned @ solution[input_count:])[np.arange(row_count), inputs.fold]
        errors = (target - controlled - encodings.sum(axis=1))[:, None]
        # Each group is tested on what the controls and the other groups leave unexplained.
        mean = target_weight @ encodings / (target_weight.sum() + 1e-300)
        centered = target_weight[:, None] * (encodings - mean)
        gain = (centered * (errors + encodings)).sum(axis=0)
        is_informative = gain > _MIN_EVIDENCE * np.linalg.norm(centered * errors, axis=0)
        coefs.append(coef * is_informative[inputs.group, None])
    return np.array(coefs) * y_scale[:, None, None]


def to_additive_scale(values: np.ndarray, y: np.ndarray, loss: Loss) -> np.ndarray:
    """Map ``values`` to a scale on which least squares finds the effects that ``loss`` needs."""
    if not loss.has_log_link and not loss.is_robust:
        return values
    y = impute_targets(y)
    low, high = np.quantile(y, [0.1, 0.9], axis=0)
    if loss.is_robust:
        radius = np.where(high > low, high - low, np.inf)
        return values.clip(low - radius, high + radius)
    # The more zeros there are, the larger the shift, so rare claims keep nearly their own scale.
    positive_mean = y.sum(axis=0) / np.maximum((y > 0).sum(axis=0), 1)
    shift = low + positive_mean * (y == 0).mean(axis=0)
    return np.log(values + np.where(shift > 0, shift, 1))


def _bin_controls(controls: np.ndarray, y: np.ndarray) -> sparse.csr_array:
    """Return bin indicators of the controls that correlate most with ``y``, and an intercept."""
    codes = compute_bin_codes(controls, _CONTROL_BINS)
    if codes.shape[1] > _MAX_CONTROLS:
        strength = np.abs(y.T.astype(np.float32) @ codes).max(axis=0)
        codes = codes[:, np.argsort(-strength, kind="stable")[:_MAX_CONTROLS]]
    row_count, count = codes.shape
    indices = np.pad(codes, [(0, 0), (0, 1)]) + _CONTROL_BINS * np.arange(count + 1)
    values = np.tile(np.append(np.ones(count), _INTERCEPT_VALUE), row_count)
    return sparse.csr_array((values, indices.ravel(), np.arange(row_count + 1) * (count + 1)))
