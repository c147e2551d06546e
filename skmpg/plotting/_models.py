"""Plots of the training history and of the comparison with baselines."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from skmpg._base.wrappers import unwrap_regressor
from skmpg._compare.compare import NETWORK_NAME
from skmpg.plotting._axes import (
    format_label,
    format_number,
    get_axes,
    resolve_target,
    set_axis_labels,
    set_row_labels,
    wrap_label,
)

# A baseline is excluded from the axis range if its distance to the other models exceeds this
# multiple of their range.
_OUTLIER_DISTANCE = 1.5


def plot_history(estimator: Any, metric: str = "loss", *, ax: Axes | None = None) -> Axes:
    """Plot the training and validation curves, and mark ``best_epoch_``.

    Parameters
    ----------
    estimator : estimator
        A fitted ``KerasMPGRegressor``, or a pipeline, search or
        ``TransformedTargetRegressor`` around one.
    metric : {"loss", "mae", "mse"}, default="loss"
        The metric to plot. Curves that span more than a factor of 20 get a log scale.
    ax : Axes, default=None
        The axes to plot on. If None, a new figure is created.

    Returns
    -------
    Axes
    """
    regressor = unwrap_regressor(estimator).final
    if metric not in ("loss", "mae", "mse"):
        raise ValueError(f"metric must be 'loss', 'mae' or 'mse'; got {metric!r}.")
    labels = {metric: "training", f"val_{metric}": "validation"}
    curves = pd.DataFrame(regressor.history_).filter(list(labels))
    ax = get_axes(ax)
    for key, curve in curves.items():
        ax.plot(curve, label=labels[str(key)], marker="o" if len(curve) == 1 else None)
    best_epoch = regressor.best_epoch_
    epoch_type = "best" if regressor.early_stopping or best_epoch < len(curves) - 1 else "last"
    ax.axvline(best_epoch, color="grey", linestyle="--", label=f"{epoch_type} epoch ({best_epoch})")
    if 0 < 20 * curves.min(axis=None) < curves.max(axis=None):
        ax.set_yscale("log")
    ax.set(xlabel="Epoch", ylabel="Loss" if metric == "loss" else metric.upper())
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.legend()
    return ax


def plot_comparison(
    comparison: pd.DataFrame, *, target: int | str = 0, ax: Axes | None = None
) -> Axes:
    """Plot each model's gain over the reference, with its confidence interval.

    A baseline that scores far below all other models, as the mean often does, is drawn as an
    arrow at the left edge.

    Parameters
    ----------
    comparison : DataFrame
        The result of :func:`skmpg.compare_baselines`, or some of its rows.
    target : int or str, default=0
        The index or name of the target to plot, if ``comparison`` used ``per_target=True``.
    ax : Axes, default=None
        The axes to plot on. If None, a new figure is created.

    Returns
    -------
    Axes
    """
    if not {"gain", "gain_low", "gain_high"} <= set(getattr(comparison, "columns", ())):
        raise TypeError("comparison must be the DataFrame that compare_baselines returns.")
    metric = format_label(comparison.columns[0])
    reference = comparison.attrs.get("reference")
    if "target" in comparison.index.names:
        targets = list(comparison.index.unique("target"))
        target_index, target_name = resolve_target(target, targets)
        target_key = targets[target_index]
        comparison = comparison.loc[target_key]
        target_label = target_name or f"target {target_key}"
        metric = f"{metric} of {target_label}"
        reference = (reference or {}).get(target_key)
    ax = get_axes(ax, len(comparison))
    outlier_names = _find_outlier_baselines(comparison)
    for row_index, (model_name, scores) in enumerate(comparison.iterrows()):
        color = "C0" if model_name == NETWORK_NAME else "grey"
        if model_name in outlier_names:
            text = f"\N{LEFTWARDS ARROW} {format_number(scores.gain)}"
            transform = ax.get_yaxis_transform()
            ax.text(0.01, row_index, text, transform=transform, va="center", color=color)
        else:
            margins = [[scores.gain - scores.gain_low], [scores.gain_high - scores.gain]]
            ax.errorbar(scores.gain, row_index, xerr=margins, fmt="o", capsize=4, color=color)
    ax.axvline(0, color="black", linestyle="--", linewidth=1)
    if len(outlier_names):
        left, right = ax.get_xlim()
        ax.set_xlim(left=left - 0.15 * (right - left))  # Add a margin for the arrows.
    set_row_labels(ax, map(wrap_label, comparison.index))
    reference = format_label(reference) if isinstance(reference, str) else "the reference"
    set_axis_labels(ax, f"Gain in {metric} over {reference}\n(95% interval)", "Model")
    return ax


def _find_outlier_baselines(comparison: pd.DataFrame) -> pd.Index:
    """Return the largest set of baselines with gains far below zero and all other intervals."""
    ranked = comparison.sort_values("gain")
    for outlier_count in range(len(ranked) - 1, 0, -1):
        worst, remaining = ranked.iloc[:outlier_count], ranked.iloc[outlier_count:]
        low = min(remaining["gain_low"].min(), 0)
        high = max(remaining["gain_high"].max(), 0)
        threshold = low - _OUTLIER_DISTANCE * (high - low)
        if high > low and worst["gain"].max() < threshold and NETWORK_NAME not in worst.index:
            return worst.index
    return ranked.index[:0]
