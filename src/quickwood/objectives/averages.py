"""Weighted means and quantiles that come out the same however the rows are shared among workers."""

import math

import numpy as np

from quickwood.runtime.arrays import Floats, binary_scale


def weighted_quantile(values: Floats, weights: Floats | None, share: float) -> float:
    """The lowest value at which the running weight reaches that share of the total."""
    if weights is None or weights.min() == weights.max():
        place = max(math.ceil(share * len(values)) - 1, 0)
        return float(np.partition(values, place)[place])
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def coarse_mean(total: float, weight: float, low: float, high: float) -> float:
    """`low + total / weight`, rounded enough that the order of the sums does not show."""
    grid = binary_scale(min(high - low, total / weight)) * 2.0**-32
    return low + (round(total / weight / grid) * grid if grid else 0.0)


def weighted_mean(values: Floats, weights: Floats) -> float:
    low = float(values.min())
    return coarse_mean(((values - low) * weights).sum(), weights.sum(), low, float(values.max()))


def weight_unit(weights: Floats, counts: Floats) -> float:
    """What to divide the weights by, so that their mean is not below 1."""
    return min(weighted_mean(weights, counts), 1.0) if weights.min() < 1 else 1.0
