"""The documented MLflow, Optuna and scikit-learn callback integrations work as described."""

import re
from importlib.metadata import version

import pytest
from conftest import ROOT
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.slow


@pytest.fixture
def run_section(tmp_path, monkeypatch):
    """Return a function that runs a page's preamble and one section, and returns the variables."""
    monkeypatch.chdir(tmp_path)

    def run_code_blocks(page, title):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        preamble, *sections = re.split(r"^## ", text, flags=re.MULTILINE)
        [section] = [section for section in sections if section.startswith(title)]
        variables = {}
        for code in re.findall(r"^```python\n(.*?)^```", preamble + section, re.DOTALL | re.M):
            if version("scikit-learn").startswith("1.9."):  # The page gives these names for 1.9.
                code = code.replace("scoring_train=", "scoring=")
                code = code.replace("train_scores_as_pandas", "data_as_pandas")
            exec(code, variables)
        return variables

    return run_code_blocks


def test_mlflow_round_trip_preserves_predictions(run_section, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID"):  # The page sets these.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    pytest.importorskip("mlflow")
    variables = run_section("deployment.md", "MLflow")
    expected = variables["pipe"].predict(variables["X"])
    assert list(tmp_path.rglob("model.skops"))
    assert_array_equal(variables["loaded"].predict(variables["X"]), expected)
    assert_array_equal(variables["served"].predict(variables["X"]), expected)


def test_optuna_prunes_trials(run_section):
    optuna = pytest.importorskip("optuna")
    study = run_section("deployment.md", "Optuna with pruning")["study"]
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    assert pruned
    assert all(trial.intermediate_values for trial in study.trials)
    assert study.best_value < 3


def test_optuna_search_scores_each_trial(run_section):
    pytest.importorskip("optuna")
    search = run_section("deployment.md", "OptunaSearchCV")["search"]
    assert len({trial.value for trial in search.trials_}) == 4
    assert search.best_score_ > 0.8


def test_scoring_monitor_logs_each_epoch(run_section):
    pytest.importorskip("sklearn.callback")
    variables = run_section("keras.md", "scikit-learn callbacks")
    scores = variables["scores"].query("task_name == 'epoch'")["r2"]
    assert len(scores) == variables["pipe"][-1].n_iter_
    assert scores.iloc[-1] > 0.85
