import os
import subprocess
import sys
import textwrap
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_interval
from skmpg.datasets import fetch_insurance, load_auto_mpg

matplotlib.use("Agg")
# skmpg applies this limit at its first fit, which is too late if a test has already run Keras.
if os.environ.get("OMP_NUM_THREADS", "").isdecimal():
    tf.config.threading.set_intra_op_parallelism_threads(int(os.environ["OMP_NUM_THREADS"]))

ROOT = Path(__file__).parent.parent

PLAIN_PARAMS = {
    "hidden_layer_sizes": (64, 64),
    "activation": "relu",
    "embedding_size": 0,
    "n_networks": 1,
    "optimizer": "rmsprop",
    "learning_rate": 0.001,
    "weight_decay": 0,
    "weight_averaging": 0,
    "batch_size": 32,
    "epochs": 20,
    "validation_split": 0.2,
    "early_stopping": False,
    "random_state": 0,
}


def make_plain_regressor(**overrides):
    return KerasMPGRegressor(**PLAIN_PARAMS | overrides)


def make_regressor(**overrides):
    return KerasMPGRegressor(**{"random_state": 0} | overrides)


def make_linear_regressor(**overrides):
    """Return a one-epoch network without hidden layers, the cheapest one to compile and fit."""
    return make_plain_regressor(**{"hidden_layer_sizes": (), "epochs": 1} | overrides)


def make_default_pipeline(**overrides):
    return make_mpg_pipeline(make_regressor(**overrides))


def make_nonlinear_data(n_rows=300, seed=0, noise=0.1):
    """Return four features and a nonlinear target. Tests share the shape, and so a compilation."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + noise * rng.normal(size=n_rows)


def make_clinics(n_rows, clinic_ids, seed=0):
    """Return visits sampled from ``clinic_ids``, each row's clinic effect, and unit-variance noise.

    The effect of a clinic does not depend on ``seed``.
    """
    rng = np.random.default_rng(seed)
    sampled_ids = rng.choice(clinic_ids, n_rows)
    names = [f"c{clinic_id}" for clinic_id in sampled_ids]
    X = pd.DataFrame({"clinic": names, "dose": rng.normal(size=n_rows)})
    clinic_effects = np.random.default_rng(7).normal(size=1000)
    return X, clinic_effects[sampled_ids], rng.normal(size=n_rows)


def make_visits(n_rows, clinic_ids, seed=0):
    """Return visits and a target that is additive in clinic and dose, with noise of std 0.3."""
    X, effect, noise = make_clinics(n_rows, clinic_ids, seed)
    return X, 2 * effect + X["dose"].to_numpy() + 0.3 * noise


def compute_rmse(predicted, expected):
    return np.sqrt(np.mean(np.square(predicted - np.asarray(expected))))


def compute_coverage(model, X, y):
    """Return for each target the fraction of rows inside the 90% prediction interval."""
    bounds = predict_interval(model, X)
    return np.mean((bounds[..., 0] <= y) & (y <= bounds[..., 1]), axis=0)


def compute_interval_width(model, X):
    return np.diff(predict_interval(model, X))[..., 0]


def get_shared_path(*parts):
    """Return a path in the external data directory, or skip the test if it is missing."""
    path = ROOT.parent.joinpath("shared", *parts)
    if not path.exists():
        pytest.skip(f"needs ../shared/{'/'.join(parts)}")
    return path


def run_python(code, *, cwd=None, env=None):
    """Run code in a new process, and return its standard output and error."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


@pytest.fixture(scope="session")
def auto_mpg():
    return load_auto_mpg(return_X_y=True)


@pytest.fixture(scope="session")
def insurance_home():
    directory = Path(os.environ.get("SKMPG_DATA") or get_shared_path("data"))
    if not (directory / "insurance.csv").exists():
        pytest.skip("needs insurance.csv in $SKMPG_DATA")
    return directory.resolve()


@pytest.fixture(scope="session")
def insurance(insurance_home):
    return fetch_insurance(data_home=insurance_home, return_X_y=True)


@pytest.fixture(scope="session")
def fitted_pipeline(auto_mpg):
    return make_mpg_pipeline(make_regressor()).fit(*auto_mpg)
