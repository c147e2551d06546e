"""Each optional part of an older fit gives its old results, and can be warm-started."""

import io
import pickle

import pytest
from conftest import compute_coverage, compute_rmse
from numpy.testing import assert_allclose
from sklearn.pipeline import Pipeline
from stored_features import FIXTURES, TRAIN_COUNT, make_cases

from skmpg import KerasMPGRegressor, predict_interval

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore::sklearn.exceptions.ConvergenceWarning",
)

CASES = make_cases()
PATHS = sorted(FIXTURES.glob("format_*_features.pkl"))


@pytest.fixture(scope="module", params=PATHS, ids=lambda path: path.stem)
def stored(request):
    return pickle.loads(request.param.read_bytes())


def get_regressor(model):
    return model if isinstance(model, KerasMPGRegressor) else model[-1]


def load_raw_fit(version, name):
    """Return a fit as its release stored it, without any migration."""

    class RawRegressor:
        pass

    class RawUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return RawRegressor if name == "KerasMPGRegressor" else super().find_class(module, name)

    stored = pickle.loads((FIXTURES / f"format_{version}_features.pkl").read_bytes())
    return RawUnpickler(io.BytesIO(stored[name]["fitted"])).load()._fitted


def test_each_fixture_contains_its_optional_component():
    assert load_raw_fit(2, "drift")["error_model"]["horizon"]["drift_share"].all()
    parts = {name: load_raw_fit(3, name)["predictor"] for name in CASES if name != "pipeline"}
    assert parts["logged_inputs"]["scaling"]["logs"]["unit"].any()
    assert parts["trend"]["linear"]["trend"].any()
    assert parts["embeddings"]["networks"]["weights"]["levels/kernel"].any()
    assert parts["sentinel"]["scaling"]["gaps"]["outside"].any()
    assert parts["bound"]["bounds"][0, 0] == 0
    assert parts["offset"]["linear"]["is_offset"]


@pytest.mark.parametrize("name", CASES)
def test_results_are_unchanged_after_loading_and_repickling(stored, name):
    expected = stored[name]
    X = CASES[name][1][TRAIN_COUNT:]
    loaded = pickle.loads(expected["fitted"])
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_allclose(model.predict(X), expected["predictions"], atol=1e-9)
        if expected["intervals"] is not None:
            assert_allclose(predict_interval(model, X), expected["intervals"], atol=1e-8)
        importances = get_regressor(model).feature_importances_
        assert_allclose(importances, expected["importances"], atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_warm_start_on_more_rows_keeps_accuracy_and_intervals(stored, name):
    _, X, y = CASES[name]
    model = pickle.loads(stored[name]["fitted"])
    previous_rmse = compute_rmse(model.predict(X), y)
    previous_epochs = get_regressor(model).n_iter_
    get_regressor(model).set_params(warm_start=True)
    if type(model) is Pipeline:  # Before format 3, the pipeline refitted its preprocessor.
        model[-1].fit(model[:-1].transform(X), y)
    else:
        model.fit(X, y)
    model = pickle.loads(pickle.dumps(model))
    assert get_regressor(model).n_iter_ > previous_epochs
    assert compute_rmse(model.predict(X), y) < 1.1 * previous_rmse
    if stored[name]["intervals"] is not None:
        previous_coverage = compute_coverage(pickle.loads(stored[name]["fitted"]), X, y)
        assert compute_coverage(model, X, y) > previous_coverage - 0.05


def test_repickling_drops_the_row_hashes():
    hashes = load_raw_fit(3, "trend")["trained_rows"]["hashes"]
    stored = pickle.loads((FIXTURES / "format_3_features.pkl").read_bytes())["trend"]["fitted"]
    assert len(hashes) == TRAIN_COUNT and hashes[0].tobytes() in stored
    saved = pickle.dumps(pickle.loads(stored))
    assert not any(value.tobytes() in saved for value in hashes)
