"""User models trained by the compiled loop."""

import pickle
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from compilation import fit_and_detect_compilation
from conftest import compute_rmse, make_nonlinear_data, make_regressor
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from scikeras.wrappers import KerasRegressor
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from skmpg import predict_interval

X, y = make_nonlinear_data()


def build_model(meta, units=32, output_activation=None):
    return keras.Sequential(
        [
            keras.Input((meta["n_features_in_"],)),
            layers.Dense(units, "tanh"),
            layers.Dense(1, output_activation),
        ]
    )


def make_unbuilt_compiled_model():
    model = keras.Sequential([layers.Dense(32, "tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), keras.losses.MeanSquaredError(), metrics=["mae"])
    return model


def build_regularized_model(meta):
    x = keras.Input((meta["n_features_in_"],))
    hidden = layers.Dense(32, kernel_regularizer=keras.regularizers.L2(1e-4))(x)
    hidden = layers.Dropout(0.1)(layers.ReLU()(layers.BatchNormalization()(hidden)))
    return keras.Model(x, layers.Dense(1)(layers.Concatenate()([x, hidden])))


class SineLayer(layers.Layer):
    def call(self, x):
        return ops.sin(x)


def compute_log_cosh(y_true, y_pred):
    return ops.mean(ops.softplus(2 * (y_true - y_pred)) - (y_true - y_pred), axis=-1)


def build_custom_layer_model(meta):
    return keras.Sequential([keras.Input((4,)), layers.Dense(32), SineLayer(), layers.Dense(1)])


def make_user_regressor(model=build_model, epochs=60, estimator_params=None, **wrapper_params):
    defaults = {"loss": "mse", "optimizer": "adam", "optimizer__learning_rate": 0.01}
    return make_regressor(
        model=KerasRegressor(model, **defaults | wrapper_params),
        epochs=epochs,
        early_stopping=False,
        **estimator_params or {},
    )


@pytest.mark.parametrize(
    "model",
    [
        make_user_regressor(),
        make_user_regressor(build_regularized_model),
        pytest.param(
            make_user_regressor(build_custom_layer_model, loss=compute_log_cosh),
            marks=pytest.mark.slow,
        ),
        make_regressor(model=make_unbuilt_compiled_model, epochs=60, early_stopping=False),
    ],
)
def test_fit_is_reproducible_and_preserved_by_pickle_and_export(model):
    random_state = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    predicted = model.fit(X, 3 * y + 500).predict(X)
    assert compute_rmse(predicted, 3 * y + 500) < 0.6 * np.std(3 * y)
    assert_array_equal(clone(model).fit(X, 3 * y + 500).predict(X), predicted)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), predicted)
    assert_allclose(model.model_(X)[:, 0], predicted, rtol=1e-6)
    assert predict_interval(model, X).shape == (300, 2)
    assert random_state == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    assert_allclose(model.to_scikeras().predict(X), predicted, rtol=1e-6)


@pytest.mark.slow
def test_matches_keras_on_full_batches_with_batch_norm_and_a_penalty():
    def build_seeded_model():
        x = keras.Input((4,))
        initializer = keras.initializers.GlorotUniform(seed=1)
        hidden = layers.Dense(8, kernel_initializer=initializer, kernel_regularizer="l2")(x)
        return keras.Model(
            x, layers.Dense(1, kernel_initializer=initializer)(layers.BatchNormalization()(hidden))
        )

    estimator_params = {"batch_size": 300, "validation_split": 0, "rescale": False}
    for loss in ("mae", "log_cosh"):
        model = make_user_regressor(
            build_seeded_model, 5, estimator_params, optimizer="sgd", loss=loss
        ).fit(X, y)
        reference = clone(model.model).set_params(epochs=5, batch_size=300, verbose=0).fit(X, y)
        assert_allclose(model.predict(X), reference.predict(X), atol=1e-5)
        assert_allclose(model.history_["loss"], reference.history_["loss"], rtol=1e-5)


def test_offset_dependent_loss_receives_the_unscaled_target():
    target = 10 * y + 100
    model = make_user_regressor(loss="mape").fit(X, target)
    rows = model.validation_indices_[0]
    mape = 100 * np.mean(np.abs(model.predict(X[rows]) / target[rows] - 1))
    assert model.history_["val_loss"][-1] == pytest.approx(mape, rel=1e-4)
    assert mape < 6


def test_positive_output_activation_covers_the_target_range():
    target = np.exp(X[:, 0] / 2) * 1000
    assert make_user_regressor(output_activation="softplus").fit(X, target).score(X, target) > 0.9


@pytest.mark.slow
def test_search_over_routed_parameters():
    search = GridSearchCV(make_user_regressor(units=1), {"model__units": [1, 32]}, cv=2).fit(X, y)
    assert search.best_params_ == {"model__units": 32}


def test_equivalent_builtin_models_share_a_compiled_function():
    models = [
        make_user_regressor(
            build_regularized_model, 2, {"batch_size": 17}, optimizer__learning_rate=rate
        )
        for rate in (0.001, 0.01, 0.001)
    ]
    assert [fit_and_detect_compilation(model, X, y) for model in models] == [True, False, False]
    low_rate, high_rate, low_rate_repeated = (model.predict(X) for model in models)
    assert_array_equal(low_rate, low_rate_repeated)
    assert np.abs(low_rate - high_rate).max() > 0.1


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a later Keras")
def test_callbacks_support_multi_optimizer():
    def build_multi_optimizer_model():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Dense(1, name="top")])
        optimizers = keras.optimizers
        by_path = optimizers.OptimizerMap(optimizers.Adam(), {".*top/.*": optimizers.SGD()})
        model.compile(optimizers.MultiOptimizer(by_path), "mse")
        return model

    without_callback, with_callback = (
        make_regressor(
            model=build_multi_optimizer_model, epochs=3, early_stopping=False, callbacks=callbacks
        ).fit(X, y)
        for callbacks in (None, [keras.callbacks.History()])
    )
    assert with_callback.callbacks_[0].history["loss"] == pytest.approx(
        without_callback.history_["loss"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_name", "second_name", "compilation_count"),
    [(None, None, 1), ("block_1", "block_2", 2), ("inner", "inner_embedding", 2)],
)
def test_layer_names_matched_by_the_optimizer_trigger_recompilation(
    first_name, second_name, compilation_count
):
    def build_named_model(name):
        hidden = [layers.Dense(5, name=name), layers.Dense(6 + len(first_name or ""))]
        model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
        model.compile(keras.optimizers.Muon(exclude_layers=["block_1"]), "mse")
        return model

    models = [
        make_regressor(
            model=KerasRegressor(build_named_model, name=name), epochs=1, early_stopping=False
        )
        for name in (first_name, second_name)
    ]
    assert sum(fit_and_detect_compilation(model, X, y) for model in models) == compilation_count


def test_models_with_custom_layers_are_never_cached():
    model = make_user_regressor(build_custom_layer_model, 1)
    assert fit_and_detect_compilation(model, X, y)
    assert fit_and_detect_compilation(model, X, y)


@pytest.mark.slow
def test_differences_outside_the_config_trigger_recompilation():
    def build_adapted_model(shift, excluded_names):
        normalization = layers.Normalization()
        normalization.adapt(X + shift)
        model = keras.Sequential([keras.Input((4,)), normalization, layers.Dense(1)])
        optimizer = keras.optimizers.AdamW()
        optimizer.exclude_from_weight_decay(var_names=excluded_names)
        model.compile(optimizer, "mse")
        return model

    is_compiled = []
    for shift, excluded_names in [(0, []), (0, []), (5, []), (5, ["bias"])]:
        wrapper = KerasRegressor(build_adapted_model, shift=shift, excluded_names=excluded_names)
        model = make_regressor(model=wrapper, epochs=1, early_stopping=False)
        is_compiled.append(fit_and_detect_compilation(model, X, y))
    assert is_compiled == [True, False, True, True]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            make_user_regressor(estimator_params={"learning_rate": 0.1}),
            "belongs on the scikeras KerasRegressor",
        ),
        (
            make_user_regressor(estimator_params={"hidden_layer_sizes": (8,)}),
            "belongs in the build function",
        ),
        (make_user_regressor(batch_size=8), "Set batch_size on KerasMPGRegressor"),
        (make_user_regressor(fit__epochs=8), "Set epochs on KerasMPGRegressor"),
        (make_user_regressor(shuffle=False), "shuffle=False.*ignored"),
        (make_user_regressor(metrics=["mape"]), "metric.*ignored"),
        (
            make_user_regressor(make_unbuilt_compiled_model, loss="mae"),
            "Pass it to that compile call",
        ),
        (make_user_regressor(optimizer__use_ema=True), "weight_averaging"),
        (make_user_regressor(lambda: build_model({"n_features_in_": 9})), "n_features_in_"),
    ],
)
def test_misplaced_or_unsupported_parameter_raises(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def make_compiled_model(options):
    model = build_model({"n_features_in_": 4})
    model.compile("adam", "mse", **options)
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run_eagerly": True}, "run_eagerly.*ignored"),
        ({"weighted_metrics": ["mape"]}, "'mape' would be ignored"),
        ({"metrics": [["mae", keras.metrics.R2Score()]]}, "'R2Score' would be ignored"),
    ],
)
def test_unsupported_compile_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        make_regressor(model=lambda: make_compiled_model(options)).fit(X, y)


