"""The arithmetic of scikit-learn's linear scalers."""

from typing import Any, TypeAlias

import numpy as np
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

Arithmetic: TypeAlias = list[tuple[np.ufunc, Any]]  # Each ufunc and its second operand.


def get_scaler_arithmetic(scaler: Any) -> Arithmetic | None:
    """Return the exact operations of a scikit-learn linear scaler, or None for another step."""
    operations: Arithmetic
    # A subclass may override transform, so only the exact type matches.
    if type(scaler) is StandardScaler:
        mean = scaler.mean_ if scaler.with_mean else None
        operations = [(np.subtract, mean), (np.divide, scaler.scale_)]
    elif type(scaler) is RobustScaler:
        operations = [(np.subtract, scaler.center_), (np.divide, scaler.scale_)]
    elif type(scaler) is MinMaxScaler:
        operations = [(np.multiply, scaler.scale_), (np.add, scaler.min_)]
    elif type(scaler) is MaxAbsScaler:
        operations = [(np.divide, scaler.scale_)]
    else:
        return None
    if getattr(scaler, "clip", False):
        low, high = getattr(scaler, "feature_range", (-1, 1))
        return [*operations, (np.maximum, low), (np.minimum, high)]
    return [(function, operand) for function, operand in operations if operand is not None]
