import pickle
import pickletools
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from conftest import make_nonlinear_data, make_regressor, run_python
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_interval, trusted_types

FIXTURES = Path(__file__).parent / "fixtures"


def test_loads_read_only_and_predicts_without_tensorflow(fitted_pipeline, auto_mpg, tmp_path):
    joblib.dump(fitted_pipeline, tmp_path / "pipe.joblib")
    code = """
        import sys, joblib, numpy as np
        from sklearn.utils import estimator_html_repr
        import skmpg.datasets
        X = skmpg.datasets.load_auto_mpg().data
        pipe = joblib.load("pipe.joblib", mmap_mode="r")
        np.save("predicted.npy", pipe.predict(X))
        skmpg.predict_interval(pipe, X), repr(pipe), estimator_html_repr(pipe)
        print(sorted({"tensorflow", "keras", "scikeras"} & set(sys.modules)))
    """
    assert run_python(code, cwd=tmp_path)[0] == "[]\n"
    assert_array_equal(np.load(tmp_path / "predicted.npy"), fitted_pipeline.predict(auto_mpg[0]))


def test_pickle_references_only_public_modules(fitted_pipeline):
    strings = {
        arg
        for _, arg, _ in pickletools.genops(pickle.dumps(fitted_pipeline))
        if isinstance(arg, str)
    }
    public_modules = {"skmpg.regressor", "skmpg.columns", "skmpg.pipeline"}
    assert {string for string in strings if string.startswith("skmpg")} == public_modules


def test_skops_needs_only_the_trusted_types():
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=300, freq="5h")
    words = ["red", "big", "old", "car", "van", "bus", "fast", "blue"]
    X = pd.DataFrame(
        {
            "mass": [f"{row % 17} kg" for row in range(300)],
            "when": times.tz_localize("UTC").tz_convert("Europe/Paris"),
            "day": times.strftime("%d/%m/%Y"),
            "code": [f"k{row % 150}" for row in range(300)],
            "title": [" ".join(rng.choice(words, 4)) for _ in range(300)],
        }
    )
    model = make_regressor(validation_split=TimeSeriesSplit(), warm_start=True)
    pipe = make_mpg_pipeline(model).fit(X, rng.normal(size=300))
    loaded = skops.io.loads(skops.io.dumps(pipe), trusted=trusted_types())
    assert_array_equal(loaded.predict(X), pipe.predict(X))
    assert_array_equal(predict_interval(loaded, X), predict_interval(pipe, X))


def test_newer_format_raises_with_upgrade_hint():
    state = make_regressor().fit(*make_nonlinear_data()).__getstate__()
    state["_format_version"] += 1
    with pytest.raises(ValueError, match="upgrade skmpg"):
        KerasMPGRegressor().__setstate__(state)


@pytest.mark.parametrize("warm_start", [False, True])
def test_only_validation_indices_grow_with_row_count_in_pickle(warm_start):
    sizes = []
    for row_count in (1000, 2000):
        model = make_regressor(epochs=1, early_stopping=False, warm_start=warm_start)
        model.fit(*make_nonlinear_data(row_count))
        index_bytes = sum(indices.nbytes for indices in model.validation_indices_)
        sizes.append(len(pickle.dumps(model)) - index_bytes)
    assert sizes[1] - sizes[0] < 1000


def test_warm_start_on_reordered_rows_keeps_the_calibration():
    X, y = make_nonlinear_data(600)
    X_new, _ = make_nonlinear_data(200, seed=1)
    model = make_regressor(warm_start=True).fit(X, y)
    previous_width = np.diff(predict_interval(model, X_new)).mean()
    model.set_params(epochs=100, early_stopping=False).fit(X[::-1], y[::-1])
    assert np.diff(predict_interval(model, X_new)).mean() == pytest.approx(previous_width, rel=0.1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_format_1_estimator_loads_and_supports_partial_fit():
    stored = pickle.loads((FIXTURES / "format_1_estimator.pkl").read_bytes())
    model, X, y = stored["model"], stored["X"], stored["y"]
    assert_allclose(model.predict(X), stored["predictions"], rtol=1e-10)
    assert_allclose(predict_interval(model, X), stored["intervals"], rtol=1e-10)
    assert_allclose(model.model_(X)[:, 0], stored["predictions"], rtol=1e-4)
    assert model.history_ == stored["history"]
    previous_score = model.score(X, y)
    previous_epochs = model.n_iter_
    assert model.partial_fit(X, y).n_iter_ == previous_epochs + 1
    assert model.score(X, y) == pytest.approx(previous_score, abs=0.02)
