import pickle

import numpy as np
import pytest
from frames import encode_frame, get_column_types, get_outputs, make_column
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from skmpg import make_mpg_pipeline, make_preprocessor

pytestmark = pytest.mark.filterwarnings("error")


def make_phrases(letters, separator, row_count=400):
    """Return titles of four random words, and a target that is the sum of the word effects."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list(letters), 4)) for _ in range(30)])
    word_indices = np.array([rng.choice(30, 4, replace=False) for _ in range(row_count)])
    y = rng.normal(size=30)[word_indices].sum(axis=1)
    return make_column(*map(separator.join, words[word_indices])), y


def make_alphabet(start, stop):
    return "".join(map(chr, range(start, stop)))


@pytest.mark.parametrize(
    ("letters", "separator"),
    [
        ("abcdefghij", " "),
        ("abcdefghij", "|"),
        (make_alphabet(0x430, 0x450), " "),
        (make_alphabet(0x915, 0x928) + make_alphabet(0x93E, 0x944), " "),
        (make_alphabet(0x4E00, 0x4F00), ""),
        (make_alphabet(0xE01, 0xE2E), ""),
    ],
    ids=["Latin", "tags", "Cyrillic", "Devanagari", "Chinese", "Thai"],
)
def test_word_features_generalize_to_unseen_titles(letters, separator):
    X, y = make_phrases(letters, separator)
    assert get_column_types(X) == ["text"]
    assert make_mpg_pipeline(Ridge(0.1)).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.85


def test_weights_match_tfidf_vectorizer():
    X = make_phrases("abcdefghij", " ")[0]
    expected = TfidfVectorizer(binary=True, min_df=2).fit_transform(X["a"]).toarray()
    assert_allclose(encode_frame(X, sparse=True), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Swift 1.5 VDi, 190Nm.", ["swift", "1.5", "vdi", "190nm", "190", "nm"]),
        ("\u6771\u4eacTower", ["tower", "\u6771", "\u4eac", "\u6771\u4eac"]),
    ],
)
def test_text_is_split_into_words(text, expected):
    result = get_outputs(make_column(text, text, "other"), text=["a"]).filter(like="_has_")
    assert sorted(result) == sorted(f"a_has_{word}" for word in expected)


def test_repeated_values_are_also_categories():
    X = make_column("oak table", "Oak  Table", "pine table", "pine table", None)
    result = get_outputs(X, X_test=make_column("oak table", "oak stool", "sofa"), text=["a"])
    assert list(result) == [
        *("a_(missing)", "a_oak table", "a_pine table", "a_has_oak", "a_has_pine", "a_has_table")
    ]
    assert result["a_oak table"].tolist() == [1, 0, 0]
    assert_allclose(np.linalg.norm(result.filter(like="_has_"), axis=1), [1, 1, 0])


def test_text_declared_categorical_has_no_word_features():
    X = make_phrases("abcdefghij", " ", 50)[0]
    assert_array_equal(encode_frame(X, categorical=["a"], sparse=True).sum(axis=0), np.ones(50))


def test_pickle_omits_texts_and_words_that_occur_once():
    X = make_column(*(f"note from customer secret{'x' * n}" for n in range(50)))
    stored = pickle.dumps(make_preprocessor(sparse=True).fit(X))
    assert b"customer" in stored
    assert b"secret" not in stored
