"""All code that requires TensorFlow. This module implements ``Backend``; see ``load_backend``."""

from skmpg._keras.callbacks import CallbackRunner as make_callback_runner
from skmpg._keras.callbacks import ReportingCallback as make_reporting_callback
from skmpg._keras.callbacks import check_callbacks
from skmpg._keras.export import to_keras
from skmpg._keras.scikeras_export import to_scikeras
from skmpg._keras.training_steps import compile_steps
from skmpg._keras.user_model.serialization import load_network, save_network
from skmpg._keras.user_model.trainer import UserModel as build_user_model

__all__ = [
    "build_user_model",
    "check_callbacks",
    "compile_steps",
    "load_network",
    "make_callback_runner",
    "make_reporting_callback",
    "save_network",
    "to_keras",
    "to_scikeras",
]
