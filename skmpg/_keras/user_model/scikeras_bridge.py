"""Build and compile a user model with scikeras, and raise on parameters that would be ignored."""

import inspect
from typing import Any

import keras
import numpy as np
from sklearn.base import clone

from skmpg._keras.user_model.model_checks import WORKAROUND_HINT, as_builtin_loss, as_functional
from skmpg._keras.user_model.network import use_seed

# KerasRegressor parameters that must be set on KerasMPGRegressor instead.
_ESTIMATOR_PARAMETERS = {
    "epochs",
    "batch_size",
    "validation_split",
    "callbacks",
    "warm_start",
    "random_state",
    "verbose",
}
# Parameters that take effect on the KerasRegressor.
_WRAPPER_PARAMETERS = {"model", "build_fn", "optimizer", "loss", "metrics", "compile"}


def as_wrapper(model: Any) -> Any:
    """Return the ``model`` parameter as a scikeras ``KerasRegressor``."""
    if not callable(model) and not hasattr(model, "initialize"):
        raise ValueError(
            f"model must be None, a scikeras KerasRegressor or a build function; got {model!r}."
        )
    # Importing scikeras patches Keras's pickling, so the import is deferred.
    from scikeras.wrappers import KerasRegressor

    if callable(model):
        return KerasRegressor(model)
    _check_fit_parameters(model, KerasRegressor)
    return model


def build_network(
    wrapper: Any, X: np.ndarray, y: np.ndarray, seed: int
) -> tuple[keras.Model, keras.Model]:
    """Return a new compiled model for ``X`` and ``y``, and an uncompiled view of its layers."""
    # scikeras's random_state would permanently reset TensorFlow's global random state.
    with use_seed(seed):
        model = _build_compiled_model(wrapper, X, y)
        return model, as_functional(model, X.shape[1])


def _build_compiled_model(wrapper: Any, X: np.ndarray, y: np.ndarray) -> keras.Model:
    """Build a new model, and compile it as scikeras's ``fit`` would."""
    wrapper = clone(wrapper).initialize(X, y)
    if wrapper.model_.compiled:
        _check_compile_parameters(wrapper)
    else:
        wrapper.model_.compile(**_resolve_compile_kwargs(wrapper))
    return wrapper.model_


def _check_fit_parameters(wrapper: Any, base_class: type) -> None:
    parameters = inspect.signature(base_class).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    for name, value in wrapper.get_params(deep=False).items():
        prefix = name.removeprefix("fit__").partition("__")[0]
        is_build_argument = name == prefix and name not in defaults
        if prefix in _WRAPPER_PARAMETERS or is_build_argument or value == defaults.get(name, ...):
            continue
        message = f"{name}={value!r} on the KerasRegressor would be ignored"
        if prefix not in _ESTIMATOR_PARAMETERS:
            raise ValueError(f"{message} by the compiled loop. Remove it. Or: {WORKAROUND_HINT}")
        if (prefix, value) != ("verbose", 0):
            raise ValueError(f"{message}. Set {prefix} on KerasMPGRegressor instead.")
    for encoder in ("feature_encoder", "target_encoder"):
        if getattr(type(wrapper), encoder) is not getattr(base_class, encoder):
            raise ValueError(
                f"The {type(wrapper).__name__}'s {encoder} would be ignored. Wrap "
                "KerasMPGRegressor in a Pipeline or a TransformedTargetRegressor instead."
            )


def _check_compile_parameters(wrapper: Any) -> None:
    """Raise if the model was compiled without the wrapper's ``loss`` or ``optimizer``."""
    model = wrapper.model_
    build_function = wrapper.model or wrapper.build_fn
    if not isinstance(build_function, keras.Model):
        for name, parameter in inspect.signature(build_function).parameters.items():
            if name in ("compile_kwargs", "params") or parameter.kind == parameter.VAR_KEYWORD:
                return
    builtin_loss = as_builtin_loss(wrapper.loss)
    is_same_loss = builtin_loss and builtin_loss == as_builtin_loss(model.loss)
    is_applied = {
        "loss": is_same_loss or wrapper.loss in (None, model.loss),
        "optimizer": wrapper.optimizer in ("rmsprop", type(model.optimizer).__name__.lower()),
    }
    for name, value in wrapper.get_params(deep=False).items():
        if name.partition("__")[0] in is_applied and not is_applied.get(name):
            raise ValueError(
                f"{name}={value!r} on the KerasRegressor would be ignored, because the "
                "build function compiles the model. Pass it to that compile call instead."
            )


def _resolve_compile_kwargs(wrapper: Any) -> dict[str, Any]:
    """Return the ``compile_kwargs`` that scikeras would pass to a build function."""
    captured = {}

    def capture_kwargs(compile_kwargs: dict[str, Any], **_: Any) -> keras.Model:
        captured.update(compile_kwargs)
        return wrapper.model_

    loss = "mean_squared_error" if wrapper.loss is None else wrapper.loss
    dummy_data = np.full((2, 1), 0.5)  # Integer values would be inferred as class labels.
    clone(wrapper).set_params(model=capture_kwargs, loss=loss).initialize(dummy_data, dummy_data)
    return captured
