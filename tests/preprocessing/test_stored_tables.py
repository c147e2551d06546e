"""Pickled pipelines of format 2 and later. Those of format 1 are tested in test_steps.py."""

import pickle

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from stored_tables import FIXTURES, compute_outputs


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize("version", [2, 3, 4])
def test_stored_pipelines_give_the_same_answers(version):
    stored = pickle.loads((FIXTURES / f"format_{version}_tables.pkl").read_bytes())
    X_test = pd.DataFrame(stored.pop("later"))
    assert len(stored) >= 2
    for name, (pipe, stored_outputs) in stored.items():
        for actual, expected in zip(compute_outputs(pipe, X_test), stored_outputs, strict=True):
            assert_allclose(actual, expected, rtol=1e-7, atol=1e-12, err_msg=name)
