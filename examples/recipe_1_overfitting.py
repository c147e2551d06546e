"""Auto MPG: explore the data, overfit a network, then apply early stopping."""

import keras
import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error
from tutorial import SEEDS, make_subplots, make_tutorial_regressor, save_figure

from skmpg import make_mpg_pipeline
from skmpg.datasets import load_auto_mpg
from skmpg.plotting import plot_errors, plot_history, plot_predictions

cars = pd.get_dummies(load_auto_mpg().frame.dropna(), dtype=float)
train = cars.sample(frac=0.8, random_state=0)
test = cars.drop(train.index)
print(train.describe().T.round(1))
scatter_axes = pd.plotting.scatter_matrix(
    train[["mpg", "cylinders", "displacement", "weight"]], figsize=(8, 8)
)
save_figure(scatter_axes[0, 0].figure, "recipe_1_pairs")
y_train, y_test = train.pop("mpg"), test.pop("mpg")


class PrintDot(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        print(".", end="\n" if epoch % 100 == 99 else "")


def fit_pipeline(**params):
    network = make_tutorial_regressor(
        hidden_layer_sizes=(64, 64),
        optimizer="rmsprop",
        learning_rate=0.001,
        epochs=1000,
        **params,
    )
    return make_mpg_pipeline(network).fit(train, y_train)


overfitted = fit_pipeline(early_stopping=False, callbacks=[PrintDot()], random_state=0)
overfitted[-1].model_.summary()
early_stopped = [fit_pipeline(patience=10, random_state=seed) for seed in SEEDS]
mae = np.median([mean_absolute_error(y_test, pipeline.predict(test)) for pipeline in early_stopped])
print(f"test MAE with patience 10, median of {len(SEEDS)} seeds: {mae:.2f} mpg")

figure, axes = make_subplots(3)
plot_history(overfitted, "mae", ax=axes[0]).set_title("No stopping")
plot_history(overfitted, "mse", ax=axes[1]).set_title("No stopping")
plot_history(early_stopped[0], "mae", ax=axes[2]).set_title("Patience 10")
save_figure(figure, "recipe_1_curves")

figure, axes = make_subplots(2)
plot_predictions(early_stopped[0], test, y_test, ax=axes[0])
plot_errors(early_stopped[0], test, y_test, ax=axes[1])
save_figure(figure, "recipe_1_errors")
