"""Record the learning curves, show them, and detect divergence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np

from skmpg._model.state import History

KEYS = ("loss", "mae", "mse", "val_loss", "val_mae", "val_mse")

# Multiples of the error before training.
_DIVERGENCE_FACTOR = 1e3  # A larger error ends the fit.
_SPIKE_FACTOR = 10  # After a larger error, the kept epoch must be better than a constant.


class DivergenceError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "Training diverged: the loss increased instead of decreasing. Lower the "
            "learning rate (learning_rate, or that of a user model's optimizer), "
            "and keep rescale=True unless the data is already near unit scale."
        )


class HistoryRecorder:
    """``units`` converts scaled metrics to the target's units, as (3, targets).

    The two reference values are mean absolute errors: before training, and of a constant.
    """

    def __init__(
        self, units: np.ndarray, first_epoch: int, initial_error: float, constant_error: float
    ) -> None:
        self.history: History = {}
        self.first_epoch = first_epoch
        self._units = units
        self._errors: list[float] = []
        self._initial_error = max(initial_error, 1e-3)
        self._constant_error = constant_error

    def __len__(self) -> int:
        return len(self._errors)

    def append(self, metrics: np.ndarray) -> None:
        error = metrics[0, 1].mean()
        is_finite = np.isfinite(metrics[0, 0]).all()
        if not (is_finite and error < _DIVERGENCE_FACTOR * self._initial_error):
            raise DivergenceError
        self._errors.append(error)
        for key, value in zip(KEYS, (metrics * self._units).mean(axis=-1).flat, strict=False):
            self.history.setdefault(key, []).append(float(value))

    def append_logged(self, logs: dict[str, Any]) -> None:
        """Keep the numbers that callbacks added to the last epoch's logs, as Keras does."""
        numbers = {key: float(value) for key, value in logs.items() if isinstance(value, Real)}
        for key in self.history | numbers:
            curve = self.history.setdefault(key, [np.nan] * (len(self) - 1))
            if len(curve) < len(self):
                curve.append(numbers.get(key, np.nan))

    def get_logs(self) -> dict[str, float]:
        return {key: self.history[key][-1] for key in KEYS if key in self.history}

    def check_recovered(self, kept_epoch: int) -> None:
        """Raise if the error spiked, and the kept epoch's is no better than a constant's."""
        has_spiked = max(self._errors, default=0) > _SPIKE_FACTOR * self._initial_error
        index = kept_epoch - self.first_epoch
        if has_spiked and index >= 0 and self._errors[index] > 0.95 * self._constant_error:
            raise DivergenceError


def concatenate_histories(previous: History, new: History) -> History:
    """Append one fit's curves to another's, with NaN where only one has a curve."""

    def get_curve(history: History, key: str) -> list[float]:
        return history.get(key) or [np.nan] * len(history.get("loss", ()))

    return {key: get_curve(previous, key) + get_curve(new, key) for key in previous | new}


@contextmanager
def show_progress(
    verbose: int, epochs: int, recorder: HistoryRecorder
) -> Iterator[Callable[[], None]]:
    """Yield a function that shows the last epoch."""

    def format_logs(suffix: str = "") -> str:
        logs = recorder.get_logs()
        return ", ".join(f"{key}={logs[key]:.4g}" for key in logs if key.endswith(suffix))

    def print_epoch() -> None:
        if verbose:
            print(f"epoch {len(recorder)}/{epochs}: {format_logs()}", flush=True)

    def advance_bar() -> None:
        bar.set_postfix_str(format_logs("loss"), refresh=False)
        bar.update()

    if verbose != 1:
        yield print_epoch
        return
    from tqdm.auto import tqdm

    with tqdm(total=epochs, unit="epoch") as bar:
        yield advance_bar
        bar.total = bar.n  # After early stopping, the bar shows 100%.
