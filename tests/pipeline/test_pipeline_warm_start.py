"""Refitting a pipeline: a warm start learns new categories, and a failure changes no state."""

import copy
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from conftest import (
    compute_coverage,
    compute_interval_width,
    compute_rmse,
    make_default_pipeline,
    make_plain_regressor,
    make_visits,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.model_selection import TimeSeriesSplit

from skmpg import make_mpg_pipeline, predict_interval

pytestmark = pytest.mark.filterwarnings("ignore:Column")

NOISE_STD = 0.3


def make_growing_data(n_old, n_all, n_new_rows=1000):
    """Return data of `n_old` clinics, and that data with rows of `n_all` clinics appended."""
    X, y = make_visits(1000, n_old)
    X_new, y_new = make_visits(n_new_rows, n_all, seed=1)
    return (X, y), (pd.concat([X, X_new], ignore_index=True), np.append(y, y_new))


def assert_accurate_and_calibrated(model, clinics):
    X, y = make_visits(2000, clinics, seed=9)
    assert compute_rmse(model.predict(X), y) < 1.35 * NOISE_STD
    assert 0.84 < compute_coverage(model, X, y) < 0.97


@pytest.mark.parametrize(
    ("n_old", "n_all"),
    [
        (5, 8),
        (70, 85),
        *(pytest.param(*counts, marks=pytest.mark.slow) for counts in [(2, 3), (30, 70)]),
    ],
)
@pytest.mark.parametrize("initial_warm_start", [True, False])
def test_warm_start_learns_new_categories_after_pickling(n_old, n_all, initial_warm_start):
    initial_data, extended_data = make_growing_data(n_old, n_all)
    model = pickle.loads(
        pickle.dumps(make_default_pipeline(warm_start=initial_warm_start).fit(*initial_data))
    )
    epochs = model[-1].n_iter_
    model.set_params(regressor__warm_start=True).fit(*extended_data)
    assert model[-1].n_iter_ > epochs
    assert_accurate_and_calibrated(pickle.loads(pickle.dumps(model)), n_all)


@pytest.mark.parametrize(("n_old", "n_all"), [(5, 8), (70, 85)])
def test_warm_start_on_new_rows_keeps_old_categories(n_old, n_all):
    model = make_default_pipeline(warm_start=True).fit(*make_visits(1500, n_old))
    model.fit(*make_visits(1000, np.arange(n_old // 2, n_all), seed=1))
    X, y = make_visits(2000, n_all, seed=9)
    assert compute_rmse(model.predict(X), y) < 2 * NOISE_STD


@pytest.mark.parametrize("n_clinics", [5, 70])
@pytest.mark.parametrize(
    "n_new_rows", [3, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 25))]
)
def test_few_added_rows_keep_accuracy_and_coverage(n_clinics, n_new_rows):
    initial_data, extended_data = make_growing_data(n_clinics, [0, n_clinics], n_new_rows)
    assert_accurate_and_calibrated(
        make_default_pipeline(warm_start=True).fit(*initial_data).fit(*extended_data), n_clinics
    )


@pytest.mark.parametrize("n_clinics", [5, 70])
def test_warm_start_on_few_rows_keeps_accuracy(n_clinics):
    model = make_default_pipeline(warm_start=True).fit(*make_visits(1500, n_clinics))
    model.fit(*make_visits(20, n_clinics + 1, seed=1))
    X, y = make_visits(2000, n_clinics, seed=9)
    assert compute_rmse(model.predict(X), y) < 2 * NOISE_STD


@pytest.mark.parametrize("n_old", [5, 70])
@pytest.mark.parametrize("loss", ["squared_error", pytest.param("poisson", marks=pytest.mark.slow)])
def test_warm_start_begins_with_previous_predictions_and_scaling(n_old, loss):
    X, y = make_visits(1000, n_old)
    X_new, y_new = make_visits(500, n_old + 4, seed=1)
    model = make_default_pipeline(loss=loss).fit(X, np.exp(y / 4))
    before = model.predict(X)
    model.set_params(regressor__warm_start=True, regressor__learning_rate=1e-12)
    model.fit(X_new.assign(dose=3 * X_new["dose"] + 1), np.exp(y_new / 4))
    # A high-cardinality target encoding is refitted, and a log link rescales to the new total.
    ratio = model.predict(X) / before
    if n_old == 5:
        assert_allclose(ratio, ratio[0] if loss == "poisson" else 1, rtol=1e-4)
    assert np.corrcoef(model.predict(X), before)[0, 1] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"loss": "absolute_error"},
        {"monotonic_cst": {"dose": 1}},
        {"validation_split": TimeSeriesSplit(5)},
    ],
    ids=lambda params: next(iter(params)),
)
@pytest.mark.parametrize(("n_old", "n_all"), [(5, 8), (70, 85)])
def test_warm_start_learns_new_categories_with_other_parameters(params, n_old, n_all):
    initial_data, extended_data = make_growing_data(n_old, n_all)
    assert_accurate_and_calibrated(
        make_default_pipeline(warm_start=True, **params).fit(*initial_data).fit(*extended_data),
        n_all,
    )


