"""What a compiled function depends on, its flat weight buffer, and its forward pass and losses.

Values are (members, columns, rows), so all members' first layers are one matrix product and no
activation is transposed. Functions that take ``xp`` run in TensorFlow and in NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from skmpg._base.losses import Loss
from skmpg._model.network import QUANTILE_LEVELS, Weights

_QUANTILE_LEVELS = QUANTILE_LEVELS[:, None].astype(np.float32)
_MIN_WIDTH = 64
_MIN_PLAIN_WIDTH = 16


@dataclass(frozen=True)
class Architecture:
    member_count: int  # Of one worker.
    batch_size: int
    input_width: int
    hidden_layer_sizes: tuple[int, ...]
    activations: tuple[str, ...]
    target_count: int
    is_full_model: bool  # With bins, gates and quantile outputs.
    loss: type[Loss]
    optimizer: str
    has_dropout: bool
    is_constrained: bool

    @cached_property
    def layer_names(self) -> list[str]:
        return [*(f"dense_{index}" for index in range(len(self.activations))), "output"]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int, int]]:
        """The shape of each weight in the buffer, which is the transpose of a stored one."""
        quantile_count = len(_QUANTILE_LEVELS) if self.is_full_model else 0
        output_count = self.target_count * (1 + quantile_count)
        widths = pairwise([self.input_width, *self.hidden_layer_sizes, output_count])
        shapes = {"gate": (self.member_count, 1, self.input_width)} if self.is_full_model else {}
        for name, (input_count, width) in zip(self.layer_names, widths, strict=True):
            shapes[f"{name}/kernel"] = self.member_count, width, input_count
            shapes[f"{name}/bias"] = self.member_count, width, 1
        return shapes

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = np.cumsum([0, *map(prod, self.shapes.values())]).tolist()
        return {name: slice(*pair) for name, pair in zip(self.shapes, pairwise(ends), strict=True)}

    @property
    def label_width(self) -> int:
        """The targets, then each member's weight, then each member's offsets."""
        return self.target_count + self.member_count * (1 + self.target_count)

    def split_buffer(self, flat: Any) -> dict[str, Any]:
        return {name: flat[self.slices[name]].reshape(shape) for name, shape in self.shapes.items()}

    def flatten_weights(
        self, weights: Weights, member_count: int, input_count: int, fill: float = 0.0
    ) -> np.ndarray:
        """Return (workers, buffer). Arrays broadcast, and ``fill`` replaces a missing one."""
        parts = []
        for name, (_, width, padded_count) in self.shapes.items():
            part = np.full((member_count, width, padded_count), fill, np.float32)
            if name in weights:
                part.mT[:, : input_count if self._has_input_axis(name) else None] = weights[name]
            parts.append(part.reshape(member_count // self.member_count, -1))
        return np.hstack(parts)

    def unflatten_weights(self, flat: np.ndarray, input_count: int) -> Weights:
        weights = {}
        for name, shape in self.shapes.items():
            array = flat[:, self.slices[name]].reshape(-1, *shape[1:]).mT
            weights[name] = array[:, : input_count if self._has_input_axis(name) else None].copy()
        return weights

    def _has_input_axis(self, name: str) -> bool:
        return name in ("gate", f"{self.layer_names[0]}/kernel")


def round_width(width: int, is_full_model: bool) -> int:
    """Round up to 2**k or 1.5 * 2**k, so that datasets of similar widths share a compilation."""
    step = 1 << max((width - 1).bit_length() - (2 if is_full_model else 3), 0)
    step = max(step, _MIN_WIDTH if is_full_model else _MIN_PLAIN_WIDTH)
    return -(-width // step) * step


def apply_layers(
    architecture: Architecture,
    weights: Weights,
    first_product: Any,
    activate: Callable[[int, Any], Any],
    multiply: Callable[[Any, Any], Any] = np.matmul,
) -> Any:
    """Return the outputs, given the product of the first kernel with the inputs."""
    names = architecture.layer_names
    hidden = first_product + weights[f"{names[0]}/bias"]
    for index, name in enumerate(names[1:]):
        product = multiply(weights[f"{name}/kernel"], activate(index, hidden))
        hidden = product + weights[f"{name}/bias"]
    return hidden


class Errors(NamedTuple):
    """Each is (members, targets, rows)."""

    weight: Any  # 0 where the target was not measured.
    residual: Any
    loss: Any
    pinball: Any  # The mean over the quantile outputs, or None.

    def sum_metrics(self, xp: Any) -> Any:
        """Return the weighted sums of the reported loss, the absolute and squared error, and 1."""
        loss = self.loss if self.pinball is None else self.pinball
        values = loss, xp.abs(self.residual), xp.square(self.residual), 1.0
        return xp.stack([xp.sum(self.weight * value, axis=-1) for value in values])


def compute_errors(
    xp: Any, architecture: Architecture, loss: Loss, outputs: Any, labels: Any, scales: Any
) -> Errors:
    """``labels`` is (y, weight, offset), and ``scales`` has those of the outputs and quantiles."""
    count = architecture.target_count
    y, weight, offset = labels
    is_missing = xp.isnan(y)
    y = xp.where(is_missing, 1.0, y)  # A value that every loss accepts.
    weight = xp.where(is_missing, 0.0, weight)
    linked = offset + scales[0] * outputs[:, :count]
    mean = loss.invert_link(xp, linked)
    pinball = None
    if architecture.is_full_model:
        # Under a log link, the residual scale grows as the mean to half the variance power.
        half_power = loss.variance_power / 2
        unit = scales[1] * xp.exp(half_power * xp.clip(xp.stop_gradient(linked), -30.0, 30.0))
        shape = architecture.member_count, count, len(_QUANTILE_LEVELS), -1
        errors = (y - mean)[:, :, None] - unit[:, :, None] * xp.reshape(outputs[:, count:], shape)
        slopes = xp.where(errors > 0, _QUANTILE_LEVELS, _QUANTILE_LEVELS - 1)
        pinball = xp.sum(errors * slopes, axis=2) / len(_QUANTILE_LEVELS)
        pinball *= xp.exp(-half_power * xp.clip(offset, -30.0, 30.0))
    return Errors(weight, y - mean, loss.compute(xp, y, mean), pinball)
