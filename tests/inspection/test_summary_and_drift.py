"""``summarize``, and the data drift warnings of ``predict``."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, make_default_pipeline, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose
from scipy.sparse import csr_matrix
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.inspection import partial_dependence
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PowerTransformer,
    StandardScaler,
)

from skmpg import make_mpg_pipeline, make_preprocessor, predict_interval, summarize

pytestmark = pytest.mark.filterwarnings(
    "error:(Column|Input) .*(another unit|stuck|has missing values)",
    "ignore::sklearn.exceptions.ConvergenceWarning",
)


def make_trips(n_rows=1200, start="2022-01-01", seed=0):
    rng = np.random.default_rng(seed)
    depot = rng.integers(12, size=n_rows)
    day = pd.Timestamp(start) + pd.to_timedelta(rng.integers(400, size=n_rows), "D")
    age = (day - pd.Timestamp("2022-01-01")).days.to_numpy()
    X = pd.DataFrame(
        {
            "km": rng.gamma(3, 4, n_rows),
            "depot": [f"depot{number}" for number in depot],
            "fleet": 1.6**depot * rng.uniform(9, 11, n_rows),
            "load": np.where(np.arange(n_rows) % 20, rng.uniform(100, 900, n_rows), np.nan),
            "day": day,
            "fuel_price": np.exp(age / 600 + rng.normal(0, 0.05, n_rows)),
        }
    )
    return X, 3 * X["km"] + X["load"].fillna(500) / 50 + depot % 3 * 5 + rng.normal(size=n_rows)


X, y = make_trips()
X_NEW, Y_NEW = make_trips(300, seed=1)
IS_EVEN = X_NEW.index % 2 == 0


def make_fast_regressor(**params):
    return make_plain_regressor(**{"epochs": 1} | params)


def make_user_preprocessor():
    numeric_steps = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True), StandardScaler()
    )
    return make_column_transformer(
        (OneHotEncoder(sparse_output=False, handle_unknown="ignore"), ["depot"]),
        (numeric_steps, ["load", "km"]),
        (PowerTransformer(), ["fleet"]),
    )


@pytest.fixture(scope="module")
def pipeline():
    return pickle.loads(pickle.dumps(make_mpg_pipeline(make_regressor()).fit(X, y)))


def test_summary_uses_original_columns_and_units(pipeline):
    summary = summarize(pipeline)
    assert list(summary.index) == list(X)
    assert list(summary) == [
        "read_as",
        "used",
        "importance",
        "missing",
        "low",
        "high",
        "levels",
        "note",
    ]
    assert list(summary.read_as[["km", "depot", "day"]]) == ["numbers", "12 levels", "dates"]
    assert summary.importance.idxmax() == "km" and summary.importance.sum() == pytest.approx(1)
    assert_allclose(summary.missing, X.isna().mean())
    for name in ("km", "load"):
        assert_allclose([summary.low[name], summary.high[name]], [X[name].min(), X[name].max()])
    assert (summary.low["day"], summary.high["day"]) == (X["day"].min(), X["day"].max())
    assert summary.levels["depot"] == 12 and not summary.note.any()


def test_summary_compares_new_rows_with_training_rows(pipeline):
    rows = X_NEW.assign(
        km=X_NEW["km"] + 1000,
        depot=X_NEW["depot"].where(X_NEW.index % 3 > 0, "elsewhere"),
        load=np.where(IS_EVEN, "?", "300"),
    )
    summary = summarize(pipeline, rows[rows.columns[::-1]].to_dict("records"))
    assert_allclose(summary.outside[["km", "depot", "load", "day"]], [1, 1 / 3, 0, 0], atol=0.01)
    assert_allclose(summary.missing_now, [0, 0, 0, 0.5, 0, 0])
    assert "another unit" in summary.note["km"]


def test_summary_notes():
    rng = np.random.default_rng(0)
    area = rng.integers(30, size=len(y))
    target = y + 20 * rng.normal(size=30)[area]
    extra = {
        "ticket": [f"t{number}" for number in rng.permutation(len(y))],
        "row": np.arange(len(y)),
        "country": "NZ",
        "version": 3,
        "tax": 0.15 * target,
        "area": 6000 + 7 * area,
        "stops": (X["km"] // 3).astype(int),
    }
    summary = summarize(make_mpg_pipeline(make_regressor(epochs=1)).fit(X.assign(**extra), target))
    phrases = ["an id", "an id", "Constant", "Constant", "target leakage", "codes"]
    for name, phrase in zip(extra, phrases, strict=False):
        assert phrase in summary.note[name]
    assert not summary.note[[*X, "stops"]].any()
    assert not summary.used[["ticket", "country", "version"]].any() and summary.used["tax"]


@pytest.mark.parametrize("container", ["default", "pandas"])
def test_summary_traces_user_transformers(container):
    inner = make_pipeline(make_user_preprocessor(), make_fast_regressor()).set_output(
        transform=container
    )
    model = TransformedTargetRegressor(inner, transformer=StandardScaler())
    search = GridSearchCV(model, {"check_inverse": [False]}, cv=2).fit(X, y)
    summary = summarize(search, X_NEW.assign(depot=X_NEW["depot"].where(IS_EVEN, "elsewhere")))
    assert list(summary.index) == list(X)
    assert list(summary.used) == [True] * 4 + [False] * 2 and summary.read_as["day"] == "dropped"
    names = ["km", "fleet", "load"]
    assert_allclose(summary.loc[names, ["low", "high"]].T, X[names].agg(["min", "max"]))
    assert summary.levels["depot"] == 12 and summary.outside["depot"] == 0.5
    assert summary.missing_now["load"] == 0.05 and summary.importance.sum() == pytest.approx(1)


def test_summary_omits_ranges_of_untraceable_columns():
    steps = make_column_transformer((PCA(1), [0, 1]), (FunctionTransformer(np.log), [2]))
    X_numeric = X[["km", "fleet", "fuel_price"]].to_numpy()
    summary = summarize(make_pipeline(steps, make_fast_regressor()).fit(X_numeric, y), X_numeric)
    assert summary.used.all() and summary.low.isna().all()
    assert summary.importance["x0"] == summary.importance["x1"]


def test_derived_column_does_not_change_read_as():
    ratio = FunctionTransformer(lambda rows: rows.assign(ratio=rows["km"] / rows["fleet"]))
    summary = summarize(make_pipeline(ratio, make_mpg_pipeline(make_fast_regressor())).fit(X, y))
    assert list(summary.read_as[["km", "depot", "day"]]) == ["numbers", "12 levels", "dates"]


def test_list_of_texts_is_one_column():
    texts = X["depot"].tolist()
    summary = summarize(
        make_pipeline(TfidfVectorizer(), make_fast_regressor()).fit(texts, y), texts
    )
    assert summary.importance.to_dict() == {"x0": pytest.approx(1)}


@pytest.mark.parametrize("dtype", ["timedelta64[ns]", str])
def test_duration_range_is_timedelta(dtype):
    wait = pd.to_timedelta(X["km"].round() * 60, "s")
    summary = summarize(
        make_mpg_pipeline(make_fast_regressor()).fit(X.assign(wait=wait.astype(dtype)), y)
    )
    assert (summary.low["wait"], summary.high["wait"]) == (wait.min(), wait.max())


def test_summary_covers_all_partial_fit_chunks():
    X_numeric = X[["km", "fleet"]]
    model = make_fast_regressor()
    for chunk in np.array_split(X_numeric["km"].argsort().to_numpy(), 3):
        model.partial_fit(X_numeric.iloc[chunk], y[chunk])
    assert_allclose(summarize(model)[["low", "high"]].T, X_numeric.agg(["min", "max"]))
    model.predict(X_numeric)


def test_warm_start_extends_the_profile():
    model = make_mpg_pipeline(make_fast_regressor(warm_start=True)).fit(X, y)
    X_update = X.assign(km=(X["km"] * 30).where(X.index % 2 == 0), depot=X["depot"] + "b")
    summary = summarize(model.fit(X_update, y))
    assert_allclose([summary.low["km"], summary.high["km"]], [X["km"].min(), X_update["km"].max()])
    assert summary.missing["km"] == 0.25 and summary.levels["depot"] == 24
    model.predict(X_update)


def test_zero_weight_rows_are_excluded_from_range():
    model = make_fast_regressor().fit(X[["km", "fleet"]], y, sample_weight=X["km"] < 20)
    assert 19 < summarize(model).high["km"] < 20


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("format_version", [1, 2])
def test_summary_of_older_format(format_version):
    stored = pickle.loads(
        (ROOT / f"tests/serialization/fixtures/format_{format_version}_models.pkl").read_bytes()
    )
    summary = summarize(pickle.loads(stored["models"]["search"]["fitted"]), stored["X"])
    assert summary.used.all() and summary.importance.sum() == pytest.approx(1)
    assert summary[["low", "high", "outside"]].isna().all(axis=None)


DATA_ERRORS = {
    "meters": (X_NEW["km"] * 1000, "another unit"),
    "tripled": (X_NEW["km"] * 3, "another unit"),
    "thousands": (X_NEW["km"] / 1000, "another unit"),
    "zero": (0.0, "in 100% of the rows"),
    "sentinel": (X_NEW["km"].where(IS_EVEN, -999), "stuck"),
    "stuck": (X_NEW["km"].where(IS_EVEN, 25.0), "stuck"),
    "missing": (X_NEW["km"].where(IS_EVEN), "missing values in 50% of the rows, against 0%"),
}


@pytest.mark.parametrize("data_error", DATA_ERRORS)
def test_data_error_warns_once_and_widens_affected_rows(pipeline, data_error):
    values, pattern = DATA_ERRORS[data_error]
    rows = X_NEW.assign(km=values)
    with pytest.warns(UserWarning, match=f"Column 'km' .*{pattern}") as records:
        pipeline.predict(rows)
    assert len(records) == 1
    with pytest.warns(UserWarning, match="Column 'km'"):
        low, high = predict_interval(pipeline, rows).T
    assert ((low <= Y_NEW) & (high >= Y_NEW)).mean() > 0.8
    width_ratio = (high - low) / np.ptp(predict_interval(pipeline, X_NEW), axis=1)
    is_changed = (rows["km"] != X_NEW["km"]).to_numpy()
    assert np.median(width_ratio[is_changed]) > 2
    assert_allclose(width_ratio[~is_changed], 1)


def test_data_error_widens_all_weighted_targets():
    model = TransformedTargetRegressor(
        make_mpg_pipeline(make_regressor()), transformer=StandardScaler()
    )
    model.fit(X, np.column_stack([y, -y / 10]), regressor__sample_weight=X.index % 3)
    with pytest.warns(UserWarning, match="Column 'km' holds 0 in 100%"):
        low, high = np.moveaxis(predict_interval(model, X_NEW.assign(km=0.0)), -1, 0)
    y_true = np.column_stack([Y_NEW, -Y_NEW / 10])
    assert (((low <= y_true) & (y_true <= high)).mean(axis=0) > 0.8).all()
    assert summarize(model).importance.idxmax() == "km"


def test_profile_size_is_independent_of_row_count():
    sizes = []
    for rows, target in (make_trips(1000), make_trips(8000)):
        # partial_fit holds out no rows, so the pickle has no validation indices or residuals.
        model = make_fast_regressor().partial_fit(rows[["km", "fleet"]], target)
        assert summarize(model).high["km"] == pytest.approx(rows["km"].max())
        sizes.append(len(pickle.dumps(model)))
    assert sizes[0] == sizes[1]


def test_sparse_input_gives_same_warning_and_intervals(pipeline):
    matrix = pipeline[:-1].transform(X_NEW.assign(km=0.0))
    with pytest.warns(UserWarning, match="Column 'km'") as records:
        intervals = [predict_interval(pipeline[-1], rows) for rows in (matrix, csr_matrix(matrix))]
    assert len(records) == 2
    assert_allclose(*intervals, rtol=1e-5)
    assert summarize(pipeline[-1], csr_matrix(matrix)).outside.iloc[0] == 1


def test_warning_uses_original_unit(pipeline):
    with pytest.warns(UserWarning, match=r"'km' is mostly 12000, but was mostly 4\.\d+ to 2\d\."):
        pipeline.predict([X_NEW.iloc[1].to_dict() | {"km": 12_000}])


@pytest.mark.parametrize(
    ("container", "name"), [("pandas", "Column 'pipeline__km'"), ("default", "Input 13 ")]
)
def test_warning_names_input_after_user_transformers(container, name):
    model = make_pipeline(
        make_user_preprocessor().set_output(transform=container), make_fast_regressor()
    ).fit(X, y)
    model.predict(X_NEW)
    for values in (X_NEW["km"] * 1000, X_NEW["km"].where(IS_EVEN), np.nan):
        with pytest.warns(UserWarning, match=name):
            model.predict(X_NEW.assign(km=values))


def test_valid_batches_do_not_warn(pipeline):
    grid = X_NEW.iloc[[1] * 50].assign(km=np.linspace(0, 50))
    future = make_trips(start="2023-02-05")[0]
    subsets = [rows for name in ("depot", "day") for _, rows in X.groupby(name)]
    for rows in [X_NEW, grid, future, future[future["day"] > "2024"], *subsets[:40]]:
        pipeline.predict(rows)
    partial_dependence(pipeline, X_NEW, ["km"], grid_resolution=9)


def test_unseen_entities_do_not_warn_of_drift():
    for train, test in GroupKFold(6).split(X, groups=X["depot"]):
        model = make_mpg_pipeline(make_fast_regressor()).fit(X.iloc[train], y[train])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*has unseen categories")
            model.predict(X.iloc[test])


@pytest.mark.parametrize("n_years", [3, 15])
def test_later_years_and_correlated_trend_do_not_warn(n_years):
    rng = np.random.default_rng(0)
    year = rng.integers(2000, 2010 + n_years, size=2000)
    wage = 1.08 ** (year - 2000) * rng.lognormal(0, 0.1, len(year))
    X = pd.DataFrame({"year": year, "wage": wage})
    is_train = year < 2000 + n_years
    model = make_pipeline(make_preprocessor(), make_fast_regressor()).fit(
        X[is_train], wage[is_train]
    )
    model.predict(X[~is_train])
    model.predict(X[year == year.max()])


def test_count_with_irregular_effect_is_not_reported_as_codes():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"spaces": rng.geometric(0.5, 3000) - 1, "ward": rng.integers(12, size=3000)})
    y = -3.0 * (X["spaces"] == 1) + 3 * (X["ward"] % 2) + rng.normal(size=3000)
    notes = summarize(make_default_pipeline(epochs=1, early_stopping=False).fit(X, y))["note"]
    assert notes["spaces"] == ""
    assert "Looks like codes" in notes["ward"]
