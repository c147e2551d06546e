"""Invariants, each on seeded random cases."""

import copy
import functools
import pickle
import re

import keras
import numpy as np
import pytest
from conftest import compute_rmse, make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from skmpg import predict_interval

parametrize_regressors = pytest.mark.parametrize(
    "make_model", [make_regressor, make_plain_regressor]
)


@functools.cache
def fit_cached(make_model, noise=0.1):
    """Return a model fitted to `make_nonlinear_data(noise=noise)`. Callers must not modify it."""
    return make_model().fit(*make_nonlinear_data(noise=noise))


def list_activations():
    """Return the supported names, as the error for an unknown activation lists them."""
    with pytest.raises(ValueError, match="^activation must be") as error:
        make_regressor(activation="unknown").fit(*make_nonlinear_data())
    names = re.findall(r"'(\w+)'", str(error.value).partition("; got")[0])
    assert {"relu", "tanh_shrink"} <= set(names)
    return [name for name in names if name != "auto"]


def fit_random_architecture(rng, activation):
    feature_count, target_count, embedding_size = rng.integers([1, 1, 0], [7, 4, 3]).tolist()
    layer_count = rng.integers(0 if activation == "linear" else 1, 4)
    uses_log_link = activation != "exponential" and rng.random() < 0.2
    model = make_regressor(
        hidden_layer_sizes=rng.integers(1, 9, layer_count).tolist(),
        activation=[activation, "tanh", "relu"][:layer_count] or activation,
        embedding_size=embedding_size,
        n_networks=int(rng.integers(1, 4)),
        loss="poisson" if uses_log_link else "squared_error",
        epochs=20,
    )
    X = rng.normal(size=(300, feature_count))
    X[:, 0] = X[:, 0] > 0 if feature_count > 1 else X[:, 0]  # Binary inputs are not embedded.
    linear = X @ rng.normal(0, 0.3, (feature_count, target_count))
    return model.fit(X, np.exp(linear + 0.5 * np.sin(3 * X[:, -1:])))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("activation", list_activations())
def test_numpy_and_keras_agree_for_any_architecture(activation):
    rng = np.random.default_rng(list(activation.encode()))
    model = fit_random_architecture(rng, activation)
    X = rng.normal(size=(60, model.n_features_in_)) * np.repeat([[0.3], [1], [3]], 20, axis=0)
    assert_allclose(model.model_(X), model.predict(X).reshape(60, -1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "make_model", [pytest.param(make_regressor, marks=pytest.mark.slow), make_plain_regressor]
)
def test_training_and_predict_agree_for_padded_input_width(make_model):
    X, y = make_nonlinear_data()
    X = np.column_stack([X, X**2, X[:, 0] ** 3, X[:, 1] > 0])
    model = make_model(n_networks=1, epochs=3, early_stopping=False).fit(X, y)
    rows = model.validation_indices_[0]
    expected = np.sqrt(model.history_["val_mse"][-1])
    assert compute_rmse(model.predict(X[rows]), y[rows]) == pytest.approx(expected, abs=1e-5)


@parametrize_regressors
def test_epoch_callback_does_not_change_the_fit(make_model):
    X, y = make_nonlinear_data()
    expected = fit_cached(make_model)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: None)
    model = make_model(callbacks=[callback]).fit(X, y)
    assert model.history_ == expected.history_
    assert_array_equal(model.predict(X), expected.predict(X))


@parametrize_regressors
def test_prediction_is_independent_of_other_rows(make_model):
    model = fit_cached(make_model)
    X, _ = make_nonlinear_data(3000, seed=1)
    X[5] = 1e9
    rows = np.random.default_rng(0).choice(len(X), 20)
    expected = [model.predict(X[[row]])[0] for row in rows]
    assert_allclose(model.predict(X)[rows], expected, rtol=1e-10, atol=1e-12)


@parametrize_regressors
@pytest.mark.parametrize(("scale", "offset"), [(1e6, 0), (1e-6, 0), (1, 1e9), (1e150, 0)])
def test_fit_is_equivariant_to_target_scale_and_offset(make_model, scale, offset):
    X, y = make_nonlinear_data(noise=0.5)
    reference = fit_cached(make_model, noise=0.5)
    rescaled = make_model().fit(X, y * scale + offset)
    assert rescaled.n_iter_ == reference.n_iter_
    assert_allclose((rescaled.predict(X) - offset) / scale, reference.predict(X), atol=2e-3)
    assert_allclose(
        (predict_interval(rescaled, X) - offset) / scale, predict_interval(reference, X), atol=2e-2
    )


