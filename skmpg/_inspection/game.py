"""The model as a cooperative game whose players are the input columns, or groups of them.

For a pair of rows, the value of a coalition is the prediction for the synthetic row that takes
the coalition's columns from the first row and all other columns from the second.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from skmpg._base.wrappers import is_library_class, unwrap_estimator
from skmpg._inspection.containers import RowContainer, as_row_container
from skmpg._preprocessing.tracing import get_input_names, trace_outputs
from skmpg._preprocessing.transform import apply_steps
from skmpg.regressor import KerasMPGRegressor

# Input elements per call of `predict`: enough to amortize its overhead, in a few MB.
_BATCH_ELEMENTS = 2**18
# Synthetic rows on which the game on transformed data must match the full estimator.
_VERIFICATION_ROWS = 64


@dataclass(frozen=True)
class Game:
    rows: RowContainer
    column_players: np.ndarray  # For each column of `rows`, its index into `players`.
    players: np.ndarray  # Indices of the column groups that can affect a prediction.
    predict: Callable[[Any], np.ndarray]

    @cached_property
    def batch_size(self) -> int:
        row_size = max(self.rows.values_per_row, len(self.players), 16)
        return max(_BATCH_ELEMENTS // row_size, 1)

    @cached_property
    def _column_player_matrix(self) -> sparse.csr_array:
        return sparse.eye_array(len(self.players), format="csr", dtype=bool)[self.column_players]

    def find_differences(self, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
        """Return a (pairs, players) mask of the players that differ within each pair of rows."""
        column_differs = sparse.csr_array(self.rows.find_differences(first_rows, second_rows))
        return (column_differs @ self._column_player_matrix).toarray()

    def evaluate_coalitions(
        self, first_rows: np.ndarray, second_rows: np.ndarray, coalitions: np.ndarray
    ) -> np.ndarray:
        """Return the (pairs, targets) values of ``coalitions``, a (pairs, players) mask."""
        X = self.rows.mix_rows(first_rows, second_rows, coalitions, self.column_players)
        predictions = self.predict(X)
        if not np.isfinite(predictions).all():
            raise ValueError(
                "The model predicts NaN or infinity for some combinations of a row of X with a "
                "background row, so the Shapley values are undefined. Put dependent columns in "
                "column_groups, or check for a target transform whose inverse can be undefined."
            )
        return predictions


def predict_targets(
    regressor: Any, X: Any, steps: Sequence[Any] = (), target_transformers: Sequence[Any] = ()
) -> np.ndarray:
    """Return predictions of shape (rows, targets)."""
    predictions = np.asarray(regressor.predict(apply_steps(list(steps), X)), float)
    predictions = predictions.reshape(X.shape[0], -1)
    for transformer in target_transformers:
        predictions = np.asarray(transformer.inverse_transform(predictions))
    return predictions


def make_game(estimator: Any, rows: RowContainer, group_indices: np.ndarray) -> Game:
    """Return the cheapest game that reproduces the predictions of ``estimator``.

    ``group_indices`` has a zero-based index for each column, and each group is one player. Leading
    pipeline steps that do not combine groups run once on ``rows``, not on every synthetic row.
    """
    full_game = _build_game(rows, group_indices, partial(predict_targets, estimator), estimator)
    composition = unwrap_estimator(estimator)
    wrappers, steps, regressor = composition
    if not (wrappers and len(full_game.players) and all(map(is_library_class, wrappers))):
        return full_game

    input_names = get_input_names(*steps, regressor)
    group_by_name = dict(zip(rows.column_names, group_indices, strict=True))
    input_groups = group_indices
    if set(input_names) <= group_by_name.keys():
        input_groups = np.array([group_by_name[name] for name in input_names])

    for step_count in range(len(steps), 0, -1):
        leading_steps, remaining_steps = steps[:step_count], steps[step_count:]
        output_names = get_input_names([*steps, regressor][step_count])
        sources = trace_outputs(leading_steps, output_names)
        if len(input_groups) != len(input_names) or not sources:
            break
        source_groups = [
            {input_groups[index] for index in source.dependencies} for source in sources
        ]
        if any(len(groups) != 1 for groups in source_groups):
            continue
        transformed = as_row_container(apply_steps(leading_steps, rows.data))
        output_count = transformed.data.shape[1]
        if sum(len(source.outputs) for source in sources) != output_count:
            continue
        output_groups = np.zeros(output_count, int)
        for source, groups in zip(sources, source_groups, strict=True):
            output_groups[source.outputs] = groups.pop()
        predict = partial(
            predict_targets,
            regressor,
            steps=remaining_steps,
            target_transformers=composition.target_transformers,
        )
        next_estimator = None if remaining_steps else regressor
        fast_game = _build_game(transformed, output_groups, predict, next_estimator)
        is_equivalent = _are_equivalent(full_game, fast_game, group_indices.max() + 1)
        return fast_game if is_equivalent else full_game
    return full_game


def _build_game(
    rows: RowContainer,
    group_indices: np.ndarray,
    predict: Callable[..., np.ndarray],
    estimator: Any,
) -> Game:
    """Return a game whose players are the groups with a non-constant, used column.

    ``estimator`` receives ``rows`` directly, or is None. Only a ``KerasMPGRegressor`` reports
    which columns it does not use.
    """
    row_indices = np.arange(rows.row_count)
    differs_from_first_row = rows.find_differences(row_indices, np.zeros_like(row_indices))
    is_active = np.asarray(differs_from_first_row.sum(axis=0)).ravel() > 0
    if type(estimator) is KerasMPGRegressor:
        is_active &= estimator._get_fit_state().predictor.is_used
    players = np.unique(group_indices[is_active])
    # An inactive column can come from either row, so it is assigned to player 0.
    column_players = np.where(is_active, np.searchsorted(players, group_indices), 0)
    return Game(rows, column_players, players, predict)


def _are_equivalent(full_game: Game, fast_game: Game, group_count: int) -> bool:
    """Compare random coalitions, to detect a step whose output depends on the rest of the batch."""
    if not len(fast_game.players):
        return False
    rng = np.random.default_rng(0)
    first_rows, second_rows = rng.integers(full_game.rows.row_count, size=(2, _VERIFICATION_ROWS))
    coalitions = rng.random((_VERIFICATION_ROWS, group_count)) < 0.5
    expected, actual = (
        game.evaluate_coalitions(first_rows, second_rows, coalitions[:, game.players])
        for game in (full_game, fast_game)
    )
    return np.allclose(actual, expected, rtol=1e-12, atol=1e-5 * np.ptp(expected, axis=0))
