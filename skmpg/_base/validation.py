"""Validate the data passed to ``fit`` and ``predict``, and convert it to arrays."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from skmpg._base.schema import Schema

MAX_ROWS = 100_000_000
MAX_COLUMNS = 10_000_000

Matrix: TypeAlias = np.ndarray | sparse.csr_array | sparse.csr_matrix

X_CHECK_PARAMS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


@dataclass(frozen=True)
class TrainingData:
    """The validated data of one fit. The last ``validation_count`` rows are from ``X_val``."""

    X: Matrix
    y: np.ndarray  # (rows, targets), with NaN for a missing target value.
    weight: np.ndarray
    is_target_1d: bool
    validation_count: int = 0
    monotonic_cst: np.ndarray | None = None  # 1, 0 or -1 for each input.
    groups: np.ndarray | None = None  # The group label of each row that is not from `X_val`.
    columns: Schema = ()  # An input that belongs to none of these columns is numeric.

    @property
    def is_unconstrained(self) -> np.ndarray:
        """A mask of the inputs without a monotonic constraint."""
        if self.monotonic_cst is None:
            return np.ones(self.X.shape[1], bool)
        return self.monotonic_cst == 0

    @property
    def trainable_rows(self) -> np.ndarray:
        """The indices of the rows that have a positive weight and are not from ``X_val``."""
        return np.flatnonzero(self.weight[: len(self.y) - self.validation_count])


def to_dense(X: Matrix) -> np.ndarray:
    return X if isinstance(X, np.ndarray) else X.toarray()


def iter_measured_targets(y: np.ndarray) -> Iterator[tuple[slice, Any]]:
    """Yield slices of the targets, each with an indexer of the rows where none is missing."""
    is_missing = np.isnan(y)
    if not is_missing.any():
        yield slice(None), slice(None)
        return
    for target in range(y.shape[1]):
        yield slice(target, target + 1), ~is_missing[:, target]


def impute_targets(y: np.ndarray) -> np.ndarray:
    """Return ``y`` with each missing value replaced by the mean of its column."""
    is_missing = np.isnan(y)
    if not is_missing.any():
        return y
    means = np.nansum(y, axis=0) / np.maximum((~is_missing).sum(axis=0), 1)
    return np.where(is_missing, means, y)


def check_training_data(
    estimator: BaseEstimator, X: Any, y: Any, sample_weight: Any, *, reset: bool
) -> TrainingData:
    """Validate the training data. With ``reset``, record its features on ``estimator``."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    _check_size(getattr(X, "shape", ()))
    X = _check_inputs(estimator, X, reset=reset)
    _check_size(X.shape)
    return make_training_data(X, y, sample_weight, suffix="")


def check_predict_input(estimator: BaseEstimator, X: Any) -> Matrix:
    """Validate the ``X`` of a prediction."""
    # A fast path for small float arrays: for one row, validate_data is slower than the network.
    values = X.data if type(X) is sparse.csr_matrix else X
    if (
        type(values) is np.ndarray
        and values.dtype.char in "df"
        and X.shape[1:] == (estimator.n_features_in_,)
        and 0 < values.size < 100_000
        and not hasattr(estimator, "feature_names_in_")
        and np.isfinite(values).all()
    ):
        return X
    return _check_inputs(estimator, X, reset=False)


def check_target(y: Any, name: str) -> np.ndarray:
    """Return ``y`` as floats, in its original shape. With several targets, some may be NaN."""
    if sparse.issparse(y):
        raise TypeError(f"{name} must be dense: convert it with .toarray().")
    values = np.asarray(y)
    if values.dtype.kind in "mM":
        raise ValueError(f"{name} contains timestamps or durations. Convert it to numbers.")
    if values.dtype.kind in "OUST":
        objects = pd.Series(values.ravel(), dtype=object)
        numbers = pd.to_numeric(objects, errors="coerce")
        is_text = numbers.isna() & objects.notna()
        if is_text.any():
            raise ValueError(
                f"{name} has text in {is_text.sum()} of {len(objects)} values, such as "
                f"{objects[is_text].iloc[0]!r}. Convert them to numbers or drop those rows."
            )
        values = numbers.to_numpy(float, na_value=np.nan).reshape(values.shape)
    values = check_array(
        values, ensure_2d=False, dtype=np.float64, ensure_all_finite="allow-nan", input_name=name
    )
    is_missing = np.isnan(values).reshape(len(values), -1)
    is_empty_row = is_missing.all(axis=1)
    if is_empty_row.any():
        message = f"{name} contains NaN: {is_empty_row.sum()} of {len(values)} rows have no target."
        # If every target is also missing in other rows, some all-NaN rows occur by chance.
        if not is_missing[~is_empty_row].any(axis=0).all():
            raise ValueError(f"{message} Drop those rows.")
        warnings.warn(f"{message} They are skipped.", stacklevel=5)
    return values


