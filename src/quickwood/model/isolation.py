"""How an isolation forest's depths become the values of an `Ensemble`."""

import math

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees
from quickwood.runtime.arrays import Array, Floats


def usual_depth(n_rows: Array | int) -> Floats:
    """How many random splits it takes, on average, to set one of so many rows apart."""
    n = np.maximum(n_rows, 1.0)
    beyond_two = 2 * (np.log(np.maximum(n - 1, 1)) + np.euler_gamma) - 2 * (n - 1) / n
    return np.where(n > 2, beyond_two, n - 1)


def score_terms(depth: Array, n_rows: Array, sample_size: int) -> Floats:
    """For leaves at these depths, the logarithm of the anomaly score `2 ** -(depth / usual)`."""
    usual = float(usual_depth(sample_size))
    return -math.log(2) * ((depth + usual_depth(n_rows)) / usual if usual else 1.0 + 0 * depth)


def isolation_ensemble(trees: Trees, n_columns: int, threshold: float) -> Ensemble:
    """It predicts each row's anomaly score over the `threshold`."""
    return Ensemble(trees, n_columns, np.array([-math.log(threshold)]), "mean", "exp")
