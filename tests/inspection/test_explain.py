import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor, run_python
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    Normalizer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
)

from skmpg import explain, make_mpg_pipeline


class FunctionRegressor(RegressorMixin, BaseEstimator):
    """Predicts ``function(X)``, and counts the rows passed to ``predict``."""

    def __init__(self, function):
        self.function = function
        self.predicted_row_count_ = 0

    def predict(self, X):
        self.predicted_row_count_ += X.shape[0]
        return self.function(X.toarray() if sparse.issparse(X) else np.asarray(X))


def compute_nonadditive_target(X):
    return np.exp(0.3 * X.sum(axis=1) / np.sqrt(X.shape[1])) + np.tanh(X[:, 0] * X[:, 1] + X[:, 2])


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def make_listings(row_count=120):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "area": pd.Categorical(rng.choice([10, 20, 30], row_count)),
            "title": [
                " ".join(rng.choice(["red", "old", "big", "oak", "barn", "loft", "mill"], 4))
                for _ in range(row_count)
            ],
            "sold": pd.Timestamp("2024") + pd.to_timedelta(rng.integers(9000, size=row_count), "h"),
        },
        index=np.arange(row_count)[::-1] // 2,
    )
    effect = X["size"].fillna(0) * (X["area"] == 10) + X["title"].str.count("oak")
    return X, np.exp(0.3 * effect + X["sold"].dt.month / 12).to_numpy()


def compute_brute_force_shapley(model, row, background, groups=None):
    """Return each player's mean marginal contribution over all permutations, and the base value."""
    groups = groups or {column: [column] for column in row}
    all_permutations = list(permutations(groups))
    values = dict.fromkeys(groups, 0.0)
    coalition_values = {}
    for permutation in all_permutations:
        coalitions = [frozenset(permutation[:size]) for size in range(len(permutation) + 1)]
        for coalition in set(coalitions) - set(coalition_values):
            replacements = {
                column: row[column].array.repeat(len(background))
                for player in coalition
                for column in groups[player]
            }
            coalition_values[coalition] = model.predict(background.assign(**replacements)).mean()
        for player, before, after in zip(permutation, coalitions, coalitions[1:], strict=False):
            contribution = coalition_values[after] - coalition_values[before]
            values[player] += contribution / len(all_permutations)
    return [*values.values(), coalition_values[frozenset()]]


def make_user_preprocessor(**params):
    return make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), ["size"]),
        (OneHotEncoder(), ["area"]),
        (TfidfVectorizer(), "title"),
        **params,
    )


def make_kernel_ridge():
    return KernelRidge(kernel="rbf", gamma=0.1, alpha=0.1)


def wrap_in_log_transform(model):
    return TransformedTargetRegressor(model, func=np.log, inverse_func=np.exp)


def multiply_size_by_area(X):
    return X.assign(size=X["size"] * X["area"].astype(float))


