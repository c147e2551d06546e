"""Migrate a regressor from format 1 to format 2."""

import io
import zipfile

import numpy as np

from skmpg._serialization.versions import Stored

# Maps the class name that format 1 stored to the ``optimizer`` parameter and its slot variables.
_OPTIMIZERS = {
    "AutoAdam": ("auto", ["momentum", "velocity"]),
    "Adam": ("adam", ["momentum", "velocity"]),
    "RMSprop": ("rmsprop", ["velocity"]),
    "SGD": ("sgd", []),
}
# The residual model of format 1 read at most this many predictions, followed by the first inputs.
_MAX_PREDICTION_FEATURES = 64
_UNCHANGED_KEYS = (
    "history",
    "held_out",
    "best_epoch",
    "best_loss",
    "batch_size",
    "dropout",
    "rescale",
    "flat_target",
    "seed",
    "data_key",
    "held_out_is_unseen",
)


def from_format_1(estimator: Stored) -> Stored:
    # A user model required these parameters at their defaults, which have changed.
    if estimator["model"] is not None:
        estimator = estimator | {"activation": "auto", "n_networks": "auto"}
    if (old := estimator.get("_fitted")) is None:
        return estimator | {"_fitted": None}
    scaling = old["scaling"] | {"gaps": None}
    linear = old["linear"] and old["linear"] | {"is_offset": False}
    predictor = {"scaling": scaling, "networks": _convert_networks(estimator), "linear": linear}
    fitted = {key: old[key] for key in _UNCHANGED_KEYS} | {
        "predictor": predictor | {"reduction": None},
        "error_model": _convert_residual_model(old),
        "checkpoint": _convert_checkpoint(estimator),
        "quantiles": None,
        "directions": None,
        "scaler_marks": None,
        "loss_key": _convert_loss_key(old["loss"]),
    }
    return estimator | {"_fitted": fitted}


def _convert_networks(estimator: Stored) -> Stored:
    old = estimator["_fitted"]
    if "keras" in old:
        return {"keras": _convert_user_model(estimator)}
    # In format 1, the piecewise-linear encoding implied soft clipping and input scales.
    has_encoding = old["layout"]["n_ramps"] > 0
    layout = old["layout"] | {"soft_clip": has_encoding, "input_scales": has_encoding}
    return {"layout": layout, "weights": old["weights"]}


def _convert_loss_key(old: str) -> str:
    """Reset the quantile that format 1 appended to every built-in loss, unless the loss uses it."""
    name, slash, _ = old.partition("/")
    return f"{name}/0.0" if slash and name != "quantile" else old


def _convert_residual_model(fitted: Stored) -> Stored | None:
    """Return the stored residual model, given the fit state of format 1.

    Format 1 had one prediction bin, and no target bound except zero under a log link.
    """
    if (old := fitted["residuals"]) is None:
        return None
    n_targets = len(old["intercept"])
    n_predictions = min(n_targets, _MAX_PREDICTION_FEATURES)
    lower_bound = 0.0 if "layout" in fitted and fitted["layout"]["log_link"] else -np.inf
    return {
        "n_rows": old["n_rows"],
        "features": {
            "predictions": np.arange(n_predictions),
            "inputs": np.arange(old["centre"].shape[1] - n_predictions),
            "centre": old["centre"],
        },
        "log_size": {key: old[key] for key in ("coef", "intercept", "limits")},
        "power": np.zeros(n_targets),
        "multiples": {"knots": np.zeros((1, n_targets)), "table": old["quantiles"][:, None].copy()},
        "horizon": None,
        "on_walls": None,
        "walls": np.array([[lower_bound], [np.inf]]).repeat(n_targets, axis=1),
        "seen": None,
    }


def _convert_checkpoint(estimator: Stored) -> Stored | None:
    """Return the stored checkpoint, given a fitted estimator of format 1.

    Format 1 stored lists in Keras's variable order, so this assigns a name to each entry.
    """
    fitted = estimator["_fitted"]
    if (old := fitted["resume"]) is None:
        return None
    optimizer_class = old["describes"].partition("/")[0]
    if "keras" in fitted:
        # A user's optimizer can have any slot variables, and their names were not stored.
        optimizer_name = optimizer_class.lower()
        weights = [f"own/weight_{index}" for index in range(len(old["kept"]))]
        slots = [f"unnamed/{index}" for index in range(len(old["optimizer"]))]
    else:
        optimizer_name, slot_names = _OPTIMIZERS[optimizer_class]
        weights = _get_weight_names(fitted["layout"], fitted["dropout"] > 0)
        trainable = [name for name in weights if not name.startswith(("ramps/", "dropout_"))]
        slots = ["iteration", "learning_rate"]
        slots += [f"{name}/{slot}" for name in trainable for slot in slot_names]
    return {
        "kept": dict(zip(weights, old["kept"], strict=True)),
        "unaveraged": dict(zip(weights, old["unaveraged"], strict=True)),
        "optimizer_name": optimizer_name,
        "optimizer": dict(zip(slots, old["optimizer"], strict=True)),
        "changed_rate": None,
    }


def _get_weight_names(layout: Stored, has_dropout: bool) -> list[str]:
    """Return the names of the built-in networks' variables, in the order of format 1."""
    names = ["ramps/kernel", "ramps/bias"] if layout["n_embedded"] else []
    hidden = [f"dense_{index}" for index in range(len(layout["hidden"]))]
    for index, layer in enumerate([*hidden, "output"]):
        if index == 0 and layout["n_ramps"]:
            names.append(f"{layer}/gate")
        names += [f"{layer}/kernel", f"{layer}/bias"]
        if index == 0 and layout["n_embedded"]:
            names += ["embedding/gate", "embedding/kernel"]
        if has_dropout and layer != "output":
            names += [f"dropout_{index}/rate", f"dropout_{index}/seed"]
    return names


def _convert_user_model(estimator: Stored) -> Stored:
    """Return the stored user model, given a fitted estimator of format 1.

    A file with a lambda holds bytecode, which is never run. Its weights are loaded into a
    model that is rebuilt from the ``model`` parameter instead.
    """
    fitted = estimator["_fitted"]
    with zipfile.ZipFile(io.BytesIO(fitted["keras"]["file"])) as archive:
        if b'"__lambda__"' not in archive.read("config.json") or estimator["model"] is None:
            return fitted["keras"]
        weights = archive.read("model.weights.h5")
    scaling = fitted["scaling"]
    return {
        "model": estimator["model"],
        "seed": fitted["seed"],
        "weights": weights,
        "n_inputs": len(scaling["x_offset"]),
        "target_shape": () if fitted["flat_target"] else (len(scaling["y_scale"]),),
    }
