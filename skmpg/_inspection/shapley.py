"""Shapley values of a game: exact where that is cheap, and otherwise by permutation sampling.

The game's rows are the rows to explain, followed by the background sorted by prediction.
A row's Shapley values are the weighted mean of its values against each single background row.
Every row is paired with the same background rows and the same permutations, so its result does not
depend on the other rows in the batch.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special
from sklearn.utils import gen_batches
from tqdm.auto import tqdm

from skmpg._base.arrays import mix_bits
from skmpg._inspection.game import Game

# With n_permutations="auto", each row gets about this many predictions, and a number of pairs
# within these bounds. The error is inversely proportional to the square root of that number.
_PREDICTIONS_PER_ROW = 4096
_MIN_PAIRS_PER_ROW = 32
_MAX_PAIRS_PER_ROW = 256
# With n_permutations="auto", the cost may grow by these factors to get exact values, or to use the
# full background, which leaves only the small error from sampling permutations.
_EXACT_COST_FACTOR = 4
_FULL_BACKGROUND_COST_FACTOR = 2
# Exact values keep the value of every coalition in memory, which limits the number of players.
_MAX_EXACT_PLAYERS = 20
_CONTROL_VARIATE_ROWS = 2048  # Background rows that give the control variate's reference value.


@dataclass(frozen=True)
class _SamplingPlan:
    """The background rows that each explained row is paired with. One element per pair."""

    background_indices: np.ndarray
    weight: np.ndarray
    permutation_seeds: np.ndarray


def compute_shapley_values(
    game: Game,
    predictions: np.ndarray,
    background_weight: np.ndarray,
    group_count: int,
    n_permutations: int | None,
    rng: np.random.Generator,
    verbose: int,
) -> np.ndarray:
    """Return Shapley values of shape (rows, players, targets).

    ``predictions`` has one row for each row of ``game``. ``group_count`` includes the column
    groups that are not players. ``n_permutations=None`` means "auto".
    """
    background_count = len(background_weight)
    row_count = len(predictions) - background_count
    pairs_per_row, is_exact, use_full_background = _choose_sampling(
        group_count, background_count, n_permutations
    )
    player_seeds = rng.integers(2**64, size=group_count, dtype=np.uint64)[game.players]
    seeds = rng.integers(2**64, size=max(pairs_per_row, background_count), dtype=np.uint64)

    def compute_values(rows: np.ndarray, plan: _SamplingPlan, verbose: int = 0) -> np.ndarray:
        player_count = len(game.players)
        plan_size = len(plan.background_indices)
        predictions_per_pair = 2**player_count if is_exact else 2 * player_count
        pairs_per_batch = max(game.batch_size // predictions_per_pair, 1)
        total = np.zeros((len(rows), player_count, predictions.shape[1]))
        with tqdm(total=len(rows), unit="row", disable=not verbose) as progress_bar:
            for batch in gen_batches(len(rows) * plan_size, pairs_per_batch):
                row_indices, plan_indices = np.divmod(np.arange(batch.start, batch.stop), plan_size)
                first_rows = rows[row_indices]
                second_rows = row_count + plan.background_indices[plan_indices]
                if is_exact:
                    values = _compute_exact_values(game, predictions, first_rows, second_rows)
                else:
                    pair_seeds = plan.permutation_seeds[plan_indices]
                    values = _estimate_by_permutation(
                        game, predictions, first_rows, second_rows, pair_seeds, player_seeds
                    )
                np.add.at(total, row_indices, values * plan.weight[plan_indices, None, None])
                progress_bar.update(batch.stop // plan_size - progress_bar.n)
        return total

    explained_rows = np.arange(row_count)
    background_indices = np.arange(background_count)
    if is_exact or use_full_background:
        repeat_count = 1 if is_exact else max(pairs_per_row // background_count, 1)
        pair_weight = np.tile(background_weight, repeat_count) / repeat_count
        plan = _SamplingPlan(np.tile(background_indices, repeat_count), pair_weight, seeds)
        return compute_values(explained_rows, plan, verbose)

    sample_indices, sample_weight = subsample_background(
        background_indices, background_weight, pairs_per_row, offset=rng.random()
    )
    plan = _SamplingPlan(sample_indices, sample_weight, seeds[sample_indices])
    values = compute_values(explained_rows, plan, verbose)

    # Control variate: the sampling error for the background row with the median prediction,
    # measured against a much larger sample. For an additive model, every row has this error.
    reference_count = max(_CONTROL_VARIATE_ROWS, pairs_per_row)
    reference_indices, reference_weight = subsample_background(
        background_indices, background_weight, reference_count, offset=0.5
    )
    union, inverse = np.unique(np.append(reference_indices, sample_indices), return_inverse=True)
    weight_difference = np.bincount(inverse, np.append(reference_weight, -sample_weight))
    correction_plan = _SamplingPlan(union, weight_difference, seeds[union])
    median_index = _find_quantile_indices(background_weight, np.array([0.5]))
    return values + compute_values(row_count + median_index, correction_plan)


def subsample_background(
    row_indices: np.ndarray, weight: np.ndarray, max_count: int, offset: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a weighted systematic sample of up to ``max_count`` of ``row_indices``, and weights.

    ``offset``, in [0, 1), shifts the sampling grid. Like ``weight``, the new weights sum to 1.
    """
    if len(row_indices) <= max_count:
        return row_indices, weight[row_indices]
    quantile_levels = (np.arange(max_count) + offset) / max_count
    draws = _find_quantile_indices(weight[row_indices], quantile_levels)
    unique_draws, draw_counts = np.unique(draws, return_counts=True)
    return row_indices[unique_draws], draw_counts / max_count