@pytest.mark.parametrize("fit_param", ["weights", "groups", "X_val"])
def test_warm_start_learns_new_categories_with_fit_parameters(fit_param):
    model = make_default_pipeline(warm_start=True)
    X_val, y_val = make_visits(300, 85, seed=2)
    for X, y in make_growing_data(70, 85):
        is_corrupted = np.arange(len(y)) % 10 == 0
        fit_params = {
            "weights": {"regressor__sample_weight": 1.0 - is_corrupted},
            "groups": {"regressor__groups": np.arange(len(y)) // 4},
            "X_val": {"regressor__X_val": X_val, "regressor__y_val": y_val},
        }[fit_param]
        model.fit(X, np.where(is_corrupted & (fit_param == "weights"), 1e3, y), **fit_params)
    assert_accurate_and_calibrated(model, 85)


def test_warm_start_with_metadata_routing_and_cache(tmp_path):
    initial_data, extended_data = make_growing_data(70, 85)
    expected = (
        make_default_pipeline(warm_start=True)
        .fit(*initial_data)
        .fit(*extended_data)
        .predict(extended_data[0])
    )
    with config_context(enable_metadata_routing=True):
        model = make_default_pipeline(warm_start=True).set_params(memory=str(tmp_path))
        model[-1].set_fit_request(sample_weight=True)
        for X, y in (initial_data, extended_data):
            model.fit(X, y, sample_weight=np.ones(len(y)))
        assert_array_equal(model.predict(extended_data[0]), expected)


def test_warm_start_extends_two_categorical_features_and_a_date():
    def make_daily_visits(start, day_count, n_clinics, wards):
        X, y = make_visits(8 * day_count, n_clinics, seed=start)
        day = pd.date_range("2024-01-01", periods=start + day_count)[start:].repeat(8)
        ward = np.random.default_rng([start, 1]).choice(wards, len(y))
        return X.assign(day=day, ward=ward), y + 2 * (day.weekday > 4) + 3 * (ward == "a")

    X, y = make_daily_visits(0, 120, 25, ["b", "c"])
    X_new, y_new = make_daily_visits(120, 120, 35, ["a", "b", "c"])
    model = make_default_pipeline(warm_start=True).fit(X, y)
    model.fit(pd.concat([X, X_new]), np.append(y, y_new))
    X, y = make_daily_visits(240, 60, 35, ["a", "b", "c"])
    assert compute_rmse(model.predict(X), y) < 1.6 * NOISE_STD
    assert compute_coverage(model, X, y) > 0.8
    inputs = model[:-1].transform(X[:20])
    assert_allclose(model[-1].model_(inputs.toarray())[:, 0], model.predict(X[:20]), atol=1e-3)
    assert len(model[-1].feature_importances_) == len(model[:-1].get_feature_names_out())


def test_learned_category_is_no_longer_unseen():
    initial_data, extended_data = make_growing_data(70, 85)
    model = make_default_pipeline(warm_start=True).fit(*initial_data)
    X, _ = make_visits(200, np.arange(70, 85), seed=9)
    before = compute_interval_width(model, X).mean()
    assert compute_interval_width(model.fit(*extended_data), X).mean() < before / 3


@pytest.mark.parametrize("n_all", [8, 30])
def test_plain_network_learns_new_categories(n_all):
    initial_data, extended_data = make_growing_data(5, n_all)
    model = make_mpg_pipeline(make_plain_regressor(warm_start=True, learning_rate=0.003))
    model.fit(*initial_data).fit(*extended_data)
    X, y = make_visits(2000, n_all, seed=9)
    assert model.score(X, y) > 0.93


def test_user_model_keeps_its_categories_in_warm_start():
    def build_model(meta):
        model = keras.Sequential([keras.Input((meta["n_features_in_"],)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.02), "mse")
        return model

    initial_data, extended_data = make_growing_data(5, 6, n_new_rows=100)
    model = (
        make_default_pipeline(model=build_model, warm_start=True, epochs=30)
        .fit(*initial_data)
        .fit(*extended_data)
    )
    assert model[-1].n_features_in_ == 6
    assert model.score(*make_visits(500, 5, seed=9)) > 0.9


def test_ordered_categorical_gains_category_under_monotonic_constraint():
    grades = pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True)

    def make_data(codes):
        X, _ = make_visits(len(codes), 1)
        grade = pd.Categorical.from_codes(codes, dtype=grades)
        return X[["dose"]].assign(grade=grade), codes + X["dose"]

    model = make_default_pipeline(monotonic_cst={"grade": 1}, warm_start=True).fit(
        *make_data(np.arange(600) % 3)
    )
    model.fit(*make_data(np.arange(800) % 4))
    assert_allclose(model.predict(make_data(np.arange(4))[0].assign(dose=0.0)), range(4), atol=0.3)


class Interrupt(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        raise KeyboardInterrupt


@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize("n_old", [5, 70])
def test_failed_or_interrupted_fit_leaves_state_unchanged(warm_start, n_old):
    initial_data, (X, y) = make_growing_data(n_old, n_old + 5)
    model = make_default_pipeline(warm_start=warm_start).fit(*initial_data)
    X = X.assign(dose=2 * X["dose"] + 1)
    reference = copy.deepcopy(model)
    with pytest.raises(ValueError, match="no target"):
        model.fit(X, y * np.nan)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(regressor__callbacks=[Interrupt()]).fit(X, y)
    assert_array_equal(predict_interval(model, X), predict_interval(reference, X))
    model.set_params(regressor__callbacks=None)
    assert_array_equal(model.fit(X, y).predict(X), reference.fit(X, y).predict(X))


def test_partial_fit_resumes_from_pipeline_fit():
    model = make_default_pipeline().fit(*make_visits(1000, 70))
    X, y = make_visits(300, 70, seed=1)
    model[-1].partial_fit(model[:-1].transform(X), y)
    X, y = make_visits(1000, 70, seed=9)
    assert compute_rmse(model.predict(X), y) < 1.5 * NOISE_STD
