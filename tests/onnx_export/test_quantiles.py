"""The output "quantiles" equals `predict_quantiles`."""

import numpy as np
import onnxruntime
import pytest
from conftest import (
    make_default_pipeline,
    make_nonlinear_data,
    make_plain_regressor,
    make_regressor,
    make_visits,
)
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import TimeSeriesSplit

from skmpg import predict_quantiles, to_onnx

pytestmark = pytest.mark.filterwarnings("ignore:Column")

QUANTILE_LEVELS = [0.9, 0.05, 0.5]
X, y = make_nonlinear_data()


def run_graph(model, rows, feed):
    graph = to_onnx(model, rows, quantiles=QUANTILE_LEVELS)
    return onnxruntime.InferenceSession(graph.SerializeToString()).run(["quantiles"], feed)[0]


def make_transformed_regressor(function, inverse):
    return TransformedTargetRegressor(make_regressor(), func=function, inverse_func=inverse)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (make_regressor(), y),
        (make_plain_regressor(), y),
        (make_regressor(), np.column_stack([y, y.clip(0)])),
        (make_regressor(loss="poisson"), np.exp(y).round()),
        (make_regressor(validation_split=TimeSeriesSplit(3)), y),
        (make_regressor(monotonic_cst=[0, 0, 0, 1]), y),
        (make_transformed_regressor(np.log, np.exp), np.exp(y)),
        (make_transformed_regressor(np.negative, np.negative), y),
        (make_transformed_regressor(np.sqrt, np.square), y.clip(0)),
    ],
)
def test_quantiles_match_within_and_beyond_the_training_range(model, target):
    rows = np.vstack([X, 2 * X[:20]])
    result = run_graph(model.fit(X, target), X, {"X": rows})
    assert_allclose(result, predict_quantiles(model, rows, QUANTILE_LEVELS), rtol=1e-7, atol=1e-7)


def test_quantiles_match_for_seen_and_unseen_categories():
    frame, target = make_visits(600, 30)
    rows, _ = make_visits(50, 40, seed=1)
    feed = {name: np.asarray(column).reshape(-1, 1) for name, column in rows.items()}
    pipe = make_default_pipeline().fit(frame, target)
    assert_allclose(
        run_graph(pipe, frame, feed), predict_quantiles(pipe, rows, QUANTILE_LEVELS), atol=1e-7
    )


@pytest.mark.parametrize(
    ("validation_split", "levels", "message"),
    [
        (0.2, [5, 95], r"in \(0, 1\)"),
        (0.2, [1e-4], "held-out rows"),
        (0, 0.5, "validation_split=0"),
    ],
)
def test_unavailable_quantile_levels_raise(validation_split, levels, message):
    with pytest.raises(ValueError, match=message):
        to_onnx(
            make_plain_regressor(validation_split=validation_split).fit(X, y), X, quantiles=levels
        )
