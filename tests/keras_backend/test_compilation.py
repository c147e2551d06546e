"""Prior compilations in a process do not affect results, and their memory is released."""

import json

import pytest
from conftest import ROOT, make_nonlinear_data, make_plain_regressor, run_python
from numpy.testing import assert_array_equal

X, y = make_nonlinear_data()

SCRIPT = """
    import gc, json, sys
    sys.path.append({test_directory!r})
    from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
    import keras, psutil, pytest

    X, y = make_nonlinear_data()
    memory = []
    for width in range(1, {shape_count} + 1):
        make_plain_regressor(hidden_layer_sizes=(width,), epochs=1).fit(X, y)
        gc.collect()
        memory.append(psutil.Process().memory_info().rss)

    def build_model(meta):
        layers = keras.layers
        hidden = [layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.1)]
        return keras.Sequential([keras.Input((meta["n_features_in_"],)), *hidden, layers.Dense(1)])

    scheduler = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    models = dict(
        default=make_regressor(dropout=0.1, warm_start=True),
        callback=make_plain_regressor(callbacks=[scheduler]),
        user_model=make_regressor(model=build_model, epochs=5, early_stopping=False),
    )
    for model in models.values():
        model.fit(X, y).fit(X, y)
    models["before_failure"] = make_plain_regressor(optimizer="sgd").fit(X, y)
    with pytest.raises(ValueError, match="diverged"):
        make_plain_regressor(optimizer="sgd", learning_rate=1e3).fit(X, y)
    models["after_failure"] = make_plain_regressor(optimizer="sgd").fit(X, y)

    results = dict(memory=memory)
    for name, model in models.items():
        results[name] = [model.history_, model.predict(X).tolist()]
    print(json.dumps(results))
"""


def fit_in_new_process(shape_count):
    """Return the results of fits that follow the compilation of ``shape_count`` other shapes."""
    pytest.importorskip("psutil")
    code = SCRIPT.format(test_directory=str(ROOT / "tests"), shape_count=shape_count)
    return json.loads(run_python(code)[0])


@pytest.fixture(scope="module")
def results_without_prior_fits():
    return fit_in_new_process(shape_count=0)


@pytest.fixture(scope="module")
def results_after_prior_fits():
    return fit_in_new_process(shape_count=32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "callback", "user_model"])
def test_prior_compilations_do_not_affect_results(
    name, results_without_prior_fits, results_after_prior_fits
):
    assert results_after_prior_fits[name] == results_without_prior_fits[name]


@pytest.mark.slow
def test_failed_fit_after_many_compilations_does_not_affect_later_fits(results_after_prior_fits):
    assert results_after_prior_fits["after_failure"] == results_after_prior_fits["before_failure"]


@pytest.mark.slow
def test_memory_is_bounded_over_many_shapes(results_after_prior_fits):
    memory = results_after_prior_fits["memory"]
    # A compiled function that is never released holds about 15 MB.
    assert (memory[-1] - memory[-9]) / 8 < 5e6


def test_failed_fit_does_not_affect_later_fits():
    expected = make_plain_regressor(optimizer="sgd").fit(X, y).predict(X)
    with pytest.raises(ValueError, match="diverged"):
        make_plain_regressor(optimizer="sgd", learning_rate=1e3).fit(X, y)
    assert_array_equal(make_plain_regressor(optimizer="sgd").fit(X, y).predict(X), expected)
