"""Run an exported graph in onnxruntime, and check that it matches ``predict``."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
import pandas as pd

from skmpg._base.row_warnings import suppress_row_warnings
from skmpg._onnx.graph import REJECTION_PREFIX, STRING, DenseBlock, make_export_error
from skmpg._onnx.inputs import iter_edge_values

Session: TypeAlias = onnxruntime.InferenceSession
Feed: TypeAlias = dict[str, np.ndarray]
# Relative to a prediction's magnitude plus the standard deviation of the predictions.
# scikit-learn scales float32 input in float32, which alone causes an error of about 1e-6.
_TOLERANCE = 1e-4


def open_session(model: onnx.ModelProto) -> Session:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised, so they need not be logged too.
    return Session(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def check_outputs(session: Session, feed: Feed, expected_outputs: list[np.ndarray]) -> None:
    """Raise ValueError if the run fails, or if its outputs differ from ``expected_outputs``."""
    try:
        outputs = session.run(None, feed)
    except Exception as error:  # onnxruntime's errors share no base class.
        match = re.search(rf"{REJECTION_PREFIX}(.*) \[_", str(error))
        raise ValueError(f"Cannot export to ONNX: {match[1] if match else error}.") from error
    for output, expected in zip(outputs, expected_outputs, strict=True):
        actual = output.reshape(len(expected), -1)
        expected = expected.reshape(len(expected), -1)
        mismatches = _find_mismatches(actual, expected, np.nan_to_num(expected).std(axis=0))
        if mismatches.any():
            raise ValueError(
                f"Cannot export to ONNX: on {mismatches.any(axis=1).sum()} rows of X the graph "
                f"differs from predict, for example {actual[mismatches][0]} instead of "
                f"{expected[mismatches][0]}. Check that skl2onnx supports the parameters of each "
                "transformer."
            )


def check_edge_values(
    session: Session, estimator: Any, inputs: list[DenseBlock], feed: Feed, std: np.ndarray
) -> None:
    """Compare with ``predict`` on a missing value and an unseen category, since X may have none.

    They replace each column of a DataFrame's first row in turn. A failed run is accepted.
    """
    row = {column.column_name: column.data.values[:1] for column in inputs if column.data}
    if not row:
        return
    row_feed = {name: array[:1] for name, array in feed.items()}
    for column in inputs:
        dtype = object if column.type == STRING else None  # NaN alone would be inferred as float.
        for description, feed_value, values in iter_edge_values(column, feed[column.tensor]):
            edge_array = np.full_like(row_feed[column.tensor], feed_value)
            actual = run_session(session, row_feed | {column.tensor: edge_array})
            if actual is None:
                continue
            for value in values:
                frame = pd.DataFrame(row | {column.column_name: pd.Series([value], dtype=dtype)})
                expected = call_or_none(estimator.predict, frame)
                if expected is not None and not _find_mismatches(actual, expected, std).any():
                    break
            else:
                problem = f"makes the graph differ from predict for {description}"
                fix = "Apply its transformer before the graph"
                raise make_export_error(column.column_name, problem, fix)


def run_session(session: Session, feed: Feed) -> np.ndarray | None:
    """Return the graph's output, or None if the run fails."""
    try:
        return session.run(None, feed)[0]
    except Exception:  # onnxruntime's errors share no base class.
        return None


def call_or_none(method: Callable[[Any], Any], X: Any) -> Any:
    """Return ``method(X)`` for synthetic rows, or None if it raises TypeError or ValueError."""
    with suppress(TypeError, ValueError), suppress_row_warnings(), np.errstate(all="ignore"):
        return method(X)
    return None


def _find_mismatches(actual: np.ndarray, expected: Any, std: np.ndarray) -> np.ndarray:
    return ~np.isclose(
        actual, np.asarray(expected), rtol=_TOLERANCE, atol=_TOLERANCE * std, equal_nan=True
    )
