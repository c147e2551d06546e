"""Keras's element-wise activations in NumPy. Each may overwrite its argument."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr


def _compute_sigmoid_denominator(x: np.ndarray) -> np.ndarray:
    """Return ``1 + exp(-x)`` without overflow."""
    result = np.negative(x)
    np.exp(result.clip(-700, 700, out=result), out=result)
    result += 1
    return result


def _elu(x: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _hard_sigmoid(x: np.ndarray) -> np.ndarray:
    result = x * (1 / 6)
    result += 0.5
    return result.clip(0, 1, out=result)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "celu": _elu,
    "elu": _elu,
    "exponential": np.exp,
    "gelu": lambda x: x * ndtr(x),
    "hard_sigmoid": _hard_sigmoid,
    "hard_silu": lambda x: np.multiply(x, _hard_sigmoid(x), out=x),
    "hard_tanh": lambda x: x.clip(-1, 1, out=x),
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "linear": lambda x: x,
    "log_sigmoid": lambda x: -np.logaddexp(0, -x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "relu": lambda x: x.clip(0, np.inf, out=x),  # Three times as fast as np.maximum.
    "relu6": lambda x: x.clip(0, 6, out=x),
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "sigmoid": lambda x: 1 / _compute_sigmoid_denominator(x),
    "silu": lambda x: np.divide(x, _compute_sigmoid_denominator(x), out=x),
    "softplus": lambda x: x.clip(0, np.inf) + np.log1p(np.exp(-np.abs(x))),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "squareplus": lambda x: (x + np.hypot(x, 2)) / 2,
    "tanh": np.tanh,
    "tanh_shrink": lambda x: x - np.tanh(x),
}
ACTIVATIONS |= {"swish": ACTIVATIONS["silu"], "hard_swish": ACTIVATIONS["hard_silu"]}

# These decrease on part of the negative axis, so they cannot preserve a monotonic constraint.
NON_MONOTONIC_ACTIVATIONS = frozenset({"gelu", "hard_silu", "hard_swish", "mish", "silu", "swish"})
