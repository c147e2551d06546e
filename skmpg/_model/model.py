"""The trained parts of a model, and their lowering to the operations of a ``Predictor``."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skmpg._model import operations as op
from skmpg._model.encoder import FeatureType, InputEncoder
from skmpg._model.network import DenseNetwork, Network
from skmpg._model.predictor import Predictor

# The weight of the fallback members in the prediction for an unseen entity.
FALLBACK_WEIGHT = 0.6


@dataclass(frozen=True)
class LinearModel:
    """A piecewise-linear function for each member: ``clip(features[columns]) @ kernel + bias``."""

    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray
    kernel: np.ndarray  # (members, segments, targets)
    bias: np.ndarray  # (members, 1, targets)

    def lower(self) -> op.Operations:
        dense = op.Dense("linear_model", self.kernel, self.bias)
        return op.Take(self.columns), op.Clip(self.low, self.high), dense

    def select_members(self, members: np.ndarray) -> Self:
        return replace(self, kernel=self.kernel[members], bias=self.bias[members])


@dataclass(frozen=True)
class Model:
    """Each member is a network plus a linear model. They are averaged on the link's scale.

    Fallback members do not read the entity column, and only serve rows of unseen entities.
    """

    encoder: InputEncoder
    target_scaling: op.Rescale
    network: Network
    linear: LinearModel | None
    is_fallback: np.ndarray  # (members,)
    has_log_link: bool
    bounds: op.Clip | None = None

    def lower_members(self, dropout: float = 0.0) -> op.Operations:
        """Return the operations from features to each member's output, on the link's scale."""
        network = self.network.lower(dropout)
        if self.linear is None:
            return network
        return (op.Add("add_linear_model", network, self.linear.lower()),)

    def lower(self, dropout: float = 0.0) -> Predictor:
        body = self.lower_members(dropout)
        if self.is_fallback.any():
            body = (op.Product("weigh_members", body, self._lower_member_weights()),)
        network = self.network
        if isinstance(network, DenseNetwork):
            if network.member_count == 1 and network.bins is None and self.linear is None:
                body = self._lower_single_network(body)
            else:
                body = op.RepeatMembers(network.member_count), *body, op.AverageMembers()
        if self.has_log_link:
            body = *body, op.Activation("inverse_link", "exponential")
        is_used = self.encoder.attribution @ self._find_used_features() > 0
        return Predictor(self.encoder.operations, body, self.target_scaling, self.bounds, is_used)

    def select_members(self, members: np.ndarray) -> Self:
        return replace(
            self,
            network=self.network.select_members(members),
            linear=self.linear and self.linear.select_members(members),
            is_fallback=self.is_fallback[members],
        )

    def _lower_single_network(self, steps: op.Operations) -> op.Operations:
        """Drop the member axis and the selection of all features, which leaves dense layers."""
        return tuple(
            replace(step, kernel=step.kernel[0], bias=step.bias[0, 0])
            if isinstance(step, op.Dense)
            else step
            for step in steps[1:]
        )

    def _lower_member_weights(self) -> op.Operations:
        """Return the operations from features to each member's weight in the average."""
        known_weights = ~self.is_fallback / np.mean(~self.is_fallback)
        fallback_weights = self.is_fallback / np.mean(self.is_fallback)
        unseen_weights = known_weights + FALLBACK_WEIGHT * (fallback_weights - known_weights)
        ones = np.ones((1, 1, len(self.target_scaling.scale)))
        kernel = (known_weights - unseen_weights)[:, None, None] * ones
        bias = unseen_weights[:, None, None] * ones
        return (
            op.Take(self.encoder.find_features_of_type(FeatureType.IS_KNOWN_ENTITY)),
            op.Clip(np.array(0.0), np.array(1.0)),
            op.Dense("member_weights", kernel, bias),
        )

    def _find_used_features(self) -> np.ndarray:
        is_used = np.ones(len(self.encoder.feature_types), bool)
        if isinstance(self.network, DenseNetwork):
            is_used = np.isin(np.arange(len(is_used)), self.network.columns)
        if self.linear is not None:
            is_used[self.linear.columns[self.linear.kernel.any(axis=(0, 2))]] = True
        is_used[: len(self.encoder.factor)] &= self.encoder.factor != 0
        return is_used
