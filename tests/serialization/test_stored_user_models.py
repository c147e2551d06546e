"""A pickled user model can be loaded, and loading it runs no bytecode from the file."""

import itertools
import pickle

import keras
import pytest
import skops.io
from conftest import make_nonlinear_data, make_regressor
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from scikeras.wrappers import KerasRegressor

from skmpg import KerasMPGRegressor

X, y = make_nonlinear_data()
build_counter = itertools.count(1)


def wrap_layer(layer):
    return keras.Sequential([keras.Input((4,)), layers.Dense(3), layer, layers.Dense(1)])


def build_with_lambda(power=2):
    return wrap_layer(layers.Lambda(lambda x: ops.power(x, power)))


def build_with_local_function():
    def compute_cube(x):
        return x**3

    return wrap_layer(layers.Activation(compute_cube))


class IncompleteConfigLayer(layers.Layer):
    """A layer whose config omits ``factor``."""

    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {"name": self.name}


def build_with_incomplete_config():
    return wrap_layer(IncompleteConfigLayer(5.0))


def build_nondeterministic():
    return wrap_layer(IncompleteConfigLayer(1.0 + next(build_counter)))


def fit_user_model(model):
    return make_regressor(model=model, epochs=1, early_stopping=False).fit(X, y)


@pytest.mark.parametrize("build", [build_with_local_function, build_with_incomplete_config])
def test_model_that_keras_cannot_load_survives_pickling(build):
    model = fit_user_model(build)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.fixture(scope="module")
def lambda_model():
    return fit_user_model(KerasRegressor(build_with_lambda, power=2))


def test_lambda_model_survives_repickling_after_set_params(lambda_model):
    lambda_model.set_params(model__power=4)
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(lambda_model))))
    assert_array_equal(loaded.predict(X), lambda_model.predict(X))
    assert_allclose(loaded.model_(X)[:, 0], lambda_model.predict(X), atol=1e-5)


def test_pickling_a_nonreproducible_model_raises():
    with pytest.raises(pickle.PicklingError, match="cannot be reloaded.*get_config"):
        pickle.dumps(fit_user_model(build_nondeterministic))


def test_skops_reports_the_build_function_as_untrusted(lambda_model):
    stored = skops.io.dumps(lambda_model)
    untrusted = skops.io.get_untrusted_types(data=stored)
    assert f"{__name__}.build_with_lambda" in untrusted
    assert_array_equal(
        skops.io.loads(stored, trusted=untrusted).predict(X), lambda_model.predict(X)
    )


def test_stored_bytecode_is_never_run(tmp_path):
    wrap_layer(layers.Lambda(lambda x: x * x)).save(tmp_path / "model.keras")
    state = fit_user_model(lambda: wrap_layer(layers.Identity())).__getstate__()
    network = state["_fitted"]["predictor"]["body"][0]["network"]
    network["file"] = (tmp_path / "model.keras").read_bytes()
    with pytest.raises(ValueError, match="arbitrary code"):
        KerasMPGRegressor().__setstate__(state)
