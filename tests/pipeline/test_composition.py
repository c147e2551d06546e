"""Nested wrappers and replaced steps behave as the equivalent flat pipeline does."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import compute_rmse, make_default_pipeline, make_regressor, make_visits
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn import config_context
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, ShuffleSplit, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    StandardScaler,
)

from skmpg import (
    compare_baselines,
    explain,
    make_mpg_pipeline,
    make_preprocessor,
    predict_interval,
    summarize,
    to_onnx,
)
from skmpg.pipeline import MPGPipeline

pytestmark = [
    pytest.mark.filterwarnings("ignore:Column"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


def make_sales():
    """Return 60 days of 6 items, sorted by item, so that the row order is not the time."""
    days, rng = pd.date_range("2023-01-01", periods=60), np.random.default_rng(0)
    X = pd.DataFrame([(f"item{i}", day) for i in range(6) for day in days], columns=["item", "day"])
    X["price"], X["stock"] = rng.uniform(1, 9, (2, len(X)))
    return X, (X["price"] + X.index // 60 + 0.1 * rng.normal(size=len(X))).to_numpy()


def make_temporal_regressor(**params):
    return make_regressor(epochs=4, validation_split=TimeSeriesSplit(5), **params)


def count_validation_days(regressor, X):
    return X["day"][regressor.validation_indices_[0]].nunique()


class UnnamedIdentity(TransformerMixin, BaseEstimator):
    """A user's transformer without fitted attributes or output names."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X


REPLACEMENTS = [
    {},
    {"numeric__scaler": MinMaxScaler()},
    {"numeric__scaler": FunctionTransformer(np.log1p, np.expm1)},
    {"numeric__scaler": PCA()},
    {"categorical": OneHotEncoder()},
    {"text": "drop"},
]
TRANSFORMER_WRAPPERS = [
    lambda step, X: make_pipeline(step),
    lambda step, X: Pipeline([("skip", "passthrough"), ("step", step), ("none", None)]),
    lambda step, X: make_pipeline(FunctionTransformer(), step),
    lambda step, X: FeatureUnion([("dropped", "drop"), ("step", step)]),
    lambda step, X: FrozenEstimator(step.fit(X, None)),
]
MODEL_WRAPPERS = [
    lambda model: TransformedTargetRegressor(model),
    lambda model: GridSearchCV(model, {}, cv=ShuffleSplit(1, random_state=0)),
    lambda model: make_pipeline(model),
]


def apply_random_wrappers(rng, wrappers, estimator, *arguments):
    for index in rng.integers(len(wrappers), size=rng.integers(3)):
        estimator = wrappers[index](estimator, *arguments)
    return estimator


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 24))]
)
def test_random_nesting_equals_the_flat_pipeline(seed):
    (X, y), rng = make_sales(), np.random.default_rng(seed)

    def make_step():
        replacement = pickle.loads(pickle.dumps(REPLACEMENTS[seed % len(REPLACEMENTS)]))
        return make_preprocessor().set_params(**replacement)

    flat = MPGPipeline([("preprocess", make_step()), ("regressor", make_temporal_regressor())])
    step = apply_random_wrappers(rng, TRANSFORMER_WRAPPERS, make_step(), X)
    regressor = apply_random_wrappers(rng, MODEL_WRAPPERS, make_temporal_regressor())
    inner = MPGPipeline([("preprocess", step), ("regressor", regressor)])
    nested = apply_random_wrappers(rng, MODEL_WRAPPERS, inner)
    flat.fit(X, y)
    nested = pickle.loads(pickle.dumps(nested.fit(X, y)))
    nested = FrozenEstimator(nested) if seed % 2 else nested

    assert 9 <= count_validation_days(flat[-1], X) <= 11
    assert_allclose(nested.predict(X), flat.predict(X), atol=1e-9)
    assert_allclose(predict_interval(nested, X), predict_interval(flat, X), atol=1e-9)
    assert_frame_equal(summarize(nested, X), summarize(flat, X))
    assert_frame_equal(explain(nested, X[:2], X[::40]), explain(flat, X[:2], X[::40]), atol=1e-8)

    expected = predict_interval(inner.fit(X, y), X)
    for model in (flat, inner):
        with pytest.raises(ValueError, match="NaN"):
            model.fit(X.assign(price=10 * X["price"]), np.where(X.index % 2, np.nan, y))
        assert_allclose(predict_interval(model, X), expected, atol=1e-9)


