"""Behavior that depends on undocumented details of Keras, and fails if those change."""

import json
from unittest import mock

import keras
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose
from scikeras.wrappers import KerasRegressor

X, y = make_nonlinear_data()


def test_profiling_raises(monkeypatch, tmp_path):
    monkeypatch.setattr(keras.callbacks.TensorBoard, "_start_profiler", lambda *_, **__: None)
    with pytest.raises(ValueError, match=r"batch.*to_scikeras\(\)"):
        make_plain_regressor(
            callbacks=[keras.callbacks.TensorBoard(tmp_path, profile_batch=2)]
        ).fit(X, y)


def test_a_fit_resumes_at_the_epoch_of_a_backup(tmp_path):
    (tmp_path / "training_metadata.json").write_text(json.dumps({"epoch": 7, "batch": 0}))
    callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path)), keras.callbacks.History()]
    model = make_plain_regressor(callbacks=callbacks, epochs=10).fit(X, y)
    assert model.callbacks_[1].epoch == [7, 8, 9]


@pytest.mark.parametrize("excluded_names", [[], ["bias"]])
def test_weight_decay_exclusions_match_keras(excluded_names):
    def build_model():
        initializer = keras.initializers.Constant(0.5)
        layer = keras.layers.Dense(1, kernel_initializer=initializer, bias_initializer=initializer)
        model = keras.Sequential([keras.Input((4,)), layer])
        optimizer = keras.optimizers.AdamW(0.01, weight_decay=1.0)
        optimizer.exclude_from_weight_decay(var_names=excluded_names)
        model.compile(optimizer, "mse")
        return model

    settings = {"epochs": 3, "batch_size": len(y)}
    model = make_regressor(
        model=build_model, validation_split=0, early_stopping=False, rescale=False, **settings
    )
    expected = KerasRegressor(build_model, verbose=0, **settings).fit(X, y)
    assert_allclose(model.fit(X, y).predict(X), expected.predict(X), atol=1e-5)


def test_callbacks_that_only_read_logs_build_no_keras_model():
    def count_built_layers(model):
        dense = keras.layers.Dense
        with mock.patch.object(dense, "__init__", autospec=True, side_effect=dense.__init__) as spy:
            assert model.fit(X, y).n_iter_ > 1
        return spy.call_count

    make_plain_regressor().fit(X, y)  # The first fit builds the layers that it compiles.
    callbacks = [keras.callbacks.EarlyStopping("val_mae"), keras.callbacks.ReduceLROnPlateau()]
    layer_count = count_built_layers(make_plain_regressor(callbacks=callbacks))
    assert layer_count == count_built_layers(make_plain_regressor())
