import datetime

import numpy as np
import pandas as pd
import pytest
from frames import encode_frame, get_column_types, get_outputs, make_column
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import RobustScaler

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "template",
    [
        *("{}%", "{} %", "{} kg", "{}kg", "${}", "{} \u20ac", "USD {}", "Rs. {}", "{} km/h"),
        *("{} m\u00b2", "{}\u00b0C", "{} sq ft", "{} l/100km", "{} \u5143", '{}"', "{}k"),
    ],
)
def test_single_unit_is_stripped(template):
    values = np.random.default_rng(0).normal(size=50).round(2).tolist()
    formatted = make_column(*map(template.format, values), None)
    assert_allclose(encode_frame(formatted), encode_frame(make_column(*values, None)))


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["$1,200", "$15", "-$3.50", "($2)", "7"], [1200, 15, -3.5, -2, 7]),
        (["12,5%", "7%", "0,25%"], [12.5, 7, 0.25]),
        (["1.200,50 \u20ac", "3,10 \u20ac"], [1200.5, 3.1]),
        (["1.200 \u20ac", "9,50 \u20ac"], [1200, 9.5]),
        (["$2.879", "$3", "$2.90"], [2.879, 3, 2.9]),
        (["1,200 km", "950 km"], [1200, 950]),
        (["1.200 kg", "0.950 kg"], [1.2, 0.95]),
        (["1 200 km", "35 km"], [1200, 35]),
        (["\u20b91,20,000", "\u20b9500"], [120_000, 500]),
        (["1 Year", "2 years", "3 YEARS"], [1, 2, 3]),
        (["\u22123", "4"], [-3, 4]),
        (["2h 24m", "12h", "36m"], [0.1, 0.5, 0.025]),
        (["1 days 12:00:00", "0 days 06:00:00"], [1.5, 0.25]),
        (["36:00:00", "06:00:00"], [1.5, 0.25]),
        (["PT12H", "P1DT6H"], [0.5, 1.25]),
        (["25:30", "3:15"], [25.5, 3.25]),
    ],
)
def test_formatted_numbers_are_parsed(texts, numbers):
    assert_allclose(get_outputs(make_column(*texts)), np.c_[numbers])


def test_one_value_over_24_hours_makes_times_of_day_durations():
    times = [f"{minute // 60}:{minute % 60:02}:00" for minute in range(1000)]
    assert get_outputs(make_column(times[0], "48:00:00", *times))["a"][1] == 2


def test_mixed_decimal_marks_raise():
    with pytest.raises(ValueError, match="Column 'a'.*'2,5 kg'"):
        encode_frame(make_column("1.5 kg", "1.25 kg", "2,5 kg"))


@pytest.mark.parametrize(("main_unit", "other_unit"), [("kg", "lb"), ("mW", "MW")])
def test_each_unit_has_its_own_scale(main_unit, other_unit):
    X = make_column(
        f"1 {main_unit}",
        f"3 {main_unit}",
        f"8 {main_unit}",
        f"500 {other_unit}",
        f"700 {other_unit}",
    )
    assert get_outputs(X).to_dict("list") == {
        "a": [1, 3, 8, 3, 3],
        f"a_in_{other_unit}": [600, 600, 600, 500, 700],
        f"a_is_{other_unit}": [0, 0, 0, 1, 1],
    }


def test_unseen_unit_is_not_read_as_the_fitted_unit():
    with pytest.warns(UserWarning, match="'a'.*'900 g'"):
        assert get_outputs(make_column("1 kg", "3 kg"), X_test=make_column("900 g"))["a"][0] == 2
    with pytest.raises(ValueError, match="'a'.*'900 g'"):
        encode_frame(make_column(1, 3), X_test=make_column("900 g"))
    with pytest.warns(UserWarning, match="'a'.*read as kg"):
        assert get_outputs(make_column("1 kg", "3 kg"), X_test=make_column(5))["a"][0] == 5


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.97])
def test_non_numeric_token_encodes_like_a_missing_value_at_any_frequency(fraction):
    rng = np.random.default_rng(0)
    numbers = pd.Series(rng.random(3000)).mask(rng.random(3000) < fraction)
    with_tokens = numbers.astype(object).fillna("ND").astype(str)
    assert_allclose(encode_frame(make_column(*with_tokens)), encode_frame(make_column(*numbers)))


def test_token_and_missing_value_have_separate_indicators():
    assert get_outputs(make_column("1", "3", "8", "ND", "nd", None)).to_dict("list") == {
        "a": [1, 3, 8, 3, 3, 3],
        "a_nd": [0, 0, 0, 1, 1, 0],
        "a_missing": [0, 0, 0, 0, 0, 1],
    }


def test_unparsed_text_with_digits_warns():
    with pytest.warns(UserWarning, match="'a'.*'about 5'"):
        assert get_outputs(make_column("1", "3", "about 5"))["a_about 5"].tolist() == [0, 0, 1]


def test_unseen_token_is_a_missing_value():
    with pytest.warns(UserWarning, match="'a'.*'ND'"):
        assert_array_equal(
            get_outputs(make_column(1, 3, None), X_test=make_column("ND", "5")), [[2, 1], [5, 0]]
        )


