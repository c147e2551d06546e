"""The class of the default pipeline. Pickles name it by this module, so it does not move."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skmpg._base.row_warnings import collect_missing_values
from skmpg._base.schema import Schema
from skmpg._base.wrappers import flatten_steps, is_search, unwrap_estimator
from skmpg._preprocessing.records import convert_records
from skmpg._preprocessing.tracing import describe_columns
from skmpg._preprocessing.transform import apply_steps
from skmpg._preprocessing.update import update_transformers
from skmpg.regressor import KerasMPGRegressor

__all__ = ["MPGPipeline"]


def _require_method(name: str) -> Any:
    """Offer a method only where ``Pipeline`` does, which depends on the last step."""
    return available_if(lambda pipeline: hasattr(super(MPGPipeline, pipeline), name))


class MPGPipeline(Pipeline):
    """The ``Pipeline`` that :func:`make_mpg_pipeline` returns.

    It passes the column schema to a ``KerasMPGRegressor``, and preprocesses its ``X_val``. A fit
    that fails restores every step. Under any regressor's ``warm_start``, the fitted transformers
    are not refitted. ``X`` may be a list of dicts.
    """

    steps: list[tuple[str, Any]]

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit the steps in turn, as ``Pipeline.fit`` does."""
        is_warm_start = _is_warm_start(self)
        X = convert_records(X, self if is_warm_start else None)
        params = _convert_record_params(params, self.transform_input or ())
        with _restore_on_error(self), _attach_preprocessing(self):
            if not is_warm_start:
                return super().fit(X, y, **params)
            with _freeze_transformers(self, X):
                return super().fit(X, y, **params)

    @_require_method("fit_transform")
    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Any:
        """Fit the steps and transform ``X``, as ``Pipeline.fit_transform`` does."""
        with _restore_on_error(self):
            return super().fit_transform(convert_records(X), y, **params)

    @_require_method("transform")
    def transform(self, X: Any, **params: Any) -> Any:
        """Transform ``X``, as ``Pipeline.transform`` does."""
        return super().transform(convert_records(X, self), **params)

    @_require_method("predict")
    def predict(self, X: Any, **params: Any) -> Any:
        """Transform ``X`` and predict, as ``Pipeline.predict`` does."""
        X, final = convert_records(X, self), self.steps[-1][1]
        if params or not hasattr(final, "n_features_in_"):
            with collect_missing_values():  # They widen `return_std`.
                return super().predict(X, **params)
        return final.predict(apply_steps(_get_transformers([self]), X))

    @_require_method("score")
    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> Any:
        """Transform ``X`` and score, as ``Pipeline.score`` does."""
        return super().score(convert_records(X, self), y, sample_weight, **params)


def _get_pipelines(pipeline: Pipeline) -> list[Pipeline]:
    """Return ``pipeline`` and those nested as its last step, which are all fitted in place."""
    wrappers = unwrap_estimator(pipeline, is_fitted=False).wrappers
    return list(takewhile(lambda wrapper: isinstance(wrapper, Pipeline), wrappers))


def _get_transformers(pipelines: list[Pipeline]) -> list[Any]:
    return flatten_steps(*(step for pipeline in pipelines for _, step in pipeline.steps[:-1]))


def _convert_record_params(
    params: dict[str, Any], transform_input: Collection[str]
) -> dict[str, Any]:
    """Return ``params``, with each list of dicts that ``transform_input`` names as a DataFrame.

    ``Pipeline`` passes those values to the transformers itself, and fails on None, so None is
    omitted. From scikit-learn 1.10, ``transform_input`` contains ``"X_val"`` by default.
    """
    converted = {}
    for key, value in params.items():
        if key.rpartition("__")[2] not in transform_input:
            converted[key] = value
        elif value is not None:
            converted[key] = convert_records(value)
    return converted


@dataclass(frozen=True)
class _Preprocessing:
    """A view of the transformers, which are fitted by the time that the regressor reads it."""

    pipelines: list[Pipeline]

    def __bool__(self) -> bool:
        return bool(self.pipelines)

    def describe(self, output_count: int) -> Schema:
        steps = _get_transformers(self.pipelines)
        return describe_columns(steps, output_count) if steps else ()

    def transform(self, X: Any) -> Any:
        pending = [p for p in self.pipelines if "X_val" not in (p.transform_input or ())]
        return apply_steps(_get_transformers(pending), convert_records(X, self.pipelines[0][:-1]))


