"""Life cycle of a delivery time model: fit, summarize, save, check for drift, update and serve.

The data is simulated. In May a new depot opens, and distances are in meters instead of kilometers.
"""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_interval, summarize

MODEL_PATH = Path("output/deliveries.joblib")
DEPOT_DELAYS = {"north": 0, "south": 6, "west": 12, "airport": 25}
rng = np.random.default_rng(0)


def simulate_deliveries(first_day, last_day, depots):
    day = pd.date_range(first_day, last_day).repeat(15)
    X = pd.DataFrame(
        {
            "order": [f"A{number}" for number in rng.choice(10**8, len(day), replace=False)],
            "day": day,
            "depot": rng.choice(depots, len(day)),
            "distance": rng.gamma(4, 2, len(day)).round(2),
            "parcels": rng.integers(1, 6, len(day)),
        }
    )
    minutes = 10 + 2.5 * X["distance"] + 2 * X["parcels"] + X["depot"].map(DEPOT_DELAYS)
    return X, minutes + rng.normal(0, 3, len(day))


# Fit, print the inferred type of each column, and save.
X, y = simulate_deliveries("2025-01-01", "2025-04-30", ["north", "south", "west"])
pipeline = make_mpg_pipeline(KerasMPGRegressor(warm_start=True, random_state=0)).fit(X, y)
print(summarize(pipeline).round({"importance": 2}).to_string())
MODEL_PATH.parent.mkdir(exist_ok=True)
joblib.dump(pipeline, MODEL_PATH)

# Check the next month's data for drift. `predict` would warn about the same columns.
pipeline = joblib.load(MODEL_PATH)
X_may, y_may = simulate_deliveries("2025-05-01", "2025-05-31", list(DEPOT_DELAYS))
X_may["distance"] *= 1000
drift_summary = summarize(pipeline, X_may)
print(drift_summary[["missing_now", "outside", "note"]].round(2).to_string())
X_may["distance"] /= 1000

# Once the targets for May are known, warm start on them. The new depot becomes a category.
X_june, y_june = simulate_deliveries("2025-06-01", "2025-06-30", list(DEPOT_DELAYS))
mae_before_update = mean_absolute_error(y_june, pipeline.predict(X_june))
pipeline.fit(pd.concat([X, X_may]), pd.concat([y, y_may]))
mae_after_update = mean_absolute_error(y_june, pipeline.predict(X_june))
print(f"June MAE in minutes: {mae_before_update:.1f} before updating, {mae_after_update:.1f} after")
joblib.dump(pipeline, MODEL_PATH)

# Serve a request parsed from JSON. This step does not require TensorFlow.
loaded = joblib.load(MODEL_PATH)
request = [{"order": "A1", "day": "2025-06-02", "depot": "airport", "distance": 8, "parcels": 2}]
[minutes] = loaded.predict(request)
[(low, high)] = predict_interval(loaded, request)
print(f"{minutes:.0f} minutes (90%: {low:.0f} to {high:.0f})")
