"""Chooses how much of each of several models goes into their average."""

from collections.abc import Callable, Sequence

import numpy as np

from quickwood.runtime.arrays import Floats


def blend_shares(
    predictions: Sequence[Floats], loss: Callable[[Floats], float], n_picks: int
) -> Floats:
    """Each model's share, in multiples of `1 / n_picks`, from their held-out predictions.

    Each pick adds the model that most lowers the `loss` of the average so far, and may repeat one.
    Unlike a free fit of the shares, this seldom overfits the held-out rows.
    """
    counts, total = np.zeros(len(predictions)), np.zeros_like(predictions[0])
    for n_picked in range(1, n_picks + 1):
        best = int(np.argmin([loss((total + one) / n_picked) for one in predictions]))
        counts[best] += 1
        total += predictions[best]
    return counts / n_picks
