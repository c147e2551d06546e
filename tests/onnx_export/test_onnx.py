"""Exported graphs, run in onnxruntime against predict."""

import copy
import functools

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import (
    compute_rmse,
    make_nonlinear_data,
    make_plain_regressor,
    make_regressor,
    make_visits,
)
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
)

from skmpg import make_mpg_pipeline, make_preprocessor, to_onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("skl2onnx")

pytestmark = pytest.mark.filterwarnings("ignore:Column", "ignore:Found unknown categories")


# fmt: off
ACTIVATIONS = [
    "celu", "elu", "exponential", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "leaky_relu", "linear", "log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu",
    "softplus", "softsign", "squareplus", "swish", "tanh", "tanh_shrink",
]
# fmt: on
# These settings leave the initial weights unchanged, and add no scaling.
UNTRAINED = {"learning_rate": 1e-30, "epochs": 1, "validation_split": 0, "rescale": False}


def open_session(proto):
    onnx.checker.check_model(proto)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def make_feed(proto, X):
    """Convert ``X`` to the inputs that docs/deployment.md describes."""
    X = X.to_pandas() if isinstance(X, pl.DataFrame) else X
    feed = {}
    for input_info in proto.graph.input:
        values = X[input_info.name] if isinstance(X, pd.DataFrame) else X
        if values.dtype.kind in "mM":
            values = values.astype("int64")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(input_info.type.tensor_type.elem_type)
        feed[input_info.name] = np.asarray(values, dtype).reshape(len(X), -1)
    return feed


def run_graph(proto, X):
    return open_session(proto).run(None, make_feed(proto, X))[0]


def assert_same_predictions(estimator, X, X_new):
    result = run_graph(to_onnx(estimator, X), X_new)
    assert_allclose(result, estimator.predict(X_new).reshape(len(result), -1), 1e-6, 1e-6)


@functools.cache
def fit_projection(feature_count):
    """Return a regressor whose four targets are random linear functions of its inputs."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(32, feature_count))
    y = rng.normal(size=(32, 4))
    return make_plain_regressor(hidden_layer_sizes=(), **UNTRAINED).fit(X, y)


def export_transformer(step, X):
    """Export the fitted ``step``, followed by a linear regressor that exposes each output."""
    pipe = make_pipeline(step, fit_projection(step.transform(X).shape[1]))
    return to_onnx(pipe, X)


def assert_matches_projection(result, transformed):
    """Assert that no element of the graph's transform is more than 1e-6 from ``transformed``."""
    feature_count = transformed.shape[1]
    projection = fit_projection(feature_count)
    kernel = projection.predict(np.eye(feature_count))
    smallest_weight = np.abs(kernel).max(axis=1).min()
    assert smallest_weight > 0
    assert_allclose(result, projection.predict(transformed), rtol=0, atol=1e-6 * smallest_weight)


def assert_same_transform(step, X, X_new, y=None):
    proto = export_transformer(step.fit(X, y), X)
    session = open_session(proto)
    for rows in (X, X_new, *(X_new[row : row + 1] for row in range(min(len(X_new), 12)))):
        assert_matches_projection(
            session.run(None, make_feed(proto, rows))[0], step.transform(rows)
        )


def make_frame(values):
    return pd.DataFrame({"a": values})


def make_shop_data(n_rows=1500, seed=0, n_shops=400):
    rng = np.random.default_rng(seed)
    hours = rng.integers(4000 * (1 + seed), size=n_rows)
    shop = rng.integers(n_shops, size=n_rows)
    wood = rng.choice(["Oak", "pine", "teak"], n_rows)
    X = pd.DataFrame(
        {
            "size (m2)": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows)),
            "epoch": 1_700_000_000_000 + rng.integers(1000, size=n_rows),
            "when": pd.to_datetime(hours, unit="h", origin="2023", utc=True).tz_convert("CET"),
            "shop": [f"s{code}" for code in shop],
            "title": [f"{word} table, {rng.integers(40)}cm" for word in wood],
            "prediction": rng.random(n_rows) < 0.5,
        }
    )
    y = X["epoch"] % 1000 / 500 + np.sin(shop) + (wood == "teak") + (X["when"].dt.hour > 12)
    return X, np.exp(y / 2)


