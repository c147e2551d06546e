"""Traverse the meta-estimators around a regressor, and the branches of composite transformers."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils.validation import check_is_fitted


class Composition(NamedTuple):
    """A nested estimator, as its equivalent flat pipeline."""

    wrappers: list[Any]  # The meta-estimators around `final`, outermost first.
    steps: list[Any]  # The transformers that a row passes through, in order.
    final: Any

    def get_wrappers(self, wrapper_type: type) -> list[Any]:
        return [wrapper for wrapper in self.wrappers if isinstance(wrapper, wrapper_type)]

    @property
    def target_transformers(self) -> list[Any]:
        """The fitted target transformers, innermost first."""
        wrappers = self.get_wrappers(TransformedTargetRegressor)
        return [wrapper.transformer_ for wrapper in reversed(wrappers)]


def unwrap_estimator(estimator: Any, *, is_fitted: bool = True) -> Composition:
    """Flatten any nesting of pipelines, searches, target transforms and frozen estimators.

    With ``is_fitted=False``, follow the parameters that ``fit`` would clone, and not their
    fitted clones.
    """
    wrappers: list[Any] = []
    steps: list[Any] = []
    while True:
        inner = None
        if isinstance(estimator, FrozenEstimator):
            inner = estimator.estimator
        elif isinstance(estimator, Pipeline):
            steps += flatten_steps(*(step for _, step in estimator.steps[:-1]))
            _, last_step = estimator.steps[-1]
            inner = "passthrough" if last_step is None else last_step
        elif isinstance(estimator, TransformedTargetRegressor):
            inner = getattr(estimator, "regressor_" if is_fitted else "regressor", None)
        elif is_search(estimator):
            inner = getattr(estimator, "best_estimator_" if is_fitted else "estimator", None)
        if inner is None:
            return Composition(wrappers, steps, estimator)
        wrappers.append(estimator)
        estimator = inner


def flatten_steps(*transformers: Any) -> list[Any]:
    """Return the transformers inside any pipelines and frozen estimators, except "passthrough"."""
    steps = []
    for transformer in transformers:
        if is_library_class(transformer):
            _, leading_steps, transformer = unwrap_estimator(transformer)
            steps += leading_steps
        if hasattr(transformer, "transform"):
            steps.append(transformer)
    return steps


def has_nested_type(estimator: Any, nested_type: type) -> bool:
    """Return whether ``estimator`` or any of its nested parameters is a ``nested_type``."""
    parameters = estimator.get_params().values() if hasattr(estimator, "get_params") else ()
    return any(isinstance(item, nested_type) for item in (estimator, *parameters))


def is_search(estimator: Any) -> bool:
    return hasattr(estimator, "refit") and not isinstance(estimator, FrozenEstimator)


def is_library_class(estimator: Any) -> bool:
    """Return False for a third-party subclass, which may override any method."""
    return type(estimator).__module__.partition(".")[0] in ("sklearn", "skmpg")


class Branch(NamedTuple):
    """One transformer of a ``ColumnTransformer`` or ``FeatureUnion``."""

    name: str
    transformer: Any
    inputs: list[int]
    output_count: int | None  # A FeatureUnion does not record it.
    weight: float | None


def iter_branches(step: Any, input_count: int) -> Iterator[Branch]:
    """Yield the fitted branches of ``step`` that have outputs, or nothing if it has no branches."""
    weights = getattr(step, "transformer_weights", None) or {}
    if isinstance(step, FeatureUnion):
        for name, transformer in step.transformer_list:
            if transformer != "drop":
                yield Branch(name, transformer, list(range(input_count)), None, weights.get(name))
    elif isinstance(step, ColumnTransformer):
        check_is_fitted(step)
        for name, transformer, selection in step.transformers_:
            outputs = step.output_indices_[name]
            if output_count := outputs.stop - outputs.start:
                inputs = _resolve_selection(step, selection, input_count)
                yield Branch(name, transformer, inputs, output_count, weights.get(name))


def _resolve_selection(step: ColumnTransformer, selection: Any, input_count: int) -> list[int]:
    keys = [selection.start, selection.stop] if isinstance(selection, slice) else selection
    if np.ndim(keys) == 0:
        keys = selection = [selection]
    if any(isinstance(key, str) for key in keys):
        return pd.Series(range(input_count), step.feature_names_in_).loc[selection].tolist()
    indexer = selection if isinstance(selection, slice) else np.asarray(list(selection))
    return np.arange(input_count)[indexer].tolist()


def unwrap_regressor(estimator: Any) -> Composition:
    """Return the composition of ``estimator``, or raise unless it ends in a fitted regressor."""
    composition = unwrap_estimator(estimator)
    check_is_fitted(composition.final)
    if not hasattr(composition.final, "_get_fit_state"):
        raise TypeError(
            "Expected a KerasMPGRegressor, alone or inside a Pipeline, a search with refit=True "
            f"or a TransformedTargetRegressor; got {type(composition.final).__name__}."
        )
    return composition


def get_target_names(target_count: int, *, estimator: Any = None, y: Any = None) -> list[Hashable]:
    """Return the target names of a fitted ``estimator``, or else of ``y``, or else indices."""
    wrappers, _, regressor = unwrap_estimator(estimator)
    candidates = [getattr(item, "target_names_in_", ()) for item in (*wrappers, regressor)]
    candidates.append(getattr(y, "columns", [getattr(y, "name", None)]))
    for names in candidates:
        are_strings = all(isinstance(name, str) and name for name in names)
        if are_strings and len(set(names)) == target_count:
            return list(names)
    return list(range(target_count))
