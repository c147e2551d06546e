"""End-to-end tests of the preprocessor on CSV data and real datasets."""

import datetime
import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import get_shared_path, make_regressor
from frames import encode_frame, make_column
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.preprocessing import RobustScaler

from skmpg import make_mpg_pipeline, make_preprocessor

CLEAN_CSV = """\
size,sold,code,new,day
1200.5,yes,1,True,2024-01-31
,no,2,False,2024-02-01
-3,,x,True,
40,yes,y,False,2024-12-05
7,no,z,True,2023-07-04
"""


def parse_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize(
    "variant",
    [
        parse_csv(CLEAN_CSV.replace("\n,", "\n?,")),
        parse_csv(CLEAN_CSV.replace("\n,", "\n  ,")),
        parse_csv(CLEAN_CSV.replace("\n,", "\n-,")),
        parse_csv(
            CLEAN_CSV.replace(",", " , ").replace(
                "size , sold , code , new , day", "size,sold,code,new,day"
            )
        ),
        parse_csv(CLEAN_CSV.replace("yes", "YES ", 1).replace("True", " true", 1)),
        parse_csv(CLEAN_CSV.replace("1200.5", "1.2005e3").replace(",1,", ",1.0,")),
        parse_csv(
            CLEAN_CSV.replace("2024-01-31", "2024/01/31").replace("02-01", "02-01T01:00:00+01:00")
        ),
        parse_csv(CLEAN_CSV, dtype=str),
        parse_csv(CLEAN_CSV, dtype=object),
        parse_csv(CLEAN_CSV, keep_default_na=False),
        parse_csv(CLEAN_CSV, parse_dates=["day"]),
        parse_csv(CLEAN_CSV, dtype={"sold": "category", "code": "category"}),
        parse_csv(CLEAN_CSV).convert_dtypes(),
        pl.read_csv(io.StringIO(CLEAN_CSV), try_parse_dates=True),
    ],
)
def test_equivalent_spellings_give_the_same_output_in_fit_and_transform(variant):
    clean = parse_csv(CLEAN_CSV)
    assert_allclose(encode_frame(variant), encode_frame(clean))
    assert_allclose(encode_frame(clean, X_test=variant), encode_frame(clean))


def test_output_names_and_values_for_clean_csv():
    step = make_preprocessor("minmax").set_output(transform="pandas")
    result = step.fit_transform(parse_csv(CLEAN_CSV)).rename(
        columns=lambda name: name.split("__")[1]
    )
    assert [name for name in result if not name.startswith("day")] == [
        *("size", "size_missing", "sold_(missing)", "sold_no", "sold_yes"),
        *("code_1", "code_2", "code_x", "code_y", "code_z", "new_0", "new_1"),
    ]
    assert result["size"][1] == pytest.approx((23.5 + 3) / 1203.5)
    assert result["size_missing"].tolist() == [0, 1, 0, 0, 0]
    assert result["day_elapsed"][0] == pytest.approx(211 / 520)
    assert result["day_thursday"].tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("value", ["27,9", "1,200", "1 200", "1'200", "(17)", "17-", "1.200,5"])
@pytest.mark.parametrize("is_whole_column", [True, False])
def test_ambiguous_number_format_raises_unless_declared_categorical(value, is_whole_column):
    X = (
        make_column(value, value.replace("7", "8").replace("1", "4"), value)
        if is_whole_column
        else make_column("1", "2", value)
    )
    with pytest.raises(ValueError, match="Column 'a'.*categorical") as error:
        encode_frame(X)
    assert repr(value) in str(error.value)
    assert set(encode_frame(X, categorical=["a"]).ravel()) == {0, 1}


@pytest.mark.parametrize("value", ["01/02/2024", "01.02.2024", "1/2/24 10:30"])
def test_ambiguous_day_and_month_order_raises(value):
    with pytest.raises(ValueError, match="Column 'a' holds dates.*swap.*to_datetime"):
        encode_frame(make_column(value, value))


@pytest.mark.parametrize("categories", [["2dr", "4dr"], ["none", "unknown"]])
def test_categories_that_resemble_numbers_or_missing_values_are_one_hot_encoded(categories):
    assert_array_equal(encode_frame(make_column(*categories * 5)), np.tile(np.eye(2), (5, 1)))


@pytest.mark.parametrize("test_values", [[1.0, 2.0], ["1", "2"], [" 1.0", "02"]])
def test_codes_map_to_the_same_category_in_any_dtype(test_values):
    assert_array_equal(
        encode_frame(make_column(1, 2), X_test=make_column(*test_values), categorical=["a"]),
        np.eye(2),
    )


def test_unseen_category_warns_unless_fit_had_rare_categories():
    with pytest.warns(UserWarning, match="'a'.*'Mars'"):
        assert not encode_frame(make_column(*"xxyy"), X_test=make_column("Mars")).any()
    with warnings.catch_warnings(action="error"):
        assert encode_frame(make_column(*"xxy"), X_test=make_column("Mars")).shape == (1, 2)


