"""The estimator. Pickles refer to it by this module path, so it must stay here."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted

from skmpg._backend import load_backend
from skmpg._base.callbacks import copy_callbacks
from skmpg._base.losses import LOSSES
from skmpg._base.monotonic import check_monotonic_cst
from skmpg._base.parameters import Settings, check_settings
from skmpg._base.routing import detach_metadata_requests
from skmpg._base.row_warnings import get_missing_values
from skmpg._base.schema import Preprocessing
from skmpg._base.threads import limit_blas_threads
from skmpg._base.validation import (
    TrainingData,
    check_groups,
    check_predict_input,
    check_training_data,
    check_weight,
)
from skmpg._base.validation_set import append_validation_set
from skmpg._fit.fit import fit
from skmpg._fit.quality import compute_r2
from skmpg._fit.sklearn_callbacks import CallbackReportingMixin
from skmpg._fit.warm_start import add_new_categories, resolve_settings
from skmpg._intervals.prediction import compute_extra_std, predict_std
from skmpg._model.drift import warn_of_drift
from skmpg._model.importance import compute_importances
from skmpg._model.state import FitState
from skmpg._preprocessing.records import convert_records
from skmpg._serialization.estimator import read_estimator, write_estimator

if TYPE_CHECKING:
    import keras

__all__ = ["KerasMPGRegressor"]


class KerasMPGRegressor(CallbackReportingMixin, RegressorMixin, BaseEstimator):
    """Dense Keras networks with a built-in validation split and early stopping.

    The training steps run in a compiled TensorFlow function. Prediction runs in NumPy, so
    a fitted estimator without ``model`` or ``callbacks`` unpickles and predicts without
    TensorFlow.

    Parameters
    ----------
    hidden_layer_sizes : sequence of int or "auto", default="auto"
        The number of units in each hidden layer.
        ``"auto"`` uses a deeper network on large datasets. ``()`` with
        ``embedding_size=0`` is a linear model.
    activation : str or sequence of str, default="auto"
        The name of an element-wise Keras activation, or one name per hidden layer.
        ``"linear"`` is allowed. ``"auto"`` is ``"hard_silu"``, or ``"softplus"`` if
        ``monotonic_cst`` constrains an input.
    dropout : float, default=0.0
        The dropout rate after each hidden layer.
        Try 0.1 on noisy data with many features.
    embedding_size : int or "auto", default="auto"
        The number of bins in the piecewise-linear encoding of each numeric feature.
        More bins can fit sharper changes, and ``"auto"`` uses more on large datasets.
        0 disables the encoding, and also target encoding, feature screening, the quantile
        outputs and the linear model, which leaves plain dense layers.
    n_networks : int or "auto", default="auto"
        The number of networks in the ensemble, whose outputs are averaged.
        ``validation_split`` determines the rows that each one holds out. ``"auto"`` uses
        more networks on small datasets than on large ones.
    loss : str, default="auto"
        The loss to minimize, which determines the statistic that is predicted.

        - ``"auto"``: the mean, by squared error or, if a comparison of linear models shows
          multiplicative effects, by ``"tweedie"``. ``loss_`` reports the choice.
        - ``"squared_error"`` or ``"mse"``: the mean.
        - ``"absolute_error"`` or ``"mae"``: the median.
        - ``"huber"``: quadratic for residuals of up to one standard deviation of the
          target (or up to 1 with ``rescale=False``), and linear beyond.
        - ``"quantile"``: the quantile given by ``quantile``.
        - ``"poisson"``, ``"gamma"`` and ``"tweedie"``: the mean, with a log link. They suit
          counts and rates, positive amounts, and amounts that are often zero, respectively.
    quantile : float, default=0.5
        The quantile level to predict, in (0, 1).
        Only used when ``loss="quantile"``.
    tweedie_power : float, default=1.5
        The variance power of the Tweedie loss, between 1 (Poisson) and 2 (gamma).
        Only used when ``loss="tweedie"``.
    monotonic_cst : array-like of int or dict, default=None
        The monotonic constraint on each feature: 1 increasing, -1 decreasing, 0 none.
        A dict maps feature names to constraints. Inside ``make_mpg_pipeline``, its keys
        are the column names before preprocessing. The constraints are not strict. They
        hold for every row, also outside the training range and in ``model_``.
    optimizer : {"auto", "adam", "rmsprop", "sgd"}, default="auto"
        The optimizer that trains the networks.
        The named optimizers use Keras's update rules and Glorot initialization. ``"auto"``
        has a learning rate schedule with warm-up, per-layer learning rates and weight
        decay, and its own initialization. It is Adam, with Muon for narrow hidden layers
        on large datasets.
    learning_rate : float, default=0.007
        The base learning rate of the optimizer.
        Tune it first, between 0.002 and 0.02. Keras's default is 0.001.
    weight_decay : float, default=0.0
        The decoupled weight decay, as in Keras.
        Try 0.1 on noisy data with many features. With ``optimizer="auto"`` it applies to
        kernels only, in addition to that optimizer's own decay.
    weight_averaging : float or "auto", default="auto"
        The per-step decay of the exponential moving average of the weights.
        The averaged weights are the ones that are validated and kept. The decay is lower
        early in training, and 0 disables averaging. ``"auto"`` is 0.997, or 0 if ``model``
        is set.
    batch_size : int or "auto", default="auto"
        The number of rows in each gradient step.
        ``"auto"`` is larger on large datasets, and is 32 if ``model`` is set.
    epochs : int, default=1000
        The maximum number of epochs in one call of ``fit``.
        An epoch is one pass over the training rows. With ``optimizer="auto"``, rows are
        repeated to fill its batches, so it can be several passes over a small dataset.
    validation_split : float, splitter or "auto", default="auto"
        The fraction of rows that each network holds out, or a scikit-learn splitter.
        A fraction is drawn at random and keeps each of the ``groups`` together. 0 holds out
        no rows. ``"auto"`` is about 0.1, and less on large datasets. If a splitter's folds
        partition the rows, the networks take them in rotation; otherwise all use its last
        split. If that split holds out the latest rows, as ``TimeSeriesSplit`` does, the
        model is then refitted with those rows included. Only used when ``X_val`` is not
        given.
    early_stopping : bool, default=True
        Whether to stop when the validation loss stops improving, and keep the best epoch.
        Without held-out rows, the training loss is monitored. If False, all epochs run,
        the last one is kept, and the networks are not blended with the linear model.
    patience : int or "auto", default="auto"
        The number of epochs without improvement after which training stops.
        ``"auto"`` is larger if an epoch has few steps, and increases during a long fit.
        Only used when ``early_stopping=True``.
    min_delta : float, default=0.004
        The minimum relative decrease of the loss that counts as an improvement.
        Only used when ``early_stopping=True``.
    rescale : bool or "target", default=True
        Whether to standardize the features and the target inside the estimator.
        With True, a preceding scaler seldom has much effect. ``"target"`` scales only the
        target, which is the setting for comparing scalers. False scales neither.
    model : scikeras KerasRegressor or callable, default=None
        A user-defined network, or a scikeras-style function that builds one.
        It defines the architecture, loss and optimizer, so those parameters of this
        estimator must keep their defaults.
    callbacks : list of keras.callbacks.Callback, default=None
        Keras callbacks that use only train-level and epoch-level hooks.
        Each fit runs copies of them. The copies share external objects, such as an Optuna
        trial, with the originals.
    warm_start : bool, default=False
        Whether ``fit`` resumes from the fitted weights, scaling and optimizer state.
        The optimizer state is only kept by a fit that itself had ``warm_start=True``, or by
        ``partial_fit``.
    verbose : int, default=0
        The verbosity: 0 is silent, 1 shows a progress bar, 2 prints a line per epoch.
    random_state : int, RandomState or Generator, default=None
        The seed of the validation split, the initial weights, shuffling and dropout.
        A warm start reuses the seed of the previous fit. NumPy's global generator is never
        used.

    Attributes
    ----------
    history_ : dict of list of float
        The ``loss``, ``mae`` and ``mse`` of each epoch.
        If rows were held out, it also has ``val_loss``, ``val_mae`` and ``val_mse``. The
        values are on the scale of the target, averaged over the networks and targets, and
        measured before blending. The loss is the mean pinball loss of the quantile outputs
        or, with ``embedding_size=0`` or ``model``, the training objective. Early stopping
        monitors ``val_loss``, or else ``loss``. Numbers that ``callbacks`` add to the logs
        are included.
    n_iter_ : int
        The number of epochs in ``history_``, including those before a warm start.
    best_epoch_ : int
        The index in ``history_`` of the epoch whose weights were kept.
        After a temporal split, it instead determines the length of the refit.
    loss_ : str
        The name of the loss that was minimized, with ``"auto"`` resolved.
    oob_score_ : float
        The weighted R² on held-out rows, each predicted by networks that held it out.
        After a temporal split, it is measured before the refit. It is NaN without held-out
        rows, after a warm start that may have trained on them before, and for a model saved
        by skmpg 0.3 or earlier.
    validation_indices_ : list of ndarray
        For each network, the indices of the rows of ``X`` that it held out in the last fit.
        A row can be held out by no network, by one or by several. With a fraction, the
        networks take disjoint sets until the rows run out, and later sets overlap earlier
        ones. Networks that validate on whole categories, to predict unseen ones, overlap
        the others. With fewer folds than networks, several networks hold out the same rows,
        and with a single split all do. The arrays are empty with ``X_val``, with
        ``validation_split=0`` and after ``partial_fit``.
    callbacks_ : list of keras.callbacks.Callback
        The copies of ``callbacks`` that ran in the last fit. They are not pickled.
    n_features_in_ : int
        The number of features seen during ``fit``.
    feature_names_in_ : ndarray of str
        The feature names, if all column names of ``X`` were strings.
    target_names_in_ : ndarray of str
        The target names, if ``y`` was a DataFrame whose column names were strings.

    Examples
    --------
    >>> from skmpg import KerasMPGRegressor, make_mpg_pipeline
    >>> from skmpg.datasets import load_auto_mpg
    >>> X, y = load_auto_mpg(return_X_y=True)
    >>> pipe = make_mpg_pipeline(KerasMPGRegressor(random_state=0)).fit(X, y)
    >>> pipe.score(X, y) > 0.85
    True
    """

    __metadata_request__fit: ClassVar = dict.fromkeys(
        ["groups", "X_val", "y_val", "sample_weight_val"], True
    )
    __metadata_request__predict: ClassVar = {"return_std": True}
    _preprocessing: Preprocessing | None = None  # An MPGPipeline sets it for one fit.

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] | Literal["auto"] = "auto",
        *,
        activation: str | Sequence[str] = "auto",
        dropout: float = 0.0,
        embedding_size: int | Literal["auto"] = "auto",
        n_networks: int | Literal["auto"] = "auto",
        loss: str = "auto",
        quantile: float = 0.5,
        tweedie_power: float = 1.5,
        monotonic_cst: ArrayLike | dict[str, int] | None = None,
        optimizer: Literal["auto", "adam", "rmsprop", "sgd"] = "auto",
        learning_rate: float = 0.007,
        weight_decay: float = 0.0,
        weight_averaging: float | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        epochs: int = 1000,
        validation_split: Any = "auto",
        early_stopping: bool = True,
        patience: int | Literal["auto"] = "auto",
        min_delta: float = 0.004,
        rescale: bool | Literal["target"] = True,
        model: Any = None,
        callbacks: Sequence["keras.callbacks.Callback"] | None = None,
        warm_start: bool = False,
        verbose: int = 0,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.dropout = dropout
        self.embedding_size = embedding_size
        self.n_networks = n_networks
        self.loss = loss
        self.quantile = quantile
        self.tweedie_power = tweedie_power
        self.monotonic_cst = monotonic_cst
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.weight_averaging = weight_averaging
        self.batch_size = batch_size
        self.epochs = epochs
        self.validation_split = validation_split
        self.early_stopping = early_stopping
        self.patience = patience
        self.min_delta = min_delta
        self.rescale = rescale
        self.model = model
        self.callbacks = callbacks
        self.warm_start = warm_start
        self.verbose = verbose
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Train the networks. If this raises, the estimator keeps its previous state.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training features, which must be finite numbers.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. With several targets, NaN marks a missing value.
        sample_weight : array-like of shape (n_samples,), default=None
            The relative weight of each row. A row with weight zero has no influence.
        groups : array-like of shape (n_samples,), default=None
            Group labels. The validation split keeps the rows of a group together.
        X_val, y_val, sample_weight_val : array-like, default=None
            A validation set that replaces ``validation_split``.
            It must be preprocessed like ``X`` and ``y``. A pipeline from
            ``make_mpg_pipeline`` preprocesses ``X_val`` automatically.

        Returns
        -------
        self
        """
        settings = self._check_settings()
        previous = self._fitted if self._is_warm_start() else None
        preprocessing = self.__dict__.pop("_preprocessing", None)
        X = convert_records(X)
        # In a warm start, a pipeline may have added inputs for new categories.
        may_add_inputs = bool(previous and previous.columns and preprocessing)
        with self._restore_on_error():
            reset = may_add_inputs or not previous
            data = check_training_data(self, X, y, sample_weight, reset=reset)
            input_count = data.X.shape[1]
            columns = preprocessing.describe(input_count) if preprocessing else ()
            data = replace(data, groups=check_groups(groups, len(data.y)), columns=columns)
            if X_val is not None:
                X_val = preprocessing.transform(X_val) if preprocessing else convert_records(X_val)
            data = append_validation_set(self, data, X_val, y_val, sample_weight_val)
            if previous and may_add_inputs and input_count > previous.predictor.input_count:
                previous = add_new_categories(previous, columns, input_count)
            return self._fit_data(settings, data, previous, (X, y, sample_weight))

    def partial_fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one epoch on these rows, with none held out.

        The first call fixes the scaling and the ``"auto"`` sizes, so its rows should be
        representative. The optimizer state persists between calls, and is pickled.

        Parameters
        ----------
        X, y, sample_weight : array-like
            As for :meth:`fit`.

        Returns
        -------
        self
        """
        settings = replace(
            self._check_settings(),
            epochs=1,
            validation_split=0,
            early_stopping=False,
            warm_start=True,
            is_chunk=True,
        )
        previous = getattr(self, "_fitted", None)
        X = convert_records(X)
        with self._restore_on_error():
            data = check_training_data(self, X, y, sample_weight, reset=not previous)
            return self._fit_data(settings, data, previous, (X, y, sample_weight))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the targets in float64, processing the rows in chunks.

        Warns if a column clearly differs from the training data, as when it is in another unit.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The features, which must be finite numbers.
        return_std : bool, default=False
            Whether to also return the standard deviation of a new observation.
            It is derived from the same distribution as ``predict_interval``, and so
            requires a fit with held-out rows.

        Returns
        -------
        y_mean : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions, with as many dimensions as the ``y`` passed to ``fit``.
        y_std : ndarray of the same shape
            The standard deviations. Only returned if ``return_std`` is True.
        """
        fitted = self._get_fit_state()
        X = check_predict_input(self, convert_records(X))
        drifts = warn_of_drift(fitted, X, getattr(self, "feature_names_in_", None))
        targets = 0 if fitted.is_target_1d else slice(None)
        predicted = fitted.predictor.predict(X)[:, targets]
        if not return_std:
            return predicted
        extra_std = compute_extra_std(fitted, X, drifts, get_missing_values())
        return predicted, predict_std(fitted, X, extra_std)[:, targets]

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions, averaged over the targets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The features, which must be finite numbers.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true values. Each target is scored on the rows where it is not NaN.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row.

        Returns
        -------
        float
        """
        y = check_array(y, ensure_2d=False, ensure_all_finite="allow-nan", dtype=float)
        if not np.isnan(y).any():
            return super().score(X, y, sample_weight)
        predicted = self.predict(X)
        check_consistent_length(y, predicted)
        weight = check_weight(sample_weight, len(y), "sample_weight")
        return compute_r2(y.reshape(len(y), -1), predicted.reshape(len(y), -1), weight)

    @property
    def feature_importances_(self) -> np.ndarray:
        """The importance of each input feature. The values are non-negative and sum to 1.

        It is the change in the predictions for held-out rows when a column is permuted, weighted
        by the probability that the change increases their error. Without held-out rows, or with
        very many columns, it is the unweighted change on synthetic rows. For Shapley values of the
        columns before preprocessing, use ``plot_importance``.
        """
        fitted = self._get_fit_state()
        if "importances" not in self._transient:
            assert fitted.importance is not None
            self._transient["importances"] = compute_importances(
                fitted.predictor, fitted.importance
            )
        return self._transient["importances"].copy()

    @property
    def model_(self) -> "keras.Model":
        """A ``keras.Model`` of built-in layers that maps inputs to predictions in target units.

        It is built on first use and is a copy: changing it does not change ``predict``.
        """
        fitted = self._get_fit_state()
        if "model" not in self._transient:
            self._transient["model"] = load_backend().to_keras(fitted.predictor)
        return self._transient["model"]

    def to_scikeras(self) -> Any:
        """Return a fitted scikeras regressor that makes the same predictions.

        Returns
        -------
        scikeras.wrappers.KerasRegressor
            A wrapper of a compiled copy of ``model_``. It has ``warm_start=True``, so its
            ``fit`` resumes training in Keras's training loop, with a new optimizer.
        """
        fitted = self._get_fit_state()
        return load_backend().to_scikeras(fitted, resolve_settings(self._check_settings(), fitted))

    def _is_warm_start(self) -> bool:
        return bool(self.warm_start) and self.__sklearn_is_fitted__()

    def _can_add_categories(self) -> bool:
        """Return whether a warm start can add inputs for new categories. A user model cannot."""
        return self.model is None and bool(self._fitted.columns)

    def _check_settings(self) -> Settings:
        params = {name: getattr(self, name) for name in _DEFAULT_PARAMS}
        return check_settings(params, _DEFAULT_PARAMS)

    def _fit_data(
        self,
        settings: Settings,
        data: TrainingData,
        previous: FitState | None,
        fit_arguments: tuple[Any, ...],
    ) -> Self:
        """``fit_arguments`` is the unvalidated X, y and sample_weight, for scoring callbacks."""
        input_names = getattr(self, "feature_names_in_", None)
        self.__dict__.pop("target_names_in_", None)
        target_names = list(getattr(fit_arguments[1], "columns", ()))
        if target_names and all(isinstance(name, str) for name in target_names):
            self.target_names_in_ = np.array(target_names, object)
        columns = previous.columns if previous else data.columns
        monotonic_cst = check_monotonic_cst(
            self.monotonic_cst, settings, data.X.shape[1], input_names, columns
        )
        data = replace(data, monotonic_cst=monotonic_cst, columns=columns)
        backend = load_backend()
        callbacks = backend.check_callbacks(settings.callbacks)
        with self._report_fit(settings, *fit_arguments) as reporter:
            reporting_callbacks = [backend.make_reporting_callback(reporter)] if reporter else []
            settings = replace(settings, callbacks=callbacks + reporting_callbacks)
            with limit_blas_threads():
                self._set_fit_state(fit(settings, data, previous, backend))
            self.callbacks_ = callbacks
        return self

    def _set_fit_state(self, fitted: FitState) -> None:
        self._fitted = fitted
        self._transient: dict[str, Any] = {}
        self.history_ = fitted.history
        self.n_iter_ = len(fitted.history["loss"])
        self.best_epoch_ = fitted.best_epoch
        self.loss_ = fitted.loss_name
        self.oob_score_ = fitted.oob_score
        self.validation_indices_ = fitted.validation_indices
        self.callbacks_ = []

    def _get_fit_state(self) -> FitState:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fitted

    @contextmanager
    def _restore_on_error(self) -> Iterator[None]:
        saved_attributes = vars(self).copy()
        try:
            yield
        except BaseException:
            self.__dict__ = saved_attributes
            raise

    def __dir__(self) -> list[str]:
        # A notebook's display reads every listed attribute, and these two are expensive.
        lazy_attributes = "model_", "feature_importances_"
        return [name for name in object.__dir__(self) if name not in lazy_attributes]

    def __sklearn_clone__(self) -> Self:
        # scikit-learn would deep-copy the callbacks, including the external objects they use.
        without_callbacks = object.__new__(type(self))
        without_callbacks.__dict__ = vars(self) | {"callbacks": None}
        cloned = super(KerasMPGRegressor, without_callbacks).__sklearn_clone__()
        cloned.callbacks = copy_callbacks(self.callbacks)
        if self._preprocessing:
            cloned._preprocessing = self._preprocessing
        return cloned

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = True
        loss = LOSSES.get(str(self.loss))
        tags.target_tags.positive_only = loss is not None and loss.has_log_link
        return tags

    def __getstate__(self) -> dict[str, Any]:
        attributes = {
            name: value
            for name, value in super().__getstate__().items()
            if name not in _DERIVED_ATTRIBUTES
        }
        if not self._preprocessing:  # During a fit, it must reach the workers of a search.
            attributes.pop("_preprocessing", None)
        attributes = detach_metadata_requests(attributes, self)
        return write_estimator(attributes, attributes.pop("_fitted", None))

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, fitted = read_estimator(state, _DEFAULT_PARAMS)
        super().__setstate__(attributes)
        if fitted is not None:
            self._set_fit_state(fitted)


_DEFAULT_PARAMS = {
    name: parameter.default
    for name, parameter in inspect.signature(KerasMPGRegressor).parameters.items()
}
# Not pickled, because `_set_fit_state` restores them.
_DERIVED_ATTRIBUTES = {
    "_transient",
    "history_",
    "n_iter_",
    "best_epoch_",
    "loss_",
    "oob_score_",
    "validation_indices_",
    "callbacks_",
}
