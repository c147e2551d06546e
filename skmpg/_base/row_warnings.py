"""Warn about the user's rows, but not about synthetic rows that the package derives from them.

Python's warning filters are process-wide, so a call that changed them would also silence other
threads. A context variable affects only the current call.
"""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np


class MissingValues(NamedTuple):
    """The missing values of one column."""

    rows: np.ndarray  # A boolean mask.
    is_unexpected: bool  # If so, the training residuals do not reflect the error that they add.


_missing_values: ContextVar[dict[Hashable, MissingValues] | None] = ContextVar(
    "missing_values", default=None
)
rows_are_synthetic = ContextVar("rows_are_synthetic", default=False)


def warn_about_rows(message: str) -> None:
    if not rows_are_synthetic.get():
        warnings.warn(message, stacklevel=3)


@contextmanager
def suppress_row_warnings() -> Iterator[None]:
    token = rows_are_synthetic.set(True)
    try:
        yield
    finally:
        rows_are_synthetic.reset(token)


def record_missing_values(column_name: Hashable, missing_values: MissingValues) -> None:
    if (recorded := _missing_values.get()) is not None:
        recorded[column_name] = missing_values


def get_missing_values() -> dict[Hashable, MissingValues]:
    return _missing_values.get() or {}


@contextmanager
def collect_missing_values() -> Iterator[dict[Hashable, MissingValues]]:
    """Collect the missing values that column transformers impute, which their outputs may hide."""
    recorded: dict[Hashable, MissingValues] = {}
    token = _missing_values.set(recorded)
    try:
        yield recorded
    finally:
        _missing_values.reset(token)
