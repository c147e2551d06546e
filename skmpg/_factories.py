"""Factories of the default preprocessor and pipeline."""

from collections.abc import Hashable, Iterable
from typing import Any, Literal, TypeAlias

from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import get_tags

from skmpg._base.routing import detach_metadata_requests
from skmpg._base.wrappers import unwrap_estimator
from skmpg.columns import (
    ColumnSelector,
    ColumnTransformer,
    LevelEncoder,
    NumberReader,
    TextEncoder,
    TimeEncoder,
)
from skmpg.pipeline import MPGPipeline
from skmpg.regressor import KerasMPGRegressor

Scaler: TypeAlias = Literal["standard", "minmax"] | BaseEstimator
Columns = Iterable[Hashable] | None

_SCALERS = {"standard": StandardScaler, "minmax": MinMaxScaler}


def make_preprocessor(
    scaler: Scaler = "standard",
    numeric: Columns = None,
    categorical: Columns = None,
    text: Columns = None,
    time: Columns = None,
    *,
    sparse: bool = False,
) -> ColumnTransformer:
    """Make a transformer that encodes any data frame as a numeric matrix.

    Numeric columns are imputed and scaled, timestamps get calendar features, categorical columns
    are one-hot encoded, and text gets TF-IDF features. No column is dropped. ``y`` is optional,
    and is only used to test whether two spellings are the same category.

    Parameters
    ----------
    scaler : {"standard", "minmax"} or transformer, default="standard"
        The scaler of the numeric columns. Its nested parameter name is ``numeric__scaler``,
        which accepts transformers and not strings.
    numeric, categorical, text, time : list of names or indices, default=None
        Columns whose type you declare. The type of the others is inferred from their values.
    sparse : bool, default=False
        Keep every category and word, and return a sparse matrix if the output is large.
        Otherwise rare categories are pooled, rare words are dropped, and the output is dense.

    Returns
    -------
    ColumnTransformer
        With the transformers ``"numeric"``, ``"time"``, ``"categorical"`` and ``"text"``.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"power": ["90 hp", "?", "130 hp"], "turbo": ["No", "no ", "YES"]})
    >>> make_preprocessor("minmax").fit_transform(X)
    array([[0. , 0. , 1. , 0. ],
           [0.5, 1. , 1. , 0. ],
           [1. , 0. , 0. , 1. ]])
    """
    declared = {"numeric": numeric, "time": time, "categorical": categorical, "text": text}
    listed = {column_type: _as_list(columns) for column_type, columns in declared.items()}
    steps = {
        "numeric": Pipeline([("reader", NumberReader()), ("scaler", _make_scaler(scaler))]),
        "time": TimeEncoder(sparse),
        "categorical": LevelEncoder(sparse),
        "text": TextEncoder(sparse),
    }
    return ColumnTransformer(
        [
            (column_type, step, ColumnSelector(column_type, listed=listed))
            for column_type, step in steps.items()
        ]
    )


def make_mpg_pipeline(
    regressor: BaseEstimator | None = None,
    *,
    scaler: Scaler = "standard",
    numeric: Columns = None,
    categorical: Columns = None,
    text: Columns = None,
    time: Columns = None,
    sparse: bool | Literal["auto"] = "auto",
) -> Pipeline:
    """Put :func:`make_preprocessor` in front of a regressor.

    Parameters
    ----------
    regressor : estimator, default=None
        Any regressor. The default is ``KerasMPGRegressor()``. Another regressor whose
        ``monotonic_cst`` is a dict gets a DataFrame, with each constrained column as one number.
    scaler, numeric, categorical, text, time
        As for :func:`make_preprocessor`.
    sparse : bool or "auto", default="auto"
        As for :func:`make_preprocessor`. ``"auto"`` is true if the regressor accepts sparse
        input, and is not a ``KerasMPGRegressor`` with ``model`` or ``embedding_size=0``.
        Pass False if a search will swap in a regressor that needs dense input.

    Returns
    -------
    Pipeline
        With the steps ``"preprocess"`` and ``"regressor"``. It is an :class:`MPGPipeline`.
    """
    if sparse not in (True, False, "auto"):
        raise ValueError(f"sparse must be True, False or 'auto'; got {sparse!r}.")
    regressor = KerasMPGRegressor() if regressor is None else regressor
    constraints = _find_named_constraints(regressor)
    # A constrained date or boolean must be one increasing feature, without one-hot outputs.
    numeric = _as_list(numeric) + [
        name.removeprefix("numeric__")
        for name, sign in (constraints or {}).items()
        if sign and not name.startswith(("time__", "categorical__", "text__"))
    ]
    sparse = _should_use_sparse(regressor) if sparse == "auto" else sparse
    preprocess = make_preprocessor(scaler, numeric, categorical, text, time, sparse=bool(sparse))
    if constraints is not None:
        preprocess.set_output(transform="pandas")
    return MPGPipeline([("preprocess", preprocess), ("regressor", regressor)])


def _should_use_sparse(regressor: Any) -> bool:
    for part in (regressor, *_get_params(regressor).values()):
        # Only the default network target-encodes categories. Others get a weight for each.
        if isinstance(part, KerasMPGRegressor) and (
            part.model is not None or part.embedding_size == 0
        ):
            return False
    try:
        return get_tags(regressor).input_tags.sparse
    except AttributeError:  # It does not derive from BaseEstimator, and so has no tags.
        return False


def _find_named_constraints(regressor: Any) -> dict[str, int] | None:
    """Return a ``monotonic_cst`` that needs named inputs, from any depth of wrappers."""
    if isinstance(unwrap_estimator(regressor, is_fitted=False).final, KerasMPGRegressor):
        return None
    for key, value in _get_params(regressor).items():
        if key.rpartition("__")[2] == "monotonic_cst" and isinstance(value, dict):
            return {str(name): sign for name, sign in value.items()}
    return None


def _get_params(regressor: Any) -> dict[str, Any]:
    return regressor.get_params() if hasattr(regressor, "get_params") else {}


def _as_list(columns: Columns) -> list[Hashable]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str) else list(columns)


def _make_scaler(scaler: Scaler) -> BaseEstimator:
    if hasattr(scaler, "fit") and hasattr(scaler, "transform"):
        return clone(scaler)
    if not isinstance(scaler, str) or scaler not in _SCALERS:
        raise ValueError(f"scaler must be 'standard', 'minmax' or a transformer; got {scaler!r}.")
    instance = _SCALERS[scaler]()
    if get_config()["enable_metadata_routing"] and hasattr(instance, "set_fit_request"):
        # Left unset, this step would reject weights routed to the regressor.
        instance.set_fit_request(sample_weight=False)
        vars(instance).update(detach_metadata_requests(vars(instance), instance))
    return instance
