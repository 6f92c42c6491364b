"""Harrell's concordance index: how often the row that fails first has the higher risk."""

import math

import numpy as np

from quickwood.data.outcomes import EVENT, TIME
from quickwood.runtime.arrays import Floats, Int64s, for_kernel
from quickwood.runtime.jit import inline, kernel


@inline
def _weight_below(tree: Floats, rank: int) -> float:
    """The total of the lower ranks in a Fenwick tree."""
    total = 0.0
    while rank > 0:
        total += tree[rank - 1]
        rank &= rank - 1
    return total


@kernel
def _concordant_share(
    events: Floats, times: Floats, ranks: Int64s, weights: Floats, tree: Floats
) -> float:
    """The weighted share of comparable pairs that are in order, or -1 if there are none.

    Rows run from the latest to the earliest, and at each time the censored ones come first.
    """
    wins, pairs, outlasting, n_entered = 0.0, 0.0, 0.0, 0
    for row in range(len(times)):
        if events[row] == 0:
            continue
        while times[n_entered] > times[row] or events[n_entered] == 0:
            outlasting += weights[n_entered]
            place = ranks[n_entered]
            while place < len(tree):
                tree[place] += weights[n_entered]
                place |= place + 1
            n_entered += 1
        lower, not_higher = _weight_below(tree, ranks[row]), _weight_below(tree, ranks[row] + 1)
        wins += weights[row] * (lower + not_higher) / 2
        pairs += weights[row] * outlasting
    return wins / pairs if pairs > 0 else -1.0


def concordance_index(outcomes: Floats, risks: Floats, weights: Floats | None = None) -> float:
    """The share of comparable pairs that the risks put in order, or NaN if there is none.

    An event is compared with every row that lasted longer or was censored at its time. Equal
    risks count half, and a pair has the product of its rows' weights.
    """
    order = np.lexsort((outcomes[:, EVENT], -outcomes[:, TIME]))
    if weights is not None:
        order = order[weights[order] > 0]
    distinct, ranks = np.unique(np.ravel(risks)[order], return_inverse=True)
    events, times = for_kernel(outcomes[order].T, np.float64)
    counts = np.ones(len(order)) if weights is None else for_kernel(weights[order], np.float64)
    tree = np.zeros(len(distinct))
    share = _concordant_share(events, times, for_kernel(ranks, np.int64), counts, tree)
    return share if share >= 0 else math.nan