def test_callbacks_monitor_a_compiled_metric_by_name():
    options = {"metrics": ["mean_absolute_error"]}
    options["weighted_metrics"] = [keras.metrics.MeanSquaredError("square")]
    early_stopping = keras.callbacks.EarlyStopping("val_square", min_delta=100, patience=2)
    model = make_regressor(model=lambda: make_compiled_model(options), callbacks=[early_stopping])
    history = model.fit(X, y).history_
    assert len(history["loss"]) == 3
    assert history["val_square"] == history["val_mse"]
    assert history["mean_absolute_error"] == history["mae"]


@pytest.fixture
def float64_policy():
    policy = keras.config.dtype_policy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy(policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [make_regressor(dropout=0.1), make_user_regressor(), make_user_regressor(loss="log_cosh")],
)
def test_keras_set_to_float64(model, float64_policy):
    assert model.fit(X, y).score(X, y) > 0.7
    assert_allclose(model.model_(X)[:, 0], model.predict(X), atol=1e-4)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


class CustomStepModel(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


class NumpyLayer(layers.Layer):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(np.abs, [x], tf.float32), x.shape)


@pytest.mark.parametrize(
    "build_function",
    [
        lambda: CustomStepModel([layers.Dense(1)]),
        lambda: keras.Sequential([NumpyLayer(), layers.Dense(1)]),
    ],
)
def test_unsupported_model_raises_with_a_workaround(build_function):
    with pytest.raises(ValueError, match="scikeras's KerasRegressor alone"):
        make_user_regressor(build_function).fit(X, y)


def test_warm_start_continues_training():
    model = make_user_regressor(build_regularized_model, 10, {"warm_start": True}).fit(X, y)
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.fit(X, y).predict(X), model.fit(X, y).predict(X))
    assert model.history_["loss"][10] < model.history_["loss"][2]
