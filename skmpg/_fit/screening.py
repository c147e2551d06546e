"""Choose the features that the networks read, by tests on the linear model's residuals.

A feature is kept if the linear model uses it, if the residuals' mean or scale changes along it,
if its product with another explains them, or if it marks the extreme ones. Missing a feature
costs more than keeping a useless one, so the tests are lenient.
"""

import numpy as np
from scipy.special import chdtrc, ndtri

from skmpg._base.arrays import compute_bin_codes, is_continuous, subsample_indices
from skmpg._fit.linear import LinearFit, compute_residuals
from skmpg._fit.problem import Problem
from skmpg._model.encoder import FeatureType

_MIN_DROPPED = 12  # Dropping fewer features gains less than a miss would cost.
_MIN_ROWS = 200  # On fewer, the tests miss too much.
_FALSE_DISCOVERIES = 0.2  # The expected number of useless features that pass each test.
_BIN_COUNT = 8  # Each further bin weakens the test of a gentle curve.
_JOINT_EVIDENCE = 4  # In standard errors. Features too weak to find can matter together.


def select_network_features(problem: Problem, linear: LinearFit | None) -> np.ndarray:
    """Return a mask of the features that the networks read."""
    types = problem.encoder.feature_types
    sample = problem.sample
    is_kept = types <= FeatureType.INDICATOR
    if linear is None or len(sample) < _MIN_ROWS:
        return is_kept
    is_tested = is_continuous(sample) & (types == FeatureType.NUMERIC)
    is_tested &= problem.monotonic_cst == 0
    if is_tested.sum() <= _MIN_DROPPED:
        return is_kept
    weight = problem.data.weight[problem.sample_rows]
    residuals = compute_residuals(problem, linear.left_out) * np.sqrt(weight)[:, None]
    is_dropped = ~_test_features(sample[:, is_tested], residuals, linear.t_values[is_tested])
    if max(_MIN_DROPPED, len(is_dropped) / 2) <= is_dropped.sum() < is_kept.sum():
        is_kept[is_tested] = ~is_dropped
    return is_kept


def _test_features(X: np.ndarray, residuals: np.ndarray, t_values: np.ndarray) -> np.ndarray:
    alpha = _FALSE_DISCOVERIES / (X.shape[1] * residuals.shape[1])
    codes = compute_bin_codes(X, _BIN_COUNT).T.copy()
    X = _standardize(X).astype(np.float32)
    is_informative = chdtrc(1, np.square(t_values)) < alpha
    is_joint = _is_jointly_significant(np.square(t_values[~is_informative]), 1)
    for y in _standardize(residuals).T:
        for _ in range(2):  # Removing the strong curves uncovers weaker ones.
            scores, dof = _compute_chi_squares(codes, y)
            found = np.flatnonzero(chdtrc(dof, scores) < alpha)
            is_informative[found] = True
            for column in codes[found[np.argsort(-scores[found])[:40]]]:
                y = y - (np.bincount(column, y) / np.maximum(np.bincount(column), 1))[column]
            y = _standardize(y)
        scale_scores, _ = _compute_chi_squares(codes, _standardize(abs(y)))
        is_informative |= chdtrc(dof, scale_scores) < alpha
        is_informative |= _test_products(X, y, alpha) | _test_extremes(X, y)
        is_joint |= _is_jointly_significant(scores[~is_informative], dof[~is_informative])
    return is_informative | is_joint


def _standardize(values: np.ndarray) -> np.ndarray:
    """Center and scale, with the tails clipped so that one row cannot pass a test alone."""
    for limit in (3, np.inf):
        values = values - values.mean(axis=0)
        values = (values / (values.std(axis=0) + 1e-300)).clip(-limit, limit)
    return values


def _compute_chi_squares(codes: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's score for the means of ``y`` by bin, and its degrees of freedom."""
    sums = np.array([np.bincount(column, y, _BIN_COUNT) for column in codes])
    counts = np.array([np.bincount(column, None, _BIN_COUNT) for column in codes])
    dof = np.maximum(np.count_nonzero(counts, axis=1) - 1, 1)
    return (np.square(sums) / np.maximum(counts, 1)).sum(axis=1), dof


def _test_products(X: np.ndarray, y: np.ndarray, alpha: float) -> np.ndarray:
    rows = subsample_indices(np.arange(len(X)), int(2e10 / X.shape[1] ** 2) + 100)
    scores = np.abs(X[rows].T @ (X[rows] * y[rows, None].astype(np.float32))) / np.sqrt(len(rows))
    return (scores > -ndtri(alpha / (4 * X.shape[1]))).any(axis=0)


def _test_extremes(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A threshold that few rows pass is lost in a bin, but shows in the extreme residuals."""
    order = y.argsort()
    extremes = order[:5], order[-5:], order[:20], order[-20:]
    return np.any([np.abs(X[rows].sum(axis=0)) > 5 * np.sqrt(len(rows)) for rows in extremes], 0)


def _is_jointly_significant(chi_squares: np.ndarray, dof: np.ndarray | int) -> bool:
    expected = np.broadcast_to(dof, chi_squares.shape).sum()
    return bool(chi_squares.sum() - expected > _JOINT_EVIDENCE * np.sqrt(2 * expected))
