"""Bar plots of Shapley values, labeled with the input column names."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_scalar

from skmpg._base.validation import check_weight
from skmpg._base.wrappers import get_target_names
from skmpg._inspection.containers import as_row_container
from skmpg._inspection.explain import ColumnGroups, explain, group_columns
from skmpg._inspection.shapley import subsample_background
from skmpg._preprocessing.records import convert_records
from skmpg.plotting._axes import (
    format_label,
    format_number,
    get_axes,
    resolve_target,
    set_axis_labels,
    set_row_labels,
    wrap_label,
)

# The mean over this many rows is within a few percent of that over all rows, and it averages out
# the noise from using few permutations per row.
_IMPORTANCE_ROWS = 500
_IMPORTANCE_PERMUTATIONS = 32
# A column name and its value are split over two lines above this many characters.
_MAX_LINE_LENGTH = 30


def plot_importance(
    estimator: Any,
    X: Any,
    *,
    sample_weight: ArrayLike | None = None,
    column_groups: ColumnGroups = None,
    max_columns: int = 20,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean absolute Shapley value of each column.

    Parameters
    ----------
    estimator : estimator
        Any fitted regressor, pipeline or search.
    X : DataFrame, list of dicts, array or sparse matrix
        Representative rows, in the format that ``estimator.predict`` accepts. More than 500
        rows are subsampled.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row, such as its exposure.
    column_groups : dict, default=None
        Columns that share a bar, as for :func:`skmpg.explain`.
    max_columns : int, default=20
        The maximum number of bars. If there are more columns, the last bar combines the rest.
    target : int or str, default=0
        The index or name of the target to plot, if there are multiple targets.
    ax : Axes, default=None
        The axes to plot on. If None, a new figure is created.

    Returns
    -------
    Axes
    """
    check_scalar(max_columns, "max_columns", Integral, min_val=2)
    rows = as_row_container(X)
    weight = check_weight(sample_weight, rows.row_count, "sample_weight")
    shuffled_indices = np.random.default_rng(0).permutation(np.flatnonzero(weight))
    sample_indices, weight = subsample_background(
        shuffled_indices, weight / weight.sum(), _IMPORTANCE_ROWS, offset=0.5
    )
    explanation = explain(
        estimator,
        rows.take_rows(sample_indices).data,
        background_weight=weight,
        column_groups=column_groups,
        n_permutations=_IMPORTANCE_PERMUTATIONS,
    )
    prediction_label, values, _ = _select_target(explanation, estimator, target)
    group_names, _ = group_columns(rows.column_names, column_groups)
    labels = [wrap_label(name) for name in group_names]
    labels, values = _select_top_columns(labels, values, weight, max_columns)
    importances = np.average(np.abs(values), axis=0, weights=weight)

    ax = _draw_bars(ax, labels, importances, "C0", sign="")
    set_axis_labels(ax, f"Mean size of the effect on the {prediction_label}", "Column")
    return ax