def test_network_with_dropout_matches_predict():
    X, y = make_nonlinear_data()
    assert_same_predictions(make_plain_regressor(dropout=0.1).fit(X, y), X, X)


def test_user_model_raises():
    def build_model():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    X, y = make_nonlinear_data()
    fitted = make_regressor(model=build_model, epochs=1, early_stopping=False).fit(X, y)
    with pytest.raises(ValueError, match="user `model`"):
        to_onnx(fitted, X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_matches_predict(name):
    X = np.linspace(-1, 1, 32)[:, None]
    fitted = make_plain_regressor(hidden_layer_sizes=(1,), activation=name, **UNTRAINED).fit(
        X, X[:, 0]
    )
    input_weight, _, output_weight, _ = (array.item() for array in fitted.model_.get_weights())
    # Undo both weights, so that the comparison is of the activation at these values.
    X_new = np.r_[-800, np.linspace(-9, 9, 37), 300][:, None] / input_weight
    result = run_graph(to_onnx(fitted, X), X_new)[:, 0] / output_weight
    assert_allclose(result, fitted.predict(X_new) / output_weight, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "make_model", [make_regressor, make_plain_regressor, lambda: make_regressor(loss="poisson")]
)
def test_standalone_regressor_matches_predict(make_model):
    X, y = make_nonlinear_data()
    X[3, 0] = -9999
    fitted = make_model().fit(X, np.exp(y / 3))
    assert_same_predictions(fitted, X, np.r_[X, 5 * make_nonlinear_data(seed=1)[0]])
    assert_same_predictions(fitted, sparse.csr_array(X), X)
    with pytest.raises(Exception, match="NaN or infinity"):
        run_graph(to_onnx(fitted, X), np.full((1, 4), np.inf))


def test_dense_matrix_with_many_indicator_columns_matches_predict():
    X, y = make_visits(1200, 70)
    X = pd.get_dummies(X).to_numpy(float)
    fitted = make_regressor().fit(X[:1000], y[:1000])
    assert compute_rmse(fitted.predict(X[1000:]), y[1000:]) < 0.6
    assert_allclose(run_graph(to_onnx(fitted, X), X)[:, 0], fitted.predict(X), atol=1e-9)


def test_graph_inputs_are_the_dataframe_columns(fitted_pipeline, auto_mpg):
    X = auto_mpg[0].iloc[:, ::-1]
    assert [input_info.name for input_info in to_onnx(fitted_pipeline, X).graph.input] == list(X)
    assert_same_predictions(fitted_pipeline, X[:3], X)
    assert_same_predictions(fitted_pipeline, X[:3].to_dict("records"), X)
    as_polars = pl.DataFrame(X.to_dict("list"))
    assert_same_predictions(fitted_pipeline, as_polars, as_polars)


def test_pipeline_with_log_target_matches_predict():
    X, y = make_shop_data()
    pipe = make_mpg_pipeline(make_regressor(epochs=5))
    fitted = TransformedTargetRegressor(pipe, func=np.log, inverse_func=np.exp).fit(X, y)
    assert sparse.issparse(fitted.regressor_[:-1].transform(X))
    assert_same_predictions(fitted, X[:5], make_shop_data(300, seed=1, n_shops=500)[0])


@pytest.mark.parametrize(
    "transform",
    [
        {"func": np.log1p, "inverse_func": np.expm1},
        {"func": np.log10, "inverse_func": lambda y: 10**y},
        {"func": np.sqrt, "inverse_func": np.square},
        {"func": lambda y: np.log2(y + 1) / 3, "inverse_func": lambda y: np.exp2(3 * y) - 1},
        {"transformer": MinMaxScaler((1, 2))},
    ],
)
def test_target_transforms_in_searches_and_nested_pipelines(transform):
    X, y = make_nonlinear_data()
    inner = TransformedTargetRegressor(
        make_pipeline(RobustScaler(), make_regressor(epochs=3)), **transform
    )
    search = GridSearchCV(make_pipeline(StandardScaler(), inner), {}, cv=2).fit(X, np.exp(y))
    assert_same_predictions(search, X, make_nonlinear_data(seed=1)[0])


@pytest.mark.parametrize(
    "transform",
    [
        {"transformer": PowerTransformer()},
        {"func": np.log, "inverse_func": lambda y: np.exp(y).clip(0, 1e9)},
    ],
)
def test_unsupported_target_transform_raises(transform):
    X, y = make_nonlinear_data()
    fitted = TransformedTargetRegressor(make_regressor(epochs=3), **transform).fit(X, np.exp(y))
    with pytest.raises(ValueError, match="target transform"):
        to_onnx(fitted, X)


def test_mismatch_with_predict_raises(fitted_pipeline, auto_mpg):
    shifted = copy.deepcopy(fitted_pipeline)
    shifted.predict = lambda X: fitted_pipeline.predict(X) + 1
    with pytest.raises(ValueError, match="differs from predict"):
        to_onnx(shifted, auto_mpg[0])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_preprocessor_matches_transform(is_sparse):
    X_new = make_shop_data(200, seed=1, n_shops=500)[0]
    X_new.loc[2, ["when", "shop", "title"]] = None
    assert_same_transform(make_preprocessor(sparse=is_sparse), make_shop_data(700)[0], X_new)


def test_missing_values_sentinels_durations_and_empty_columns():
    X = pd.DataFrame(
        {
            "sentinel": [1, 2, 1e20, 4],
            "nullable": pd.array([1, None, 3, 4], dtype="Int64"),
            "duration": pd.to_timedelta([1, 2, None, 9], unit="h"),
            "empty": np.nan,
            "ratio": [1, np.inf, np.nan, 5],
            "day": pd.to_datetime(["1950-01-01", None, "2020-05-05", "2021-01-01"]),
        }
    )
    assert_same_transform(make_preprocessor(), X, X.assign(ratio=-X["ratio"]))
    assert_same_transform(make_preprocessor("minmax", numeric=["day"]), X, X[::-1])


@pytest.mark.parametrize("zone", [None, "UTC", "Australia/Lord_Howe", "+05:30"])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_timestamps_across_utc_offset_changes(zone, unit):
    def make_timestamps(start, step):
        return make_frame(pd.date_range(start, periods=500, freq=step, tz=zone, unit=unit))

    step = make_preprocessor(sparse=True)
    assert_same_transform(
        step, make_timestamps("1969-11-01", "7h"), make_timestamps("2041-04-03", "30min")
    )


def test_day_of_month_and_day_of_year_features():
    X_new = make_frame(pd.date_range("1899-12-01", "2101-01-01", freq="29D").insert(0, pd.NaT))
    X_train = make_frame(pd.date_range("2021", "2024"))
    assert_same_transform(make_preprocessor(sparse=True), X_train, X_new)


def test_category_case_and_spaces_are_normalized():
    X = make_frame(["Yes", "no", "New York", "Z\u00fcrich", "AA", "Aa", None, "7", "true"] * 9)
    raw_values = [
        "YES ",
        " new  york",
        "york new",
        "new york city",
        "Z\u00dcRICH",
        "aa",
        " Aa",
        "?",
    ]
    X_new = make_frame(
        [*raw_values, "NA", "7", "8", "TRUE", "1", "\u00c9vry", "\u6771\u4eac", "", None]
    )
    y = np.tile(np.arange(9), 9)
    assert_same_transform(make_preprocessor(), X, X_new, y)


@pytest.mark.parametrize("value", ["z\u00dcrich", "Zu\u0308rich", "07", "7.0", "no\t"])
def test_ambiguous_spelling_fails_the_run_unless_seen_at_export(value):
    X = make_frame(["no", "Z\u00fcrich", "7"])
    step = make_preprocessor().fit(X)
    with pytest.raises(Exception, match="column 'a' has a value that may be another spelling"):
        run_graph(export_transformer(step, X), make_frame([value]))
    X_new = make_frame([value])
    assert_matches_projection(
        run_graph(export_transformer(step, X_new), X_new), step.transform(X_new)
    )


@pytest.mark.parametrize(
    ("values", "new_values"),
    [
        ([2**60, 2**60 + 1, -3], [-3, 0, 2**60 + 1]),
        ([1.0, 2.5, np.nan], [np.nan, 2.5, 7]),
        (pd.Categorical([3, 5]), pd.Categorical([5, 9])),
    ],
)
def test_numeric_categories_match_transform(values, new_values):
    assert_same_transform(
        make_preprocessor(categorical=["a"]), make_frame(values), make_frame(new_values)
    )


def test_text_tokenization_matches_transform():
    X = make_frame(["Oak table 1.5m", "oak caf\u00e9 chair", "190Nm, n/a", "pine table", "x"] * 2)
    raw_values = [
        "TABLE table oak",
        "N/A",
        "",
        "caf\u00e9-1.5 \u2013 190",
        "a.b.1.5.m",
        "sofa",
        "...",
    ]
    assert_same_transform(make_preprocessor(text=["a"]), X, make_frame(raw_values))
    assert_same_transform(make_preprocessor(text=["a"]), X[:5], make_frame(["oak\u00a0table"]))
    with pytest.raises(Exception, match="column 'a' has characters"):
        run_graph(
            export_transformer(make_preprocessor(text=["a"]).fit(X), X), make_frame(["CAF\u00c9"])
        )


@pytest.mark.parametrize(
    "values", [["1 kg", "2 kg"], ["1 kg", "3 kg", "2 lb"], ["1", "?"], ["2024-01-31", "2024-02-01"]]
)
def test_strings_that_need_parsing_raise_with_column_name(values):
    X = make_frame(values)
    with pytest.raises(ValueError, match="column 'a'.*Convert it"):
        export_transformer(make_preprocessor().fit(X), X)


def test_column_fitted_on_strings_exports_after_dtype_conversion():
    X = pd.DataFrame({"a": ["1 kg", "3 kg", "?"], "b": ["13/01/2024", "01/02/2024", "05/03/2024"]})
    typed = pd.DataFrame({"a": [1, 3, np.nan], "b": pd.to_datetime(X["b"], dayfirst=True)})
    step = make_preprocessor().fit(X)
    assert_matches_projection(run_graph(export_transformer(step, typed), typed), step.transform(X))


X_TRAIN = pd.DataFrame(
    {
        "x": [1.5, 2, np.nan, 9, 4, 3],
        "epoch": 1.7e9 + np.arange(6),
        "city": ["a", "a", "b", "b", "c", np.nan],
        "code": [1, 1, 2, 2, 3, 3],
    }
)
X_NEW = X_TRAIN.assign(
    epoch=X_TRAIN["epoch"] + 3, city=["z", "a", np.nan, "c", "b", "A"], code=range(6)
)


def test_one_hot_encoder_fitted_on_strings_with_missing_values():
    step = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["city"]))
    assert_same_transform(step, X_TRAIN, X_NEW)


