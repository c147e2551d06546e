"""``warm_start`` and ``partial_fit``."""

import pickle

import numpy as np
import pandas as pd
import pytest
from conftest import compute_rmse, make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from skmpg import predict_interval

X, y = make_nonlinear_data()


@pytest.mark.parametrize("optimizer", ["rmsprop", "auto"])
def test_warm_start_after_pickling_equals_one_fit(optimizer):
    # One batch per epoch, so that the shuffle does not matter.
    settings = {
        "optimizer": optimizer,
        "batch_size": 240,
        "weight_averaging": 0.9,
        "learning_rate": 0.003,
    }
    reference = make_plain_regressor(epochs=10, **settings).fit(X, y)
    half = make_plain_regressor(epochs=5, warm_start=True, **settings).fit(X, y)
    resumed = pickle.loads(pickle.dumps(half)).fit(X, y)
    assert_allclose(resumed.predict(X), reference.predict(X), atol=1e-4)
    assert_allclose(resumed.history_["val_loss"], reference.history_["val_loss"], rtol=1e-4)
    assert (resumed.n_iter_, resumed.best_epoch_) == (10, 9)


def test_optimizer_state_is_stored_only_with_warm_start():
    cold_size, warm_size = (
        len(pickle.dumps(make_plain_regressor(warm_start=warm_start).fit(X, y)))
        for warm_start in (False, True)
    )
    assert warm_size > 2 * cold_size


@pytest.mark.parametrize("validation_split", [0.2, ShuffleSplit(1, test_size=0.2)])
def test_the_same_data_keeps_its_split_and_intervals(validation_split):
    model = make_plain_regressor(validation_split=validation_split, random_state=None).fit(X, y)
    held_out = model.validation_indices_[0]
    model.set_params(warm_start=True).fit(X, y)
    assert_array_equal(model.validation_indices_[0], held_out)
    assert predict_interval(model, X).shape == (300, 2)


def test_a_warm_start_never_loses_the_best_epoch():
    model = make_regressor(warm_start=True).fit(X, y)
    model.set_params(learning_rate=0.05, patience=2).fit(X, y)
    assert model.best_epoch_ == np.argmin(model.history_["val_loss"])


def test_rows_keep_their_side_of_the_split_when_more_are_appended():
    model = make_plain_regressor(warm_start=True).fit(X[:203], y[:203])
    previous = model.validation_indices_[0]
    with pytest.raises(ValueError, match="needs at least 49 held-out rows"):
        predict_interval(model, X, 0.96)
    held_out = model.fit(X, y).validation_indices_[0]
    assert_array_equal(held_out[held_out < 203], previous)
    assert predict_interval(model, X, 0.96).shape == (300, 2)  # They were calibrated again.


def test_predict_interval_raises_once_held_out_rows_may_have_been_trained_on():
    model = make_plain_regressor(warm_start=True).fit(X, y)
    for fit_method in (model.partial_fit, model.fit, model.fit):
        with pytest.raises(ValueError, match="never trained on"):
            predict_interval(fit_method(X[::-1], y[::-1]), X)
    assert len(pd.DataFrame(model.history_)) == model.n_iter_ == 61


@pytest.mark.parametrize(
    "change", [{"hidden_layer_sizes": (8, 8)}, {"activation": "tanh"}, {"rescale": False}]
)
def test_warm_start_with_a_changed_architecture_or_scaling_raises(change):
    model = make_plain_regressor(warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match=f"change of {next(iter(change))}"):
        model.set_params(**change).fit(X, y)


def test_partial_fit_learns_from_chunks_at_constant_model_size():
    model = make_regressor()
    sizes = []
    for seed in range(1, 41):
        stored = pickle.dumps(model.partial_fit(*make_nonlinear_data(seed=seed)))
        model = pickle.loads(stored)
        sizes.append(len(stored))
    assert model.score(X, y) > 0.9
    assert list(model.history_) == ["loss", "mae", "mse"]
    assert sizes[-1] - sizes[0] < 40 * 30  # Three numbers of history for each call.


