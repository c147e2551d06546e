"""The built-in losses. Each is one class, so that no other module branches on a loss name."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

Array = Any  # A NumPy array or a Keras tensor.

# Added inside a logarithm, so that a target of zero has a finite loss in float32.
_EPSILON = 1e-30


@dataclass(frozen=True)
class Loss:
    """An element-wise loss, for an array namespace ``xp`` such as NumPy or ``keras.ops``.

    ``parameter`` is the value of the estimator parameter named by ``parameter_name``. In the
    compiled training function it is a tensor, so that a search over it compiles once.
    """

    parameter: Any = 0.0

    name: ClassVar[str]
    parameter_name: ClassVar[str | None] = None
    keras_name: ClassVar[str | None] = None  # The Keras loss with the same gradient.
    has_log_link: ClassVar[bool] = False  # Whether the model predicts the target's logarithm.
    is_quantile: ClassVar[bool] = False  # Whether the loss is minimized by a quantile.
    # Whether the gradient is bounded, which limits the influence of outliers. Least squares
    # estimates the mean, so the linear model is then shifted by its residuals' best constant.
    is_robust: ClassVar[bool] = False

    @property
    def variance_power(self) -> Any:
        """The ``power`` of the generalized linear model that matches this loss."""
        return 0

    @property
    def degree(self) -> float:
        """The degree of homogeneity: scaling y and the prediction by c scales it by c**degree."""
        return 1

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        raise NotImplementedError

    def to_mean(self, linked: np.ndarray) -> np.ndarray:
        """Apply the inverse link to the summed outputs of the networks and the linear model."""
        return np.exp(linked) if self.has_log_link else linked

    def invert_link(self, xp: Any, linked: Array) -> Array:
        """Like ``to_mean``, but in any array namespace and clipped to prevent overflow."""
        return xp.exp(xp.clip(linked, -30.0, 30.0)) if self.has_log_link else linked

    @property
    def is_quadratic(self) -> bool:
        return not self.is_quantile

    def check_targets(self, y: np.ndarray) -> None:
        """Raise ValueError if ``y`` is outside the domain of the loss."""

    def compute_best_constant(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the constant prediction that minimizes the loss for each column of ``y``."""
        return weight @ y / weight.sum()


class SquaredError(Loss):
    name = "squared_error"
    keras_name = "mean_squared_error"
    degree = 2

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        return xp.square(y - prediction)


class Auto(SquaredError):
    """A placeholder until a fit selects either squared error or ``MULTIPLICATIVE``."""


class AbsoluteError(Loss):
    name = "absolute_error"
    keras_name = "mean_absolute_error"
    is_quantile = True
    is_robust = True

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        return xp.abs(y - prediction)

    def compute_best_constant(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return Quantile(0.5).compute_best_constant(y, weight)


class Huber(Loss):
    name = "huber"
    degree = 2
    is_robust = True

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        absolute_error = xp.abs(y - prediction)
        clipped_error = xp.minimum(absolute_error, 1.0)
        return clipped_error * (absolute_error - clipped_error / 2)

    def compute_best_constant(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        # Iteratively reweighted least squares: residuals above the threshold of 1 weigh less.
        constant = AbsoluteError().compute_best_constant(y, weight)
        for _ in range(20):
            robust_weight = weight[:, None] / np.maximum(np.abs(y - constant), 1)
            constant = (robust_weight * y).sum(axis=0) / robust_weight.sum(axis=0)
        return constant


class Quantile(Loss):
    name = "quantile"
    parameter_name = "quantile"
    is_quantile = True
    is_robust = True

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        error = y - prediction
        return xp.maximum(self.parameter * error, (self.parameter - 1) * error)

    def compute_best_constant(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.quantile(y, self.parameter, axis=0, weights=weight, method="inverted_cdf")


class Tweedie(Loss):
    """Half the deviance for a target whose variance is proportional to mean**power, 1 < power < 2.

    Unlike the negative log-likelihood, a deviance scales with the target and is never negative.
    """

    name = "tweedie"
    has_log_link = True
    parameter_name: ClassVar[str | None] = "tweedie_power"

    @property
    def variance_power(self) -> Any:
        return self.parameter

    @property
    def degree(self) -> float:
        return 2 - self.variance_power

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        one_minus_p = 1 - self.parameter
        two_minus_p = 2 - self.parameter
        mean = prediction + _EPSILON
        mean_power = xp.power(mean, one_minus_p)
        return (
            xp.power(y, two_minus_p) / (one_minus_p * two_minus_p)
            - y * mean_power / one_minus_p
            + mean * mean_power / two_minus_p
        )

    def check_targets(self, y: np.ndarray) -> None:
        if negative_count := (y < 0).sum():
            raise ValueError(
                f"loss={self.name!r} needs y >= 0, but y has {negative_count} negative values. "
                "Use another loss."
            )


class Poisson(Tweedie):
    name = "poisson"
    parameter_name = None
    keras_name = "poisson"
    variance_power = 1

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        return y * (xp.log(y + _EPSILON) - xp.log(prediction + _EPSILON)) - y + prediction


class Gamma(Tweedie):
    name = "gamma"
    parameter_name = None
    variance_power = 2

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        mean = prediction + _EPSILON
        return xp.log(mean) - xp.log(y + _EPSILON) + y / mean - 1

    def check_targets(self, y: np.ndarray) -> None:
        if non_positive_count := (y <= 0).sum():
            raise ValueError(
                f"loss='gamma' needs y > 0, but y has {non_positive_count} values <= 0. "
                "Drop those rows, or use loss='tweedie', which allows zeros."
            )


class SquaredOrTweedie(Loss):
    """Squared error if ``parameter`` is 0, or else the Tweedie deviance, selected at run time."""

    @property
    def variance_power(self) -> Any:
        return self.parameter

    def invert_link(self, xp: Any, linked: Array) -> Array:
        return xp.where(self.parameter > 0, xp.exp(xp.clip(linked, -30.0, 30.0)), linked)

    def compute(self, xp: Any, y: Array, prediction: Array) -> Array:
        # The branch that is not taken must still have a finite gradient.
        has_log_link = self.parameter > 0
        tweedie = Tweedie(xp.where(has_log_link, self.parameter, 1.5))
        deviance = tweedie.compute(xp, xp.abs(y), xp.where(has_log_link, prediction, 1.0))
        return xp.where(has_log_link, 2 * deviance, SquaredError().compute(xp, y, prediction))


# The loss that ``loss="auto"`` selects for multiplicative effects. A higher power would weight
# small targets as much as large ones, and so increase the squared error that users score by.
MULTIPLICATIVE = Tweedie(1.5)

LOSSES: dict[str, type[Loss]] = {
    loss.name: loss
    for loss in (SquaredError, AbsoluteError, Huber, Quantile, Poisson, Gamma, Tweedie)
}
LOSSES |= {
    "auto": Auto,
    "mse": SquaredError,
    "mean_squared_error": SquaredError,
    "mae": AbsoluteError,
    "mean_absolute_error": AbsoluteError,
}