@pytest.mark.parametrize(
    ("step", "columns"),
    [
        (StandardScaler(), ["epoch", "code"]),
        (MinMaxScaler(clip=True), [3]),
        (make_pipeline(SimpleImputer(add_indicator=True), MaxAbsScaler()), slice("x", "epoch")),
        (OneHotEncoder(handle_unknown="ignore"), ["city", "code", "x"]),
        (OneHotEncoder(handle_unknown="ignore", drop="first"), [False, False, True, True]),
        (OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=2), ["city", "code"]),
        (
            make_pipeline(
                SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
            ),
            ["city"],
        ),
        (FunctionTransformer(np.log1p), ["code"]),
        (PCA(1), ["epoch", "code"]),
        ("passthrough", ["code"]),
        (make_pipeline(StandardScaler(), PolynomialFeatures(), PCA(2)), ["epoch", "code"]),
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), ["code"]),
    ],
)
def test_user_column_transformer_matches_transform(step, columns):
    transformer = ColumnTransformer([("step", step, columns)], transformer_weights={"step": 2})
    assert_same_transform(transformer, X_TRAIN, X_NEW)


def test_handle_unknown_error_fails_the_run_on_unseen_category():
    step = make_column_transformer((OneHotEncoder(), ["city"])).fit(X_TRAIN)
    with pytest.raises(Exception, match="column 'city' has an unseen category"):
        run_graph(export_transformer(step, X_TRAIN), X_NEW)


