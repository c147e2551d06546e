"""The categorical and text encoders in ONNX.

The graph normalizes spaces and ASCII case as the pipeline does. It cannot normalize other
characters or number formats, so it fails a run in which that could change the result.
"""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from skmpg._onnx.graph import STRING, Blocks, DenseBlock, Graph, SparseBlock, make_export_error
from skmpg._preprocessing.categorical import RARE_CATEGORY, CategoricalEncoding, get_categories
from skmpg._preprocessing.column_data import ColumnData
from skmpg._preprocessing.normalization import (
    BOOLEAN_TOKENS,
    MISSING_TOKENS,
    parse_number,
    to_category,
)
from skmpg._preprocessing.text import TAG_PADDING, TextEncoding

_NOT_FOUND = -1
_NUMBER_PATTERN = r" *[-+]?(\p{Nd}+\.?\p{Nd}*|\.\p{Nd}+)([eE][-+]?\d+)? *"
_CANONICAL_INTEGER_PATTERN = r" *(0|[1-9]\d*) *"
# The non-ASCII code points that the tokenizer considers: Latin, Greek and Cyrillic, then
# punctuation and currency symbols.
_ALPHABET_CODE_POINTS = range(0x80, 0x530)
_PUNCTUATION_CODE_POINTS = range(0x2010, 0x20C0)
# Case folding and NFKC normalization change no later character.
_NORMALIZED_CODE_POINTS = range(0x30000)


def write_text(graph: Graph, encoding: TextEncoding, column: DenseBlock) -> Blocks:
    blocks = write_categories(graph, encoding.categories, column) if encoding.categories else []
    return [*blocks, _write_words(graph, encoding, column)] if encoding.positions else blocks


def write_categories(graph: Graph, encoding: CategoricalEncoding, column: DenseBlock) -> Blocks:
    if column.has_timestamps:
        problem = "holds timestamps or durations that are used as categories"
        raise make_export_error(column.column_name, problem, "Convert it to strings in X")
    # A code is an index into this list. An unseen category has the code len(categories).
    categories = list(encoding.positions | encoding.ranks)
    if column.type == STRING:
        code = _write_string_codes(graph, encoding, column, categories)
    else:
        numbers = [
            int(text) if text.lstrip("-").isdecimal() else float(text)
            for text in map(to_category, categories)
            if parse_number(text) is not None
        ]
        codes = _compute_codes(encoding, column.column_name, categories, numbers)
        missing_code = codes.pop("")
        code = graph.look_up_numbers(column, codes, missing_code, len(categories))

    width = len(encoding.positions)
    rare_index = encoding.positions.get(RARE_CATEGORY, width)
    indices = [encoding.positions.get(category, rare_index) for category in categories]
    one_hot = SparseBlock(graph("Gather", [*indices, rare_index], code), width)
    if not encoding.ranks:
        return [one_hot]
    ranks = [encoding.ranks.get(category, 1.0) for category in categories]
    return [one_hot, DenseBlock(graph("Gather", [*ranks, 1.0], code))]


def _compute_codes(
    encoding: CategoricalEncoding, column_name: Hashable, categories: list[str], values: list[Any]
) -> dict[Any, int]:
    """Map each of ``values``, and "" for a missing value, to a code by the encoder's own rules."""
    codes = {category: code for code, category in enumerate(categories)}
    data = ColumnData(column_name, np.array(values, dtype=object))
    pairs = zip(data.unique_values, get_categories(data, encoding.variants), strict=True)
    return {value: codes.get(category, len(categories)) for value, category in pairs}


