"""Train and save a pipeline, then serve requests in a process with no TensorFlow.

python train_save_serve.py train
echo '{"cylinders": 4, "displacement": 97, ...}' | python train_save_serve.py serve
"""

import argparse
import json
import sys
from pathlib import Path

import joblib
import pandas as pd

from skmpg import KerasMPGRegressor, make_mpg_pipeline, predict_interval
from skmpg.datasets import load_auto_mpg

MODEL_PATH = Path("output/mpg.joblib")


def train_model():
    pipeline = make_mpg_pipeline(KerasMPGRegressor(random_state=0))
    MODEL_PATH.parent.mkdir(exist_ok=True)
    joblib.dump(pipeline.fit(*load_auto_mpg(return_X_y=True)), MODEL_PATH)
    print(f"saved {MODEL_PATH}")


def serve_requests():
    """Read one JSON record from each line of stdin, and write a JSON response to stdout."""
    pipeline = joblib.load(MODEL_PATH)
    for line in sys.stdin:
        try:
            car = pd.DataFrame([json.loads(line)])
            low, high = predict_interval(pipeline, car)[0]
            response = {"mpg": pipeline.predict(car)[0], "low": low, "high": high}
        except ValueError as error:
            response = {"error": str(error)}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["train", "serve"], nargs="?", default="train")
    if parser.parse_args().step == "train":
        train_model()
    else:
        serve_requests()
