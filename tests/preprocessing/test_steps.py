"""scikit-learn compatibility of the column steps, and of the pipeline that contains them."""

import html
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import skops.io
from frames import encode_frame, get_column_types, make_column, make_mixed_frame
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils import estimator_checks, estimator_html_repr

from skmpg import KerasMPGRegressor, make_mpg_pipeline, make_preprocessor
from skmpg.columns import LevelEncoder, NumberReader, TextEncoder, TimeEncoder

STEPS = [NumberReader(), TimeEncoder(), LevelEncoder(), TextEncoder()]
FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1_tables.pkl"


@estimator_checks.parametrize_with_checks([*STEPS, LevelEncoder(True), TextEncoder(True)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("step", STEPS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ],
)
def test_checks_of_feature_names(step, check):
    check(type(step).__name__, step)


def test_each_column_is_assigned_to_one_step():
    X = make_mixed_frame()[0]
    assert get_column_types(X) == ["numeric", "time", "categorical", "text", "categorical"]
    assert get_column_types(X, text=["shop"], categorical=["when"], numeric=[-1]) == [
        *("numeric", "categorical", "text", "text", "numeric")
    ]
    step = make_preprocessor().fit(X)
    assert step["categorical"].feature_names_in_.tolist() == ["shop", "new"]
    assert step["numeric"]["reader"].read_as_ == {"size": "numbers in kg"}
    assert step["time"].read_as_ == {"when": "timestamps, day first"}


@pytest.mark.skipif(
    tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 9),
    reason="older versions display a ColumnTransformer as it was before fit",
)
def test_html_repr_lists_the_escaped_column_names_of_each_step():
    X, y = make_mixed_frame()
    markup = estimator_html_repr(
        make_mpg_pipeline(Ridge()).fit(X.rename(columns={"new": "<i>"}), y)
    )
    assert f"<pre>shop\n{html.escape('<i>')}</pre>" in markup
    assert "<i>" not in markup


@pytest.mark.parametrize("is_sparse", [False, True])
def test_output_is_independent_of_batch_and_container(is_sparse):
    X = make_mixed_frame()[0]
    expected = encode_frame(X, sparse=is_sparse)
    assert_allclose(encode_frame(X, X_test=X[7:8], sparse=is_sparse), expected[7:8])
    for other in (X.to_numpy(), pl.DataFrame(X.to_dict("list"))):
        assert_allclose(encode_frame(other, sparse=is_sparse), expected)
        assert_allclose(encode_frame(X, X_test=other, sparse=is_sparse), expected)


@pytest.mark.parametrize(
    ("regressor", "is_sparse"),
    [
        (Ridge(), True),
        (TransformedTargetRegressor(Ridge()), True),
        (KerasMPGRegressor(), True),
        (KerasMPGRegressor(embedding_size=0), False),
        (BayesianRidge(), False),
    ],
)
def test_output_sparsity_depends_on_the_regressor(regressor, is_sparse):
    result = make_mpg_pipeline(regressor)[0].fit_transform(make_mixed_frame()[0])
    assert sparse.issparse(result) == is_sparse


@pytest.mark.parametrize("regressor", [Ridge(), BayesianRidge()])
def test_every_column_type_is_learned(regressor):
    pipe = make_mpg_pipeline(regressor).fit(*make_mixed_frame())
    assert pipe.score(*make_mixed_frame(seed=1)) > 0.95


@pytest.mark.parametrize("regressor", [SVR(), DecisionTreeRegressor()])
def test_sparse_output_is_a_csr_matrix_with_int32_indices(regressor):
    X, y = make_mixed_frame()
    pipe = make_mpg_pipeline(regressor).fit(X, y)
    for rows in (X, X[:1]):
        result = pipe[0].transform(rows)
        assert (type(result), result.indices.dtype) == (sparse.csr_matrix, np.int32)
        assert len(pipe.predict(rows)) == len(rows)


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("catboost", "CatBoostRegressor", {"verbose": 0, "allow_writing_files": False}),
        ("lightgbm", "LGBMRegressor", {"verbose": -1, "n_jobs": 1}),
    ],
)
def test_boosting_libraries_accept_the_output(library, name, options):
    model = getattr(pytest.importorskip(library), name)(n_estimators=30, **options)
    assert make_mpg_pipeline(model).fit(*make_mixed_frame()).score(*make_mixed_frame(seed=1)) > 0.8


def test_set_output_and_global_config_give_the_same_model():
    X, y = make_mixed_frame()
    pipe = clone(make_mpg_pipeline(Ridge()).set_output(transform="pandas")).fit(X, y)
    with sklearn.config_context(transform_output="pandas"):
        other = make_mpg_pipeline(Ridge()).fit(X, y)
    assert "numeric__size" in pipe[-1].feature_names_in_
    assert_array_equal(pipe[-1].coef_, other[-1].coef_)