@pytest.mark.parametrize("replacement", [{"numeric": "drop"}, {"numeric": UnnamedIdentity()}])
def test_an_unknown_transformer_hides_only_its_own_columns(replacement):
    X, y = make_sales()
    model = make_mpg_pipeline(make_temporal_regressor())
    model["preprocess"].set_params(**replacement)
    assert 9 <= count_validation_days(model.fit(X, y)[-1], X) <= 11
    assert summarize(model).loc["item", "levels"] == 6


@pytest.mark.parametrize("position", [0, 1])
def test_an_inserted_step_keeps_the_date_column(position):
    X, y = make_sales()
    model = make_mpg_pipeline(make_temporal_regressor())
    model.steps.insert(position, ("inserted", [UnnamedIdentity(), MaxAbsScaler()][position]))
    assert 9 <= count_validation_days(model.fit(X, y)[-1], X) <= 11


def test_a_constraint_holds_beside_an_unknown_transformer_and_raises_behind_one():
    X, y = make_sales()
    model = make_default_pipeline(epochs=4, monotonic_cst={"price": -1})
    model.set_params(preprocess__categorical=OneHotEncoder()).fit(X, y)
    assert (model.predict(X.assign(price=X["price"] + 1)) <= model.predict(X)).all()
    union = FeatureUnion([("all", make_preprocessor()), ("mixed", make_preprocessor(PCA()))])
    for params in (
        {"preprocess__numeric__scaler": FunctionTransformer(np.negative)},
        {"preprocess": union},
    ):
        with pytest.raises(ValueError, match="'price', but a transformer"):
            model.set_params(**params).fit(X, y)


@pytest.mark.parametrize("routing", [False, True])
def test_a_search_may_swap_the_regressor(routing):
    X, y = make_sales()
    candidates = [make_temporal_regressor(), Ridge(alpha=1e9)]
    search = GridSearchCV(TransformedTargetRegressor(Ridge()), {"regressor": candidates}, cv=2)
    with config_context(enable_metadata_routing=routing):
        make_mpg_pipeline(search).fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert 9 <= count_validation_days(search.best_estimator_.regressor_, X) <= 11
    assert b"_preprocessing" not in pickle.dumps(search)


@pytest.mark.slow
def test_the_workers_of_an_inner_search_get_the_schema():
    X, y = make_sales()
    regressor = make_regressor(
        epochs=2, monotonic_cst={"price": 1}
    )  # The name requires the schema.
    search = GridSearchCV(regressor, {}, cv=2, n_jobs=2, error_score="raise")
    assert np.isfinite(make_mpg_pipeline(search).fit(X, y)[-1].best_score_)


def test_an_outer_scaler_that_x_val_or_a_warm_start_bypasses_raises():
    X, y = make_sales()
    X = 1000 + 100 * X[["price", "stock"]].to_numpy()
    model = make_pipeline(StandardScaler(), make_default_pipeline(epochs=4, warm_start=True))
    params = {"mpgpipeline__regressor__X_val": X[300:], "mpgpipeline__regressor__y_val": y[300:]}
    with pytest.raises(ValueError, match="X_val is on another scale"):
        model.fit(X[:300], y[:300], **params)
    with pytest.raises(ValueError, match="warm_start"):
        model.fit(X[:200], y[:200]).fit(2 * X[200:], y[200:])


