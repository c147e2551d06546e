"""The two presets, and the values that the ``"auto"`` parameters resolve to in one fit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skmpg._base.parameters import Settings
from skmpg._base.validation import TrainingData
from skmpg._model.network import DenseNetwork
from skmpg._model.state import FitState

MAX_PARAMETERS = 50_000_000
MAX_BATCH_ELEMENTS = 250_000_000
DEFAULT_LEARNING_RATE = 0.007  # The presets' rates apply at this value, and scale with it.

_MAX_SMALL_ROWS = 6000  # Up to here Muon gains nothing, and more members do.
_VALIDATION_ROWS = 2000  # For each member. More would only be lost to training.
_MAX_MUON_WIDTH = 64  # Muon's step costs the cube of the width, soon more than the batch.
_MONOTONIC_ACTIVATION = "softplus"  # The most accurate of those that never decrease.


class Preset(NamedTuple):
    member_count: int
    hidden_layer_sizes: tuple[int, ...]
    bin_count: int
    batch_size: int
    uses_muon: bool
    learning_rates: dict[str, float]  # By the role of a weight.
    weight_decay: dict[str, float]
    initial_gains: dict[str, float]
    patience_steps: int
    patience_growth: float  # A fit that still improves after many steps improves slowly.
    max_extra_patience: float  # In steps.


SMALL = Preset(
    member_count=8,
    hidden_layer_sizes=(32, 32),
    bin_count=12,
    batch_size=128,
    uses_muon=False,
    learning_rates={
        "bins": 0.012,
        "direct": 0.03,
        "gate": 0.05,
        "hidden": 0.009,
        "bias": 0.014,
        "output": 0.02,
    },
    weight_decay={"bins": 0.05, "hidden": 0.12},
    initial_gains={"bins": 0.6, "direct": 2.4, "hidden": 0.9},
    patience_steps=50,
    patience_growth=0.4,
    max_extra_patience=100,
)
LARGE = Preset(
    member_count=4,
    hidden_layer_sizes=(32, 32, 32),
    bin_count=24,
    batch_size=256,
    uses_muon=True,
    learning_rates={
        "bins": 0.005,
        "direct": 0.05,
        "gate": 0.1,
        "hidden": 0.006,
        "bias": 0.014,
        "output": 0.02,
    },
    weight_decay={"bins": 1.2, "hidden": 0.015},
    initial_gains={"bins": 0.5, "direct": 1.5, "hidden": 1.1},
    patience_steps=150,
    patience_growth=0.2,
    max_extra_patience=np.inf,
)


@dataclass(frozen=True)
class FitConfig:
    settings: Settings
    preset: Preset
    member_count: int
    hidden_layer_sizes: tuple[int, ...]
    activations: tuple[str, ...]
    embedding_size: int
    validation_fraction: float | None  # None if a splitter is given.

    @property
    def is_full_model(self) -> bool:
        """False for the plain network and a user model, which only get standardized inputs."""
        return self.embedding_size > 0

    @property
    def optimizer(self) -> str:
        uses_muon = self.settings.optimizer == "auto" and self.preset.uses_muon
        return "muon" if uses_muon else self.settings.optimizer

    def get_batch_size(self, row_count: int) -> int:
        if self.settings.batch_size is None:
            if self.is_full_model:
                return self.preset.batch_size
            is_large = row_count > _MAX_SMALL_ROWS and self.settings.model is None
            return LARGE.batch_size if is_large else 32
        # A larger batch would hold the same rows and more padding.
        return min(self.settings.batch_size, max(32, 1 << (row_count - 1).bit_length()))


def make_config(settings: Settings, data: TrainingData, previous: FitState | None) -> FitConfig:
    """Resolve the ``"auto"`` parameters. A warm start keeps those of ``previous``."""
    row_count = len(data.trainable_rows)
    state = previous.resumable if previous else None
    profile = previous.profile if previous and state and state.model else None
    preset = SMALL if (profile.row_count if profile else row_count) <= _MAX_SMALL_ROWS else LARGE
    network = state.model.network if state and state.model else None
    if isinstance(network, DenseNetwork):
        member_count = network.member_count
        hidden = network.hidden_layer_sizes
        activations = network.activations
    else:
        member_count = settings.n_networks or preset.member_count
        hidden, activations = _resolve_layers(settings, preset, data.monotonic_cst is not None)

    embedding_size = 0 if settings.model is not None else settings.embedding_size
    if embedding_size is None:
        embedding_size = state.embedding_size if state and state.model else preset.bin_count
    suits_muon = embedding_size > 0 and 0 < max(hidden, default=0) <= _MAX_MUON_WIDTH
    if not (suits_muon and settings.optimizer == "auto"):
        preset = preset._replace(
            uses_muon=False, learning_rates=SMALL.learning_rates, weight_decay=SMALL.weight_decay
        )

    fraction = settings.validation_split
    if fraction is None:
        fraction = state and state.validation_fraction
        fraction = fraction or 1 / round(np.clip(row_count / _VALIDATION_ROWS, 10, 100))
    fraction = None if hasattr(fraction, "split") else fraction
    return FitConfig(settings, preset, member_count, hidden, activations, embedding_size, fraction)


def _resolve_layers(
    settings: Settings, preset: Preset, is_monotonic: bool
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    hidden = settings.hidden_layer_sizes
    hidden = preset.hidden_layer_sizes if hidden is None else hidden
    activations = settings.get_activations(len(hidden))
    if activations is None:
        activations = (_MONOTONIC_ACTIVATION if is_monotonic else "hard_silu",) * len(hidden)
    if len(activations) != len(hidden):
        raise ValueError(
            f"activation must be one name, or one for each of the {len(hidden)} layers "
            f"of hidden_layer_sizes={hidden}; got {settings.activation!r}. With a list of names, "
            "set hidden_layer_sizes too."
        )
    return hidden, activations


def check_network_size(layer_widths: list[int], member_count: int, batch_size: int) -> None:
    """Raise ValueError for networks that would exhaust memory."""
    widths = np.array(layer_widths, float)
    parameter_count = member_count * (widths[:-1] + 1) @ widths[1:]
    if parameter_count > MAX_PARAMETERS:
        raise ValueError(
            f"The networks would have {parameter_count:,.0f} parameters; the limit is "
            f"{MAX_PARAMETERS:,}. Lower hidden_layer_sizes, embedding_size or n_networks."
        )
    element_count = batch_size * member_count * widths.max()
    if element_count > MAX_BATCH_ELEMENTS:
        raise ValueError(
            f"One layer would hold {element_count:,.0f} values for a batch; the limit is "
            f"{MAX_BATCH_ELEMENTS:,}. Lower batch_size."
        )
