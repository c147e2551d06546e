"""The map from the estimator's inputs to the features that the members read."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from scipy import sparse

from skmpg._model import operations as op

# Values of `InputGroups.entity_role`.
PRIMARY_ENTITY = 2
SECONDARY_ENTITY = 1


class FeatureType(IntEnum):
    """How the model uses a feature. The values are serialized."""

    NUMERIC = 0  # Read by the linear model and the networks, which also bin it.
    ENCODING = 1  # Like NUMERIC without bins: a target encoding whose categories have indicators.
    INDICATOR = 2  # Read by the networks only.
    IS_KNOWN_ENTITY = 3  # 1 if the row's entity had training rows. It selects the members.
    OFFSET = 4  # The output of a frozen model, which the members add to.


@dataclass(frozen=True)
class InputGroups:
    """The groups of sparse inputs that are target-encoded, as arrays indexed by input."""

    group: np.ndarray  # The index of its group, or -1.
    baseline: np.ndarray  # Its value in rows of other categories. Only a scaler makes that not 0.
    support: np.ndarray  # The sum of its squares in training. For a category, its row count.
    entity_role: np.ndarray  # Nonzero for the entity column and columns of equal granularity.
    target_mixing: np.ndarray  # (targets, components): the combinations that are encoded.
    first_feature: int  # The encodings start at this feature, ordered by component and group.

    @property
    def count(self) -> int:
        return int(self.group.max()) + 1


@dataclass(frozen=True)
class InputEncoder:
    """A projection, logarithms and a scaling. A ``factor`` of 0 marks a constant feature."""

    projection: sparse.csr_array | None
    logarithms: op.Asinh | None
    offset: np.ndarray
    factor: np.ndarray
    feature_types: np.ndarray  # It also covers the outputs of `frozen_model`, which come last.
    groups: InputGroups | None = None
    max_feature: float = np.inf  # Features are clipped to this magnitude.
    frozen_model: op.Operations = ()  # From the inputs to a prediction on the link's scale.

    @cached_property
    def operations(self) -> op.Operations:
        steps: list[op.Operation] = []
        if self.projection is not None:
            steps.append(op.Project(self.projection))
        if self.logarithms is not None:
            steps.append(self.logarithms)
        steps.append(op.Standardize("scale_inputs", self.offset, self.factor))
        if np.isfinite(self.max_feature):
            steps.append(op.Clip(np.array(-self.max_feature), np.array(self.max_feature)))
        if self.frozen_model:
            return (op.Concatenate("append_offset", (tuple(steps), self.frozen_model)),)
        return tuple(steps)

    @cached_property
    def attribution(self) -> sparse.csr_array:
        """The fraction of each feature that comes from each input, as (inputs, features)."""
        if self.projection is None:
            matrix = sparse.eye_array(len(self.factor), format="csr")
        else:
            matrix = abs(self.projection)
            if self.groups is not None:
                support = self.groups.support
                matrix = matrix * np.sqrt(np.where(support > 0, support, 1))[:, None]
        if self.frozen_model:
            selection = self.frozen_model[0]
            assert isinstance(selection, op.Project)
            is_read = abs(selection.matrix).sum(axis=1)[:, None] > 0
            target_count = len(self.feature_types) - len(self.factor)
            matrix = sparse.hstack([matrix, is_read.repeat(target_count, axis=1)])
        return sparse.csr_array(matrix * (1 / np.maximum(matrix.sum(axis=0), 1e-300)))

    def find_features(self, inputs: np.ndarray) -> np.ndarray:
        """Return the indices of the features that depend on ``inputs``, excluding offsets."""
        if self.projection is None:
            return inputs
        return np.unique(self.projection[inputs].indices)

    def find_features_of_type(self, *types: FeatureType) -> np.ndarray:
        return np.flatnonzero(np.isin(self.feature_types, types))
