"""Validate ``X_val`` and ``y_val``, and append them to the training data."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skmpg._base.arrays import is_continuous
from skmpg._base.scaler_signatures import detect_scaler, get_pipeline_inputs
from skmpg._base.validation import (
    X_CHECK_PARAMS,
    Matrix,
    TrainingData,
    impute_targets,
    make_training_data,
    to_dense,
)

_X_VAL_HINT = (
    "X_val must be preprocessed like X. Put every step in make_mpg_pipeline or, with a plain "
    'Pipeline, enable metadata routing and set transform_input=["X_val"].'
)
_Y_VAL_HINT = (
    "y_val must be in the units of y. TransformedTargetRegressor does not transform "
    "it: transform y_val before calling fit, or use validation_split."
)
_MAX_COMPARED_COLUMNS = 16  # A scaler treats all its columns alike, so checking a few is enough.
# Limits on a validation column, in multiples of its training range. The later rows of a time
# series are expected to stay within both.
_MAX_INTERQUARTILE_RANGE = 4
_MAX_MEDIAN_DISTANCE = 2  # From the nearer end of the training range.


def append_validation_set(
    estimator: BaseEstimator, data: TrainingData, X_val: Any, y_val: Any, sample_weight_val: Any
) -> TrainingData:
    """Return ``data`` with the validation rows appended, if any are given."""
    if X_val is None and y_val is None and sample_weight_val is None:
        return data
    if X_val is None or y_val is None:
        raise ValueError("Validation rows need both X_val and y_val.")
    has_column_names = any(isinstance(name, str) for name in getattr(X_val, "columns", ()))
    if has_column_names and not hasattr(estimator, "feature_names_in_"):
        raise ValueError(f"X_val has column names, but X has none. {_X_VAL_HINT}")
    try:
        X_val = validate_data(estimator, X_val, reset=False, **X_CHECK_PARAMS)
    except (TypeError, ValueError) as error:
        raise ValueError(f"X_val is invalid. {_X_VAL_HINT} Cause: {error}") from error
    validation = make_training_data(X_val, y_val, sample_weight_val, suffix="_val")
    if validation.y.shape[1] != data.y.shape[1]:
        raise ValueError(f"y has {data.y.shape[1]} targets, but y_val has {validation.y.shape[1]}.")

    weighted_rows = validation.trainable_rows
    train_inputs = get_pipeline_inputs(data, data.X)
    validation_inputs = get_pipeline_inputs(data, X_val[weighted_rows])
    if _has_scale_mismatch(train_inputs, validation_inputs):
        raise ValueError(f"X_val is on another scale than X. {_X_VAL_HINT}")
    if _has_scale_mismatch(impute_targets(data.y), impute_targets(validation.y[weighted_rows])):
        raise ValueError(f"y_val is on another scale than y. {_Y_VAL_HINT}")

    if isinstance(data.X, np.ndarray):
        X = np.vstack([data.X, to_dense(X_val)])
    else:
        X = sparse.vstack([data.X, sparse.csr_array(X_val)], format="csr")
    y = np.vstack([data.y, validation.y])
    weight = np.append(data.weight, validation.weight)
    return replace(data, X=X, y=y, weight=weight, validation_count=len(validation.y))


def _has_scale_mismatch(train: Matrix, validation: Matrix) -> bool:
    """Return whether ``validation`` looks unscaled, as opposed to only later in time."""
    nonzero_counts = np.ravel((train[:1000] != 0).sum(axis=0))
    columns = np.argsort(-nonzero_counts)[:_MAX_COMPARED_COLUMNS]
    train = to_dense(train[:, columns]).astype(float)
    validation = to_dense(validation[:, columns]).astype(float)
    is_compared = is_continuous(train)
    if not is_compared.any():
        return False
    low, high = train.min(axis=0), train.max(axis=0)
    normalized = (validation - low)[:, is_compared] / (high - low)[is_compared]
    lower_quartile, median, upper_quartile = np.quantile(normalized, [0.25, 0.5, 0.75], axis=0)
    is_scaled = np.array([detect_scaler(values) > 0 for values in train.T[is_compared]])
    # A column that the rows are sorted by may be time, which can have advanced by any amount.
    is_sorted = (np.diff(train[:, is_compared], axis=0) >= 0).all(axis=0)
    is_shifted = (np.abs(median - 0.5) > _MAX_MEDIAN_DISTANCE + 0.5) & ~is_sorted
    is_wide = upper_quartile - lower_quartile > _MAX_INTERQUARTILE_RANGE
    is_mismatched = is_wide | (is_scaled & is_shifted)
    return bool(is_mismatched.mean() > 0.5)
