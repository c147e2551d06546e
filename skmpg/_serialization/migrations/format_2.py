"""Migrate a regressor from format 2 to format 3."""

import numpy as np

from skmpg._serialization.versions import Stored

# The fraction of the mean drift that format 2 applied to the first row after the training data.
_INITIAL_DRIFT_FRACTION = 0.1


def from_format_2(estimator: Stored) -> Stored:
    if (fitted := estimator["_fitted"]) is None:
        return estimator
    predictor = fitted["predictor"]
    projection = predictor["reduction"]
    n_inputs = estimator["n_features_in_"]
    residual_model = fitted["error_model"]
    fitted = fitted | {
        "predictor": predictor | {"reduction": projection and _convert_projection(projection)},
        "error_model": residual_model and _convert_residual_model(residual_model, n_inputs),
    }
    if projection and len(projection["is_levels"]):
        # The target encoding is now frozen, and it was fitted on the held-out rows too.
        fitted["held_out_is_unseen"] = False
    return estimator | {"_fitted": fitted}


def _convert_projection(old: Stored) -> Stored:
    """Mark every output column of the projection as fixed, since format 2 had another layout."""
    n_inputs, n_columns = old["matrix"]["shape"]
    variance = np.ones(n_inputs)
    variance[old["block"] >= 0] = np.square(old["spread"], dtype=float)
    unassigned = np.full(n_inputs, -1, np.int16)
    return {
        "matrix": old["matrix"],
        "n_fixed": n_columns,
        "n_blocks": 0,
        "coded": np.zeros(0, int),
        "mixing": old["mixing"],
        "block": unassigned,
        "zero": np.zeros(n_inputs),
        "mass": variance,
        "slot": unassigned,
    }


def _convert_residual_model(old: Stored, n_inputs: int) -> Stored:
    """Convert a forecast horizon to an out-of-distribution variance on the time feature."""
    converted: Stored = old | {"level_size": None, "novelty": None, "bounded_by_seen": True}
    if (horizon := converted.pop("horizon")) is not None:
        drift = horizon["drift_share"] * (1 - _INITIAL_DRIFT_FRACTION)
        converted["novelty"] = {
            "known": {
                "data": np.zeros(0),
                "indices": np.zeros(0, int),
                "indptr": np.zeros(n_inputs + 1, int),
                "shape": (n_inputs, 0),
            },
            "least_known": np.zeros(0),
            "new_level": np.zeros((0, len(drift))),
            "places": np.array([horizon["clock"]]),
            "limits": np.array([[-np.inf], [horizon["now"]]]),
            "step": np.array([horizon["reach"]]),
            "per_step": np.zeros((1, len(drift))),
            "drift": {
                "at_once": 1 - drift,
                "per_step": 2 * drift[None],
                "centre": horizon["usual"],
            },
        }
    return converted