def test_a_warm_start_accepts_a_fraction_that_reaches_one():
    X, y = make_sales()
    X = X.assign(price=10 + X["price"], stock=(X["stock"] / 8).clip(upper=1))
    model = make_default_pipeline(epochs=4, warm_start=True).fit(X[:200], y[:200])
    assert model.fit(X[200:], y[200:])[-1].n_iter_ == 8


class RunningMaximum(UnnamedIdentity):
    def fit(self, X, y=None):
        vars(self).setdefault("maxima_", []).append(X.max())
        return self

    def transform(self, X):
        return X / self.maxima_[-1]


def test_a_failed_fit_restores_state_that_a_step_modifies_in_place():
    X, y = make_sales()
    model = make_mpg_pipeline(Ridge())
    model.steps.insert(1, ("scale", RunningMaximum()))
    expected = model.fit(X, y).predict(X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X.assign(price=X["price"] ** 4), y * np.nan)
    assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize(
    "regressor",
    [
        GradientBoostingRegressor(n_estimators=50, warm_start=True, random_state=0),
        RandomForestRegressor(n_estimators=50, warm_start=True, random_state=0),
        SGDRegressor(warm_start=True, random_state=0),
    ],
    ids=type,
)
def test_a_warm_start_of_another_regressor_keeps_the_preprocessing(regressor):
    X, y = make_visits(400, 5)
    model, is_high = make_mpg_pipeline(regressor).fit(X, y), X["dose"] > 0
    expected = model[:-1].transform(X)
    if hasattr(regressor, "n_estimators"):
        regressor.set_params(n_estimators=51)
    assert model.fit(X[is_high], y[is_high]).score(X, y) > 0.9
    assert_array_equal(model[:-1].transform(X), expected)


@pytest.mark.parametrize(
    "wrap",
    [*TRANSFORMER_WRAPPERS[:4], lambda step, X: make_pipeline(UnnamedIdentity(), step)],
)
def test_a_warm_start_learns_new_categories_in_a_nested_preprocessor(wrap):
    X, y = make_visits(600, 5)
    model = make_default_pipeline(warm_start=True)
    model.set_params(preprocess=wrap(model["preprocess"], X))
    model.steps.insert(1, ("select", "passthrough"))
    model.fit(X, y).fit(*make_visits(1200, 8, seed=1))
    X, y = make_visits(500, 8, seed=2)
    assert compute_rmse(model.predict(X), y) < 0.45


def test_a_warm_start_widens_beside_a_replaced_transformer():
    model = make_default_pipeline(warm_start=True).set_params(
        preprocess__numeric__scaler=FunctionTransformer(np.negative)
    )
    model.fit(*make_visits(600, 5)).fit(*make_visits(1200, 8, seed=1))
    X, y = make_visits(500, 8, seed=2)
    assert compute_rmse(model.predict(X), y) < 0.45


@pytest.mark.parametrize("case", ["empty", "words", "frozen", "scaled", "encoder", "regressor"])
def test_a_warm_start_names_the_column_that_it_cannot_use(case):
    (X, y), (X_new, y_new) = make_visits(300, 200), make_visits(300, np.arange(300, 310), seed=1)
    model = make_default_pipeline(warm_start=True, epochs=2)
    if case == "empty":
        X["clinic"] = None
    elif case == "words":
        X["clinic"] = "old " + X["clinic"] + " ward " + X.index.astype(str)
        X_new["clinic"] = "new " + X_new["clinic"] + " wing " + X.index.astype(str)
    elif case == "frozen":
        model.set_params(preprocess=FrozenEstimator(make_preprocessor().fit(X)))
    elif case == "scaled":
        model.steps.insert(1, ("scale", MaxAbsScaler()))
    elif case == "encoder":
        model.set_params(preprocess__categorical=OneHotEncoder(handle_unknown="ignore"))
    else:
        model.set_params(regressor=SGDRegressor(warm_start=True))
    model.fit(X, y)
    with pytest.warns(UserWarning, match="'clinic' has data that the fitted preprocessing"):
        model.fit(X_new, y_new)