@pytest.mark.parametrize("scaler", ["standard", "minmax", RobustScaler()])
@pytest.mark.parametrize("sentinels", [[1e20], [9.97e36, -1e20], [-3.4e38] * 70, [999_999]])
def test_sentinel_value_is_a_missing_value(scaler, sentinels):
    values = np.random.default_rng(0).normal(size=100)
    with_sentinels = values.copy()
    with_sentinels[: len(sentinels)] = sentinels
    with_nan = values.copy()
    with_nan[: len(sentinels)] = np.nan
    expected = encode_frame(make_column(*with_nan), scaler=scaler)
    assert_allclose(encode_frame(make_column(*with_sentinels), scaler=scaler), expected)
    as_float32 = make_column(*with_sentinels).astype(np.float32)
    assert_allclose(
        encode_frame(make_column(*with_sentinels), X_test=as_float32, scaler=scaler),
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).lognormal(sigma=5, size=500),
        [0, 0, 1e9],
        [0, *(1.7e18 + 1e9 * np.arange(20))],
        [1e-17, 2e-17, 1],
    ],
)
def test_large_real_values_are_kept(values):
    assert_array_equal(get_outputs(make_column(*values)), np.c_[values])


@pytest.mark.parametrize(
    "codes",
    [
        ["1Fam", "2fmCon", "Duplex", "1BR", "2BR", "3BR"],
        ["1BR", "2BR", "3BR"],
        ["1.1", "1.10", "1.2"],
        ["1.2.10", "1.3.11", "2.1.12"],
        ["0", "1", "2", "3+"],
        ["< 1 year", "2 years", "10+ years"],
        ["18-24", "25-34", "35-44"],
        ["2012-13", "2013-14", "2011-12"],
        [f"{n * 37:05}" for n in range(100)],
        [f"{row}{seat}" for row in range(1, 30) for seat in "ABCD"],
        [f"555-{n}" for n in range(1000, 1100)],
        [f"10.0.{n}.{n}" for n in range(100)],
        [f"{n * 2654435761 % 2**32:08x}" for n in range(300)],
    ],
)
def test_codes_are_categorical(codes):
    assert get_column_types(make_column(*codes * 5)) == ["categorical"]


def test_low_cardinality_values_with_a_known_unit_are_numeric():
    result = get_outputs(make_column(*["4GB", "8GB"] * 20), X_test=make_column("16GB"))
    assert result.to_dict("list") == {"a": [16]}


def test_addresses_are_text():
    streets = ["Main St", "Oak Rd", "Elm Ave"]
    assert get_column_types(make_column(*(f"{n} {streets[n % 3]}" for n in range(90)))) == ["text"]


def test_words_declared_numeric_raise():
    with pytest.raises(ValueError, match="'a' holds numbers, but 'red'"):
        encode_frame(make_column("red", "blue"), numeric=["a"])


@pytest.mark.parametrize(
    "texts", [["$2.879", "$3"], ["1.200 km", "950 km"], ["1,659 \u20ac", "2 \u20ac"]]
)
def test_ambiguous_decimal_or_thousands_separator_raises(texts):
    with pytest.raises(ValueError, match="Column 'a'.*decimals or thousands.*convert") as error:
        encode_frame(make_column(*texts))
    assert texts[0] in str(error.value)


DURATIONS = pd.to_timedelta([3, 40, 7], unit="h")


@pytest.mark.parametrize(
    ("train_values", "test_values"),
    [
        (DURATIONS, [10_800_000]),
        (DURATIONS, ["10800000"]),
        (["2h 5m", "40m"], [45.0]),
        ([3, 40, 7], DURATIONS),
        (["3 min", "40 min"], ["2h 5m"]),
        (["2h 5m", "1h 10m", "45"], ["2h 5m"]),
    ],
)
def test_mixing_durations_and_plain_numbers_raises(train_values, test_values):
    with pytest.raises(ValueError, match="Column 'a'.*to_timedelta"):
        encode_frame(make_column(*train_values), X_test=make_column(*test_values))


def test_durations_accept_any_type_and_zero_without_a_unit():
    timedeltas = [datetime.timedelta(hours=-6), datetime.timedelta(2, 0, 864_000)]
    X_test = make_column("P0DT3H0M0S", 0, None, pd.Timedelta(hours=-12), *timedeltas)
    assert_allclose(
        get_outputs(make_column(*DURATIONS), X_test=X_test)["a"],
        [0.125, 0, 7 / 24, -0.5, -0.25, 2.00001],
    )


@pytest.mark.parametrize("dtype", [float, "float32", "Float64", str])
def test_each_infinity_has_an_indicator(dtype):
    X = make_column(1, 3, 8, np.inf, np.inf, -np.inf).astype(dtype)
    assert get_outputs(X).to_dict("list") == {
        "a": [1, 3, 8, 3, 3, 3],
        "a_inf": [0, 0, 0, 1, 1, 0],
        "a_-inf": [0, 0, 0, 0, 0, 1],
    }
    with pytest.warns(UserWarning, match="'a'.*'-inf'.*missing values"):
        assert_array_equal(get_outputs(make_column(1, 3, None), X_test=X[5:]), [[2, 1]])
