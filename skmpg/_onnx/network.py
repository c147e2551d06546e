"""The regressor's operations as ONNX nodes, all in double precision as in ``predict``."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto
from scipy import sparse

from skmpg._model import operations as op
from skmpg._onnx.graph import Blocks, DenseBlock, Graph, SparseBlock


def write_regressor(graph: Graph, operations: op.Operations, blocks: Blocks) -> str:
    # A leading projection reads the blocks directly, so that sparse ones stay sparse.
    if isinstance(operations[0], op.Project):
        x = _write_projection(graph, operations[0].matrix, blocks)
        operations = operations[1:]
    else:
        x = graph.to_matrix(blocks)
    # A later clip could turn NaN or infinity into a finite prediction.
    is_not_finite = graph("IsNaN", graph("ReduceSum", graph("Mul", x, 0.0), [1]))
    x = graph.fail_if(x, is_not_finite, "the input holds NaN or infinity")
    return write_operations(graph, operations, x)


def write_operations(graph: Graph, operations: op.Operations, x: str) -> str:
    for operation in operations:
        x = OPERATIONS[type(operation)](graph, operation, x)
    return x


def _write_projection(graph: Graph, matrix: sparse.csr_array, blocks: Blocks) -> str:
    """Multiply ``blocks`` by ``matrix``.

    A sparse block gathers its rows of ``matrix``, so its cost does not depend on its width.
    """
    tensors = []
    kernels = []
    start = 0
    for block in blocks:
        rows = matrix[start : start + block.width]
        start += block.width
        if isinstance(block, DenseBlock):
            tensors.append(graph.to_matrix([block]))
            kernels.append(rows.toarray())
        elif len(used_columns := np.unique(rows.indices)):
            tensors.append(_write_embedding_sum(graph, rows[:, used_columns].toarray(), block))
            kernels.append(np.eye(matrix.shape[1])[used_columns])
    return graph("MatMul", graph("Concat", *tensors, axis=1), np.vstack(kernels).astype(float))


def _write_embedding_sum(graph: Graph, rows: np.ndarray, block: SparseBlock) -> str:
    """Sum the ``rows`` that ``block`` indexes, with its weights. Padding selects a zero row."""
    gathered = graph("Gather", np.vstack([rows, np.zeros(rows.shape[1])]), block.indices)
    if block.weights:
        gathered = graph("Mul", gathered, graph("Unsqueeze", block.weights, [2]))
    return graph("ReduceSum", gathered, [1], keepdims=0)


def _to_floats(array: Any) -> np.ndarray:
    return np.asarray(array, dtype=float)


def _write_affine(graph: Graph, x: str, scale: Any, shift: Any) -> str:
    return graph("Add", graph("Mul", x, _to_floats(scale)), _to_floats(shift))


def _write_replace_outliers(graph: Graph, operation: op.ReplaceOutliers, x: str) -> str:
    is_below = graph("Less", x, _to_floats(operation.low))
    is_above = graph("Greater", x, _to_floats(operation.high))
    is_outlier = graph("Or", is_below, is_above)
    inside = graph("Mul", x, _to_floats(operation.inside))
    return graph("Where", is_outlier, _to_floats(operation.outside), inside)


def _write_standardize(graph: Graph, operation: op.Standardize, x: str) -> str:
    centered = graph("Sub", x, _to_floats(operation.offset))
    return graph("Mul", centered, _to_floats(operation.factor))


def _write_clip(graph: Graph, clip: op.Clip, x: str) -> str:
    return graph("Min", graph("Max", x, _to_floats(clip.low)), _to_floats(clip.high))


def _write_soft_clip(graph: Graph, clip: op.SoftClip, x: str) -> str:
    x = graph("Clip", x, -1e150, 1e150)
    squared = graph("Mul", x, x)
    return graph("Div", x, graph("Sqrt", _write_affine(graph, squared, clip.limit**-2, 1)))


def _write_dense(graph: Graph, dense: op.Dense, x: str) -> str:
    x = graph("Add", graph("MatMul", x, _to_floats(dense.kernel)), _to_floats(dense.bias))
    return ACTIVATIONS[dense.activation](graph, x)


def _write_piecewise_linear(graph: Graph, encoding: op.PiecewiseLinear, x: str) -> str:
    member_count, column_count, bin_count, width = encoding.kernel.shape
    slope = encoding.slope.reshape(member_count, 1, -1)
    shift = encoding.shift.reshape(member_count, 1, -1)
    kernel = _to_floats(encoding.kernel).reshape(member_count, -1, width)
    x = graph("Gather", x, np.arange(column_count).repeat(bin_count), axis=1)
    x = _write_affine(graph, x, slope, shift)
    return graph("MatMul", graph("Clip", x, -1.0, 1.0), kernel)


def _write_asinh(graph: Graph, asinh: op.Asinh, x: str) -> str:
    # onnxruntime implements Asinh for float32 only.
    is_transformed = asinh.unit > 0
    centered = graph("Sub", x, _to_floats(asinh.origin))
    scaled = graph("Div", centered, np.where(is_transformed, asinh.unit, 1.0))
    magnitude = graph("Min", graph("Abs", scaled), 1e150)
    root = graph("Sqrt", graph("Add", graph("Mul", magnitude, magnitude), 1.0))
    logarithm = graph("Log", graph("Add", magnitude, root))
    return graph("Where", is_transformed, graph("Mul", graph("Sign", scaled), logarithm), x)


def _write_category_embedding(graph: Graph, embedding: op.CategoryEmbedding, x: str) -> str:
    codes = graph("Gather", x, np.arange(-embedding.column_count, 0), axis=1)
    indices = graph("Floor", graph("Add", codes, 0.5 - op.FIRST_CODE))
    indices = graph("Clip", indices, -1.0, float(embedding.kernel.shape[1]))
    indices = graph("Cast", indices, to=TensorProto.INT64)
    vectors = graph("Gather", _to_floats(embedding.table), indices, axis=1)
    return graph("ReduceSum", vectors, [2], keepdims=0)


def _write_merge(
    graph: Graph, operator: str, branches: Sequence[op.Operations], x: str, **attributes: Any
) -> str:
    """Apply each of ``branches`` to ``x``, and combine their outputs with ``operator``."""
    outputs = [write_operations(graph, branch, x) for branch in branches]
    return graph(operator, *outputs, **attributes)


def _reject_user_model(graph: Graph, _: op.Call, x: str) -> str:
    raise ValueError(
        "Cannot export a regressor with a user `model` to ONNX. Export its `model_` with Keras."
    )


OPERATIONS: dict[type, Callable[[Graph, Any, str], str]] = {
    op.Project: lambda graph, project, x: _write_projection(
        graph, project.matrix, [DenseBlock(x, project.matrix.shape[0])]
    ),
    op.Take: lambda graph, take, x: graph("Gather", x, take.columns.astype(np.int64), axis=-1),
    op.ReplaceOutliers: _write_replace_outliers,
    op.Asinh: _write_asinh,
    op.CategoryEmbedding: _write_category_embedding,
    op.Standardize: _write_standardize,
    op.Rescale: lambda graph, rescale, x: _write_affine(graph, x, rescale.scale, rescale.offset),
    op.Clip: _write_clip,
    op.SoftClip: _write_soft_clip,
    op.Dense: _write_dense,
    op.PiecewiseLinear: _write_piecewise_linear,
    op.Multiply: lambda graph, multiply, x: graph("Mul", x, _to_floats(multiply.factor)),
    op.Activation: lambda graph, operation, x: ACTIVATIONS[operation.activation](graph, x),
    op.Dropout: lambda graph, _, x: x,
    op.RepeatMembers: lambda graph, _, x: x,
    op.AverageMembers: lambda graph, _, x: graph("ReduceMean", x, [0], keepdims=0),
    op.Add: lambda graph, add, x: _write_merge(graph, "Add", [add.first, add.second], x),
    op.Product: lambda graph, product, x: _write_merge(
        graph, "Mul", [product.first, product.second], x
    ),
    op.Concatenate: lambda graph, concatenate, x: _write_merge(
        graph, "Concat", concatenate.branches, x, axis=-1
    ),
    op.Log: lambda graph, log, x: graph("Log", graph("Max", x, log.floor)),
    op.Call: _reject_user_model,
}


# onnxruntime implements most activations for float32 only, so they are composed from other
# operators.
def _write_elu(graph: Graph, x: str, alpha: float = 1.0) -> str:
    positive_part = graph("Max", x, 0.0)
    negative_part = _write_affine(graph, graph("Exp", graph("Min", x, 0.0)), alpha, -alpha)
    return graph("Add", positive_part, negative_part)


def _write_hard_sigmoid(graph: Graph, x: str) -> str:
    return graph("Clip", _write_affine(graph, x, 1 / 6, 0.5), 0.0, 1.0)


def _write_softplus(graph: Graph, x: str) -> str:
    tail = graph("Log", graph("Add", graph("Exp", graph("Neg", graph("Abs", x))), 1.0))
    return graph("Add", graph("Max", x, 0.0), tail)


def _write_gelu(graph: Graph, x: str) -> str:
    erf = graph("Erf", graph("Cast", graph("Mul", x, 0.5**0.5), to=TensorProto.FLOAT))
    return graph("Mul", x, _write_affine(graph, graph.to_double(erf), 0.5, 0.5))


def _write_squareplus(graph: Graph, x: str) -> str:
    root = graph("Sqrt", graph("Add", graph("Mul", x, x), 4.0))
    return graph("Mul", graph("Add", x, root), 0.5)


def _write_sigmoid_denominator(graph: Graph, x: str) -> str:
    return graph("Add", graph("Exp", graph("Neg", x)), 1.0)


ACTIVATIONS: dict[str, Callable[[Graph, str], str]] = {
    "celu": _write_elu,
    "elu": _write_elu,
    "exponential": lambda graph, x: graph("Exp", x),
    "gelu": _write_gelu,
    "hard_sigmoid": _write_hard_sigmoid,
    "hard_silu": lambda graph, x: graph("Mul", x, _write_hard_sigmoid(graph, x)),
    "hard_tanh": lambda graph, x: graph("Clip", x, -1.0, 1.0),
    "leaky_relu": lambda graph, x: graph("Max", x, graph("Mul", x, 0.2)),
    "linear": lambda graph, x: x,
    "log_sigmoid": lambda graph, x: graph("Neg", _write_softplus(graph, graph("Neg", x))),
    "mish": lambda graph, x: graph("Mul", x, graph("Tanh", _write_softplus(graph, x))),
    "relu": lambda graph, x: graph("Max", x, 0.0),
    "relu6": lambda graph, x: graph("Clip", x, 0.0, 6.0),
    "selu": lambda graph, x: graph(
        "Mul", _write_elu(graph, x, 1.6732632423543772), 1.0507009873554805
    ),
    "sigmoid": lambda graph, x: graph("Reciprocal", _write_sigmoid_denominator(graph, x)),
    "silu": lambda graph, x: graph("Div", x, _write_sigmoid_denominator(graph, x)),
    "softplus": _write_softplus,
    "softsign": lambda graph, x: graph("Div", x, graph("Add", graph("Abs", x), 1.0)),
    "squareplus": _write_squareplus,
    "tanh": lambda graph, x: graph("Tanh", x),
    "tanh_shrink": lambda graph, x: graph("Sub", x, graph("Tanh", x)),
}
ACTIVATIONS |= {"swish": ACTIVATIONS["silu"], "hard_swish": ACTIVATIONS["hard_silu"]}