def test_a_column_that_only_varies_in_later_chunks_is_learned():
    model = make_regressor().partial_fit(np.column_stack([X, np.zeros(300)]), y)
    indicator = np.arange(300) % 2
    later_X = np.column_stack([X, indicator * 1e-6])
    later_y = y + 3 * indicator
    for _ in range(30):
        model.partial_fit(later_X, later_y)
    assert model.score(later_X, later_y) > 0.9


def test_warm_start_on_other_data_resets_the_best_loss():
    model = make_regressor(warm_start=True).fit(X, y)
    first_epochs = model.n_iter_
    assert model.fit(X[::-1], y).best_epoch_ >= first_epochs


def measure_nonlinearity(X, predicted):
    """Return the RMSE of the best linear approximation of `predicted`."""
    return compute_rmse(LinearRegression().fit(X, predicted).predict(X), predicted)


def make_log_linear_data(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, np.exp(0.3 * X.sum(axis=1) + 0.02 * rng.normal(size=n_rows))


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("warm_start", [False, True])
def test_training_resumes_from_the_blended_model(loss, warm_start):
    (X, y), (later_X, later_y) = make_log_linear_data(300, 0), make_log_linear_data(300, 1)
    if loss == "squared_error":
        y, later_y = 5 + np.log(y), 5 + np.log(later_y)
    X[:, 3] = 0  # Its weights never train, and must have no effect when it starts to vary.
    model = make_regressor(loss=loss, warm_start=warm_start).fit(X, y)
    # Precondition: the linear model has over a tenth of the blend. Without early stopping,
    # the same networks are served alone.
    epochs = model.best_epoch_ + 1
    networks = make_regressor(loss=loss, early_stopping=False, epochs=epochs).fit(X, y)
    link = np.log if loss == "poisson" else np.asarray
    nonlinearity = measure_nonlinearity(X, link(model.predict(X)))
    assert nonlinearity < 0.9 * measure_nonlinearity(X, link(networks.predict(X)))
    before = model.predict(later_X)
    model.set_params(learning_rate=1e-12)
    for _ in range(2):
        model = pickle.loads(pickle.dumps(model.partial_fit(later_X, later_y)))
        assert_allclose(model.predict(later_X), before, rtol=1e-5)
    # The training loss must also be that of the blended model, not of the networks alone.
    assert model.history_["mse"][-1] == pytest.approx(np.mean((before - later_y) ** 2), rel=0.1)


def test_warm_start_learns_nonlinear_effects_after_a_linear_fit():
    rng = np.random.default_rng(0)
    model = make_regressor().fit(X, X[:, 3] + 0.1 * rng.normal(size=300))
    assert model.set_params(warm_start=True).fit(X, y).score(*make_nonlinear_data(seed=1)) > 0.75


@pytest.mark.parametrize(
    "scaler", [StandardScaler(), StandardScaler(with_mean=False), MinMaxScaler(), RobustScaler()]
)
def test_warm_start_after_a_refitted_scaler_raises(scaler):
    pipe = make_pipeline(scaler, make_plain_regressor(warm_start=True)).fit(X, y)
    assert pipe.fit(X[::-1], y[::-1])[-1].n_iter_ == 40
    is_selected = X[:, 1] > 0
    assert pipe[-1].fit(pipe[:-1].transform(X[is_selected]), y[is_selected]).n_iter_ == 60
    with pytest.raises(ValueError, match=r"warm_start.*pipe\[:-1\].transform"):
        pipe.fit(X[is_selected], y[is_selected])


@pytest.mark.slow
def test_rare_large_targets_in_chunks_are_learned():
    model = make_regressor()
    for seed in range(120):
        X, y = make_nonlinear_data(seed=seed)
        X[:, 3] = np.arange(300) < 2
        model.partial_fit(X, y + 500 * X[:, 3])
    assert model.predict([[0, 0, 0, 1]])[0] == pytest.approx(500, rel=0.2)
