"""Validate the estimator's parameters and normalize them into ``Settings``."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from skmpg._base.activations import ACTIVATIONS
from skmpg._base.losses import LOSSES, Loss

MAX_NETWORKS = 256
OPTIMIZERS = ("auto", "adam", "rmsprop", "sgd")

# The parameters that only configure the built-in network, and where to set each for a user model.
_IN_BUILD_FUNCTION = "in the build function"
_ON_WRAPPER = "on the scikeras KerasRegressor"
_BUILT_IN_PARAMETERS = {
    "hidden_layer_sizes": _IN_BUILD_FUNCTION,
    "activation": _IN_BUILD_FUNCTION,
    "dropout": _IN_BUILD_FUNCTION,
    "embedding_size": _IN_BUILD_FUNCTION,
    "n_networks": "to a BaggingRegressor around this estimator",
    "loss": f"{_ON_WRAPPER} (loss=)",
    "quantile": f"{_ON_WRAPPER} (loss=)",
    "tweedie_power": f"{_ON_WRAPPER} (loss=)",
    "optimizer": f"{_ON_WRAPPER} (optimizer=)",
    "learning_rate": f"{_ON_WRAPPER} (optimizer__learning_rate=)",
    "weight_decay": f"{_ON_WRAPPER} (optimizer__weight_decay=)",
}


@dataclass(frozen=True)
class Settings:
    """Validated parameters. ``None`` represents ``"auto"``, which is resolved from the data."""

    hidden_layer_sizes: tuple[int, ...] | None
    activation: str | tuple[str, ...] | None
    dropout: float
    embedding_size: int | None
    n_networks: int | None
    loss: Loss
    optimizer: str
    learning_rate: float
    weight_decay: float
    weight_averaging: float
    batch_size: int | None
    epochs: int
    validation_split: Any
    early_stopping: bool
    patience: int | None
    min_delta: float
    rescale_inputs: bool
    rescale_target: bool
    model: Any
    callbacks: list[Any]
    warm_start: bool
    verbose: int
    seed: int
    is_chunk: bool = False  # Whether the rows are one chunk of a stream, as in `partial_fit`.

    def get_activations(self, layer_count: int) -> tuple[str, ...] | None:
        if isinstance(self.activation, str):
            return (self.activation,) * layer_count
        return self.activation


def check_settings(params: dict[str, Any], defaults: dict[str, Any]) -> Settings:
    """Return the settings, or raise a ValueError that names the invalid parameter."""
    checker = _ParameterChecker(params)
    has_user_model = params["model"] is not None
    if has_user_model:
        _check_built_in_parameters_unset(params, defaults)
    if _equals_string(params["rescale"], "target"):
        rescale_inputs, rescale_target = False, True
    else:
        rescale_inputs = rescale_target = checker.check_bool("rescale", " or 'target'")
    loss_class = LOSSES[checker.check_option("loss", LOSSES)]
    loss_parameters = {
        None: 0.0,
        "quantile": checker.check_float("quantile", "(0, 1)"),
        "tweedie_power": checker.check_float(
            "tweedie_power", "(1, 2)", ", between the losses 'poisson' and 'gamma'"
        ),
    }
    if _equals_string(params["weight_averaging"], "auto"):
        weight_averaging = 0.0 if has_user_model else 0.997
    else:
        weight_averaging = checker.check_float("weight_averaging", "[0, 1)", " or 'auto'")
    n_networks = checker.check_int_or_auto("n_networks", 1)
    if n_networks is not None and n_networks > MAX_NETWORKS:
        raise _make_parameter_error("n_networks", f"at most {MAX_NETWORKS}", params["n_networks"])
    validation_split = params["validation_split"]
    if _equals_string(validation_split, "auto"):
        validation_split = None
    elif isinstance(validation_split, str) or not hasattr(validation_split, "split"):
        validation_split = checker.check_float(
            "validation_split", "[0, 1)", ", 'auto' or a splitter"
        )
    verbose = params["verbose"]
    return Settings(
        hidden_layer_sizes=_check_hidden_layer_sizes(params["hidden_layer_sizes"]),
        activation=_check_activation(params["activation"]),
        dropout=checker.check_float("dropout", "[0, 1)"),
        embedding_size=checker.check_int_or_auto("embedding_size", 0),
        n_networks=1 if has_user_model else n_networks,
        loss=loss_class(loss_parameters[loss_class.parameter_name]),
        optimizer=checker.check_option("optimizer", OPTIMIZERS),
        learning_rate=checker.check_float("learning_rate", "(0, inf)"),
        weight_decay=checker.check_float("weight_decay", "[0, inf)"),
        weight_averaging=weight_averaging,
        batch_size=checker.check_int_or_auto("batch_size", 1),
        epochs=checker.check_int("epochs", 1),
        validation_split=validation_split,
        early_stopping=checker.check_bool("early_stopping"),
        patience=checker.check_int_or_auto("patience", 0),
        min_delta=checker.check_float("min_delta", "[0, 1)"),
        rescale_inputs=rescale_inputs,
        rescale_target=rescale_target,
        model=params["model"],
        callbacks=_to_list(params["callbacks"]),
        warm_start=checker.check_bool("warm_start"),
        verbose=int(verbose) if _is_bool(verbose) else checker.check_int("verbose", 0),
        seed=check_seed(params["random_state"]),
    )


def _make_parameter_error(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {expected}; got {value!r}.")


def _equals_string(value: Any, string: str) -> bool:
    """Compare without broadcasting, since ``value`` may be an array."""
    return isinstance(value, str) and value == string


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_int_at_least(value: Any, minimum: int) -> bool:
    return isinstance(value, Integral) and not _is_bool(value) and int(value) >= minimum


@dataclass(frozen=True)
class _ParameterChecker:
    """Validates entries of ``params``. ``suffix`` extends the expected values in an error."""

    params: dict[str, Any]

    def check_option(self, name: str, options: Collection[str]) -> str:
        value = self.params[name]
        if not isinstance(value, str) or value not in options:
            raise _make_parameter_error(name, f"one of {list(options)}", value)
        return str(value)

    def check_bool(self, name: str, suffix: str = "") -> bool:
        value = self.params[name]
        if not _is_bool(value):
            raise _make_parameter_error(name, f"True or False{suffix}", value)
        return bool(value)

    def check_int(self, name: str, minimum: int, suffix: str = "") -> int:
        value = self.params[name]
        if not _is_int_at_least(value, minimum):
            raise _make_parameter_error(name, f"an integer of at least {minimum}{suffix}", value)
        return int(value)

    def check_int_or_auto(self, name: str, minimum: int) -> int | None:
        if _equals_string(self.params[name], "auto"):
            return None
        return self.check_int(name, minimum, " or 'auto'")

    def check_float(self, name: str, interval: str, suffix: str = "") -> float:
        """``interval`` is written as ``"(low, high)"`` or ``"[low, high)"``."""
        value = self.params[name]
        low, high = map(float, interval[1:-1].split(","))
        is_real = isinstance(value, Real) and not _is_bool(value)
        number = float(value) if is_real else math.nan
        if not (low < number < high or (number == low and interval[0] == "[")):
            raise _make_parameter_error(name, f"a number in {interval}{suffix}", value)
        return number


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _check_hidden_layer_sizes(value: Any) -> tuple[int, ...] | None:
    if _equals_string(value, "auto"):
        return None
    widths = _to_list(value)
    if value is None or not all(_is_int_at_least(width, 1) for width in widths):
        raise _make_parameter_error("hidden_layer_sizes", "positive integers or 'auto'", value)
    return tuple(map(int, widths))


def _check_activation(value: Any) -> str | tuple[str, ...] | None:
    if _equals_string(value, "auto"):
        return None
    names = _to_list(value)
    if value is None or not all(isinstance(name, str) and name in ACTIVATIONS for name in names):
        expected = f"'auto', one of {sorted(ACTIVATIONS)}, or one per layer"
        raise _make_parameter_error("activation", expected, value)
    return str(value) if isinstance(value, str) else tuple(map(str, names))


def check_seed(random_state: Any) -> int:
    """Return an integer seed for ``random_state``, without using NumPy's global generator."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31 - 1))
    if not _is_int_at_least(random_state, 0):
        expected = "None, an integer of at least 0 or a generator"
        raise _make_parameter_error("random_state", expected, random_state)
    return int(random_state)


def _check_built_in_parameters_unset(params: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Raise ValueError for a non-default parameter that a user model would ignore."""
    for name, location in _BUILT_IN_PARAMETERS.items():
        value = params[name]
        if _to_list(value) != [defaults[name]]:
            raise ValueError(
                f"{name}={value!r} configures the built-in network, so the user model in `model` "
                f"would ignore it. It belongs {location}."
            )
