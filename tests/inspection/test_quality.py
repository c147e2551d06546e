"""Predictive standard deviation, out-of-bag score, feature importances and outlier warnings."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from conftest import (
    compute_interval_width,
    make_default_pipeline,
    make_nonlinear_data,
    make_plain_regressor,
    make_regressor,
    make_visits,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmpg import predict_interval, summarize

X, y = make_nonlinear_data(1200, noise=0.5)
X_test, y_test = make_nonlinear_data(3000, 1, noise=0.5)
SAMPLE_WEIGHT = np.random.default_rng(0).uniform(0.2, 2, 1200)
FIT_CASES = {
    "default": (make_regressor(), {}),
    "plain": (make_plain_regressor(epochs=60), {}),
    "weights": (make_regressor(), {"sample_weight": SAMPLE_WEIGHT}),
    "groups": (make_regressor(), {"groups": np.arange(1200) // 5}),
    "temporal": (make_regressor(validation_split=TimeSeriesSplit(3)), {}),
    "median": (make_regressor(loss="absolute_error"), {}),
}


@pytest.fixture(scope="module", params=FIT_CASES)
def model(request):
    regressor, params = FIT_CASES[request.param]
    return regressor.fit(X, y, **params)


def test_std_is_consistent_with_residuals_and_intervals(model):
    mean, std = model.predict(X_test, return_std=True)
    assert_array_equal(mean, model.predict(X_test))
    assert np.std((y_test - mean) / std) == pytest.approx(1, abs=0.15)
    assert np.median(compute_interval_width(model, X_test) / std) == pytest.approx(3.29, rel=0.1)


def test_oob_score_is_close_to_test_score(model):
    assert model.oob_score_ == pytest.approx(model.score(X_test, y_test), abs=0.07)


def test_pickle_preserves_oob_score_importances_and_std(model):
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.oob_score_ == model.oob_score_
    assert_array_equal(loaded.feature_importances_, model.feature_importances_)
    assert_array_equal(loaded.predict(X, return_std=True), model.predict(X, return_std=True))


def test_an_unused_input_has_no_importance(model):
    assert model.feature_importances_[3] < 0.03


def test_std_matches_noise_of_each_target():
    expected = np.column_stack([np.where(X[:, 0] > 0, 3, 1), np.full(1200, 20)])
    Y = X[:, 1:2] + expected * np.random.default_rng(1).normal(size=(1200, 2))
    Y[::3, 1] = np.nan
    _, std = make_regressor().fit(X, Y).predict(X, return_std=True)
    assert (np.median(np.abs(std / expected - 1), axis=0) < 0.2).all()


def test_std_scales_with_mean_under_log_link():
    rate = np.exp(2 + 0.6 * X[:, 0])
    fitted = make_regressor(loss="poisson").fit(X, np.random.default_rng(1).poisson(rate))
    assert np.median(np.abs(fitted.predict(X, return_std=True)[1] / np.sqrt(rate) - 1)) < 0.15


@pytest.mark.parametrize("enable_routing", [False, True])
@pytest.mark.parametrize(
    "pipeline", [make_default_pipeline(), make_pipeline(StandardScaler(), make_regressor())]
)
def test_return_std_passes_through_a_pipeline(pipeline, enable_routing):
    with sklearn.config_context(enable_metadata_routing=enable_routing):
        result = pipeline.fit(X, y).predict(X, return_std=True)
    assert_allclose(result, pipeline[-1].predict(pipeline[0].transform(X), return_std=True))


@pytest.mark.filterwarnings("ignore:Column")
def test_unexpected_missing_values_increase_std():
    frame = pd.DataFrame(X).add_prefix("x")
    pipeline = make_default_pipeline().fit(frame, 5 * X[:, 3] + y)
    _, reference_std = pipeline.predict(frame, return_std=True)
    assert (
        pipeline.predict(frame.assign(x3=np.nan), return_std=True)[1].mean()
        > 4 * reference_std.mean()
    )


def test_oob_score_is_nan_without_held_out_rows():
    fitted = make_plain_regressor(validation_split=0).fit(X, y)
    assert np.isnan(fitted.oob_score_)
    with pytest.raises(ValueError, match="validation_split=0"):
        fitted.predict(X, return_std=True)
    fitted = make_regressor(warm_start=True).fit(X[:800], y[:800])
    assert fitted.fit(X, y).oob_score_ > 0.7
    assert np.isnan(fitted.fit(X[::-1], y[::-1]).oob_score_)


def test_oob_score_equals_weighted_validation_score():
    fitted = make_regressor().fit(X_test, y_test, X_val=X, y_val=y, sample_weight_val=SAMPLE_WEIGHT)
    assert fitted.oob_score_ == pytest.approx(fitted.score(X, y, SAMPLE_WEIGHT), abs=1e-6)


@pytest.mark.parametrize("is_noise", [False, True])
def test_summarize_reports_low_oob_score(is_noise):
    notes = summarize(make_default_pipeline().fit(X, y_test[:1200] if is_noise else y))["note"]
    assert notes.str.contains("almost no variance").tolist() == [is_noise] * 4


@pytest.mark.parametrize("seed", range(3))
def test_random_categorical_feature_has_no_importance(seed):
    frame, target = make_visits(1000, 10, seed)
    rng = np.random.default_rng(seed + 10)
    frame["ward"] = rng.choice([f"w{index}" for index in range(50)], 1000)
    pipeline = make_default_pipeline().fit(frame, target + rng.normal(size=1000))
    importance = summarize(pipeline)["importance"]
    assert importance["ward"] < 0.04 < 0.2 < importance["dose"] < importance["clinic"]


def test_importances_above_column_limit_track_prediction_change():
    inputs = np.random.default_rng(0).normal(size=(100, 1001))
    fitted = make_plain_regressor(hidden_layer_sizes=(), epochs=1).fit(inputs, inputs[:, 0])
    effects = np.abs(fitted.predict(np.diag(inputs.std(axis=0))) - fitted.predict(0 * inputs[:1]))
    assert np.corrcoef(effects, fitted.feature_importances_)[0, 1] > 0.9


@pytest.fixture(scope="module")
def height_model():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"height": rng.normal(170, 8, 600), "age": rng.uniform(20, 80, 600)})
    target = frame["height"] - 0.2 * frame["age"] + rng.normal(size=600)
    frame.loc[0, "height"] = 1.7
    return make_default_pipeline().fit(frame, target), frame[1:]


@pytest.mark.parametrize("row_count", [1, 10, 599])
@pytest.mark.parametrize(("height", "expect_warning"), [(230, False), (1, False), (1850, True)])
def test_single_outlier_warning_names_column_and_value(
    height_model, row_count, height, expect_warning
):
    pipeline, frame = height_model
    rows = frame[:row_count].copy()
    rows.iloc[-1, 0] = height
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pipeline.predict(rows)
    assert len(caught) == int(expect_warning)
    assert all("'height' holds 1850 far" in str(warning.message) for warning in caught)


def test_outlier_in_sparse_matrix_warns():
    rows = X.copy()
    rows[7, 0] = -1e4
    with pytest.warns(UserWarning, match="Input 0 .* far outside"):
        make_regressor().fit(X, y).predict(sparse.csr_array(rows))


def test_intervals_cover_subgroup_defined_by_two_columns():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.choice(list("abcd"), (9000, 2)), columns=["line", "crew"])
    is_noisy = (frame["line"] == frame["crew"]).to_numpy()
    frame["load"] = rng.normal(size=9000)
    target = frame["load"].to_numpy() + np.where(is_noisy, 2, 0.4) * rng.normal(size=9000)
    pipeline = make_default_pipeline().fit(frame[:3000], target[:3000])
    low, high = predict_interval(pipeline, frame[3000:]).T
    is_inside = (low <= target[3000:]) & (target[3000:] <= high)
    assert 0.8 < is_inside[is_noisy[3000:]].mean() < 0.96


def test_an_unsampled_region_gets_wider_intervals():
    points = np.random.default_rng(2).uniform(-1, 1, (3000, 2))
    is_inner = np.hypot(*points.T) < 0.6
    target = np.sin(4 * points[:, 0]) * np.sin(4 * points[:, 1])
    fitted = make_regressor().fit(points[~is_inner][:300], target[~is_inner][:300])
    inner_width = compute_interval_width(fitted, points[is_inner]).mean()
    outer_width = compute_interval_width(fitted, points[~is_inner]).mean()
    assert inner_width > 1.3 * outer_width


@pytest.mark.filterwarnings("ignore:Column")
def test_unconstrained_columns_widen_intervals_under_monotonic_cst():
    frame, target = make_visits(1500, 30)
    frame["year"] = np.random.default_rng(1).uniform(2000, 2020, 1500)
    pipeline = make_default_pipeline(monotonic_cst={"dose": 1}).fit(
        frame, target + np.sin(frame["year"] / 3)
    )
    reference_width = compute_interval_width(pipeline, frame).mean()
    assert compute_interval_width(pipeline, frame.assign(clinic="new")).mean() > 3 * reference_width
    assert (
        compute_interval_width(pipeline, frame.assign(year=2030.0)).mean() > 1.5 * reference_width
    )
