"""Judges anomaly scores by labels that no fit has seen."""

import numpy as np

from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.metrics import auc


def anomaly_auc(labels: Array, scores: Floats, weights: Floats) -> float:
    """The chance that a known anomaly, which has the rarer of two labels, outscores another row."""
    kinds, numbers = np.unique(labels, return_inverse=True)
    if len(kinds) != 2:
        raise ValueError(f"The labels of anomalies must have two values, not {len(kinds):,}")
    return auc(numbers == np.argmin(np.bincount(numbers, weights)), scores, weights)
