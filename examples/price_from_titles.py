"""Price furniture from its title and weight, on simulated listings."""

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import mean_absolute_percentage_error
from sklearn.model_selection import train_test_split

from skmpg import KerasMPGRegressor, make_mpg_pipeline

# The price multiplier of each word in a title.
FACTORS = [
    {"New": 1.3, "Used": 0.6, "Antique": 2.2, "Restored": 1.5, "Damaged": 0.3},
    dict.fromkeys(["black", "white", "green", "grey", "red", "blue", "brown", "cream"], 1),
    {"oak": 1.6, "pine": 0.8, "walnut": 2.1, "steel": 1.1, "rattan": 0.9, "plastic": 0.4},
    {"stool": 30, "chair": 60, "desk": 180, "dining table": 320, "wardrobe": 400, "shelf": 45},
]

rng = np.random.default_rng(0)
listings = []
for _ in range(2000):
    words = [rng.choice(list(factors)) for factors in FACTORS]
    weight = rng.uniform(4, 40)
    price = np.prod([factors[word] for factors, word in zip(FACTORS, words, strict=True)])
    price *= (weight / 20) ** 0.3 * rng.lognormal(sigma=0.08)
    listings.append({"title": " ".join(words), "weight": f"{weight:.1f} kg", "price": price})
X = pd.DataFrame(listings)
y = X.pop("price")
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

pipeline = make_mpg_pipeline(KerasMPGRegressor(random_state=0))
model = TransformedTargetRegressor(pipeline, func=np.log, inverse_func=np.exp).fit(X_train, y_train)
print(model.regressor_["preprocess"]["text"].read_as_)

is_unseen = ~X_test["title"].isin(X_train["title"])
mape = mean_absolute_percentage_error(y_test[is_unseen], model.predict(X_test[is_unseen]))
print(f"MAPE on {is_unseen.sum()} listings with an unseen title: {mape:.1%}")

listing = pd.DataFrame({"title": ["Lovely ANTIQUE desk, solid walnut"], "weight": ["25 kg"]})
print(f"{listing['title'][0]}: {model.predict(listing)[0]:.0f}")
