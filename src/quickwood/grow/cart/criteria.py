"""Impurity criteria, on the pairs of statistics that `workspace.py` describes.

A side's cost, its weight times its impurity summed over the targets, is a sum over its rows that
no split changes, less its score. So a split's gain is its sides' scores less the node's.
"""

from quickwood.grow.cart.workspace import ENTROPY, GINI, POISSON, SQUARED_ERROR
from quickwood.runtime.elementary import log
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector


@inline
def pair_term(criterion: int, weight: Vector, signal: Vector) -> Vector:
    if criterion == GINI:
        return signal * signal + (weight - signal) * (weight - signal)
    if criterion == SQUARED_ERROR:
        return signal * signal
    rest = weight - signal
    if criterion == POISSON:
        return signal * log(signal / weight)
    return signal * log(signal) + rest * log(rest)


@inline
def side_score(criterion: int, terms: Vector, weight: Vector, n_targets: int) -> Vector:
    """`terms` is the sum of the side's `pair_term`s."""
    if criterion == POISSON:
        return terms
    if criterion == ENTROPY:
        return terms - n_targets * weight * log(weight)
    return terms / weight


@inline
def row_term(criterion: int, weight: float, amount: float) -> float:
    """A row's part of the sum that no split changes, for a number target."""
    return weight * amount * (log(amount) if criterion == POISSON else amount)
