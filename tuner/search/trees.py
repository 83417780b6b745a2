"""XGBoost, as both cost models use it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_SETTINGS = {
    "objective": "reg:squarederror",
    # A few noisy trials should bend the estimate, not replace it.
    "max_depth": 3,
    "eta": 0.25,
    "lambda": 2,
    "min_child_weight": 0,
    "colsample_bylevel": 0.5,
    "tree_method": "exact",
    "nthread": 1,  # more would spin on the cores that kernels are timed on
    "verbosity": 0,
}


def fit_trees(
    features: ArrayLike, values: ArrayLike, rounds: int, seed: int, weights: ArrayLike | None = None
) -> Any:
    import xgboost

    data = xgboost.DMatrix(np.asarray(features, np.float32), values, weight=weights, nthread=1)
    start = {"base_score": float(np.median(np.asarray(values))), "seed": seed}
    return xgboost.train(_SETTINGS | start, data, rounds)
