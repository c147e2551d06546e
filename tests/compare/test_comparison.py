import functools

import numpy as np
import pandas as pd
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from scipy import stats
from sklearn import config_context
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from skmpg import KerasMPGRegressor, compare_baselines, make_mpg_pipeline


def test_default_baselines_and_metrics(auto_mpg):
    comparison = compare_baselines(*auto_mpg, random_state=0)
    assert list(comparison.index) == [
        "network",
        "mean",
        "least_squares",
        "ridge",
        "lasso",
        "boosting",
    ]
    assert list(comparison) == [
        *("mae", "mae_std", "rmse", "rmse_std", "r2", "r2_std"),
        *("fit_time", "gain", "gain_low", "gain_high"),
    ]
    assert 1.5 < comparison.mae["network"] < 2.1 < comparison.mae["ridge"] < 2.7
    assert comparison.gain_low["network"] > 0 > comparison.gain_high["mean"]
    assert comparison.mae["boosting"] < 2.2
    assert comparison.gain[comparison.attrs["reference"]] == 0 < comparison.gain["boosting"]


@pytest.mark.parametrize("use_search", [False, True])
def test_gain_is_paired_and_baselines_reuse_the_preprocessing(use_search):
    X, y = make_nonlinear_data()
    model, ridge = (
        make_pipeline(PolynomialFeatures(), regressor)
        for regressor in (make_plain_regressor(), Ridge())
    )
    folds = KFold(4, shuffle=True, random_state=3)
    gains = cross_val_score(model, X, y, cv=folds) - cross_val_score(ridge, X, y, cv=folds)
    comparison = compare_baselines(
        X,
        y,
        GridSearchCV(model, {}, cv=2) if use_search else model,
        baselines=[DummyRegressor(), Ridge()],
        cv=4,
        scoring="r2",
        random_state=3,
    )
    margin = stats.t.ppf(0.975, 3) * np.sqrt((1 / 4 + 1 / 3) * gains.var(ddof=1))
    assert comparison.loc["network", "gain":].tolist() == pytest.approx(
        gains.mean() + np.array([0, -margin, margin])
    )
    assert comparison.loc["Ridge", "gain":].tolist() == [0, 0, 0]


@pytest.mark.parametrize("enable_routing", [False, True])
def test_groups_are_passed_to_splitter_and_network(enable_routing, monkeypatch):
    X, y = make_nonlinear_data()
    group_sizes = []
    fit = KerasMPGRegressor.fit

    @functools.wraps(fit)
    def record_groups(self, *args, groups, **kwargs):
        group_sizes.append(np.bincount(groups))
        return fit(self, *args, groups=groups, **kwargs)

    monkeypatch.setattr(KerasMPGRegressor, "fit", record_groups)
    with config_context(enable_metadata_routing=enable_routing):
        compare_baselines(X, y, make_plain_regressor(), groups=np.arange(300) // 10, cv=3)
    assert [set(sizes) - {0} for sizes in group_sizes] == [{10}] * 3


@pytest.mark.parametrize("param_name", ["sample_weight", "regressor__sample_weight"])
def test_sample_weight_is_passed_to_every_model_that_accepts_it(param_name):
    X, _ = make_nonlinear_data()
    y = np.arange(300.0) % 2
    comparison = compare_baselines(
        X,
        y,
        make_mpg_pipeline(make_regressor()),
        baselines={"mean": DummyRegressor(), "knn": KNeighborsRegressor()},
        scoring={"mean_prediction": lambda model, X, y: model.predict(X).mean()},
        params={param_name: y},
        cv=2,
    )
    assert comparison.mean_prediction.tolist() == pytest.approx([1, 1, 0.5], abs=0.1)


def test_multiple_targets():
    X, y = make_nonlinear_data()
    comparison = compare_baselines(X, np.column_stack([y, X[:, 0]]), make_plain_regressor(), cv=2)
    assert comparison.r2["boosting"] > comparison.r2["lasso"] > 0.4 > comparison.r2["mean"]


@pytest.mark.parametrize("scoring", [None, ["r2", "neg_median_absolute_error"]])
@pytest.mark.parametrize(
    ("make_container", "names"), [(pd.DataFrame, ["z", "a"]), (np.asarray, [0, 1])]
)
def test_per_target_matches_single_target_comparisons(make_container, names, scoring):
    X, y = make_nonlinear_data()
    y = pd.DataFrame({"z": y, "a": 100 * X[:, 0]})
    baselines = {"ridge": Ridge(30), "knn": KNeighborsRegressor()}
    kwargs = {"baselines": baselines, "scoring": scoring, "cv": 3, "random_state": 0}
    comparison = compare_baselines(X, make_container(y), Ridge(), per_target=True, **kwargs)
    assert comparison.attrs["reference"] == dict(zip(names, ["knn", "ridge"], strict=True))
    for name, column in zip(names, y, strict=True):
        expected = compare_baselines(X, y[column], Ridge(), **kwargs).drop(columns="fit_time")
        pd.testing.assert_frame_equal(comparison.loc[name].drop(columns="fit_time"), expected)


def test_list_of_dicts_matches_dataframe(auto_mpg):
    X, y = auto_mpg
    from_frame, from_records = (
        compare_baselines(rows, y, Ridge(), baselines=[Ridge(99)], random_state=0)
        for rows in (X, X.to_dict("records"))
    )
    assert from_records.rmse.tolist() == pytest.approx(from_frame.rmse.tolist())


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="reference must be one of the baselines"):
        compare_baselines(*make_nonlinear_data(), reference="forest")
    with pytest.raises(ValueError, match="needs y >= 0"):
        compare_baselines(*make_nonlinear_data(), make_regressor(loss="poisson"))
    with pytest.raises(ValueError, match="distinct names"):
        compare_baselines(*make_nonlinear_data(), baselines=[Ridge(), Ridge(9)])
    with pytest.raises(ValueError, match="at least 2 folds"):
        compare_baselines(*make_nonlinear_data(), cv=[(np.arange(9), np.arange(9, 20))])
