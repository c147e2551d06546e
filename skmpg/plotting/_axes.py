"""Helpers for all plots: axes creation, label formatting and axis scales."""

import textwrap
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

# A label has up to two lines of this many characters, which leaves most of the figure to the data.
_LABEL_WIDTH = 28
_INCHES_PER_ROW = 0.36
# Values are skewed if the upper tail is this many times as long as the lower, from the median.
_MIN_TAIL_RATIO = 4
# They must also span this factor. Otherwise a log axis would look much like a linear one.
_MIN_RANGE_RATIO = 10


def get_axes(ax: Axes | None, row_count: int | None = None) -> Axes:
    """Return ``ax``, or the axes of a new figure that is tall enough for ``row_count`` labels."""
    if ax is not None:
        return ax
    figure, ax = plt.subplots(layout="constrained")
    if row_count is not None:
        figure.set_figheight(1.2 + _INCHES_PER_ROW * max(row_count, 3))
    return ax


def resolve_target(target: int | str, targets: list[Hashable]) -> tuple[int, str | None]:
    """Return the index of ``target``, a name or an index, and its formatted name if it has one."""
    names = [name for name in targets if isinstance(name, str)]
    index = names.index(target) if target in names else target
    if not isinstance(index, Integral) or not -len(targets) <= int(index) < len(targets):
        alternatives = f" or one of {names}" if names else ""
        raise ValueError(
            f"target must be an index from 0 to {len(targets) - 1}{alternatives}; got {target!r}."
        )
    return int(index), format_label(names[index]) if names else None


def format_label(text: Any, width: int = _LABEL_WIDTH) -> str:
    """Truncate ``text`` to ``width`` in the middle, since long names often differ at the end."""
    text = " ".join(str(text).split())
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}\N{HORIZONTAL ELLIPSIS}{text[-(width // 2 - 1) :]}"


def wrap_label(text: Any) -> str:
    text = format_label(text, 2 * _LABEL_WIDTH)
    lines = textwrap.wrap(text, _LABEL_WIDTH)
    return "\n".join(lines if len(lines) <= 2 else [text[:_LABEL_WIDTH], text[_LABEL_WIDTH:]])


def set_row_labels(ax: Axes, labels: Iterable[str]) -> None:
    """Set the y tick labels from top to bottom, without parsing ``$`` as mathtext."""
    labels = list(labels)
    ax.set_yticks(range(len(labels)), labels, parse_math=False, usetex=False)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def set_axis_labels(ax: Axes, x_label: str, y_label: str) -> None:
    ax.set_xlabel(x_label, parse_math=False, usetex=False)
    ax.set_ylabel(y_label, parse_math=False, usetex=False)


def format_number(value: float, sign: str = "") -> str:
    """Format with four significant digits, or as an integer for magnitudes from 1e3 to 1e12."""
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e12 else f"{value:{sign}.4g}"


def is_skewed(values: np.ndarray) -> bool:
    """Return whether ``values`` are non-negative and too right-skewed for a linear axis."""
    if values.min() < 0 or not values.any():
        return False
    low, median, high = np.quantile(values[values > 0], [0.01, 0.5, 0.99])
    return high - median > _MIN_TAIL_RATIO * (median - low) and high > _MIN_RANGE_RATIO * low


def set_log_scale(ax: Axes, axis_names: str, values: np.ndarray) -> None:
    """Give ``axis_names`` ("x", "y" or "xy") a log scale, or symlog if any of ``values`` <= 0."""
    for name in axis_names:
        axis = getattr(ax, f"{name}axis")
        set_scale = getattr(ax, f"set_{name}scale")
        if values.min() > 0:
            set_scale("log")
            if values.max() < 200 * values.min():
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:
            first_decile = np.quantile(np.abs(values[values != 0]), 0.1)
            set_scale("symlog", linthresh=10 ** np.round(np.log10(first_decile)))
        axis.set_major_formatter(_format_tick)
        axis.set_minor_formatter(NullFormatter())


def _format_tick(value: float, tick_index: int | None) -> str:
    return format_number(value) if abs(value) < 1e6 else f"{value:.0e}"
