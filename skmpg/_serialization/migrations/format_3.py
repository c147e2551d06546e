"""Migrate a regressor from format 3 to format 4.

Format 3 stored the parts of a fit. They are lowered here to the operations that 0.3.0 ran, and
its hashes of the training rows are dropped.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from skmpg._serialization.versions import Stored

_SOFT_CLIP_LIMIT = 4.0
_IMPORTANCE_QUANTILE_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2


def from_format_3(estimator: Stored) -> Stored:
    if (old := estimator["_fitted"]) is None:
        return _convert_parameters(estimator, None)
    parts = old["predictor"]
    attribution = _compute_attribution(parts)
    fitted = _make_record(
        "fit",
        predictor=_convert_predictor(parts, old["dropout"], attribution),
        intervals=old["error_model"] and _convert_residual_model(old),
        history=old["history"],
        validation_indices=old["held_out"],
        best_epoch=old["best_epoch"],
        loss=old["loss_key"].partition("/")[0],
        is_target_1d=old["flat_target"],
        columns=tuple(map(_convert_column, old.get("columns", ()))),
        profile=_convert_profile(old.get("profile")),
        importance=_convert_importance(old, attribution),
        monotonic_cst=old["directions"],
        warm_start=_convert_warm_start(old),
        oob_score=np.nan,
    )
    return _convert_parameters(estimator, fitted) | {"_fitted": fitted}


def _convert_parameters(estimator: Stored, fitted: Stored | None) -> Stored:
    """Replace the parameter values that only earlier versions accept."""
    changes: Stored = {}
    if estimator.get("model") is not None:
        for name, ignored in (("n_networks", 1), ("loss", "squared_error")):
            if estimator.get(name) == ignored:
                changes[name] = "auto"
    if fitted and isinstance(constraints := estimator.get("monotonic_cst"), dict):
        names = {f"numeric__{column['name']}": column["name"] for column in fitted["columns"]}
        changes["monotonic_cst"] = {names.get(key, key): sign for key, sign in constraints.items()}
    has_auto_layers = isinstance(estimator.get("hidden_layer_sizes"), str)
    if has_auto_layers and np.shape(estimator["activation"]) == (2,):
        changes["hidden_layer_sizes"] = 32, 32
        if model := fitted and fitted["warm_start"]["model"]:
            biases = (model["network"]["weights"][f"dense_{index}/bias"] for index in (0, 1))
            changes["hidden_layer_sizes"] = tuple(bias.shape[-1] for bias in biases)
    return estimator | changes


def _make_record(type_name: str, /, **values: Any) -> Stored:
    return {"__type__": type_name, **values}


def _read_sparse(stored: Stored) -> sparse.csr_array:
    return sparse.csr_array((stored["data"], stored["indices"], stored["indptr"]), stored["shape"])


def _write_sparse(matrix: sparse.csr_array) -> Stored:
    arrays = {key: getattr(matrix, key) for key in ("data", "indices", "indptr")}
    return _make_record("csr", **arrays, shape=matrix.shape)


def _has_log_link(parts: Stored) -> bool:
    return "layout" in parts["networks"] and parts["networks"]["layout"]["log_link"]


def _compute_attribution(parts: Stored) -> sparse.csr_array:
    """Return the fraction of each feature that comes from each input."""
    order = parts["scaling"]["order"]
    projection = parts["reduction"]
    if order is None:
        order = np.arange(len(parts["scaling"]["x_offset"]))
    if projection is None:
        return sparse.eye_array(order.max() + 1, format="csr")[:, order]
    variance = np.where(projection["mass"] > 0, projection["mass"], 1)
    contributions = abs(_read_sparse(projection["matrix"])) * np.sqrt(variance)[:, None]
    totals = np.maximum(contributions.sum(axis=0), 1e-300)
    return sparse.csr_array(contributions * (1 / totals))[:, order]


def _convert_importance(old: Stored, attribution: sparse.csr_array) -> Stored:
    quantiles = old["quantiles"]
    if quantiles is None:  # Format 1 assumed that the features are standard normal.
        is_nonconstant = old["predictor"]["scaling"]["x_factor"] > 0
        quantiles = np.outer(ndtri(_IMPORTANCE_QUANTILE_LEVELS.clip(0.002, 0.998)), is_nonconstant)
    return _make_record(
        "importance_basis",
        quantiles=quantiles,
        attribution=_write_sparse(attribution),
        held_out=None,
    )


def _convert_predictor(parts: Stored, dropout: float, attribution: sparse.csr_array) -> Stored:
    scaling = parts["scaling"]
    bounds = parts.get("bounds")
    return _make_record(
        "predictor",
        encoder=_lower_encoder(parts),
        body=_lower_body(parts, dropout),
        target_scaling=_convert_target_scaling(scaling),
        bounds=None if bounds is None else _make_record("clip", low=bounds[0], high=bounds[1]),
        is_used=attribution @ (scaling["x_factor"] != 0) > 0,
    )


def _lower_encoder(parts: Stored) -> tuple[Stored, ...]:
    steps = []
    scaling = parts["scaling"]
    if projection := parts["reduction"]:
        steps.append(_make_record("project", matrix=_make_record("csr", **projection["matrix"])))
        if projection["zero"].any():
            offset = -(projection["zero"] @ _read_sparse(projection["matrix"]))
            scale = np.ones_like(offset)
            steps.append(_make_record("rescale", name="shift_levels", scale=scale, offset=offset))
    if scaling["order"] is not None and (np.diff(scaling["order"]) <= 0).any():
        steps.append(_make_record("take", columns=scaling["order"]))
    if scaling["gaps"]:
        steps.append(_make_record("replace_outliers", **scaling["gaps"]))
    if scaling.get("logs"):
        steps.append(_make_record("asinh", **scaling["logs"]))
    offset, factor = scaling["x_offset"], scaling["x_factor"]
    return *steps, _make_record("standardize", name="scale_inputs", offset=offset, factor=factor)


def _lower_body(parts: Stored, dropout: float) -> tuple[Stored, ...]:
    networks = parts["networks"]
    linear = parts["linear"]
    if "keras" in networks:
        return (_make_record("call", network=_make_record("keras_model", **networks["keras"])),)
    link = "exponential" if _has_log_link(parts) else "linear"
    if linear is None:
        return _lower_networks(networks, dropout, link)
    weight = _make_record("multiply", name="network_share", factor=linear["network_share"])
    weighted = *_lower_networks(networks, dropout, "linear"), weight
    blend = _make_add("add_linear_path", weighted, _lower_linear_model(linear))
    inverse_link = _make_record("activation", name="unlink", activation=link)
    return (blend,) if link == "linear" else (blend, inverse_link)


def _make_add(name: str, first: tuple[Stored, ...], second: tuple[Stored, ...]) -> Stored:
    return _make_record("add", name=name, first=first, second=second)


def _make_dense(name: str, kernel: Any, bias: Any, activation: str = "linear") -> Stored:
    return _make_record("dense", name=name, kernel=kernel, bias=bias, activation=activation)


def _lower_linear_model(linear: Stored) -> tuple[Stored, ...]:
    low, high = linear["low"], linear["high"]
    dense = _make_dense("linear_path", linear["kernel"], linear["bias"])
    inside = _make_record("clip", low=low, high=high), dense
    if linear.get("trend") is None:
        return inside
    train_min, train_max = linear["trained"]
    slope_below, slope_above = linear["trend"]
    dense_below = _make_dense("trend_below", slope_below, -train_min @ slope_below)
    dense_above = _make_dense("trend_above", slope_above, -train_max @ slope_above)
    below = _make_record("clip", low=low, high=train_min), dense_below
    above = _make_record("clip", low=train_max, high=high), dense_above
    return (_make_add("add_trend", inside, (_make_add("both_trends", below, above),)),)


def _lower_networks(networks: Stored, dropout: float, link: str) -> tuple[Stored, ...]:
    layout = networks["layout"]
    weights = {name: array.astype(float) for name, array in networks["weights"].items()}
    is_plain = layout["n_networks"] == 1 and not (layout["n_ramps"] or layout["input_scales"])
    names = [*(f"dense_{index}" for index in range(len(layout["hidden"]))), "output"]
    steps: list[Stored] = []
    for index, (name, activation) in enumerate(
        zip(names, [*layout["activations"], link], strict=True)
    ):
        kernel, bias = weights[f"{name}/kernel"], weights[f"{name}/bias"]
        if is_plain:
            kernel, bias = kernel[0], bias[0, 0]
        dense = _make_dense(name, kernel, bias, activation)
        steps += [dense] if index else _lower_first_layer(dense, layout, weights)
        if name != "output":
            steps.append(_make_record("dropout", index=index, rate=dropout))
    if is_plain:
        return tuple(steps)
    return (
        _make_record("repeat_members", count=layout["n_networks"]),
        *steps,
        _make_record("average_members"),
    )


def _lower_first_layer(dense: Stored, layout: Stored, weights: Stored) -> tuple[Stored, ...]:
    clip = (_make_record("soft_clip", limit=_SOFT_CLIP_LIMIT),) if layout["soft_clip"] else ()
    if not (layout["n_embedded"] or layout.get("n_labels")):
        return *clip, dense
    total = *clip, dense | {"activation": "linear"}
    if layout["n_embedded"]:
        slope, shift = weights["ramps/kernel"], weights["ramps/bias"]
        kernel = weights["embedding/kernel"]
        encoding = _make_record("piecewise_linear", slope=slope, shift=shift, kernel=kernel)
        total = (_make_add("add_embedding", total, (encoding,)),)
    if layout.get("n_labels"):
        numeric = _make_record("take", columns=np.arange(layout["n_inputs"]))
        kernel = weights["levels/kernel"]
        embedding = _make_record(
            "category_embedding", kernel=kernel, column_count=layout["n_labels"]
        )
        total = (_make_add("add_levels", (numeric, *total), (embedding,)),)
    name = f"{dense['name']}_activation"
    return *total, _make_record("activation", name=name, activation=dense["activation"])


def _convert_residual_model(fitted: Stored) -> Stored:
    old = fitted["error_model"]
    parts = fitted["predictor"]

    def convert_bins(bins: Stored | None) -> Stored | None:
        return bins and _make_record("binned_table", **bins)

    features = old["features"]
    linear = parts["linear"]
    category_log_scale = None
    if embedding := old["level_size"]:
        category_log_scale = _make_record(
            "category_embedding", kernel=embedding["kernel"], column_count=embedding["n_labels"]
        )
    extrapolation = None
    if linear and linear.get("trend") is not None and fitted["directions"] is None:
        extrapolation = _make_record(
            "clipped_trend",
            limits=np.array([linear["low"], linear["high"]]),
            slopes=linear["kernel"] + linear["trend"],
            is_relative=_has_log_link(parts),
        )
    return _make_record(
        "residual_model",
        row_count=old["n_rows"],
        features=_make_record(
            "scale_features",
            predictions=features["predictions"],
            inputs=features["inputs"],
            moments=features["centre"],
        ),
        log_scale=_make_record("clipped_linear", **old["log_size"]),
        category_log_scale=category_log_scale,
        power=old["power"],
        novelty=old["novelty"] and _convert_out_of_distribution(old["novelty"]),
        quantiles=convert_bins(old["multiples"]),
        bound_fractions=convert_bins(old["on_walls"]),
        bounds=old["walls"],
        target_range=old["seen"],
        is_bounded_by_range=old["bounded_by_seen"],
        extrapolation=extrapolation,
    )


def _convert_out_of_distribution(old: Stored) -> Stored:
    drift = old["drift"]
    return _make_record(
        "novelty",
        known=_make_record("csr", **old["known"]),
        min_known=old["least_known"],
        category_variance=old["new_level"],
        features=old["places"],
        limits=old["limits"],
        step=old["step"],
        step_variance=old["per_step"],
        drift=drift
        and _make_record(
            "drift",
            variance=drift["at_once"],
            step_variance=drift["per_step"],
            center=drift["centre"],
        ),
    )


def _convert_column(old: Stored) -> Stored:
    values = dict(old)
    values["categories"] = values.pop("levels")
    values["indicator_values"] = values.pop("off_and_on")
    return _make_record("column", **values)


def _convert_profile(old: Stored | None) -> Stored:
    """Convert the training profile. A model of format 1 or 2 gets an empty one."""
    empty_integers = np.zeros(0, int)
    empty_floats = np.zeros(0)
    old = old or {}
    return _make_record(
        "profile",
        row_count=old.get("n_rows", 0),
        categorical_inputs=old.get("labels", ()),
        inputs=old.get("inputs", empty_integers),
        quantiles=old.get("quantiles", np.zeros((7, 0))),
        sample_count=old.get("n_sampled", 0),
        distinct_counts=old.get("n_values", empty_integers),
        step=old.get("step", empty_floats),
        mode_fraction=old.get("commonest", empty_floats),
        correlated_inputs=old.get("partners", np.zeros((0, 0), int)),
        target_correlation=old.get("with_target", empty_floats),
        is_code_like=old.get("acts_as_label", np.zeros(0, bool)),
    )


def _convert_warm_start(old: Stored) -> Stored:
    """A user model or plain dense layers can resume. Any other model becomes a frozen offset."""
    parts = old["predictor"]
    scaling = parts["scaling"]
    layout = parts["networks"].get("layout")
    model = checkpoint = None
    can_resume = not (layout and layout["n_ramps"]) and parts["reduction"] is None
    if can_resume:
        feature_count = len(scaling["x_offset"])
        model = _make_record(
            "model",
            encoder=_make_record(
                "encoder",
                projection=None,
                logarithms=None,
                offset=scaling["x_offset"],
                factor=scaling["x_factor"],
                feature_types=np.zeros(feature_count, int),
                groups=None,
                max_feature=np.inf,
                frozen_model=(),
            ),
            target_scaling=_convert_target_scaling(scaling),
            network=_convert_network(parts["networks"], feature_count),
            linear=None,
            is_fallback=np.zeros(layout["n_networks"] if layout else 1, bool),
            has_log_link=_has_log_link(parts),
            bounds=None,
        )
        if old["checkpoint"]:
            checkpoint = _convert_checkpoint(old["checkpoint"], parts["networks"])
    return _make_record(
        "warm_start",
        model=model,
        checkpoint=checkpoint,
        has_log_link=_has_log_link(parts),
        embedding_size=layout["n_ramps"] if layout else 0,
        batch_size=old["batch_size"],
        validation_fraction=None,
        rescale=old["rescale"],
        seed=old["seed"],
        target_digest=None,
        scaler_signatures=old["scaler_marks"],
    )


def _convert_target_scaling(scaling: Stored) -> Stored:
    return _make_record(
        "rescale", name="target_units", scale=scaling["y_scale"], offset=scaling["y_offset"]
    )


def _convert_network(networks: Stored, feature_count: int) -> Stored:
    if "keras" in networks:
        return _make_record("keras_model", **networks["keras"])
    return _make_record(
        "dense_network",
        columns=np.arange(feature_count),
        bins=None,
        activations=tuple(networks["layout"]["activations"]),
        weights=networks["weights"],
        output_scale=np.ones(networks["layout"]["n_targets"]),
        quantile_scale=None,
        limits=None,
    )


def _convert_checkpoint(old: Stored, networks: Stored) -> Stored:
    slots = old["optimizer"]
    step_count = next(iter(slots.values()))
    if "keras" in networks:
        converted = {"weights": old["unaveraged"], "optimizer": slots}
    else:

        def crop_arrays(arrays: Stored, suffix: str) -> Stored:
            """Remove the padding, and add the member axis that a single network lacked."""
            cropped = {}
            for name, weight in networks["weights"].items():
                array = arrays[name + suffix]
                array = array.reshape(len(weight), -1, weight.shape[-1])
                cropped[name] = array[:, : weight.shape[1]]
            return cropped

        converted = {"weights": crop_arrays(old["unaveraged"], "")}
        for name in ("momentum", "velocity"):
            if f"output/kernel/{name}" in slots:
                converted[name] = crop_arrays(slots, f"/{name}")
    return _make_record(
        "checkpoint",
        optimizer=old["optimizer_name"],
        step_count=int(step_count),
        slots=converted,
        changed_rate=old["changed_rate"],
    )
