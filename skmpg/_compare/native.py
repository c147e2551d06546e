"""Prepare X for gradient boosting, with categorical dtypes and without sparse columns."""

from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import TruncatedSVD
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
from sklearn.utils.validation import has_fit_parameter

from skmpg._base.wrappers import flatten_steps, iter_branches, unwrap_estimator
from skmpg._preprocessing.normalization import normalize_text, to_category
from skmpg.columns import LevelEncoder, NumberReader, TextEncoder, TimeEncoder

# Of a wide sparse matrix, this many of the densest columns are kept, plus a few SVD
# components. More of either would cost memory and time for little accuracy.
_KEPT_COLUMNS = 256
_COMPONENTS = 16
# The limit of scikit-learn's histogram boosting for one categorical feature.
_MAX_CATEGORIES = 255


def supports_categories(estimator: Any) -> bool:
    """Return whether the estimator, alone or in a search, encodes categorical features itself."""
    wrappers, _, model = unwrap_estimator(estimator, is_fitted=False)
    return not any(isinstance(wrapper, Pipeline) for wrapper in wrappers) and (
        has_fit_parameter(model, "cat_features")  # CatBoost
        or has_fit_parameter(model, "categorical_feature")  # LightGBM
        or getattr(model, "enable_categorical", False)  # XGBoost
        or hasattr(model, "categorical_features")  # scikit-learn
    )


def has_column_parameters(estimator: Any) -> bool:
    """Return whether the estimator's parameters list the categorical or text columns of X."""
    model = unwrap_estimator(estimator, is_fitted=False).final
    params = model.get_params()
    selections = map(params.get, ["cat_features", "text_features", "categorical_features"])
    return any(np.ndim(columns) > 0 for columns in selections)


def make_clonable(estimator: Any) -> Any:
    """Convert CatBoost's list parameters to tuples. It copies lists, which ``clone`` rejects."""
    if not has_fit_parameter(estimator, "cat_features"):
        return estimator
    params = estimator.get_params()
    lists = {name: tuple(value) for name, value in params.items() if isinstance(value, list)}
    return type(estimator)(**params | lists)


class Densifier(TransformerMixin, BaseEstimator):
    """Make a sparse matrix dense, in bounded memory. A dense one is returned unchanged."""

    def fit(self, X: Any, y: Any = None) -> Self:
        self.svd_ = None
        if sparse.issparse(X) and X.shape[1] > _KEPT_COLUMNS:
            nonzero_counts = np.diff(X.tocsc().indptr)
            self.kept_ = np.sort(np.argsort(-nonzero_counts, kind="stable")[:_KEPT_COLUMNS])
            self.svd_ = TruncatedSVD(_COMPONENTS, random_state=0).fit(X)
        return self

    def transform(self, X: Any) -> Any:
        if self.svd_ is not None:
            return np.hstack([X.tocsr()[:, self.kept_].toarray(), self.svd_.transform(X)])
        return X.toarray() if sparse.issparse(X) else X