def test_width_stays_bounded():
    ids = [f"id{i}" for i in range(50_000)]
    X = pd.DataFrame({"id": ids, "shop": ids[:500] * 100})
    result = encode_frame(X)
    assert result.shape == (50_000, 1 + 101)
    assert (result.sum(axis=1) == 2).all()


@pytest.mark.parametrize(
    "values",
    [
        pd.array([0, 1, 3], dtype="Int64"),
        pd.to_timedelta([0, 1, 3], unit="h"),
        pd.Series(pd.to_timedelta([0, 1, 3], unit="h"), dtype=object),
        pd.to_datetime([0, 1, 3], unit="D").tz_localize("Asia/Tokyo"),
        pd.to_datetime([0, 1, 3], unit="D").to_period("D"),
        [datetime.date(2020, 1, day) for day in (1, 2, 4)],
    ],
)
def test_number_like_types(values):
    assert_allclose(encode_frame(pd.DataFrame({"a": values}), scaler="minmax")[:, 0], [0, 1 / 3, 1])


def test_column_that_is_empty_in_fit_accepts_values_in_transform():
    assert encode_frame(make_column(None, np.nan), X_test=make_column("text", 4)).shape == (2, 2)


def test_arrays_and_integer_names():
    X = parse_csv(CLEAN_CSV)
    X_integer_names = X.set_axis([10, 3, 0, 1, 7], axis=1)
    for X_other in (X.to_numpy(), X.to_numpy().tolist(), X_integer_names):
        assert_allclose(encode_frame(X_other), encode_frame(X))
    assert_allclose(
        encode_frame(X_integer_names, categorical=[10]), encode_frame(X, categorical=["size"])
    )
    with pytest.raises(ValueError, match="order of fit"):
        encode_frame(X_integer_names, X_test=X_integer_names.iloc[:, ::-1])


def test_columns_are_matched_by_name(fitted_pipeline, auto_mpg):
    X = auto_mpg[0]
    assert_array_equal(
        fitted_pipeline.predict(X.iloc[:, ::-1].assign(more=1)), fitted_pipeline.predict(X)
    )
    with pytest.raises(ValueError, match="weight"):
        fitted_pipeline.predict(X.drop(columns="weight"))


def test_scaler_and_column_type_parameters():
    pipe = make_mpg_pipeline(Ridge()).set_params(preprocess__numeric__scaler=RobustScaler())
    assert pipe.fit(make_column(1, 2, 9), [1, 2, 3])[0].transform(make_column(2)) == 0
    with pytest.raises(ValueError, match="scaler must be"):
        make_preprocessor("robust")
    with pytest.raises(ValueError, match="'b' is not in X"):
        encode_frame(make_column(1), numeric=["b"])
    with pytest.raises(ValueError, match="both"):
        encode_frame(make_column(1), numeric=["a"], categorical=["a"])


def compute_cv_rmse(X, y):
    cv = KFold(5, shuffle=True, random_state=0)
    pipe = make_mpg_pipeline(make_regressor())
    return -cross_val_score(pipe, X, y, cv=cv, scoring="neg_root_mean_squared_error").mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Auto_islr.csv", "auto-mpg_kaggle.csv", "mpg_seaborn.csv"])
def test_third_party_copies_of_auto_mpg_score_like_the_bundled_dataset(name, auto_mpg):
    X = pd.read_csv(get_shared_path("wild", name))
    y = X.pop("mpg")
    assert compute_cv_rmse(X, y) < 1.08 * compute_cv_rmse(*auto_mpg)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reader", "target"),
    [
        ("auto-mpg.xlsx", pd.read_excel, "mpg"),
        ("auto-mpg_cr_only.csv", pd.read_csv, "mpg"),
        (
            "auto-mpg_bad_header.data",
            lambda path: pd.read_csv(path, sep=r"\s+", skiprows=1, header=None),
            0,
        ),
        ("insurance_bom_expenses.csv", pd.read_csv, "expenses"),
        ("insurance_semicolon.csv", lambda path: pd.read_csv(path, sep=";"), "charges"),
    ],
)
def test_third_party_files_fit_without_cleaning(name, reader, target):
    X = reader(get_shared_path("wild", name))
    y = X.pop(target)
    assert make_mpg_pipeline(make_regressor()).fit(X, y).score(X, y) > 0.7


def test_equivalent_unicode_forms_are_one_category():
    X = make_column("Z\u00fcrich", "Zu\u0308rich", "\uff3a\u00fcrich\u00a0")
    assert encode_frame(X).shape == (3, 1)


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NaT, "?"])
@pytest.mark.filterwarnings("ignore:Column")
def test_single_row_of_missing_values_sets_the_indicators(missing_value):
    clean = parse_csv(CLEAN_CSV)
    row = pd.DataFrame({name: [missing_value] for name in clean})
    result = make_preprocessor().set_output(transform="pandas").fit(clean).transform(row)
    assert (result.filter(like="missing") > 0).to_numpy().tolist() == [[True] * 3]
