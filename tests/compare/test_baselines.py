"""Baselines get the same data and transforms as the network, which most tests replace for speed."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import make_nonlinear_data, make_regressor
from scipy import sparse
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import BayesianRidge, LinearRegression, Ridge
from sklearn.metrics import make_scorer, mean_tweedie_deviance
from sklearn.model_selection import GridSearchCV, GroupKFold, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skmpg import KerasMPGRegressor, compare_baselines, make_mpg_pipeline

TWO_FOLDS = [(np.arange(0, 300, 2), np.arange(1, 300, 2)), (np.arange(150), np.arange(150, 300))]


class ConstantRegressor(KerasMPGRegressor):
    """Has the parameters of ``KerasMPGRegressor``, and always predicts 1."""

    def fit(self, X, y, sample_weight=None):
        self.target_shape_ = np.shape(y)[1:]
        return self

    def __sklearn_is_fitted__(self):
        return hasattr(self, "target_shape_")

    def predict(self, X):
        return np.ones((X.shape[0], *self.target_shape_))


@pytest.fixture
def recorded_groups():
    return []


@pytest.fixture
def spy(recorded_groups):
    class Spy(RegressorMixin, BaseEstimator):
        def __init__(self, unused_param=0):
            self.unused_param = unused_param

        def fit(self, X, y, groups=None):
            recorded_groups.append(groups)
            self.mean_ = np.mean(y)
            return self

        def predict(self, X):
            return np.full(len(X), self.mean_)

    return Spy()


def make_shop_data(row_count=1500, shop_count=12):
    rng = np.random.default_rng(0)
    shop = rng.integers(shop_count, size=row_count)
    X = pd.DataFrame({"shop": [f"s{code}" for code in shop], "x": rng.normal(size=row_count)})
    y = rng.normal(size=shop_count)[shop] + np.abs(X["x"]) + 0.1 * rng.normal(size=row_count)
    X.loc[::50, "x"] = X.loc[::70, "shop"] = None
    return X, y


def convert_to_polars(X):
    return pl.DataFrame(X.astype(object).where(X.notna(), None).to_dict("list"))


def wrap_in_log_transform(model):
    return TransformedTargetRegressor(model, func=np.log, inverse_func=np.exp)


def test_reference_defaults_to_best_linear_model():
    X, y = make_nonlinear_data()
    default, overridden = (
        compare_baselines(X, y, Ridge(), reference=name, cv=TWO_FOLDS)
        for name in (None, "boosting")
    )
    assert default.gain["boosting"] > 0 == default.gain.drop(["network", "boosting"]).max()
    assert overridden.gain.tolist() == pytest.approx(default.gain - default.gain["boosting"])


@pytest.mark.parametrize(
    "wrap_model",
    [
        wrap_in_log_transform,
        lambda model: wrap_in_log_transform(make_mpg_pipeline(model)),
        lambda model: GridSearchCV(make_mpg_pipeline(wrap_in_log_transform(model)), {}, cv=2),
    ],
)
def test_every_model_gets_the_target_transform_once(wrap_model):
    X, y = make_nonlinear_data()
    baselines = {
        "unwrapped": LinearRegression(),
        "with preprocessing": make_mpg_pipeline(LinearRegression()),
        "with target transform": wrap_in_log_transform(LinearRegression()),
    }
    comparison = compare_baselines(
        X, np.exp(y), wrap_model(LinearRegression()), baselines=baselines, cv=2
    )
    assert comparison.gain.tolist() == pytest.approx([0] * 4, abs=1e-9)


@pytest.mark.parametrize("enable_routing", [False, True])
@pytest.mark.parametrize(
    "wrap_model",
    [
        lambda spy: GridSearchCV(spy, {"unused_param": [1]}, cv=GroupKFold(2)),
        lambda spy: RandomizedSearchCV(spy, [{"unused_param": [1]}], n_iter=1, cv=2),
        lambda spy: GridSearchCV(make_mpg_pipeline(spy), {"regressor__unused_param": [1]}, cv=2),
        lambda spy: wrap_in_log_transform(
            make_mpg_pipeline(GridSearchCV(spy, {"unused_param": [1]}, cv=GroupKFold(2)))
        ),
    ],
)
def test_search_and_inner_model_receive_complete_groups(
    wrap_model, enable_routing, spy, recorded_groups
):
    X, y = make_nonlinear_data()
    search = wrap_model(spy)
    initial_repr = repr(search)
    with config_context(enable_metadata_routing=enable_routing):
        compare_baselines(
            X, np.exp(y), search, baselines=[Ridge()], groups=np.arange(300) % 30, cv=2
        )
    assert [set(np.bincount(groups)) - {0} for groups in recorded_groups] == [{10}] * 6
    assert repr(search) == initial_repr


@pytest.mark.parametrize("scoring", [None, "r2", ["neg_mean_absolute_error"]])
def test_zero_weight_rows_do_not_affect_scores(scoring):
    X, y = make_nonlinear_data()
    weight = np.arange(300) % 3

    def run_comparison(y):
        params = {"sample_weight": weight}
        comparison = compare_baselines(X, y, Ridge(), cv=TWO_FOLDS, scoring=scoring, params=params)
        return comparison.drop(columns="fit_time")

    pd.testing.assert_frame_equal(
        run_comparison(y), run_comparison(np.where(weight, y, 50)), atol=1e-3
    )


def test_scorer_without_sample_weight_receives_original_target():
    X, y = make_nonlinear_data()
    first_value_scorer = make_scorer(lambda y, predicted: y[0])
    params = {"sample_weight": np.arange(300)}
    comparison = compare_baselines(
        X, y, Ridge(), cv=TWO_FOLDS, scoring=first_value_scorer, params=params
    )
    assert comparison.score["mean"] == pytest.approx(y[[1, 150]].mean())


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.3), ("gamma", 2)])
def test_log_link_loss_adds_glm_baseline_and_deviance_metric(loss, power):
    X, _ = make_nonlinear_data()
    rng = np.random.default_rng(0)
    y = rng.gamma(5, 200 * np.exp(X[:, 0]))
    weight = rng.random(300)
    model = ConstantRegressor(loss=loss, tweedie_power=1.3)
    comparison = compare_baselines(X, y, model, cv=TWO_FOLDS, params={"sample_weight": weight})
    expected = [
        mean_tweedie_deviance(y[test], np.ones(150), sample_weight=weight[test], power=power)
        for _, test in TWO_FOLDS
    ]
    assert comparison.columns[0] == "deviance"
    assert comparison.deviance["network"] == pytest.approx(np.mean(expected))
    assert comparison.deviance.idxmin() == comparison.attrs["reference"] == "glm"
    assert np.isfinite(comparison).all(axis=None)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_the_lasso_converges_on_collinear_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1)) + 0.05 * rng.normal(size=(600, 100))
    y = X[:, 0] - X[:, 1] + 0.01 * rng.normal(size=600)
    assert compare_baselines(X, y, Ridge(), cv=2, random_state=0).r2["lasso"] > 0.97


def test_boosting_uses_the_network_quantile():
    scoring = {"below": lambda model, X, y: np.mean(y < model.predict(X))}
    comparison = compare_baselines(
        *make_nonlinear_data(), ConstantRegressor(loss="quantile", quantile=0.9), scoring=scoring
    )
    assert comparison.below["boosting"] > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("shop_count", [12, 400])
@pytest.mark.parametrize(
    "make_container", [pd.DataFrame, convert_to_polars, pa.table, pd.DataFrame.to_numpy]
)
def test_boosting_handles_low_and_high_cardinality(make_container, shop_count):
    X, y = make_shop_data(4000, shop_count)
    baselines = [HistGradientBoostingRegressor(max_iter=40)]
    comparison = compare_baselines(
        make_container(X), y, DummyRegressor(), baselines=baselines, cv=2
    )
    assert comparison.r2.iloc[1] > 0.75


@pytest.mark.parametrize("kwargs", [{}, {"cat_features": ["shop"]}])
def test_catboost_receives_categorical_features_without_one_hot_encoding(kwargs):
    catboost = pytest.importorskip("catboost")
    X, y = make_shop_data()
    X = X.fillna({"shop": "none"}) if kwargs else X
    model = catboost.CatBoostRegressor(
        30, verbose=0, allow_writing_files=False, thread_count=1, **kwargs
    )

    def score_input_shape(fitted, X, y):
        fitted = fitted[-1] if hasattr(fitted, "steps") else fitted
        fitted = getattr(fitted, "estimator_", fitted)
        if not hasattr(fitted, "feature_names_"):
            return 0
        return 10 * len(fitted.feature_names_) + len(fitted.get_cat_feature_indices())

    scoring = {"r2": "r2", "shape": score_input_shape}
    comparison = compare_baselines(X, y, Ridge(), baselines=[model], scoring=scoring, cv=2)
    assert comparison["shape"].iloc[1] == 21  # Two columns, one of them categorical.
    assert comparison.r2.iloc[1] > 0.8


def test_boosting_receives_only_the_network_input_columns():
    X, y = make_shop_data()
    preprocessor = make_column_transformer((OneHotEncoder(), ["shop"]))
    model = make_pipeline(make_pipeline(preprocessor, StandardScaler(with_mean=False)), Ridge())
    comparison = compare_baselines(X.assign(leak=y), y, model, cv=2)
    assert comparison.r2["boosting"] == pytest.approx(comparison.r2["network"], abs=0.01)


@pytest.mark.slow
def test_text_and_wide_sparse_matrices():
    rng = np.random.default_rng(0)
    titles = [
        " ".join([f"w{rng.integers(5000)}" for _ in range(5)] + ["oak"] * (row % 2))
        for row in range(600)
    ]
    X = pd.DataFrame({"title": titles})
    y = np.arange(600) % 2 + 0.05 * rng.normal(size=600)
    vectorizer = make_column_transformer((CountVectorizer(dtype=float), "title"))
    X_counts = vectorizer.fit_transform(X)
    for inputs, model in (X, make_pipeline(vectorizer, Ridge())), (X_counts, Ridge()):
        assert (compare_baselines(inputs, y, model, cv=2).r2.drop("mean") > 0.7).all()
    dense_only = [BayesianRidge()]
    comparison = compare_baselines(sparse.csr_array(X_counts), y, Ridge(), baselines=dense_only)
    assert comparison.r2.min() > 0.9


def test_validation_rows_are_passed_only_to_the_network():
    X, y = make_nonlinear_data()
    with config_context(enable_metadata_routing=True):
        model = make_mpg_pipeline(make_regressor()).set_params(transform_input=["X_val"])
    params = dict(zip(["X_val", "y_val"], make_nonlinear_data(50, seed=1), strict=True))
    assert compare_baselines(X, y, model, params=params, cv=TWO_FOLDS).r2["boosting"] > 0.3


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
@pytest.mark.parametrize("baselines", [None, [GridSearchCV(make_mpg_pipeline(Ridge()), {}, cv=2)]])
def test_each_target_is_fitted_and_scored_on_its_non_missing_rows(baselines, scoring):
    X, y = make_nonlinear_data()
    weight = 1.0 + np.arange(300) % 4
    groups = np.arange(300) // 5
    Y = np.column_stack([y, X[:, 0]])
    Y[::3, 0] = Y[1::3, 1] = np.nan

    def run_comparison(y, rows=slice(None), **kwargs):
        row_indices = np.arange(300)[rows]
        folds = [
            [np.flatnonzero(np.isin(row_indices, indices)) for indices in fold]
            for fold in TWO_FOLDS
        ]
        kwargs |= {"params": {"sample_weight": weight[rows]}, "groups": groups[rows], "cv": folds}
        comparison = compare_baselines(
            X[rows], y[rows], ConstantRegressor(), baselines=baselines, scoring=scoring, **kwargs
        )
        return comparison.iloc[:, 0]

    per_target_scores = run_comparison(Y, per_target=True)
    for index, target in enumerate(Y.T):
        single_target_scores = run_comparison(target, ~np.isnan(target))
        assert per_target_scores[index].tolist() == pytest.approx(
            single_target_scores.tolist(), abs=0.01
        )
    assert run_comparison(Y).tolist() == pytest.approx(
        ((per_target_scores[0] + per_target_scores[1]) / 2).tolist()
    )
