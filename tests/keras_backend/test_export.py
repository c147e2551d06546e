import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import (
    compute_rmse,
    make_nonlinear_data,
    make_plain_regressor,
    make_regressor,
    run_python,
)
from numpy.testing import assert_allclose

X, y = make_nonlinear_data()
y = 1000 * y + 300 * X[:, 3] + 9000
X = np.column_stack([X[:, 0] > 0, X * 50 + 9])


@pytest.mark.slow
def test_saved_model_loads_without_skmpg(tmp_path):
    model = make_regressor().fit(X, y)
    model.model_.save(tmp_path / "m.keras")
    np.savez(tmp_path / "data.npz", X=X, y=model.predict(X))
    code = """
        import sys; sys.modules["skmpg"] = None
        import keras, numpy as np
        data = np.load("data.npz")
        predicted = keras.saving.load_model("m.keras").predict(data["X"], verbose=0)
        print(np.abs(predicted[:, 0] / data["y"] - 1).max())
    """
    assert float(run_python(code, cwd=tmp_path)[0]) < 1e-5

    model.model_.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert_allclose(served.serve(X.astype("float32"))[:, 0], model.predict(X), rtol=1e-5)


def test_an_unscaled_plain_network_is_only_dense_layers():
    model = make_plain_regressor(rescale=False).fit(X, y)
    assert [type(layer).__name__ for layer in model.model_.layers] == ["InputLayer", *["Dense"] * 3]


def test_model_attribute_is_cached_and_updated_by_refit():
    model = make_plain_regressor().fit(X, y)
    assert model.model_ is model.model_
    assert_allclose(model.fit(X, -y).model_(X)[:, 0], model.predict(X), rtol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        make_regressor(epochs=5, early_stopping=False),
        make_plain_regressor(optimizer="sgd", learning_rate=0.01),
        pytest.param(make_plain_regressor(loss="huber"), marks=pytest.mark.slow),
    ],
)
def test_scikeras_export_matches_predictions_and_continues_training(model):
    initial_predictions = model.fit(X, y).predict(X)
    wrapper = model.to_scikeras()
    assert_allclose(wrapper.predict(X), initial_predictions, rtol=1e-5)
    assert compute_rmse(wrapper.fit(X, y, epochs=5).predict(X), y) < compute_rmse(
        initial_predictions, y
    )
    assert_allclose(model.model_(X)[:, 0], initial_predictions, rtol=1e-5)


@pytest.mark.parametrize("has_outliers", [False, True])
def test_large_offsets_do_not_lose_precision(has_outliers, tmp_path):
    X, y = make_nonlinear_data()
    X = X + np.array([1.7e9, 0, 0, 0])
    y = y + 1e9
    if has_outliers:
        X[:2, 1] = -999
    model = make_regressor().fit(X, y)
    model.model_.save(tmp_path / "model.keras")
    for exported in (model.model_, keras.saving.load_model(tmp_path / "model.keras")):
        assert_allclose(exported(X)[:, 0], model.predict(X), atol=1e-3, rtol=0)
