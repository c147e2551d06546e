"""The types that skops must trust to load a serialized pipeline."""

import numpy as np
from sklearn import model_selection

from skmpg import columns
from skmpg._base.routing import REQUEST_TYPES
from skmpg.pipeline import MPGPipeline
from skmpg.regressor import KerasMPGRegressor


def trusted_types() -> list[str]:
    """Return the types that skops, or MLflow through it, must trust to load a pipeline.

    They are the regressor, the pipeline, the column transformers, NumPy's ``dtype``, and
    scikit-learn's splitters and metadata requests. The list does not depend on the file being
    loaded, and trusting it executes no code from that file. It does not include user-defined build
    functions or callbacks.

    Returns
    -------
    list of str
        For ``trusted`` in ``skops.io.load``, or ``skops_trusted_types`` in
        ``mlflow.sklearn.log_model``.

    Examples
    --------
    >>> "skmpg.regressor.KerasMPGRegressor" in trusted_types()
    True
    """
    transformers = [getattr(columns, name) for name in columns.__all__]
    classes = (item for item in vars(model_selection).values() if isinstance(item, type))
    splitters = [cls for cls in classes if hasattr(cls, "get_n_splits")]
    types = [KerasMPGRegressor, MPGPipeline, *transformers, np.dtype, *splitters, *REQUEST_TYPES]
    return [f"{cls.__module__}.{cls.__name__}" for cls in types]
