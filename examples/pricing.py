"""Fit, evaluate and explain a pricing model on simulated car insurance policies."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from tutorial import make_subplots, save_figure

from skmpg import (
    KerasMPGRegressor,
    compare_baselines,
    explain,
    make_mpg_pipeline,
    predict_quantiles,
)
from skmpg.plotting import plot_calibration, plot_comparison, plot_explanation, plot_importance


def simulate_policies(row_count, rng):
    """Return the rating factors, and each policy's exposure, claims and costs."""
    X = pd.DataFrame(
        {
            "driver_age": rng.integers(18, 86, row_count),
            "power_kw": rng.lognormal(4.5, 0.35, row_count).round(),
            "past_claims": rng.poisson(0.4, row_count),
            "area": rng.choice(["city", "suburb", "country"], row_count),
            "colour": rng.choice(["black", "white", "red", "blue"], row_count),  # It has no effect.
        }
    )
    young_driver_effect = np.exp((18 - X["driver_age"]) / 8)
    log_power = np.log(X["power_kw"] / 90)
    frequency = 0.15 * np.exp(
        young_driver_effect * (1.3 + log_power)
        + (X["driver_age"] - 65).clip(lower=0) / 30
        + 0.3 * X["past_claims"]
        + X["area"].map({"city": 0.4, "suburb": 0, "country": -0.3})
    )
    severity = 1800 * np.exp(0.7 * log_power)
    exposure = rng.uniform(0.1, 1.5, row_count).clip(max=1)  # In years.
    claims = rng.poisson(frequency * exposure)
    cost = rng.gamma(2 * claims, severity / 2)
    outcomes = {
        "exposure": exposure,
        "claims": claims,
        "cost": cost,
        "expected_cost": frequency * severity,
    }
    return X, pd.DataFrame(outcomes)


X, outcomes = simulate_policies(16_000, np.random.default_rng(0))
X, X_test, outcomes, test_outcomes = train_test_split(X, outcomes, test_size=0.25, random_state=0)
y = (outcomes["cost"] / outcomes["exposure"]).rename("cost a year")
y_test = (test_outcomes["cost"] / test_outcomes["exposure"]).rename("cost a year")

# Fit the annual cost, weighted by exposure. The price must not decrease with engine power or
# with the number of past claims.
monotonic_cst = {"power_kw": 1, "past_claims": 1}
price_model = make_mpg_pipeline(
    KerasMPGRegressor(loss="tweedie", monotonic_cst=monotonic_cst, random_state=0)
)
price_model.fit(X, y, regressor__sample_weight=outcomes["exposure"])

# Evaluate against baseline models, the total claim cost, and the simulation's expected cost.
comparison = compare_baselines(
    X, y, price_model, params={"sample_weight": outcomes["exposure"]}, random_state=0
)
print(comparison[["deviance", "gain", "gain_low", "gain_high"]].round(2))
balance = price_model.predict(X) @ outcomes["exposure"] / outcomes["cost"].sum()
median_relative_error = np.median(
    np.abs(price_model.predict(X_test) / test_outcomes["expected_cost"] - 1)
)
print(f"premiums over claims paid: {balance:.3f}")
print(f"median relative test error: {median_relative_error:.0%}")
X_extra_claim = X_test.assign(past_claims=X_test["past_claims"] + 1)
surcharge = price_model.predict(X_extra_claim) / price_model.predict(X_test)
print(f"one more claim adds {surcharge.min() - 1:.0%} to {surcharge.max() - 1:.0%}")

figure, axes = make_subplots(2)
plot_comparison(comparison, ax=axes[0])
plot_calibration(price_model, X_test, y_test, test_outcomes["exposure"], ax=axes[1])
save_figure(figure, "pricing_checks")

# Explain one quote, relative to the exposure-weighted average policy.
quote = pd.DataFrame(
    [{"driver_age": 21, "power_kw": 150, "past_claims": 1, "area": "country", "colour": "red"}]
)
contributions = explain(price_model, quote, X, background_weight=outcomes["exposure"]).iloc[0]
print(contributions.round().to_string(), f"price {contributions.sum():.0f}", sep="\n")

figure, axes = make_subplots(2)
plot_importance(price_model, X, sample_weight=outcomes["exposure"], ax=axes[0])
plot_explanation(price_model, quote, X, background_weight=outcomes["exposure"], ax=axes[1])
save_figure(figure, "pricing_reasons")

# Predict claim severity quantiles. For policies with exactly one claim, cost equals severity.
has_one_claim = outcomes["claims"] == 1
severity_model = make_mpg_pipeline(KerasMPGRegressor(loss="gamma", random_state=0))
severity_model.fit(X[has_one_claim], outcomes["cost"][has_one_claim])
median_cost, tail_cost = predict_quantiles(severity_model, quote, [0.5, 0.99])[0]
print(f"claim cost of this policy: median {median_cost:.0f}, 99th percentile {tail_cost:.0f}")
