"""Ordinary data that a rule about duplicates, outliers, screening or the link could get wrong."""

import keras
import numpy as np
import pandas as pd
import pytest
from conftest import (
    compute_coverage,
    compute_interval_width,
    compute_rmse,
    make_default_pipeline,
    make_nonlinear_data,
    make_regressor,
)
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV

from skmpg import predict_interval, summarize

pytestmark = pytest.mark.filterwarnings("ignore:Column")


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def test_a_target_that_is_constant_per_category_is_learned(rng):
    rent = rng.uniform(400, 2000, 90)
    area = rng.uniform(20, 120, 90)
    flat = rng.integers(90, size=1500)
    X = pd.DataFrame({"flat": [f"f{index}" for index in flat], "area": area[flat]})
    y = rent[flat]
    assert make_default_pipeline().fit(X[:1200], y[:1200]).score(X[1200:], y[1200:]) > 0.99


def test_repeated_maximum_of_an_increasing_target_is_not_a_bound():
    quarter = np.arange(160.0)[:, None]
    fee = 20 + 1.5 * (quarter[:, 0] // 10)
    model = make_regressor().fit(quarter[:120], fee[:120])
    assert model.predict(quarter[-1:])[0] == pytest.approx(fee[-1], abs=2.5)
    assert compute_interval_width(model, quarter[120:]).min() > 0.1


def test_repeated_large_input_is_not_treated_as_a_sentinel(rng):
    weight = np.append(np.full(25, 5000.0), rng.uniform(1, 40, 775))
    model = make_regressor().fit(weight[:, None], 3 * weight + rng.normal(size=800))
    [(low, high)] = predict_interval(model, [[2000.0]])
    assert low < 6000 < high


@pytest.mark.filterwarnings("ignore:y has")
@pytest.mark.parametrize("sign", [1, -1])
def test_rare_large_targets_count_in_the_total(rng, sign):
    X = rng.normal(size=(1500, 4))
    y = rng.gamma(8, np.exp(0.2 * X[:, 0]))
    y[::150] = rng.uniform(2000, 4000, 10)
    predicted = make_regressor().fit(X, sign * y).predict(X)
    assert predicted.sum() == pytest.approx(sign * y.sum(), rel=0.1)


@pytest.mark.parametrize(("relative_range", "is_used"), [(1e-15, False), (1e-9, True)])
def test_column_is_constant_only_within_rounding_error(rng, relative_range, is_used):
    X, y = make_nonlinear_data(400)
    frame = pd.DataFrame(X).add_prefix("x")
    frame["x0"] = 230.7 * (1 + relative_range * X[:, 0])
    assert summarize(make_default_pipeline().fit(frame, y))["used"]["x0"] == is_used


def test_collinear_columns_are_fitted_as_well_as_by_ridge(rng):
    basis = np.cos(np.outer(np.arange(6), np.linspace(0, 2, 80)))
    amounts = rng.normal(size=(900, 6)) * [1, 1, 0.02, 1, 1, 1]
    X = amounts @ basis + rng.normal(0, 1e-4, (900, 80))
    y = 50 * amounts[:, 2] + rng.normal(0, 0.1, 900)
    rmse, ridge_rmse = (
        compute_rmse(model.fit(X[:300], y[:300]).predict(X[300:]), y[300:])
        for model in (make_regressor(), RidgeCV(np.logspace(-8, 1)))
    )
    assert rmse < 1.5 * ridge_rmse


def test_small_slopes_beside_a_dominant_category_are_kept(rng):
    X = pd.DataFrame(rng.normal(size=(2400, 20))).add_prefix("x")
    plant = rng.integers(60, size=2400)
    y = rng.normal(0, 100, 60)[plant] + X.iloc[:, :5].sum(axis=1) + rng.normal(size=2400)
    X["plant"] = [f"p{index}" for index in plant]
    model = make_default_pipeline().fit(X[:1600], y[:1600])
    assert compute_rmse(model.predict(X[1600:]), y[1600:]) < 1.25


def test_a_rare_category_keeps_a_large_effect(rng):
    X, y = make_nonlinear_data(1500, noise=0.5)
    frame = pd.DataFrame(X).add_prefix("x").assign(route=rng.choice(["road", "rail"], 1500))
    frame.loc[::214, "route"] = "air"
    model = make_default_pipeline().fit(frame, y - 9 * (frame["route"] == "air"))
    air, road = (model.predict(frame[:50].assign(route=route)).mean() for route in ("air", "road"))
    assert air - road == pytest.approx(-9, rel=0.25)


@pytest.mark.parametrize("seed", range(4))
def test_fit_on_few_rows_of_rare_counts_does_not_diverge(seed):
    X = make_nonlinear_data(70, seed)[0]
    y = np.random.default_rng(seed).poisson(np.exp(2 * X[:, 1] - 2))
    assert make_regressor().fit(X, y).score(X, y) > 0.3


@pytest.mark.parametrize(("negative_count", "loss"), [(3, "tweedie"), (300, "squared_error")])
def test_a_few_negative_targets_do_not_change_the_link(rng, negative_count, loss):
    X = rng.normal(size=(1500, 4))
    y = np.exp(X[:, 0] + X[:, 1] + 0.1 * rng.normal(size=1500))
    y[np.argsort(y)[:negative_count]] = -0.5
    assert make_regressor().fit(X, y).loss_ == loss


def test_each_slope_is_extrapolated_by_its_significance(rng):
    X = rng.uniform(0, 1, (1500, 3))
    y = 4 * X[:, 0] + 10 * np.cos(6 * X[:, 1]) + 0.5 * rng.normal(size=1500)
    model = make_regressor().fit(X, y)
    at_end, beyond = np.where(np.eye(3), 1, 0.5), np.where(np.eye(3), 1.8, 0.5)
    change = model.predict(beyond) - model.predict(at_end)
    assert 0.6 * 3.2 < change[0] < 1.1 * 3.2  # The unexplained curve lowers its significance.
    assert abs(change[2]) < 0.2


def test_a_smooth_function_is_learned_from_80_rows(rng):
    X = rng.uniform(1, 3, (1080, 4))
    y = X[:, 0] * X[:, 1] ** 2 + X[:, 2]
    model = make_regressor().fit(X[:80], y[:80])
    assert compute_rmse(model.predict(X[80:]), y[80:]) < 0.06 * y.std()


def make_firms(rng, firm_count):
    """Return a panel in which a firm's size sets both its staff and its output."""
    size = rng.uniform(1, 10, firm_count).repeat(25)
    firm_ids = rng.integers(10**9, size=firm_count).repeat(25)
    X = pd.DataFrame({"firm": [f"f{firm_id}" for firm_id in firm_ids]})
    X["staff"] = size + 0.1 * rng.normal(size=len(X))
    return X, 5 * size + 0.5 * rng.normal(size=len(X))


def test_an_unseen_entity_is_predicted_from_its_other_columns(rng):
    (X, y), (X_new, y_new) = make_firms(rng, 40), make_firms(rng, 60)
    model = make_default_pipeline().fit(X, y)
    assert compute_rmse(model.predict(X), y) < 0.55
    assert compute_rmse(model.predict(X_new), y_new) < 0.25 * y_new.std()
    assert compute_coverage(model, X_new, y_new) > 0.8
    inputs = model[:-1].transform(pd.concat([X[:5], X_new[:5]]))
    inputs = inputs.toarray() if hasattr(inputs, "toarray") else inputs
    assert_allclose(model[-1].model_(inputs)[:, 0], model[-1].predict(inputs), rtol=1e-4)


def test_fallback_members_do_not_depend_on_the_optimizer(rng):
    X, y = make_firms(rng, 40)
    model = make_default_pipeline(optimizer="adam", epochs=1, early_stopping=True).fit(X, y)
    firm = X.select_dtypes(exclude="number").iloc[:, 0]
    is_held_out = X.index.isin(model[-1].validation_indices_[-1])
    assert set(firm[is_held_out]).isdisjoint(firm[~is_held_out])


def test_a_warm_start_keeps_the_batch_size_of_its_preset(rng):
    X = rng.normal(size=(1000, 4))
    model = make_regressor(n_networks=4, epochs=1, early_stopping=False, warm_start=True)
    expected = model.fit(X, X[:, 0]).to_scikeras().batch_size
    assert model.fit(X, X[:, 0]).to_scikeras().batch_size == expected


def test_model_checkpoint_matches_predict_under_auto_loss(rng, tmp_path):
    X = rng.normal(size=(400, 4))
    y = np.exp(X[:, 0] + np.sin(2 * X[:, 1]) + 0.1 * rng.normal(size=400))
    callback = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    model = make_regressor(callbacks=[callback], epochs=8, patience=2, min_delta=0.9).fit(X, y)
    saved = keras.saving.load_model(tmp_path / "best.keras")
    assert model.loss_ == "tweedie"
    assert_allclose(saved(X)[:, 0], model.predict(X), rtol=1e-3)