@parametrize_regressors
def test_fit_is_invariant_to_input_scale_and_offset(make_model):
    X, y = make_nonlinear_data(noise=0.5)
    rescaled_X = X * [1e15, 1e-9, 1e200, 3] + [1.7e18, 0, 0, -40]
    expected = fit_cached(make_model, noise=0.5).predict(X)
    assert_allclose(make_model().fit(rescaled_X, y).predict(rescaled_X), expected, atol=2e-3)


@parametrize_regressors
def test_pickle_and_deepcopy_are_exact(make_model):
    X, _ = make_nonlinear_data()
    model = fit_cached(make_model)
    for restored in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_array_equal(restored.predict(X), model.predict(X))
        assert_array_equal(predict_interval(restored, X), predict_interval(model, X))
        assert (restored.history_, restored.best_epoch_) == (model.history_, model.best_epoch_)


def get_member_weights(model):
    """Return the weights of the networks in `model_`, as (n_networks, n_weights)."""
    layers = [model.model_.get_layer(name) for name in ("dense_0", "dense_1", "output")]
    arrays = [array for layer in layers for array in layer.get_weights()]
    return np.hstack([array.reshape(len(model.validation_indices_), -1) for array in arrays])


@pytest.mark.parametrize("network", [0, 3, 7])
def test_held_out_rows_do_not_affect_their_network(network):
    X, y = make_nonlinear_data()
    model = make_regressor(epochs=3, early_stopping=False, rescale=False).fit(X, y)
    # The members share their ridge penalty, which this small change does not affect.
    y[model.validation_indices_[network]] += 0.05
    before = get_member_weights(model)
    after = get_member_weights(clone(model).fit(X, y))
    is_unchanged = np.isclose(before, after, rtol=0, atol=1e-6).all(axis=1)
    assert np.flatnonzero(is_unchanged).tolist() == [network]


@parametrize_regressors
def test_validation_rows_do_not_affect_a_single_network(make_model):
    X, y = make_nonlinear_data()
    model = make_model(n_networks=1, epochs=3, early_stopping=False).fit(X, y)
    rows = model.validation_indices_[0]
    other_X, other_y = X.copy(), y.copy()
    other_X[rows] *= 7
    other_y[rows] += 9
    assert_array_equal(clone(model).fit(other_X, other_y).predict(X), model.predict(X))


@parametrize_regressors
def test_fit_is_invariant_to_zero_weight_rows_and_weight_scale(make_model):
    X, y = make_nonlinear_data()
    weight = np.random.default_rng(0).integers(1, 4, len(y)).astype(float)
    expected = make_model().fit(X, y, weight).predict(X)
    indices = np.arange(0, 300, 10)
    padded_data = (
        np.insert(X, indices, 1e30, 0),
        np.insert(y, indices, -1e30),
        np.insert(weight, indices, 0) * 1000,
    )
    assert_allclose(make_model().fit(*padded_data).predict(X), expected, atol=1e-9)


@parametrize_regressors
@pytest.mark.parametrize(
    ("row_count", "params"),
    [
        (300, {}),
        # Large enough to be densified one batch at a time.
        pytest.param(250_000, {"epochs": 1, "early_stopping": False}, marks=pytest.mark.slow),
    ],
)
def test_sparse_input_equals_dense(make_model, row_count, params):
    X, y = make_nonlinear_data(row_count)
    X[np.abs(X) < 0.7] = 0
    X[:, 0] = X[:, 0] > 0  # Binary, so the inputs are reordered.
    halved = sparse.csr_array(X / 2)
    with_duplicate_entries = sparse.csr_array(
        (halved.data.repeat(2), halved.indices.repeat(2), halved.indptr * 2)
    )
    from_sparse = make_model(**params).fit(with_duplicate_entries, y).predict(sparse.csc_matrix(X))
    assert with_duplicate_entries.nnz == 2 * halved.nnz
    assert_allclose(from_sparse, make_model(**params).fit(X, y).predict(X), atol=1e-9)


@pytest.mark.filterwarnings("ignore:Column")
def test_batch_and_single_row_predictions_agree_for_zeros_and_extreme_values():
    model = fit_cached(make_regressor)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 4)) * rng.choice([0, 1, 1e200], (1000, 4), p=[0.1, 0.8, 0.1])
    assert_allclose(model.predict(X), [model.predict(row[None])[0] for row in X], atol=1e-10)
