"""Give each baseline the network's preprocessing, target transform and fit parameters."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from skmpg._base.validation import check_target
from skmpg._base.wrappers import flatten_steps, has_nested_type, is_search, unwrap_estimator
from skmpg._compare.native import (
    Densifier,
    NativeCategoricalRegressor,
    has_column_parameters,
    make_clonable,
    supports_categories,
    take_rows,
)
from skmpg._factories import make_mpg_pipeline

# Only the network's pipeline preprocesses these, so no baseline gets them.
_VALIDATION_PARAMS = {"X_val", "y_val", "sample_weight_val"}


def add_default_preprocessing(model: Any, X: Any) -> Any:
    """Return the model, behind the default preprocessing if it has none."""
    if (
        get_wrappers(model, Pipeline)
        or has_nested_type(model, ColumnTransformer)
        or sparse.issparse(X)
    ):
        return model
    return make_mpg_pipeline(model)


def prepend_model_steps(model: Any, baseline: Any) -> Any:
    """Return a pipeline of the model's transformers and the baseline."""
    if type(baseline) is DummyRegressor:  # It ignores X.
        return baseline
    if has_nested_type(baseline, ColumnTransformer) or has_column_parameters(baseline):
        return make_clonable(baseline)
    steps = [step for pipeline in get_wrappers(model, Pipeline) for step in pipeline.steps[:-1]]
    if supports_categories(baseline):
        for index, (name, step) in enumerate(steps):
            if has_nested_type(step, FrozenEstimator):
                continue  # Its parts must not be cloned and refitted.
            leading = steps[:index]
            for part in flatten_steps(step):
                if isinstance(part, ColumnTransformer):
                    return Pipeline(
                        [*leading, ("estimator", NativeCategoricalRegressor(part, baseline))]
                    )
                leading.append((f"{name}.{len(leading)}", part))
    if isinstance(baseline, BaseEstimator) and not get_tags(baseline).input_tags.sparse:
        steps.append(("densify", Densifier()))
    return Pipeline([*steps, ("estimator", baseline)])


class _PerTargetRegressor(RegressorMixin, BaseEstimator):
    """Like ``MultiOutputRegressor``, but each target is fitted on the rows where it is not NaN."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        row_keys = [key for key in params if key.endswith(("sample_weight", "groups"))]
        self.estimators_ = []
        for target in check_target(y, "y").T:
            rows = np.flatnonzero(~np.isnan(target))
            target_params = params | {key: take_rows(params[key], rows) for key in row_keys}
            fitted = clone(self.estimator).fit(take_rows(X, rows), target[rows], **target_params)
            self.estimators_.append(fitted)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return np.column_stack([estimator.predict(X) for estimator in self.estimators_])


def wrap_per_target(baseline: Any) -> Any:
    """Fit a baseline once for each target, but its pipeline's preprocessing only once."""
    if type(baseline) is not Pipeline:
        return _PerTargetRegressor(baseline)
    *steps, (name, regressor) = baseline.steps
    return Pipeline([*steps, (name, _PerTargetRegressor(regressor))])


def wrap_in_target_transforms(model: Any, baseline: Any) -> Any:
    """Wrap a baseline in the model's target transforms, unless it has one of its own."""
    if has_nested_type(baseline, TransformedTargetRegressor):
        return baseline
    for transform in reversed(get_wrappers(model, TransformedTargetRegressor)):
        params = transform.get_params(deep=False) | {"regressor": baseline}
        baseline = type(transform)(**params)
    return baseline


def uses_routing(estimator: Any) -> bool:
    # From scikit-learn 1.10, a pipeline transforms X_val by default, and without routing.
    defaults: tuple[Any, ...] = None, (), [], Pipeline([]).transform_input
    return any(
        pipeline.transform_input not in defaults for pipeline in get_wrappers(estimator, Pipeline)
    )


def set_grouped_searches(estimator: Any, groups: Any) -> Any:
    """Return a copy whose searches split by group, and pass ``groups`` to the regressor."""
    if groups is None:
        return estimator
    estimator = clone(estimator)
    for search in filter(is_search, get_wrappers(estimator, object)):
        if search.cv is None or isinstance(search.cv, Integral):
            search.cv = GroupKFold(search.cv or 5)
        regressor = unwrap_estimator(search, is_fitted=False).final
        accepts_groups = has_fit_parameter(regressor, "groups") and not uses_routing(estimator)
        if accepts_groups and not get_wrappers(search, Pipeline):
            _wrap_in_pipeline(search)
    return estimator


def make_fit_params(
    estimator: Any, params: Mapping[str, Any], groups: Any, model: Any
) -> dict[str, Any]:
    """Return ``params`` and ``groups``, prefixed for the steps that accept them."""
    if uses_routing(estimator):
        return dict(params) | ({} if groups is None else {"groups": groups})
    prefixed, prefix = {}, ""
    wrappers, _, regressor = unwrap_estimator(estimator, is_fitted=False)
    for wrapper in wrappers:
        if isinstance(wrapper, Pipeline):
            prefix += f"{wrapper.steps[-1][0]}__"
        elif is_search(wrapper) and groups is not None:
            prefixed[prefix + "groups"] = groups
    if groups is not None and has_fit_parameter(regressor, "groups"):
        prefixed[prefix + "groups"] = groups
    for key, value in params.items():
        if key.split("__")[0] in _get_transformer_names(estimator):
            prefixed[key] = value
    for name, value in get_regressor_params(params, model).items():
        is_accepted = has_fit_parameter(regressor, name) and name not in _VALIDATION_PARAMS
        if estimator is model or is_accepted:
            prefixed[prefix + name] = value
    return prefixed


def get_regressor_params(params: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return the fit parameters of the model's last step, without their prefixes."""
    transformer_names = _get_transformer_names(model)
    return {
        k.split("__")[-1]: v for k, v in params.items() if k.split("__")[0] not in transformer_names
    }


def _wrap_in_pipeline(search: Any) -> None:
    """Put a search's estimator in a pipeline, since the search consumes unprefixed ``groups``."""

    def add_prefix(grid: Any) -> Any:
        if isinstance(grid, Mapping):
            return {f"estimator__{name}": values for name, values in grid.items()}
        return [add_prefix(part) for part in grid]

    search.estimator = Pipeline([("estimator", search.estimator)])
    for attribute in {"param_grid", "param_distributions"} & set(vars(search)):
        setattr(search, attribute, add_prefix(getattr(search, attribute)))
    if getattr(search, "resource", "n_samples") != "n_samples":
        search.resource = f"estimator__{search.resource}"


def get_wrappers(estimator: Any, wrapper_type: type) -> list[Any]:
    return unwrap_estimator(estimator, is_fitted=False).get_wrappers(wrapper_type)


def _get_transformer_names(estimator: Any) -> set[str]:
    return {
        name for pipeline in get_wrappers(estimator, Pipeline) for name, _ in pipeline.steps[:-1]
    }
