"""Small DataFrames, and helpers that return the preprocessor's outputs for them."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin

from skmpg import make_preprocessor
from skmpg.pipeline import MPGPipeline


class InputEcho(RegressorMixin, BaseEstimator):
    """A regressor that counts as fitted, and whose ``predict`` returns its input."""

    n_features_in_ = None

    def fit(self, X, y=None):
        return self

    def predict(self, X):
        return X

    def __sklearn_is_fitted__(self):
        return True


def transform_in_pipeline(preprocessor, X):
    """Return the matrix that ``MPGPipeline.predict`` passes to its regressor."""
    return MPGPipeline([("preprocess", preprocessor), ("regressor", InputEcho())]).predict(X)


def make_column(*values):
    return pd.DataFrame({"a": list(values)})


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def encode_frame(X, X_test=None, y=None, **options):
    """Fit a preprocessor on ``X``, and return its dense output for ``X_test``, or else ``X``."""
    preprocessor = make_preprocessor(**options).fit(X, y)
    return to_dense(preprocessor.transform(X if X_test is None else X_test))


def get_outputs(X, X_test=None, y=None, **options):
    """Like ``encode_frame``, but unscaled and as a DataFrame, without the step's name prefix."""
    preprocessor = make_preprocessor(**options).set_params(numeric__scaler="passthrough").fit(X, y)
    result = preprocessor.transform(X if X_test is None else X_test)
    names = [name.partition("__")[2] for name in preprocessor.get_feature_names_out()]
    return pd.DataFrame(to_dense(result), columns=names)


def get_column_types(X, **options):
    transformers = make_preprocessor(**options).fit(X).transformers_
    type_by_index = {index: name for name, _, indices in transformers for index in indices}
    return [type_by_index[index] for index in range(X.shape[1])]


def make_mixed_frame(row_count=600, seed=0):
    """Return a DataFrame with every column type, and a target that depends on all columns."""
    rng = np.random.default_rng(seed)
    size = rng.uniform(1, 9, row_count).round(2)
    shop = rng.integers(250, size=row_count)
    hours = pd.to_timedelta(rng.integers(9000, size=row_count), unit="h")
    timestamps = pd.Timestamp("2023-01-01") + hours
    wood = rng.choice(["oak", "pine", "teak"], row_count)
    X = pd.DataFrame(
        {
            "size": [f"{value} kg" for value in size],
            "when": timestamps.strftime("%d/%m/%Y %H:%M"),
            "shop": [f"s{code}" for code in shop],
            "title": [f"{word} table {rng.integers(99)}" for word in wood],
            "new": rng.random(row_count) < 0.5,
        }
    )
    y = size + 3 * (timestamps.day_of_week > 4) + 4 * (wood == "teak") + shop % 2 + X["new"]
    return X, y
