"""An ONNX graph builder, and the dense and sparse column blocks that steps exchange."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from skmpg._preprocessing.column_data import ColumnData

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "absolute": "Abs",
    **{name: name.title() for name in ("floor", "sqrt", "exp", "log", "sin")},
}
_PREDICATES = {"isnan": "IsNaN", "equal": "Equal", "greater": "Greater", "less": "Less"}
# onnxruntime lacks these ufuncs, supports them for doubles only in later versions, or uses
# another sign convention, so they are composed from other operators.
_DERIVED_UFUNCS: dict[str, Callable[..., Any]] = {
    "floor_divide": lambda x, y: np.floor(x / y),
    "remainder": lambda x, y: x - x // y * y,
    "cos": lambda x: np.sin(x + np.pi / 2),
    "square": lambda x: x * x,
    "exp2": lambda x: 2**x,
    "expm1": lambda x: np.exp(x) - 1,
    "log1p": lambda x: np.log(x + 1),
    "log2": lambda x: np.log(x) / np.log(2),
    "log10": lambda x: np.log(x) / np.log(10),
    "bitwise_and": np.minimum,
}

# The first versions with string operators, and with lookups of doubles.
OPSETS = {"": 20, "ai.onnx.ml": 4, "com.microsoft": 1}
IR_VERSION = 9
BOOL, DOUBLE = TensorProto.BOOL, TensorProto.DOUBLE
INT64, STRING = TensorProto.INT64, TensorProto.STRING
# onnxruntime's error includes the name of the failed node, so that name carries the message.
REJECTION_PREFIX = "skmpg rejects the input: "


@dataclass(frozen=True)
class DenseBlock:
    """A tensor of shape (rows, width)."""

    tensor: str
    width: int = 1
    type: int = DOUBLE
    column_name: Hashable = None  # Only set for a single column.
    data: ColumnData | None = None  # The values in X, if no step has transformed the column.

    @property
    def has_timestamps(self) -> bool:
        return self.data is not None and self.data.type_code in "mM"


@dataclass(frozen=True)
class SparseBlock:
    """``width`` columns with a few nonzero entries in each row.

    ``indices`` has shape (rows, any). It holds their column indices, padded with ``width``.
    """

    indices: str
    width: int
    weights: str | None = None  # If None, each entry is 1.


Blocks: TypeAlias = Sequence[DenseBlock | SparseBlock]


class Graph:
    """Collects nodes and constants. Tensors are referred to by name."""

    def __init__(self, input_names: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        # Generated names have more leading underscores than any input, so they cannot collide.
        underscore_count = max(len(name) - len(name.lstrip("_")) for name in input_names)
        self._prefix = "_" * (underscore_count + 1)
        self._counter = count()

    def make_name(self) -> str:
        return f"{self._prefix}{next(self._counter)}"

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and return its output. An input that is not a ``str`` is a constant."""
        return self.add_node(1, operator, *inputs, **attributes)[0]

    def add_node(self, n_outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [self.make_name() for _ in range(n_outputs)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def _add_constant(self, value: Any) -> str:
        name = self.make_name()
        self.constants.append(_to_tensor_proto(value, name))
        return name

    def to_double(self, tensor: str) -> str:
        return self("Cast", tensor, to=DOUBLE)

    def look_up(self, tensor: str, mapping: Mapping[Any, int], default: int) -> str:
        """Map strings, integers or doubles through ``mapping``, which must not be empty."""
        return self(
            "LabelEncoder",
            tensor,
            domain="ai.onnx.ml",
            keys_tensor=_to_tensor_proto(list(mapping)),
            values_tensor=_to_tensor_proto(list(mapping.values())),
            default_tensor=_to_tensor_proto([default]),
        )

    def look_up_numbers(
        self, column: DenseBlock, mapping: Mapping[Any, int], missing: int, default: int
    ) -> str:
        """Map a numeric column, with ``missing`` as the result for NaN.

        Integers are not cast to double, because long identifiers would lose digits.
        """
        if column.type == INT64 and not column.has_timestamps:
            by_integer = {
                int(key): value
                for key, value in mapping.items()
                if abs(key) < 2**63 and key == int(key)
            }
            return self.look_up(column.tensor, {0: default} | by_integer, default)
        x = self.to_matrix([column])
        by_float = {float(key): value for key, value in mapping.items()}
        is_missing = self("IsNaN", x)
        mapped = self.look_up(x, {0.0: default} | by_float, default)
        return self("Where", is_missing, missing, mapped)

    def fail_if(self, tensor: str, condition: str, message: str, dtype: type = np.float64) -> str:
        """Return ``tensor``, but fail the run if any element of ``condition`` is true.

        ONNX has no assertion operator, so this gathers an index that is out of range.
        """
        index = self("Cast", condition, to=INT64)
        name = f"{REJECTION_PREFIX}{message} [{self.make_name()}]"
        return self("Add", tensor, self("Gather", np.zeros(1, dtype), index, name=name))

    def to_matrix(self, blocks: Blocks) -> str:
        """Concatenate ``blocks`` into one dense tensor of doubles."""
        tensors = [self._to_dense(block) for block in blocks]
        return tensors[0] if len(tensors) == 1 else self("Concat", *tensors, axis=1)

    def split_columns(self, blocks: Blocks) -> list[DenseBlock]:
        """Return one dense block of width 1 for each column of ``blocks``."""
        columns: list[DenseBlock] = []
        for block in blocks:
            if isinstance(block, SparseBlock):
                block = DenseBlock(self._to_dense(block), block.width)
            width = block.width
            if width == 1:
                columns.append(block)
                continue
            tensors = self.add_node(width, "Split", block.tensor, axis=1, num_outputs=width)
            columns += [
                DenseBlock(tensor, 1, block.type, index) for index, tensor in enumerate(tensors)
            ]
        return columns

    def _to_dense(self, block: DenseBlock | SparseBlock) -> str:
        if isinstance(block, DenseBlock):
            if block.type == STRING:
                problem = "holds strings, but the next step requires numbers"
                raise make_export_error(block.column_name, problem, "Convert it in X")
            if block.has_timestamps:
                fix = "Use make_mpg_pipeline to encode them"
                raise make_export_error(block.column_name, "holds timestamps or durations", fix)
            return block.tensor if block.type == DOUBLE else self.to_double(block.tensor)
        indices = self("Unsqueeze", block.indices, [2])
        one_hot = self.to_double(self("Equal", indices, np.arange(block.width)))
        if block.weights:
            one_hot = self("Mul", one_hot, self("Unsqueeze", block.weights, [2]))
        return self("ReduceSum", one_hot, [1], keepdims=0)


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbolic array of doubles. Each NumPy operation on it adds nodes to the graph.

    Boolean results are represented as 1.0 and 0.0.
    """

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph = graph
        self.name = name

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any) -> "Tensor":
        graph = self.graph
        name = function.__name__ if method == "__call__" else method
        if name in _DERIVED_UFUNCS:
            return _DERIVED_UFUNCS[name](*inputs)
        operands = map(_to_operand, inputs)
        if name in _PREDICATES:
            return Tensor(graph, graph.to_double(graph(_PREDICATES[name], *operands)))
        return Tensor(graph, graph(_OPERATORS[name], *operands))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        condition, *choices = map(_to_operand, args)
        mask = self.graph("Cast", condition, to=BOOL)
        return Tensor(self.graph, self.graph("Where", mask, *choices))


def count_columns(blocks: Blocks) -> int:
    return sum(block.width for block in blocks)


def make_export_error(column_name: Hashable, problem: str, fix: str) -> ValueError:
    return ValueError(f"Cannot export to ONNX: column {column_name!r} {problem}. {fix}.")


def _to_operand(value: Any) -> Any:
    return value.name if isinstance(value, Tensor) else np.asarray(value, float)


def _to_tensor_proto(value: Any, name: str | None = None) -> TensorProto:
    is_text = isinstance(value, list) and isinstance(value[0], str)
    array = np.asarray(value, dtype=object if is_text else None)
    return numpy_helper.from_array(array, name)
