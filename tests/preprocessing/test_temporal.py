import datetime
import locale

import numpy as np
import pandas as pd
import polars as pl
import pytest
from frames import encode_frame, get_column_types, get_outputs, make_column
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from skmpg import make_mpg_pipeline

pytestmark = pytest.mark.filterwarnings("error")

TIMESTAMPS = pd.date_range("2021-03-01 00:30", periods=120, freq="101h")
DAYS = TIMESTAMPS.normalize()


def make_frame(values):
    return pd.DataFrame({"a": values})


@pytest.mark.parametrize(
    ("datetimes", "pattern"),
    [(DAYS, pattern) for pattern in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y")]
    + [
        (DAYS, pattern)
        for pattern in ("%y-%m-%d", "%d-%b-%y", "%A, %B %d, %Y", "%dth %B %Y", "%Y%m%d")
    ]
    + [(DAYS, "%Y\u5e74%m\u6708%d\u65e5"), (DAYS, "%d%b%Y"), (DAYS, "%b. %d, %Y")]
    + [
        (TIMESTAMPS, pattern)
        for pattern in ("%Y%m%dT%H%M%S", "%m/%d/%Y %I:%M %p", "%Y/%m/%d %H:%M:%S.%f")
    ]
    + [(TIMESTAMPS, pattern) for pattern in ("%Y-%m-%dT%H:%M:%SZ", "%a, %d %b %Y %H:%M:%S GMT")]
    + [(TIMESTAMPS, pattern) for pattern in ("%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S +0000 %Y")]
    + [
        (TIMESTAMPS, pattern)
        for pattern in ("%d/%b/%Y:%H:%M:%S +0000", "%H:%M %d/%m/%Y", "%d.%m.%Y %H.%M")
    ]
    + [(TIMESTAMPS, pattern) for pattern in ("%Y-%m-%d_%H-%M-%S", "%Y-%m-%d %H:%M Europe/Paris")]
    + [(TIMESTAMPS, "%Y-%m-%d %H:%M:%S EST"), (TIMESTAMPS, "%Y-%m-%d %H:%M:%S UTC")]
    + [
        (pd.date_range("2001", periods=30, freq="MS"), pattern)
        for pattern in ("%Y-%m", "%b %Y", "%m/%Y")
    ]
    + [(pd.date_range("2001", periods=30, freq="MS"), "%b-%y")],
)
def test_date_strings_encode_like_datetimes(datetimes, pattern):
    text = make_frame(datetimes.strftime(pattern))
    expected = encode_frame(make_frame(datetimes))
    assert_allclose(encode_frame(text), expected)
    assert_allclose(encode_frame(text, X_test=make_frame(datetimes)), expected)
    # Without the fitted format, the single row 01/03/2021 would be ambiguous.
    assert_allclose(encode_frame(text, X_test=text[:1]), expected[:1])


@pytest.mark.parametrize(
    "variant",
    [
        make_frame(DAYS.strftime("%Y%m%d").astype(int)),
        make_frame(DAYS.as_unit("s")),
        make_frame(DAYS.date),
        make_frame(DAYS.to_period("D")),
        make_frame(DAYS.tz_localize("Asia/Tokyo")),
        pl.DataFrame({"a": list(DAYS.date)}),
    ],
)
def test_other_date_dtypes_encode_like_datetimes(variant):
    assert_allclose(encode_frame(variant), encode_frame(make_frame(DAYS)))
    assert_allclose(encode_frame(make_frame(DAYS), X_test=variant), encode_frame(make_frame(DAYS)))


@pytest.mark.parametrize("pattern", ["%Y%m%d%H%M", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("dtype", ["int64", float])
def test_compact_timestamps_with_a_numeric_dtype_are_parsed(pattern, dtype):
    assert_allclose(
        encode_frame(make_frame(TIMESTAMPS.strftime(pattern).astype(dtype))),
        encode_frame(make_frame(TIMESTAMPS)),
    )


def test_quarter_strings_encode_like_periods():
    quarters = pd.period_range("2001Q1", periods=12, freq="Q")
    assert_allclose(
        encode_frame(make_frame(quarters.astype(str))), encode_frame(make_frame(quarters))
    )


def test_calendar_features_match_pandas():
    result = get_outputs(make_frame(TIMESTAMPS))
    assert_allclose(result["a_elapsed"], np.linspace(0, 1, len(TIMESTAMPS)))
    assert_allclose(result["a_hour"] * 24, TIMESTAMPS.hour + 0.5)
    assert_array_equal(result["a_weekend"], TIMESTAMPS.day_of_week > 4)
    assert_array_equal(result["a_monday"], TIMESTAMPS.day_of_week == 0)
    assert_allclose(
        result["a_season_cos"], np.cos(2 * np.pi * TIMESTAMPS.day_of_year / 365), atol=0.03
    )


def test_uninformative_calendar_features_are_omitted():
    assert list(get_outputs(make_frame(pd.date_range("2001", periods=20, freq="YS")))) == [
        "a_elapsed"
    ]
    weeks = get_outputs(make_frame(pd.date_range("2001", periods=20, freq="W")))
    assert list(weeks) == ["a_elapsed"]
    for freq in ("MS", "BME", "W"):
        names = get_outputs(make_frame(pd.date_range("2001", periods=150, freq=freq)), sparse=True)
        assert ("a_month_end" in names, "a_12-25" in names) == (freq == "W", False)


@pytest.mark.parametrize(
    ("output", "freq", "insufficient_count", "sufficient_count"),
    [
        ("a_hour", "h", 24, 36),
        ("a_weekend", "D", 7, 10),
        ("a_monday", "D", 13, 14),
        ("a_month_end", "D", 45, 61),
        ("a_season", "D", 400, 500),
        ("a_12-25", "D", 700, 730),
    ],
)
def test_cycle_requires_enough_periods_to_separate_it_from_the_trend(
    output, freq, insufficient_count, sufficient_count
):
    timestamps = make_frame(pd.date_range("2021-03-01", periods=sufficient_count, freq=freq))
    assert output not in get_outputs(timestamps[:insufficient_count], sparse=True)
    assert output in get_outputs(timestamps, sparse=True)


def test_days_of_the_month_and_of_the_year_follow_the_calendar():
    history = make_frame(pd.date_range("2021", "2024"))
    centuries = [pd.date_range(f"{year - 1}-12", f"{year + 1}-04") for year in (1900, 2000, 2100)]
    days = centuries[0].append(centuries[1:])
    result = get_outputs(history, X_test=make_frame(days), sparse=True)
    day_of_month = result.filter(regex="day_|month_")
    day_of_year = result.filter(regex=r"\d-\d")
    expected = np.where(days.is_month_end, "a_month_end", "a_day_" + days.day.astype(str))
    assert_array_equal(day_of_month.idxmax(axis=1), expected)
    assert_array_equal(day_of_year.idxmax(axis=1), days.strftime("a_%m-%d"))
    assert "a_12-25" not in get_outputs(history)


def test_month_end_and_fixed_holiday_effects_extrapolate():
    days = pd.date_range("2015-01-01", "2021-12-31")
    y = 4.0 * days.is_month_end + 2 * (days.day == 10) - 9 * (days.strftime("%m%d") == "0501")
    X = make_frame(days)
    fitted = make_mpg_pipeline(Ridge(1e-3)).fit(X[:1500], y[:1500])
    assert_allclose(fitted.predict(X[1500:]), y[1500:], atol=0.1)


@pytest.mark.parametrize(
    "values",
    [["06:00", "18:30"], ["6:00 AM", "6:30 p.m."], [datetime.time(6), datetime.time(18, 30)]],
)
def test_times_of_day_are_parsed(values):
    assert_allclose(get_outputs(make_column(*values))["a_hour"] * 24, [6, 18.5])


LOCAL_TIMES = TIMESTAMPS.tz_localize("America/New_York")


@pytest.mark.parametrize(
    "X",
    [
        make_frame(LOCAL_TIMES),
        make_frame(LOCAL_TIMES.astype(str)),
        pl.DataFrame({"a": TIMESTAMPS.to_numpy()}).with_columns(
            pl.col("a").dt.replace_time_zone("America/New_York")
        ),
    ],
)
def test_hours_are_computed_in_the_time_zone_of_the_column(X):
    assert_allclose(encode_frame(X), encode_frame(make_frame(TIMESTAMPS)))
    assert_allclose(
        encode_frame(X, X_test=make_frame(TIMESTAMPS)), encode_frame(make_frame(TIMESTAMPS))
    )


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_same_instant_in_another_time_zone_has_the_same_encoding(zone):
    converted = LOCAL_TIMES.tz_convert(zone)
    for X_test in (make_frame(converted), make_frame(converted.astype(str))):
        assert_allclose(
            encode_frame(make_frame(LOCAL_TIMES), X_test=X_test),
            encode_frame(make_frame(LOCAL_TIMES)),
        )
    assert_allclose(
        encode_frame(make_frame(converted), X_test=make_frame(LOCAL_TIMES)),
        encode_frame(make_frame(converted)),
    )
    assert_allclose(
        encode_frame(make_frame(converted.astype(str)), X_test=make_frame(LOCAL_TIMES)),
        encode_frame(make_frame(converted)),
    )


def test_fitted_date_format_is_enforced_in_transform():
    with pytest.raises(ValueError, match="'a'.*'12/31/2021' is not a date written day first"):
        encode_frame(make_frame(DAYS.strftime("%d/%m/%Y")), X_test=make_column("12/31/2021"))
    with pytest.raises(ValueError, match="'a'.*'01/02/2021'"):
        encode_frame(make_frame(DAYS), X_test=make_column("01/02/2021"))
    with pytest.raises(ValueError, match="'a'.*'10:30'"):
        encode_frame(make_frame(DAYS), X_test=make_column("10:30"))


@pytest.mark.parametrize("texts", [["31/01/2024", "01/31/2024"], ["2024-01-31", "2024-02-30"]])
def test_invalid_date_raises_with_its_value(texts):
    with pytest.raises(ValueError, match=f"'a'.*'{texts[1]}'"):
        encode_frame(make_column(*texts))


@pytest.mark.parametrize("placeholder", ["", "?", "0000-00-00", "9999-12-31"])
def test_placeholder_dates_are_missing_values(placeholder):
    texts = list(DAYS.strftime("%Y-%m-%d"))
    assert_allclose(
        encode_frame(make_column(*texts, placeholder)), encode_frame(make_column(*texts, None))
    )


def test_declared_column_type_overrides_inference():
    seconds = make_frame(TIMESTAMPS.as_unit("s").astype("int64"))
    assert get_column_types(seconds) == ["numeric"]
    for unix_times in (seconds, seconds * 1000):
        assert_allclose(encode_frame(unix_times, time=["a"]), encode_frame(make_frame(TIMESTAMPS)))
    assert_allclose(get_outputs(make_column("1970-01-03", "1970-01-05"), numeric=["a"]), [[2], [4]])


def test_date_is_a_category_if_there_are_several_rows_per_date():
    hours = make_frame(pd.date_range("2021-01-01", periods=400, freq="6h"))
    days = get_outputs(hours, X_test=make_column("2021-01-02 09:00", "2030-01-01"), sparse=True)
    assert days.filter(like="a_2021").sum(axis=1).tolist() == [1, 0]
    assert days["a_2021-01-02"][0] == 1
    assert get_outputs(hours).filter(like="a_2021").empty


def test_hour_weekday_and_season_effects_extrapolate():
    timestamps = pd.date_range("2020-01-01", periods=3000, freq="7h")
    y = (
        np.cos(timestamps.hour * np.pi / 12)
        + (timestamps.day_of_week == 4)
        + np.sin(timestamps.day_of_year / 58.1)
    )
    X = make_frame(timestamps.strftime("%d/%m/%Y %H:%M"))
    assert make_mpg_pipeline(Ridge()).fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) > 0.99


@pytest.fixture
def german_locale():
    previous_locale = locale.setlocale(locale.LC_TIME)
    try:
        locale.setlocale(locale.LC_TIME, "de_DE.UTF-8")
    except locale.Error:
        pytest.skip("needs the locale de_DE.UTF-8")
    yield
    locale.setlocale(locale.LC_TIME, previous_locale)


def test_english_dates_are_read_under_another_locale(german_locale):
    texts = make_column("05 Oct 2022 12:10 AM", "17 May 2021 12:40 PM", "24 Dec 2020 7:00 pm")
    datetimes = pd.to_datetime(["2022-10-05 00:10", "2021-05-17 12:40", "2020-12-24 19:00"])
    assert_allclose(encode_frame(texts), encode_frame(make_frame(datetimes)))


def test_dateutil_time_zone_is_identified_by_name():
    local = TIMESTAMPS.tz_localize("dateutil/America/New_York")
    assert_allclose(
        encode_frame(make_frame(local), X_test=make_frame(LOCAL_TIMES.tz_convert("UTC"))),
        encode_frame(make_frame(TIMESTAMPS)),
    )


def test_utc_rows_warn_if_fit_had_daylight_saving_offsets_without_a_zone_name():
    with pytest.warns(UserWarning, match="'a'.*an hour off.*tz_convert"):
        encode_frame(
            make_frame(LOCAL_TIMES.astype(str)), X_test=make_frame(LOCAL_TIMES.tz_convert("UTC"))
        )


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Lima"])
@pytest.mark.parametrize("placeholder", ["9999-12-31T23:59:59", "0001-01-01"])
def test_time_zone_aware_placeholder_dates_are_missing_values(zone, placeholder):
    def make_frame_ending_in(last):
        timestamps = np.r_[TIMESTAMPS.as_unit("s").to_numpy(), [np.datetime64(last, "s")]]
        return make_frame(pd.DatetimeIndex(timestamps, tz="UTC").tz_convert(zone))

    assert_array_equal(
        encode_frame(make_frame_ending_in(placeholder)), encode_frame(make_frame_ending_in("NaT"))
    )
