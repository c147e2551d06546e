"""Plots of training, errors, explanations and comparisons. Requires the ``plot`` extra."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "skmpg.plotting requires matplotlib: install skmpg's `plot` extra, or run "
        "`pip install matplotlib`."
    ) from error

from skmpg.plotting._explanations import plot_explanation, plot_importance
from skmpg.plotting._models import plot_comparison, plot_history
from skmpg.plotting._predictions import (
    plot_calibration,
    plot_errors,
    plot_intervals,
    plot_predictions,
)

__all__ = [
    "plot_calibration",
    "plot_comparison",
    "plot_errors",
    "plot_explanation",
    "plot_history",
    "plot_importance",
    "plot_intervals",
    "plot_predictions",
]
