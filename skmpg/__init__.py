"""A Keras regressor for scikit-learn pipelines."""

from skmpg._compare.compare import compare_baselines
from skmpg._factories import make_mpg_pipeline, make_preprocessor
from skmpg._inspection.explain import explain
from skmpg._inspection.summary import summarize
from skmpg._intervals.prediction import predict_interval, predict_quantiles
from skmpg._onnx import to_onnx
from skmpg._trust import trusted_types
from skmpg.regressor import KerasMPGRegressor

__version__ = "0.4.0"

__all__ = [
    "KerasMPGRegressor",
    "compare_baselines",
    "explain",
    "make_mpg_pipeline",
    "make_preprocessor",
    "predict_interval",
    "predict_quantiles",
    "summarize",
    "to_onnx",
    "trusted_types",
]
