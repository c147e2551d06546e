"""The compiled training loop: parity with Keras, early stopping, history and progress output."""

import keras
import numpy as np
import pandas as pd
import pytest
from compilation import fit_and_detect_compilation
from conftest import compute_rmse, make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from scikeras.wrappers import KerasRegressor
from sklearn.exceptions import ConvergenceWarning


def make_weighted_rows(row_count):
    X, y = make_nonlinear_data(row_count)
    weight = np.random.default_rng(0).uniform(0.5, 1.5, row_count)
    return X, y, weight / weight.mean()


def make_identical_rows(row_count):
    X, y = make_nonlinear_data(1)
    # The offset keeps the loss far above the rounding error of float32.
    return X.repeat(row_count, axis=0), y.repeat(row_count) + 5, np.ones(row_count)


# Keras shuffles differently, so the row order must have no effect in any of these cases.
# 100 rows are three full batches and a short one.
PARITY_CASES = {
    "one weighted batch": (make_weighted_rows(32), {"epochs": 12, "learning_rate": 0.01}),
    "short last batch": (make_identical_rows(100), {"epochs": 3, "learning_rate": 0.01}),
    "each row once": (make_weighted_rows(100), {"epochs": 3, "learning_rate": 1e-30}),
}


@pytest.mark.parametrize("case", PARITY_CASES)
@pytest.mark.parametrize(
    "optimizer",
    ["adam", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rmsprop", "sgd"))],
)
@pytest.mark.parametrize(
    ("loss", "weight_decay"), [pytest.param("mse", 0.0, marks=pytest.mark.slow), ("huber", 0.3)]
)
def test_weights_and_losses_match_scikeras(optimizer, loss, weight_decay, case):
    (X, y, weight), training_params = PARITY_CASES[case]
    model = make_plain_regressor(
        hidden_layer_sizes=(8, 8),
        activation=["tanh", "relu"],
        loss=loss,
        optimizer=optimizer,
        weight_decay=weight_decay,
        validation_split=0,
        rescale=False,
    )
    initial_model = model.set_params(learning_rate=1e-30, epochs=1).fit(X, y).model_
    model.set_params(**training_params).fit(X, y, weight)

    initial_weights = initial_model.get_weights()
    config = {"learning_rate": training_params["learning_rate"], "weight_decay": weight_decay}
    initial_model.compile(keras.optimizers.get({"class_name": optimizer, "config": config}), loss)
    reference = KerasRegressor(
        initial_model, batch_size=32, epochs=training_params["epochs"], verbose=0
    )
    reference.fit(X, y, sample_weight=weight)

    expected = reference.model_.get_weights()
    if case != "each row once":
        assert np.abs(expected[0] - initial_weights[0]).max() > 1e-3
    for actual_array, expected_array in zip(model.model_.get_weights(), expected, strict=True):
        assert_allclose(actual_array, expected_array, atol=2e-6)
    assert_allclose(model.history_["loss"], reference.history_["loss"], rtol=1e-5)


def test_early_stopping_respects_patience_and_restores_the_best_epoch():
    X, y = make_nonlinear_data(noise=1)
    model = make_plain_regressor(
        early_stopping=True, epochs=500, patience=7, min_delta=0, learning_rate=0.01
    ).fit(X, y)
    held_out = model.validation_indices_[0]
    losses = model.history_["val_loss"]
    assert model.best_epoch_ == np.argmin(losses)
    assert model.n_iter_ == len(losses) == model.best_epoch_ + 8
    assert compute_rmse(model.predict(X[held_out]), y[held_out]) ** 2 == pytest.approx(
        min(losses), rel=1e-4
    )


def test_min_delta_stops_sooner():
    def count_epochs(min_delta):
        model = make_plain_regressor(
            early_stopping=True, epochs=500, patience=3, min_delta=min_delta
        )
        return model.fit(*make_nonlinear_data()).n_iter_

    assert count_epochs(0.5) < count_epochs(0.01)


def test_early_stopping_monitors_training_loss_without_validation_rows():
    model = make_plain_regressor(
        early_stopping=True, validation_split=0, epochs=2000, patience=3
    ).fit(*make_nonlinear_data())
    assert list(model.history_) == ["loss", "mae", "mse"]
    assert model.best_epoch_ == np.argmin(model.history_["loss"]) < model.n_iter_ < 2000


@pytest.mark.parametrize("averaging", [0, 0.9])
def test_history_is_in_the_units_of_each_target(averaging):
    X, y = make_nonlinear_data()
    Y = np.column_stack([1000 * y + 5000, X[:, 3]])
    weight = np.linspace(1, 3, len(y))
    model = make_plain_regressor(weight_averaging=averaging).fit(X, Y, weight)
    rows = model.validation_indices_[0]
    errors = model.predict(X[rows]) - Y[rows]
    best_epoch_logs = pd.DataFrame(model.history_).iloc[model.best_epoch_]
    assert list(best_epoch_logs.index) == ["loss", "mae", "mse", "val_loss", "val_mae", "val_mse"]
    assert model.best_epoch_ == 19
    for key, values in [
        ("val_mae", np.abs(errors)),
        ("val_mse", errors**2),
        ("val_loss", errors**2),
    ]:
        assert best_epoch_logs[key] == pytest.approx(
            np.average(values.mean(1), weights=weight[rows]), rel=1e-4
        )


def test_warns_if_not_converged_at_the_epoch_limit():
    with pytest.warns(ConvergenceWarning, match="epochs=3") as caught:
        model = make_regressor(epochs=3).fit(*make_nonlinear_data())
    assert model.best_epoch_ == 2
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "model",
    [
        make_plain_regressor(optimizer="sgd", learning_rate=10, epochs=10**6),
        make_plain_regressor(learning_rate=100, epochs=10**6),
        make_regressor(learning_rate=1000),
    ],
)
def test_divergence_error_names_learning_rate(model):
    with pytest.raises(ValueError, match="diverged.*learning_rate"):
        model.fit(*make_nonlinear_data())
    assert not hasattr(model, "n_features_in_")


def test_run_time_settings_take_effect_without_a_new_compilation():
    base_params = {"dropout": 0.1, "loss": "quantile", "weight_averaging": 0.5}
    X, y = make_nonlinear_data()
    baseline = make_plain_regressor(**base_params).fit(X, y).predict(X)
    changes = {
        "learning_rate": 0.003,
        "weight_decay": 1.0,
        "dropout": 0.4,
        "quantile": 0.8,
        "weight_averaging": 0.9,
        "random_state": 1,
        "epochs": 21,
        "validation_split": 0.3,
    }
    for name, value in changes.items():
        model = make_plain_regressor(**base_params | {name: value})
        assert not fit_and_detect_compilation(model, X, y), name
        assert np.abs(model.predict(X) - baseline).max() > 1e-3
    assert not fit_and_detect_compilation(
        make_plain_regressor(**base_params), np.tile(X, (9, 3)), np.tile(y, 9)
    )
    assert_array_equal(make_plain_regressor(**base_params).fit(X, y).predict(X), baseline)


def test_verbose_prints_progress(capsys):
    make_plain_regressor(verbose=1).fit(*make_nonlinear_data())
    out, err = capsys.readouterr()
    assert not out
    assert err.count("\n") == 1
    assert "20/20" in err
    assert "val_loss=" in err

    model = make_plain_regressor(verbose=2).fit(*make_nonlinear_data())
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 20
    assert lines[-1].startswith(f"epoch 20/20: loss={model.history_['loss'][-1]:.4g}")
