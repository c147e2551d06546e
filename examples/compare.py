"""Compare the network with baseline models on Auto MPG, and plot the README's figure."""

from tutorial import make_subplots, save_figure

from skmpg import compare_baselines
from skmpg.datasets import load_auto_mpg
from skmpg.plotting import plot_comparison

comparison = compare_baselines(*load_auto_mpg(return_X_y=True), random_state=0)
print(comparison.round(2).to_string())

figure, ax = make_subplots(1)
figure.set_size_inches(7, 2.6)
plot_comparison(comparison, ax=ax)
save_figure(figure, "comparison")
