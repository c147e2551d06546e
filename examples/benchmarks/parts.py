"""Ablate the default model: the test RMSE without each part, over the RMSE with it.

    python parts.py [PART...] [--stride N]

The cases are those of boosting.py, and three synthetic ones. A result is the geometric mean without
the highest and the lowest tenth of the cases, because the RMSE on a nearly deterministic dataset
varies severalfold between seeds.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pandas as pd
from datasets import DATASETS, iter_splits, load_dataset
from joblib import Parallel, delayed
from scipy.stats import trim_mean
from sklearn.metrics import root_mean_squared_error

from skmpg import KerasMPGRegressor, make_mpg_pipeline
from skmpg._fit import (
    blend,
    config,
    duplicates,
    entities,
    initialization,
    linear,
    projection,
    screening,
    target_encoding,
)

UNREACHABLE = 10**9


def compute_no_bins(sample, columns, count, compute_bins=initialization._compute_bins):
    return compute_bins(sample, columns[:0], count)


def offset_all_members(problem, fit, is_read):
    return linear.fit_offset(problem, fit, is_read, is_read)


# The parameters or the patch that removes each part.
PARTS = {
    "ensemble": {"n_networks": 1},
    "target-encoding": patch.object(target_encoding, "_MIN_EVIDENCE", UNREACHABLE),
    "indicators": patch.object(projection, "_MIN_INDICATOR_ROWS", UNREACHABLE),
    "topics": patch.object(projection, "_MIN_TOPIC_ROWS", UNREACHABLE),
    "bins": patch.object(initialization, "_compute_bins", compute_no_bins),
    "gates": patch.dict(config.SMALL.learning_rates, gate=0),
    "averaging": {"weight_averaging": 0},
    "constant-offsets": patch.object(initialization, "_choose_offsets", offset_all_members),
    "blending": patch.object(blend, "_WEIGHTS", np.ones(1)),
    "tails": patch.object(linear, "_TAIL_START", UNREACHABLE),
    "trends": patch.multiple(
        linear, _EXTRAPOLATION_RANGE=0, _TIME_EXTRAPOLATION_RANGE=0, _LOG_LINK_EXTRAPOLATION_RANGE=0
    ),
    "link": {"loss": "squared_error"},
    "fallback-members": patch.object(entities, "_MIN_ENTITIES", UNREACHABLE),
    "screening": patch.object(screening, "_MIN_ROWS", UNREACHABLE),
    "duplicates": patch.object(duplicates, "_find_duplicates", lambda _, r: np.arange(len(r))),
}


def iter_synthetic_datasets():
    """Yield structures that the real datasets lack, each with noise of standard deviation 1."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(4000, 200))).add_prefix("x")
    noise = rng.normal(size=4000)
    y = 2 * np.sin(2 * X["x0"]) + X["x1"] * X["x2"] + X["x3"] + noise
    informative = X.iloc[:, :4]
    shop = rng.integers(100, size=4000)
    y_by_shop = 2 * rng.normal(size=100)[shop] * X["x0"] + noise
    yield "a slope per shop", informative.assign(shop=[f"s{n}" for n in shop]), y_by_shop
    yield "4 informative columns of 200", X, y
    yield "5% sentinels", informative.mask(rng.random(informative.shape) < 0.05, -999), y


def iter_cases(stride):
    """Yield the split and the name of each case, with its data and test mask."""
    for name, X, y in iter_synthetic_datasets():
        yield ("synthetic", name), (X, y, X.index >= 3000)
    for dataset in DATASETS[::stride]:
        X, y = load_dataset(dataset)
        for split, is_test in iter_splits(X, dataset):
            yield (split, dataset.name), (X, y, is_test)


def compute_rmse(change, X, y, is_test):
    params = change if isinstance(change, dict) else {}
    with nullcontext() if isinstance(change, dict) else change:
        model = make_mpg_pipeline(KerasMPGRegressor(random_state=0, **params))
        model.fit(X[~is_test], y[~is_test])
    return root_mean_squared_error(y[is_test], model.predict(X[is_test]))


def ablate_case(parts, data):
    warnings.simplefilter("ignore", UserWarning)  # Test rows have unseen categories.
    baseline = compute_rmse({}, *data)
    return {part: compute_rmse(PARTS[part], *data) / baseline for part in parts}


def compute_trimmed_mean(ratios):
    return np.exp(trim_mean(np.log(ratios), 0.1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--stride", type=int, default=1, help="use every nth dataset")
    args = parser.parse_args()
    cases = dict(iter_cases(args.stride))
    tasks = (delayed(ablate_case)(args.parts or list(PARTS), data) for data in cases.values())
    results = Parallel(2, backend="multiprocessing")(tasks)
    ratios = pd.DataFrame(results, pd.MultiIndex.from_tuples(cases))
    by_split = ratios.groupby(level=0, sort=False)
    print(by_split.size().to_string())
    summary = by_split.agg(compute_trimmed_mean).T
    print(summary.assign(maximum=ratios.max(), case=ratios.idxmax()).round(3).to_string())


if __name__ == "__main__":
    main()
