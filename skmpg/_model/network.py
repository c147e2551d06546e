"""The built-in networks as arrays, and the operations that run them."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from skmpg._model import operations as op

Weights = dict[str, np.ndarray]

# Scaled features saturate at this magnitude. A lower limit would compress the tails of typical
# columns, and a higher one would let an outlier dominate a batch.
SOFT_CLIP_LIMIT = 3.0
QUANTILE_LEVELS = (np.arange(16) + 0.5) / 16


class Network(Protocol):
    """The trained members of a model: the built-in networks, or one user model."""

    @property
    def member_count(self) -> int: ...

    def lower(self, dropout: float) -> op.Operations:
        """Return the operations from features to each member's output."""

    def select_members(self, members: np.ndarray) -> Self: ...


@dataclass(frozen=True)
class Bins:
    """A piecewise-linear encoding: ``clip((features[columns] - center) * slope, -1, 1)``."""

    columns: np.ndarray
    center: np.ndarray
    slope: np.ndarray


@dataclass(frozen=True)
class DenseNetwork:
    """Members of one architecture. Kernels are (members, inputs, outputs), in float32.

    The first layer reads the bins and then the soft-clipped ``columns``. Without ``bins`` it reads
    the columns unchanged. The last layer has an output for each target. With a ``quantile_scale``,
    these are followed by each target's quantiles, as offsets from that target's output.
    """

    columns: np.ndarray
    bins: Bins | None
    activations: tuple[str, ...]
    weights: Weights
    output_scale: np.ndarray  # (targets,)
    quantile_scale: np.ndarray | None
    limits: np.ndarray | None = None  # (2, columns). Beyond them, only the linear model changes.

    @property
    def member_count(self) -> int:
        return len(self.weights["output/bias"])

    @property
    def layer_names(self) -> list[str]:
        return [*(f"dense_{index}" for index in range(len(self.activations))), "output"]

    @property
    def hidden_layer_sizes(self) -> tuple[int, ...]:
        return tuple(self.weights[f"{name}/bias"].shape[-1] for name in self.layer_names[:-1])

    def lower_inputs(self) -> op.Operations:
        if self.bins is None:
            return (op.Take(self.columns),)
        clip = () if self.limits is None else (op.Clip(*self.limits),)
        direct = op.Take(self.columns), *clip, op.SoftClip(SOFT_CLIP_LIMIT)
        if not len(self.bins.columns):
            return direct
        encoding = (
            op.Take(self.bins.columns),
            op.Standardize("bin_positions", self.bins.center, self.bins.slope),
            op.Clip(np.array(-1.0), np.array(1.0)),
        )
        return (op.Concatenate("network_inputs", (encoding, direct)),)

    def lower_hidden_layers(self, dropout: float = 0.0) -> op.Operations:
        steps = list(self.lower_inputs())
        layers = zip(self.layer_names[:-1], self.activations, strict=True)
        for index, (name, activation) in enumerate(layers):
            kernel = self.weights[f"{name}/kernel"]
            bias = self.weights[f"{name}/bias"]
            steps.append(op.Dense(name, kernel, bias, activation))
            if dropout:
                steps.append(op.Dropout(index, dropout))
        return tuple(steps)

    def lower(self, dropout: float) -> op.Operations:
        target_count = len(self.output_scale)
        kernel = self.weights["output/kernel"]
        bias = self.weights["output/bias"]
        if self.quantile_scale is not None:
            kernel = kernel[..., :target_count]
            bias = bias[..., :target_count]
        steps: op.Operations = *self.lower_hidden_layers(dropout), op.Dense("output", kernel, bias)
        if (self.output_scale == 1).all():
            return steps
        return *steps, op.Rescale("residual_units", self.output_scale, np.zeros(target_count))

    def select_members(self, members: np.ndarray) -> Self:
        return replace(self, weights={name: array[members] for name, array in self.weights.items()})
