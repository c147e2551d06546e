"""Tracing outputs to input columns, adding categories in a warm start, and the fast path."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from conftest import make_plain_regressor
from frames import get_column_types, make_column, make_mixed_frame, to_dense, transform_in_pipeline
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from stored_tables import FIXTURES

from skmpg import make_mpg_pipeline, make_preprocessor, summarize

pytestmark = pytest.mark.filterwarnings("ignore:Column")


GRADES = ["Low", "Mid", "High"]


def make_quick_pipeline(*, is_sparse=False, **params):
    return make_mpg_pipeline(make_plain_regressor(epochs=1, **params), sparse=is_sparse)


def get_output_indices(preprocessor, column_name):
    names = preprocessor.get_feature_names_out()
    return np.flatnonzero([name.partition("__")[2].startswith(column_name) for name in names])


def assert_traced(pipe):
    """Assert that each column's importance is the sum over the outputs that have its name."""
    importances = pipe[-1].feature_importances_
    summary = summarize(pipe)
    assert list(summary.index) == list(pipe[0].feature_names_in_)
    indices = [get_output_indices(pipe[0], name) for name in summary.index]
    assert sorted(np.concatenate(indices)) == list(range(len(importances)))
    assert summary.importance.tolist() == pytest.approx([importances[i].sum() for i in indices])


