"""A node's totals, and the rules for its splits in the units that a search works in."""

from typing import NamedTuple

from quickwood.grow.boost.gains import best_value, loss_drop
from quickwood.grow.boost.state import Tree
from quickwood.grow.boost.sums import (
    NARROW_ROWS,
    sums_at,
)
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline

GRADIENT_UNIT = 2.0**-20


class Limits(NamedTuple):
    """A node's totals and limits. Scans work in float32, in units that cannot overflow it."""

    gradient: int
    hessian: int
    n_rows: int
    is_wide: bool
    is_free: bool
    hessian_unit: float
    l1: float
    l2: float
    min_hessian: float
    min_rows: int
    lower: float
    upper: float


@inline
def is_wide(tree: Tree, node: Record) -> bool:
    return tree.progress[0].is_precise or node.count > NARROW_ROWS


@inline
def limits_of(tree: Tree, node: Record, histogram: Ints, column: Record) -> Limits:
    progress, wide = tree.progress[0], is_wide(tree, node)
    gradient, hessian, count = sums_at(histogram, wide, column.slot + column.missing_bin)
    gradient_unit, hessian_unit = GRADIENT_UNIT if wide else 1.0, 1 / (hessian + progress.l2 + 1)
    value_unit = gradient_unit / hessian_unit
    return Limits(
        gradient, hessian, count, wide, progress.l1 == 0 and len(tree.rules.direction) == 0,
        hessian_unit, progress.l1 * gradient_unit, progress.l2 * hessian_unit, progress.min_hessian,
        tree.rules.min_leaf_rows, node.lower * value_unit, node.upper * value_unit,
    )  # fmt: skip


@inline
def unsplit_score(limits: Limits) -> float:
    if limits.is_free:
        return 0.0
    gradient = limits.gradient * (GRADIENT_UNIT if limits.is_wide else 1.0)
    value = best_value(gradient, 1.0, limits.l1, limits.lower, limits.upper)
    return loss_drop(gradient, 1.0, limits.l1, value)


@inline
def bin_sums(limits: Limits, sums: Ints, slot: int, bin_: int) -> tuple[int, int, int]:
    gradient, hessian, count = sums_at(sums, limits.is_wide, slot + bin_)
    if bin_ == 0:
        return gradient, hessian, count
    earlier_gradient, earlier_hessian, earlier_count = sums_at(
        sums, limits.is_wide, slot + bin_ - 1
    )
    return gradient - earlier_gradient, hessian - earlier_hessian, count - earlier_count
