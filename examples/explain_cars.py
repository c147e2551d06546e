"""Explain fuel economy predictions by feature, and plot the test errors and intervals."""

from sklearn.model_selection import train_test_split
from tutorial import make_subplots, save_figure

from skmpg import KerasMPGRegressor, explain, make_mpg_pipeline
from skmpg.datasets import load_auto_mpg
from skmpg.plotting import plot_explanation, plot_importance, plot_intervals, plot_predictions

X, y = load_auto_mpg(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
pipeline = make_mpg_pipeline(KerasMPGRegressor(random_state=0)).fit(X_train, y_train)

contributions = explain(pipeline, X_test.head(), background=X_train)
print(contributions.assign(prediction=contributions.sum(axis=1)).round(1).to_string())

figure, axes = make_subplots(2)
plot_importance(pipeline, X_train, ax=axes[0])
plot_explanation(pipeline, X_test.iloc[0], X_train, ax=axes[1])
save_figure(figure, "cars_reasons")

figure, axes = make_subplots(2)
plot_predictions(pipeline, X_test, y_test, ax=axes[0])
plot_intervals(pipeline, X_test, y_test, ax=axes[1])
save_figure(figure, "cars_errors")
