"""Time each public function on a small and a large DataFrame. It needs the extras onnx and plot.

    python functions.py [NAME...] [--rows COUNT...]

Each time is that of a second call for a small input, and of one call for a large one. Both come
after a first fit, so they include no compilation.
"""

import argparse
import pickle
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.base import clone

import skmpg
from skmpg import plotting


def make_frame(row_count):
    """Return 13 numeric and 3 categorical columns, and a nonlinear target."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, 16))).add_prefix("x")
    y = np.sin(X["x0"]) + X["x1"] * X["x2"] + X["x15"] + 0.3 * rng.normal(size=row_count)
    X.iloc[::50, 3] = np.nan
    for name in X.columns[-3:]:
        X[name] = "category " + X[name].round().clip(-2, 2).add(2).astype(str)
    return X, y


def make_calls(model, X, y):
    comparison = skmpg.compare_baselines(X[:200], y[:200], cv=2)
    return {
        "fit": lambda: clone(model).fit(X, y),
        "make_preprocessor": lambda: skmpg.make_preprocessor().fit_transform(X),
        "predict": lambda: model.predict(X),
        "return_std": lambda: model.predict(X, return_std=True),
        "predict_interval": lambda: skmpg.predict_interval(model, X),
        "predict_quantiles": lambda: skmpg.predict_quantiles(model, X, [0.1, 0.5, 0.9]),
        "summarize": lambda: skmpg.summarize(model, X),
        "explain": lambda: skmpg.explain(model, X[:10], background=X),
        "compare_baselines": lambda: skmpg.compare_baselines(X, y, random_state=0),
        "to_onnx": lambda: skmpg.to_onnx(model, X),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
        "plot_history": lambda: plotting.plot_history(model),
        "plot_comparison": lambda: plotting.plot_comparison(comparison),
        "plot_predictions": lambda: plotting.plot_predictions(model, X, y),
        "plot_errors": lambda: plotting.plot_errors(model, X, y),
        "plot_calibration": lambda: plotting.plot_calibration(model, X, y),
        "plot_intervals": lambda: plotting.plot_intervals(model, X, y),
        "plot_importance": lambda: plotting.plot_importance(model, X),
        "plot_explanation": lambda: plotting.plot_explanation(model, X[:1], X),
    }


def time_call(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rows", nargs="+", type=int, default=[400, 100_000])
    args = parser.parse_args()
    plt.switch_backend("Agg")
    warnings.simplefilter("ignore", UserWarning)
    for row_count in args.rows:
        X, y = make_frame(row_count)
        model = skmpg.make_mpg_pipeline(skmpg.KerasMPGRegressor(random_state=0)).fit(X, y)
        for name, call in make_calls(model, X, y).items():
            if name in args.names or not args.names:
                seconds = [time_call(call) for _ in range(1 if row_count > 10_000 else 2)]
                print(f"{row_count} rows, {name}: {seconds[-1]:.3f} s", flush=True)
                plt.close("all")


if __name__ == "__main__":
    main()
