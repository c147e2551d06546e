"""Build the model that training starts from, and the learning rate of each of its weights."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from skmpg._base.arrays import subsample_indices, winsorize
from skmpg._fit.config import DEFAULT_LEARNING_RATE, check_network_size
from skmpg._fit.linear import LinearFit, compute_residuals, fit_offset
from skmpg._fit.problem import Problem
from skmpg._fit.screening import select_network_features
from skmpg._model import operations as op
from skmpg._model.encoder import FeatureType
from skmpg._model.model import LinearModel, Model
from skmpg._model.network import QUANTILE_LEVELS, Bins, DenseNetwork, Weights

QUANTILE_UNIT = 0.35  # Of the residuals' deviation. A larger one makes the quantiles noisier.

_MAX_TOTAL_BINS = 384  # Bins are most of a step's work, so many features get fewer each.
_QUANTILE_WEIGHT = 0.6  # How far the bin edges follow the quantiles, and not an even spacing.
_SPACING_LIMIT = 6.0  # The soft clip of that spacing. A lower one leaves the tails too few bins.
_RESIDUAL_LIMIT = 15  # In 90% quantiles. Larger residuals do not set the networks' scale.


def compute_weight_bounds(
    network: DenseNetwork, monotonic_cst: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the bounds of each constrained weight. ``monotonic_cst`` has a value per input."""
    if not monotonic_cst.any():
        return {}
    is_free = (monotonic_cst == 0)[:, None]
    bounds = {"gate": (np.where(is_free, -np.inf, 0), np.full(is_free.shape, np.inf))}
    cycle = [1, -1] if monotonic_cst.all() else [1, -1, 0]
    input_signs = monotonic_cst
    for name in network.layer_names:
        width = network.weights[f"{name}/bias"].shape[-1]
        unit_signs = np.resize(cycle, width)
        if name == "output":  # The quantile offsets ignore the constrained inputs.
            unit_signs = (np.arange(width) < len(network.output_scale)).astype(int)
        signs = np.outer(input_signs, unit_signs)
        is_free = (input_signs == 0)[:, None]
        low = np.where(is_free | (signs < 0), -np.inf, 0)
        high = np.where(is_free | (signs > 0), np.inf, 0)
        bounds[f"{name}/kernel"] = low, high
        input_signs = unit_signs
    return bounds


def initialize_model(problem: Problem, linear: LinearFit | None, rng: np.random.Generator) -> Model:
    """Return members whose linear models are fitted, and whose networks are yet to train."""
    is_read = select_network_features(problem, linear)
    offset = _make_frozen_offset(problem)
    if linear is not None:
        offset = _choose_offsets(problem, linear, is_read)

    scale = np.ones(problem.y.shape[1])
    if offset is not None and problem.config.settings.rescale_target:
        main = offset.select_members(np.arange(min(2, len(offset.kernel))))
        max_output = 30 if problem.loss.has_log_link else 1e15
        linked = op.run(main.lower(), problem.sample).mean(axis=0).clip(-1e15, max_output)
        residuals = compute_residuals(problem, linked)
        clipped = winsorize(residuals, _RESIDUAL_LIMIT)
        measured_fraction = np.mean(~np.isnan(problem.y[problem.sample_rows]), axis=0)
        scale = np.maximum(clipped.std(axis=0) / np.sqrt(measured_fraction + 1e-12), 1e-6)
        if linear is not None and not (problem.loss.has_log_link or problem.loss.is_robust):
            offset = replace(offset, bias=offset.bias + (clipped - residuals).mean(axis=0))
    network = _initialize_network(problem, np.flatnonzero(is_read), scale, offset is not None, rng)
    if linear is not None:  # Or a network would add its own slope to the linear model's trend.
        network = replace(network, limits=_find_limits(problem, network))
    return Model(
        problem.encoder,
        problem.target_scaling,
        network,
        linear=offset,
        is_fallback=problem.split.is_fallback,
        has_log_link=problem.loss.has_log_link,
    )


def resume_model(problem: Problem, model: Model) -> Model:
    """Return an earlier fit's model, ready to train on the rows of ``problem``."""
    network = model.network
    if isinstance(network, DenseNetwork) and network.limits is not None:
        both = np.vstack([network.limits, _find_limits(problem, network)])
        network = replace(network, limits=np.array([both.min(axis=0), both.max(axis=0)]))
    return replace(
        model,
        encoder=problem.encoder,
        target_scaling=problem.target_scaling,
        network=network,
        bounds=None,
    )


