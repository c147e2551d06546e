"""Output and errors when TensorFlow is imported, or fails to import."""

import os
import subprocess
import sys

import pytest
from conftest import ROOT, run_python

LOG_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"


def get_fit_error(setup_code="", **env_overrides):
    fit_code = "from skmpg import KerasMPGRegressor as R; R().fit([[0], [1], [2]], [0, 1, 2])"
    env = {name: value for name, value in os.environ.items() if name != LOG_LEVEL_VARIABLE}
    env |= env_overrides
    command = [sys.executable, "-c", f"{setup_code}\n{fit_code}"]
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert process.returncode != 0
    return process.stderr.splitlines()[-1]


def test_import_suppresses_only_info_logs(tmp_path, monkeypatch):
    monkeypatch.delenv(LOG_LEVEL_VARIABLE, raising=False)
    output = b"I0000 00:00:1.2 7 port.cc:153] oneDNN is on.\nanother thread's message\n"
    (tmp_path / "tensorflow.py").write_text(f"import os; os.write(2, {output}); raise ImportError")
    code = f"""
        import os, sys
        sys.path.insert(0, {str(tmp_path)!r})
        from skmpg import KerasMPGRegressor
        try:
            KerasMPGRegressor().fit([[0], [1], [2]], [0, 1, 2])
        except ImportError:
            os.write(2, b"I0000 later")
    """
    assert run_python(code)[1] == "another thread's message\nI0000 later"


@pytest.mark.slow
def test_fit_works_with_closed_stderr(monkeypatch):
    monkeypatch.delenv(LOG_LEVEL_VARIABLE, raising=False)
    code = """
        import os
        from skmpg import KerasMPGRegressor
        os.close(2)
        model = KerasMPGRegressor((), embedding_size=0, epochs=3, early_stopping=False)
        print(model.fit([[i] for i in range(40)], range(40)).n_iter_)
    """
    assert run_python(code)[0] == "3\n"


def test_abort_message_reaches_stderr(tmp_path):
    message = "F0000 cpu_feature_guard.cc:38] This machine has no AVX."
    (tmp_path / "tensorflow.py").write_text(f"import os; os.write(2, b'{message}'); os._exit(134)")
    assert get_fit_error(PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)])) == message


def test_missing_tensorflow_error_has_install_command():
    assert "pip install tensorflow" in get_fit_error("import sys; sys.modules['tensorflow'] = None")


@pytest.mark.slow
def test_unsupported_backend_error_names_the_environment_variable(tmp_path, monkeypatch):
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    (tmp_path / "keras.json").write_text('{"backend": "jax"}')
    assert "KERAS_BACKEND=tensorflow" in get_fit_error(KERAS_HOME=str(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forkserver_workers_can_fit_with_keras_preloaded():
    code = """
        import multiprocessing
        from skmpg import KerasMPGRegressor
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["skmpg", "keras"])
        model = KerasMPGRegressor((), embedding_size=0, epochs=3, early_stopping=False)
        with context.Pool(1) as pool:
            print(pool.apply(model.fit, ([[i] for i in range(40)], range(40))).n_iter_)
    """
    assert run_python(code)[0] == "3\n"
