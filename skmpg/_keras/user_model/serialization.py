"""Serialize a user model so that it can be loaded, and so that loading runs no stored code.

The ``.keras`` format supports most models. However, it stores a ``lambda`` as bytecode without its
globals, and cannot rebuild every custom layer. For those models, the weights are stored with a
pickle reference to the build function, which is called again at load time.
"""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from skmpg._keras.user_model.model_checks import MAX_CAUSE_LENGTH
from skmpg._keras.user_model.network import ModelSpec, UserNetwork, find_custom_objects, use_seed
from skmpg._keras.user_model.scikeras_bridge import as_wrapper, build_network

SerializedNetwork = dict[str, Any]

_PROBE_ROW_COUNT = 8  # Rows on which a reloaded model's predictions must match the original's.


def save_network(network: UserNetwork) -> SerializedNetwork:
    return _serialize_and_reload(network)[0]


def load_network(stored: SerializedNetwork) -> UserNetwork:
    if "file" in stored:
        with _create_temporary_path("model.keras", stored["file"]) as path, use_seed(0):
            model = keras.saving.load_model(path, stored["custom"], compile=False, safe_mode=True)
        return UserNetwork(model)
    spec = ModelSpec(stored["model"], stored["n_inputs"], stored["target_shape"], stored["seed"])
    X = np.zeros((2, spec.input_count))
    y = np.full((2, *spec.target_shape), 0.5)
    _, model = build_network(as_wrapper(spec.model), X, y, spec.seed)
    with _create_temporary_path("model.weights.h5", stored["weights"]) as path:
        model.load_weights(path)
    return UserNetwork(model, spec)


def copy_model(network: UserNetwork, name: str) -> keras.Model:
    reloaded = _serialize_and_reload(network)[1].model
    return keras.Model(reloaded.inputs[0], reloaded.outputs[0], name=name)


def _serialize_and_reload(network: UserNetwork) -> tuple[SerializedNetwork, UserNetwork]:
    """Return the first serialized form that reloads with equal predictions, and the reload."""
    causes = []
    for serialize in (_serialize_as_keras_file, _serialize_as_spec):
        try:
            stored = serialize(network)
            reloaded = load_network(stored)
            _check_same_predictions(network, reloaded)
        except Exception as error:  # Custom layers can raise any exception.
            causes.append(str(error).strip()[:MAX_CAUSE_LENGTH])
        else:
            return stored, reloaded
    raise pickle.PicklingError(
        "The user model cannot be reloaded, so it was not saved. Implement get_config in each "
        "custom layer and use a named function in each Lambda, or make the build function "
        "return the same model on each call. "
        f"With the .keras format: {causes[0]} With the build function: {causes[1]}"
    )


def _serialize_as_keras_file(network: UserNetwork) -> SerializedNetwork:
    """Return the contents of a ``.keras`` file, and the custom objects that it references."""
    custom_objects = find_custom_objects(network.model)
    for name, custom_object in custom_objects.items():
        if "<" in custom_object.__qualname__:
            raise ValueError(f"pickle cannot import {name}, a lambda or a local definition.")
    with _create_temporary_path("model.keras") as path:
        network.model.save(path)
        return {"file": path.read_bytes(), "custom": custom_objects}


def _serialize_as_spec(network: UserNetwork) -> SerializedNetwork:
    spec = network.spec
    if spec is None:
        raise ValueError("the build function is unknown.")
    with _create_temporary_path("model.weights.h5") as path:
        network.model.save_weights(path)
        weights = path.read_bytes()
    return {
        "model": spec.model,
        "seed": spec.seed,
        "weights": weights,
        "n_inputs": spec.input_count,
        "target_shape": spec.target_shape,
    }


def _check_same_predictions(network: UserNetwork, reloaded: UserNetwork) -> None:
    X = np.random.default_rng(0).random((_PROBE_ROW_COUNT, network.model.input_shape[1]))
    expected = network(X)
    if np.allclose(reloaded(X), expected, rtol=1e-5, atol=1e-6, equal_nan=True):
        return
    # A mismatch is expected if the network is stochastic at inference time.
    if np.array_equal(network(X), expected, equal_nan=True):
        raise ValueError("the reloaded model's predictions differ from the original's.")


@contextmanager
def _create_temporary_path(name: str, content: bytes | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        if content is not None:
            path.write_bytes(content)
        yield path