def _find_limits(problem: Problem, network: DenseNetwork) -> np.ndarray:
    """Return the training range of the numeric features that ``network`` reads."""
    limits = np.array([problem.sample.min(axis=0), problem.sample.max(axis=0)])
    is_numeric = problem.encoder.feature_types == FeatureType.NUMERIC
    return np.where(is_numeric, limits, [[-np.inf], [np.inf]])[:, network.columns]


def _choose_offsets(problem: Problem, linear: LinearFit, is_read: np.ndarray) -> LinearModel:
    """Return the linear model that each member's network adds to.

    Members alternate between a linear model and a constant. The former extrapolates better and
    resolves small effects beside large ones, and the latter fits nonlinear effects better.
    """
    # A monotonic network could not cancel a linear slope along a constrained feature.
    fitted = fit_offset(problem, linear, is_read & (problem.monotonic_cst == 0), is_read)
    constant = fit_offset(problem, linear, np.zeros_like(is_read), is_read)
    is_fallback = problem.split.is_fallback
    is_fitted = (is_fallback | (np.arange(len(is_fallback)) % 2 == 0))[:, None, None]
    kernel = np.where(is_fitted, fitted.kernel, constant.kernel)
    return replace(fitted, kernel=kernel, bias=np.where(is_fitted, fitted.bias, constant.bias))


def _make_frozen_offset(problem: Problem) -> LinearModel | None:
    columns = problem.encoder.find_features_of_type(FeatureType.OFFSET)
    if not len(columns):
        return None
    kernel = np.tile(np.eye(len(columns)), (problem.config.member_count, 1, 1))
    limit = np.full(len(columns), np.inf)
    return LinearModel(columns, -limit, limit, kernel, np.zeros_like(kernel[:, :1]))


def _initialize_network(
    problem: Problem,
    columns: np.ndarray,
    scale: np.ndarray,
    has_offset: bool,
    rng: np.random.Generator,
) -> DenseNetwork:
    config = problem.config
    target_count = len(scale)
    binned = columns[problem.encoder.feature_types[columns] == FeatureType.NUMERIC]
    bin_count = config.embedding_size
    if config.settings.embedding_size is None:
        bin_count = min(bin_count, max(_MAX_TOTAL_BINS // max(len(binned), 1), 2))
    quantile_count = len(QUANTILE_LEVELS) if config.is_full_model else 0
    output_count = target_count * (1 + quantile_count)
    widths = [len(columns) + bin_count * len(binned), *config.hidden_layer_sizes, output_count]
    check_network_size(widths, config.member_count, config.get_batch_size(len(problem.y)))

    bins = _compute_bins(problem.sample, binned, bin_count) if config.is_full_model else None
    output_scale = np.minimum(scale, 1) if problem.loss.has_log_link else scale
    quantile_scale = QUANTILE_UNIT * scale if config.is_full_model else None
    network = DenseNetwork(columns, bins, config.activations, {}, output_scale, quantile_scale)
    sources = get_input_sources(network)
    widths[0] = len(sources)
    weights = Weights()
    for name, layer_shape in zip(network.layer_names, pairwise(widths), strict=True):
        shape = config.member_count, *layer_shape
        if name == "output" and (has_offset or config.settings.optimizer == "auto"):
            kernel = np.zeros(shape)
        elif config.settings.optimizer != "auto":  # Glorot, as in Keras.
            kernel = rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape[1:]))
        else:
            gains = config.preset.initial_gains
            deviation = gains["hidden"] / np.sqrt(shape[1])
            if name == "dense_0":
                is_bin, fan_in = _describe_inputs(problem, network)
                deviation = np.where(is_bin, gains["bins"], gains["direct"]) / np.sqrt(fan_in)
            kernel = rng.standard_normal(shape, np.float32) * deviation
        weights[f"{name}/kernel"] = kernel
        weights[f"{name}/bias"] = np.zeros((shape[0], 1, shape[2]))
    if config.is_full_model:
        quantiles = 0.7 * ndtri(QUANTILE_LEVELS) / QUANTILE_UNIT
        weights["output/bias"][..., target_count:] = np.tile(quantiles, target_count)

    # A constant feature may vary in a warm start, and must then have no effect yet.
    first = f"{network.layer_names[0]}/kernel"
    varies = np.append(problem.encoder.factor != 0, np.ones(target_count, bool))[sources]
    weights[first] = weights[first] * varies[:, None] * _get_input_mask(problem, network)
    network = replace(network, weights=weights)
    for name, (low, high) in compute_weight_bounds(network, problem.monotonic_cst[sources]).items():
        if name in weights:
            is_allowed = weights[name].clip(low, high) == weights[name]
            weights[name] = np.where(is_allowed, weights[name], (-weights[name]).clip(low, high))
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    return replace(network, weights=weights)


