"""The graph inputs for ``X``, and the arrays to feed them, as described in docs/deployment.md."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from onnx import ValueInfoProto, helper
from scipy import sparse

from skmpg._onnx.graph import STRING, DenseBlock, make_export_error
from skmpg._preprocessing.column_data import ColumnData, get_columns

NOT_A_TIME = np.iinfo(np.int64).min
UNSEEN_CATEGORY = "unheardof"
_ARRAY_INPUT = "X"


def read_inputs(X: Any) -> tuple[list[DenseBlock], dict[str, np.ndarray]]:
    """Return an input for each column of a DataFrame, or one for an array, and their feed."""
    if hasattr(X, "columns"):
        columns = get_columns(X)
        feed = {str(data.name): _to_feed_array(data)[:, None] for data in columns}
        inputs = [
            DenseBlock(name, 1, helper.np_dtype_to_tensor_dtype(array.dtype), data.name, data)
            for data, (name, array) in zip(columns, feed.items(), strict=True)
        ]
        return inputs, feed
    array = X.toarray() if sparse.issparse(X) else np.asarray(X)
    if array.dtype.kind not in "biuf":
        raise ValueError("Cannot export to ONNX from an array of mixed types. Pass a DataFrame.")
    array = array.astype(np.float32 if array.dtype == np.float32 else float)
    tensor_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return [DenseBlock(_ARRAY_INPUT, array.shape[1], tensor_type)], {_ARRAY_INPUT: array}


def make_input_info(block: DenseBlock) -> ValueInfoProto:
    description = ""
    if block.data and block.has_timestamps:
        description = f"A count of '{_get_time_unit(block.data)}'"
        if block.data.type_code == "M":
            description += " since 1970 (UTC, if the column has a time zone)"
        description += ". The lowest int64 is a missing value."
    shape: list[str | int] = ["rows", block.width]
    return helper.make_tensor_value_info(block.tensor, block.type, shape, description)


def get_ticks_per_second(data: ColumnData) -> float:
    return float(np.timedelta64(1, "s") / np.array(1, f"timedelta64[{_get_time_unit(data)}]"))


def _get_time_unit(data: ColumnData) -> str:
    return np.datetime_data(data.times.dtype)[0]


def iter_edge_values(column: DenseBlock, array: np.ndarray) -> Iterator[tuple[str, Any, list[Any]]]:
    """Yield a missing value and an unseen category, where the column's type allows them.

    Each item holds a description, the value to feed, and the DataFrame values it may represent.
    """
    if column.type == STRING:
        yield "a missing value", "", [np.nan, None]
        yield "an unseen category", UNSEEN_CATEGORY, [UNSEEN_CATEGORY]
    elif column.has_timestamps:
        yield "a missing value", NOT_A_TIME, [None]
    elif array.dtype.kind == "f":
        yield "a missing value", np.nan, [np.nan]
    elif array.dtype.kind == "i":
        unseen = int(array.max()) + 1
        yield "an unseen category", unseen, [unseen]


def _to_feed_array(data: ColumnData) -> np.ndarray:
    if isinstance(data.values.dtype, pd.PeriodDtype):
        fix = "Convert it with .dt.to_timestamp() in X"
        raise make_export_error(data.name, "holds periods", fix)
    if data.type_code in "mM":
        return data.times.view(np.int64)
    if isinstance(data.values, pd.Categorical):
        data = ColumnData(data.name, np.asarray(data.values))
    if data.type_code not in "biuf":
        # onnxruntime calls str on each object, which corrupts bytes and converts None to "None".
        array = np.asarray(data.values, dtype=object)
        if any(isinstance(value, bytes) for value in data.unique_values):
            raise make_export_error(data.name, "holds bytes", "Decode it in X")
        if "none" in data.categories and any(value is None for value in array):
            fix = 'Fill its missing values with "", both in X and in the input to the graph'
            raise make_export_error(data.name, "holds both None and the string 'None'", fix)
        return array
    if not isinstance(data.values, np.ndarray) or data.values.dtype == np.float16:
        return data.to_floats()  # A nullable dtype needs NaN for its missing values.
    return data.values.astype(np.int64) if data.type_code in "iu" else data.values
