"""Models of every stored format load completely, predict the same and support a warm start."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from stored_models import FIXTURES

from skmpg import KerasMPGRegressor, predict_interval, to_onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore::sklearn.exceptions.ConvergenceWarning",
)

BUILT_IN = ["auto", "auto_plain", "auto_linear", "adam", "rmsprop", "sgd"]
WITH_INTERVALS = ["validated", "search", "transformed"]
ALL_CASES = [*BUILT_IN, "own", "lambda", "callbacks", *WITH_INTERVALS]


class StoredModels:
    def __init__(self, path):
        stored = pickle.loads(path.read_bytes())
        self.X, self.y = stored["X"], stored["y"]
        self.models = stored["models"]

    def load_model(self, name, state="fitted"):
        return pickle.loads(self.models[name][state])


@pytest.fixture(params=sorted(FIXTURES.glob("format_*_models.pkl")), ids=lambda path: path.stem)
def stored(request):
    return StoredModels(request.param)


def get_regressor(model):
    return getattr(model, "best_estimator_", getattr(model, "regressor_", model))


@pytest.mark.parametrize("name", ALL_CASES)
def test_predictions_are_unchanged_after_loading_and_repickling(stored, name):
    model = stored.load_model(name)
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(loaded.predict(stored.X), stored.models[name]["predictions"], atol=1e-5)


@pytest.mark.parametrize("name", WITH_INTERVALS)
def test_intervals_are_unchanged(stored, name):
    intervals = predict_interval(stored.load_model(name), stored.X)
    assert_allclose(intervals, stored.models[name]["intervals"], atol=1e-8)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_legacy_calibration_has_std_but_no_oob_score_or_onnx_quantiles(version):
    stored = StoredModels(FIXTURES / f"format_{version}_models.pkl")
    model = stored.load_model("validated")
    assert np.isnan(model.oob_score_)
    widths = np.diff(predict_interval(model, stored.X))[..., 0]
    std = model.predict(stored.X, return_std=True)[1]
    assert np.median(widths / std) == pytest.approx(3.3, abs=1)
    with pytest.raises(ValueError, match="Refit"):
        to_onnx(model, stored.X, quantiles=0.5)


@pytest.mark.parametrize("name", ALL_CASES)
def test_loaded_model_has_every_current_parameter(stored, name):
    fitted = stored.load_model(name)
    unfitted = stored.load_model(name, "unfitted")
    assert get_regressor(fitted).get_params(deep=False).keys() == (
        KerasMPGRegressor().get_params().keys()
    )
    assert clone(fitted).get_params().keys() == unfitted.get_params().keys()
    assert "KerasMPGRegressor(" in repr(fitted)
    assert repr(clone(unfitted)).partition(" at 0x")[0] == repr(fitted).partition(" at 0x")[0]


def test_unfitted_search_can_be_fitted(stored):
    search = stored.load_model("search", "unfitted").fit(stored.X, stored.y)
    assert search.score(stored.X, stored.y) > 0.7


@pytest.mark.parametrize("name", BUILT_IN)
def test_warm_start_begins_at_the_stored_predictions(stored, name):
    model = stored.load_model(name).set_params(
        learning_rate=1e-9, epochs=1, weight_averaging=0.9999
    )
    distance = abs(stored.models[name]["continued"] - stored.models[name]["predictions"]).max()
    # The running average still moves towards the stored unaveraged weights.
    predicted = model.fit(stored.X, stored.y).predict(stored.X)
    assert_allclose(predicted, stored.models[name]["predictions"], atol=distance / 2)


@pytest.mark.parametrize("name", ["rmsprop", "sgd", "own", "callbacks"])
def test_warm_start_with_explicit_optimizer_matches_stored_result(stored, name):
    model = stored.load_model(name).fit(stored.X, stored.y)
    assert_allclose(model.predict(stored.X), stored.models[name]["continued"], atol=1e-4)


@pytest.mark.parametrize("name", ["auto_plain", "auto", "adam", "validated", "search"])
def test_warm_start_of_other_models_keeps_the_score(stored, name):
    model = get_regressor(stored.load_model(name)).set_params(warm_start=True)
    previous_epochs = model.n_iter_
    previous_score = model.score(stored.X, stored.y)
    assert model.fit(stored.X, stored.y).n_iter_ > previous_epochs
    assert model.score(stored.X, stored.y) > previous_score - 0.05


def test_parameter_values_of_format_3_are_converted():
    stored = pickle.loads((FIXTURES / "format_3_parameters.pkl").read_bytes())
    assert (stored["user_model"].n_networks, stored["user_model"].loss) == ("auto", "auto")
    assert stored["activations"].hidden_layer_sizes == (32, 32)
    pipeline = stored["prefix"].set_params(regressor__warm_start=True)
    assert pipeline[-1].monotonic_cst == {"a": 1}
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    assert pipeline.fit(X, X["a"] + X["b"])[-1].n_iter_ == 2