def test_step_unsupported_by_skl2onnx_raises_with_column_names():
    step = make_column_transformer((FunctionTransformer(np.cbrt), ["code"])).fit(X_TRAIN)
    with pytest.raises(ValueError, match=r"FunctionTransformer.*\['code'\]"):
        export_transformer(step, X_TRAIN)


@pytest.mark.parametrize(
    ("step", "name", "reason"),
    [
        (OrdinalEncoder(), "city", "accepts unseen values"),
        (OrdinalEncoder(), "code", "accepts unseen values"),
        (KNNImputer(), "x", "calls local functions"),
    ],
)
def test_unusable_skl2onnx_graph_raises_with_step_name(step, name, reason):
    X = X_TRAIN.fillna({"city": "a"})
    with pytest.raises(ValueError, match=rf"{type(step).__name__}.*'{name}'.*{reason}.*Apply it"):
        export_transformer(make_column_transformer((step, [name])).fit(X), X)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_skl2onnx_step_keeps_its_check_for_finite_input(value):
    X = make_frame([-1.0, 2.0])
    step = Binarizer()
    assert_same_transform(step, X, X)
    with pytest.raises(Exception, match="NaN or infinity"):
        run_graph(export_transformer(step, X), make_frame([value]))


HOURS = np.arange(0, 24_000, 120).astype("timedelta64[h]")


