"""Forecast hourly demand from a timestamp and the temperature, on simulated data."""

import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import TimeSeriesSplit

from skmpg import KerasMPGRegressor, make_mpg_pipeline

rng = np.random.default_rng(0)
timestamps = pd.date_range("2022-01-01", "2023-12-31", freq="3h")
winter = np.cos(2 * np.pi * timestamps.day_of_year.to_numpy() / 365)
temperature = 11 - 9 * winter + 3 * rng.normal(size=len(timestamps))
is_working_hour = (timestamps.day_of_week < 5) & (timestamps.hour >= 9) & (timestamps.hour <= 18)
lighting = (timestamps.hour >= 18) * (12 + 10 * winter)
demand = 100 + 40 * is_working_hour + lighting + 2 * np.maximum(12 - temperature, 0)
demand += 3 * rng.normal(size=len(timestamps))

# Timestamps are strings, as read_csv would return them.
X = pd.DataFrame({"when": timestamps.strftime("%d/%m/%Y %H:%M"), "temperature": temperature})
is_train = timestamps < "2023-10-01"

# TimeSeriesSplit selects the best epoch on the most recent rows, as forecasting requires.
regressor = KerasMPGRegressor(validation_split=TimeSeriesSplit(5), random_state=0)
pipeline = make_mpg_pipeline(regressor).fit(X[is_train], demand[is_train])
print(pipeline["preprocess"]["time"].read_as_)

mae = mean_absolute_error(demand[~is_train], pipeline.predict(X[~is_train]))
naive_forecast = pd.Series(demand, timestamps).shift(52, freq="7D")[timestamps[~is_train]]
naive_mae = mean_absolute_error(demand[~is_train], naive_forecast)
print(f"MAE in the next quarter: {mae:.1f}")
print(f"MAE of the seasonal naive forecast (52-week lag): {naive_mae:.1f}")
