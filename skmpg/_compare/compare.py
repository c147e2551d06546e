"""Cross-validate the network beside simpler models."""

from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GroupKFold, KFold, check_cv, cross_validate
from sklearn.utils.parallel import Parallel, delayed

from skmpg._base.losses import Loss, SquaredError
from skmpg._base.validation import check_target, check_weight
from skmpg._base.wrappers import get_target_names, unwrap_estimator
from skmpg._compare import pipelines
from skmpg._compare.baselines import BOOSTING, make_default_baselines
from skmpg._compare.scores import (
    ERROR_METRICS,
    Folds,
    FoldScorer,
    get_named_scorers,
    summarize_folds,
)
from skmpg._preprocessing.records import convert_records
from skmpg.regressor import KerasMPGRegressor

NETWORK_NAME = "network"


def compare_baselines(
    X: Any,
    y: ArrayLike,
    model: BaseEstimator | None = None,
    *,
    baselines: Mapping[str, BaseEstimator] | Iterable[BaseEstimator] | None = None,
    reference: str | None = None,
    cv: Any = 5,
    scoring: Any = None,
    per_target: bool = False,
    groups: ArrayLike | None = None,
    params: Mapping[str, Any] | None = None,
    n_jobs: int | None = None,
    random_state: int | np.random.RandomState | None = None,
    verbose: int = 0,
) -> pd.DataFrame:
    """Cross-validate a network and its baselines on the same folds.

    Parameters
    ----------
    X : DataFrame or array-like of shape (n_samples, n_features)
        The features, before preprocessing.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        The target. Among several, NaN means that one was not measured in that row.
    model : estimator, default=None
        The network; ``KerasMPGRegressor()`` by default. The baselines get its target
        transform and its pipeline's preprocessing. Without a pipeline, all models get
        :func:`make_preprocessor`, or nothing if ``X`` is sparse.
    baselines : dict or list of estimators, default=None
        By default the mean, least squares, ridge, lasso and scikit-learn's histogram
        boosting, and under a log-link loss a tuned GLM of the same family. Boosted trees
        get categorical dtypes. A baseline that has a ``ColumnTransformer`` of its own,
        or lists its categorical columns, gets ``X`` as it is.
    reference : str, default=None
        The baseline that ``gain`` is measured from, such as ``"boosting"``. By default
        the best of your own ``baselines``, or else the best default one but boosting.
    cv : int, splitter or iterable of folds, default=5
        An integer shuffles the rows, and splits by ``groups``.
    scoring : str, callable, list or dict, default=None
        As for ``cross_validate``, with its names and signs. By default ``mae``,
        ``rmse`` and ``r2``, with errors as positive numbers. Under a log-link loss its
        ``deviance`` comes first.
    per_target : bool, default=False
        Score each target separately, and not their average.
    groups : array-like of shape (n_samples,), default=None
        Group labels, for the folds, any search, and the network's validation split.
    params : dict, default=None
        Parameters of ``fit``, such as ``sample_weight``. A baseline gets those it accepts.
        Weights also count in each metric that takes them.
    n_jobs : int, default=None
        Folds to run at once.
    random_state : int or RandomState, default=None
        Seeds the folds and the default network.
    verbose : int, default=0
        As for ``cross_validate``.

    Returns
    -------
    DataFrame
        A row per model, ``"network"`` first. Each metric has its mean and ``_std``
        over the folds, and ``fit_time`` is the mean in seconds. ``gain`` is how much
        better the model is in the first metric than the reference. ``gain_low``
        and ``gain_high`` bound its 95% confidence interval, corrected for
        overlapping training sets (Nadeau and Bengio, 2003). ``attrs["reference"]``
        names the reference. With ``per_target``, ``result.loc[name]`` is such a table for
        one target, by its name in ``y`` or else its position, and the references are a dict.
    """
    target = check_target(y, "y")
    params = params or {}
    names = get_target_names(target[0].size, y=y) if per_target else None
    if target.shape[1:] == (1,):
        y = target = target.ravel()
    X = convert_records(X)
    if model is None:
        model = KerasMPGRegressor(random_state=random_state)
    model = pipelines.add_default_preprocessing(model, X)
    models = _make_models(model, baselines, target, params, groups)
    candidates = _get_reference_candidates(
        list(models)[1:], reference, are_default=baselines is None
    )
    folds = _make_folds(cv, X, y, groups, random_state)
    weight = pipelines.get_regressor_params(params, model).get("sample_weight")
    if weight is not None:
        weight = check_weight(weight, len(target), "sample_weight")
    is_per_target = per_target or np.isnan(target).any()
    scorer = partial(
        FoldScorer, get_named_scorers(scoring), _get_scoring_loss(model, target), is_per_target
    )

    results = {}
    for name, (estimator, fit_params) in models.items():
        with config_context(enable_metadata_routing=pipelines.uses_routing(estimator)):
            fold_results = Parallel(n_jobs, verbose=verbose)(
                delayed(cross_validate)(
                    estimator,
                    X,
                    y,
                    cv=[(train, test)],
                    scoring=scorer(None if weight is None else weight[test]),
                    params=fit_params,
                    verbose=verbose,
                    error_score="raise",
                )
                for train, test in folds
            )
        results[name] = pd.concat(map(pd.DataFrame, fold_results), ignore_index=True)
    table = summarize_folds(pd.concat(results, names=["model", "fold"]), folds, candidates, names)
    if scoring is None:
        table[table.columns.intersection(ERROR_METRICS)] *= -1
    return table


