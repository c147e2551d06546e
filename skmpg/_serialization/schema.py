"""Every type and key of a stored fit.

An object is stored as a dict of these keys, with its type's name under ``TYPE_KEY``. The keys of
a class are listed in the order of its fields, so renaming a class or a field changes nothing that
is stored. Changing a name or a key here needs a migration.
"""

from skmpg._base.schema import Column
from skmpg._intervals import legacy
from skmpg._intervals.calibration import Calibration, OutOfDistribution
from skmpg._model import operations as op
from skmpg._model.encoder import InputEncoder, InputGroups
from skmpg._model.importance import ColumnEffects, ImportanceBasis
from skmpg._model.model import LinearModel, Model
from skmpg._model.network import Bins, DenseNetwork
from skmpg._model.predictor import Predictor
from skmpg._model.state import Checkpoint, FitState, Profile, WarmStartState

TYPE_KEY = "__type__"
SPARSE_TYPE = "csr"
SPARSE_KEYS = ("data", "indices", "indptr", "shape")
KERAS_TYPE = "keras_model"

_FIT = {
    "fit": (
        FitState,
        "predictor intervals history validation_indices best_epoch loss is_target_1d columns "
        "profile importance monotonic_cst warm_start oob_score",
    ),
    "predictor": (Predictor, "encoder body target_scaling bounds is_used"),
    "column": (
        Column,
        "name kind value parts categories words cycles ranks indicator_values units",
    ),
    "profile": (
        Profile,
        "row_count categorical_inputs inputs quantiles sample_count distinct_counts step "
        "mode_fraction correlated_inputs target_correlation is_code_like",
    ),
    "importance_basis": (ImportanceBasis, "quantiles attribution held_out"),
    "column_effects": (ColumnEffects, "column_of_input effects"),
}
_OPERATIONS = {
    "project": (op.Project, "matrix"),
    "take": (op.Take, "columns"),
    "replace_outliers": (op.ReplaceOutliers, "low high inside outside"),
    "asinh": (op.Asinh, "origin unit"),
    "standardize": (op.Standardize, "name offset factor"),
    "rescale": (op.Rescale, "name scale offset"),
    "clip": (op.Clip, "low high"),
    "soft_clip": (op.SoftClip, "limit"),
    "dense": (op.Dense, "name kernel bias activation"),
    "piecewise_linear": (op.PiecewiseLinear, "slope shift kernel"),
    "category_embedding": (op.CategoryEmbedding, "kernel column_count"),
    "multiply": (op.Multiply, "name factor"),
    "activation": (op.Activation, "name activation"),
    "dropout": (op.Dropout, "index rate"),
    "repeat_members": (op.RepeatMembers, "count"),
    "average_members": (op.AverageMembers, ""),
    "add": (op.Add, "name first second"),
    "product": (op.Product, "name first second"),
    "concatenate": (op.Concatenate, "name branches"),
    "log": (op.Log, "floor"),
    "call": (op.Call, "network"),
}
_INTERVALS = {
    "calibration": (
        Calibration,
        "row_count spread log_scale log_scale_by_prediction log_scale_limits variance_power "
        "scores residual_std out_of_distribution bounds target_range is_bounded_by_range",
    ),
    "out_of_distribution": (
        OutOfDistribution,
        "known known_offset category_std columns limits step step_variance members "
        "member_weights usual_disagreement base_variance",
    ),
}
_LEGACY_INTERVALS = {
    "residual_model": (
        legacy.ResidualModel,
        "row_count features log_scale category_log_scale power novelty quantiles bound_fractions "
        "bounds target_range is_bounded_by_range extrapolation",
    ),
    "scale_features": (legacy.ScaleFeatures, "predictions inputs moments"),
    "clipped_linear": (legacy.ClippedLinear, "coef intercept limits"),
    "clipped_trend": (legacy.ClippedTrend, "limits slopes is_relative"),
    "binned_table": (legacy.BinnedTable, "knots table"),
    "novelty": (
        legacy.LegacyOutOfDistribution,
        "known min_known category_variance features limits step step_variance drift",
    ),
    "drift": (legacy.Drift, "variance step_variance center"),
    "shifted_intervals": (legacy.ShiftedIntervals, "residual_model predictor selection"),
}
# Only a warm start and `to_scikeras` read these.
_WARM_START = {
    "warm_start": (
        WarmStartState,
        "model checkpoint has_log_link embedding_size batch_size validation_fraction rescale seed "
        "target_digest scaler_signatures",
    ),
    "model": (Model, "encoder target_scaling network linear is_fallback has_log_link bounds"),
    "encoder": (
        InputEncoder,
        "projection logarithms offset factor feature_types groups max_feature frozen_model",
    ),
    "input_groups": (InputGroups, "group baseline support entity_role target_mixing first_feature"),
    "dense_network": (
        DenseNetwork,
        "columns bins activations weights output_scale quantile_scale limits",
    ),
    "bins": (Bins, "columns center slope"),
    "linear_model": (LinearModel, "columns low high kernel bias"),
    "checkpoint": (Checkpoint, "optimizer step_count slots changed_rate"),
}

TYPES: dict[str, tuple[type, list[str]]] = {
    name: (cls, keys.split())
    for group in (_FIT, _OPERATIONS, _INTERVALS, _LEGACY_INTERVALS, _WARM_START)
    for name, (cls, keys) in group.items()
}
