"""The models in ``fixtures/format_*_models.pkl``, which refer to this module by name.

``Wave``, ``with_own_layer``, ``with_lambda`` and the case names are stored, and cannot be renamed.

To add the fixture of a new format, run ``python tests/serialization/stored_models.py 2`` with its
number. The format 1 fixture was written by skmpg 0.1.0. Keras loads files of its older versions
but not always of newer ones, so run this with the oldest supported dependencies.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from scikeras.wrappers import KerasRegressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV

from skmpg import KerasMPGRegressor, predict_interval

FIXTURES = Path(__file__).parent / "fixtures"


class Wave(layers.Layer):
    def call(self, x):
        return ops.sin(x)


def with_own_layer(meta):
    hidden = [layers.Dense(3), layers.BatchNormalization(), Wave(), layers.Dropout(1e-9)]
    return keras.Sequential([keras.Input((meta["n_features_in_"],)), *hidden, layers.Dense(1)])


def with_lambda(meta):
    hidden = [layers.Dense(3), layers.Lambda(lambda x: x * x)]
    return keras.Sequential([keras.Input((meta["n_features_in_"],)), *hidden, layers.Dense(1)])


def make_estimators():
    # With one batch per epoch and a negligible dropout rate, random draws do not affect a
    # warm start, so it depends only on the stored state.
    deterministic = {
        "batch_size": 64,
        "epochs": 3,
        "validation_split": 0,
        "early_stopping": False,
        "weight_averaging": 0.9,
        "warm_start": True,
        "random_state": 0,
    }
    small = deterministic | {"hidden_layer_sizes": (3, 2), "n_networks": 2, "embedding_size": 2}
    no_embedding = {"embedding_size": 0}
    dropout = {"dropout": 1e-9}
    validated = {"validation_split": 0.5, "early_stopping": True, "epochs": 200}
    built_in = {
        "auto": {},
        "auto_plain": no_embedding | {"n_networks": 1},
        "auto_linear": {"hidden_layer_sizes": ()} | dropout,
        "adam": {"optimizer": "adam"} | dropout,
        "rmsprop": {"optimizer": "rmsprop", "n_networks": 1} | no_embedding | dropout,
        "sgd": {"optimizer": "sgd"} | no_embedding,
    }
    user_model = KerasRegressor(
        with_own_layer, loss="mse", optimizer="rmsprop", optimizer__momentum=0.5
    )
    early_stopping = keras.callbacks.EarlyStopping("loss", patience=7)
    inner = KerasMPGRegressor(**small | validated | {"warm_start": False})
    estimators = {name: KerasMPGRegressor(**small | params) for name, params in built_in.items()}
    return estimators | {
        "own": KerasMPGRegressor(model=user_model, **deterministic),
        "lambda": KerasMPGRegressor(model=with_lambda, **deterministic | {"warm_start": False}),
        "callbacks": KerasMPGRegressor(**small | built_in["sgd"], callbacks=[early_stopping]),
        "validated": KerasMPGRegressor(**small | validated),
        "search": GridSearchCV(inner, {"learning_rate": [0.01, 0.03]}, cv=2),
        "transformed": TransformedTargetRegressor(inner, func=np.arcsinh, inverse_func=np.sinh),
    }


def write_fixture(version):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(64, 4))
    y = np.sin(X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=64)
    models = {}
    for name, model in make_estimators().items():
        has_intervals = name in ("validated", "search", "transformed")
        models[name] = {
            "unfitted": pickle.dumps(model),
            "fitted": pickle.dumps(model.fit(X, y)),
            "predictions": model.predict(X),
            "intervals": predict_interval(model, X) if has_intervals else None,
            "continued": model.fit(X, y).predict(X),
        }
    with open(FIXTURES / f"format_{version}_models.pkl", "xb") as file:  # Never overwritten.
        pickle.dump({"X": X, "y": y, "models": models}, file)


if __name__ == "__main__":
    import stored_models  # So that the pickles name this module, and not __main__.

    stored_models.write_fixture(int(sys.argv[1]))