def test_columns_constrained_by_name_have_one_numeric_output():
    constraints = {"numeric__size": 1, "numeric__when": -1, "numeric__new": 1}
    model = HistGradientBoostingRegressor(max_iter=5, monotonic_cst=constraints)
    names = make_mpg_pipeline(model).fit(*make_mixed_frame())[-1].feature_names_in_
    assert [n for n in names if not n.startswith(("categorical", "text"))] == list(constraints)


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"age": [30, None], "age_missing": [0, 1], "age_missing_2": [2, 3]}),
        pd.DataFrame({"a": ["b_c", "d"], "a_b": ["c", "d"]}),
    ],
)
def test_output_names_are_unique_and_numeric_columns_keep_their_names(X):
    result = make_preprocessor().set_output(transform="pandas").fit_transform(X)
    assert result.columns.is_unique
    numbers = [f"numeric__{name}" for name in X.select_dtypes("number")]
    assert list(result.columns[: len(numbers)]) == numbers


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("values", [[["a"], ["a", "b"]], [{"a": 1}, {"a": 2}]])
def test_nested_values_raise_with_the_column_name(make_frame, values):
    with pytest.raises(TypeError, match="Column 'tags' holds lists"):
        encode_frame(make_frame({"tags": values}))


@pytest.mark.parametrize("name", ["size", "when", "shop", "title", "new"])
@pytest.mark.parametrize("missing_value", [np.nan, ""])
def test_column_that_is_empty_in_transform_warns(name, missing_value):
    X = make_mixed_frame()[0]
    with pytest.warns(UserWarning, match=f"'{name}' is empty") as caught:
        assert np.isfinite(encode_frame(X, X_test=X.assign(**{name: missing_value}))).all()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_few_missing_values_do_not_warn_if_frequent_in_fit():
    assert_array_equal(
        encode_frame(make_column(1, None), X_test=make_column(None, None), scaler="minmax"),
        [[0, 1]] * 2,
    )


@pytest.mark.parametrize("fit", [LevelEncoder().fit, make_mpg_pipeline(Ridge()).fit])
def test_lazy_frame_raises_and_suggests_collect(fit):
    with pytest.raises(TypeError, match="collect"):
        fit(pl.LazyFrame({"a": [1, 2]}))


def test_pickle_refers_only_to_public_classes():
    X, y = make_mixed_frame()
    pipe = make_mpg_pipeline(Ridge()).fit(X, y)
    stored = pickle.dumps(pipe)
    assert b"_preprocessing" not in stored
    assert_array_equal(pickle.loads(stored).predict(X), pipe.predict(X))
    stored = skops.io.dumps(pipe)
    trusted = skops.io.get_untrusted_types(data=stored)
    assert {name.rpartition(".")[0] for name in trusted} <= {
        "skmpg.columns",
        "skmpg.pipeline",
        "numpy",
    }
    assert_array_equal(skops.io.loads(stored, trusted=trusted).predict(X), pipe.predict(X))


def test_newer_format_version_raises_and_suggests_upgrade():
    state = LevelEncoder().fit(make_column("a")).__getstate__()
    state["_format_version"] += 1
    with pytest.raises(ValueError, match="upgrade skmpg"):
        LevelEncoder().__setstate__(state)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:Column")
class TestFormat1:
    """Pipelines that skmpg 0.1.0 pickled under scikit-learn 1.7.2.

    They have dates, missing values and categorical features.
    """

    @pytest.fixture
    def stored(self):
        stored = pickle.loads(FORMAT_1.read_bytes())
        X_test = stored["later"] = pd.DataFrame(stored["later"])
        X_test["stamp"] = pd.to_datetime(X_test["stamp"]).dt.tz_convert("Asia/Tokyo")
        X_test["wait"] = pd.to_timedelta(X_test["wait"])
        return stored

    @pytest.mark.parametrize("name", ["network", "listed", "frames"])
    def test_predicts_the_same(self, stored, name):
        pipe, predictions, names = stored[name]
        for loaded in (pipe, pickle.loads(pickle.dumps(pipe))):
            assert_allclose(loaded.predict(stored["later"]), predictions, rtol=1e-9)
            assert loaded[0].get_feature_names_out().tolist() == names
        assert "LevelEncoder" in estimator_html_repr(pipe[0])

    def test_a_refit_drops_no_column(self, stored):
        X, y = make_mixed_frame()
        for pipe in (stored["unfitted"], clone(stored["frames"][0])):
            assert sum(len(columns) for *_, columns in pipe.fit(X, y)[0].transformers_) == 5
