"""Behavior that depends on the versions of scikit-learn and threadpoolctl."""

import numpy as np
import pandas as pd
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, run_python
from numpy.testing import assert_array_equal
from sklearn import config_context

from skmpg import make_mpg_pipeline

X, y = make_nonlinear_data()
X_val, y_val = make_nonlinear_data(60, seed=1)
# The offset makes a missing or repeated transform of `X_val` change the validation loss.
X_frame, X_val_frame = (pd.DataFrame(rows + 10, columns=list("abcd")) for rows in (X, X_val))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_metadata_routing_does_not_change_a_weighted_fit(method):
    sample_weight = 1.0 + np.arange(len(y)) % 3
    expected = getattr(make_plain_regressor(epochs=2), method)(X, y, sample_weight).predict(X)
    with config_context(enable_metadata_routing=True):
        model = getattr(make_plain_regressor(epochs=2), method)(X, y, sample_weight)
    assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize(
    ("routing", "pipeline_params"),
    [
        (False, {}),
        (False, {"transform_input": None}),
        (True, {}),
        (True, {"transform_input": ["X_val"]}),
    ],
)
@pytest.mark.parametrize("container", [list, tuple])
def test_records_as_x_val_are_transformed_once(container, routing, pipeline_params):
    prefix = "" if routing else "regressor__"
    records = container(X_val_frame.to_dict("records"))
    with config_context(enable_metadata_routing=routing):
        pipe = make_mpg_pipeline(make_plain_regressor(epochs=2)).set_params(**pipeline_params)
        pipe.fit(X_frame, y, **{f"{prefix}X_val": records, f"{prefix}y_val": y_val})
    expected = np.abs(pipe.predict(X_val_frame) - y_val).mean()
    assert pipe[-1].history_["val_mae"][-1] == pytest.approx(expected, rel=1e-4)


def test_none_as_x_val_uses_the_validation_split():
    pipe = make_mpg_pipeline(make_plain_regressor(epochs=2))
    pipe.fit(X_frame, y, regressor__X_val=None, regressor__y_val=None)
    assert len(pipe[-1].validation_indices_[0]) == 60


def test_threadpoolctl_finds_the_openblas_of_numpy():
    if "openblas" not in np.show_config("dicts")["Build Dependencies"]["blas"]["name"]:
        pytest.skip("NumPy is not built with OpenBLAS")
    # A new process, because SciPy loads a second OpenBLAS that older versions do find.
    stdout, _ = run_python("""
        import numpy
        import threadpoolctl

        print(*(library["internal_api"] for library in threadpoolctl.threadpool_info()))
    """)
    assert "openblas" in stdout.split()
