"""Fitted transformers in ONNX.

skmpg's column transformers and scikit-learn's scalers, imputer and one-hot encoder are converted
here, to keep double precision and to handle missing values and unseen categories exactly.
skl2onnx converts the rest.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import pandas as pd
from scipy import sparse
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from skmpg._base.wrappers import flatten_steps, is_library_class, iter_branches
from skmpg._onnx.categorical import write_categories, write_text
from skmpg._onnx.graph import (
    OPSETS,
    STRING,
    Blocks,
    DenseBlock,
    Graph,
    SparseBlock,
    Tensor,
    count_columns,
)
from skmpg._onnx.inputs import UNSEEN_CATEGORY
from skmpg._onnx.numeric import write_numbers, write_times
from skmpg._onnx.runtime import call_or_none, open_session, run_session
from skmpg._preprocessing.scalers import Arithmetic, get_scaler_arithmetic
from skmpg.columns import LevelEncoder, NumberReader, TextEncoder, TimeEncoder

_TENSOR_TYPES = {"O": StringTensorType, "d": DoubleTensorType, "f": FloatTensorType}
_PROBE_NUMBER = -12_345.678  # An unlikely category, and outside the domain of most functions.
_COLUMN_WRITERS: dict[type, Callable[[Graph, Any, DenseBlock], Blocks]] = {
    TimeEncoder: write_times,
    LevelEncoder: write_categories,
    TextEncoder: write_text,
}
_INVERSES: dict[Any, np.ufunc] = {np.add: np.subtract, np.multiply: np.divide}
_INVERSES |= {inverse: function for function, inverse in _INVERSES.items()}
# A string tensor has no null, so a missing value is converted to one of these strings.
_NULL_STRINGS = ("", "nan", "None", "<NA>")


def write_transformer(graph: Graph, step: Any, blocks: Blocks) -> Blocks:
    step_type = type(step)  # A subclass may override transform, so the exact type must match.
    if step_type is FunctionTransformer and not step.func:
        return blocks
    if isinstance(step, ColumnTransformer | FeatureUnion) and is_library_class(step):
        return _write_branches(graph, step, graph.split_columns(blocks))
    if step_type is NumberReader:
        return write_numbers(graph, step.columns_, graph.split_columns(blocks))
    if step_type in _COLUMN_WRITERS:
        return [
            block
            for encoding, column in zip(step.columns_, graph.split_columns(blocks), strict=True)
            for block in _COLUMN_WRITERS[step_type](graph, encoding, column)
        ]
    if step_type is OneHotEncoder:
        return _write_one_hot_encoder(graph, step, graph.split_columns(blocks))
    if step_type is SimpleImputer and pd.isna(step.missing_values):
        return _write_imputer(graph, step, graph.split_columns(blocks))
    if (arithmetic := get_scaler_arithmetic(step)) is not None:
        scaled = _write_arithmetic(graph, arithmetic, graph.to_matrix(blocks))
        return [DenseBlock(scaled, count_columns(blocks))]
    if step_type is FunctionTransformer:
        traced = _trace_function(graph, step.func, step.kw_args, graph.to_matrix(blocks))
        if traced:
            return [DenseBlock(traced, count_columns(blocks))]
    return _write_with_skl2onnx(graph, step, blocks)


def write_inverse_transform(graph: Graph, step: Any, y: str) -> str:
    """Apply the inverse of the target transformer ``step`` to ``y``."""
    if (steps := flatten_steps(step)) != [step]:
        for inner_step in reversed(steps):
            y = write_inverse_transform(graph, inner_step, y)
        return y
    if (arithmetic := get_scaler_arithmetic(step)) is not None:
        inverse = [
            (_INVERSES[function], operand)
            for function, operand in reversed(arithmetic)
            if function in _INVERSES
        ]
        return _write_arithmetic(graph, inverse, y)
    if type(step) is FunctionTransformer:
        if not step.inverse_func:
            return y
        if traced := _trace_function(graph, step.inverse_func, step.inv_kw_args, y):
            return traced
    raise ValueError(
        f"Cannot export the target transform {step!r} to ONNX. Logarithms, powers, arithmetic and "
        "scikit-learn's scalers are supported. Otherwise, export `regressor_` and apply the "
        "inverse transform to its output."
    )


def _write_arithmetic(graph: Graph, arithmetic: Arithmetic, x: str) -> str:
    for function, operand in arithmetic:
        x = function(Tensor(graph, x), operand).name
    return x


def _trace_function(graph: Graph, function: Any, kwargs: Any, x: str) -> str | None:
    """Call ``function`` on a symbolic tensor, or return None if it requires a concrete array."""
    try:
        return function(Tensor(graph, x), **kwargs or {}).name
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _write_branches(graph: Graph, step: Any, columns: list[DenseBlock]) -> Blocks:
    outputs: list[DenseBlock | SparseBlock] = []
    for branch in iter_branches(step, len(columns)):
        blocks: Blocks = [columns[index] for index in branch.inputs]
        for inner_step in flatten_steps(branch.transformer):
            blocks = write_transformer(graph, inner_step, blocks)
        if branch.weight is not None:
            weighted = graph("Mul", graph.to_matrix(blocks), float(branch.weight))
            blocks = [DenseBlock(weighted, count_columns(blocks))]
        outputs += blocks
    return outputs


def _write_imputer(graph: Graph, step: SimpleImputer, columns: list[DenseBlock]) -> Blocks:
    outputs = []
    missing_masks = []
    for column, fill_value in zip(columns, step.statistics_, strict=True):
        if column.type == STRING:
            null_indicator = graph.look_up(column.tensor, dict.fromkeys(_NULL_STRINGS, 1), 0)
            is_missing = graph("Equal", null_indicator, 1)
            tensor = graph("Where", is_missing, [str(fill_value)], column.tensor)
            imputed = replace(column, tensor=tensor)
        else:
            x = graph.to_matrix([column])
            is_missing = graph("IsNaN", x)
            tensor = graph("Where", is_missing, float(fill_value), x)
            imputed = DenseBlock(tensor, column_name=column.column_name)
        missing_masks.append(is_missing)
        if not pd.isna(fill_value):  # SimpleImputer drops a column that was empty in fit.
            outputs.append(imputed)
    if step.add_indicator:
        for index in step.indicator_.features_:
            outputs.append(DenseBlock(graph.to_double(missing_masks[index])))
    return outputs


def _write_one_hot_encoder(graph: Graph, step: OneHotEncoder, columns: list[DenseBlock]) -> Blocks:
    # Encoding each category once gives its output index, after any grouping and dropping.
    row_count = max(map(len, step.categories_))
    probe = pd.DataFrame(
        {index: np.resize(values, row_count) for index, values in enumerate(step.categories_)}
    )
    probe.columns = getattr(step, "feature_names_in_", probe.columns)
    encoded = sparse.csr_array(step.transform(probe))
    infrequent_categories = getattr(step, "infrequent_categories_", [None] * len(columns))
    drop_indices = [None] * len(columns) if step.drop_idx_ is None else step.drop_idx_

    blocks = []
    start = 0
    for column, categories, infrequent, drop_index in zip(
        columns, step.categories_, infrequent_categories, drop_indices, strict=True
    ):
        width = len(categories)
        if infrequent is not None:
            width -= len(infrequent) - 1
        if drop_index is not None:
            width -= 1
        one_hot = encoded[: len(categories), start : start + width]
        start += width
        # A dropped category has a row of zeros, and gets the padding index `width`.
        indices = (width - one_hot @ np.arange(width, 0, -1)).astype(int).tolist()
        unseen_index = -1 if step.handle_unknown == "error" else width
        if infrequent is not None and step.handle_unknown not in ("error", "ignore"):
            unseen_index = indices[int(pd.Index(categories).get_indexer(infrequent[:1])[0])]
        category_indices = dict(zip(categories.tolist(), indices, strict=True))
        index = _write_category_index(graph, column, category_indices, unseen_index)
        if unseen_index < 0:
            message = f"column {column.column_name!r} has an unseen category"
            index = graph.fail_if(index, graph("Less", index, 0), message, np.int64)
        if width:
            blocks.append(SparseBlock(index, width))
    return blocks


def _write_category_index(
    graph: Graph, column: DenseBlock, indices: dict[Any, int], unseen_index: int
) -> str:
    missing_index = next((index for key, index in indices.items() if pd.isna(key)), unseen_index)
    by_category = {key: index for key, index in indices.items() if not pd.isna(key)}
    if column.type != STRING:
        return graph.look_up_numbers(column, by_category, missing_index, unseen_index)
    by_string = dict.fromkeys(_NULL_STRINGS, missing_index)
    by_string |= {str(key): index for key, index in by_category.items()}
    return graph.look_up(column.tensor, by_string, unseen_index)


def _write_with_skl2onnx(graph: Graph, step: Any, blocks: Blocks) -> Blocks:
    dense_blocks = [block for block in blocks if isinstance(block, DenseBlock)]
    shape = (1, count_columns(blocks))
    is_text = all(isinstance(block, DenseBlock) and block.type == STRING for block in blocks)
    if is_text:
        x = graph("Concat", *(block.tensor for block in dense_blocks), axis=1)
        probe_rows = [np.full(shape, UNSEEN_CATEGORY, object)]
    else:
        x = graph.to_matrix(blocks)
        # float64 keeps the digits of large values, but some converters support only float32.
        probe_rows = [np.full(shape, _PROBE_NUMBER, dtype) for dtype in (np.float64, np.float32)]
    for probe_row in probe_rows:
        try:
            model = _convert_step(step, probe_row)
            width = len(step.get_feature_names_out())
        except Exception as error:  # The errors of these libraries share no base class.
            last_error = error
            continue
        for predicate, value in (("IsNaN", np.nan), ("IsInf", np.inf)):
            if not is_text and _rejects_row(step, np.full_like(probe_row, value)):
                x = graph.fail_if(x, graph(predicate, x), "the input holds NaN or infinity")
        return [DenseBlock(_inline_model(graph, model, x), width)]
    names = [block.column_name for block in dense_blocks if block.column_name is not None]
    location = f" on the columns {names}" if names else ""
    raise ValueError(
        f"Cannot export {step!r}{location} to ONNX, because skl2onnx cannot convert it: "
        f"{last_error}. Apply it before the graph."
    ) from last_error


def _convert_step(step: Any, probe_row: np.ndarray) -> onnx.ModelProto:
    """Convert ``step`` for inputs with the dtype and the width of ``probe_row``."""
    opsets = {domain: OPSETS[domain] for domain in ("", "ai.onnx.ml")}
    input_type = _TENSOR_TYPES[probe_row.dtype.char]([None, probe_row.shape[1]])
    model = convert_sklearn(step, initial_types=[("x", input_type)], target_opset=opsets)
    if model.functions:
        raise ValueError("its graph calls local functions, which cannot be inlined")
    result = run_session(open_session(model), {"x": probe_row})
    if result is not None and np.isfinite(result).all() and _rejects_row(step, probe_row):
        raise ValueError("its graph accepts unseen values, for which the step raises an error")
    return model


def _rejects_row(step: Any, row: np.ndarray) -> bool:
    names = getattr(step, "feature_names_in_", None)
    X = row if names is None else pd.DataFrame(row, columns=names)
    return call_or_none(step.transform, X) is None


def _inline_model(graph: Graph, model: onnx.ModelProto, x: str) -> str:
    """Copy the nodes of ``model`` into ``graph``, with ``x`` as their input."""
    subgraph = onnx.compose.add_prefix(model, f"{graph.make_name()}/").graph
    input_info = subgraph.input[0]
    source = graph("Cast", x, to=input_info.type.tensor_type.elem_type)
    for node in subgraph.node:
        node.input[:] = [source if name == input_info.name else name for name in node.input]
    graph.nodes += subgraph.node
    graph.constants += subgraph.initializer
    return graph.to_double(subgraph.output[0].name)
