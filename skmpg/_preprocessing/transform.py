"""Transform rows with fitted steps, faster than scikit-learn does for the default preprocessor."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.compose import ColumnTransformer

from skmpg._base.wrappers import flatten_steps, is_library_class, iter_branches
from skmpg._preprocessing.blocks import Block, build_dense_matrix, build_sparse_matrix
from skmpg._preprocessing.column_data import ColumnData, as_eager, get_columns
from skmpg._preprocessing.scalers import Arithmetic, get_scaler_arithmetic


def apply_steps(steps: list[Any], X: Any) -> Any:
    for step in steps:
        X = _transform(step, X)
    return X


def _transform(preprocessor: Any, X: Any) -> Any:
    """Return what ``preprocessor.transform(X)`` does, but faster.

    scikit-learn slices, validates and joins frames for each step, which takes far longer than
    encoding one row. Here the steps write directly into one matrix.
    """
    branches = _get_default_branches(preprocessor)
    columns = branches and _get_fitted_columns(preprocessor, X)
    if not branches or not columns:
        return preprocessor.transform(X)
    shape = len(columns[0]), max(outputs.stop for outputs in preprocessor.output_indices_.values())
    build_matrix = build_sparse_matrix if preprocessor.sparse_output_ else build_dense_matrix
    return build_matrix(_iter_blocks(branches, dict(enumerate(columns))), shape)


class _EncoderBranch(NamedTuple):
    """One transformer of a preprocessor: a column step, and any scaling of its numbers."""

    step: Any
    scaling: Arithmetic
    inputs: list[int]


def _get_default_branches(preprocessor: Any) -> list[_EncoderBranch] | None:
    """Return the branches of a fitted preprocessor, or None if it has any other steps."""
    if not (isinstance(preprocessor, ColumnTransformer) and is_library_class(preprocessor)):
        return None
    if preprocessor.transformer_weights or not hasattr(preprocessor, "transformers_"):
        return None
    branches = []
    for _, transformer, inputs, *_ in iter_branches(preprocessor, preprocessor.n_features_in_):
        step, *scalers = flatten_steps(transformer) or [None]
        is_column_step = is_library_class(step) and hasattr(step, "_encode")
        if step is None or not is_column_step or len(scalers) > 1:
            return None
        scaling = get_scaler_arithmetic(scalers[0]) if scalers else []
        if scaling is None or (scalers and hasattr(step, "_blocks")):
            return None
        if (step._container or get_config()["transform_output"]) != "default":
            return None
        branches.append(_EncoderBranch(step, scaling, inputs))
    all_inputs = sorted(index for branch in branches for index in branch.inputs)
    return branches if all_inputs == list(range(preprocessor.n_features_in_)) else None


def _get_fitted_columns(preprocessor: ColumnTransformer, X: Any) -> list[ColumnData] | None:
    """Return the columns in the order of fit, or None if scikit-learn must validate ``X``."""
    names = getattr(preprocessor, "feature_names_in_", None)
    if names is None or not hasattr(X, "columns"):
        is_array = names is None and type(X) is np.ndarray and X.size
        return (
            get_columns(X) if is_array and X.shape[1:] == (preprocessor.n_features_in_,) else None
        )
    labels = X.columns.tolist() if isinstance(X, pd.DataFrame) else as_eager(X).columns
    has_unique_names = len(set(labels)) == len(labels) and set(map(type, labels)) == {str}
    if not (has_unique_names and set(labels).issuperset(names) and X.shape[0]):
        return None
    return get_columns(X, names.tolist())


def _iter_blocks(branches: list[_EncoderBranch], columns: dict[int, ColumnData]) -> Iterator[Block]:
    for step, scaling, inputs in branches:
        selected = [columns.pop(index) for index in inputs]
        if hasattr(step, "_blocks"):
            yield from step._blocks(selected)
            continue
        numbers = step._encode(selected)
        for function, operand in scaling:
            function(numbers, operand, out=numbers)
        yield numbers
