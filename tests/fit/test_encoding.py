"""Target encoding of many categories or words, and screening of uninformative columns."""

import pickle
import tracemalloc

import numpy as np
import pytest
from conftest import compute_interval_width, compute_rmse, make_nonlinear_data, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import TimeSeriesSplit
from sklearn.preprocessing import normalize

from skmpg import predict_interval, summarize


def make_one_hot(codes, n_categories):
    return sparse.csr_array(
        (np.ones(len(codes)), (np.arange(len(codes)), codes)), (len(codes), n_categories)
    )


def make_shop_data(n_rows, seed, n_categories=100):
    """Return two numeric features and a one-hot encoded shop, and the target."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 2))
    shop = rng.integers(n_categories, size=n_rows)
    effect = np.random.default_rng(n_categories).normal(size=n_categories)[shop]
    y = np.sin(2 * X[:, 0]) + effect + 0.3 * rng.normal(size=n_rows)
    return sparse.hstack([X, make_one_hot(shop, n_categories)], format="csr"), y


def select_columns(X, y, weight=None):
    """Return the indices of the columns that a fit uses."""
    model = make_regressor(epochs=1, early_stopping=False).fit(X, y, weight)
    return np.flatnonzero(summarize(model)["used"])


def predict_each_shop(model):
    """Predict the 100 shops with both numeric features at 0."""
    return model.predict(np.column_stack([np.zeros((100, 2)), np.eye(100)]))


@pytest.mark.slow
@pytest.mark.parametrize("container", [sparse.csr_array, lambda X: X.toarray()])
def test_one_hot_and_text_columns_are_detected_without_a_pipeline(container):
    rng = np.random.default_rng(0)
    parts = [
        rng.normal(size=(900, 3)),
        make_one_hot(rng.integers(32, size=900), 32),
        np.arange(900)[:, None] == 7,  # A rare indicator that overlaps few of the next columns.
        make_one_hot(np.arange(900) % 200, 200),
        make_one_hot(np.arange(900) % 33, 33),
        normalize(rng.random((900, 300)) * (rng.random((900, 300)) < 0.01)),
        normalize(rng.random((900, 50))),  # A spectrum.
        rng.random((900, 200)) * (rng.random((900, 200)) < 0.05),
    ]
    X = sparse.hstack(parts, format="csr").toarray()
    categorical = [slice(3, 35), slice(36, 236), slice(236, 269)]
    words, spectrum, sparse_numbers = slice(269, 569), slice(569, 619), slice(619, None)
    y = X[:, 3:569] @ rng.normal(size=566) + 0.1 * rng.normal(size=900)
    model = make_regressor().fit(container(sparse.csr_array(X)), y)

    def compute_width_ratio(columns, rows=slice(None)):
        """Return the factor by which the intervals widen when `columns` are set to zero."""
        zeroed = X[rows].copy()
        zeroed[:, columns] = 0
        return (
            compute_interval_width(model, zeroed).mean()
            / compute_interval_width(model, X[rows]).mean()
        )

    # A row with no indicator of a categorical feature has an unseen category.
    for columns in categorical:
        for index in (columns.start, columns.stop - 1):
            assert compute_width_ratio(index, rows=X[:, index] == 1) > 1.1
    for columns in (words, spectrum, sparse_numbers):
        assert compute_width_ratio(columns) < 1.1
    assert compute_width_ratio(35, rows=[7]) < 1.1


def test_category_predictions_match_across_sparse_dense_pickle_and_keras():
    (X, y), (X_test, y_test) = make_shop_data(500, 0), make_shop_data(2000, 1)
    model = make_regressor().fit(X, y)
    predicted = model.predict(X_test)
    assert compute_rmse(predicted, y_test) < 0.46
    low, high = predict_interval(model, X_test).T
    assert 0.86 < np.mean((low <= y_test) & (y_test <= high)) < 0.96
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X_test), predicted)
    assert_allclose(
        make_regressor().fit(X.toarray(), y).predict(X_test.toarray()), predicted, atol=1e-6
    )
    assert_allclose(model.model_(X_test.toarray())[:, 0], predicted, atol=1e-4)
    new_shop = X_test.toarray() * (np.arange(102) < 2)
    assert compute_rmse(model.predict(new_shop), np.sin(2 * new_shop[:, 0])) < 0.45


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_training_resumes_with_categorical_features(method):
    X, y = make_shop_data(600, 0)
    X_test, y_test = make_shop_data(2000, 1)
    model = make_regressor(warm_start=True).fit(X[:500], y[:500])
    initial_rmse = compute_rmse(model.predict(X_test), y_test)
    rows = slice(None) if method == "fit" else slice(500, None)
    getattr(model, method)(X[rows], y[rows])
    assert compute_rmse(model.predict(X_test), y_test) < 1.05 * initial_rmse


def test_unique_id_feature_is_unused():
    X, y = make_nonlinear_data()
    with_ids = sparse.hstack([X, sparse.eye_array(300)], format="csr")
    model = make_regressor().fit(with_ids, y)
    assert summarize(model)["used"].tolist() == [True] * 4 + [False] * 300
    other_ids = sparse.hstack([X, make_one_hot(np.arange(300)[::-1], 300)], format="csr")
    assert_array_equal(model.predict(other_ids), model.predict(with_ids))


@pytest.mark.parametrize("grouped", [False, True])
def test_target_encoding_does_not_leak_within_a_row_or_group(grouped):
    X, _ = make_shop_data(2000, 0)
    shop = X[:, 2:].toarray().argmax(axis=1)
    rng = np.random.default_rng(1)
    y = rng.normal(size=100)[shop] if grouped else rng.normal(size=2000)
    model = make_regressor().fit(X, y, groups=shop if grouped else None)
    # With a leak, the target encoding would predict the held-out rows, and the shops would differ.
    assert min(model.history_["val_mse"]) > 0.95 * y.var()
    assert predict_each_shop(model).std() < (1e-12 if grouped else 0.05)


def test_target_encoding_ignores_held_out_and_zero_weight_rows():
    X, y = make_shop_data(600, 0)
    weight = (np.arange(600) % 7 > 0).astype(float)
    model = make_regressor(
        validation_split=TimeSeriesSplit(5), loss="squared_error", epochs=3, early_stopping=False
    )
    # history_ is that of the first run, before the refit that learns the held-out rows.
    expected = model.fit(X, y, weight).history_["loss"]
    y[model.validation_indices_[0]] += 10
    y[weight == 0] = -1e6
    assert model.fit(X, y, weight).history_["loss"] == expected


@pytest.mark.parametrize(
    "signal",
    [
        lambda X, noise: np.sin(3 * X[:, 7]) + X[:, 50] + 0.3 * noise,
        lambda X, noise: np.sign(X[:, 7] * X[:, 50]) + 0.3 * noise,
        lambda X, noise: X[:, 7] + np.where(X[:, 50] > 1, 3, 0.3) * noise,
    ],
)
def test_screening_keeps_nonlinear_interaction_and_variance_effects(signal):
    X = np.random.default_rng(0).normal(size=(1000, 201))
    kept = select_columns(X[:, :200], signal(X, X[:, 200]))
    assert {7, 50} <= set(kept)
    assert len(kept) <= 5


@pytest.mark.slow
def test_screening_keeps_jointly_informative_columns():
    X = np.random.default_rng(0).normal(size=(1000, 201))
    y = 2 * X[:, 0] + 0.1 * X[:, 1:200].sum(axis=1) + X[:, 200]
    assert len(select_columns(X[:, :200], y)) == 200


def test_uninformative_columns_barely_increase_rmse():
    def make_wide_data(n_rows, seed):
        X, y = make_nonlinear_data(n_rows, seed)
        return np.column_stack([X, np.random.default_rng([seed, 1]).normal(size=(n_rows, 100))]), y

    (X, y), (X_test, y_test) = make_wide_data(500, 0), make_wide_data(1000, 1)
    narrow = make_regressor().fit(X[:, :4], y).predict(X_test[:, :4])
    wide = make_regressor().fit(X, y).predict(X_test)
    assert compute_rmse(wide, y_test) < 1.1 * compute_rmse(narrow, y_test)


@pytest.mark.slow
def test_a_million_ids_are_never_made_dense():
    X, y = make_nonlinear_data()
    X = sparse.hstack([X, make_one_hot(np.arange(300) * 3000, 1_000_000)], format="csr")
    tracemalloc.start()
    try:
        make_regressor().fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 500e6  # A hundred dense rows take 800 MB.


def test_target_encoding_tolerates_near_zero_weights():
    X, y = make_shop_data(600, 0)
    weight = np.where(np.arange(600) % 9, 1, 1e-100)
    effect = predict_each_shop(make_regressor().fit(X, y, weight))
    assert np.corrcoef(effect, np.random.default_rng(100).normal(size=100))[0, 1] > 0.9


@pytest.mark.slow
def test_target_encoding_resists_outliers_under_a_robust_loss():
    (X, y), (X_test, y_test) = make_shop_data(600, 0), make_shop_data(2000, 1)
    y[::100] += 100
    model = make_regressor(loss="absolute_error").fit(X, y)
    assert compute_rmse(model.predict(X_test), y_test) < 0.55


@pytest.mark.slow
def test_category_effects_are_multiplicative_under_a_log_link():
    (X, y), (X_test, y_test) = make_shop_data(600, 0), make_shop_data(2000, 1)
    predicted = make_regressor(loss="gamma").fit(X, np.exp(y)).predict(X_test)
    assert compute_rmse(np.log(predicted), y_test) < 0.46


def test_warm_start_keeps_encodings_of_absent_categories():
    (X, y), (X_test, y_test) = make_shop_data(600, 0), make_shop_data(2000, 1)
    model = make_regressor(warm_start=True).fit(X, y)
    is_included = X[:, 2:].toarray().argmax(axis=1) < 65
    assert compute_rmse(model.fit(X[is_included], y[is_included]).predict(X_test), y_test) < 0.46


# At a scale of 1e200, the squared errors in history_ exceed the range of float64.
@pytest.mark.filterwarnings("ignore:overflow encountered in power:RuntimeWarning")
def test_screening_finds_a_threshold_that_few_rows_exceed():
    X = np.random.default_rng(0).normal(size=(2000, 101))
    y = X[:, 0] + 10 * (X[:, 1] > 2.6) + 0.3 * X[:, 100]
    for scale in (1, 1e200):
        kept = select_columns(X[:, :100], scale * y)
        assert {0, 1} <= set(kept)
        assert len(kept) <= 5


def test_screening_keeps_informative_columns_under_skewed_weights():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 100))
    y = X[:, :3] @ [1, 0.5, 0.2] + rng.normal(size=2000)
    assert {0, 1, 2} <= set(select_columns(X, y, rng.lognormal(0, 2.5, 2000)))


@pytest.mark.slow
def test_interaction_of_two_categorical_features_is_learned():
    def make_trip_data(n_rows, seed):
        rng = np.random.default_rng(seed)
        ends = rng.integers(60, size=(2, n_rows))
        locations = np.random.default_rng(7).random((60, 2))
        fare = 10 * np.linalg.norm(locations[ends[0]] - locations[ends[1]], axis=1)
        X = sparse.hstack([make_one_hot(end, 60) for end in ends], format="csr")
        return X, fare + 0.3 * rng.normal(size=n_rows)

    model = make_regressor().fit(*make_trip_data(2400, 0))
    X, y = make_trip_data(2000, 1)
    assert compute_rmse(model.predict(X), y) < 0.3 * y.std()
    low, high = predict_interval(model, X).T
    assert np.mean((low <= y) & (y <= high)) > 0.86


def test_screening_keeps_two_columns_of_which_only_the_difference_matters():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 60))
    X[:, 31] = 500 * X[:, 30] + X[:, 31]
    y = X[:, 0] + X[:, 31] - 500 * X[:, 30] + 0.3 * rng.normal(size=1500)
    kept = select_columns(X, y)
    assert {0, 30, 31} <= set(kept)
    assert len(kept) < 10