def _write_string_codes(
    graph: Graph, encoding: CategoricalEncoding, column: DenseBlock, categories: list[str]
) -> str:
    """Look up each string with its exact case first, and then in lower case."""
    compute_codes = partial(_compute_codes, encoding, column.column_name, categories)
    tokens = [*sorted(MISSING_TOKENS), *BOOLEAN_TOKENS]
    folded_codes = compute_codes([*tokens, *encoding.variants, *map(str.casefold, categories)])
    # A variant that is a separate category matches only with its exact case. Any other
    # spelling maps to the most frequent variant.
    if encoding.variants:
        for text in folded_codes:
            if spellings := encoding.variants.get(to_category(text)):
                folded_codes[text] = compute_codes(spellings[:1])[spellings[0]]

    exact_texts = [spelling for spellings in encoding.variants.values() for spelling in spellings]
    if column.data:
        exact_texts += filter(_requires_exact_match, map(str, column.data.unique_values))
    for category in categories:
        if not category.isascii():
            exact_texts += [category.upper(), category.title()]
    exact_codes = compute_codes(exact_texts)
    if "none" not in folded_codes:
        exact_codes["None"] = exact_codes[""]  # onnxruntime converts Python's None to "None".

    max_word_count = max(1 + text.count(" ") for text in [*folded_codes, *exact_codes])
    token_count = 2 ** max_word_count.bit_length()
    text = _write_normalize_spaces(graph, column.tensor, token_count)
    exact_code = graph.look_up(text, _normalize_keys(exact_codes, token_count), _NOT_FOUND)
    has_no_exact_match = graph("Less", exact_code, 0)
    folded_code = graph.look_up(
        _write_lowercase(graph, text), _normalize_keys(folded_codes, token_count), _NOT_FOUND
    )
    code = graph("Where", has_no_exact_match, folded_code, exact_code)

    is_ambiguous = _write_is_ambiguous(graph, column.tensor, folded_codes, categories)
    is_unseen = graph("Less", code, 0)
    return graph.fail_if(
        graph("Where", is_unseen, len(categories), code),
        graph("And", is_unseen, is_ambiguous),
        f"column {column.column_name!r} has a value that may be another spelling of a known "
        "category. Normalize it, or include it in X when exporting",
        np.int64,
    )


def _write_is_ambiguous(
    graph: Graph, text: str, folded_texts: Iterable[str], categories: list[str]
) -> str:
    """Test whether the pipeline might normalize ``text`` to a known category."""
    alphabet = set("".join(folded_texts)) | set(" 0123456789.+-e")
    character_class = _escape_characters(
        character
        for character, normalized in _get_normalization_map().items()
        if alphabet.issuperset(normalized)
    )
    if not max(alphabet).isascii():
        # Combining marks and Hangul jamo could compose into a known category.
        character_class += r"\p{M}\x{1100}-\x{11ff}\x{3131}-\x{318e}"
    is_ambiguous = _write_match(graph, text, rf"(?s).*[{character_class}].*")
    if all(parse_number(category) is None for category in categories):
        return is_ambiguous
    is_canonical = _write_match(graph, text, _CANONICAL_INTEGER_PATTERN)
    is_number = _write_match(graph, text, _NUMBER_PATTERN)
    return graph("Or", is_ambiguous, graph("And", is_number, graph("Not", is_canonical)))


def _requires_exact_match(text: str) -> bool:
    """Return whether the graph cannot normalize ``text`` as the pipeline does."""
    if not (text.isascii() and text.isprintable()):
        return True
    return parse_number(text) is not None and not re.fullmatch(_CANONICAL_INTEGER_PATTERN, text)


def _write_words(graph: Graph, encoding: TextEncoding, column: DenseBlock) -> SparseBlock:
    name = column.column_name
    if column.type != STRING:
        problem = "is encoded as text, but does not hold strings"
        raise make_export_error(name, problem, "Convert it to strings in X")
    characters = map(chr, [*_ALPHABET_CODE_POINTS, *_PUNCTUATION_CODE_POINTS])
    supported = list(filter(_is_supported_character, characters))
    width = len(encoding.positions)
    text = _write_lowercase(graph, column.tensor)
    if encoding.delimiter:
        inner = f"[^{_escape_characters(encoding.delimiter)}]"
        edge = f"[^{_escape_characters(encoding.delimiter + TAG_PADDING)}]"
        patterns = [f"{edge}(?:{inner}*{edge})?"]
        has_irregular_space = _write_match(
            graph, column.tensor, rf"(?s).*(?:[^\S ]|{edge}  +{edge}).*"
        )
    else:
        letter = f"[a-z{_escape_characters(filter(str.isalnum, supported))}]"
        digits = r"[0-9](?:\.[0-9])*"
        patterns = [f"(?:{digits}|{letter})+", f"(?:{digits})+|{letter}+"]
    padding = encoding.delimiter or "#"
    tokens = [_write_tokenize(graph, text, pattern, padding) for pattern in patterns]
    # A trailing empty token ensures that the token axis never has length 0.
    empty_token = graph("Expand", [""], graph("Shape", column.tensor))
    all_tokens = graph("Concat", *tokens, empty_token, axis=1)
    indices = graph.look_up(all_tokens, encoding.positions, width)

    normalized = _write_lowercase(graph, _write_normalize_spaces(graph, column.tensor, 2))
    missing_tokens = _normalize_keys(dict.fromkeys(sorted(MISSING_TOKENS), 1), 2)
    is_missing = graph.look_up(normalized, missing_tokens, 0)
    indices = graph("Max", indices, graph("Mul", is_missing, width))
    supported_pattern = rf"[\x00-\x7f{_escape_characters(supported)}]*"
    indices = graph.fail_if(
        indices,
        graph("Not", _write_match(graph, column.tensor, supported_pattern)),
        f"column {name!r} has characters that the graph cannot tokenize. It supports ASCII, "
        "and lowercase Latin, Greek and Cyrillic. List the column in `categorical`",
        np.int64,
    )
    if encoding.delimiter:
        message = f"column {name!r} has a tag with a tab, line break or repeated space"
        indices = graph.fail_if(indices, has_irregular_space, message, np.int64)

    # A word counts once per row, so its weight is divided among its occurrences.
    is_same = graph("Equal", graph("Unsqueeze", indices, [1]), graph("Unsqueeze", indices, [2]))
    word_weights = graph("Gather", np.append(encoding.weights, 0), indices)
    occurrence_counts = graph("ReduceSum", graph.to_double(is_same), [2], keepdims=0)
    weights = graph("Div", word_weights, occurrence_counts)
    if not encoding.delimiter:
        norm = graph("Sqrt", graph("ReduceSum", graph("Mul", word_weights, weights), [1]))
        weights = graph("Div", weights, graph("Max", norm, 1.0))
    return SparseBlock(indices, width, weights)


