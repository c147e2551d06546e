"""Attribute each prediction to the input columns."""

import reprlib
from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skmpg._base.parameters import check_seed
from skmpg._base.row_warnings import suppress_row_warnings
from skmpg._base.validation import check_weight
from skmpg._base.wrappers import get_target_names
from skmpg._inspection.containers import RowContainer, as_row_container
from skmpg._inspection.game import make_game, predict_targets
from skmpg._inspection.shapley import compute_shapley_values, subsample_background
from skmpg._preprocessing.records import convert_records

# A larger background is subsampled to this many rows, for which the standard error of a mean is
# below 1% of the standard deviation. The base value still uses the full background.
_MAX_BACKGROUND_ROWS = 2**14

ColumnGroups: TypeAlias = Mapping[Any, Iterable[Hashable]] | None


def explain(
    estimator: Any,
    X: Any,
    background: Any = None,
    *,
    background_weight: ArrayLike | None = None,
    column_groups: ColumnGroups = None,
    n_permutations: int | Literal["auto"] = "auto",
    random_state: int | np.random.RandomState | np.random.Generator | None = 0,
    verbose: int = 0,
) -> pd.DataFrame:
    """Decompose each prediction into a base value and a Shapley value for each column.

    A column's Shapley value is the change in the prediction when its value replaces that of
    a background row, averaged over all permutations of the columns. Shapley values are exact
    for few columns and a small background, and estimated otherwise. For a fixed ``background``
    and ``random_state``, a row gets the same result alone and in a batch, up to rounding.

    Parameters
    ----------
    estimator : estimator
        Any fitted regressor, alone or inside any nesting of ``Pipeline``, search and
        ``TransformedTargetRegressor``.
    X : DataFrame, list of dicts, array or sparse matrix of shape (n_samples, n_features)
        The rows to explain, in the format that ``estimator.predict`` accepts.
    background : same type as ``X``, default=None
        The reference rows, usually the training data. If None, ``X`` is used.
    background_weight : array-like of shape (n_background,), default=None
        The weight of each background row, such as its exposure.
    column_groups : dict, default=None
        For example ``{"location": ["lat", "lon"]}``. The columns of a group are replaced
        together, and get one Shapley value under the group's name, at the index of whichever
        comes first in ``X``.
    n_permutations : int or "auto", default="auto"
        The number of column permutations to sample for each row. Four times as many about
        halve the error, and a large enough number gives exact values for up to 20 columns.
        ``"auto"`` ranges from 64 for many columns to about 1,000 for few.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the sampling. NumPy's global generator is never used.
    verbose : int, default=0
        1 shows a progress bar.

    Returns
    -------
    DataFrame of shape (n_samples, n_features + 1)
        Has the index and the columns of ``X``, followed by ``"base_value"``, the mean prediction
        for the background. Each row sums to its prediction, in the target's units. For multiple
        targets the columns are a ``MultiIndex``, and ``result[name]`` is the DataFrame of one
        target. Targets are named by index unless the regressor has ``target_names_in_``.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> X = pd.DataFrame({"rooms": [1, 2, 3, 6], "age": [10, 30, 0, 40]})
    >>> model = LinearRegression().fit(X, 100 + 50 * X["rooms"] - X["age"])
    >>> explain(model, X.head(2), background=X).round(6)
       rooms   age  base_value
    0 -100.0  10.0       230.0
    1  -50.0 -10.0       230.0
    """
    if not hasattr(estimator, "predict"):
        raise TypeError(
            "Expected a fitted regressor, alone or inside a Pipeline, a search with refit=True "
            f"or a TransformedTargetRegressor; got a {type(estimator).__name__} with no predict."
        )
    permutation_count = _check_n_permutations(n_permutations)
    rng = np.random.default_rng(check_seed(random_state))
    rows = as_row_container(convert_records(X, estimator))
    background_rows, weight = _check_background(
        rows, convert_records(background, estimator), background_weight
    )
    group_names, group_indices = group_columns(rows.column_names, column_groups)

    predictions = _predict_finite(estimator, rows, "X")
    if background_rows is rows:
        background_predictions = predictions
    else:
        background_predictions = _predict_finite(estimator, background_rows, "background")
    base_values = weight @ background_predictions
    target_count = len(base_values)
    # Sorting stratifies the systematic sample by prediction.
    order = np.argsort(background_predictions[:, 0], kind="stable")
    sample_indices, weight = subsample_background(order, weight, _MAX_BACKGROUND_ROWS, rng.random())

    values = np.zeros((len(predictions), len(group_names), target_count))
    # The real rows have already emitted their warnings. Synthetic rows would repeat them, or emit
    # spurious ones.
    with suppress_row_warnings():
        game_rows = rows.concatenate(background_rows.take_rows(sample_indices))
        game = make_game(estimator, game_rows, group_indices)
        if len(game.players):
            game_predictions = np.vstack([predictions, background_predictions[sample_indices]])
            player_values = compute_shapley_values(
                game, game_predictions, weight, len(group_names), permutation_count, rng, verbose
            )
            values[:, game.players] = _distribute_residual(player_values, predictions - base_values)

    row_index = X.index if isinstance(X, pd.DataFrame) else None
    frames = {
        target_name: _build_frame(values[:, :, index], base_values[index], group_names, row_index)
        for index, target_name in enumerate(get_target_names(target_count, estimator=estimator))
    }
    if target_count == 1:
        return frames.popitem()[1]
    return pd.concat(frames, axis=1, names=["target", "column"])


