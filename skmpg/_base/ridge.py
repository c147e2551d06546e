"""Ridge regression on dense and on sparse matrices."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

# Conjugate gradient (CG) stops when the residual norm has fallen by this factor. The remaining
# error is then far below the sampling error of the coefficients.
_TOLERANCE = 0.004
_MAX_ITERATIONS = 60  # Stopping early only shrinks the coefficients a little more.
_TUNING_ROUNDS = 4  # A penalty only needs to be accurate to a factor of about two.
_PENALTY_RANGE = 0.02, 1e4  # From the least that float32 can solve, to one that zeroes a group.
_MAX_ELEMENTS = 2**22  # Rows or columns, times the systems that are solved at once.


class SparseRidge:
    """Ridge regression without an intercept, with one penalty for each group of columns.

    ``group`` is the group index of each column. Weights should have mean 1, and targets mean 0.
    """

    def __init__(self, X: sparse.csr_array, group: np.ndarray) -> None:
        self._X = X.astype(np.float32)
        self._group = group
        self._transposed = self._X.T
        self._transposed_squares = self._transposed.power(2)
        self._penalties = np.full(group.max() + 1, 3.0)

    def tune_penalties(self, y: np.ndarray, weight: np.ndarray) -> None:
        """Set each penalty to the noise variance over the variance of the group's coefficients.

        This is MacKay's fixed-point iteration for the evidence. A fit to random signs estimates
        each group's effective number of parameters.
        """
        row_count, target_count = y.shape
        root_weight = np.sqrt(weight.clip(min=1e-12))[:, None]
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (row_count, 2))
        targets = np.hstack([y, signs / root_weight])
        sign_moments = self._transposed @ (signs * root_weight)
        solution = np.zeros((self._X.shape[1], target_count + 2))
        for _ in range(_TUNING_ROUNDS):
            solution = self._solve(targets, np.square(root_weight), solution)
            coef, probes = solution[:, :target_count], solution[:, target_count:]
            trace_terms = (probes * sign_moments).mean(axis=1)
            effective_dof = np.bincount(self._group, trace_terms).clip(min=0.5)
            squared_error = weight @ np.square(y - self._X @ coef).mean(axis=1)
            noise_variance = squared_error / max(row_count - effective_dof.sum(), 1)
            variance = np.bincount(self._group, np.square(coef).mean(axis=1)) / effective_dof
            self._penalties = (noise_variance / (variance + 1e-30)).clip(*_PENALTY_RANGE)

    def fit_folds(self, y: np.ndarray, weight: np.ndarray, fold: np.ndarray) -> np.ndarray:
        """Return coefficients as (columns, folds + 1): without each fold, then with all rows.

        Each solve starts from zero, because starting from the full fit would leak the fold's rows.
        """
        folds = np.arange(fold.max() + 2)
        batch_count = min(max(self._X.shape) * len(folds) // _MAX_ELEMENTS + 1, len(folds))
        solutions = []
        for excluded in np.array_split(folds, batch_count):
            weights = weight[:, None] * (fold[:, None] != excluded)
            initial_coef = np.zeros((self._X.shape[1], len(excluded)))
            solutions.append(self._solve(y[:, None], weights, initial_coef))
        return np.hstack(solutions)

    def _solve(self, y: np.ndarray, weight: np.ndarray, initial_coef: np.ndarray) -> np.ndarray:
        """Fit each column of ``y`` with the matching column of ``weight``, by preconditioned CG."""
        weight = weight.astype(np.float32)
        penalty = self._penalties[self._group, None].astype(np.float32)
        moments = self._transposed @ (weight * y.astype(np.float32))
        preconditioner = 1 / (self._transposed_squares @ weight + penalty)

        def multiply_hessian(vectors: np.ndarray) -> np.ndarray:
            return self._transposed @ (weight * (self._X @ vectors)) + penalty * vectors

        coef = initial_coef.astype(np.float32)
        residual = moments - multiply_hessian(coef) if coef.any() else moments.copy()
        direction = residual * preconditioner
        norm = _dot_columns(residual, direction)
        max_norm = _TOLERANCE**2 * _dot_columns(moments, moments * preconditioner)
        for _ in range(_MAX_ITERATIONS):
            if (norm <= max_norm).all():
                break
            curvature = multiply_hessian(direction)
            step = norm / (_dot_columns(direction, curvature) + 1e-30)
            coef += step * direction
            residual -= step * curvature
            preconditioned = residual * preconditioner
            previous_norm = norm
            norm = _dot_columns(residual, preconditioned)
            direction = preconditioned + norm / (previous_norm + 1e-30) * direction
        return coef


def _dot_columns(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


# From almost no penalty to what rare events such as insurance claims need, whose noise variance
# can be a million times that of an effect.
PENALTIES = np.logspace(-5, 6, 23)


@dataclass(frozen=True)
class RidgeFit:
    coef: np.ndarray
    intercept: float
    penalty: float
    left_out: np.ndarray  # Each row's prediction by a fit without it, or without its fold.


class RidgeProblem:
    """Dense ridge regression, for all penalties from one eigendecomposition of weighted ``X``."""

    def __init__(self, X: np.ndarray, weight: np.ndarray) -> None:
        self._weight = weight / weight.mean()
        self._mean = self._weight @ X / len(X)
        centered = X - self._mean
        weighted = centered * np.sqrt(self._weight)[:, None]
        if X.shape[0] >= X.shape[1]:
            eigenvalues, axes = np.linalg.eigh(weighted.T @ weighted)
        else:
            eigenvalues, left_vectors = np.linalg.eigh(weighted @ weighted.T)
            axes = weighted.T @ left_vectors / np.sqrt(np.maximum(eigenvalues, 1e-12))
        is_kept = eigenvalues > max(1e-12, 1e-13 * eigenvalues.max(initial=0))
        self._axes = axes[:, is_kept]
        self._eigenvalues = eigenvalues[is_kept]
        self._scores = centered @ self._axes

    def fit(self, y: np.ndarray, fold: np.ndarray | None = None) -> RidgeFit:
        """Select the penalty by leave-one-out error, or by ``fold`` if rows are dependent."""
        mean = self._weight @ y / len(y)
        shrinkage = 1 / (self._eigenvalues[:, None] + PENALTIES)
        coefs = shrinkage * ((self._weight * (y - mean)) @ self._scores)[:, None]
        errors = (y - mean)[:, None] - self._scores @ coefs
        if fold is None or np.ptp(fold) == 0:
            leverage = self._weight[:, None] * (np.square(self._scores) @ shrinkage + 1 / len(y))
            errors /= np.maximum(1 - leverage, 1e-12)
        else:
            for is_excluded in fold == np.unique(fold)[:, None]:
                gram, moments, center, center_y = self._exclude_rows(y, is_excluded)
                eigenvalues, axes = np.linalg.eigh(gram)
                fold_coefs = (moments @ axes)[:, None] / (eigenvalues.clip(0)[:, None] + PENALTIES)
                predicted = (self._scores[is_excluded] - center) @ axes @ fold_coefs
                errors[is_excluded] = (y[is_excluded] - center_y)[:, None] - predicted
        best_index = (self._weight @ np.square(errors)).argmin()
        coef = self._axes @ coefs[:, best_index]
        return RidgeFit(
            coef, mean - self._mean @ coef, PENALTIES[best_index], y - errors[:, best_index]
        )

    def fit_without(
        self, y: np.ndarray, penalty: float, is_excluded: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the coefficients and the intercept of a fit without the ``is_excluded`` rows."""
        gram, moments, center, center_y = self._exclude_rows(y, is_excluded & ~is_excluded.all())
        rotated = np.linalg.solve(gram + penalty * np.eye(len(gram)), moments)
        coef = self._axes @ rotated
        return coef, center_y - center @ rotated - self._mean @ coef

    def compute_t_values(self, y: np.ndarray, fit: RidgeFit) -> np.ndarray:
        """Return each coefficient divided by its standard error."""
        noise_variance = self._weight @ np.square(y - fit.left_out) / len(y)
        variances = self._eigenvalues / np.square(self._eigenvalues + fit.penalty)
        return fit.coef / np.sqrt(noise_variance * (np.square(self._axes) @ variances) + 1e-300)

    def _exclude_rows(
        self, y: np.ndarray, is_excluded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Return the centered Gram matrix, moments, mean and target mean of the other rows."""
        weight = self._weight * ~is_excluded
        excluded = self._scores[is_excluded]
        total_weight = weight.sum() + 1e-300
        center = weight @ self._scores / total_weight
        center_y = weight @ y / total_weight
        gram = np.diag(self._eigenvalues) - (excluded.T * self._weight[is_excluded]) @ excluded
        gram -= total_weight * np.outer(center, center)
        return gram, (weight * (y - center_y)) @ self._scores, center, center_y
