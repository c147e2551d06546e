import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import make_nonlinear_data, make_plain_regressor
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, PoissonRegressor

from skmpg import compare_baselines, explain, make_mpg_pipeline, predict_interval
from skmpg.plotting import (
    plot_calibration,
    plot_comparison,
    plot_errors,
    plot_explanation,
    plot_history,
    plot_importance,
    plot_intervals,
    plot_predictions,
)


@pytest.fixture
def ax(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("show was called"))
    _, ax = plt.subplots()
    yield ax
    assert ax.get_xlabel() and ax.get_ylabel()
    ax.figure.canvas.draw()
    plt.close("all")


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def get_bar_widths(ax):
    return [bar.get_width() for bar in ax.patches]


def fit_linear_model(slopes, row_count=200):
    X = np.random.default_rng(0).normal(size=(row_count, len(slopes)))
    return X, LinearRegression().fit(X, X @ slopes)


def test_history(fitted_pipeline, ax):
    assert plot_history(fitted_pipeline, "mae", ax=ax) is ax
    training, validation, best_epoch_line = ax.lines
    assert_allclose(training.get_ydata(), fitted_pipeline[-1].history_["mae"])
    assert_allclose(validation.get_ydata(), fitted_pipeline[-1].history_["val_mae"])
    assert best_epoch_line.get_xdata()[0] == fitted_pipeline[-1].best_epoch_


def test_history_without_validation(ax):
    plot_history(make_plain_regressor(validation_split=0).fit(*make_nonlinear_data()), ax=ax)
    assert [line.get_label() for line in ax.lines] == ["training", "last epoch (19)"]


def test_predictions(fitted_pipeline, auto_mpg, ax):
    X, y = auto_mpg
    plot_predictions(fitted_pipeline, X, y, ax=ax)
    assert_allclose(
        ax.collections[0].get_offsets(), np.column_stack([fitted_pipeline.predict(X), y])
    )
    assert ax.get_xlabel() == "Predicted mpg"


