PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: demo test test-slow lint docs serving benchmark floors

demo: $(VENV)/.has-plot
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs docs/_build

# Fit with TensorFlow, then serve the pickle from the install that docs/deployment.md describes.
serving: $(VENV)/.has-plot
	$(PYTHON) -m venv .venv-serving
	.venv-serving/bin/python -m pip install --quiet --requirement requirements-serving.txt
	.venv-serving/bin/python -m pip install --quiet --no-deps --force-reinstall .
	$(BIN)/python tests/serving/without_tensorflow.py train .venv-serving/stored.pkl
	.venv-serving/bin/python -I tests/serving/without_tensorflow.py serve .venv-serving/stored.pkl

benchmark: $(VENV)/.has-benchmark
	$(BIN)/python examples/benchmarks/boosting.py

# The suite on the oldest versions that pyproject.toml allows.
floors:
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install --quiet uv
	.venv-floors/bin/uv pip install --quiet --python .venv-floors --resolution lowest-direct --editable ".[test]"
	touch .venv-floors/.has-test
	$(MAKE) test test-slow VENV=.venv-floors

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