MODEL_FACTORIES = {
    "mpg pipeline": lambda: make_mpg_pipeline(make_kernel_ridge()),
    "dense": lambda: make_pipeline(
        make_user_preprocessor(sparse_threshold=0), VarianceThreshold(), make_kernel_ridge()
    ),
    "sparse": lambda: make_pipeline(
        make_user_preprocessor(sparse_threshold=1), make_kernel_ridge()
    ),
    "columns combined later": lambda: make_pipeline(
        make_user_preprocessor(), Normalizer(), make_kernel_ridge()
    ),
    "columns combined first": lambda: make_pipeline(
        FunctionTransformer(multiply_size_by_area), make_user_preprocessor(), make_kernel_ridge()
    ),
    "columns combined in a branch": lambda: make_pipeline(
        make_column_transformer(
            (make_pipeline(SimpleImputer(), PolynomialFeatures(), PCA(3)), ["size", "area"])
        ),
        make_kernel_ridge(),
    ),
    "search in a transform": lambda: wrap_in_log_transform(
        GridSearchCV(make_mpg_pipeline(make_kernel_ridge()), {}, cv=2)
    ),
    "transform in a search": lambda: GridSearchCV(
        make_mpg_pipeline(
            wrap_in_log_transform(make_pipeline("passthrough", MaxAbsScaler(), make_kernel_ridge()))
        ),
        {},
        cv=2,
    ),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_few_columns_match_brute_force_shapley_values(name):
    X, y = make_listings()
    model = MODEL_FACTORIES[name]().fit(X, y)
    explanation = explain(model, X[:2], X[5:25])
    assert list(explanation) == [*X, "base_value"]
    assert explanation.index.equals(X.index[:2])
    for row in range(2):
        assert_allclose(
            explanation.iloc[row],
            compute_brute_force_shapley(model, X.iloc[[row]], X[5:25]),
            atol=1e-9,
        )


@pytest.mark.parametrize("name", ["mpg pipeline", "sparse", "columns combined first"])
def test_column_group_is_one_player(name):
    X, y = make_listings()
    model = MODEL_FACTORIES[name]().fit(X, y)
    explanation = explain(model, X[:1], X[5:25], column_groups={"size": ["title", "size"]})
    players = {"size": ["size", "title"], "area": ["area"], "sold": ["sold"]}
    assert list(explanation) == [*players, "base_value"]
    assert_allclose(
        explanation.iloc[0], compute_brute_force_shapley(model, X[:1], X[5:25], players), atol=1e-9
    )


def test_grouped_columns_come_from_the_same_row():
    X = sample_normal(30, 3)[:, [0, 1, 0]]
    model = FunctionRegressor(lambda X: np.where(X[:, 0] == X[:, 2], X[:, 0] + X[:, 1], np.nan))
    explanation = explain(model, X, column_groups={"duplicates": ["x0", "x2"]})
    assert_allclose(explanation[["duplicates", "x1"]], (X - X.mean(axis=0))[:, :2])
    single_group = explain(model, X, column_groups={"all": ["x0", "x1", "x2"]})
    assert_allclose(single_group["all"], explanation["duplicates"] + explanation["x1"])


def test_pipeline_with_pandas_output_matches_brute_force():
    X = pd.DataFrame(sample_normal(40, 3), columns=list("abc"))
    model = make_pipeline(StandardScaler(), make_kernel_ridge()).set_output(transform="pandas")
    model.fit(X, compute_nonadditive_target(X.to_numpy()))
    assert_allclose(
        explain(model, X[:1], X).iloc[0], compute_brute_force_shapley(model, X[:1], X), atol=1e-9
    )


def test_network_pipeline_matches_brute_force(fitted_pipeline, auto_mpg):
    X, _ = auto_mpg
    explanation = explain(fitted_pipeline, X[:1], X[::40])
    assert_allclose(
        explanation.iloc[0], compute_brute_force_shapley(fitted_pipeline, X[:1], X[::40]), atol=1e-4
    )


@pytest.mark.slow
def test_columns_dropped_by_the_network_get_zero():
    X = sample_normal(1000, 200)
    model = make_regressor().fit(
        X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * sample_normal(1000, seed=1)
    )
    explanation = explain(model, X[:3], X[:50])
    assert_allclose(explanation.sum(axis=1), model.predict(X[:3]))
    assert (explanation != 0).any().sum() < 20
    assert_allclose(explanation["x1"], X[:3, 1] - X[:50, 1].mean(), atol=0.25)


def test_network_with_many_categories_and_text_matches_brute_force():
    X, y = make_listings(1500)
    X["area"] = [f"shop {code}" for code in np.arange(1500) % 300]
    y = y + np.arange(1500) % 300 % 7
    model = make_mpg_pipeline(make_regressor(), categorical=["area"]).fit(X, y)
    assert sparse.issparse(model[0].transform(X))
    explanation = explain(model, X[:1], X[5:25]).iloc[0]
    assert_allclose(explanation, compute_brute_force_shapley(model, X[:1], X[5:25]), atol=1e-4)


def test_preprocessed_row_count_is_independent_of_n_permutations(monkeypatch):
    X, y = make_listings()
    model = make_mpg_pipeline(make_kernel_ridge()).fit(X, y)
    row_counts = []
    transform = model[0].transform

    def record_row_count(X):
        row_counts.append(len(X))
        return transform(X)

    monkeypatch.setattr(model[0], "transform", record_row_count)
    explain(model, X, n_permutations=2)
    first_call_total = sum(row_counts)
    explain(model, X, n_permutations=50)
    assert sum(row_counts) == 2 * first_call_total


@pytest.mark.parametrize("seed", range(12))
def test_rows_sum_to_predictions_and_unused_column_gets_zero(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.choice([1, 3, 60])
    background_count = rng.choice([1, 7, 300])
    all_rows = sample_normal(row_count + background_count, rng.integers(4, 30)).round()
    X, background = np.split(all_rows, [row_count])
    weight = rng.exponential(size=background_count)
    model = FunctionRegressor(lambda X: compute_nonadditive_target(X[:, :-1]))
    explanation = explain(
        model, X, background, background_weight=weight, n_permutations=rng.choice([2, 9, 100])
    )
    assert_allclose(explanation.sum(axis=1), model.predict(X), rtol=1e-12)
    assert_allclose(
        explanation["base_value"], np.average(model.predict(background), weights=weight)
    )
    assert_allclose(explanation.iloc[:, -2], 0, atol=1e-12)


@pytest.mark.parametrize(
    "make_container", [np.asarray, sparse.csr_array, sparse.coo_matrix, pl.DataFrame]
)
def test_an_additive_model_has_no_sampling_error(make_container):
    X = sample_normal(300, 15).round()
    explanation = explain(FunctionRegressor(lambda X: np.sin(X).sum(axis=1)), make_container(X))
    assert_allclose(explanation.iloc[:, :-1], np.sin(X) - np.sin(X).mean(axis=0), atol=1e-9)


def test_estimates_converge_to_exact_values():
    X = sample_normal(100, 8)
    model = FunctionRegressor(compute_nonadditive_target)
    exact = explain(model, X, n_permutations=10**4).iloc[:, :-1]
    errors = [
        np.std((explain(model, X, n_permutations=count).iloc[:, :-1] - exact).to_numpy())
        for count in (32, 200, 800)
    ]
    assert (np.array(errors) / exact.to_numpy().std() < [0.2, 0.06, 0.03]).all()


def test_large_background_is_subsampled_except_for_base_value():
    background = sample_normal(50_000, 2)
    model = FunctionRegressor(lambda X: X @ [1, 2])
    explanation = explain(model, background[:1], background).iloc[0]
    assert explanation["base_value"] == pytest.approx(model.predict(background).mean())
    assert explanation.sum() == pytest.approx(model.predict(background[:1])[0])
    assert_allclose(explanation[:2], (background[0] - background.mean(axis=0)) * [1, 2], atol=0.03)


@pytest.mark.parametrize(("column_count", "background_count"), [(4, 30), (8, 200), (20, 3000)])
def test_a_row_gets_the_same_values_alone_and_in_a_batch(column_count, background_count):
    background = sample_normal(background_count, column_count)
    rows = 2 * sample_normal(30, column_count)[::-1]
    background[:, 1] = rows[0, 1]  # This column is constant if the first row is explained alone.
    model = FunctionRegressor(lambda X: np.sin(X.sum(axis=1)) + X[:, 0] * X[:, 1] * X[:, 2])
    batch_values = explain(model, rows, background).to_numpy()
    for index in (0, 17):
        assert_allclose(
            explain(model, rows[[index]], background).iloc[0], batch_values[index], atol=1e-9
        )


def test_prediction_count_scales_with_stored_values_of_sparse_rows():
    X = sparse.csr_array(sample_normal(20, 2000) > 2.9, dtype=float)
    model = FunctionRegressor(lambda X: np.tanh(X.sum(axis=1)))
    explain(model, X, n_permutations=4)
    assert model.predicted_row_count_ < 20 * 4 * 12


def test_background_weight_is_equivalent_to_repeating_rows():
    X = sample_normal(6, 4)
    model = FunctionRegressor(compute_nonadditive_target)
    weight = np.array([1, 3, 0, 2, 1, 1])
    background = np.where(weight[:, None], X, np.nan)
    assert_allclose(
        explain(model, X, background, background_weight=weight),
        explain(model, X, X.repeat(weight, axis=0)),
    )


def test_random_state_is_reproducible_and_leaves_global_state_unchanged():
    X = sample_normal(50, 12)
    model = FunctionRegressor(compute_nonadditive_target)
    initial_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    first, same_seed, other_seed, _ = (
        explain(model, X, n_permutations=8, random_state=seed) for seed in (1, 1, 2, None)
    )
    assert first.equals(same_seed) and not first.equals(other_seed)
    assert pickle.dumps(np.random.get_state()) == initial_state  # noqa: NPY002


def test_multiple_targets():
    X = sample_normal(200, 12)
    slopes = sample_normal(12, 2, seed=1)
    explanation = explain(LinearRegression().fit(X, X @ slopes + [5, -5]), X)
    for target in range(2):
        assert_allclose(explanation[target].iloc[:, :-1], (X - X.mean(axis=0)) * slopes[:, target])
        assert_allclose(explanation[target].sum(axis=1), X @ slopes[:, target] + [5, -5][target])


def test_target_names_come_from_the_regressor():
    X, y = make_nonlinear_data()
    search = GridSearchCV(make_mpg_pipeline(make_plain_regressor(epochs=1)), {}, cv=2)
    search.fit(X, pd.DataFrame({"rent": y, "price": 100 - y}))
    explanation = explain(search, X[:3])
    assert list(explanation.columns.unique("target")) == ["rent", "price"]
    assert_allclose(explanation["price"].sum(axis=1), search.predict(X[:3])[:, 1])


@pytest.mark.parametrize("make_container", [pl.DataFrame, pa.table])
def test_polars_and_pyarrow_match_pandas(make_container):
    X, y = make_listings()
    X = X.astype({"area": str}).reset_index(drop=True)
    explanations = [
        explain(make_mpg_pipeline(make_kernel_ridge()).fit(frame, y), frame[:3], frame[:30])
        for frame in (X, make_container({name: X[name].to_list() for name in X}))
    ]
    pd.testing.assert_frame_equal(*explanations)


@pytest.mark.parametrize("make_container", [pl.DataFrame, pa.table, pd.DataFrame])
def test_integer_rows_with_float_background(make_container):
    model = FunctionRegressor(lambda X: X[:, 0] * X[:, 1])
    explanation = explain(
        model, make_container({"a": [2], "b": [3]}), make_container({"b": [0.5], "a": [1.5]})
    )
    assert explanation.iloc[0].tolist() == [0.875, 4.375, 0.75]


def test_list_of_dicts_matches_dataframe():
    X, y = make_listings()
    model = make_mpg_pipeline(make_kernel_ridge()).fit(X, y)
    records = json.loads(X[:3].astype({"sold": str}).to_json(orient="records"))
    assert_allclose(explain(model, records, X[:20]), explain(model, X[:3], X[:20]), atol=1e-9)
    assert_allclose(explain(model, records), explain(model, X[:3]), atol=1e-9)


def test_background_is_aligned_by_name_and_extra_columns_get_zero():
    X, y = make_listings()
    model = make_mpg_pipeline(make_kernel_ridge()).fit(X, y)
    X_extra = X.assign(base_value=y, tags=[[i] for i in range(len(X))])
    explanation = explain(model, X_extra[:2], X_extra.iloc[:20, ::-1].assign(price=1))
    assert list(explanation) == [*X_extra, "base_value_"]
    assert not explanation[["base_value", "tags"]].any(axis=None)
    assert_allclose(explanation[X.columns], explain(model, X[:2], X[:20])[X.columns])


@pytest.mark.parametrize("column_count", [1, 2])
def test_one_or_two_columns_and_identical_rows(column_count):
    X = sample_normal(9, column_count)
    model = FunctionRegressor(lambda X: X.sum(axis=1))
    assert_allclose(explain(model, X).iloc[:, :-1], X - X.mean(axis=0))
    assert not explain(model, X[[0, 0]]).iloc[:, :-1].any(axis=None)


def test_data_warning_is_emitted_once():
    X, y = make_listings()
    model = make_mpg_pipeline(make_kernel_ridge()).fit(X, y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        explain(model, X[:2].assign(area=pd.Categorical([99, 10])), X[:20])
    assert ["'area'" in str(warning.message) for warning in caught] == [True]


def test_warnings_in_other_threads_are_not_suppressed():
    X, y = make_listings()
    pipeline = make_mpg_pipeline(make_kernel_ridge()).fit(X, y)
    futures = []

    def predict_with_concurrent_call(rows):
        with ThreadPoolExecutor(1) as pool:
            futures.append(pool.submit(pipeline.predict, X[:1].assign(area=pd.Categorical([99]))))
        return compute_nonadditive_target(rows)

    with warnings.catch_warnings(record=True, action="always") as caught:
        explain(FunctionRegressor(predict_with_concurrent_call), sample_normal(3, 3))
    assert len(caught) == len(futures) > 1


def test_verbose_shows_progress_bar(capsys):
    explain(FunctionRegressor(compute_nonadditive_target), sample_normal(9, 4))
    assert capsys.readouterr() == ("", "")
    explain(FunctionRegressor(compute_nonadditive_target), sample_normal(9, 4), verbose=1)
    assert "9/9" in capsys.readouterr().err


def test_unpickled_model_is_explained_without_tensorflow(fitted_pipeline, auto_mpg, tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps((fitted_pipeline, auto_mpg[0][:5])))
    output, _ = run_python(f"""
        import pickle, sys, skmpg
        model, X = pickle.load(open({str(tmp_path / "model")!r}, "rb"))
        print(skmpg.explain(model, X)["weight"].iloc[0])
        assert "tensorflow" not in sys.modules
    """)
    assert float(output) == pytest.approx(explain(fitted_pipeline, auto_mpg[0][:5])["weight"][0])


FRAME = pd.DataFrame(sample_normal(5, 3), columns=list("abc"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"X": FRAME[:1]}, ValueError, "Pass the training rows"),
        ({"X": FRAME.iloc[0]}, ValueError, r"X.iloc\[\[i\]\]"),
        ({"X": pl.LazyFrame({"a": [1]})}, TypeError, "collect"),
        ({"background": FRAME[:0]}, ValueError, "background must be 2-dimensional and non-empty"),
        ({"background": FRAME[["a", "b"]]}, ValueError, r"missing these columns of X: \['c'\]"),
        ({"background": FRAME.to_numpy()}, TypeError, "same container type"),
        (
            {"X": sample_normal(5, 3), "background": sample_normal(5, 4)},
            ValueError,
            "background has 4",
        ),
        ({"background_weight": [1, 2]}, ValueError, "background_weight must have shape"),
        ({"column_groups": [["a", "b"]]}, TypeError, "must be a dict"),
        ({"column_groups": {"g": ["a", "z"]}}, ValueError, r"got \['a', 'z'\]. X has \['a', 'b'"),
        ({"column_groups": {"g": []}}, ValueError, "must list columns of X"),
        ({"column_groups": {"g": ["a", "b"], "h": "b"}}, ValueError, "'h'.* in no other group"),
        ({"column_groups": {"c": ["a", "b"]}}, ValueError, "'c' is also the name of an ungrouped"),
        ({"n_permutations": 0.5}, ValueError, "n_permutations must be"),
        ({"random_state": "a"}, ValueError, "random_state must be"),
        ({"estimator": Ridge()}, NotFittedError, "not fitted"),
        ({"estimator": GridSearchCV(Ridge(), {}, refit=False)}, TypeError, "refit=True"),
        ({"X": FRAME * np.nan}, ValueError, "NaN or infinity for 5 rows of X"),
        (
            {
                "estimator": FunctionRegressor(lambda X: np.where(X[:, 0] == X[:, 1], 1, np.nan)),
                "X": FRAME.assign(b=FRAME["a"]),
            },
            ValueError,
            "for some combinations",
        ),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        explain(
            **{"estimator": FunctionRegressor(compute_nonadditive_target), "X": FRAME} | arguments
        )
