"""Write ``fixtures/format_*_tables.pkl``: pipelines that cover every serialized component.

Run ``python tests/preprocessing/stored_tables.py 2`` with the format version as its argument,
on the oldest supported dependencies.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from frames import make_mixed_frame
from sklearn.model_selection import TimeSeriesSplit

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_quantiles

FIXTURES = Path(__file__).parent / "fixtures"


def make_data(row_count, seed):
    X, y = make_mixed_frame(row_count, seed)
    age = np.random.default_rng(seed).normal(40, 3, row_count)
    rows = np.arange(row_count)
    tags = [";".join(tag for bit, tag in enumerate("abcd") if row >> bit & 1) for row in rows]
    return X.assign(age=np.where(rows % 20, age, -999), tags=tags), y


def compute_outputs(pipe, X):
    return pipe.predict(X), predict_quantiles(pipe, X, [0.1, 0.9]), pipe[-1].feature_importances_


if __name__ == "__main__":
    base_params = {
        "hidden_layer_sizes": (4,),
        "n_networks": 2,
        "embedding_size": 2,
        "random_state": 0,
    }
    params_by_name = {
        "sparse": {"loss": "poisson"},
        "constrained": {"monotonic_cst": {"size": 1}, "validation_split": TimeSeriesSplit(3)},
        "capped": {"validation_split": TimeSeriesSplit(3), "warm_start": True},
    }
    X, y = make_data(1200, 0)
    X_test, _ = make_data(20, 1)
    stored = {"later": X_test.to_dict("list")}
    for name, params in params_by_name.items():
        target = np.minimum(y, 12) if name == "capped" else y
        pipe = make_mpg_pipeline(KerasMPGRegressor(**base_params, **params)).fit(X, target)
        stored[name] = pipe, compute_outputs(pipe, X_test)
    with open(FIXTURES / f"format_{sys.argv[1]}_tables.pkl", "xb") as file:  # Never overwritten.
        pickle.dump(stored, file)
