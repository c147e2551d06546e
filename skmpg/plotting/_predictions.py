"""Plots that compare predictions with true values."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar

from skmpg._base.validation import check_target, check_weight
from skmpg._base.wrappers import get_target_names
from skmpg._intervals.prediction import predict_interval
from skmpg.plotting._axes import (
    get_axes,
    is_skewed,
    resolve_target,
    set_axis_labels,
    set_log_scale,
)

# More points or intervals than these would overlap.
_MAX_POINTS = 1000
_MAX_INTERVALS = 150


def plot_predictions(
    estimator: Any, X: Any, y: ArrayLike, *, target: int | str = 0, ax: Axes | None = None
) -> Axes:
    """Plot predicted against true values, with the diagonal.

    A long-tailed target is plotted on log axes.

    Parameters
    ----------
    estimator : estimator
        Any fitted regressor, pipeline or search.
    X, y : array-like
        Rows to predict, preferably held-out rows, and their true values. More than 1,000
        rows are subsampled. Rows where the selected target is missing are excluded.
    target : int or str, default=0
        The index or name of the target to plot, if there are multiple targets.
    ax : Axes, default=None
        The axes to plot on. If None, a new figure is created.

    Returns
    -------
    Axes
    """
    name, y_true, y_pred, *_ = _predict_target(estimator, X, y, target)
    ax = get_axes(ax)
    row_indices = _sample_row_indices(len(y_true), _MAX_POINTS)
    ax.scatter(y_pred[row_indices], y_true[row_indices], s=14, alpha=0.6, linewidths=0)
    _draw_diagonal(ax, np.append(y_pred[row_indices], y_true[row_indices]), log=is_skewed(y_true))
    set_axis_labels(ax, f"Predicted {name}", f"True {name}")
    return ax


def plot_errors(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    bins: int = 25,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot a histogram of predicted minus true values.

    For a long-tailed target the counts use a log axis, so that rare large errors are visible.

    Parameters
    ----------
    estimator, X, y, target, ax
        As for :func:`plot_predictions`. Rows are not subsampled.
    bins : int, default=25
        The number of histogram bins.

    Returns
    -------
    Axes
    """
    name, y_true, y_pred, *_ = _predict_target(estimator, X, y, target)
    ax = get_axes(ax)
    ax.hist(y_pred - y_true, bins=bins, edgecolor="white", log=is_skewed(y_true))
    ax.axvline(0, color="black", linestyle="--")
    set_axis_labels(ax, f"Error (predicted minus true {name})", "Rows")
    if ax.get_yscale() == "linear":
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return ax


