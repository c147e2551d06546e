"""A category can change a slope, a curve or the noise scale, at any cardinality."""

import keras
import numpy as np
import pandas as pd
import pytest
from conftest import (
    compute_coverage,
    compute_interval_width,
    compute_rmse,
    make_clinics,
    make_default_pipeline,
    make_regressor,
    make_visits,
)
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skmpg import make_mpg_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:Column", "ignore:Found unknown categories")


def make_slope_data(n_rows, n_clinics, seed):
    X, effect, noise = make_clinics(n_rows, n_clinics, seed)
    return X, effect * X["dose"].to_numpy() + 0.15 * noise


def make_one_hot_pipeline(**options):
    encoder = OneHotEncoder(handle_unknown="ignore", **options)
    columns = make_column_transformer((encoder, ["clinic"]), (StandardScaler(), ["dose"]))
    return make_pipeline(columns, make_regressor())


@pytest.mark.slow
@pytest.mark.parametrize("n_clinics", [4, 33, 64, 65])
def test_slope_is_learned_per_category(n_clinics):
    model = make_default_pipeline().fit(*make_slope_data(2100, n_clinics, 0))
    assert model.score(*make_slope_data(2000, n_clinics, 1)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"sparse_output": False}, {"drop": "first"}], ids=str)
def test_slopes_are_learned_after_one_hot_encoder(options):
    model = make_one_hot_pipeline(**options).fit(*make_slope_data(2100, 66, 0))
    assert model.score(*make_slope_data(2000, 66, 1)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("scaler", ["standard", "minmax"])
def test_dummy_columns_are_categorical_under_either_scaler(scaler):
    X, y = make_slope_data(3000, 66, 0)
    X = pd.get_dummies(X, dtype=int)
    model = make_mpg_pipeline(make_regressor(), scaler=scaler).fit(X[:2000], y[:2000])
    assert model.score(X[2000:], y[2000:]) > 0.9
    no_clinic = X[:50] * (X.columns == "dose")
    reference_width = compute_interval_width(model, X[:50]).mean()
    assert compute_interval_width(model, no_clinic).mean() > 2 * reference_width


@pytest.mark.slow
def test_curve_is_learned_per_category():
    def make_data(n_rows, seed):
        X, peak, noise = make_clinics(n_rows, 36, seed)
        return X, np.exp(-np.square(X["dose"] - peak)) + 0.05 * noise

    assert make_default_pipeline().fit(*make_data(2100, 0)).score(*make_data(2000, 1)) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("n_clinics", [10, 66])
def test_intervals_cover_categories_with_different_noise_scales(n_clinics):
    def make_data(n_rows, seed):
        X, effect, noise = make_clinics(n_rows, n_clinics, seed)
        return X, X["dose"] + np.where(effect > 0, 2, 0.25) * noise, effect > 0

    model = make_default_pipeline().fit(*make_data(2100, 0)[:2])
    X, y, is_noisy = make_data(4000, 1)
    for rows in (is_noisy, ~is_noisy):
        assert 0.82 < compute_coverage(model, X[rows], y[rows]) < 0.97


@pytest.mark.slow
def test_rare_categories_shrink_towards_the_mean():
    X, effect, noise = make_clinics(2000, 900)
    model = make_default_pipeline().fit(X, X["dose"] + 0.3 * effect + noise)
    assert model.predict(X.assign(dose=0.0)).std() < 0.3


@pytest.mark.parametrize("n_clinics", [8, 70])
def test_category_with_zero_weight_is_treated_as_unseen(n_clinics):
    X, y = make_visits(1500, n_clinics)
    is_excluded = (X["clinic"] == "c0").to_numpy()
    model = make_default_pipeline().fit(
        X, np.where(is_excluded, 1e4, y), regressor__sample_weight=1.0 - is_excluded
    )
    rows = pd.DataFrame({"clinic": ["c0", "unseen"], "dose": 0.0})
    assert_allclose(*model.predict(rows))
    assert_allclose(*compute_interval_width(model, rows))


@pytest.mark.slow
def test_no_op_callback_does_not_change_predictions():
    X, y = make_visits(6500, 30)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: None)
    predicted = [
        make_default_pipeline(callbacks=callbacks).fit(X, y).predict(X[:99])
        for callbacks in (None, [callback])
    ]
    assert_allclose(*predicted, atol=1e-6)
    assert compute_rmse(predicted[0], y[:99]) < 0.36
