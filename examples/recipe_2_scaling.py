"""Auto MPG: compare training on raw and on standardized inputs."""

import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error, mean_squared_error
from sklearn.preprocessing import FunctionTransformer
from tutorial import SEEDS, make_subplots, make_tutorial_regressor, save_figure

from skmpg import make_mpg_pipeline
from skmpg.datasets import load_auto_mpg
from skmpg.plotting import plot_history

cars = pd.get_dummies(load_auto_mpg().frame.dropna(), dtype=float)
train = cars.sample(frac=0.9, random_state=0)
test = cars.drop(train.index)
y_train, y_test = train.pop("mpg"), test.pop("mpg")
save_figure(train.hist(figsize=(10, 11))[0, 0].figure, "recipe_2_inputs")


def fit_pipeline(scaler, seed):
    network = make_tutorial_regressor(
        hidden_layer_sizes=(64, 32),
        optimizer="rmsprop",
        learning_rate=0.001,
        patience=20,
        random_state=seed,
    )
    return make_mpg_pipeline(network, scaler=scaler).fit(train, y_train)


scaled_pipelines = [fit_pipeline("standard", seed) for seed in SEEDS]
predictions = [pipeline.predict(test) for pipeline in scaled_pipelines]
mae = np.median([mean_absolute_error(y_test, predicted) for predicted in predictions])
mse = np.median([mean_squared_error(y_test, predicted) for predicted in predictions])
print(f"median of {len(SEEDS)} seeds: test MAE {mae:.2f}, MSE {mse:.2f}")

figure, axes = make_subplots(2)
plot_history(fit_pipeline(FunctionTransformer(), 0), "mae", ax=axes[0]).set_title("Raw inputs")
plot_history(scaled_pipelines[0], "mae", ax=axes[1]).set_title("Standardised inputs")
save_figure(figure, "recipe_2_curves")
