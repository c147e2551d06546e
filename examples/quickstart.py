"""Cross-validate against a linear model, search, save, load and predict. Runs offline."""

import tempfile
from pathlib import Path

import joblib
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_interval
from skmpg.datasets import load_auto_mpg

X, y = load_auto_mpg(return_X_y=True)
folds = KFold(5, shuffle=True, random_state=0)  # The cars are sorted by year.
pipeline = make_mpg_pipeline(KerasMPGRegressor(random_state=0), scaler="minmax")

for name, model in [("ridge", make_mpg_pipeline(RidgeCV())), ("network", pipeline)]:
    print(f"{name}: R2 {cross_val_score(model, X, y, cv=folds).mean():.3f}")

search = GridSearchCV(pipeline, {"regressor__learning_rate": [0.003, 0.01]}, cv=folds)
search.fit(X, y)
print(f"best: {search.best_params_}, R2 {search.best_score_:.3f}")

with tempfile.TemporaryDirectory() as directory:
    path = Path(directory, "mpg.joblib")
    joblib.dump(search.best_estimator_, path)
    loaded = joblib.load(path)

cars = X.tail(3)
for true, predicted, (low, high) in zip(
    y.tail(3), loaded.predict(cars), predict_interval(loaded, cars), strict=True
):
    print(f"true {true:.1f} mpg, predicted {predicted:.1f} (90%: {low:.1f} to {high:.1f})")