def test_an_ordinary_warm_start_does_not_warn():
    X, y = make_sales()
    X["title"] = "red " + X["item"] + " size " + (X.index // 2).astype(str)
    model = make_default_pipeline(warm_start=True, epochs=2).fit(X[:300], y[:300])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Column")
        assert model.fit(X, y)[-1].n_iter_ == 4


def test_a_warm_start_with_a_new_transformer_raises():
    model = make_default_pipeline(warm_start=True, epochs=2).fit(*make_visits(100, 5))
    with pytest.raises(NotFittedError, match="warm_start=False"):
        model.set_params(preprocess=make_preprocessor()).fit(*make_visits(100, 5))


def test_a_warm_start_grows_no_faster_than_a_fit_from_scratch():
    X, y = make_visits(6000, 1000, seed=1)
    warm = make_default_pipeline(warm_start=True, epochs=2).fit(*make_visits(1000, 50)).fit(X, y)
    cold = make_default_pipeline(warm_start=True, epochs=2).fit(X, y)
    assert len(pickle.dumps(warm)) < 1.5 * len(pickle.dumps(cold))


def test_score_uses_the_measured_targets():
    (X, y), weight = make_sales(), np.arange(360) % 3
    Y = np.column_stack([np.where(X.index % 7, y, np.nan), X["stock"] - y])
    model, is_measured = make_default_pipeline(epochs=20).fit(X, Y), X.index % 7 > 0
    first, second = model.predict(X).T
    expected = [
        r2_score(y[is_measured], first[is_measured], sample_weight=weight[is_measured]),
        r2_score(Y[:, 1], second, sample_weight=weight),
    ]
    assert model.score(X, Y, sample_weight=weight) == pytest.approx(np.mean(expected))
    assert np.isfinite(cross_val_score(model, X, Y, cv=2, error_score="raise")).all()


def test_records_work_wherever_a_data_frame_does():
    X, y = make_visits(200, 5)
    X.loc[::7, "dose"] = np.nan
    records = [row.dropna().to_dict() for _, row in X.iterrows()]
    model, first = make_default_pipeline(epochs=4).fit(records, y), records[:1]
    assert first == [{"clinic": X["clinic"][0]}]
    assert_array_equal(
        model.predict(first), make_default_pipeline(epochs=4).fit(X, y).predict(X[:1])
    )
    assert_array_equal(predict_interval(model, first), predict_interval(model, X[:1]))
    assert_array_equal(model[:-1].transform(first), model[0].transform(X[:1]))
    assert_array_equal(make_preprocessor().fit_transform(records), model[0].transform(records))
    assert_frame_equal(summarize(model, first), summarize(model, X[:1]))
    assert_frame_equal(explain(model, first, records), explain(model, X[:1], X))
    with pytest.raises(ValueError, match="missing.*clinic"):
        model.predict([{"dose": 1.0}])
    numbers = X[["dose"]].fillna(0)
    bare = make_regressor(epochs=4).fit(numbers.to_dict("records"), y)
    assert_array_equal(bare.predict(numbers.to_dict("records")), bare.predict(numbers))


@pytest.mark.parametrize("wrap", TRANSFORMER_WRAPPERS)
def test_a_nested_preprocessor_exports_and_compares(wrap):
    X, y = make_visits(200, 5)
    model = make_pipeline(wrap(make_preprocessor(), X), make_regressor(epochs=2)).fit(X, y)
    graph = to_onnx(FrozenEstimator(model), X, quantiles=[0.1, 0.9]).graph
    assert [value.name for value in graph.input] == ["clinic", "dose"]
    result = compare_baselines(X, y, model, baselines=[Ridge()], cv=2, random_state=0)
    assert result.loc["Ridge", "r2"] > 0.9
