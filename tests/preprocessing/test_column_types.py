"""Arrow and polars types, ISO weeks and delimited tags."""

import datetime
import decimal
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import compute_rmse, make_default_pipeline
from numpy.testing import assert_allclose, assert_array_equal

from skmpg import make_preprocessor, summarize, to_onnx

CODES = np.arange(60) % 5
TEXTS = [None if code == 4 else f"shop{code}" for code in CODES]
DATES = [datetime.date(2020, 1, 1 + code) for code in CODES]


def encode(X):
    return make_preprocessor().fit_transform(X)


def make_arrow_containers(array):
    table = pa.table({"a": array})
    series = pd.Series(pd.arrays.ArrowExtensionArray(array))
    return [table, table.to_batches()[0], pd.DataFrame({"a": series})]


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array(TEXTS, pa.string_view()), TEXTS),
        (pa.array(TEXTS, pa.large_string()), TEXTS),
        (pa.array(TEXTS, pa.binary_view()), TEXTS),
        (pa.array(TEXTS, pa.run_end_encoded(pa.int32(), pa.string())), TEXTS),
        (pa.array(DATES, pa.date64()), pd.to_datetime(DATES)),
        (pa.array(CODES.astype(np.float16)), CODES),
        (pa.array([decimal.Decimal(f"{code}.5") for code in CODES]), CODES + 0.5),
        (pa.array([datetime.time(code, 30) for code in CODES]), [f"0{c}:30" for c in CODES]),
        (
            pa.array([uuid.UUID(int=int(c)).bytes for c in CODES], pa.uuid()),
            CODES.astype(str) + "x",
        ),
        (pa.nulls(60), [np.nan] * 60),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_an_arrow_type_equals_its_pandas_equivalent(array, expected):
    for X in make_arrow_containers(array):
        assert_allclose(encode(X), encode(pd.DataFrame({"a": expected})), atol=1e-12)


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[1], [2]]),
        pa.array([{"b": 1}] * 2),
        pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval()),
    ],
    ids=lambda array: str(array.type),
)
def test_unsupported_arrow_type_raises_with_the_column_name(array):
    for X in make_arrow_containers(array):
        with pytest.raises(TypeError, match="Column 'a'.*(Join|Cast)"):
            encode(X)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pl.Series(CODES).cast(pl.Int128), CODES),
        (pl.Series(CODES).cast(pl.Decimal(10, 2)), CODES),
        (pl.Series([datetime.time(code, 30) for code in CODES]), [f"0{c}:30" for c in CODES]),
        (pl.Series(TEXTS).cast(pl.Binary), TEXTS),
        (pl.Series(TEXTS, dtype=pl.Object), TEXTS),
        (pl.Series([None] * 60), [np.nan] * 60),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_a_polars_type_equals_its_pandas_equivalent(series, expected):
    assert_allclose(encode(pl.DataFrame({"a": series})), encode(pd.DataFrame({"a": expected})))


@pytest.mark.parametrize(
    "categories", [pd.to_datetime(DATES[:5]), [0.5, 1, 2, 4, 8], list("edcba")]
)
def test_an_arrow_dictionary_keeps_its_type_and_order(categories):
    frame = pd.DataFrame({"a": pd.Categorical.from_codes(CODES, categories, ordered=True)})
    model = make_default_pipeline(epochs=3, early_stopping=False, monotonic_cst={"a": 1})
    expected = model.fit(frame, CODES).predict(frame)
    for X in make_arrow_containers(pa.array(frame["a"])):
        assert_array_equal(model.fit(X, CODES).predict(frame), expected)
        assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize("date_format", ["%G-W%V", "%GW%V", "%G-w%V-%u", "%G W%V"])
def test_iso_weeks_equal_their_mondays(date_format):
    mondays = pd.date_range("2019-12-30", periods=130, freq="7D")  # 2020 has a week 53.
    expected = encode(pd.DataFrame({"week": mondays}))
    assert_array_equal(encode(pd.DataFrame({"week": mondays.strftime(date_format)})), expected)


def test_a_week_that_does_not_exist_raises():
    with pytest.raises(ValueError, match="Column 'week'.*2021-W53"):
        encode(pd.DataFrame({"week": [f"2021-W{week}" for week in range(1, 54)]}))


TAGS = np.array(["12", "7", "c#", "c++", "film noir", "pool", "sci-fi", "wifi"])


def make_tags(join, row_count=400):
    has_tag = np.random.default_rng(0).random((row_count, len(TAGS))) < 0.3
    return pd.DataFrame({"tags": [join(TAGS[row].tolist()) for row in has_tag]}), has_tag


@pytest.mark.parametrize("join", [";".join, "|".join, ", ".join, str])
def test_delimited_tags_equal_their_multi_hot_encoding(join):
    X, has_tag = make_tags(join)
    fitted = pickle.loads(pickle.dumps(make_preprocessor().fit(X)))
    assert_array_equal(fitted.transform(X), has_tag)
    assert fitted.get_feature_names_out().tolist() == [f"text__tags_has_{tag}" for tag in TAGS]


@pytest.mark.parametrize(
    "make_value",
    [
        lambda i: f"Family{i % 9}, Given{i % 11}",
        lambda i: f"Sold lot {i}" + f", part {i}" * (i % 3),
    ],
    ids=["fields", "sentences"],
)
def test_other_text_with_commas_is_not_read_as_tags(make_value):
    fitted = make_preprocessor().fit(pd.DataFrame({"a": map(make_value, range(400))}))
    assert "words" in fitted["text"].read_as_["a"]


def test_tags_are_learned_and_exported():
    X, has_tag = make_tags("; ".join)
    y = has_tag @ np.arange(len(TAGS)) + 0.3 * np.random.default_rng(1).normal(size=len(X))
    model = make_default_pipeline().fit(X[:300], y[:300])
    assert compute_rmse(model.predict(X[300:]), y[300:]) < 0.4
    assert summarize(model).loc["tags", "read_as"] == "8 tags"
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(to_onnx(model, X).SerializeToString())
    rows = pd.DataFrame({"tags": ["WiFi ;wifi;new", "", "film noir"]})
    exported = session.run(None, {"tags": rows.to_numpy(object)})[0][:, 0]
    assert_allclose(exported, model.predict(rows), atol=1e-6)
