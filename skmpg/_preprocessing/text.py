"""Encoding of a text column as one-hot categories and TF-IDF word weights, or as tags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from skmpg._base.schema import Column
from skmpg._preprocessing.blocks import Block, SparseBlock
from skmpg._preprocessing.categorical import CategoricalEncoding
from skmpg._preprocessing.column_data import ColumnData, cache_per_column
from skmpg._preprocessing.normalization import MISSING_TOKENS

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese, Chinese, Korean and emoji. Spaces do not separate
# their words, so each character and each character bigram counts as a word.
_UNSPACED = (
    r"\u0e00-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
    r"\U0001f300-\U0001faff\U00020000-\U0002ffff"
)
# Python's \w excludes the vowel marks of Hebrew, Arabic and the Indic scripts.
_MARKS = r"\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff"
_TOKEN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_MARKS}]|(?<=\d)\.(?=\d))+)")
_ASCII_TOKEN = re.compile(r"[a-z0-9]+(?:(?<=\d)\.\d[a-z0-9]*)*")
_SUBWORD = re.compile(r"[\d.]+|[^\d.]+")

_MIN_ROWS_PER_WORD = 2  # A word in only one row cannot generalize, and may be private data.
_MAX_WORDS = 100_000
_MAX_DENSE_WORDS = 200
# Whole values are also categories if at least this fraction of rows duplicates another row's value.
_MIN_DUPLICATE_FRACTION = 0.05

DELIMITERS = ";|,"
TAG_PADDING = " []{}'\""  # These surround the items of a list that pandas saved as a string.
# In a column of tags, a tag occurs in at least this many unique values on average. The segments
# of sentences, titles and addresses seldom repeat.
_MIN_VALUES_PER_TAG = 3
# If this fraction of values has the same number of segments, they are fields, as in "Last, First".
_MAX_EQUAL_LENGTH_FRACTION = 0.9
_SAMPLE_SIZE = 2000


def _split_tags(text: str, delimiter: str) -> list[str]:
    if (text := text.casefold()) in MISSING_TOKENS:
        return []
    return [tag for part in text.split(delimiter) if (tag := part.strip(TAG_PADDING))]


@cache_per_column
def find_delimiter(data: ColumnData) -> str | None:
    """Return the delimiter if the column holds lists of tags, such as ``wifi;pool``."""
    texts = data.sample_texts(_SAMPLE_SIZE)
    joined = "".join(texts)
    for delimiter in sorted(filter(joined.count, DELIMITERS), key=joined.count, reverse=True):
        tag_lists = [_split_tags(text, delimiter) for text in texts]
        tags = [tag for tag_list in tag_lists for tag in tag_list]
        length_counts = np.bincount(list(map(len, tag_lists)))
        has_variable_length = length_counts.max() < _MAX_EQUAL_LENGTH_FRACTION * len(tag_lists)
        if has_variable_length and len(tags) >= _MIN_VALUES_PER_TAG * len(set(tags)) > 0:
            return delimiter
    return None


def _split_words(text: str) -> list[str]:
    """Split normalized ``text`` into words. ``190Nm`` gives ``190nm``, ``190`` and ``nm``."""
    if (text := text.casefold()) in MISSING_TOKENS:
        return []
    if text.isascii():
        words = _ASCII_TOKEN.findall(text)
        ngrams = []
    else:
        tokens = _TOKEN.findall(text)
        words = [word for _, word in tokens if word]
        ngrams = [
            unspaced[start : start + length]
            for unspaced, _ in tokens
            for length in (1, 2)
            for start in range(len(unspaced) - length + 1)
        ]
    splits = (_SUBWORD.findall(word) for word in words if not word.isalpha())
    subwords = [subword for split in splits if len(split) > 1 for subword in split]
    return words + ngrams + subwords


def has_several_words(text: str) -> bool:
    """Return whether ``text`` is a phrase, rather than one word or a code such as ``shop 12``."""
    if sum(any(map(str.isalpha, segment)) for segment in text.split()) > 1:
        return True
    word_count = sum(
        len(unspaced) // 2 + (len(word) > 1 and word.isalpha())
        for unspaced, word in _TOKEN.findall(text)
    )
    return word_count > 1


@dataclass(frozen=True)
class TextEncoding:
    """The fitted encoding of one text column."""

    categories: CategoricalEncoding | None
    words: list[str]
    weights: np.ndarray  # The inverse document frequency of each word.
    missing_fraction: float
    delimiter: str | None = None  # If set, the words are tags, and each output is 0 or 1.

    @classmethod
    def fit(cls, data: ColumnData, y: Any, max_width: int | None) -> Self:
        max_words = _MAX_WORDS if max_width is None else min(_MAX_DENSE_WORDS, max_width // 2)
        delimiter = find_delimiter(data)
        words, row_counts = _build_vocabulary(data, delimiter, max_words)
        missing_count = data.counts[_find_missing_values(data)].sum()
        non_null_count = len(data) - data.counts[-1]
        duplicate_fraction = (data.counts[:-1] - 1).sum() / max(non_null_count, 1)
        categories = None
        if (duplicate_fraction >= _MIN_DUPLICATE_FRACTION and not delimiter) or not words:
            categories = CategoricalEncoding.fit(data, y, max_width and max_width - len(words))
        if delimiter:
            weights = np.ones(len(words))
        else:
            weights = 1 + np.log((1 + len(data)) / (1 + row_counts))
        return cls(categories, words, weights, float(missing_count / len(data)), delimiter)

    def extend(self, data: ColumnData, max_width: int | None) -> Self:
        """Return a copy with the unseen categories of ``data`` appended. The words are fixed."""
        if not self.categories:
            return self
        remaining_width = max_width and max_width - len(self.positions)
        return replace(self, categories=self.categories.extend(data, remaining_width))

    @cached_property
    def positions(self) -> dict[str, int]:
        """The index of each word among the word outputs."""
        return {word: index for index, word in enumerate(self.words)}

    @property
    def width(self) -> int:
        return len(self.positions) + (self.categories.width if self.categories else 0)

    def get_feature_names(self, column_name: str) -> list[str]:
        names = self.categories.get_feature_names(column_name) if self.categories else []
        return names + [f"{column_name}_has_{word}" for word in self.positions]

    def describe(self) -> str:
        words = f"{len(self.positions):,} {'tags' if self.delimiter else 'words'}"
        return f"{words}, {self.categories.describe()}" if self.categories else words

    def make_schema(self, name: str, start: int) -> Column:
        """Return the roles of the outputs, the first of which has the index ``start``."""
        if self.categories:
            column = self.categories.make_schema(name, start)
        else:
            column = Column(name, "text")
        end = start + self.width
        outputs = np.arange(end - len(self.positions), end)
        if self.delimiter and not self.categories:  # The regressor takes tags as multi-hot inputs.
            return replace(column, parts=outputs)
        return replace(column, column_type="text", words=outputs)

    def encode(self, data: ColumnData) -> Iterator[Block]:
        if self.categories:
            yield from self.categories.encode(data)
        else:
            data.missing_mask = _find_missing_values(data)[data.codes]
        vocabulary = self.positions
        documents = [
            sorted({vocabulary[word] for word in words if word in vocabulary})
            for words in _tokenize_values(data, self.delimiter)
        ]
        word_counts = np.array([len(document) for document in documents])
        word_indices = np.array([index for document in documents for index in document], np.int32)
        value_indices = np.arange(len(documents)).repeat(word_counts)
        weights = self.weights[word_indices]
        if not self.delimiter:
            weights /= np.sqrt(np.bincount(value_indices, weights**2))[value_indices]

        # Copy the entries of each unique value to the rows that have that value.
        row_word_counts = word_counts[data.codes]
        rows = np.arange(len(data), dtype=np.int32).repeat(row_word_counts)
        offsets = word_counts.cumsum()[data.codes] - row_word_counts.cumsum()
        entries = np.arange(len(rows)) + offsets[rows]
        yield SparseBlock(len(vocabulary), rows, word_indices[entries], weights[entries])


def _find_missing_values(data: ColumnData) -> np.ndarray:
    """Return a mask of the unique values that are missing-value tokens."""
    return np.array([text.casefold() in MISSING_TOKENS for text in data.texts])


@cache_per_column
def _tokenize_values(data: ColumnData, delimiter: str | None) -> list[list[str]]:
    return [
        _split_tags(text, delimiter) if delimiter else _split_words(text) for text in data.texts
    ]


def _build_vocabulary(
    data: ColumnData, delimiter: str | None, max_words: int
) -> tuple[list[str], np.ndarray]:
    """Return the most frequent words in alphabetical order, and the row count of each."""
    documents = _tokenize_values(data, delimiter)
    if not any(documents):
        return [], np.zeros(0)
    vectorizer = CountVectorizer(analyzer=list, binary=True)
    row_counts = data.counts @ sparse.csr_array(vectorizer.fit_transform(documents))
    selected = np.sort(np.argsort(-row_counts, kind="stable")[:max_words])
    selected = selected[row_counts[selected] >= _MIN_ROWS_PER_WORD]
    return vectorizer.get_feature_names_out()[selected].tolist(), row_counts[selected]
