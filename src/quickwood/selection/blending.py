"""Chooses how much of each of several models goes into their average."""

from collections.abc import Callable, Sequence

import numpy as np

from quickwood.runtime.arrays import Floats


def pick_blend(
    predictions: Sequence[Floats], loss: Callable[[Floats], float], n_picks: int
) -> list[int]:
    """The numbers of the models to average, from their held-out predictions. The first is 0.

    Each pick adds the model that most lowers the `loss` of the average so far, and may repeat one.
    Unlike a free fit of the shares, this seldom overfits the held-out rows.
    """
    picks, total = [0], predictions[0].copy()
    for count in range(2, n_picks + 1):
        picks.append(int(np.argmin([loss((total + one) / count) for one in predictions])))
        total += predictions[picks[-1]]
    return picks
