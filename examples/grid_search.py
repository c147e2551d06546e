"""Search the scaler and the network together, on both datasets."""

import pandas as pd
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from skmpg import KerasMPGRegressor, make_mpg_pipeline
from skmpg.datasets import fetch_insurance, load_auto_mpg

# With the default rescale=True, the scaler would hardly matter.
pipeline = make_mpg_pipeline(KerasMPGRegressor(rescale="target", random_state=0))
grid = {
    "preprocess__numeric__scaler": [StandardScaler(), MinMaxScaler()],
    "regressor__hidden_layer_sizes": [(16,), (32, 32)],
}
folds = KFold(3, shuffle=True, random_state=0)

for load_dataset in (load_auto_mpg, fetch_insurance):
    search = GridSearchCV(pipeline, grid, cv=folds, scoring="neg_root_mean_squared_error")
    search.fit(*load_dataset(return_X_y=True))
    results = pd.DataFrame(search.cv_results_["params"]).set_axis(["scaler", "layers"], axis=1)
    results["rmse"] = -search.cv_results_["mean_test_score"]
    print(load_dataset.__name__, results.sort_values("rmse").to_string(index=False), sep="\n")