def plot_calibration(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    bins: int = 10,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot the actual mean against the predicted mean, for each prediction bin.

    For a noisy target, such as insurance claims, this shows whether the predictions are
    unbiased. An error bar spans two standard errors on each side. For a non-negative target,
    the title gives the predicted total as a percentage of the actual total.

    Parameters
    ----------
    estimator, X, y, target, ax
        As for :func:`plot_predictions`. Rows are not subsampled.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row, such as its exposure.
    bins : int, default=10
        The number of bins, of about equal weight. Equal predictions fall in the same bin.

    Returns
    -------
    Axes
    """
    check_scalar(bins, "bins", Integral, min_val=1)
    name, y_true, y_pred, is_observed, _ = _predict_target(estimator, X, y, target)
    weight = check_weight(sample_weight, len(is_observed), "sample_weight")[is_observed]
    y_true, y_pred, weight = (values[weight > 0] for values in (y_true, y_pred, weight))
    quantile_levels = np.arange(1, bins) / bins
    bin_edges = np.quantile(y_pred, quantile_levels, weights=weight, method="inverted_cdf")
    _, bin_indices = np.unique(np.searchsorted(bin_edges, y_pred), return_inverse=True)

    weight_in_bin = weight / np.bincount(bin_indices, weight)[bin_indices]
    mean_pred = np.bincount(bin_indices, weight_in_bin * y_pred)
    mean_true = np.bincount(bin_indices, weight_in_bin * y_true)
    centered_residuals = y_true - y_pred - (mean_true - mean_pred)[bin_indices]
    margin = 2 * np.sqrt(np.bincount(bin_indices, np.square(weight_in_bin * centered_residuals)))

    ax = get_axes(ax)
    ax.errorbar(mean_pred, mean_true, margin, fmt="o", capsize=3)
    plotted_values = np.concatenate([mean_pred, mean_true - margin, mean_true + margin])
    _draw_diagonal(ax, plotted_values, log=plotted_values.min() > 0 and is_skewed(y_pred))
    set_axis_labels(ax, f"Mean predicted {name}", f"Mean actual {name}")
    if y_true.min() >= 0 and y_true.any():
        total_ratio = weight @ y_pred / (weight @ y_true)
        ax.set_title(f"Predicted total: {total_ratio:.1%} of actual", fontsize="medium")
    return ax


def plot_intervals(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    coverage: float = 0.9,
    *,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot prediction intervals and true values, sorted by prediction.

    Parameters
    ----------
    estimator : estimator
        As for :func:`skmpg.predict_interval`.
    X, y : array-like
        Held-out rows and their true values. More than 150 rows are subsampled, but the
        percentages in the legend use all rows.
    coverage : float, default=0.9
        The fraction of true values that the intervals should contain.
    target, ax
        As for :func:`plot_predictions`.

    Returns
    -------
    Axes
    """
    name, y_true, y_pred, is_observed, target_index = _predict_target(estimator, X, y, target)
    bounds = predict_interval(estimator, X, coverage).reshape(len(is_observed), -1, 2)
    low, high = bounds[is_observed, target_index].T
    is_inside = (low <= y_true) & (y_true <= high)
    row_indices = _sample_row_indices(len(y_true), _MAX_INTERVALS)
    row_indices = row_indices[np.argsort(y_pred[row_indices], kind="stable")]
    ranks = np.arange(len(row_indices))

    ax = get_axes(ax)
    label = f"{100 * coverage:g}% interval"
    ax.vlines(ranks, low[row_indices], high[row_indices], color="C0", alpha=0.35, label=label)
    ax.plot(ranks, y_pred[row_indices], color="C0", linewidth=1, label="prediction")
    subsets = [("inside", is_inside, "k", "."), ("outside", ~is_inside, "C3", "x")]
    for subset_name, mask, color, marker in subsets:
        label = f"{subset_name} ({mask.mean():.0%})"
        subset_ranks = ranks[mask[row_indices]]
        values = y_true[row_indices[subset_ranks]]
        ax.scatter(subset_ranks, values, s=16, color=color, marker=marker, label=label, zorder=3)
    if is_skewed(y_true):
        # The scale must show every true value. An interval that reaches zero may be clipped.
        set_log_scale(ax, "y", y_true)
    set_axis_labels(ax, "Rows, in order of prediction", name)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax


def _sample_row_indices(row_count: int, max_count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(row_count, min(row_count, max_count), replace=False))


def _draw_diagonal(ax: Axes, plotted_values: np.ndarray, *, log: bool) -> None:
    """Draw the line y = x, which also gives both axes the same range."""
    endpoints = [plotted_values.min(), plotted_values.max()]
    ax.plot(endpoints, endpoints, color="black", linestyle="--", linewidth=1)
    ax.set_box_aspect(1)
    if log:
        set_log_scale(ax, "xy", plotted_values)
    else:
        ax.locator_params(nbins=5)


class _TargetPredictions(NamedTuple):
    """True and predicted values of one target, for the rows where it is not missing."""

    name: str
    y_true: np.ndarray
    y_pred: np.ndarray
    is_observed: np.ndarray  # A mask over all rows.
    target_index: int


def _predict_target(estimator: Any, X: Any, y: Any, target: int | str) -> _TargetPredictions:
    y_true = check_target(y, "y")
    y_pred = np.asarray(estimator.predict(X))
    if len(y_true) != len(y_pred):
        raise ValueError(f"X has {len(y_pred)} rows, but y has {len(y_true)}.")
    y_true, y_pred = (values.reshape(len(values), -1) for values in (y_true, y_pred))
    target_count = y_true.shape[1]
    if y_true.shape != y_pred.shape:
        raise ValueError(f"The model has {y_pred.shape[1]} targets, but y has {target_count}.")
    target_names = get_target_names(target_count, estimator=estimator, y=y)
    target_index, name = resolve_target(target, target_names)
    # The columns of y may be in a different order than in fit.
    y_names = get_target_names(target_count, y=y)
    has_same_names = set(y_names) == set(target_names)
    y_index = y_names.index(target_names[target_index]) if has_same_names else target_index
    is_observed = ~np.isnan(y_true[:, y_index])
    if not is_observed.any():
        raise ValueError(f"y has no value for the target {target_names[target_index]!r}.")
    return _TargetPredictions(
        name=name or "value",
        y_true=y_true[is_observed, y_index],
        y_pred=y_pred[is_observed, target_index],
        is_observed=is_observed,
        target_index=target_index,
    )
