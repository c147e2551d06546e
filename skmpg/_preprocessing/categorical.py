"""One-hot encoding of a categorical feature."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.stats import ttest_ind_from_stats

from skmpg._base.schema import Column
from skmpg._preprocessing.blocks import Block, encode_one_hot
from skmpg._preprocessing.column_data import ColumnData
from skmpg._preprocessing.normalization import MISSING_CATEGORY, sort_by_count, to_category

RARE_CATEGORY = "(rare)"
_BOOLEAN_ORDER = [to_category("False"), to_category("True")]
_MAX_CATEGORIES = 1_000_000
# Rare categories are never pooled in a column of up to this many categories.
_MAX_LOW_CARDINALITY = 20
# In dense output each category costs a full column, so it must be among the most frequent and
# have enough rows to learn from.
_MAX_DENSE_CATEGORIES = 100
_MIN_ROWS_PER_CATEGORY = 5
# The high-cardinality columns of one step share this many dense elements (120 MB), or this many
# outputs if that is more, so that memory is linear in the rows. Each gets a minimum width.
_DENSE_ELEMENT_BUDGET = 15_000_000
_DENSE_WIDTH_BUDGET = 300
_MIN_DENSE_WIDTH = 10

# The probability that inconsistent spelling alone splits any category of a column. A false split
# costs little accuracy, but a cleaned and a raw copy of the data would give different models.
_FALSE_SPLIT_RATE = 1e-3
_MIN_ROWS_PER_VARIANT = 3  # Fewer rows give no usable variance for the t-test.


def _find_variants(data: ColumnData, y: Any) -> dict[str, list[str]]:
    """Return the spellings to encode separately, by normalized category, most frequent first.

    A categorical dtype keeps all spellings separate. Otherwise a spelling is separate if a t-test
    finds that its ``y`` differs from that of the most frequent spelling.
    """
    if len(set(data.categories)) == len(data.categories):
        return {}
    duplicated = {category for category, count in Counter(data.categories).items() if count > 1}
    spellings = np.array([text or MISSING_CATEGORY for text in data.texts], dtype=object)
    spelling_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for category, spelling, count in zip(data.categories, spellings, data.counts, strict=True):
        if category in duplicated and count:
            spelling_counts[category][spelling] += count
    candidates = {
        category: list(sort_by_count(counts))
        for category, counts in spelling_counts.items()
        if len(counts) > 1
    }
    if data.has_categorical_dtype or not candidates:
        return candidates
    if y is None or (targets := np.asarray(y)).dtype.kind not in "biuf":
        return {}

    # Ranks make the test invariant to any increasing transform of the target.
    ranks = pd.DataFrame(targets.reshape(len(data), -1)).rank(pct=True).fillna(0.5)
    by_spelling = ranks.groupby(spellings[data.codes], sort=False)
    statistics = by_spelling.mean(), by_spelling.std().clip(lower=1e-6), by_spelling.count()
    comparisons = [
        (category, main_spelling, spelling)
        for category, (main_spelling, *other_spellings) in candidates.items()
        for spelling in other_spellings
    ]
    _, main_spellings, other_spellings = map(list, zip(*comparisons, strict=True))
    main_statistics = [statistic.loc[main_spellings].to_numpy() for statistic in statistics]
    means, stds, row_counts = (
        statistic.loc[other_spellings].to_numpy() for statistic in statistics
    )
    with np.errstate(invalid="ignore"):  # Two spellings of one row each give NaN.
        p_values = ttest_ind_from_stats(*main_statistics, means, stds, row_counts).pvalue
    is_significant = p_values < _FALSE_SPLIT_RATE / p_values.size  # (comparisons, targets)
    is_variant = (is_significant & (row_counts >= _MIN_ROWS_PER_VARIANT)).any(axis=1)
    variants: dict[str, list[str]] = {}
    for category, main_spelling, spelling in compress(comparisons, is_variant):
        variants.setdefault(category, [main_spelling]).append(spelling)
    return variants


def get_max_dense_width(columns: list[ColumnData]) -> int:
    """Return the maximum number of dense outputs for each high-cardinality column."""
    high_cardinality_count = sum(len(data.counts) > _MAX_LOW_CARDINALITY for data in columns)
    total_width = max(_DENSE_ELEMENT_BUDGET // len(columns[0]), _DENSE_WIDTH_BUDGET)
    return max(total_width // max(high_cardinality_count, 1), _MIN_DENSE_WIDTH)


@dataclass(frozen=True)
class CategoricalEncoding:
    """The fitted encoding of one categorical feature."""

    categories: list[str]
    has_rare_categories: bool  # If so, unseen categories are expected, and raise no warning.
    missing_fraction: float
    variants: dict[str, list[str]] = field(default_factory=dict)  # See `_find_variants`.
    # If `max_width` left frequent categories without an output, one more output holds the
    # frequency rank of each category, from 0 to 1. Trees can still separate them by it.
    ranks: dict[str, float] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # Lowest first, if the dtype is ordered.

    @classmethod
    def fit(cls, data: ColumnData, y: Any, max_width: int | None) -> Self:
        """Keep all categories, or pool the rare ones if ``max_width`` is set."""
        variants = _find_variants(data, y)
        counts = _count_categories(data, variants)
        min_count = min(counts.values())
        is_high_cardinality = len(counts) > _MAX_LOW_CARDINALITY
        has_long_tail = is_high_cardinality and (
            min_count < _MIN_ROWS_PER_CATEGORY or len(counts) > _MAX_DENSE_CATEGORIES
        )
        categories = sorted(counts)
        ranks = {}
        if max_width is not None and is_high_cardinality:
            frequent = [
                category
                for category, count in sort_by_count(counts).items()
                if count >= _MIN_ROWS_PER_CATEGORY
            ]
            categories = frequent[:_MAX_DENSE_CATEGORIES]
            if len(categories) >= max_width:
                categories = categories[: max_width - 2]  # The pool and the rank need an output.
                ranks = {category: rank / len(frequent) for rank, category in enumerate(frequent)}
            categories.sort()
            if len(categories) < len(counts):
                categories.append(RARE_CATEGORY)
        elif len(categories) > _MAX_CATEGORIES:
            categories = sorted(sort_by_count(counts, _MAX_CATEGORIES))
        return cls(
            categories,
            has_rare_categories=has_long_tail or min_count == 1,
            missing_fraction=counts[MISSING_CATEGORY] / len(data),
            variants=variants,
            ranks=ranks,
            order=_get_declared_order(data, variants),
        )

    def extend(self, data: ColumnData, max_width: int | None) -> Self:
        """Return a copy with the unseen categories of ``data`` appended, up to the width limit."""
        counts = _count_categories(data, self.variants)
        unseen = [category for category in sort_by_count(counts) if category not in self.positions]
        added = unseen
        width_limit = _MAX_CATEGORIES
        is_high_cardinality = self.is_pooled or self.width + len(unseen) > _MAX_LOW_CARDINALITY
        if max_width is not None and is_high_cardinality:
            added = [category for category in unseen if counts[category] >= _MIN_ROWS_PER_CATEGORY]
            width_limit = min(_MAX_DENSE_CATEGORIES + self.is_pooled, max_width)
        added = sorted(added[: max(width_limit - self.width, 0)])
        order = _get_declared_order(data, self.variants)
        return replace(
            self,
            categories=self.categories + added,
            has_rare_categories=self.has_rare_categories or len(added) < len(unseen),
            order=order if self.order and set(order) >= set(self.order) else self.order,
        )

    @cached_property
    def positions(self) -> dict[str, int]:
        """The index of each category's output."""
        return {category: index for index, category in enumerate(self.categories)}

    @property
    def is_pooled(self) -> bool:
        return RARE_CATEGORY in self.positions

    @property
    def width(self) -> int:
        return len(self.positions) + bool(self.ranks)

    def get_feature_names(self, column_name: str) -> list[str]:
        suffixes = [*self.positions, "rank"] if self.ranks else list(self.positions)
        return [f"{column_name}_{suffix}" for suffix in suffixes]

    def describe(self) -> str:
        if self.is_pooled:
            return f"{len(self.positions) - 1:,} levels and a pool of rare ones"
        return f"{len(self.positions):,} levels"

    def make_schema(self, name: str, start: int) -> Column:
        """Return the roles of the outputs, the first of which has the index ``start``."""
        one_hot, rank_outputs = np.split(start + np.arange(self.width), [len(self.positions)])
        order = self.order
        if not order and self.positions.keys() <= {*_BOOLEAN_ORDER, MISSING_CATEGORY}:
            order = _BOOLEAN_ORDER
        ranks = None
        if order:
            rank_of = {category: rank for rank, category in enumerate(order)}
            ranks = np.array([rank_of.get(category, np.nan) for category in self.positions], float)
        return Column(name, "categorical", parts=rank_outputs, categories=one_hot, ranks=ranks)

    def encode(self, data: ColumnData) -> Iterator[Block]:
        categories = get_categories(data, self.variants)
        rare_index = self.positions.get(RARE_CATEGORY, -1)
        unique_indices = np.array([self.positions.get(name, rare_index) for name in categories])
        indices = unique_indices[data.codes]
        is_float = data.type_code == "f"
        if is_float and any(2**53 <= abs(value) < 2**64 for value in data.unique_values[:-1]):
            data.warn("holds ids as floats, which lose digits. Load it as strings or as 'Int64'.")
        data.missing_mask = np.array([name == MISSING_CATEGORY for name in categories])[data.codes]
        if not self.has_rare_categories and indices.min() < 0:
            is_empty = len(data) > 1 and data.missing_mask.all()  # This has its own warning.
            if not is_empty:
                unseen = sorted(data.texts[code] for code in np.unique(data.codes[indices < 0]))
                examples = [text or MISSING_CATEGORY for text in unseen[:5]]
                data.warn(
                    f"has unseen categories: {examples}. These rows are predicted as having none "
                    "of the categories seen in fit."
                )
        yield encode_one_hot(indices, len(self.positions))
        if self.ranks:
            yield np.array([self.ranks.get(name, 1.0) for name in categories])[data.codes, None]


def _count_categories(data: ColumnData, variants: dict[str, list[str]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for category, count in zip(get_categories(data, variants), data.counts.tolist(), strict=True):
        counts[category] = counts.get(category, 0) + count
    return +counts  # This drops MISSING_CATEGORY if its count is zero.


def _get_declared_order(data: ColumnData, variants: dict[str, list[str]]) -> list[str]:
    declared = ColumnData(data.name, np.array(data.declared_order, dtype=object))
    return [name for name in get_categories(declared, variants) if name != MISSING_CATEGORY]


def get_categories(data: ColumnData, variants: dict[str, list[str]]) -> list[str]:
    """Return the category of each unique value.

    If a category is split into ``variants``, any other spelling maps to the most frequent variant.
    """
    if not variants:
        return data.categories
    categories = []
    for category, text in zip(data.categories, data.texts, strict=True):
        if spellings := variants.get(category):
            spelling = text or MISSING_CATEGORY
            category = spelling if spelling in spellings else spellings[0]
        categories.append(category)
    return categories
