"""Decide which rows each member trains on, and which it validates on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit

from skmpg._base.validation import TrainingData, to_dense
from skmpg._fit.config import SMALL, FitConfig
from skmpg._fit.duplicates import assign_groups
from skmpg._fit.entities import find_entity_roles
from skmpg._fit.schema import compute_category_codes, get_baseline
from skmpg._model.encoder import PRIMARY_ENTITY
from skmpg._model.model import Model

Fold = tuple[np.ndarray, np.ndarray]

FOLD_COUNT = 10  # For cross-fitting. More make training rows more like new ones, and cost time.
_FALLBACK_COUNT = 2
_ENTITY_FRACTION = 0.25  # Of the entities, held out by each fallback member.
_VALIDATING_GROUPS = 0.3  # Of the groups that have both early and late rows.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class ValidationSplit:
    """Masks of shape (members, rows). A row of weight zero is in none of them."""

    is_train: np.ndarray
    is_validation: np.ndarray
    group: np.ndarray  # A code for each row, equal for rows that belong together.
    fold: np.ndarray  # For cross-fitting. It separates whatever the masks separate.
    is_fallback: np.ndarray  # (members,)
    entity_roles: np.ndarray  # (inputs,)
    time: np.ndarray | None = None  # Each row's position in time, if the latest are held out.
    is_independent: bool = True  # Whether each row was held out independently of the others.

    @property
    def has_validation(self) -> bool:
        return bool(self.is_validation[0].any())

    @cached_property
    def train_rows(self) -> np.ndarray:
        """The rows that at least one member trains on."""
        return np.flatnonzero(self.is_train.any(axis=0))

    def include_latest_rows(self, rows: np.ndarray) -> "ValidationSplit":
        """Return a temporal split's refit, which trains on ``rows`` from its first time on."""
        assert self.time is not None
        is_train = np.zeros_like(self.is_train)
        is_train[:, rows[self.time[rows] >= self.time[self.train_rows].min()]] = True
        fold = _assign_time_folds(self.time, is_train[0])
        return replace(self, is_train=is_train, is_validation=np.zeros_like(is_train), fold=fold)


def make_validation_split(
    data: TrainingData, config: FitConfig, previous: Model | None, reused: list[np.ndarray] | None
) -> ValidationSplit:
    """Split by ``X_val``, a fraction or a splitter. ``reused`` replaces a splitter's indices."""
    row_count = len(data.y)
    rows = data.trainable_rows
    fraction = config.validation_fraction
    is_split = fraction != 0 or (config.is_full_model and not config.settings.is_chunk)
    group = assign_groups(data) if is_split else np.arange(row_count)
    rng = np.random.default_rng(config.settings.seed)
    position = np.zeros(row_count)
    position[rows] = _draw_positions(group[rows], fraction or 1 / FOLD_COUNT, rng)
    fold = (position * FOLD_COUNT).astype(int)
    time = None

    uses_splitter = fraction is None and not data.validation_count
    if uses_splitter:
        folds, time = _run_splitter(data, config, group, rng)
        if reused and time is None:  # An unseeded splitter would give other rows each time.
            folds = [(np.setdiff1d(rows, validation), validation) for validation in reused]
    elif data.validation_count or not fraction:
        folds = [(rows, np.setdiff1d(np.flatnonzero(data.weight), rows))]
    else:
        unit = "sample" if data.groups is None else "group"
        folds = _make_interval_folds(rows, position[rows], fraction, config.member_count, unit)

    is_train, is_validation = np.zeros((2, config.member_count, row_count), bool)
    for member in range(config.member_count):
        train, validation = folds[member % len(folds)]
        is_train[member, train] = is_validation[member, validation] = True
    if time is not None:
        fold = _assign_time_folds(time, is_train[0])
    elif uses_splitter and len(folds) > 1:
        for index, (_, validation) in enumerate(folds):
            fold[validation] = index % FOLD_COUNT

    is_grouped = len(np.unique(group[rows])) < 0.9 * len(rows)
    split = ValidationSplit(
        is_train,
        is_validation,
        group,
        fold,
        is_fallback=np.zeros(config.member_count, bool),
        entity_roles=np.zeros(data.X.shape[1], np.int8),
        time=time,
        is_independent=not (is_grouped or uses_splitter),
    )
    return _add_fallback_members(split, data, config, previous)


