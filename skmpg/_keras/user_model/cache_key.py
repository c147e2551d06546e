"""Compute the cache key that lets equivalent user models share a compiled function."""

import json
import re
from collections.abc import Hashable
from typing import Any

import keras

from skmpg._keras.internals import find_decayed_weights
from skmpg._keras.user_model.network import find_custom_objects


class _CustomCodeError(Exception):
    """The model contains custom code, which its config does not describe."""


def compute_cache_key(model: keras.Model, network: keras.Model) -> Hashable | None:
    """Return a key that is equal for equivalent models of built-in Keras objects, else None."""
    # A wrapper optimizer does not expose which inner optimizer updates or decays each weight.
    is_wrapper = any(hasattr(model.optimizer, name) for name in ("optimizers", "inner_optimizer"))
    if is_wrapper or find_custom_objects(model):
        return None
    config = model.get_compile_config()
    optimizer = config["optimizer"]
    if isinstance(optimizer["config"].get("learning_rate"), float):
        optimizer["config"]["learning_rate"] = None  # It is set at run time.
    try:
        configs = [network.get_config(), optimizer, config["loss"], config["loss_weights"]]
        serialized = json.dumps(_anonymize_config(configs, {}))
    except (_CustomCodeError, NotImplementedError, TypeError):
        return None
    return serialized, *_get_traced_state(model, network)


def _anonymize_config(config: Any, name_indices: dict[str, int]) -> Any:
    """Replace each name with its index in order of first occurrence."""
    if isinstance(config, list | tuple):
        # [layer name, node, tensor] links the layers of a functional model.
        if len(config) == 3 and isinstance(config[0], str) and isinstance(config[1], int):
            return [name_indices.setdefault(config[0], len(name_indices)), *config[1:]]
        return [_anonymize_config(item, name_indices) for item in config]
    if not isinstance(config, dict):
        return config
    if config.get("class_name") in ("__lambda__", "Lambda"):
        raise _CustomCodeError
    if config.get("class_name") == "function":
        if not isinstance(config["config"], str) or not hasattr(keras.losses, config["config"]):
            raise _CustomCodeError
    elif "module" in config and not str(config["module"]).startswith("keras"):
        raise _CustomCodeError
    if "DTypePolicy" in str(config.get("class_name")):
        return config["config"]  # The name of a policy specifies its dtype.
    return {
        key: name_indices.setdefault(value, len(name_indices))
        if key == "name"
        else _anonymize_config(value, name_indices)
        for key, value in config.items()
        if key != "shared_object_id"
    }


def _get_traced_state(model: keras.Model, network: keras.Model) -> tuple[Hashable, ...]:
    """Return the state that tracing embeds in the compiled function but the config omits."""
    trainable = tuple(variable.trainable for variable in network.variables)
    # Normalization stores the statistics from adapt() as constants.
    statistics = tuple(
        weight.numpy().tobytes()
        for weight in network.weights
        if weight.name in ("mean", "variance")
    )
    return trainable, statistics, find_decayed_weights(model), _get_weight_paths(model)


def _get_weight_paths(model: keras.Model) -> Hashable:
    """Return the paths of the weights, by which an optimizer may treat them differently.

    Keras gives unnamed layers different numeric suffixes in each model, so suffixes are removed.
    They affect the key only through the matches of Muon's ``exclude_layers`` patterns.
    """
    patterns = getattr(model.optimizer, "exclude_layers", None) or ()
    return tuple(
        (re.sub(r"_\d+/", "/", path), *(bool(re.search(pattern, path)) for pattern in patterns))
        for path in (weight.path for weight in model.trainable_weights)
    )
