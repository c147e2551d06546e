"""The regressor receives its schema through searches, target transforms, routing and a cache."""

import pickle

import numpy as np
import pytest
from conftest import (
    compute_coverage,
    compute_interval_width,
    compute_rmse,
    make_default_pipeline,
    make_regressor,
    make_visits,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from skmpg import make_mpg_pipeline, predict_interval

pytestmark = pytest.mark.filterwarnings("ignore:Column")

X, y = make_visits(1000, 70)
X_val, y_val = make_visits(300, 70, seed=1)
X_test, y_test = make_visits(500, 80, seed=2)
# A constraint by column name only works if the regressor receives the schema.
NAMED_CONSTRAINT = {"monotonic_cst": {"dose": 1}}


def wrap_with_target_scaler(regressor):
    return TransformedTargetRegressor(regressor, transformer=StandardScaler())


def make_search(estimator, prefix=""):
    return GridSearchCV(estimator, {f"{prefix}learning_rate": [0.007]}, cv=2, error_score="raise")


MODEL_FACTORIES = {
    "search inside": lambda: make_mpg_pipeline(make_search(make_regressor(**NAMED_CONSTRAINT))),
    "search outside": lambda: make_search(make_default_pipeline(**NAMED_CONSTRAINT), "regressor__"),
    "transform inside": lambda: make_mpg_pipeline(
        wrap_with_target_scaler(make_regressor(**NAMED_CONSTRAINT))
    ),
    "transform outside": lambda: wrap_with_target_scaler(make_default_pipeline(**NAMED_CONSTRAINT)),
    "both inside": lambda: make_mpg_pipeline(
        make_search(wrap_with_target_scaler(make_regressor(**NAMED_CONSTRAINT)), "regressor__")
    ),
}


@pytest.fixture(scope="module")
def expected():
    return predict_interval(make_default_pipeline(**NAMED_CONSTRAINT).fit(X, y), X_test)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        name if name == "both inside" else pytest.param(name, marks=pytest.mark.slow)
        for name in MODEL_FACTORIES
    ],
)
def test_meta_estimator_does_not_change_intervals(name, routing, expected):
    with config_context(enable_metadata_routing=routing):
        model = pickle.loads(pickle.dumps(MODEL_FACTORIES[name]().fit(X, y)))
        assert_allclose(predict_interval(model, X_test), expected, atol=1e-3)


def test_pipeline_cache_does_not_change_intervals(tmp_path, expected):
    for _ in range(2):
        model = make_default_pipeline(**NAMED_CONSTRAINT).set_params(memory=str(tmp_path)).fit(X, y)
        assert_array_equal(predict_interval(model, X_test), expected)


def test_validation_set_is_preprocessed_with_and_without_routing(tmp_path):
    unrouted = make_default_pipeline().fit(X, y, regressor__X_val=X_val, regressor__y_val=y_val)
    assert compute_rmse(unrouted.predict(X_val), y_val) < 0.38
    assert not any(map(len, unrouted[-1].validation_indices_))
    with config_context(enable_metadata_routing=True):
        for params in ({}, {"transform_input": ["X_val"]}, {"memory": str(tmp_path)}):
            routed = (
                make_default_pipeline().set_params(**params).fit(X, y, X_val=X_val, y_val=y_val)
            )
            assert_array_equal(routed.predict(X_test), unrouted.predict(X_test))


def test_validation_set_reaches_regressor_through_search():
    fit_params = {"regressor__X_val": X_val.to_dict("records"), "regressor__y_val": y_val}
    expected = make_default_pipeline().fit(X, y, **fit_params).predict(X_test)
    for model in (
        make_mpg_pipeline(make_search(make_regressor())),
        make_search(make_default_pipeline(), "regressor__"),
    ):
        assert_array_equal(model.fit(X, y, **fit_params).predict(X_test), expected)


def test_validation_set_after_level_shift_is_accepted():
    day = np.arange(400.0)[:, None]
    target = 20 + 8 * (day[:, 0] >= 330) + np.random.default_rng(0).uniform(-0.05, 0.05, 400)
    model = make_regressor().fit(day[:330], target[:330], X_val=day[330:], y_val=target[330:])
    assert model.predict(day[:330]).mean() == pytest.approx(20, abs=0.5)


def test_groups_with_validation_set_prevent_target_leakage():
    """Each clinic is one group, so its target encoding is uninformative for other groups."""
    X_new, y_new = make_visits(600, np.arange(100, 160), seed=3)
    fit_params = {"regressor__X_val": X_new, "regressor__y_val": y_new}
    model = make_default_pipeline().fit(X, y, regressor__groups=X["clinic"], **fit_params)
    by_clinic = model.predict(X.assign(dose=0.0))
    assert by_clinic.std() < 0.1 * y.std()


@pytest.mark.parametrize("routing", [False, True])
def test_unseen_category_intervals_are_not_widened_twice_with_groups(routing):
    X, y = make_visits(2000, 150)
    X_new, y_new = make_visits(2000, np.arange(200, 900), seed=3)
    with config_context(enable_metadata_routing=routing):
        model = make_default_pipeline().fit(
            X, y, **{"groups" if routing else "regressor__groups": X["clinic"]}
        )
    assert 0.82 < compute_coverage(model, X_new, y_new) < 0.97
    assert compute_interval_width(model, X_new).mean() < 1.3 * 2 * 1.645 * 2
