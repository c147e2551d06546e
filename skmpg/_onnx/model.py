"""Build the ONNX model of a fitted estimator, and check it against ``predict``."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from skmpg._base.row_warnings import suppress_row_warnings
from skmpg._base.wrappers import unwrap_regressor
from skmpg._intervals.calibration import Calibration
from skmpg._intervals.prediction import (
    check_intervals,
    check_quantile_levels,
    predict_quantiles,
    symmetrize_levels,
)
from skmpg._intervals.target_transform import (
    find_invertible_range,
    infer_zero_floor,
    invert_target_transform,
)
from skmpg._model import operations as op
from skmpg._model.state import FitState
from skmpg._onnx.graph import DOUBLE, IR_VERSION, OPSETS, Blocks, DenseBlock, Graph, Tensor
from skmpg._onnx.inputs import make_input_info, read_inputs
from skmpg._onnx.network import write_operations, write_regressor
from skmpg._onnx.runtime import check_edge_values, check_outputs, open_session
from skmpg._onnx.transformers import write_inverse_transform, write_transformer
from skmpg._preprocessing.records import convert_records

# The graph is compared with predict on at most this many rows, evenly spaced over X.
_MAX_CHECKED_ROWS = 2000
_MAX_CHECKED_ELEMENTS = 10_000_000  # The checked rows of a sparse X are converted to dense.


def build_model(estimator: Any, X: Any, quantiles: Any) -> onnx.ModelProto:
    composition = unwrap_regressor(estimator)
    fit_state = composition.final._get_fit_state()
    X = convert_records(X, estimator)
    X = X if hasattr(X, "shape") else np.asarray(X)
    max_row_count = max(min(_MAX_CHECKED_ROWS, _MAX_CHECKED_ELEMENTS // X.shape[-1]), 1)
    row_slice = slice(None, None, X.shape[0] // max_row_count + 1)
    X_sample = X.iloc[row_slice] if hasattr(X, "iloc") else X[row_slice]
    predicted = estimator.predict(X_sample)
    expected = np.asarray(predicted).reshape(len(predicted), -1)
    if hasattr(X, "columns"):  # Read every row, to collect all spellings of the categories.
        inputs, feed = read_inputs(X)
        feed = {name: array[row_slice] for name, array in feed.items()}
    else:
        inputs, feed = read_inputs(X_sample)

    graph = Graph(list(feed))
    blocks = _reorder_inputs(estimator, inputs)
    for step in composition.steps:
        blocks = write_transformer(graph, step, blocks)
    y = write_regressor(graph, fit_state.predictor.operations, blocks)
    for transformer in composition.target_transformers:
        y = write_inverse_transform(graph, transformer, y)
    output_name = "prediction"
    while output_name in feed:
        output_name += "_"
    outputs = {output_name: (y, expected)}
    if quantiles is not None:
        if "quantiles" in feed:
            raise ValueError("X has a column 'quantiles', which is the output's name. Rename it.")
        levels = check_quantile_levels(quantiles)
        tensor = _write_quantiles(graph, fit_state, composition.target_transformers, blocks, levels)
        # The graph does not widen the quantiles of rows that trigger a warning.
        with suppress_row_warnings():
            outputs["quantiles"] = tensor, predict_quantiles(estimator, X_sample, quantiles)

    model = _assemble_model(graph, inputs, outputs)
    session = open_session(model)
    check_outputs(session, feed, [values for _, values in outputs.values()])
    check_edge_values(session, estimator, inputs, feed, expected.std(axis=0))
    return model


def _write_quantiles(
    graph: Graph,
    fit_state: FitState,
    target_transformers: list[Any],
    blocks: Blocks,
    levels: np.ndarray,
) -> str:
    """Return a tensor of the shape that ``predict_quantiles`` returns."""
    mirrored_levels, tail_index = symmetrize_levels(levels)
    calibration = check_intervals(fit_state, mirrored_levels[0], f"quantiles={levels.tolist()}")
    if not isinstance(calibration, Calibration):
        raise ValueError(
            "Cannot export quantiles of a model that skmpg 0.3 or earlier calibrated. "
            "Refit it from scratch, or export it with quantiles=None."
        )

    def trace_operations(operations: op.Operations, x: Any) -> Any:
        if x is blocks:
            return Tensor(graph, write_regressor(graph, operations, blocks))
        return Tensor(graph, write_operations(graph, operations, x.name))

    predictor = fit_state.predictor
    features = trace_operations(predictor.encoder, blocks)
    predicted = trace_operations(predictor.body, features)
    values = calibration.compute_quantiles(
        trace_operations, predictor.target_scaling, blocks, features, predicted, mirrored_levels
    )
    target_range: Any = calibration.target_range
    for transformer in target_transformers:
        clip = op.Clip(*find_invertible_range(transformer, target_range))
        values = trace_operations((clip,), values)
        values = Tensor(graph, write_inverse_transform(graph, transformer, values.name))
        _, target_range = invert_target_transform(transformer, target_range[None], target_range)
    if target_range is not calibration.target_range:
        values = np.maximum(values, infer_zero_floor(target_range))

    # A decreasing target transform swaps each level with its mirror image.
    tails = [graph("Gather", values.name, index, axis=0) for index in (tail_index, -1 - tail_index)]
    is_lower_tail = (levels <= 0.5)[:, None, None]
    selected = graph("Where", is_lower_tail, graph("Min", *tails), graph("Max", *tails))
    result = graph("Transpose", selected, perm=[1, 2, 0])
    return graph("Squeeze", result, [1]) if predictor.target_count == 1 else result


def _reorder_inputs(estimator: Any, inputs: list[DenseBlock]) -> Blocks:
    """Return the columns of a DataFrame in the order of ``feature_names_in_``."""
    if inputs[0].data is None or not hasattr(estimator, "feature_names_in_"):
        return inputs
    by_name = {column.column_name: column for column in inputs}
    if missing := [name for name in estimator.feature_names_in_ if name not in by_name]:
        raise ValueError(f"X must have all the columns seen in fit, but lacks {missing}.")
    return [by_name[name] for name in estimator.feature_names_in_]


def _assemble_model(
    graph: Graph, inputs: list[DenseBlock], outputs: dict[str, tuple[str, np.ndarray]]
) -> onnx.ModelProto:
    """Return the model. ``outputs`` maps each name to its tensor and an array of its shape."""
    nodes = list(graph.nodes)
    output_infos = []
    for name, (tensor, values) in outputs.items():
        nodes.append(helper.make_node("Identity", [tensor], [name]))
        shape: list[str | int] = ["rows", *values.shape[1:]]
        output_infos.append(helper.make_tensor_value_info(name, DOUBLE, shape))
    input_infos = list(map(make_input_info, inputs))
    proto = helper.make_graph(nodes, "skmpg", input_infos, output_infos, graph.constants)
    domains = sorted({node.domain for node in nodes})
    opsets = [helper.make_opsetid(domain, OPSETS[domain]) for domain in domains]
    return helper.make_model(
        proto, ir_version=IR_VERSION, opset_imports=opsets, producer_name="skmpg"
    )
