"""Validate ``monotonic_cst`` against the inputs and the other parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from skmpg._base.activations import NON_MONOTONIC_ACTIVATIONS
from skmpg._base.parameters import Settings
from skmpg._base.schema import Column, Schema


def check_monotonic_cst(
    monotonic_cst: Any,
    settings: Settings,
    input_count: int,
    input_names: np.ndarray | None,
    columns: Schema,
) -> np.ndarray | None:
    """Return 1, 0 or -1 for each input, or None if no input is constrained."""
    if monotonic_cst is None:
        return None
    is_mapping = isinstance(monotonic_cst, Mapping)
    signs = np.array(list(monotonic_cst.values()) if is_mapping else monotonic_cst, dtype=object)
    if signs.ndim != 1 or not all(np.isscalar(sign) and sign in (-1, 0, 1) for sign in signs):
        raise ValueError(
            f"monotonic_cst must be a list or dict of 1, 0 and -1; got {monotonic_cst!r}."
        )
    constraints = signs.astype(np.int8)
    if is_mapping:
        constraints = np.zeros(input_count, np.int8)
        for name, sign in monotonic_cst.items():
            constraints[_find_input_indices(name, sign, input_names, columns)] = sign
    if len(constraints) != input_count:
        raise ValueError(
            f"monotonic_cst has {len(constraints)} values, but the regressor has {input_count} "
            "inputs. After a preprocessor, those are its outputs: pass a dict keyed by column name."
        )
    if not constraints.any():
        return None
    if settings.model is not None:
        raise ValueError(
            "monotonic_cst cannot be enforced for a user model. Set monotonic_cst=None or "
            "model=None."
        )
    if non_monotonic := NON_MONOTONIC_ACTIVATIONS.intersection(settings.get_activations(1) or ()):
        raise ValueError(
            f"monotonic_cst requires a non-decreasing activation; got {min(non_monotonic)!r}. "
            "Use activation='auto', or one such as 'relu' or 'tanh'."
        )
    return constraints


def _find_input_indices(
    name: Any, sign: int, input_names: np.ndarray | None, columns: Schema
) -> np.ndarray:
    """Return the inputs that ``name`` refers to, as an input name or else a raw column name."""
    if input_names is not None and (input_names == name).any():
        return np.flatnonzero(input_names == name)
    if matches := [column for column in columns if column.name == str(name)]:
        return np.concatenate(
            [_get_increasing_outputs(column) if sign else column.outputs for column in matches]
        )
    known_names = [column.name for column in columns]
    if not known_names and input_names is not None:
        known_names = input_names.tolist()
    if known_names:
        raise ValueError(
            f"monotonic_cst has the key {name!r}, which is not a column. The first columns are "
            f"{known_names[:20]}."
        )
    raise ValueError(
        f"monotonic_cst has the key {name!r}, but the regressor's inputs have no names. Pass the "
        "regressor to make_mpg_pipeline, call set_output(transform='pandas') on the pipeline, "
        "or pass monotonic_cst as a list."
    )


def _get_increasing_outputs(column: Column) -> np.ndarray:
    """Return the outputs that carry the order of ``column``, or raise ValueError if none do."""
    if column.value is not None:
        return np.array([column.value])
    if not len(column.outputs):
        raise ValueError(
            f"monotonic_cst constrains column {column.name!r}, but a transformer may change the "
            "order of its values or mix it with other columns. Pass that column through a "
            "scaler only."
        )
    if column.ranks is None:
        raise ValueError(
            f"monotonic_cst constrains column {column.name!r}, whose values have no order. "
            "Convert it to an ordered categorical dtype, or list it in `numeric`."
        )
    return column.categories[~np.isnan(column.ranks)]
