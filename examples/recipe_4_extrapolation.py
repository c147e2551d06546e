"""Compare small models on y = x + 10, beyond the training range, and save the best."""

import numpy as np
from sklearn.metrics import mean_absolute_error
from tutorial import SEEDS, make_subplots, make_tutorial_regressor, save_figure

from skmpg import KerasMPGRegressor

X = np.arange(-100.0, 100, 4)[:, None]
y = X[:, 0] + 10
X_train, X_test = X[:40], X[40:]
y_train, y_test = y[:40], y[40:]


def make_linear_network(hidden_layer_sizes, epochs, **params):
    return make_tutorial_regressor(
        hidden_layer_sizes=hidden_layer_sizes,
        activation="linear",
        loss="mae",
        optimizer="sgd",
        learning_rate=0.01,
        epochs=epochs,
        validation_split=0,
        early_stopping=False,
        **params,
    )


models = {
    "one layer, 100 epochs": make_linear_network((), 100),
    "two layers, 100 epochs": make_linear_network((1,), 100),
    "two layers, 500 epochs": make_linear_network((1,), 500),
    # On raw x, each SGD step overshoots. Rescaling and weight averaging make it converge.
    "one layer, rescaled": make_linear_network((), 500, rescale=True, weight_averaging=0.99),
    "defaults": KerasMPGRegressor(),
}
mae = {}
for name, model in models.items():
    errors = []
    for seed in SEEDS:
        model.set_params(random_state=seed).fit(X_train, y_train)
        errors.append(mean_absolute_error(y_test, model.predict(X_test)))
    mae[name] = np.median(errors)
    print(f"{name:24} test MAE {mae[name]:6.2f}")

figure, axes = make_subplots(len(models))
for ax, (name, model) in zip(axes, models.items(), strict=True):
    ax.scatter(X_train, y_train, s=12, label="training")
    ax.scatter(X_test, y_test, s=12, label="test")
    ax.plot(X, model.predict(X), color="black", linewidth=1, label="fitted")
    ax.set(title=name, xlabel="x", ylabel="y")
axes[0].legend()
save_figure(figure, "recipe_4_lines")

best_name = min(mae, key=mae.get)
models[best_name].model_.save("output/recipe_4.keras")
print(f"saved {best_name!r} as output/recipe_4.keras")
