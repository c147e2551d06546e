"""The models in ``fixtures/format_*_features.pkl``: one for each optional part of a fit.

Run ``python tests/serialization/stored_features.py 3`` with the release that writes that format.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import TimeSeriesSplit

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_interval

FIXTURES = Path(__file__).parent / "fixtures"
TRAIN_COUNT = 800


def make_cases():
    """Return each case's parameters, ``X`` and ``y``. Rows from ``TRAIN_COUNT`` on are new."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(900, 3))
    noise = rng.normal(size=900)
    time = np.arange(900.0)
    curve = np.sin(2 * normal[:, 0]) + normal[:, 1] + 0.2 * noise
    series = np.c_[time, normal[:, 0]]
    random_walk = np.cumsum(0.2 * rng.normal(size=900)) + normal[:, 0] + 0.2 * noise
    codes = np.r_[rng.integers(70, size=TRAIN_COUNT), rng.integers(75, size=100)]
    by_category = rng.normal(size=75)[codes] * (1 + 0.3 * normal[:, 0]) + 0.2 * noise
    one_hot = sparse.csr_array(np.c_[normal[:, :1], np.eye(75)[codes]])
    frame = pd.DataFrame({"x": normal[:, 0], "shop": [f"s{code}" for code in codes]})
    sentinels = np.where((time % 50 == 0)[:, None] & [True, False, False], -999, normal)
    amounts = np.exp(normal @ [0.8, 0.5, 0] + 0.1 * noise)
    return {
        "drift": ({"validation_split": TimeSeriesSplit(5)}, series, random_walk),
        "logged_inputs": ({"loss": "gamma"}, np.exp(normal), amounts),
        "trend": ({}, series, 0.05 * time + np.sin(2 * normal[:, 0]) + 0.2 * noise),
        "embeddings": ({}, one_hot, by_category),
        "pipeline": ({}, frame, by_category),
        "sentinel": ({}, sentinels, curve),
        "bound": ({}, normal, curve.clip(min=0)),
        "monotonic": ({"monotonic_cst": [0, 1, 0]}, normal, curve),
        "offset": ({"warm_start": True}, normal, 3 * normal[:, 2] + 0.3 * curve + 0.2 * noise),
    }


def write_fixture(version):
    models = {}
    for name, (params, X, y) in make_cases().items():
        model = KerasMPGRegressor((8,), n_networks=2, embedding_size=4, random_state=0, **params)
        if name == "pipeline":
            model = make_mpg_pipeline(model)
        if name == "offset":
            model.fit(X[:400], y[:400])
        model.fit(X[:TRAIN_COUNT], y[:TRAIN_COUNT])
        # A warm start on other rows has no intervals in format 2.
        has_intervals = name != "offset" or version > 2
        regressor = model[-1] if name == "pipeline" else model
        models[name] = {
            "fitted": pickle.dumps(model),
            "predictions": model.predict(X[TRAIN_COUNT:]),
            "intervals": predict_interval(model, X[TRAIN_COUNT:]) if has_intervals else None,
            "importances": regressor.feature_importances_,
        }
    with open(FIXTURES / f"format_{version}_features.pkl", "xb") as file:  # Never overwritten.
        pickle.dump(models, file)


if __name__ == "__main__":
    write_fixture(int(sys.argv[1]))
