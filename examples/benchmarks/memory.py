"""Measure how time and memory grow with rows, fits and architectures. It needs Linux."""

import argparse
import multiprocessing
import re
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import ParameterSampler

from skmpg import KerasMPGRegressor, make_mpg_pipeline


def make_data(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=row_count)


def read_megabytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def profile_call(call):
    """Return the time of a call, and the memory that it adds at its peak."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    baseline = read_megabytes()
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.1f} s, +{read_megabytes('VmHWM') - baseline:.0f} MB"


def measure_rows(row_count):
    """Fit 10 numeric columns and a categorical one that has five rows for each category."""
    X, y = make_data(row_count, 10)
    codes = np.arange(row_count) % (row_count // 5)
    X = pd.DataFrame(X).add_prefix("x").assign(item=[f"item {code}" for code in codes])
    y += np.sin(codes)
    model = make_mpg_pipeline(KerasMPGRegressor(epochs=2, random_state=0))
    model.fit(X[:20_000], y[:20_000])  # This starts TensorFlow and compiles.
    print(f"{row_count} rows, {row_count // 5} categories: {read_megabytes():.0f} MB at the start")
    print(f"  fit of 2 epochs: {profile_call(lambda: model.fit(X, y))}")
    print(f"  predict: {profile_call(lambda: model.predict(X))}")


def measure_fits(fit_count):
    rng = np.random.default_rng(0)
    X, y = make_data(2000, 8)
    for seed in range(fit_count):
        if seed % 100 == 50:
            print(f"after {seed} fits: {read_megabytes():.0f} MB")
        row_count = rng.integers(100, len(y))
        rate = rng.uniform(0.001, 0.02)
        model = KerasMPGRegressor(epochs=3, learning_rate=rate, random_state=seed)
        model.fit(X[:row_count], y[:row_count])
    print(f"after {fit_count} fits: {read_megabytes():.0f} MB")


def measure_architectures(count):
    widths = [(width,) * depth for width in range(8, 136, 8) for depth in (1, 2, 3)]
    space = {"hidden_layer_sizes": widths, "activation": ["relu", "silu", "tanh"]}
    for params in ParameterSampler(space, count, random_state=0):
        KerasMPGRegressor(epochs=2, **params).fit(*make_data(300, 8))
    print(f"{count} architectures: peak {read_megabytes('VmHWM'):.0f} MB")


def run_without_warnings(function, count):
    warnings.simplefilter("ignore")
    function(count)


CASES = {
    "rows": [(measure_rows, 100_000), (measure_rows, 500_000)],
    "fits": [(measure_fits, 500)],
    "architectures": [(measure_architectures, 100)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    context = multiprocessing.get_context("spawn")
    for name in parser.parse_args().only:
        for case in CASES[name]:
            process = context.Process(target=run_without_warnings, args=case)
            process.start()
            process.join()
