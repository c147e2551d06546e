"""The accuracy of the default parameters, on small datasets."""

import numpy as np
import pytest
from conftest import compute_rmse, make_nonlinear_data, make_regressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict

from skmpg import make_mpg_pipeline


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "noise"), [(50, 5, 1), (50, 100, 1), (100, 100, 0.3), (300, 20, 2)]
)
def test_rmse_is_close_to_ridge_on_linear_data(n_rows, n_columns, noise):
    ratios = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(n_rows + 1000, n_columns))
        informative_count = n_columns // 3
        signal = X[:, :informative_count].sum(axis=1) / np.sqrt(informative_count)
        y = signal + noise * rng.normal(size=len(X))
        rmse, ridge_rmse = (
            compute_rmse(model.fit(X[:n_rows], y[:n_rows]).predict(X[n_rows:]), y[n_rows:])
            for model in (make_regressor(), make_mpg_pipeline(RidgeCV(np.logspace(-3, 3, 13))))
        )
        ratios.append(rmse / ridge_rmse)
    assert np.mean(ratios) < 1.03


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_linear_trend_is_extrapolated(loss):
    x = np.arange(-100.0, 100, 4)[:, None]
    model = make_regressor(loss=loss).fit(x[:40], x[:40, 0] + 10)
    assert np.abs(model.predict(x[40:]) - x[40:, 0] - 10).mean() < 0.1


@pytest.mark.slow
def test_each_loss_estimates_its_statistic(insurance):
    X, y = insurance

    def predict_out_of_fold(**settings):
        folds = KFold(3, shuffle=True, random_state=0)
        return cross_val_predict(make_mpg_pipeline(make_regressor(**settings)), X, y, cv=folds)

    squared_loss_mae = np.abs(predict_out_of_fold() - y).mean()
    assert np.abs(predict_out_of_fold(loss="absolute_error") - y).mean() < 0.8 * squared_loss_mae
    assert np.abs(predict_out_of_fold(loss="huber") - y).mean() < squared_loss_mae
    assert 0.87 <= np.mean(y <= predict_out_of_fold(loss="quantile", quantile=0.9)) <= 0.93


def test_poisson_predicts_positive_means():
    X, _ = make_nonlinear_data(600)
    mean = np.exp(X[:, 0] - 1)
    model = make_regressor(loss="poisson").fit(X, np.random.default_rng(0).poisson(mean))
    assert r2_score(mean, model.predict(X)) > 0.8
    assert model.predict(X * 100).min() > 0


def test_targets_on_different_scales_are_each_fitted():
    def make_data(seed):
        X, y = make_nonlinear_data(seed=seed)
        return X, np.column_stack([1e6 * y, 1e-4 * X[:, 3] ** 2])

    model = make_regressor().fit(*make_data(0))
    X, Y = make_data(1)
    assert r2_score(Y, model.predict(X), multioutput="raw_values").min() > 0.8


def test_sample_weight_shifts_the_predicted_mean():
    X, _ = make_nonlinear_data()
    y = np.arange(len(X)) % 2
    assert make_regressor().fit(X, y, 1 + 3 * y).predict(X).mean() == pytest.approx(0.8, abs=0.04)
