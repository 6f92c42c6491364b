"""Leaf values and split gains, for scalars and vectors alike. Hessians include the L2 penalty."""

from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, larger, smaller


@inline
def best_value(gradient: Vector, hessian: Vector, l1: float, lower: float, upper: float) -> Vector:
    shrunk = smaller(larger(gradient, -l1), l1) - gradient
    return smaller(larger(shrunk / hessian, lower), upper)


@inline
def loss_drop(gradient: Vector, hessian: Vector, l1: float, value: Vector) -> Vector:
    """Twice what a leaf of this value takes off the loss."""
    return 0 - (value * (2 * gradient + hessian * value) + 2 * l1 * larger(value, 0 - value))


@inline
def free_score(
    left_gradient: Vector, left_hessian: Vector, right_gradient: Vector, right_hessian: Vector
) -> Vector:
    """Orders a node's splits as their gains do, where there is no L1 penalty or constraint.

    It leaves out what the sides have in common, which would swamp the rest in float32.
    """
    cross = left_gradient * right_hessian - right_gradient * left_hessian
    return cross * cross / (left_hessian * right_hessian)
