"""Convert the containers that scikit-learn does not take to data frames."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from skmpg._base.wrappers import unwrap_estimator
from skmpg._preprocessing.column_data import as_eager
from skmpg._preprocessing.tracing import trace_outputs


def convert_records(X: Any, estimator: Any = None) -> Any:
    """Return a list of dicts or an Arrow record batch as a data frame, and any other ``X`` as is.

    A key that no dict has is a missing value, if the fitted ``estimator`` saw that column missing.
    """
    if isinstance(X, pd.DataFrame | np.ndarray):
        return X
    is_arrow_stream = hasattr(X, "__arrow_c_stream__") and hasattr(X, "schema")
    if as_eager(X) is X and is_arrow_stream:
        return nw.from_arrow(X, backend="pyarrow").to_native()
    if not (isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X)):
        return X
    frame = pd.DataFrame(X)
    # Beside a missing value, pandas would convert long ids to floats, which lose digits.
    for name in {k for row in X for k, v in row.items() if isinstance(v, int) and abs(v) > 2**53}:
        frame[name] = pd.Series([row.get(name) for row in X], dtype=object)
    if estimator is not None:
        for name in _find_optional_columns(estimator, set(frame.columns)):
            frame[name] = None
    return frame


def _find_optional_columns(estimator: Any, present: set[Any]) -> list[str]:
    """Return the fitted columns that are not ``present``, and had missing values in fit."""
    _, steps, final = unwrap_estimator(estimator)
    steps += [final] * hasattr(final, "transform")
    names = getattr(steps[0], "feature_names_in_", ()) if steps else ()
    if present.issuperset(names):
        return []
    required = set[int]()
    for source in trace_outputs(steps, []):
        step, index = source.reader or (None, 0)
        if (
            step is not None
            and hasattr(step, "_missing_fractions")
            and not step._missing_fractions[index]
        ):
            required |= source.columns
    return [
        name for index, name in enumerate(names) if name not in present and index not in required
    ]
