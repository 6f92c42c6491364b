"""Finds a node's best split in a group of columns, from its histogram."""

from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.levels import sort_levels
from quickwood.grow.boost.limits import (
    Limits,
    bin_sums,
    limits_of,
    unsplit_score,
)
from quickwood.grow.boost.scan import MOST_LANES, scan
from quickwood.grow.boost.state import NONE, WITH_MISSING, Search, Tree
from quickwood.grow.boost.sums import (
    plane_size,
    sums_at,
)
from quickwood.model.trees import CATEGORICAL, MET_MISSING, MISSING_LEFT
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.random import draw, draw_below
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import (
    convert,
    larger,
    smaller,
    where,
)


class Line(NamedTuple):
    """A column's bins in the order in which they may be cut, as running sums from `slot` on."""

    sums: Ints
    slot: int
    n_bins: int


@inline
def _middle_of_gap(limits: Limits, sums: Ints, slot: int, n_bins: int, bin_: int) -> int:
    """Bins that are empty in this node are shared evenly between its sides."""
    counts, last = sums[(2 * plane_size(sums) if limits.is_wide else 0) + slot :], bin_
    while last + 1 < n_bins and counts[last + 1] == counts[bin_]:
        last += 1
    return last if last + 1 == n_bins else (bin_ + last) >> 1


@inline
def is_varied(limits: Limits, histogram: Ints, column: Record) -> bool:
    """Whether enough rows for a leaf lie outside the column's zero bin."""
    _, _, n_zeros = bin_sums(limits, histogram, column.slot, column.zero_bin)
    return limits.n_rows - n_zeros >= limits.min_rows


@inline
def missing_sums(limits: Limits, line: Line) -> tuple[int, int, int]:
    gradient, hessian, count = sums_at(line.sums, limits.is_wide, line.slot + line.n_bins - 1)
    return limits.gradient - gradient, limits.hessian - hessian, limits.n_rows - count


@inline
def _bin_of_random_row(limits: Limits, line: Line, key: int) -> int:
    """Drawn from the node's rows that are not missing."""
    n_rows = sums_at(line.sums, limits.is_wide, line.slot + line.n_bins - 1)[2]
    rank, low, size = draw_below(key, 0, n_rows), 0, line.n_bins - 1
    while size > 0:
        half = size >> 1
        is_before = sums_at(line.sums, limits.is_wide, line.slot + low + half)[2] <= rank
        low, size = where(is_before, low + size - half, low), half
    return low


@inline
def _best_cut(
    tree: Tree, node: Record, index: int, limits: Limits, line: Line
) -> tuple[float, int, int]:
    """The score of the best cut of column `index`, its last bin on the left, and MISSING_LEFT or 0.

    Ties go to missing values on the right, and then to the lowest bin.
    """
    direction = tree.rules.direction[index] if len(tree.rules.direction) > 0 else 0
    missing, slot, n_bins = missing_sums(limits, line), line.slot, line.n_bins
    if tree.rules.has_random_cuts and not tree.columns[index].is_category:
        last = _bin_of_random_row(limits, line, draw(node.key, -2 - index))
        slot, n_bins = slot + larger(last - 1, 0), smaller(last + 1, 2)
    score, bin_ = scan(limits, line.sums, slot, n_bins, (0, 0, 0), direction)
    flags = 0
    if missing[2] > 0:
        other_score, other_bin = scan(limits, line.sums, slot, n_bins, missing, direction)
        if other_score > score:
            score, bin_, flags = other_score, other_bin, MISSING_LEFT
    return score, bin_ + slot - line.slot, flags


@inline
def offer_cut(
    tree: Tree, node: Record, index: int, limits: Limits, line: Line, score: float, bin_: int,
    flags: int, best: Record,
) -> bool:  # fmt: skip
    """Make the cut of column `index` the `best` candidate if it is better, and say whether."""
    tie_break = draw(node.key, index + 2)
    if not score > 0 or (score, tie_break) < (best.score, best.tie_break):
        return False
    best.score, best.tie_break, best.column = score, tie_break, index
    best.left_gradient, best.left_hessian, best.left_count = sums_at(
        line.sums, limits.is_wide, line.slot + bin_
    )
    gradient, hessian, count = missing_sums(limits, line)
    if flags:
        best.left_gradient += gradient
        best.left_hessian += hessian
        best.left_count += count
    best.flags = flags | MET_MISSING * (count > 0) | CATEGORICAL * tree.columns[index].is_category
    best.bin = _middle_of_gap(limits, line.sums, line.slot, line.n_bins, bin_)
    return True


@subroutine
def search_group(
    tree: Tree,
    search: Search,
    group: int,
    side: int,
    number: int,
    histogram: Ints,
    first: int,
    stop: int,
) -> None:
    """Improve the group's candidate for this side with columns `first` to `stop`.

    Candidates are in a total order, so the grouping of columns cannot change the winner.
    """
    node, rules, n_groups = tree.nodes[number], tree.rules, len(search.group_start) - 1
    best, width = search.candidates[2 * group + side], len(search.candidate_bins) // (2 * n_groups)
    order = search.level_order[2 * group * width :][: 2 * width]
    n_sums = 3 * (width + MOST_LANES)
    level_sums = search.level_sums[group * n_sums :][:n_sums]
    limits = limits_of(tree, node, histogram, tree.columns[first])
    unsplit = unsplit_score(limits)
    for index in range(first, stop):
        column = tree.columns[index]
        if not (
            is_varied(limits, histogram, column)
            and search.allowed[side * len(tree.columns) + index]
        ):
            continue
        sums, slot, n_bins = histogram, column.slot, convert(column.missing_bin, np.int64)
        if column.is_category:
            n_bins = sort_levels(
                limits, histogram, column, rules.min_category_rows, order, level_sums
            )
            sums, slot = level_sums, 0
            if n_bins == 0:
                continue
        line = Line(sums, slot, n_bins)
        score, bin_, flags = _best_cut(tree, node, index, limits, line)
        is_best = offer_cut(tree, node, index, limits, line, score - unsplit, bin_, flags, best)
        if is_best and column.is_category:
            left_bins = search.candidate_bins[(2 * group + side) * width :]
            for level in range(column.missing_bin):
                left_bins[level] = WITH_MISSING
            for i in range(n_bins):
                left_bins[order[i] & LOW_HALF] = i <= bin_


@inline
def clear_candidate(search: Search, group: int, side: int) -> None:
    best = search.candidates[2 * group + side]
    best.score, best.column = 0.0, NONE