def test_errors_are_predicted_minus_true(fitted_pipeline, auto_mpg, ax):
    X, y = auto_mpg
    plot_errors(fitted_pipeline, X, y.to_frame() - 100, ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == len(y)
    assert ax.patches[0].get_x() > 80


def test_comparison(ax):
    comparison = pd.DataFrame(
        {"mae": [1, 3], "gain": [2, 0], "gain_low": [1, 0], "gain_high": [3, 0]},
        ["network", "ridge"],
    )
    plot_comparison(comparison, ax=ax)
    assert get_row_labels(ax) == ["network", "ridge"]
    assert_allclose(ax.collections[0].get_segments()[0], [[1, 0], [3, 0]])


def test_comparison_of_one_target(ax):
    X, y = make_nonlinear_data()
    y = pd.DataFrame({"price": y, "rent": X[:, 0]})
    baselines = {"mean": DummyRegressor()}
    comparison = compare_baselines(X, y, LinearRegression(), baselines=baselines, per_target=True)
    plot_comparison(comparison, target="rent", ax=ax)
    assert ax.lines[0].get_xdata() == comparison.gain["rent", "network"]
    assert "mae of rent over mean" in ax.get_xlabel()
    assert get_row_labels(plot_comparison(comparison.loc["price"])) == ["network", "mean"]


@pytest.mark.parametrize(("worst_model", "is_excluded"), [("mean", True), ("network", False)])
def test_outlier_baseline_is_excluded_from_axis_range(worst_model, is_excluded, ax):
    comparison = pd.DataFrame({"mae": 1, "gain": [0.2, 0, -40]}, ["boosting", "ridge", worst_model])
    comparison = comparison.assign(gain_low=comparison.gain - 0.1, gain_high=comparison.gain + 0.1)
    comparison.attrs["reference"] = "ridge"
    plot_comparison(comparison, ax=ax)
    assert (ax.get_xlim()[0] > -1) == is_excluded
    assert len(ax.texts) == int(is_excluded)
    assert all("-40" in text.get_text() for text in ax.texts)
    assert get_row_labels(ax) == list(comparison.index)
    assert "over ridge" in ax.get_xlabel()


@pytest.mark.parametrize("row_count", [200, 5000])
def test_importance_is_weighted_mean_absolute_shapley_value(row_count, ax):
    X, model = fit_linear_model([1, -3, 0], row_count)
    weight = np.arange(row_count) % 3
    X[weight == 0] = np.nan
    plot_importance(model, X, sample_weight=weight, ax=ax)
    assert get_row_labels(ax) == ["x1", "x0", "x2"]
    assert_allclose(
        get_bar_widths(ax), np.sqrt(2 / np.pi) * np.array([3, 1, 0]), rtol=0.15, atol=1e-9
    )


def test_explanation_of_the_network(fitted_pipeline, auto_mpg, ax):
    X, _ = auto_mpg
    plot_explanation(fitted_pipeline, X.iloc[0], X[::20], ax=ax)
    values = explain(fitted_pipeline, X[:1], X[::20]).iloc[0]
    plotted_values = dict(
        zip(
            [label.split(" = ")[0] for label in get_row_labels(ax)], get_bar_widths(ax), strict=True
        )
    )
    assert plotted_values == pytest.approx(values.drop("base_value").to_dict())
    assert {"weight = 3504", "origin = USA"} < set(get_row_labels(ax))
    assert f"prediction {values.sum():.4g}" in ax.get_title()


@pytest.mark.parametrize(
    ("make_container", "get_first_row"),
    [
        (np.asarray, lambda X: X[0]),
        (np.asarray, lambda X: X[:1]),
        (sparse.csr_matrix, lambda X: X[0]),
        (sparse.csr_array, lambda X: X.toarray()[0].tolist()),
        (pd.DataFrame, lambda X: X.iloc[0].to_dict()),
        (pl.DataFrame, lambda X: X.row(0)),
        (pl.DataFrame, lambda X: X[0]),
        (lambda X: pa.table(list(X.T), list("abcd")), lambda X: X.to_pylist()[0]),
        (lambda X: pa.table(list(X.T), list("abcd")), lambda X: X.slice(0, 1)),
    ],
)
def test_row_formats_and_max_columns(make_container, get_first_row, ax):
    slopes = np.array([0.1, -30, 0.2, 0.3])
    X, _ = fit_linear_model(slopes)
    container = make_container(X)
    model = LinearRegression().fit(container, X @ slopes)
    plot_explanation(model, get_first_row(container), container, max_columns=2, ax=ax)
    effects = (X[0] - X.mean(axis=0)) * slopes
    assert_allclose(get_bar_widths(ax), [effects[1], effects.sum() - effects[1]], rtol=1e-4)
    assert get_row_labels(ax)[1] == "3 other columns"


def test_a_group_of_columns_is_one_bar(ax):
    X = pd.DataFrame({"lat": [1, 2, 6], "age": [3, 1, 2], "lon": [5, 1, 0]})
    model = LinearRegression().fit(X, [0, 0, 0])
    model.coef_ = np.array([2, 1, -1])
    groups = {"location": ["lat", "lon"]}
    plot_explanation(model, X[:1].to_dict("records"), X, column_groups=groups, ax=ax)
    assert get_row_labels(ax) == ["location = 1, 5", "age = 3"]
    assert_allclose(get_bar_widths(ax), [-7, 1])
    importance_ax = plot_importance(model, X, column_groups=groups)
    assert get_row_labels(importance_ax) == ["location", "age"]
    assert_allclose(get_bar_widths(importance_ax), [16 / 3, 2 / 3])


def test_target_selected_by_index(ax):
    X, model = fit_linear_model(np.array([[1, 0], [0, 5]]))
    plot_explanation(model, X[0], X, target=1, ax=ax)
    assert_allclose(get_bar_widths(ax), [5 * (X[0, 1] - X[:, 1].mean()), 0], atol=1e-9)
    with pytest.raises(ValueError, match="target must be an index from 0 to 1"):
        plot_importance(model, X, target=2)
    with pytest.raises(ValueError, match="one row; got 200"):
        plot_explanation(model, X, X)


def test_target_selected_by_name(ax):
    X, model = fit_linear_model(np.array([[1, 0], [0, 5]]))
    y = pd.DataFrame(model.predict(X), columns=["price", "rent"])
    assert plot_errors(model, X, y, target="rent").get_xlabel().endswith("true rent)")

    model.target_names_in_ = np.array(["price", "rent"], object)
    plot_predictions(model, X, y[["rent", "price"]], target="rent", ax=ax)
    assert_allclose(ax.collections[0].get_offsets(), y[["rent", "rent"]])
    importance_ax = plot_importance(model, X, target="rent")
    assert get_row_labels(importance_ax)[0] == "x1" and importance_ax.get_xlabel().endswith(
        "predicted rent"
    )
    with pytest.raises(ValueError, match=r"or one of \['price', 'rent'\]; got 'tax'"):
        plot_explanation(model, X[0], X, target="tax")


def test_rows_with_missing_target_are_excluded(ax):
    X, model = fit_linear_model(np.array([[1, 0], [0, 5]]))
    y = model.predict(X)
    weight = np.arange(200.0)
    y[::2, 1] = np.nan
    plot_predictions(model, X, y, target=1, ax=ax)
    assert_allclose(ax.collections[0].get_offsets(), y[1::2, [1, 1]])
    bin_means = plot_calibration(model, X, y, weight, bins=1, target=1).lines[0]
    assert_allclose(bin_means.get_ydata(), np.average(y[1::2, 1], weights=weight[1::2]))
    with pytest.raises(ValueError, match="no value for the target 1"):
        plot_errors(model, X[::2], y[::2], target=1)


def test_calibration_bins_have_equal_weight(ax):
    X = np.arange(1.0, 7)[:, None]
    model = LinearRegression().fit(X, X[:, 0])
    plot_calibration(model, X, [2, 3, 5, 7, 9, 1e9], [3, 2, 2, 1, 1, 0], bins=2, ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[1.4, 2.4], [3.75, 6.5]])
    assert "57.9% of actual" in ax.get_title()