def _make_models(
    model: Any, baselines: Any, y: np.ndarray, params: Mapping[str, Any], groups: Any
) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return each complete estimator, with its fit parameters."""
    named = (
        make_default_baselines(_get_loss(model))
        if baselines is None
        else _name_baselines(baselines)
    )
    network = pipelines.set_grouped_searches(model, groups)
    models = {NETWORK_NAME: (network, pipelines.make_fit_params(network, params, groups, network))}
    for name, baseline in named.items():
        estimator = pipelines.prepend_model_steps(model, baseline)
        estimator = pipelines.set_grouped_searches(estimator, groups)
        # The wrappers below pass the fit parameters on unchanged.
        fit_params = pipelines.make_fit_params(estimator, params, groups, network)
        rejects_nan = np.isnan(y).any() and _find_regressor(estimator) is None
        if rejects_nan or (baselines is None and y.ndim > 1):
            estimator = pipelines.wrap_per_target(estimator)
        models[name] = pipelines.wrap_in_target_transforms(model, estimator), fit_params
    return models


def _find_regressor(model: Any) -> KerasMPGRegressor | None:
    regressor = unwrap_estimator(model, is_fitted=False).final
    return regressor if isinstance(regressor, KerasMPGRegressor) else None


def _get_loss(model: Any) -> Loss:
    regressor = _find_regressor(model)
    return SquaredError() if regressor is None else regressor._check_settings().loss


def _get_scoring_loss(model: Any, y: np.ndarray) -> Loss:
    """Return the model's loss, unless it is only defined for the transformed target."""
    loss = _get_loss(model)
    try:
        loss.check_targets(y[~np.isnan(y)])
    except ValueError:
        if not pipelines.get_wrappers(model, TransformedTargetRegressor):
            raise
        return SquaredError()
    return loss


def _name_baselines(baselines: Any) -> dict[str, BaseEstimator]:
    if hasattr(baselines, "fit"):
        baselines = [baselines]
    items = baselines.items() if isinstance(baselines, Mapping) else baselines
    pairs = [v if isinstance(v, tuple) else (type(v).__name__, v) for v in items]
    named: dict[str, BaseEstimator] = dict(pairs)
    if not named or NETWORK_NAME in named or len(named) < len(pairs):
        raise ValueError(
            f"baselines needs one or more estimators with distinct names other than "
            f"{NETWORK_NAME!r}; got {[name for name, _ in pairs]}. Name them in a dict."
        )
    return named


def _get_reference_candidates(
    names: list[str], reference: str | None, *, are_default: bool
) -> list[str]:
    """Return the baselines of which the best becomes the reference."""
    if reference is None:
        return [name for name in names if not (are_default and name == BOOSTING)]
    if reference not in names:
        raise ValueError(f"reference must be one of the baselines {names}; got {reference!r}.")
    return [reference]


def _make_folds(cv: Any, X: Any, y: Any, groups: Any, random_state: Any) -> Folds:
    if isinstance(cv, Integral):
        # With None, the splitter would draw from NumPy's global generator.
        seed = np.random.RandomState() if random_state is None else random_state
        splitter = KFold if groups is None else GroupKFold
        cv = splitter(cv, shuffle=True, random_state=seed)
    folds = list(check_cv(cv).split(X, y, groups))
    if len(folds) < 2:
        raise ValueError(f"cv must give at least 2 folds to compare; got {len(folds)}.")
    return folds
