"""The two stages of ``make serving``: ``train FILE`` with TensorFlow, ``serve FILE`` without."""

import importlib.util
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from sklearn.base import clone

from skmpg import (
    KerasMPGRegressor,
    explain,
    make_mpg_pipeline,
    predict_interval,
    predict_quantiles,
    summarize,
)


def make_listings(n_rows=600):
    """Return a DataFrame with a column of each type, and prices as the target."""
    rng = np.random.default_rng(0)
    words = ["bright", "quiet", "large", "old", "new", "flat", "house", "loft", "garden", "view"]
    area = rng.integers(30, 150, n_rows)
    district = rng.integers(40, size=n_rows)
    X = pd.DataFrame(
        {
            "area": [f"{value} sqm" for value in area],
            "listed": pd.date_range("2024-01-01", periods=n_rows, freq="13h"),
            "district": [f"district {value}" for value in district],
            "title": [" ".join(rng.choice(words, 4)) for _ in range(n_rows)],
        }
    )
    return X, 3 * area + district + 50 * X["title"].str.contains("view") + rng.normal(size=n_rows)


def compute_outputs(pipe, X):
    rows = X[:5]
    return {
        "predictions": pipe.predict(rows),
        "intervals": predict_interval(pipe, rows),
        "quantiles": predict_quantiles(pipe, rows, [0.1, 0.5, 0.9]),
        "explanations": explain(pipe, rows, X).to_numpy(),
        "summary": summarize(pipe, rows)[["importance", "missing", "outside"]].to_numpy(),
    }


def train_model(path):
    X, y = make_listings()
    pipe = make_mpg_pipeline(KerasMPGRegressor(random_state=0)).fit(X, y)
    path.write_bytes(pickle.dumps((pipe, compute_outputs(pipe, X))))


def check_serving(path):
    assert not any(map(importlib.util.find_spec, ["tensorflow", "keras", "scikeras"]))
    X, y = make_listings()
    pipe, expected = pickle.loads(path.read_bytes())
    for name, actual in compute_outputs(pipe, X).items():
        assert_allclose(actual, expected[name], rtol=1e-5, atol=1e-4, err_msg=name)
    try:
        clone(pipe).fit(X, y)
    except ImportError as error:
        assert "pip install tensorflow" in str(error), error
    else:
        raise AssertionError("fit ran without TensorFlow")
    print(f"Without TensorFlow: the same {', '.join(expected)}.")


if __name__ == "__main__":
    commands = {"train": train_model, "serve": check_serving}
    commands[sys.argv[1]](Path(sys.argv[2]))
