"""Compatibility with scikit-learn's estimator checks, meta-estimators and tools."""

from importlib.metadata import version

import joblib
import numpy as np
import pytest
import skops.io
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.impute import SimpleImputer
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import Ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    HalvingGridSearchCV,
    KFold,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from skmpg import KerasMPGRegressor, compare_baselines, make_mpg_pipeline, trusted_types

FOLDS = KFold(5, shuffle=True, random_state=0)
EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{matrix_format}_data": (
        "repeated rows are assigned to other batches and splits than one weighted row"
    )
    for matrix_format in ("dense", "sparse")
}


@parametrize_with_checks([KerasMPGRegressor()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_tags_do_not_relax_the_estimator_checks():
    tags = get_tags(KerasMPGRegressor())
    assert not tags.regressor_tags.poor_score
    assert not tags.non_deterministic


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["auto_mpg", "insurance"])
def test_cross_validation_scores_well_without_output_or_warnings(dataset, request, capfd, recwarn):
    pipe = make_mpg_pipeline(make_regressor(), scaler="minmax")
    assert cross_val_score(pipe, *request.getfixturevalue(dataset), cv=FOLDS).mean() > 0.84
    assert capfd.readouterr() == ("", "")
    assert all(issubclass(warning.category, DeprecationWarning) for warning in recwarn)


@pytest.mark.slow
def test_plain_pipeline_scores_do_not_depend_on_n_jobs(auto_mpg):
    numeric_steps = make_pipeline(SimpleImputer(), StandardScaler())
    columns = ColumnTransformer([("origin", OneHotEncoder(), ["origin"])], remainder=numeric_steps)
    pipe = Pipeline([("columns", columns), ("regressor", make_regressor())])
    grid = {"regressor__learning_rate": [0.003, 0.01]}
    serial = GridSearchCV(pipe, grid, cv=FOLDS, n_jobs=1).fit(*auto_mpg)
    parallel = GridSearchCV(pipe, grid, cv=FOLDS, n_jobs=2).fit(*auto_mpg)
    scores = serial.cv_results_["mean_test_score"]
    assert scores.min() > 0.84
    assert scores[0] != scores[1]
    assert_allclose(parallel.cv_results_["mean_test_score"], scores, rtol=1e-9)


def test_standard_and_minmax_give_the_same_network_unless_rescale_is_target(auto_mpg):
    def fit_predict(scaler, rescale):
        pipe = make_mpg_pipeline(make_plain_regressor(rescale=rescale), scaler=scaler)
        return pipe.fit(*auto_mpg).predict(auto_mpg[0])

    assert_allclose(fit_predict("standard", True), fit_predict("minmax", True), rtol=1e-5)
    assert np.abs(fit_predict("standard", "target") - fit_predict("minmax", "target")).max() > 0.1


@pytest.mark.parametrize(
    "make_meta_estimator",
    [
        lambda regressor: VotingRegressor([("regressor", regressor), ("duplicate", regressor)]),
        lambda regressor: StackingRegressor([("regressor", regressor), ("ridge", Ridge())], cv=3),
        lambda regressor: TransformedTargetRegressor(regressor, transformer=MinMaxScaler()),
    ],
)
def test_works_in_meta_estimators(make_meta_estimator):
    model = make_meta_estimator(make_regressor()).fit(*make_nonlinear_data())
    assert model.score(*make_nonlinear_data(seed=1)) > 0.8


def test_inspection_finds_the_true_effects():
    X, y = make_nonlinear_data()
    model = make_regressor().fit(X, y)
    importance = permutation_importance(model, X, y, random_state=0).importances_mean
    assert importance[3] < 0.05 < importance[:3].min()
    effect = partial_dependence(model, X, [0], grid_resolution=10)
    assert np.corrcoef(effect["average"][0], np.sin(2 * effect["grid_values"][0]))[0, 1] > 0.95


def test_halving_search_uses_epochs_as_its_resource():
    search = HalvingGridSearchCV(
        make_plain_regressor(),
        {"learning_rate": [1e-6, 1e-5, 1e-4, 3e-3]},
        resource="epochs",
        min_resources=5,
        max_resources=40,
        factor=2,
        cv=3,
    ).fit(*make_nonlinear_data())
    assert search.best_params_["learning_rate"] == 3e-3
    assert search.best_estimator_.n_iter_ == search.n_resources_[-1] > 5


def test_raw_validation_rows_pass_through_transform_input(auto_mpg):
    X, y = auto_mpg
    is_validation = X.index % 4 == 0
    X_val, y_val = X[is_validation], y[is_validation]
    with config_context(enable_metadata_routing=True):
        pipe = make_mpg_pipeline(make_plain_regressor()).set_params(transform_input=["X_val"])
        pipe.fit(X[~is_validation], y[~is_validation], X_val=X_val, y_val=y_val)
    expected_mae = np.abs(pipe.predict(X_val) - y_val).mean()
    assert pipe[-1].history_["val_mae"][-1] == pytest.approx(expected_mae, rel=1e-4)


def test_groups_and_weights_are_routed():
    X, y = make_nonlinear_data()
    groups = np.arange(len(y)) // 10
    with config_context(enable_metadata_routing=True):
        regressor = make_plain_regressor().set_fit_request(sample_weight=True)
        result = cross_validate(
            make_mpg_pipeline(regressor),
            X,
            y,
            cv=GroupKFold(2),
            scoring=get_scorer("r2").set_score_request(sample_weight=True),
            params={"groups": groups, "sample_weight": np.ones(len(y))},
            return_estimator=True,
            return_indices=True,
        )
    held_out = result["estimator"][0][-1].validation_indices_[0]
    group_sizes = np.bincount(groups[result["indices"]["train"][0]][held_out])
    assert set(group_sizes) == {0, 10}


@pytest.mark.slow
@pytest.mark.skipif(
    version("scikit-learn").startswith(("1.7.", "1.8.")),
    reason="before scikit-learn 1.9, any ColumnTransformer fails under Dask",
)
@pytest.mark.parametrize("processes", [False, True])
def test_dask_gives_the_serial_scores(processes, auto_mpg):
    from distributed import Client, LocalCluster

    def compute_scores(n_jobs):
        pipe = make_mpg_pipeline(make_plain_regressor())
        grid = {"regressor__learning_rate": [0.001, 0.003]}
        search = GridSearchCV(pipe, grid, cv=FOLDS, n_jobs=n_jobs).fit(*auto_mpg)
        comparison = compare_baselines(*auto_mpg, pipe, cv=3, n_jobs=n_jobs, random_state=0)
        return search.cv_results_["mean_test_score"], comparison["mae"]

    worker_count, threads_per_worker = (2, 1) if processes else (1, 2)
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=threads_per_worker,
            processes=processes,
            host="127.0.0.1",
            protocol="tcp://",
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        distributed_scores = compute_scores(-1)
    for actual, expected in zip(distributed_scores, compute_scores(None), strict=True):
        assert_allclose(actual, expected, rtol=1e-9)


def test_output_is_shaped_like_y():
    X, y = make_nonlinear_data()
    model_1d = make_plain_regressor().fit(X, y)
    model_2d = make_plain_regressor().fit(X, y[:, None])
    assert model_1d.predict(X[:1]).shape == (1,)
    assert_array_equal(model_2d.predict(X), model_1d.predict(X)[:, None])


def test_skops_round_trip_keeps_metadata_requests():
    X, y = make_nonlinear_data()
    weight = np.arange(len(y)) % 3
    with config_context(enable_metadata_routing=True):
        pipe = make_mpg_pipeline(make_plain_regressor(epochs=2).set_fit_request(sample_weight=True))
        serialized = skops.io.dumps(clone(pipe).fit(X, y, sample_weight=weight))
        loaded = skops.io.loads(serialized, trusted=trusted_types())
        predicted = loaded.predict(X)
        assert_array_equal(clone(loaded).fit(X, y, sample_weight=weight).predict(X), predicted)
        assert (clone(loaded).fit(X, y).predict(X) != predicted).any()