def _find_quantile_indices(weight: np.ndarray, quantile_levels: np.ndarray) -> np.ndarray:
    """Return the first index at which the cumulative ``weight`` exceeds each level in [0, 1)."""
    return np.searchsorted(np.cumsum(weight)[:-1], quantile_levels, side="right")


def _choose_sampling(
    group_count: int, background_count: int, n_permutations: int | None
) -> tuple[int, bool, bool]:
    """Return the pairs per row, whether values are exact, and whether to use all the background."""
    predictions_per_pair = 2 * max(group_count - 1, 1)
    if n_permutations is None:
        pair_budget = _PREDICTIONS_PER_ROW // predictions_per_pair
        pairs_per_row = int(np.clip(pair_budget, _MIN_PAIRS_PER_ROW, _MAX_PAIRS_PER_ROW))
        max_exact_predictions = _EXACT_COST_FACTOR * _PREDICTIONS_PER_ROW
        max_background_count = _FULL_BACKGROUND_COST_FACTOR * pairs_per_row
    else:
        pairs_per_row = (n_permutations + 1) // 2  # A pair uses a permutation and its reverse.
        max_exact_predictions = pairs_per_row * predictions_per_pair
        max_background_count = pairs_per_row
    is_exact = (
        1 < group_count <= _MAX_EXACT_PLAYERS
        and (2**group_count - 2) * background_count <= max_exact_predictions
    )
    return pairs_per_row, is_exact, background_count <= max_background_count


def _compute_exact_values(
    game: Game, predictions: np.ndarray, first_rows: np.ndarray, second_rows: np.ndarray
) -> np.ndarray:
    """Return Shapley values of shape (pairs, players, targets) by evaluating every coalition."""
    pair_count = len(first_rows)
    player_count = len(game.players)
    target_count = predictions.shape[1]
    # Coalition `i` contains the players whose bits are set in `i`.
    coalitions = ((np.arange(2**player_count)[:, None] >> np.arange(player_count)) & 1) > 0
    coalition_values = np.empty((pair_count, len(coalitions), target_count))
    coalition_values[:, 0] = predictions[second_rows]
    coalition_values[:, -1] = predictions[first_rows]
    # The empty and the grand coalition are the two rows themselves, and need no new prediction.
    proper_count = len(coalitions) - 2
    pair_indices, coalition_indices = np.divmod(np.arange(pair_count * proper_count), proper_count)
    coalition_indices += 1
    for start in range(0, len(pair_indices), game.batch_size):
        batch_pairs = pair_indices[start : start + game.batch_size]
        batch_coalitions = coalition_indices[start : start + game.batch_size]
        coalition_values[batch_pairs, batch_coalitions] = game.evaluate_coalitions(
            first_rows[batch_pairs], second_rows[batch_pairs], coalitions[batch_coalitions]
        )

    values = np.empty((pair_count, player_count, target_count))
    for player in range(player_count):
        without_player = np.flatnonzero(~coalitions[:, player])
        with_player = without_player + 2**player
        coalition_sizes = coalitions[without_player].sum(axis=1)
        shapley_weight = 1 / (player_count * special.comb(player_count - 1, coalition_sizes))
        contributions = coalition_values[:, with_player] - coalition_values[:, without_player]
        values[:, player] = shapley_weight @ contributions
    return values


def _estimate_by_permutation(
    game: Game,
    predictions: np.ndarray,
    first_rows: np.ndarray,
    second_rows: np.ndarray,
    pair_seeds: np.ndarray,
    player_seeds: np.ndarray,
) -> np.ndarray:
    """Estimate Shapley values of shape (pairs, players, targets) by antithetic sampling.

    Each pair averages the marginal contributions along one random permutation and its reverse,
    which is exact for interactions up to second order. Players equal in both rows are skipped.
    """
    player_differs = game.find_differences(first_rows, second_rows)
    # One element per step. A step adds one player to the coalition of one pair.
    pair_indices, player_indices = np.nonzero(player_differs)
    hashes = mix_bits(pair_seeds[pair_indices] ^ player_seeds[player_indices])
    player_indices = player_indices[np.lexsort((hashes, pair_indices))]
    step_ranks = np.arange(len(pair_indices)) - np.searchsorted(pair_indices, pair_indices)
    player_ranks = np.zeros(player_differs.shape, np.int32)
    player_ranks[pair_indices, player_indices] = step_ranks
    later_steps = np.flatnonzero(step_ranks > 0)

    values = np.zeros((*player_differs.shape, predictions.shape[1]))
    # Reversing a permutation is equivalent to swapping the rows and negating the contributions.
    directions = [(second_rows, first_rows, 0.5), (first_rows, second_rows, -0.5)]
    for start_rows, end_rows, weight in directions:
        value_before = predictions[start_rows[pair_indices]]
        value_after = predictions[end_rows[pair_indices]]
        for start in range(0, len(later_steps), game.batch_size):
            batch_steps = later_steps[start : start + game.batch_size]
            batch_pairs = pair_indices[batch_steps]
            coalitions = player_ranks[batch_pairs] < step_ranks[batch_steps, None]
            value_before[batch_steps] = game.evaluate_coalitions(
                end_rows[batch_pairs], start_rows[batch_pairs], coalitions
            )
        value_after[later_steps - 1] = value_before[later_steps]
        values[pair_indices, player_indices] += weight * (value_after - value_before)
    return values
