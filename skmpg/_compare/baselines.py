"""The default baselines, for the loss of the network."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LassoCV, LinearRegression, RidgeCV, TweedieRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.utils import Tags

from skmpg._base.losses import Loss

BOOSTING = "boosting"

# Beyond this many columns, solvers that factorize the Gram matrix are too slow.
_MAX_NARROW_COLUMNS = 1000
# Cyclic coordinate descent converges very slowly on collinear columns.
_LASSO_SOLVER_PARAMS = {"selection": "random", "random_state": 0, "max_iter": 100_000}


def make_default_baselines(loss: Loss) -> dict[str, BaseEstimator]:
    baselines = {
        "mean": DummyRegressor(),
        "least_squares": LinearRegression(),
        "ridge": WidthDependentRegressor(
            RidgeCV(np.logspace(-3, 3, 13)), RidgeCV(np.logspace(-1, 3, 5), cv=_make_folds(3))
        ),
        "lasso": WidthDependentRegressor(
            LassoCV(alphas=30, tol=3e-4, cv=_make_folds(5), **_LASSO_SOLVER_PARAMS),
            LassoCV(alphas=10, tol=1e-3, cv=_make_folds(3), **_LASSO_SOLVER_PARAMS),
        ),
    }
    if loss.has_log_link:
        baselines["glm"] = TunedGLM(loss.variance_power)
    return baselines | {BOOSTING: _make_boosting(loss)}


def _make_boosting(loss: Loss) -> HistGradientBoostingRegressor:
    params: dict[str, Any] = {}
    if loss.has_log_link:
        # It has no Tweedie loss, and its Poisson loss also accepts zeros. Claims carry so little
        # signal that it overfits them unless its trees are small and it stops early.
        family = "gamma" if loss.variance_power == 2 else "poisson"
        params = {"loss": family, "max_depth": 3, "max_iter": 500, "early_stopping": True}
    elif loss.is_quantile:
        params = {"loss": "quantile", "quantile": loss.parameter if loss.parameter_name else 0.5}
    return HistGradientBoostingRegressor(random_state=0, **params)


def _make_folds(count: int) -> KFold:
    return KFold(count, shuffle=True, random_state=0)


class _SparseRegressor(RegressorMixin, BaseEstimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class WidthDependentRegressor(_SparseRegressor):
    """Fit ``narrow``, or ``wide`` if the preprocessing returns a wide sparse matrix."""

    def __init__(self, narrow: BaseEstimator, wide: BaseEstimator) -> None:
        self.narrow = narrow
        self.wide = wide

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        is_wide = sparse.issparse(X) and X.shape[1] > _MAX_NARROW_COLUMNS
        estimator = self.wide if is_wide else self.narrow
        self.estimator_ = clone(estimator).fit(X, y, sample_weight=sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self.estimator_.predict(X)


class TunedGLM(_SparseRegressor):
    """A generalized linear model with a log link, and a ridge penalty chosen on three folds."""

    def __init__(self, power: float) -> None:
        self.power = power

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        weight = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight)
        # A target of mean 1 lets one range of penalties serve any unit.
        self.scale_ = np.average(y, weights=weight)
        solver = "lbfgs" if X.shape[1] > _MAX_NARROW_COLUMNS else "newton-cholesky"
        glm = TweedieRegressor(power=self.power, link="log", solver=solver, max_iter=1000)
        search = GridSearchCV(glm, {"alpha": np.logspace(-5, 1, 7)}, cv=_make_folds(3))
        self.search_ = search.fit(X, y / self.scale_, sample_weight=weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self.scale_ * self.search_.predict(X)
