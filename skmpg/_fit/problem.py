"""The encoded rows of one training run, which each later step reads."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skmpg._base.arrays import subsample_indices
from skmpg._base.losses import Loss
from skmpg._base.validation import TrainingData
from skmpg._fit.config import FitConfig
from skmpg._fit.encoding import Features, fit_input_encoder
from skmpg._fit.scaling import TargetScaling, fit_target_scaling
from skmpg._fit.split import ValidationSplit
from skmpg._fit.warm_start import InitialState
from skmpg._model import operations as op
from skmpg._model.encoder import FeatureType, InputEncoder

# Enough rows to place bins and fit the linear model. Claims and counts are mostly noise, so a
# log link needs more.
_MAX_SAMPLE_ROWS = 20_000
_MAX_LOG_LINK_ROWS = 200_000
_MAX_SAMPLE_ELEMENTS = 10_000_000


@dataclass(frozen=True)
class Problem:
    data: TrainingData
    split: ValidationSplit
    config: FitConfig
    encoder: InputEncoder
    features: Features
    target_scaling: op.Rescale
    y: np.ndarray  # Scaled, with NaN for a target that was not measured.

    @property
    def loss(self) -> Loss:
        return self.config.settings.loss

    @cached_property
    def sample_rows(self) -> np.ndarray:
        """The training rows, or a random sample if they exceed the limits."""
        limit = _MAX_LOG_LINK_ROWS if self.loss.has_log_link else _MAX_SAMPLE_ROWS
        width = len(self.encoder.feature_types)
        max_count = min(limit, _MAX_SAMPLE_ELEMENTS // width + 2)
        return subsample_indices(self.split.train_rows, max_count)

    @cached_property
    def sample(self) -> np.ndarray:
        return self.features[self.sample_rows].astype(float)

    @cached_property
    def monotonic_cst(self) -> np.ndarray:
        """1, -1 or 0 for each feature."""
        signs = np.zeros(len(self.encoder.feature_types))
        if self.data.monotonic_cst is not None:
            signs = np.sign(self.data.monotonic_cst @ self.encoder.attribution)
            signs[self.encoder.find_features_of_type(FeatureType.OFFSET)] = 0
        return signs

    @cached_property
    def is_entity_feature(self) -> np.ndarray:
        """Which features the fallback members must not read."""
        is_entity = np.zeros(len(self.encoder.feature_types), bool)
        is_entity[self.encoder.find_features(np.flatnonzero(self.split.entity_roles))] = True
        return is_entity


def encode_problem(
    data: TrainingData,
    split: ValidationSplit,
    config: FitConfig,
    initial: InitialState,
    target_method: TargetScaling = "standard",
) -> Problem:
    """Scale the targets and encode the inputs for the loss of ``config``."""
    settings = config.settings
    if settings.loss.has_log_link:
        data = replace(data, y=data.y.clip(min=0))
        target_method = "positive"
    target_method = target_method if settings.rescale_target else "none"
    scaling = fit_target_scaling(
        data.y, split.train_rows, data.weight, target_method, initial.target_scaling
    )
    encoder, features = fit_input_encoder(data, split, config, initial)
    y = scaling.invert(np.where(data.weight[:, None] > 0, data.y, scaling.offset))
    return Problem(data, split, config, encoder, features, scaling, y)
