"""Insurance charges, with a custom ColumnTransformer and a mix of activations."""

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder
from tutorial import SEEDS, make_subplots, make_tutorial_regressor, save_figure

from skmpg.datasets import fetch_insurance
from skmpg.plotting import plot_errors, plot_history, plot_predictions

X, y = fetch_insurance(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.2, random_state=42)


def fit_pipeline(hidden_layer_sizes, learning_rate, seed):
    preprocessor = make_column_transformer(
        (MinMaxScaler(), ["age", "bmi", "children"]), (OneHotEncoder(), ["sex", "smoker", "region"])
    )
    network = make_tutorial_regressor(
        hidden_layer_sizes=hidden_layer_sizes,
        activation=["linear", "relu", "relu"],
        loss="mae",
        optimizer="adam",
        learning_rate=learning_rate,
        epochs=5000,
        patience=300,  # At the tutorial's 100, training often ends on a plateau.
        random_state=seed,
    )
    return make_pipeline(preprocessor, network).fit(X_train, y_train)


for hidden_layer_sizes, learning_rate in [((8, 16, 8), 0.01), ((11, 32, 8), 0.02)]:
    pipelines = [fit_pipeline(hidden_layer_sizes, learning_rate, seed) for seed in SEEDS]
    mae = np.median(
        [mean_absolute_error(y_test, pipeline.predict(X_test)) for pipeline in pipelines]
    )
    print(f"{hidden_layer_sizes}: test MAE {mae:.0f}, median of {len(SEEDS)} seeds")

figure, axes = make_subplots(3)
plot_history(pipelines[0], "mae", ax=axes[0])
plot_predictions(pipelines[0], X_test, y_test, ax=axes[1])
plot_errors(pipelines[0], X_test, y_test, ax=axes[2])
save_figure(figure, "recipe_5_insurance")
