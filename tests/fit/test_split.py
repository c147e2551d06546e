"""The rows that ``validation_split`` holds out for each network."""

import numpy as np
import pytest
from conftest import (
    make_linear_regressor,
    make_nonlinear_data,
    make_plain_regressor,
    make_regressor,
)
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, TimeSeriesSplit


def fit_validation_indices(row_count, validation_split, n_networks=10, groups=None, seed=0):
    model = make_linear_regressor(
        validation_split=validation_split, n_networks=n_networks, random_state=seed
    )
    return model.fit(*make_nonlinear_data(row_count), groups=groups).validation_indices_


@pytest.mark.parametrize("n_rows", [10, 11, 25, 398, 1005])
@pytest.mark.parametrize(
    "n_networks",
    [pytest.param(2, marks=pytest.mark.slow), pytest.param(5, marks=pytest.mark.slow), 10],
)
def test_fraction_of_one_over_n_networks_partitions_the_rows(n_rows, n_networks):
    held_out = fit_validation_indices(n_rows, 1 / n_networks, n_networks)
    assert sorted(np.concatenate(held_out)) == list(range(n_rows))
    assert np.ptp([len(rows) for rows in held_out]) <= 1


@pytest.mark.parametrize("seed", range(30))
def test_training_and_validation_rows_are_nonempty_and_share_no_group(seed):
    rng = np.random.default_rng(seed)
    groups = np.append(["a", "b"], rng.zipf(1.5, rng.integers(50)).astype(str))
    fraction = rng.uniform(0.001, 0.999)
    for held_out in fit_validation_indices(len(groups), fraction, groups=groups, seed=seed):
        assert 0 < len(held_out) == len(set(held_out)) < len(groups)
        assert not set(np.delete(groups, held_out)) & set(groups[held_out])


def test_folds_of_a_partition_are_assigned_round_robin():
    first_rows = [rows[0] for rows in fit_validation_indices(30, KFold(3))]
    assert first_rows == [0, 10, 20, 0, 10, 20, 0, 10, 20, 0]


def test_all_networks_use_the_last_time_series_split():
    X, y = make_nonlinear_data(60)
    model = make_linear_regressor(validation_split=TimeSeriesSplit(5, gap=2), n_networks=10)

    def fit_training_loss(perturbed_rows):
        return model.fit(X, y + np.isin(np.arange(60), perturbed_rows)).history_["loss"]

    expected = fit_training_loss([])
    assert {(rows.min(), len(rows)) for rows in model.validation_indices_} == {(50, 10)}
    # Rows 0 to 47 train, rows 48 and 49 are the splitter's gap, and the others validate.
    assert fit_training_loss(np.arange(48, 60)) == expected
    assert fit_training_loss([0]) != expected
    assert fit_training_loss([47]) != expected


@pytest.mark.parametrize("validation_split", [0.1, GroupKFold(5)])
def test_groups_are_not_split(validation_split):
    rng = np.random.default_rng(0)
    groups = np.arange(300) // 10
    X = rng.normal(size=(30, 4))[groups] + rng.normal(0, 0.01, (300, 4))
    model = make_regressor(validation_split=validation_split).fit(
        X, rng.normal(size=30)[groups], groups=groups
    )
    for rows in model.validation_indices_:
        assert set(np.bincount(groups[rows])) == {0, 10}
    # The target is noise per group, so only a leak could predict it.
    assert min(model.history_["val_mse"]) > 0.3


@pytest.mark.parametrize("length", [299, 301])
def test_predefined_split_of_the_wrong_length_raises(length):
    splitter = PredefinedSplit(np.arange(length) % 2 - 1)
    with pytest.raises(ValueError, match=f"lists {length} rows, but fit got 300"):
        make_plain_regressor(validation_split=splitter).fit(*make_nonlinear_data())


def test_sorted_rows_fit_as_well_as_shuffled():
    X, y = make_nonlinear_data()
    X_test, y_test = make_nonlinear_data(seed=1)
    order = np.argsort(y)
    sorted_score = make_regressor().fit(X[order], y[order]).score(X_test, y_test)
    shuffled_score = make_regressor().fit(X, y).score(X_test, y_test)
    assert sorted_score > shuffled_score - 0.03