def get_input_sources(network: DenseNetwork) -> np.ndarray:
    """Return the feature behind each input of the first layer."""
    return np.append(network.bins.columns, network.columns) if network.bins else network.columns


def compute_learning_rates(problem: Problem, network: DenseNetwork) -> tuple[Weights, Weights]:
    """Return each weight's rate and decay, per unit of ``learning_rate``. They broadcast."""
    settings, preset = problem.config.settings, problem.config.preset
    names = [*network.weights, "gate"]
    first = f"{network.layer_names[0]}/kernel"
    rates = {name: np.ones(()) for name in names}
    decay = {name: np.full((), settings.weight_decay * (name != "gate")) for name in names}
    if settings.optimizer == "auto":
        relative = {
            role: rate / DEFAULT_LEARNING_RATE for role, rate in preset.learning_rates.items()
        }
        for name, array in network.weights.items():
            if name.endswith("bias"):
                rates[name] = np.array(relative["bias"])
                decay[name] = np.zeros(())
                continue
            # A wider layer learns slower, so that a step changes its output by about as much.
            role = "output" if name == "output/kernel" else "hidden"
            rates[name] = np.array(relative[role] * min(1, np.sqrt(32 / array.shape[1])))
            if name != first:
                decay[name] = decay[name] + rates[name] * preset.weight_decay.get(role, 0)
        is_bin, fan_in = _describe_inputs(problem, network)
        bin_rate = relative["bins"] * (fan_in / 96) ** -0.5
        rates[first] = np.where(is_bin, bin_rate, relative["direct"] * (fan_in / 8) ** -0.25)
        decay[first] = decay[first] + is_bin * bin_rate * preset.weight_decay["bins"]
        row_count = np.clip(len(problem.split.train_rows), 100, 100_000)
        rates["gate"] = np.array(relative["gate"] * (row_count / 2000) ** -0.5)
    rates[first] = rates[first] * _get_input_mask(problem, network)
    return rates, decay


def _describe_inputs(problem: Problem, network: DenseNetwork) -> tuple[np.ndarray, np.ndarray]:
    """Return, as (inputs, 1), whether each is a bin, and the effective fan-in of its type."""
    bin_count = len(network.bins.columns) if network.bins else 0
    is_bin = np.arange(bin_count + len(network.columns))[:, None] < bin_count
    is_indicator = problem.encoder.feature_types[network.columns] == FeatureType.INDICATOR
    direct_fan_in = 1 + np.where(is_indicator, 0.25, 1).sum()
    return is_bin, np.where(is_bin, max(bin_count, 12), direct_fan_in)


def _get_input_mask(problem: Problem, network: DenseNetwork) -> np.ndarray:
    """Return, as (members, inputs, 1), whether each member may read each input."""
    is_entity = problem.is_entity_feature[get_input_sources(network)]
    return ~np.outer(problem.split.is_fallback, is_entity)[:, :, None]


def _compute_bins(sample: np.ndarray, columns: np.ndarray, bin_count: int) -> Bins:
    """Return adjacent bins for each column, with edges between quantile and uniform spacing."""
    sample = sample[subsample_indices(np.arange(len(sample)), 5000)]
    parts = [np.zeros((3, 0))]
    for column in columns:
        values, counts = np.unique(sample[:, column], return_counts=True)
        if len(values) <= 2:
            continue
        edges = values
        median = np.median(values)
        scale = np.quantile(np.abs(values - median), 0.9, method="lower") / 1.6 or np.ptp(values)
        if len(values) > bin_count + 1:
            rank = np.cumsum(counts) - counts / 2
            even = op.apply_soft_clip((values - median) / scale, _SPACING_LIMIT)
            rank, even = ((x - x[0]) / np.ptp(x) for x in (rank, even))
            position = _QUANTILE_WEIGHT * rank + (1 - _QUANTILE_WEIGHT) * even
            edges = np.interp(np.linspace(0, 1, bin_count + 1), position, values)
        slope = 2 / np.maximum(np.diff(edges), 0.01 * min(scale, 1))
        parts.append(np.array([np.full(len(slope), column), (edges[1:] + edges[:-1]) / 2, slope]))
    sources, center, slope = np.hstack(parts)
    return Bins(sources.astype(int), center, slope)