def group_columns(
    column_names: list[Hashable], column_groups: ColumnGroups
) -> tuple[list[Hashable], np.ndarray]:
    """Return the group names and each column's group index. An ungrouped column is a group."""
    if column_groups is None:
        column_groups = {}
    if not isinstance(column_groups, Mapping):
        raise TypeError(f"column_groups must be a dict of lists of columns; got {column_groups!r}.")
    group_by_column: dict[Hashable, Hashable] = {}
    for group_name, declared in column_groups.items():
        members: list[Any] = list(declared) if pd.api.types.is_list_like(declared) else [declared]
        if not members or not set(members) <= set(column_names) - group_by_column.keys():
            raise ValueError(
                f"column_groups[{group_name!r}] must list columns of X that are in no other group; "
                f"got {members}. X has {reprlib.repr(column_names)}."
            )
        group_by_column |= dict.fromkeys(members, group_name)
    for group_name in column_groups:
        if group_name in column_names and group_name not in group_by_column:
            raise ValueError(
                f"The column_groups key {group_name!r} is also the name of an ungrouped column "
                "of X. Rename the group."
            )
    index_by_group: dict[Hashable, int] = {}
    group_indices = []
    for column_name in column_names:
        group_name = group_by_column.get(column_name, column_name)
        group_indices.append(index_by_group.setdefault(group_name, len(index_by_group)))
    return list(index_by_group), np.array(group_indices)


def _check_n_permutations(n_permutations: Any) -> int | None:
    if isinstance(n_permutations, str) and n_permutations == "auto":
        return None
    if not isinstance(n_permutations, Integral) or int(n_permutations) < 2:
        raise ValueError(
            f"n_permutations must be 'auto' or an integer >= 2; got {n_permutations!r}."
        )
    return int(n_permutations)


def _check_background(
    rows: RowContainer, background: Any, weight: Any
) -> tuple[RowContainer, np.ndarray]:
    """Return the background rows with nonzero weight, and their weights normalized to sum to 1."""
    if background is None and rows.row_count == 1:
        raise ValueError(
            "background is required if X has only one row. Pass the training rows, or other "
            "representative rows."
        )
    background_rows = rows if background is None else as_row_container(background, "background")
    if background_rows.container_type != rows.container_type:
        raise TypeError(
            "X and background must have the same container type; got "
            f"{type(rows.data)} and {type(background_rows.data)}."
        )
    if background_rows.column_names != rows.column_names:
        background_rows = background_rows.align_columns(rows.column_names)
    weight = check_weight(weight, background_rows.row_count, "background_weight")
    if not weight.all():
        background_rows = background_rows.take_rows(np.flatnonzero(weight))
        weight = weight[weight > 0]
    return background_rows, weight / weight.sum()


def _predict_finite(estimator: Any, rows: RowContainer, input_name: str) -> np.ndarray:
    """Return predictions of shape (rows, targets), or raise if any is not finite."""
    predictions = predict_targets(estimator, rows.data)
    if invalid_count := (~np.isfinite(predictions)).any(axis=1).sum():
        raise ValueError(
            f"The model predicts NaN or infinity for {invalid_count} rows of {input_name}."
        )
    return predictions


def _distribute_residual(values: np.ndarray, expected_sum: np.ndarray) -> np.ndarray:
    """Make ``values`` sum to ``expected_sum``, which a subsampled background misses slightly.

    The correction is proportional to ``abs(values)``, so a column without effect stays at zero.
    """
    magnitudes = np.abs(values)
    magnitudes += ~magnitudes.any(axis=1, keepdims=True)  # Uniform if all values are zero.
    residual = expected_sum - values.sum(axis=1)
    return values + magnitudes / magnitudes.sum(axis=1, keepdims=True) * residual[:, None]


def _build_frame(
    values: np.ndarray, base_value: float, group_names: list[Hashable], row_index: Any
) -> pd.DataFrame:
    base_name = "base_value"
    while base_name in group_names:
        base_name += "_"
    data = np.insert(values, len(group_names), base_value, axis=1)
    return pd.DataFrame(data, index=row_index, columns=[*group_names, base_name])