def plot_explanation(
    estimator: Any,
    row: Any,
    background: Any,
    *,
    background_weight: ArrayLike | None = None,
    column_groups: ColumnGroups = None,
    max_columns: int = 20,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot the Shapley values of one row, which sum to its prediction minus the base value.

    Parameters
    ----------
    estimator, background, background_weight
        As for :func:`skmpg.explain`.
    row : Series, dict, 1-D array, or one row in the type of ``background``
        The row to explain.
    column_groups, max_columns, target, ax
        As for :func:`plot_importance`.

    Returns
    -------
    Axes
    """
    check_scalar(max_columns, "max_columns", Integral, min_val=2)
    background = convert_records(background, estimator)
    row = convert_records(row, estimator)
    row = _convert_row_to_2d(row, as_row_container(background, "background").data)
    rows = as_row_container(row, "row")
    if rows.row_count != 1:
        raise ValueError(
            f"row must be one row; got {rows.row_count}. For multiple rows, use plot_importance."
        )
    explanation = explain(
        estimator,
        rows.data,
        background,
        background_weight=background_weight,
        column_groups=column_groups,
    )
    prediction_label, values, base_value = _select_target(explanation, estimator, target)
    group_names, group_indices = group_columns(rows.column_names, column_groups)
    value_texts = np.array([_format_feature_value(value) for value in rows.get_first_row()], object)
    labels = [
        _format_bar_label(name, value_texts[group_indices == index])
        for index, name in enumerate(group_names)
    ]
    labels, (effects,) = _select_top_columns(labels, values, np.ones(1), max_columns)

    ax = _draw_bars(ax, labels, effects, np.where(effects > 0, "C1", "C0").tolist(), sign="+")
    ax.axvline(0, color="black", linewidth=1)
    prediction = base_value + effects.sum()
    title = f"Base value {format_number(base_value)}, prediction {format_number(prediction)}"
    ax.set_title(title, fontsize="medium")
    set_axis_labels(ax, f"Effect on the {prediction_label}", "Column")
    return ax


def _convert_row_to_2d(row: Any, background: Any) -> Any:
    """Convert a 1-D ``row`` to one row in the container type of ``background``."""
    if np.ndim(row) == 2 or sparse.issparse(row):
        return row.reshape(1, -1) if np.ndim(row) == 1 else row
    if not hasattr(background, "columns"):
        array = np.array([row], background.dtype if background.dtype == object else None)
        return type(background)(array) if sparse.issparse(background) else array
    if not isinstance(row, Mapping | pd.Series):
        if len(row) != background.shape[1]:
            raise ValueError(
                f"row has {len(row)} values, but background has {background.shape[1]} columns."
            )
        row = dict(zip(as_row_container(background).column_names, row, strict=True))
    columns = {name: [value] for name, value in row.items()}
    frame = nw.from_dict(columns, backend=nw.get_native_namespace(background)).to_native()
    if isinstance(frame, pd.DataFrame):
        categorical_names = background.select_dtypes("category").columns.intersection(frame.columns)
        frame = frame.astype(dict.fromkeys(categorical_names, "category"))
    return frame


def _select_target(
    explanation: pd.DataFrame, estimator: Any, target: int | str
) -> tuple[str, np.ndarray, float]:
    """Return the label for the prediction of ``target``, its Shapley values and its base value."""
    columns = explanation.columns
    target_count = len(columns.unique("target")) if "target" in columns.names else 1
    index, name = resolve_target(target, get_target_names(target_count, estimator=estimator))
    values = explanation.to_numpy().reshape(len(explanation), target_count, -1)[:, index]
    label = f"predicted {name}" if name else "prediction"
    return label, values[:, :-1], values[0, -1]


def _format_feature_value(value: Any) -> str:
    if pd.isna(value) is True:
        value = "(missing)"
    elif isinstance(value, Real) and not isinstance(value, Integral):
        number = float(value)
        # An integer may be a year or a code, so it gets no thousands separator.
        is_integer = number.is_integer() and abs(number) < 1e12
        value = int(number) if is_integer else format_number(number)
    return str(value).removesuffix(" 00:00:00")


def _format_bar_label(name: Any, value_texts: np.ndarray) -> str:
    name = format_label(name)
    text = format_label(", ".join(value_texts))
    separator = " " if len(name + text) <= _MAX_LINE_LENGTH else "\n"
    return f"{name}{separator}= {text}"


def _select_top_columns(
    labels: list[str], values: np.ndarray, weight: np.ndarray, max_columns: int
) -> tuple[list[str], np.ndarray]:
    """Sort columns by weighted absolute value, and sum any excess into the last one."""
    order = np.argsort(-weight @ np.abs(values), kind="stable")
    labels = [labels[index] for index in order]
    values = values[:, order]
    if len(order) <= max_columns:
        return labels, values
    top_count = max_columns - 1
    remaining_values = values[:, top_count:]
    labels = [*labels[:top_count], f"{remaining_values.shape[1]:,} other columns"]
    return labels, np.column_stack([values[:, :top_count], remaining_values.sum(axis=1)])


def _draw_bars(
    ax: Axes | None, labels: list[str], widths: np.ndarray, color: Any, sign: str
) -> Axes:
    ax = get_axes(ax, len(labels))
    bars = ax.barh(range(len(labels)), widths, color=color, height=0.7)
    # Round to three significant digits of the longest bar, about the precision of an estimate.
    decimals = 2 - int(np.floor(np.log10(np.abs(widths).max() or 1)))
    texts = [format_number(width, sign) if width else "0" for width in widths.round(decimals)]
    ax.bar_label(bars, texts, padding=3, fontsize="small")
    ax.use_sticky_edges = not sign
    ax.margins(x=0.25)
    ax.locator_params("x", nbins=5)
    set_row_labels(ax, labels)
    return ax