class NativeCategoricalRegressor(RegressorMixin, BaseEstimator):
    """Fit ``estimator`` on the output of ``columns``, with categories in place of one-hot blocks.

    The estimator thus sees the same columns as the network, and the same date and text features.
    """

    def __init__(self, columns: ColumnTransformer, estimator: Any) -> None:
        self.columns = columns
        self.estimator = estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        model = unwrap_estimator(self.estimator, is_fitted=False).final
        y = np.asarray(y)
        params: dict[str, Any] = {}
        if sample_weight is not None:
            weight = np.asarray(sample_weight)
            rows = np.flatnonzero(weight)
            X, y = take_rows(X, rows), y[rows]
            params["sample_weight"] = weight[rows]
        self.columns_ = clone(self.columns)
        for _, part, _ in self.columns_.transformers:
            if isinstance(part, TimeEncoder):
                part.set_params(sparse=False)  # Trees find single days in the elapsed time.
        blocks, categorical = self._split_features(X, self.columns_.fit_transform(X, y))
        self.densifiers_ = [Densifier().fit(block) for block in blocks]
        self.categories_ = {name: pd.Index(column.unique()) for name, column in categorical.items()}

        self.encoders_: dict[str, TargetEncoder] = {}
        if hasattr(model, "categorical_features"):
            for name in [
                k for k, categories in self.categories_.items() if len(categories) > _MAX_CATEGORIES
            ]:
                self.encoders_[name], categorical[name] = _encode_by_target(categorical[name], y)
                del self.categories_[name]
        frame = self._build_frame(blocks, categorical)
        if has_fit_parameter(model, "cat_features"):
            params["cat_features"] = list(self.categories_)
        self.estimator_ = clone(self.estimator).fit(frame, y, **params)
        return self

    def predict(self, X: Any) -> np.ndarray:
        blocks, categorical = self._split_features(X, self.columns_.transform(X))
        for name, encoder in self.encoders_.items():
            categorical[name] = np.ravel(encoder.transform(categorical[name].to_frame()))
        return self.estimator_.predict(self._build_frame(blocks, categorical))

    def _split_features(self, X: Any, transformed: Any) -> tuple[list[Any], dict[str, Any]]:
        """Return the numeric blocks, and the raw values of each categorical column."""
        frame = _as_pandas(X)
        blocks: list[Any] = []
        categorical: dict[str, Any] = {}
        if hasattr(self.columns_, "feature_names_in_") and hasattr(X, "columns"):
            frame = frame[self.columns_.feature_names_in_]
        for name, part, inputs, *_ in iter_branches(self.columns_, frame.shape[1]):
            outputs, raw = self.columns_.output_indices_[name], frame.iloc[:, inputs]
            steps = flatten_steps(part) or [None]
            if _is_one_hot(steps) or isinstance(part, TextEncoder):
                categorical |= {str(k): _to_categories(column) for k, column in raw.items()}
            if _is_one_hot(steps):
                continue
            if isinstance(steps[0], NumberReader) and _is_numeric(raw):
                blocks.append(raw.to_numpy(float, na_value=np.nan))  # Trees handle NaN.
            elif sparse.issparse(transformed):
                blocks.append(transformed.tocsc()[:, outputs])
            else:
                blocks.append(np.asarray(transformed)[:, outputs].astype(float))
        return blocks, categorical

    def _build_frame(self, blocks: list[Any], categorical: dict[str, Any]) -> pd.DataFrame:
        pairs = zip(self.densifiers_, blocks, strict=True)
        numbers = (column for densifier, block in pairs for column in densifier.transform(block).T)
        frame = {f"number {index}": column for index, column in enumerate(numbers)}
        for name, column in categorical.items():
            frame[name] = np.asarray(column)
            if (categories := self.categories_.get(name)) is not None:
                # Unseen categories come last, so the known ones keep their codes.
                frame[name] = pd.Categorical(column, categories.union(column.unique(), sort=False))
        return pd.DataFrame(frame)


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """Index the rows of any container that a pipeline accepts."""
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    if sparse.issparse(X):
        return X.tocsr()[rows]
    return nw.to_native(
        nw.from_native(X, pass_through=True, allow_series=True)[rows], pass_through=True
    )


def _to_categories(column: pd.Series) -> pd.Series:
    codes, values = pd.factorize(column, use_na_sentinel=False)
    categories = [to_category(normalize_text(value)) for value in values]
    return pd.Series(np.array(categories, object)[codes])


def _is_numeric(frame: pd.DataFrame) -> bool:
    return all(map(pd.api.types.is_numeric_dtype, frame.dtypes))


def _is_one_hot(steps: list[Any]) -> bool:
    """Return whether the steps one-hot encode raw values, and not derived ones."""
    *before, last = steps
    only_imputes = all(isinstance(step, SimpleImputer) for step in before)
    return only_imputes and isinstance(last, LevelEncoder | OneHotEncoder)


def _as_pandas(X: Any) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame):
        return X
    if isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame):
        # The conversion that polars offers needs pyarrow.
        types = {
            name: float if dtype.is_numeric() else object for name, dtype in frame.schema.items()
        }
        return pd.DataFrame(frame.to_dict(as_series=False), dtype=object).astype(types)
    return pd.DataFrame(X)


def _encode_by_target(column: pd.Series, y: np.ndarray) -> tuple[TargetEncoder, np.ndarray]:
    """Return an encoder for new rows, and the training rows as encoded by the other folds."""
    # The encoder's own folds are seeded in ways that differ between versions of scikit-learn.
    frame = column.to_frame()
    encoded = np.empty(len(y))
    encoder = TargetEncoder(target_type="continuous")
    for train, test in KFold(shuffle=True, random_state=0).split(frame):
        encoder.fit(frame.iloc[train], y[train])
        encoded[test] = np.ravel(encoder.transform(frame.iloc[test]))
    return encoder.fit(frame, y), encoded
