"""Score a model on each fold, and aggregate the folds."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics
from sklearn.base import BaseEstimator, RegressorMixin

from skmpg._base.losses import Loss
from skmpg._base.validation import check_target
from skmpg._compare.native import take_rows

# The default metrics for which lower is better. Scorers negate them.
ERROR_METRICS = ["deviance", "mae", "rmse"]
# A deviance is undefined for a prediction of zero or less, which least squares can make. Such
# a prediction counts as this fraction of the mean: costly where it is wrong, but not infinitely so.
_MIN_PREDICTION = 1e-3
_CONFIDENCE = 0.95

Scores = dict[str, float]
Folds = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class FoldScorer:
    """A scorer for ``cross_validate`` that holds the weights of one fold's test rows.

    scikit-learn passes a scorer weights only under metadata routing, which would need a request
    on each step of the user's pipeline.
    """

    scorers: dict[str, Any] | None  # None for the default metrics.
    loss: Loss
    is_per_target: bool  # Whether each of the user's scorers gets one target at a time.
    weight: np.ndarray | None

    def __call__(self, estimator: Any, X: Any, y: Any) -> Scores:
        """Return each score under the index of its target, a space and its metric."""
        return {
            f"{target_index} {metric}": score
            for target_index, scores in self._iter_target_scores(estimator, X, y)
            for metric, score in scores.items()
        }

    def _iter_target_scores(self, estimator: Any, X: Any, y: Any) -> Iterator[tuple[int, Scores]]:
        if self.scorers and not self.is_per_target:
            yield 0, _apply_scorers(self.scorers, estimator, X, y, self.weight)
            return
        y = check_target(y, "y").reshape(len(y), -1)
        weight = np.ones(len(y)) if self.weight is None else self.weight
        predicted = np.reshape(estimator.predict(X), y.shape)
        for target_index, true in enumerate(y.T):
            rows = np.flatnonzero(~np.isnan(true) & (weight > 0))
            if not len(rows):
                continue
            if self.scorers:
                model = _SingleTargetView(estimator, target_index)
                subset = take_rows(X, rows)
                subset_weight = None if self.weight is None else weight[rows]
                yield (
                    target_index,
                    _apply_scorers(self.scorers, model, subset, true[rows], subset_weight),
                )
            else:
                yield (
                    target_index,
                    self._compute_default_metrics(
                        true[rows], predicted[rows, target_index], weight[rows]
                    ),
                )

    def _compute_default_metrics(
        self, y: np.ndarray, predicted: np.ndarray, weight: np.ndarray
    ) -> Scores:
        scores = {}
        if self.loss.has_log_link:
            min_prediction = _MIN_PREDICTION * np.average(y, weights=weight)
            half_deviances = self.loss.compute(
                np, y, np.where(predicted > 0, predicted, min_prediction)
            )
            scores["deviance"] = -2 * np.average(half_deviances, weights=weight)
        return scores | {
            "mae": -metrics.mean_absolute_error(y, predicted, sample_weight=weight),
            "rmse": -metrics.root_mean_squared_error(y, predicted, sample_weight=weight),
            "r2": metrics.r2_score(y, predicted, sample_weight=weight),
        }


@dataclass
class _SingleTargetView(RegressorMixin, BaseEstimator):
    """A fitted model that predicts only one of its targets."""

    model: Any
    target_index: int

    def predict(self, X: Any) -> np.ndarray:
        return np.column_stack([self.model.predict(X)])[:, self.target_index]


def get_named_scorers(scoring: Any) -> dict[str, Any] | None:
    if scoring is None:
        return None
    if callable(scoring):
        scoring = {"score": scoring}
    elif not isinstance(scoring, Mapping):
        scoring = {name: name for name in ([scoring] if isinstance(scoring, str) else scoring)}
    if not scoring:
        raise ValueError("scoring names no metric. Pass scoring=None for the default metrics.")
    return {name: metrics.get_scorer(scorer) for name, scorer in scoring.items()}


def _apply_scorers(scorers: dict[str, Any], model: Any, X: Any, y: Any, weight: Any) -> Scores:
    def apply_scorer(scorer: Any) -> float:
        if weight is not None:
            # Only a call shows whether the metric inside a scorer accepts weights. Any other
            # TypeError is raised again below.
            with suppress(TypeError):
                return scorer(model, X, y, sample_weight=weight)
        return scorer(model, X, y)

    return {name: apply_scorer(scorer) for name, scorer in scorers.items()}


def summarize_folds(
    results: pd.DataFrame, folds: Folds, candidates: list[str], targets: list[Hashable] | None
) -> pd.DataFrame:
    """Aggregate the results of ``cross_validate`` by model, per target or on average."""
    scores = results.filter(regex="^test_")
    seconds = results["fit_time"]
    scores.columns = scores.columns.str.removeprefix("test_").str.split(" ", n=1, expand=True)
    if targets is None:
        return _summarize_scores(
            scores.T.groupby(level=1, sort=False).mean().T, seconds, folds, candidates
        )
    tables = {
        name: _summarize_scores(scores[str(target_index)], seconds, folds, candidates)
        for target_index, name in enumerate(targets)
        if str(target_index) in scores  # It is absent if no test row measured it.
    }
    table = pd.concat(tables, names=["target"])
    table.attrs["reference"] = {name: subset.attrs["reference"] for name, subset in tables.items()}
    return table


def _summarize_scores(
    scores: pd.DataFrame, seconds: pd.Series, folds: Folds, candidates: list[str]
) -> pd.DataFrame:
    table = pd.DataFrame(index=scores.index.unique("model"))
    for metric, values in scores.items():
        by_model = values.groupby("model")
        table[metric], table[f"{metric}_std"] = by_model.mean(), by_model.std()
    table["fit_time"] = seconds.groupby("model").mean()

    first = scores.iloc[:, 0].unstack("model").dropna(how="all")
    table.attrs["reference"] = reference = first[candidates].mean().idxmax()
    gains = first.sub(first[reference], axis=0)
    test_ratio = np.mean([len(test) / len(train) for train, test in folds])
    t = stats.t.ppf((1 + _CONFIDENCE) / 2, len(gains) - 1)
    margin = t * gains.std() * np.sqrt(1 / len(gains) + test_ratio)
    table["gain"] = gains.mean()
    table["gain_low"], table["gain_high"] = (table["gain"] - margin, table["gain"] + margin)
    return table
