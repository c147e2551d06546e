"""With multiple targets, NaN in y marks a target that was not measured."""

import numpy as np
import pytest
from conftest import (
    compute_coverage,
    compute_rmse,
    make_default_pipeline,
    make_nonlinear_data,
    make_plain_regressor,
    make_visits,
)
from numpy.testing import assert_allclose
from sklearn.model_selection import TimeSeriesSplit

from skmpg import predict_interval

pytestmark = pytest.mark.filterwarnings("ignore:Column")


def make_two_targets(n_rows, seed, n_clinics=70):
    """Return two positive targets of different scales, with opposite effects of the clinic."""
    X, y = make_visits(n_rows, n_clinics, seed)
    return X, np.column_stack([np.exp(y / 6), 500 * np.exp(-y / 8)])


def add_missing_targets(Y):
    """Set the second target to NaN in 60% of the rows, and the first in another 10%."""
    row_index = np.arange(len(Y))[:, None] % 10
    return np.where(np.hstack([row_index == 0, row_index >= 4]), np.nan, Y)


(X, Y), (X_test, Y_test) = make_two_targets(1500, 0), make_two_targets(2000, 1)


def assert_accurate_and_calibrated(model):
    assert (np.square(model.predict(X_test) - Y_test).mean(0) < 0.08 * Y_test.var(0)).all()
    assert_allclose(compute_coverage(model, X_test, Y_test), 0.9, atol=0.07)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"loss": "quantile"}, marks=pytest.mark.slow),
        pytest.param({"loss": "huber"}, marks=pytest.mark.slow),
        pytest.param({"loss": "gamma"}, marks=pytest.mark.slow),
        {"validation_split": TimeSeriesSplit(5)},
    ],
    ids=str,
)
def test_each_target_learns_from_the_rows_that_have_it(settings):
    assert_accurate_and_calibrated(make_default_pipeline(**settings).fit(X, add_missing_targets(Y)))


def test_missing_targets_with_weights_groups_and_x_val():
    X_val, Y_val = make_two_targets(600, 2)
    is_excluded = np.arange(len(Y)) % 7 == 0
    model = make_default_pipeline().fit(
        X,
        add_missing_targets(np.where(is_excluded[:, None], -1e6, Y)),
        regressor__sample_weight=1.0 - is_excluded,
        regressor__groups=np.arange(len(Y)) // 3,
        regressor__X_val=X_val,
        regressor__y_val=add_missing_targets(Y_val),
    )
    assert_accurate_and_calibrated(model)


def test_duplicate_rows_with_missing_targets_are_grouped():
    repeated_rows = np.arange(len(Y)).repeat(2)
    assert_accurate_and_calibrated(
        make_default_pipeline().fit(X.iloc[repeated_rows], add_missing_targets(Y)[repeated_rows])
    )


@pytest.mark.parametrize("loss", ["squared_error", pytest.param("gamma", marks=pytest.mark.slow)])
def test_warm_start_accepts_an_entirely_missing_target(loss):
    model = make_default_pipeline(loss=loss, warm_start=True).fit(X, Y)
    X_new, Y_new = make_two_targets(500, 2, 75)
    Y_new[:, 1] = np.nan
    model.fit(X_new, Y_new)
    model[-1].partial_fit(model[:-1].transform(X_new), Y_new)
    assert (np.square(model.predict(X_test) - Y_test).mean(0) < 0.2 * Y_test.var(0)).all()


@pytest.mark.parametrize("n_measured", [1, 3, 12])
@pytest.mark.parametrize("loss", ["squared_error", pytest.param("gamma", marks=pytest.mark.slow)])
def test_rarely_measured_target_does_not_degrade_the_other(n_measured, loss):
    sparse_Y = Y.copy()
    sparse_Y[n_measured:, 1] = np.nan
    predicted = make_default_pipeline(loss=loss).fit(X, sparse_Y).predict(X_test)
    assert compute_rmse(predicted[:, 0], Y_test[:, 0]) < 0.3 * Y_test[:, 0].std()
    assert compute_rmse(predicted[:, 1], Y_test[:, 1]) < 3 * Y_test[:, 1].std()


def test_plain_network_ignores_missing_targets():
    X, y = make_nonlinear_data(600)
    Y = np.column_stack([X[:, 0], 100 + X[:, 1] + 0.1 * y])
    model = make_plain_regressor().fit(X, add_missing_targets(Y))
    assert model.score(X, Y) > 0.95
    assert np.isfinite(predict_interval(model, X)).all()


@pytest.mark.parametrize("loss", ["auto", "quantile", "gamma"])
def test_all_nan_target_raises(loss):
    with pytest.raises(ValueError, match="Target 1 of y is NaN"):
        make_default_pipeline(loss=loss).fit(X, Y * [1, np.nan])


def test_all_nan_row_raises_unless_missing_targets_are_frequent():
    is_empty = np.arange(len(Y))[:, None] < 3
    with pytest.raises(ValueError, match="3 of 1500 rows have no target"):
        make_default_pipeline().fit(X, np.where(is_empty, np.nan, Y))
    with pytest.warns(UserWarning, match="3 of 1500 rows have no target. They are skipped"):
        assert_accurate_and_calibrated(
            make_default_pipeline().fit(X, np.where(is_empty, np.nan, add_missing_targets(Y)))
        )
