"""Duplicate rows stay on one side of the split, and rows that are equal by chance need not."""

import numpy as np
import pandas as pd
import pytest
from conftest import (
    compute_coverage,
    compute_rmse,
    make_default_pipeline,
    make_linear_regressor,
    make_nonlinear_data,
    make_regressor,
)
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.model_selection import KFold

X, y = make_nonlinear_data(noise=0.5)


def fit_fold_indices(X, y):
    """Return, for each row, the index of the network that holds it out."""
    model = make_linear_regressor(n_networks=10, validation_split=0.1).fit(X, y)
    fold_indices = np.full(len(y), -1)
    for network_index, rows in enumerate(model.validation_indices_):
        fold_indices[rows] = network_index
    return fold_indices


def assert_split_as_distinct_rows(X, y, repeat_count=1):
    """Assert that each run of `repeat_count` rows is split as one row without duplicates is."""
    expected = fit_fold_indices(*make_nonlinear_data(len(y) // repeat_count))
    assert_array_equal(fit_fold_indices(X, y), expected.repeat(repeat_count))


def test_repeating_each_row_keeps_split_and_accuracy():
    reference = make_regressor().fit(X, y)
    model = make_regressor().fit(X.repeat(5, axis=0), y.repeat(5))
    X_test, y_test = make_nonlinear_data(2000, seed=1, noise=0.5)
    reference_rmse = compute_rmse(reference.predict(X_test), y_test)
    assert compute_rmse(model.predict(X_test), y_test) < 1.05 * reference_rmse
    assert_array_equal(model.validation_indices_[0][::5] // 5, reference.validation_indices_[0])


@pytest.mark.parametrize(
    "validation_split", [0.1, KFold(5), KFold(5, shuffle=True, random_state=0)]
)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_duplicates_are_never_in_both_training_and_validation_rows(validation_split, grouped):
    source = np.append(np.arange(300), np.random.default_rng(0).integers(300, size=60))
    groups = np.arange(360) // 2 if grouped else None
    model = make_regressor(validation_split=validation_split).fit(
        X[source], y[source], groups=groups
    )
    for held_out in model.validation_indices_:
        assert not set(source[held_out]) & set(np.delete(source, held_out))
        if grouped and validation_split == 0.1:
            assert not set(groups[held_out]) & set(np.delete(groups, held_out))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_duplicates_are_distinguished_from_rows_equal_by_chance(container):
    rng = np.random.default_rng(0)
    indicators = rng.integers(2, size=(1000, 3)).astype(float)
    one_hot = np.eye(200)[rng.integers(200, size=1000)]
    repeated_rows = np.arange(1000).repeat(3)
    assert_split_as_distinct_rows(container(indicators), rng.integers(4, size=1000))
    assert_split_as_distinct_rows(container(one_hot), one_hot @ rng.normal(size=200))
    assert_split_as_distinct_rows(
        container(indicators[repeated_rows]), rng.normal(size=1000)[repeated_rows], repeat_count=3
    )
    assert_split_as_distinct_rows(
        container(rng.normal(size=(1000, 1))[repeated_rows]),
        indicators[repeated_rows, 0],
        repeat_count=3,
    )


@pytest.mark.slow
@pytest.mark.parametrize("differing", ["line", "tag", "shipped"])
@pytest.mark.parametrize("weighted", [False, True])
def test_joined_rows_that_differ_in_one_column_are_duplicates(differing, weighted):
    def make_joined_data(n_orders, seed, n_lines):
        X, y = make_nonlinear_data(n_orders, seed, noise=1)
        frame = pd.DataFrame(X.repeat(n_lines, axis=0)).add_prefix("x")
        draw = np.random.default_rng(seed).integers(40, size=len(frame))
        frame[differing] = {
            "line": np.arange(len(frame)) % n_lines,
            "tag": [f"t{number}" for number in draw],
            "shipped": pd.Timestamp("2020-01-01") + pd.to_timedelta(draw, "D"),
        }[differing]
        return frame, y.repeat(n_lines)

    weight = np.arange(1600) % 5 if weighted else None
    model = make_default_pipeline().fit(
        *make_joined_data(400, 0, 4), regressor__sample_weight=weight
    )
    assert 0.84 < compute_coverage(model, *make_joined_data(2000, 1, 1)) < 0.96


def test_repeated_measurements_are_not_duplicates():
    """Here the differing column changes the target, so each row is informative."""
    week = np.arange(1200) % 4
    assert_split_as_distinct_rows(np.column_stack([X.repeat(4, axis=0), week]), y.repeat(4) + week)
    is_late = (week > 1) & (y.repeat(4) > 0)
    assert_split_as_distinct_rows(np.column_stack([X.repeat(4, axis=0), week]), is_late)


def test_count_mean_is_learned_from_few_distinct_rows():
    indicators = (make_nonlinear_data(2000)[0] > 0).astype(float)
    mean = 0.5 + 2 * indicators[:, 0] * indicators[:, 1]
    model = make_regressor().fit(indicators, np.random.default_rng(1).poisson(mean))
    assert compute_rmse(model.predict(indicators), mean) < 0.12