@pytest.mark.parametrize(
    "arrow_type",
    [
        *(pa.timestamp("s"), pa.timestamp("ms", "Asia/Tokyo"), pa.timestamp("ns")),
        *(pa.date32(), pa.date64(), pa.duration("s"), pa.duration("us")),
    ],
    ids=str,
)
def test_temporal_columns_are_fed_as_their_underlying_integers(arrow_type):
    times = HOURS if pa.types.is_duration(arrow_type) else np.datetime64("2020") + HOURS
    table = pa.table({"a": pa.array(times.astype(f"{times.dtype.char}8[s]")).cast(arrow_type)})
    counts = table["a"].cast(pa.int32() if arrow_type == pa.date32() else pa.int64()).to_numpy()
    as_polars = pl.from_arrow(table)
    for X, feed in [
        (table, counts),
        (table.to_pandas(types_mapper=pd.ArrowDtype), counts),
        (as_polars, as_polars["a"].cast(pl.Int64).to_numpy()),
    ]:
        step = make_preprocessor().fit(X)
        session = open_session(export_transformer(step, X))
        (result,) = session.run(None, {"a": feed.astype(np.int64)[:, None]})
        assert_matches_projection(result, step.transform(X))


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        (pd.period_range("2020-01", periods=3, freq="M"), "to_timestamp"),
        ([b"north", b"south"], "Decode"),
        (pd.Series(["None", "Brick", None], dtype=object), "Fill its missing values"),
    ],
)
def test_unsupported_column_values_raise_with_fix(values, fix):
    X = make_frame(values)
    with pytest.raises(ValueError, match=f"column 'a'.*{fix}"):
        export_transformer(make_preprocessor().fit(X), X)


def test_category_named_none_is_distinct_from_missing_value():
    X = make_frame(["None", "Brick", ""])
    assert_same_transform(make_preprocessor(), X, X)


@pytest.mark.filterwarnings("error")
def test_export_checks_missing_values_even_if_x_has_none(fitted_pipeline, auto_mpg):
    X = auto_mpg[0].dropna()
    to_onnx(fitted_pipeline, X)
    zero_filling = copy.deepcopy(fitted_pipeline)
    zero_filling.predict = lambda X: fitted_pipeline.predict(X.fillna({"horsepower": 0}))
    with pytest.raises(ValueError, match="column '.*differ from predict for a missing value"):
        to_onnx(zero_filling, X)