def _check_size(shape: tuple[int, ...]) -> None:
    limits = [
        ("rows", MAX_ROWS, "Pass it to partial_fit in chunks."),
        ("columns", MAX_COLUMNS, "Select or reduce the columns first."),
    ]
    for size, (axis_name, limit, hint) in zip(shape, limits, strict=False):
        if size > limit:
            raise ValueError(f"X has {size:,} {axis_name}; the limit is {limit:,}. {hint}")


def _check_inputs(estimator: BaseEstimator, X: Any, *, reset: bool) -> Matrix:
    # scikit-learn would cast datetime64 and timedelta64 to counts of a unit that varies by array.
    dtypes = getattr(X, "dtypes", [getattr(X, "dtype", None)])
    if any(getattr(dtype, "kind", "") in ("m", "M") for dtype in np.ravel([dtypes])):
        raise ValueError(
            "X contains timestamps or durations. make_mpg_pipeline() converts them to numbers."
        )
    try:
        return validate_data(estimator, X, reset=reset, **X_CHECK_PARAMS)
    except ValueError:
        _check_finite_numbers(X)
        raise


def _check_finite_numbers(X: Any) -> None:
    """Raise ValueError with a hint for text or non-finite values, ignoring shape and names."""
    try:
        check_array(
            X,
            input_name="X",
            ensure_2d=False,
            allow_nd=True,
            ensure_min_samples=0,
            ensure_min_features=0,
            **X_CHECK_PARAMS,
        )
    except ValueError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise ValueError(
            f"{cause}. X must contain finite numbers; make_mpg_pipeline() imputes missing values "
            "and encodes text."
        ) from error


def make_training_data(X: Matrix, y: Any, weight: Any, suffix: str) -> TrainingData:
    """Validate ``y`` and ``weight`` against ``X``. Errors append ``suffix`` to argument names."""
    y = check_target(y, f"y{suffix}")
    if len(y) != X.shape[0]:
        raise ValueError(
            f"Found inconsistent numbers of samples: X{suffix} has {X.shape[0]} rows, "
            f"but y{suffix} has {len(y)}."
        )
    weight = check_weight(weight, len(y), f"sample_weight{suffix}")
    targets = y.reshape(len(y), -1)
    has_target = ~np.isnan(targets).all(axis=1)
    return TrainingData(X, targets, weight * has_target, is_target_1d=y.ndim == 1)


def check_groups(groups: Any, row_count: int) -> np.ndarray | None:
    if groups is None:
        return None
    if np.shape(groups) not in ((row_count,), (row_count, 1)):
        raise ValueError(f"groups must have shape ({row_count},); got {np.shape(groups)}.")
    return np.ravel(groups)


def check_weight(weight: Any, row_count: int, name: str) -> np.ndarray:
    """Return one non-negative weight per row, scaled to a maximum of 1."""
    if weight is None:
        return np.ones(row_count)
    if np.isscalar(weight):
        weight = np.full(row_count, weight)
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, input_name=name)
    if weight.shape != (row_count,):
        raise ValueError(f"{name} must have shape ({row_count},); got {weight.shape}.")
    if negative_count := (weight < 0).sum():
        raise ValueError(f"{name} has {negative_count} negative values. Use 0 to skip a row.")
    if not weight.any():
        raise ValueError(f"{name} is all zero. At least one weight must be positive.")
    return weight / weight.max()
