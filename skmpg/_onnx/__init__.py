"""ONNX export. The optional ONNX packages are imported on the first call."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import onnx


def to_onnx(estimator: Any, X: Any, *, quantiles: ArrayLike | None = None) -> "onnx.ModelProto":
    """Export a fitted regressor, or a whole pipeline that takes the raw columns.

    The graph is compared with ``predict`` on ``X``, and on missing values and unseen
    categories, before it is returned. This requires the ``onnx`` extra, but not TensorFlow.

    Parameters
    ----------
    estimator : estimator
        A fitted ``KerasMPGRegressor``, alone or inside any nesting of pipeline, search
        and target transform.
    X : DataFrame, array or sparse matrix
        Rows that ``estimator.predict`` accepts. Their dtypes set the graph's input types.
    quantiles : float or array-like of shape (n_quantiles,), default=None
        Quantile levels in (0, 1). They add an output ``"quantiles"``, which equals
        ``predict_quantiles`` on rows that trigger no warning.

    Returns
    -------
    onnx.ModelProto
        For a DataFrame it has one (rows, 1) input for each column, under the column's
        name, and otherwise one input ``"X"``. Its first output holds (rows, targets) doubles.

    Raises
    ------
    ValueError
        If the graph cannot reproduce a step. The message names the column or the step.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "skl2onnx"))):
        raise ImportError(
            "to_onnx requires skmpg's 'onnx' extra: pip install onnx onnxruntime skl2onnx"
        )
    from skmpg._onnx.model import build_model

    return build_model(estimator, X, quantiles)