def _draw_positions(group: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return a position in [0, 1) for each row's group, which appending rows does not change.

    Each run of ``1 / fraction`` groups is spread evenly, so the folds have equal sizes.
    """
    codes, distinct = pd.factorize(group)
    period = int(np.clip(round(1 / fraction), 2, 1000))
    run_count = -(-len(distinct) // period)
    order = rng.random((run_count, period)).argsort(axis=1)
    jitter = (0.5 + _GOLDEN_RATIO * np.arange(run_count)[:, None]) % 1
    if len(distinct) < period:  # Close the gaps, so that each fold gets a group of its own.
        order = order[:, : len(distinct)].argsort(axis=1)
        period = len(distinct)
    return ((order + jitter) / period).ravel()[codes]


def _make_interval_folds(
    rows: np.ndarray, position: np.ndarray, fraction: float, count: int, unit: str
) -> list[Fold]:
    """Hold out consecutive intervals of the positions, which wrap around at 1."""
    if np.ptp(position) == 0:
        raise ValueError(
            f"Cannot hold out validation rows from 1 {unit}. "
            "Pass more data, or set validation_split=0."
        )
    folds = []
    for index in range(count):
        distance = (position - index * fraction) % 1
        is_held_out = (distance < fraction) | (distance == distance.min())
        is_held_out &= distance < distance.max()
        folds.append((rows[~is_held_out], rows[is_held_out]))
    return folds


def _add_fallback_members(
    split: ValidationSplit, data: TrainingData, config: FitConfig, previous: Model | None
) -> ValidationSplit:
    """Let the last members validate on whole entities, if the data has an entity column."""
    settings = config.settings
    rows = data.trainable_rows
    is_random = bool(config.validation_fraction) and not data.validation_count
    if previous is not None:
        groups = previous.encoder.groups
        if groups is None:
            return split
        roles, baseline = groups.entity_role, groups.baseline
    else:
        is_eligible = is_random and config.is_full_model and settings.early_stopping
        has_spare_members = (
            settings.n_networks is None and config.member_count == SMALL.member_count
        )
        if not (is_eligible and has_spare_members and data.groups is None):
            return split
        roles = find_entity_roles(data)
        baseline = get_baseline(data)
    if not roles.any():
        return split

    is_fallback = np.arange(config.member_count) >= config.member_count - _FALLBACK_COUNT
    entities = compute_category_codes(data, np.flatnonzero(roles == PRIMARY_ENTITY), baseline)[rows]
    if is_random and np.ptp(entities) > 0:
        position = _draw_positions(entities, _ENTITY_FRACTION, np.random.default_rng(settings.seed))
        folds = _make_interval_folds(rows, position, _ENTITY_FRACTION, _FALLBACK_COUNT, "entity")
        for member, (train, validation) in zip(np.flatnonzero(is_fallback), folds, strict=True):
            split.is_train[member, train] = True
            split.is_validation[member, train] = False
            split.is_train[member, validation] = False
            split.is_validation[member, validation] = True
    return replace(split, is_fallback=is_fallback, entity_roles=roles)


def _assign_time_folds(time: np.ndarray, is_train: np.ndarray) -> np.ndarray:
    times = np.sort(time[is_train])
    return np.minimum(times.searchsorted(time) * FOLD_COUNT // len(times), FOLD_COUNT - 1)


def _run_splitter(
    data: TrainingData, config: FitConfig, group: np.ndarray, rng: np.random.Generator
) -> tuple[list[Fold], np.ndarray | None]:
    """Return the splitter's folds, and each row's time if they hold out the latest rows."""
    splitter = config.settings.validation_split
    order = np.arange(len(data.y))
    folds = _collect_folds(data, splitter, config.member_count, order)
    if len(folds) > 1 or folds[0][0].max() > folds[0][1].min():
        return [_keep_groups_together(fold, group) for fold in folds], None
    # The test_fold of a PredefinedSplit refers to the rows in input order.
    time = order if hasattr(splitter, "test_fold") else _find_time(data)
    train, validation = _collect_folds(data, splitter, 1, np.argsort(time, kind="stable"))[0]
    is_early = time[train] < time[validation].min()
    if is_early.any():  # Rows with equal timestamps are on the same side.
        validation = np.append(train[~is_early], validation)
        train = train[is_early]
    shared = rng.permutation(np.intersect1d(group[train], group[validation]))
    validating, training = np.split(shared, [int(np.ceil(_VALIDATING_GROUPS * len(shared)))])
    train = train[~np.isin(group[train], validating)]
    if not len(train):
        raise ValueError(
            "Cannot hold out validation rows from 1 group. Pass more groups, or groups=None."
        )
    return [(train, validation[~np.isin(group[validation], training)])], time


def _keep_groups_together(fold: Fold, group: np.ndarray) -> Fold:
    """Move each group to the side of its first row, unless that leaves a side empty."""
    rows = np.union1d(*fold)
    is_held_out = np.isin(group[rows], fold[1])
    return (rows[~is_held_out], rows[is_held_out]) if 0 < is_held_out.sum() < len(rows) else fold


def _collect_folds(data: TrainingData, splitter: Any, count: int, order: np.ndarray) -> list[Fold]:
    """Return the first ``count`` folds of a partition, or else the last fold."""
    row_count = len(data.y)
    listed_count = len(getattr(splitter, "test_fold", data.y))
    if listed_count != row_count:
        raise ValueError(
            f"validation_split lists {listed_count} rows, but fit got {row_count}. Inside "
            "cross-validation each fit sees only part of the rows: use a fraction, or a "
            "splitter that takes any number of rows."
        )
    y = data.y[:, 0] if data.is_target_1d else data.y
    groups = None if data.groups is None else data.groups[order]
    if isinstance(splitter, TimeSeriesSplit):
        # It would warn that it ignores the groups, which are separated afterwards.
        groups = None
        order = order[data.weight[order] > 0]
    first: list[Fold] = []
    last: list[Fold] = []
    validation_counts = np.zeros(row_count, int)
    for indices in splitter.split(data.X[order], y[order], groups):
        try:
            train, validation = (order[part] for part in indices)
        except IndexError as error:
            raise ValueError(
                f"validation_split gave rows that are not among the {row_count} of this fit."
            ) from error
        validation_counts[validation] += 1
        last = [(train[data.weight[train] > 0], validation[data.weight[validation] > 0])]
        first += last[: count - len(first)]
    folds = first if (validation_counts == 1).all() else last
    is_valid = all(
        len(train) and len(validation) and not np.isin(validation, train).any()
        for train, validation in folds
    )
    if not folds or not is_valid:
        raise ValueError(
            "validation_split must give training and validation rows of positive "
            f"weight that do not overlap, but {splitter!r} does not."
        )
    return folds


def _find_time(data: TrainingData) -> np.ndarray:
    """Return the timestamp column, or the row indices if the rows are already in order."""
    inputs = {column.name: column.value for column in data.columns if column.value is not None}
    values = {name: to_dense(data.X[:, [index]])[:, 0] for name, index in inputs.items()}
    signs = {name: np.sign(np.diff(column)) for name, column in values.items()}
    dates = [
        column.name
        for column in data.columns
        if column.column_type == "time" and column.name in inputs
    ]
    ascending = {name for name, sign in signs.items() if sign.min() >= 0 < sign.max()}
    if ascending.difference(dates):
        # If a numeric column is sorted, unordered dates are attributes, such as birth dates.
        dates = [name for name in dates if 2 * abs(signs[name].sum()) > abs(signs[name]).sum()]
    dates = [name for name in dates if name in ascending][:1] or dates
    if len(dates) > 1:
        raise ValueError(
            f"validation_split is temporal, and the time column could be any of {dates}. "
            "Sort the rows by the intended column."
        )
    return values[dates[0]] if dates else np.arange(len(data.y))
