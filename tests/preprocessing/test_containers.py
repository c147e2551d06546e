"""Predictions on random data are independent of the container, the batch, and ONNX export."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import make_regressor
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from skmpg import make_mpg_pipeline, to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:Column")

ROW_COUNT = 260
TRAIN_COUNT = 200
CONTAINERS = {
    "pandas": lambda table: table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
    "Arrow-backed pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "Arrow": lambda table: table,
}


def make_random_table(seed):
    """Return an Arrow table of all types and a target. The test rows have unseen categories."""
    rng = np.random.default_rng(seed)
    unit = rng.choice(["s", "ms", "us", "ns"])
    zone = rng.choice([None, "UTC", "America/Santiago"])
    seconds = rng.integers(10 ** rng.integers(6, 9), size=ROW_COUNT)
    timestamps = np.datetime64("2019-06-01") + seconds.astype("timedelta64[s]")

    def draw_codes(count):
        return rng.integers(count + 2 * (np.arange(ROW_COUNT) >= TRAIN_COUNT))

    def make_array(values):
        is_missing = rng.random(ROW_COUNT) < rng.choice([0, 0.15])
        is_missing[rng.integers(TRAIN_COUNT, ROW_COUNT)] = True
        return pa.array(values, mask=is_missing)

    columns = {
        "float": make_array(rng.normal(size=ROW_COUNT)),
        "single": make_array(rng.normal(size=ROW_COUNT).astype(np.float32)),
        "ratio": make_array(rng.choice([0.5, 2, 3, np.inf], ROW_COUNT)),
        "count": make_array(draw_codes(9)),
        "id": make_array(2**62 + draw_codes(12)),
        "flag": make_array(rng.random(ROW_COUNT) < 0.5),
        "label": make_array([f"Shop{code}" for code in draw_codes(rng.choice([4, 400]))]),
        "category": make_array([str(code) for code in draw_codes(5)]).dictionary_encode(),
        "title": make_array(
            [f"oak{a} table {b}cm" for a, b in zip(draw_codes(5), draw_codes(30), strict=True)]
        ),
        "stamp": make_array(timestamps).cast(pa.timestamp(unit, zone)),
        "date": make_array(timestamps.astype("datetime64[D]")),
        "wait": make_array(seconds.astype("timedelta64[s]")).cast(pa.duration(unit)),
        "price": make_array([f"${value:,.2f}" for value in rng.lognormal(6, size=ROW_COUNT)]),
        "written": make_array(pd.DatetimeIndex(timestamps).strftime("%d %b %Y %I:%M %p").tolist()),
        "bytes": make_array([f"\u00e9{code}".encode() for code in draw_codes(3)]),
    }
    return pa.table(columns), rng.normal(size=TRAIN_COUNT) + seconds[:TRAIN_COUNT] / seconds.std()


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_neither_the_container_nor_the_batch_changes_a_prediction(seed):
    table, y = make_random_table(seed)
    rng = np.random.default_rng(seed)
    test_table = table[TRAIN_COUNT:]
    expected = None
    for convert_for_fit in CONTAINERS.values():
        pipe = make_mpg_pipeline(Ridge(tol=1e-12), categorical=["id"], sparse=bool(seed % 2))
        pipe.fit(convert_for_fit(table[:TRAIN_COUNT]), y)
        expected = pipe.predict(test_table) if expected is None else expected
        for name, convert in CONTAINERS.items():
            assert_allclose(pipe.predict(convert(test_table)), expected, atol=1e-7, err_msg=name)
            for size in (1, 1, 1, 2, 9):
                rows = rng.integers(len(test_table), size=size)
                actual = pipe.predict(convert(test_table.take(rows)))
                assert_allclose(actual, expected[rows], atol=1e-7, err_msg=name)


def make_onnx_input(column, onnx_type):
    """Convert ``column`` to an ONNX input as docs/deployment.md specifies, with Arrow's casts."""
    if onnx_type == "tensor(string)":
        return column.cast(pa.string()).fill_null("").to_numpy()
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32()) if column.type == pa.date32() else column
        return column.cast(pa.int64()).fill_null(np.iinfo(np.int64).min).to_numpy()
    types = {"double": pa.float64(), "float": pa.float32(), "int64": pa.int64(), "bool": pa.bool_()}
    return column.cast(types[onnx_type.removeprefix("tensor(")[:-1]]).to_numpy()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_onnx_graph_matches_predict_on_the_documented_inputs(seed):
    onnxruntime = pytest.importorskip("onnxruntime")
    table, y = make_random_table(seed)
    table = table.drop_columns(["id", "price", "written", "bytes"])  # These do not export.
    pipe = make_mpg_pipeline(make_regressor(hidden_layer_sizes=())).fit(table[:TRAIN_COUNT], y)
    for name, convert in CONTAINERS.items():
        X = convert(table)
        if name == "pandas":  # It has no type for dates, and holds them as objects.
            X["date"] = pd.to_datetime(X["date"])
        session = onnxruntime.InferenceSession(to_onnx(pipe, X).SerializeToString())
        arrow_table = X.to_arrow() if name == "polars" else pa.table(X)
        feed = {
            node.name: make_onnx_input(arrow_table[node.name], node.type)[:, None]
            for node in session.get_inputs()
        }
        actual = session.run(None, feed)[0][:, 0]
        assert_allclose(actual, pipe.predict(table), rtol=1e-6, atol=1e-6, err_msg=name)
