"""Ablate the calibration: the interval score without each part, over the score with it.

Each case of boosting.py is fitted once, and calibrated again without each part.
"""

import warnings
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from datasets import DATASETS, iter_splits, load_dataset, score_intervals
from joblib import Parallel, delayed
from scipy.stats import gmean

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_interval
from skmpg._fit import fit
from skmpg._intervals import calibrate, calibration, probes, residuals


def probe_without_categories(*arguments):
    result = probes.probe_model(*arguments)
    return replace(result, category_std=0 * result.category_std)


# Each part, and the attributes that remove it.
PARTS = {
    "predicted spread": (residuals, {"_SPREAD_WEIGHTS": [0]}),
    "scale regression": (residuals, {"_MAX_SCALE_FEATURES": 0}),
    "tempering at bounds": (residuals, {"_SCALE_POWERS": [1]}),
    "averaging gain": (calibrate, {"_AVERAGING_GAIN": 0}),
    "disagreement": (calibration, {"_DISAGREEMENT_FACTOR": 0}),
    "unseen categories": (calibrate, {"probe_model": probe_without_categories}),
    "distance": (probes, {"_STEP_FACTOR": 0}),
}


def measure_case(X, y, is_test):
    warnings.simplefilter("ignore", UserWarning)  # Test rows have unseen categories.
    pipe = make_mpg_pipeline(KerasMPGRegressor(random_state=0))
    with patch.object(fit, "calibrate_intervals", wraps=calibrate.calibrate_intervals) as spy:
        regressor = pipe.fit(X[~is_test], y[~is_test])[-1]

    def compute_score():
        intervals = calibrate.calibrate_intervals(*spy.call_args.args)
        regressor._fitted = replace(regressor._fitted, intervals=intervals)
        return score_intervals(*predict_interval(pipe, X[is_test]).T, y[is_test])

    baseline = compute_score()
    ratios = {"coverage": baseline["coverage"]}
    for name, (module, attributes) in PARTS.items():
        with patch.multiple(module, **attributes):
            ratios[name] = compute_score()["interval"] / baseline["interval"]
    return ratios


def main():
    cases = []
    for dataset in DATASETS:
        X, y = load_dataset(dataset)
        cases += [(split, X, y, is_test) for split, is_test in iter_splits(X, dataset)]
    results = Parallel(2, backend="multiprocessing")(delayed(measure_case)(*c[1:]) for c in cases)
    ratios = pd.DataFrame(results, np.array([case[0] for case in cases]))
    coverage = ratios.pop("coverage").groupby(level=0, sort=False)
    print(coverage.agg(coverage="mean", poor=lambda c: (c < 0.75).sum()).round(3))
    summary = ratios.groupby(level=0, sort=False).agg(gmean).T.assign(worst=ratios.max())
    print(summary.round(3).to_string())


if __name__ == "__main__":
    main()
