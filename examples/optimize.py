"""Minimize the Branin function by expected improvement, in place of a Gaussian process."""

import numpy as np
from scipy.stats import norm, qmc

from skmpg import KerasMPGRegressor

LOWER_BOUNDS = np.array([-5, 0])
UPPER_BOUNDS = np.array([10, 15])
MINIMUM = 0.398


def compute_branin(X):
    x1, x2 = X.T
    valley = x2 - 5.1 * (x1 / (2 * np.pi)) ** 2 + 5 * x1 / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x1) + 10


def compute_expected_improvement(mean, std, best):
    z = (best - mean) / std
    return std * (z * norm.cdf(z) + norm.pdf(z))


rng = np.random.default_rng(0)
X = qmc.scale(qmc.LatinHypercube(2, seed=0).random(20), LOWER_BOUNDS, UPPER_BOUNDS)
y = compute_branin(X)
for step in range(30):
    model = KerasMPGRegressor(random_state=step).fit(X, y)
    candidates = rng.uniform(LOWER_BOUNDS, UPPER_BOUNDS, (2000, 2))
    mean, std = model.predict(candidates, return_std=True)
    proposal = candidates[[compute_expected_improvement(mean, std, y.min()).argmax()]]
    X = np.vstack([X, proposal])
    y = np.append(y, compute_branin(proposal))

random_points = rng.uniform(LOWER_BOUNDS, UPPER_BOUNDS, (200, len(y), 2))
random_best = np.median(compute_branin(random_points).min(axis=0))
print(f"Best of {len(y)} evaluations: {y.min():.2f}. The minimum is {MINIMUM}.")
print(f"Random search typically reaches {random_best:.2f}.")
