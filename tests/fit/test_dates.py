"""Forecasts from a date, and temporal splits on it."""

import numpy as np
import pandas as pd
import pytest
from conftest import compute_coverage, compute_rmse, make_default_pipeline
from sklearn.model_selection import TimeSeriesSplit

pytestmark = pytest.mark.filterwarnings("ignore:Column")

noise = np.random.default_rng(4).normal(size=2000)


def test_one_year_trend_is_not_fitted_as_seasonality():
    X = pd.DataFrame({"date": pd.date_range("2021-01-01", "2022-02-10")})
    y = 40 + 0.1 * np.arange(len(X)) + noise[: len(X)]
    model = make_default_pipeline().fit(X[:365], y[:365])
    assert compute_rmse(model.predict(X[365:]), y[365:]) < 1.6


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_special",
    [
        lambda day: day.day == 25,
        lambda day: day.is_month_end,
        lambda day: (day.month == 7) & (day.day == 4),
    ],
    ids=["payday", "month end", "holiday"],
)
def test_calendar_day_effects_are_learned(is_special):
    day = pd.date_range("2017-01-01", periods=1825)
    X = pd.DataFrame({"date": day})
    y = 6 * is_special(day) + 0.5 * noise[:1825]
    predicted = make_default_pipeline().fit(X[:1460], y[:1460]).predict(X[1460:])
    special = is_special(day[1460:])
    assert predicted[special].mean() > 4
    assert np.abs(predicted[~special]).mean() < 0.3


def make_panel(n_days=90, n_stores=20):
    """Return panel data sorted by store and then by date, as a database query would."""
    store, day = np.divmod(np.arange(n_stores * n_days), n_days)
    date = pd.Timestamp("2022-05-02") + pd.to_timedelta(day, "D")
    X = pd.DataFrame({"store": [f"no. {number}" for number in store], "date": date})
    return X, np.sin(store) + (day % 7 == 2) + 0.2 * noise[: len(X)]


def make_temporal_pipeline(**settings):
    return make_default_pipeline(validation_split=TimeSeriesSplit(5), **settings)


@pytest.mark.parametrize("order", ["store", "reversed", "shuffled"])
def test_temporal_split_holds_out_latest_dates_in_any_row_order(order):
    X, y = make_panel()
    past = np.flatnonzero(X["date"] < "2022-07-20")
    shuffled = np.random.default_rng(0).permutation(past)
    past = {"store": past, "reversed": past[::-1], "shuffled": shuffled}[order]
    model = make_temporal_pipeline().fit(X.iloc[past], y[past])
    dates = X["date"].to_numpy()[past]
    held_out = model[-1].validation_indices_[0]
    assert dates[held_out].min() > np.delete(dates, held_out).max()
    is_future = X["date"] >= "2022-07-20"
    assert compute_rmse(model.predict(X[is_future]), y[is_future]) < 0.25
    assert compute_coverage(model, X[is_future], y[is_future]) > 0.8


@pytest.mark.parametrize("zero_weights", [False, True])
def test_temporal_split_respects_groups(zero_weights):
    X, y = make_panel()
    weight = (np.arange(len(y)) % 11 > 0) | (not zero_weights)
    model = make_temporal_pipeline().fit(
        X, y, regressor__groups=X["store"], regressor__sample_weight=weight
    )
    held_out = X.iloc[model[-1].validation_indices_[0]]
    assert held_out["date"].min() > X["date"].median()
    assert 2 <= held_out["store"].nunique() <= 10
    assert weight[held_out.index].all()
    assert compute_rmse(model.predict(X), y) < 0.3  # The refit trains on every store.


def test_temporal_split_ignores_rows_with_zero_weight():
    X, y = make_panel()
    weight = (X["date"] < "2022-07-05").to_numpy()
    model = make_temporal_pipeline().fit(
        X, np.where(weight, y, 1e6), regressor__sample_weight=weight
    )
    assert X["date"][model[-1].validation_indices_[0]].min() > pd.Timestamp("2022-06-15")
    assert compute_rmse(model.predict(X[weight]), y[weight]) < 0.25


def test_temporal_split_uses_the_sorted_one_of_two_date_columns():
    X, y = make_panel()
    opening_day = X["store"].str[4:].astype(int) * 7 % 20
    X["opened"] = pd.Timestamp("2001-01-01") + pd.to_timedelta(opening_day, "D")
    with pytest.raises(ValueError, match=r"could be any of \['date', 'opened'\]"):
        make_temporal_pipeline().fit(X, y)
    rows = X["date"].argsort(kind="stable")
    held_out = make_temporal_pipeline().fit(X.iloc[rows], y[rows])[-1].validation_indices_[0]
    assert held_out.min() > 0.8 * len(y)


def test_temporal_warm_start_accepts_later_dates_and_new_categories():
    X, y = make_panel()
    first = (X["date"] < "2022-06-28") & (X["store"] != "no. 5")
    second = X["date"] < "2022-07-22"
    model = (
        make_temporal_pipeline(warm_start=True).fit(X[first], y[first]).fit(X[second], y[second])
    )
    assert compute_rmse(model.predict(X[~second]), y[~second]) < 0.27
    assert compute_coverage(model, X[~second], y[~second]) > 0.8