def _is_supported_character(character: str) -> bool:
    """Return whether the graph tokenizes text with ``character`` as the pipeline does."""
    if normalized := _get_normalization_map().get(character):
        is_alphanumeric = any(map(str.isalnum, character + normalized))
        return not is_alphanumeric and "." not in normalized and normalized.isascii()
    return not unicodedata.category(character).startswith(("M", "Cn"))


def _write_tokenize(graph: Graph, text: str, pattern: str, padding: str) -> str:
    options = {"mark": 0, "mincharnum": 1, "pad_value": padding, "tokenexp": pattern}
    return graph("Tokenizer", graph("Reshape", text, [-1]), domain="com.microsoft", **options)


def _write_lowercase(graph: Graph, text: str) -> str:
    flat = graph("Reshape", text, [-1])
    lowercase = graph("StringNormalizer", flat, case_change_action="LOWER", locale="C")
    return graph("Reshape", lowercase, [-1, 1])


def _write_match(graph: Graph, text: str, pattern: str) -> str:
    return graph("RegexFullMatch", text, pattern=pattern)


def _write_normalize_spaces(graph: Graph, text: str, token_count: int) -> str:
    """Pad or truncate ``text`` to ``token_count`` tokens, each followed by one space.

    StringConcat takes only two tensors, so adjacent tokens are joined pairwise until one is
    left. ``token_count`` must be a power of two.
    """
    tokens = graph.add_node(2, "StringSplit", graph("Reshape", text, [-1]))[0]
    padding = graph("Expand", [""] * token_count, graph("Shape", text))
    text = graph("StringConcat", graph("Concat", tokens, padding, axis=1), [" "])
    while token_count > 1:
        even = graph("Slice", text, [0], [token_count], [1], [2])
        odd = graph("Slice", text, [1], [token_count], [1], [2])
        text = graph("StringConcat", even, odd)
        token_count //= 2
    return text


def _normalize_keys(mapping: dict[str, int], token_count: int) -> dict[str, int]:
    """Return ``mapping`` with its keys spaced like the output of `_write_normalize_spaces`."""
    normalized = {}
    for text, value in mapping.items():
        tokens = re.findall("[^ ]+", text)
        padding = [""] * (token_count + 1 - len(tokens))
        normalized[" ".join(tokens + padding)] = value
    return normalized


@cache
def _get_normalization_map() -> dict[str, str]:
    """Map each character that only the pipeline normalizes to its normalized form."""
    mapping = {}
    for character in map(chr, _NORMALIZED_CODE_POINTS):
        folded = unicodedata.normalize("NFKC", character).casefold()
        normalized = " " if character.isspace() else folded
        if normalized != character and not "A" <= character <= "Z":
            mapping[character] = normalized
    return mapping


def _escape_characters(characters: Iterable[str]) -> str:
    """Escape ``characters`` for use in a character class of an RE2 pattern."""
    return "".join(rf"\x{{{ord(character):x}}}" for character in characters)
