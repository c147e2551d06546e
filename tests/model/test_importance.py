import pickle

import numpy as np
import pytest
from conftest import make_nonlinear_data, make_plain_regressor, make_regressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_selection import RFE, SelectFromModel

X, y = make_nonlinear_data()


@pytest.mark.parametrize("model", [make_regressor(), make_plain_regressor(epochs=200)])
def test_importances_of_linear_target_equal_standardized_coefficients(model):
    importances = model.fit(X * [1, 1e3, 1e-3, 5], X @ [3, -2, 1, 0]).feature_importances_
    assert_allclose(importances, np.array([3, 2, 1, 0]) / 6, atol=0.04)
    assert importances.sum() == pytest.approx(1)
    assert_array_equal(pickle.loads(pickle.dumps(model)).feature_importances_, importances)


def test_rare_indicator_has_importance():
    indicator = np.arange(300) < 4
    model = make_regressor().fit(np.column_stack([indicator, X]), X[:, 0] + 10 * indicator)
    assert model.feature_importances_[0] > 0.3


def test_one_hot_importance_goes_to_the_category_with_an_effect():
    shop = np.arange(300) % 40
    inputs = sparse.hstack([np.eye(40)[shop], sparse.csr_array(X)], format="csr")
    importances = make_regressor().fit(inputs, X[:, 0] + 5 * (shop == 7)).feature_importances_
    assert set(np.argsort(importances)[-2:]) == {7, 40}


def test_feature_selectors_find_interacting_features():
    assert RFE(make_regressor(), n_features_to_select=3).fit(X, y).support_.tolist() == [1, 1, 1, 0]
    assert SelectFromModel(make_regressor()).fit(X, y).get_support().tolist() == [1, 1, 1, 0]


def test_constant_target_gives_uniform_importances():
    assert_allclose(make_regressor().fit(X, np.ones(300)).feature_importances_, 0.25)


@pytest.mark.parametrize("chunk", [slice(1), np.argsort(X[:, 0])[150:170]])
def test_partial_fit_on_narrow_range_keeps_importances(chunk):
    model = make_regressor().fit(X, y)
    expected = model.feature_importances_
    assert_allclose(model.partial_fit(X[chunk], y[chunk]).feature_importances_, expected, atol=0.05)