@pytest.mark.parametrize("is_sparse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_output_belongs_to_one_column(is_sparse):
    X, y = make_mixed_frame(1500)
    X = X.assign(incomplete=[1.0, 2.0, np.nan] * 500)
    pipe = make_quick_pipeline(is_sparse=is_sparse).fit(X, y)
    assert_traced(pipe)
    assert get_column_types(X)[:4] == ["numeric", "time", "categorical", "text"]
    names = pipe[0].get_feature_names_out()
    summary = summarize(pipe)
    assert {"time__when_elapsed", "time__when_sunday"} <= set(names)
    dates = pd.to_datetime(X["when"], dayfirst=True)
    assert (summary.low["when"], summary.high["when"]) == (dates.min(), dates.max())
    assert (len(get_output_indices(pipe[0], "when")) > dates.dt.date.nunique()) == is_sparse
    assert any("_has_" in name for name in names[get_output_indices(pipe[0], "title")])
    incomplete_names = names[get_output_indices(pipe[0], "incomplete")]
    assert list(incomplete_names) == ["numeric__incomplete", "numeric__incomplete_missing"]
    assert summary.missing["incomplete"] == pytest.approx(1 / 3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_unpickled_preprocessor_is_traced():
    assert_traced(pickle.loads((FIXTURES / "format_2_tables.pkl").read_bytes())["sparse"][0])


@pytest.mark.parametrize(
    ("make_frame", "order"),
    [
        (lambda values, order: pd.DataFrame({"a": pd.Categorical(values, order, True)}), GRADES),
        (
            lambda values, order: pl.DataFrame({"a": pl.Series(values, dtype=pl.Enum(order))}),
            GRADES,
        ),
        (lambda values, order: pd.DataFrame({"a": values}), [False, True]),
    ],
    ids=["pandas", "polars", "boolean"],
)
def test_a_constraint_follows_the_order_of_the_categories(make_frame, order):
    indices = np.arange(600) % len(order)
    X = make_frame([order[index] for index in indices], order)
    params = {"monotonic_cst": {"a": 1}, "learning_rate": 0.01}
    increasing, decreasing = (
        make_mpg_pipeline(make_plain_regressor(**params))
        .fit(X, sign * indices)
        .predict(X[: len(order)])
        for sign in (1, -1)
    )
    assert_allclose(increasing, range(len(order)), atol=0.2)
    assert (np.diff(decreasing) >= 0).all()


def test_a_constraint_excludes_the_missing_category():
    X = pd.DataFrame({"a": pd.Categorical([*GRADES, None] * 150, GRADES, ordered=True)})
    pipe = make_mpg_pipeline(make_plain_regressor(monotonic_cst={"a": 1}, learning_rate=0.01))
    pipe = pickle.loads(pickle.dumps(pipe.fit(X, [0, 1, 2, 0.5] * 150)))
    assert_allclose(pipe.predict(X[:4]), [0, 1, 2, 0.5], atol=0.2)


def test_a_constraint_on_unordered_categories_raises():
    with pytest.raises(ValueError, match="no order"):
        make_quick_pipeline(monotonic_cst={"shop": 1}).fit(*make_mixed_frame(100))


def test_outputs_that_mix_columns_are_not_traced():
    X = np.random.default_rng(0).normal(size=(20, 3))
    regressor = make_plain_regressor(epochs=1, monotonic_cst={"x2": 1})
    with pytest.raises(ValueError, match="mix it with other columns"):
        make_mpg_pipeline(regressor, scaler=PCA()).fit(X, X[:, 2])
    pipe = make_mpg_pipeline(regressor).fit(X, X[:, 2])
    assert list(summarize(pipe).index) == ["x0", "x1", "x2"]


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_warm_start_appends_unseen_categories(is_sparse):
    X, y = make_mixed_frame(1500)
    X = X.assign(town=["b", "c", "d"] * 500)
    X_new = X[:10].assign(town="a", when="31/12/2020 10:00", size="99 kg")
    pipe = make_quick_pipeline(is_sparse=is_sparse, warm_start=True).fit(X, y)
    old = pipe[0]
    before = to_dense(old.transform(X))
    new = pipe.fit(X_new[X_new.columns[::-1]], y[:10])[0]
    assert_traced(pipe)
    assert_array_equal(to_dense(old.transform(X)), before)
    after = to_dense(new.transform(X))
    added = []
    for name in X:
        old_indices, new_indices = get_output_indices(old, name), get_output_indices(new, name)
        assert_array_equal(after[:, new_indices[: len(old_indices)]], before[:, old_indices])
        added.extend(new_indices[len(old_indices) :])
    assert len(added) == after.shape[1] - before.shape[1] == 1 + is_sparse
    assert to_dense(new.transform(X_new))[:, added].all()


@pytest.mark.slow
@pytest.mark.parametrize(("is_sparse", "width"), [(False, 100), (True, 302)])
def test_warm_start_respects_the_output_width_limit(is_sparse, width):
    pipe = make_quick_pipeline(is_sparse=is_sparse, warm_start=True)
    pipe.fit(make_column(*["x", "y"] * 50), np.arange(100))
    X = make_column(*[f"n{code}" for code in range(300)] * 5)
    result = pipe.fit(X, np.arange(len(X)) % 100)[0].transform(X)
    assert result.shape[1] == width
    assert sparse.issparse(result) == is_sparse


def assert_same_output(actual, expected):
    assert type(actual) is type(expected)
    assert_array_equal(to_dense(actual), to_dense(expected))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "scaler",
    [
        *(StandardScaler(), StandardScaler(with_mean=False), StandardScaler(with_std=False)),
        *(MinMaxScaler((1, 3), clip=True), RobustScaler(with_centering=False), MaxAbsScaler()),
    ],
    ids=repr,
)
def test_fast_path_output_is_identical_to_transform(scaler, is_sparse, monkeypatch):
    X = make_mixed_frame()[0].assign(incomplete=[1.0, 2.0, np.nan] * 200, count=np.arange(600))
    fitted = make_preprocessor(scaler, sparse=is_sparse).fit(X)
    X_new = X.iloc[:40, ::-1].assign(count=np.arange(40) * 50 - 99, extra=[[1]] * 40)
    frames = [X_new, X_new[:1], X_new[2:3], pl.DataFrame(X_new.to_dict("list"))]
    expected = list(map(fitted.transform, frames))
    monkeypatch.delattr(ColumnTransformer, "transform")
    for frame, matrix in zip(frames, expected, strict=True):
        assert_same_output(transform_in_pipeline(fitted, frame), matrix)
    assert_same_output(transform_in_pipeline(fitted, X_new[:1].to_dict("records")), expected[1])


@pytest.mark.parametrize(
    "modify",
    [
        lambda step: step.set_params(numeric__scaler=PCA()),
        lambda step: step.set_params(transformer_weights={"time": 2}),
        lambda step: step.set_params(text="drop"),
        lambda step: clone(step.set_output(transform="pandas")),
        lambda step: step.set_output(transform="polars"),
    ],
)
def test_fast_path_falls_back_for_modified_preprocessors(modify):
    X = make_mixed_frame(100)[0]
    fitted = pickle.loads(pickle.dumps(modify(make_preprocessor()).fit(X)))
    assert_same_output(transform_in_pipeline(fitted, X), fitted.transform(X))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_fast_path_preserves_dataframe_output():
    X = make_mixed_frame(100)[0]
    stored = pickle.loads((FIXTURES / "format_2_tables.pkl").read_bytes())["constrained"][0][0]
    assert isinstance(transform_in_pipeline(stored, X.assign(age=40)[:1]), pd.DataFrame)
    fitted = make_preprocessor().fit(X)
    with sklearn.config_context(transform_output="pandas"):
        assert isinstance(transform_in_pipeline(fitted, X), pd.DataFrame)


def test_fast_path_preserves_input_validation_errors():
    X = make_mixed_frame(100)[0]
    for X_train, X_invalid, message in [
        (X, X.drop(columns="shop"), "missing.*shop"),
        (X, X[:0], "at least one row"),
        (X.to_numpy(), X.to_numpy()[:, 1:], "4 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            transform_in_pipeline(make_preprocessor().fit(X_train), X_invalid)
