"""scikit-learn callbacks, on the versions that provide them."""

from importlib.metadata import version

import numpy as np
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

callback = pytest.importorskip("sklearn.callback")

X, y = make_nonlinear_data()
IS_SKLEARN_1_9 = version("scikit-learn").startswith("1.9.")


def make_scoring_monitor(scoring):
    return callback.ScoringMonitor(**{"scoring" if IS_SKLEARN_1_9 else "scoring_train": scoring})


def get_epoch_scores(monitor, score_name):
    logs = monitor.get_logs()
    rows = logs.data if IS_SKLEARN_1_9 else logs.train_scores
    return [row[score_name] for row in rows if row["task_name"] == "epoch"]


class Recorder(callback.FitCallback):
    def __init__(self, last_epoch=None):
        self.events = []
        self.last_epoch = last_epoch

    def setup(self, estimator, context):
        self.events.append("setup")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"begin {context.task_name}")

    def on_fit_task_end(self, estimator, context):
        self.events.append(f"end {context.task_name}")
        return context.task_id == self.last_epoch

    def teardown(self, estimator, context):
        self.events.append("teardown")


class PropagatedRecorder(
    Recorder, callback.FitCallback if IS_SKLEARN_1_9 else callback.AutoPropagatedCallbackMixin
):
    max_propagation_depth = None


def test_hooks_run_in_order_on_a_clone_and_can_stop():
    recorder = Recorder(last_epoch=1)
    model = clone(make_plain_regressor().set_callbacks(recorder)).fit(X, y)
    epochs = ["begin epoch", "end epoch"] * 2
    assert recorder.events == ["setup", "begin fit", *epochs, "end fit", "teardown"]
    assert (model.n_iter_, model.callbacks_) == (2, [])


def test_failed_fit_calls_teardown():
    recorder = Recorder()
    with pytest.raises(ValueError, match="diverged"):
        make_plain_regressor(optimizer="sgd", learning_rate=1e3).set_callbacks(recorder).fit(X, y)
    assert recorder.events[-1] == "teardown"


def test_epoch_score_matches_a_fit_with_that_many_epochs():
    monitor = make_scoring_monitor("r2")
    model = make_plain_regressor(epochs=3).set_callbacks(monitor).fit(X, y)
    scores = get_epoch_scores(monitor, "r2")
    assert scores == pytest.approx(
        [make_plain_regressor(epochs=epochs).fit(X, y).score(X, y) for epochs in (1, 2, 3)]
    )
    assert_array_equal(model.predict(X), make_plain_regressor(epochs=3).fit(X, y).predict(X))


def test_pipeline_propagates_the_progress_bar(capsys):
    pipeline = make_pipeline(StandardScaler(), make_plain_regressor())
    pipeline.set_callbacks(callback.ProgressBar()).fit(X, y)
    assert "KerasMPGRegressor" in capsys.readouterr().out.replace("\n", "")


def test_a_propagated_callback_receives_each_epoch_of_one_fit():
    recorder = PropagatedRecorder()
    pipeline = make_pipeline(StandardScaler(), make_plain_regressor(epochs=3))
    pipeline.set_callbacks(recorder).fit(X, y)
    assert recorder.events.count("end epoch") == 3
    pipeline[-1].fit(X, y)
    assert recorder.events.count("end epoch") == 3


@pytest.mark.parametrize("routing", [False, True])
def test_a_scoring_monitor_receives_sample_weight(routing):
    sample_weight = 1.0 + 9 * (X[:, 0] > 0)
    with config_context(enable_metadata_routing=routing):
        scorer = get_scorer("r2")
        if routing:
            scorer.set_score_request(sample_weight=True)
        monitor = make_scoring_monitor(scorer)
        model = make_plain_regressor(epochs=2).set_callbacks(monitor).fit(X, y, sample_weight)
    expected = model.score(X, y, sample_weight)
    assert get_epoch_scores(monitor, "score")[-1] == pytest.approx(expected)
    assert expected != pytest.approx(model.score(X, y))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_callback_need_not_request_routed_sample_weight(method):
    recorder = Recorder()
    with config_context(enable_metadata_routing=True):
        model = make_plain_regressor(epochs=1).set_callbacks(recorder)
        getattr(model, method)(X, y, sample_weight=np.ones(len(y)))
    assert recorder.events.count("end epoch") == 1


def test_automatic_loss_selection_reports_a_single_run():
    rng = np.random.default_rng(0)
    y_skewed = np.exp(X @ [1.0, 0.8, 0.6, 0.4] + 0.05 * rng.normal(size=len(X)))
    recorder = Recorder()
    model = make_regressor(epochs=50).set_callbacks(callback.ProgressBar(), recorder)
    model.fit(X, y_skewed)
    assert model.loss_ != "squared_error"
    assert recorder.events.count("end epoch") == model.n_iter_
