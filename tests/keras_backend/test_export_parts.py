"""Every export format matches ``predict``, for each optional component of a fitted model."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from conftest import compute_rmse, make_default_pipeline, make_visits
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skmpg import predict_interval, to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:Column")


def fit_with_categorical_feature():
    model = make_default_pipeline().fit(*make_visits(1500, 70))
    X, y = make_visits(1000, 70, seed=2)
    assert compute_rmse(model.predict(X), y) < 0.6  # Ignoring the categories would give about 2.
    return model, make_visits(200, 80, seed=1)[0]


def fit_with_log_inputs():
    X, y = make_visits(1000, 30)
    X["dose"] = np.exp(X["dose"])
    model = make_default_pipeline(loss="gamma").fit(X, np.exp(y / 3))
    # The target is a power of the dose, which is linear in the logarithms.
    low, high = model.predict(X.iloc[[0, 0]].assign(dose=[0.5, 4.0]))
    assert high / low == pytest.approx(2, rel=0.15)
    return model, make_visits(200, 35, seed=1)[0]  # Includes doses below the training range.


def fit_with_target_bounds():
    X, y = make_visits(1000, 5)
    model = make_default_pipeline(loss="squared_error").fit(
        X, np.column_stack([y.clip(0, 1), y.clip(0)])
    )
    X_new = X[:200].assign(dose=3 * X["dose"])
    predicted = model.predict(X_new)
    assert_array_equal(predicted.min(axis=0), [0, 0])
    assert predicted[:, 0].max() == 1
    assert predicted[:, 1].max() > y.max()
    return model, X_new


def fit_with_one_hot_columns():
    X, y = make_visits(1200, 70)
    X = pd.get_dummies(X, dtype=int)
    model = make_default_pipeline().fit(X[:1000], y[:1000])
    assert compute_rmse(model.predict(X[1000:]), y[1000:]) < 0.6
    return model, X[1000:]


def fit_with_added_categories():
    def make_data(clinic_count, seed):
        X, y = make_visits(1000, clinic_count, seed)
        return X.assign(ward=[f"w{row % (clinic_count // 10)}" for row in range(1000)]), y

    model = make_default_pipeline(warm_start=True).fit(*make_data(70, 0)).fit(*make_data(80, 1))
    X_new, _ = make_data(90, 2)
    return model, X_new[:200]


@pytest.fixture(
    scope="module",
    params=[
        fit_with_categorical_feature,
        pytest.param(fit_with_log_inputs, marks=pytest.mark.slow),
        fit_with_target_bounds,
        fit_with_one_hot_columns,
        fit_with_added_categories,
    ],
)
def model_and_data(request):
    return request.param()


def test_keras_and_scikeras(model_and_data, tmp_path):
    model, X = model_and_data
    inputs, expected = model[:-1].transform(X), model.predict(X)
    inputs = inputs.toarray() if sparse.issparse(inputs) else inputs
    model[-1].model_.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_allclose(np.reshape(loaded(inputs), expected.shape), expected, rtol=1e-4, atol=1e-4)
    assert_allclose(model[-1].to_scikeras().predict(inputs), expected, rtol=1e-4, atol=1e-4)


def test_onnx(model_and_data):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("skl2onnx")
    model, X = model_and_data
    session = onnxruntime.InferenceSession(to_onnx(model, X).SerializeToString())
    feed = {name: np.asarray(column).reshape(-1, 1) for name, column in X.items()}
    [result] = session.run(None, feed)
    assert_allclose(result, model.predict(X).reshape(len(X), -1), rtol=1e-5, atol=1e-5)


def test_pickle(model_and_data):
    model, X = model_and_data
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert_array_equal(predict_interval(loaded, X), predict_interval(model, X))