@contextmanager
def _attach_preprocessing(pipeline: Pipeline) -> Iterator[None]:
    """Give each regressor, and so its clones, a view of the transformers for one fit.

    A fit parameter would also reach the other regressors that a search swaps in.
    """
    pipelines = _get_pipelines(pipeline)
    regressors = _find_regressors(pipelines[-1].steps[-1][1])
    for regressor in regressors:
        regressor._preprocessing = _Preprocessing(pipelines)
    try:
        yield
    finally:
        pipelines.clear()  # This also ends the view for the unfitted clones that a search keeps.
        for regressor in regressors:
            regressor.__dict__.pop("_preprocessing", None)


def _find_regressors(estimator: Any) -> list[KerasMPGRegressor]:
    """Return the regressors, search candidates included, that get the input of ``estimator``."""
    composition = unwrap_estimator(estimator, is_fitted=False)
    if any(len(pipeline) > 1 for pipeline in composition.get_wrappers(Pipeline)):
        return []
    regressors = [composition.final] * isinstance(composition.final, KerasMPGRegressor)
    replaceable = set(map(id, [*composition.wrappers, composition.final]))
    for search in filter(is_search, composition.wrappers):
        grids = getattr(search, "param_grid", None) or getattr(search, "param_distributions", [])
        params = search.estimator.get_params()
        for grid in [grids] if isinstance(grids, Mapping) else grids:
            for key in (key for key in grid if id(params.get(key)) in replaceable):
                regressors += [r for candidate in grid[key] for r in _find_regressors(candidate)]
    return regressors


def _is_warm_start(pipeline: Pipeline) -> bool:
    regressor = _get_pipelines(pipeline)[-1].steps[-1][1]
    if not getattr(regressor, "warm_start", False):
        return False
    try:
        check_is_fitted(regressor)
    except NotFittedError:
        return False
    return True


class _FittedTransformer(FrozenEstimator):
    def fit(self, *args: Any, **kwargs: Any) -> Self:
        """Do nothing. ``FrozenEstimator`` rejects a transformer without fitted attributes."""
        return self


@contextmanager
def _freeze_transformers(pipeline: Pipeline, X: Any) -> Iterator[None]:
    """Update the transformers for a warm start, and keep ``Pipeline.fit`` from refitting them."""
    pipelines = _get_pipelines(pipeline)
    regressor = pipelines[-1].steps[-1][1]
    can_add_categories = (
        isinstance(regressor, KerasMPGRegressor) and regressor._can_add_categories()
    )
    transformers = [step for part in pipelines for _, step in part.steps[:-1]]
    try:
        updated = iter(update_transformers(transformers, X, can_add_categories=can_add_categories))
    except NotFittedError as error:
        raise NotFittedError(
            "warm_start=True requires the transformers that the regressor was fitted with, but "
            f"one is new. Restore it, or set warm_start=False. Cause: {error}"
        ) from error
    steps = [[(name, next(updated)) for name, _ in part.steps[:-1]] for part in pipelines]
    for part, named in zip(pipelines, steps, strict=True):
        frozen = [(name, _FittedTransformer(t) if flatten_steps(t) else t) for name, t in named]
        part.steps = frozen + part.steps[-1:]
    yield
    for part, named in zip(pipelines, steps, strict=True):
        part.steps = named + part.steps[-1:]


@contextmanager
def _restore_on_error(pipeline: Pipeline) -> Iterator[None]:
    """Restore the attributes of every nested estimator if the block raises."""
    estimators: dict[int, Any] = {}
    states: dict[int, dict[str, Any]] = {}

    def copy_state(value: Any) -> Any:
        """Copy containers and arrays, which a fit may modify in place, but no estimator."""
        if type(value) in (list, tuple, set):
            return type(value)(map(copy_state, value))
        if type(value) is dict:
            return {key: copy_state(item) for key, item in value.items()}
        if type(value) is np.ndarray:
            return value.copy()
        is_estimator = hasattr(type(value), "get_params") or hasattr(type(value), "transform")
        if is_estimator and hasattr(type(value), "fit") and id(value) not in estimators:
            estimators[id(value)] = value
            states[id(value)] = copy_state(getattr(value, "__dict__", {}))
        return value

    copy_state(pipeline)
    try:
        yield
    except BaseException:
        for key, state in states.items():
            if hasattr(estimators[key], "__dict__"):
                estimators[key].__dict__ = state
        raise
