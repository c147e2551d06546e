import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from frames import InputEcho, encode_frame, get_column_types, get_outputs, make_column
from numpy.testing import assert_array_equal
from scipy import sparse

from skmpg import make_mpg_pipeline, make_preprocessor
from skmpg.columns import LevelEncoder

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "categories", [["AA", "Aa", "aa"], ["mW", "MW"], ["1.1", "1.10", "beta"], ["NA", None, "EU"]]
)
def test_spellings_stay_separate_if_target_differs_or_dtype_is_categorical(categories):
    rng = np.random.default_rng(0)
    codes = rng.integers(len(categories), size=300)
    X = make_column(*np.array(categories)[codes])
    for result in (
        encode_frame(X, y=codes + rng.normal(size=300)),
        encode_frame(X.astype("category")),
    ):
        assert_array_equal(result @ result.T, codes[:, None] == codes)
    assert encode_frame(X).shape[1] < len(categories)


@pytest.mark.parametrize("seed", range(20))
def test_spellings_with_the_same_target_are_merged(seed):
    rng = np.random.default_rng(seed)
    clean = pd.Series(rng.choice(["yes", "no", "maybe"], 200))
    raw = clean.mask(rng.random(200) < 0.2, clean.str.upper() + " ")
    y = np.c_[clean.str.len() + rng.lognormal(size=200), rng.normal(size=200)]
    assert_array_equal(encode_frame(make_column(*raw), y=y), encode_frame(make_column(*clean), y=y))


def test_unseen_spelling_maps_to_the_most_frequent_variant():
    X = make_column(*["AA"] * 30, *["aa"] * 20)
    y = np.arange(50)
    result = get_outputs(X, X_test=make_column("aA", " aa"), y=y)
    assert result.to_dict("list") == {"a_AA": [1, 0], "a_aa": [0, 1]}


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["10", "20", "30"])])
def test_polars_categorical_and_enum_are_categorical(dtype):
    X = pl.DataFrame({"a": pl.Series(["10", "20", "30", None], dtype=dtype)})
    assert_array_equal(encode_frame(X), np.eye(4)[[1, 2, 3, 0]])


def test_arrow_dictionary_is_categorical():
    table = pa.table({"a": pa.array([10, 20, 30]).dictionary_encode()})
    for X in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_array_equal(encode_frame(X), np.eye(3))


def test_sparse_output_keeps_all_categories_and_is_zero_for_unseen():
    X = make_column(*(f"id{n % 3000}" for n in range(5000)), None)
    step = make_preprocessor(sparse=True).fit(X)
    result = step.transform(X)
    assert sparse.issparse(result)
    assert result.shape[1] == 3001
    assert (result.sum(axis=1) == 1).all()
    assert step.transform(make_column("new")).nnz == 0


def test_small_output_stays_dense():
    X = pd.DataFrame({name: list("abcdefghij") for name in "xyz"})
    assert isinstance(make_preprocessor(sparse=True).fit_transform(X), np.ndarray)


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_high_cardinality_columns_use_bounded_memory_and_keep_categories_distinct(is_sparse):
    codes = np.random.default_rng(0).integers(500, size=(50_000, 30))
    X = pd.DataFrame(np.array([f"v{n}" for n in range(500)], dtype=object)[codes])
    tracemalloc.start()
    try:
        step = make_preprocessor(sparse=is_sparse)
        result = step.fit_transform(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 300e6
    first_block = result[:, : result.shape[1] // 30]
    projection = first_block @ np.random.default_rng(0).random(first_block.shape[1])
    assert len(np.unique(projection)) == 500


@pytest.mark.parametrize("template", ["shop {}", "SKU-{}", "{:04x}-9f3c-{:04x}"])
def test_codes_are_not_text(template):
    X = make_column(*(template.format(n, n) for n in range(100)))
    assert get_column_types(X) == ["categorical"]


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_bytes_are_decoded_as_text(make_frame):
    towns = ["Z\u00fcrich", "Bern", "12"]
    encoded = make_frame({"a": [town.encode() for town in towns]})
    decoded = make_column(*towns)
    assert get_outputs(encoded, X_test=decoded).equals(get_outputs(decoded, X_test=encoded))
    assert get_outputs(make_frame({"a": [b"12", b"7.5"]}))["a"].tolist() == [12, 7.5]


def test_format_2_categories_from_bytes_still_match():
    towns = [b"Z\xc3\xbcrich", b"L'Aquila", b"Bern"]
    step = LevelEncoder().fit(make_column(*map(str, towns)))
    expected = step.transform(make_column(*map(str, towns)))
    step.__setstate__(step.__getstate__() | {"_format_version": 2})
    assert_array_equal(step.transform(make_column(*towns)), expected)


@pytest.mark.parametrize("base_id", [2**60, 2**63])
@pytest.mark.parametrize(
    "make_frame",
    [
        lambda ids: pl.DataFrame({"a": ids}, {"a": pl.UInt64}),
        lambda ids: pa.table({"a": pa.array(ids, pa.uint64())}),
        lambda ids: pd.DataFrame({"a": ids}, dtype="UInt64"),
    ],
)
def test_long_ids_with_a_missing_value_keep_precision(make_frame, base_id):
    ids = [base_id + 1, base_id + 2, 7]
    result = encode_frame(make_frame(ids), X_test=make_frame([*ids, None]), categorical=["a"])
    assert_array_equal(result @ result.T, np.diag([1, 1, 1, 0]))


@pytest.mark.parametrize("base_id", [2**60, 2**63])
def test_long_ids_in_records_with_a_missing_value_keep_precision(base_id):
    rows = [{"a": base_id + 1}, {"a": base_id + 2}, {"a": 7}]
    pipe = make_mpg_pipeline(InputEcho(), categorical=["a"]).fit(rows)
    result = pipe.predict([*rows, {"a": None}])
    assert_array_equal(result @ result.T, np.diag([1, 1, 1, 0]))


def test_long_ids_as_floats_warn():
    with pytest.warns(UserWarning, match="'a' holds ids as floats.*Int64"):
        encode_frame(
            make_column(2**60 + 1, 2**60 + 2),
            X_test=make_column(2**60 + 1, None),
            categorical=["a"],
        )
