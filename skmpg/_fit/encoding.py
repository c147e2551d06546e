"""Fit the input encoder, and compute the features of the rows of a fit."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from skmpg._base.arrays import invert_scale, subsample_indices
from skmpg._base.validation import Matrix, TrainingData, impute_targets, to_dense
from skmpg._fit.config import FitConfig
from skmpg._fit.projection import choose_projection
from skmpg._fit.scaling import (
    ROUNDING_ERROR,
    choose_logarithms,
    compute_moments,
    compute_robust_scaling,
)
from skmpg._fit.schema import select_sparse
from skmpg._fit.split import ValidationSplit
from skmpg._fit.target_encoding import GroupedInputs, fit_target_encoding, to_additive_scale
from skmpg._fit.warm_start import InitialState
from skmpg._model import operations as op
from skmpg._model.encoder import (
    PRIMARY_ENTITY,
    FeatureType,
    InputEncoder,
    InputGroups,
)
from skmpg._model.model import Model

_MAX_FEATURE = 1e15  # Its square must fit in a float32.
_MAX_DENSE_ELEMENTS = 2**22  # A larger sparse matrix is made dense a chunk at a time.
_SCALING_ROWS = 5000


@dataclass(frozen=True)
class SparseFeatures:
    """Features that are computed when rows are indexed, because they are too large to keep."""

    operations: op.Operations
    X: Matrix

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return _to_float32(op.run(self.operations, self.X[rows]))

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        return self[rows]


Features = np.ndarray | SparseFeatures


def fit_input_encoder(
    data: TrainingData, split: ValidationSplit, config: FitConfig, initial: InitialState
) -> tuple[InputEncoder, Features]:
    """Return the encoder, and features in which training rows have out-of-fold encodings."""
    previous = initial.model
    if previous is None:
        projection, types, groups = choose_projection(data, split, config)
        unset = np.zeros(len(types))
        limit = _MAX_FEATURE if config.is_full_model else np.inf
        encoder = InputEncoder(projection, None, unset, unset, types, groups, limit)
    else:
        encoder = previous.encoder
    out_of_fold = None
    if encoder.groups is not None and not config.settings.is_chunk:
        encoder, out_of_fold = _fit_encodings(encoder, data, split, config, previous)

    values = data.X
    if encoder.projection is not None:
        is_sparse = not isinstance(data.X, np.ndarray) and encoder.groups is None
        values = data.X @ encoder.projection if is_sparse else _project(data.X, encoder.projection)
    if out_of_fold is not None and encoder.groups is not None:
        first = encoder.groups.first_feature
        columns = slice(first, first + out_of_fold.shape[1])
        shift = encoder.groups.baseline @ encoder.projection
        values[split.train_rows, columns] = out_of_fold + shift[columns]

    if previous is None:
        encoder = _fit_scaling(encoder, values, split.train_rows, data, config)
    else:
        encoder = _scale_new_features(encoder, values, split.train_rows, data.weight)
    if initial.frozen_model:
        types = np.append(encoder.feature_types, [FeatureType.OFFSET] * data.y.shape[1])
        encoder = replace(encoder, feature_types=types, frozen_model=initial.frozen_model)
    return encoder, _compute_features(encoder, values, data)


def _project(X: Matrix, projection: sparse.csr_array) -> np.ndarray:
    width = X.shape[1] if isinstance(X, np.ndarray) else projection.shape[1]
    return op.run_in_chunks((op.Project(projection),), X, _MAX_DENSE_ELEMENTS // width + 1)


def _fit_encodings(
    encoder: InputEncoder,
    data: TrainingData,
    split: ValidationSplit,
    config: FitConfig,
    previous: Model | None,
) -> tuple[InputEncoder, np.ndarray]:
    """Put the target encodings into the projection, and return the out-of-fold ones."""
    groups = encoder.groups
    rows = split.train_rows
    assert groups is not None and encoder.projection is not None
    encoded_inputs = np.flatnonzero(groups.group >= 0)
    values = select_sparse(data.X, rows, encoded_inputs, groups.baseline[encoded_inputs])
    fold = np.unique(split.fold[rows], return_inverse=True)[1]
    inputs = GroupedInputs(values.tocoo(), groups.group[encoded_inputs], fold)
    fixed = encoder.projection[:, : groups.first_feature]
    is_control = (groups.group < 0) & (np.diff(fixed.indptr) > 0)
    controls = to_dense(data.X[:, is_control][rows])

    def encode_targets(targets: np.ndarray) -> np.ndarray:
        targets = to_additive_scale(targets, data.y[rows], config.settings.loss)
        is_mixed = groups.target_mixing.shape[0] > groups.target_mixing.shape[1]
        return impute_targets(targets) @ groups.target_mixing if is_mixed else targets

    y = encode_targets(data.y[rows])
    coefs = fit_target_encoding(inputs, controls, y, data.weight[rows])
    support = groups.support.copy()
    new_support = values.power(2).sum(axis=0)
    if previous is not None:
        residuals = np.nan_to_num(y - encode_targets(previous.lower().predict(data.X[rows])))
        old = encoder.projection[encoded_inputs][:, groups.first_feature :]
        for index, residual in enumerate(residuals.T):
            old_coef = old[:, index * groups.count : (index + 1) * groups.count].sum(axis=1)
            supports = support[encoded_inputs], new_support
            coefs[index] = _update_coef(inputs, old_coef, coefs[index], supports, residual)
    support[encoded_inputs] = np.maximum(support[encoded_inputs], new_support)

    shape = len(support), groups.count
    parts = [
        sparse.csr_array((coef[:, -1], (encoded_inputs, inputs.group)), shape) for coef in coefs
    ]
    types = [encoder.feature_types[: groups.first_feature]]
    has_indicator = np.diff(fixed.indptr) > 0
    needs_bins = np.bincount(inputs.group, ~has_indicator[encoded_inputs]) > 0
    types += [np.where(needs_bins, FeatureType.NUMERIC, FeatureType.ENCODING)] * len(coefs)
    if groups.entity_role.any():
        parts.append(
            _make_known_entity_column(inputs, encoded_inputs, groups, support, encoder, previous)
        )
        types.append(np.array([FeatureType.IS_KNOWN_ENTITY]))
    projection = sparse.hstack([fixed, *parts], format="csr")
    projection.eliminate_zeros()

    updated = replace(encoder, projection=projection, groups=replace(groups, support=support))
    if previous is None:
        updated = replace(updated, feature_types=np.concatenate(types))
    else:  # The baseline's part of each encoding is in the offset.
        shift = groups.baseline @ (projection - encoder.projection)
        updated = replace(updated, offset=encoder.offset + shift)
    return updated, np.hstack([inputs.sum_groups(coef) for coef in coefs])


def _make_known_entity_column(
    inputs: GroupedInputs,
    encoded_inputs: np.ndarray,
    groups: InputGroups,
    support: np.ndarray,
    encoder: InputEncoder,
    previous: Model | None,
) -> sparse.csr_array:
    """Return the projection column that is 1 for a row whose entity has had training rows."""
    column = np.zeros(len(support))
    column[encoded_inputs] = invert_scale(np.ravel(to_dense(inputs.values.max(axis=0))))
    column *= groups.entity_role == PRIMARY_ENTITY
    if previous is not None and encoder.projection is not None:
        old = to_dense(
            encoder.projection[:, encoder.find_features_of_type(FeatureType.IS_KNOWN_ENTITY)]
        )
        column = np.maximum(column, old[:, 0])
    return sparse.csr_array(column[:, None])


def _update_coef(
    inputs: GroupedInputs,
    old: np.ndarray,
    new: np.ndarray,
    supports: tuple[np.ndarray, np.ndarray],
    residual: np.ndarray,
) -> np.ndarray:
    """Combine a warm start's coefficients with the previous ones.

    An input keeps its coefficient if it had over twice the support before. The others are shifted
    onto the previous scale: the mean of a group changes only by the previous model's residuals
    on new categories.
    """
    old_support, new_support = supports
    is_informative = np.bincount(inputs.group, np.abs(new[:, -1])) > 0
    is_renewed = (2 * new_support > old_support) & is_informative[inputs.group]
    coef = np.where(is_renewed[:, None], new, old[:, None])

    def sum_rows(values: np.ndarray) -> np.ndarray:
        return inputs.sum_groups(np.broadcast_to(values[:, None], coef.shape))

    is_new = sum_rows(is_renewed & (old_support == 0)) != 0
    expected = residual / np.maximum(is_new.sum(axis=1), 1) @ is_new
    excess = sum_rows(coef[:, -1] - old).sum(axis=0) - expected
    shift = excess * invert_scale(sum_rows(is_renewed).sum(axis=0))
    return coef - (shift[inputs.group] * is_renewed)[:, None]


def _fit_scaling(
    encoder: InputEncoder, values: Matrix, rows: np.ndarray, data: TrainingData, config: FitConfig
) -> InputEncoder:
    types = encoder.feature_types
    moments = compute_moments(values, rows, data.weight)
    offset, scale = moments.mean, moments.std
    logarithms = None
    magnitude = np.zeros(data.X.shape[1])  # A scaler hides it, and leaves the rounding errors.
    for column in data.columns:
        if column.units:
            magnitude[column.value] = abs(column.units[1])
    scale *= moments.span > ROUNDING_ERROR * magnitude @ encoder.attribution
    is_input = np.arange(len(types)) < (encoder.groups.first_feature if encoder.groups else np.inf)
    if config.is_full_model:
        is_continuous = is_input & ~moments.is_binary & (scale > 0)
        scale = np.where(moments.is_binary & (scale > 0), moments.span, scale)
        sample_rows = subsample_indices(rows, min(_SCALING_ROWS, 2**24 // len(types) + 1))
        sample = to_dense(values[sample_rows]).astype(float)
        if config.settings.loss.has_log_link and config.settings.rescale_inputs:
            logarithms = choose_logarithms(sample, is_continuous)
            sample = logarithms(sample) if logarithms else sample
        centers, scales = compute_robust_scaling(sample[:, is_continuous])
        offset[is_continuous] = centers
        is_logged = logarithms.unit > 0 if logarithms else np.zeros(len(types), bool)
        fallback = np.where(is_logged, 1, scale)[is_continuous]
        scale[is_continuous] = np.where(scales > 0, scales, fallback)
    if not config.settings.rescale_inputs:
        offset = np.where(is_input, 0, offset)
        scale = np.where(is_input, 1, scale)
    if encoder.groups is not None:
        is_gate = types == FeatureType.IS_KNOWN_ENTITY
        offset[is_gate] = (encoder.groups.baseline @ encoder.projection)[is_gate]
        scale[is_gate] = 1
    return replace(encoder, logarithms=logarithms, offset=offset, factor=invert_scale(scale))


def _scale_new_features(
    encoder: InputEncoder, values: Matrix, rows: np.ndarray, weight: np.ndarray
) -> InputEncoder:
    """Give a scale to the features that were constant in earlier fits, and now vary."""
    factor = encoder.factor.copy()
    constant = np.flatnonzero(factor == 0)
    if len(constant):
        moments = compute_moments(values[:, constant], rows, weight)
        offset = encoder.offset[constant]
        shift = (moments.mean - offset) * ~np.isclose(moments.mean, offset, rtol=1e-12, atol=0)
        # A rare indicator would be huge in units of its standard deviation.
        scale = np.maximum(moments.span * moments.is_binary, np.hypot(moments.std, shift))
        factor[constant] = invert_scale(scale)
    return replace(encoder, factor=factor)


def _compute_features(encoder: InputEncoder, values: Matrix, data: TrainingData) -> Features:
    row_count, width = len(data.y), len(encoder.feature_types)
    if not isinstance(values, np.ndarray) and row_count * width > _MAX_DENSE_ELEMENTS:
        return SparseFeatures(encoder.operations, data.X)
    scaling = replace(encoder, projection=None, frozen_model=()).operations
    features = np.zeros((row_count, width), np.float32)
    rows = np.flatnonzero(data.weight)
    for chunk in np.array_split(rows, len(rows) * width // 2**17 + 1):
        features[chunk, : len(encoder.factor)] = _to_float32(op.run(scaling, values[chunk]))
        if encoder.frozen_model:
            features[chunk, len(encoder.factor) :] = op.run(encoder.frozen_model, data.X[chunk])
    return features


def _to_float32(features: np.ndarray) -> np.ndarray:
    return features.clip(-_MAX_FEATURE, _MAX_FEATURE, out=features).astype(np.float32)
