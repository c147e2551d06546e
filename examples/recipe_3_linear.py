"""A network with no hidden layer recovers the least squares coefficients."""

import numpy as np
from sklearn.linear_model import LinearRegression
from tutorial import SEEDS, make_subplots, make_tutorial_regressor, save_figure

from skmpg.plotting import plot_history, plot_predictions

rng = np.random.default_rng(0)
X = rng.uniform(-10, 10, (400, 2))
y = 2 * X[:, 0] - 3 * X[:, 1] + 3 + rng.normal(0, 2, len(X))

networks = [
    make_tutorial_regressor(
        hidden_layer_sizes=(),
        optimizer="sgd",
        learning_rate=0.0005,  # 0.001 on half the squared error.
        batch_size=10,
        epochs=200,
        validation_split=0,
        early_stopping=False,
        random_state=seed,
    ).fit(X, y)
    for seed in SEEDS
]
learned = np.array([np.append(*network.model_.get_weights()) for network in networks])
linear_model = LinearRegression().fit(X, y)
expected = np.append(linear_model.coef_, linear_model.intercept_)
coefficient_errors = np.median(np.abs(learned - expected), axis=0)
print("slopes and intercept, network:      ", learned[0].round(3))
print("slopes and intercept, least squares:", expected.round(3))
print(f"absolute errors, median of {len(SEEDS)} seeds:", coefficient_errors.round(3))

figure, axes = make_subplots(2)
plot_history(networks[0], ax=axes[0])
plot_predictions(networks[0], X, y, ax=axes[1])
save_figure(figure, "recipe_3_line")