def test_equal_predictions_fall_in_one_bin(ax):
    X, y = make_nonlinear_data()
    plot_calibration(DummyRegressor().fit(X, y), X, y, ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[y.mean(), y.mean()]])
    assert_allclose(np.ptp(ax.collections[0].get_segments()[0][:, 1]), 4 * y.std() / np.sqrt(300))


def test_intervals(fitted_pipeline, auto_mpg, ax):
    X, y = (data[:100] for data in auto_mpg)
    plot_intervals(fitted_pipeline, X, y, 0.8, ax=ax)
    bounds = predict_interval(fitted_pipeline, X, 0.8)
    order = np.argsort(fitted_pipeline.predict(X), kind="stable")
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 1], bounds[order])
    outside = y[~y.between(*bounds.T)]
    assert sorted(ax.collections[2].get_offsets()[:, 1]) == sorted(outside)
    assert f"outside ({len(outside)}%)" in ax.get_legend_handles_labels()[1]


@pytest.mark.parametrize(
    ("plot", "has_zeros", "expected_scale"),
    [
        (plot_predictions, False, "log"),
        (plot_predictions, True, "symlog"),
        (plot_calibration, False, "log"),
        (plot_errors, False, "log"),
    ],
)
def test_a_skewed_target_gets_a_log_axis(plot, has_zeros, expected_scale, ax):
    X, _ = make_nonlinear_data()
    y = np.exp(1.5 * X[:, 0])
    model = PoissonRegressor().fit(X, y)
    assert (
        plot(model, X, y * (X[:, 1] > 0) if has_zeros else y, ax=ax).get_yscale() == expected_scale
    )
    assert plot(LinearRegression().fit(X, X[:, 0] + 5), X, X[:, 0] + 5).get_yscale() == "linear"


@pytest.mark.filterwarnings("error::UserWarning")
def test_long_names_are_truncated_and_dollar_signs_are_not_mathtext():
    X, y = make_nonlinear_data()
    names = ["$_^{ in $", "word " * 40, "x" * 200 + "_2"]
    X = pd.DataFrame(X[:, :3], columns=names).assign(note="$^$ " * 50)
    y = pd.Series(y, name=names[0])
    model = make_mpg_pipeline(LinearRegression()).fit(X, y)
    comparison = pd.DataFrame(0.0, names, [names[0], "gain", "gain_low", "gain_high"])
    for ax in (
        plot_importance(model, X),
        plot_explanation(model, X[:1], X),
        plot_comparison(comparison),
        *(plot(model, X, y) for plot in (plot_predictions, plot_errors, plot_calibration)),
    ):
        ax.figure.canvas.draw()
        assert ax.get_position().width > 0.45
        assert names[0] in " ".join([*get_row_labels(ax), ax.get_xlabel()])
    plt.close("all")
