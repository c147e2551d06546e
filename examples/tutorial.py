"""Helpers that the examples share."""

from pathlib import Path

from matplotlib.figure import Figure

from skmpg import KerasMPGRegressor

SEEDS = range(5)


def make_tutorial_regressor(**params):
    """Return a single dense network without rescaling, as in the TensorFlow tutorials."""
    defaults = {
        "activation": "relu",
        "n_networks": 1,
        "embedding_size": 0,
        "weight_averaging": 0,
        "weight_decay": 0,
        "batch_size": 32,
        "validation_split": 0.2,
        "min_delta": 0,
        "rescale": False,
    }
    return KerasMPGRegressor(**defaults | params)


def make_subplots(column_count):
    figure = Figure(figsize=(4.2 * column_count, 3.8), layout="constrained")
    return figure, figure.subplots(1, column_count)


def save_figure(figure, name):
    Path("output").mkdir(exist_ok=True)
    figure.savefig(f"output/{name}.png", dpi=110)
    print(f"saved output/{name}.png")
