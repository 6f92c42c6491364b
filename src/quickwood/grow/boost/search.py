"""Finds a node's best split in a group of columns, from its histogram."""

from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.gains import best_value, free_score, loss_drop
from quickwood.grow.boost.state import NONE, WITH_MISSING, Search, Tree
from quickwood.grow.boost.sums import (
    COUNT_BITS,
    GRADIENT_SHIFT,
    NARROW_ROWS,
    as_float,
    pack,
    plane_size,
    sums_at,
    unpack,
)
from quickwood.model.trees import CATEGORICAL, MET_MISSING, MISSING_LEFT
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import has_wide_vectors
from quickwood.runtime.random import draw, draw_below
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.span import view
from quickwood.runtime.vectors import (
    Vector,
    convert,
    half_words,
    lane_bits,
    lane_numbers,
    larger,
    largest_lane,
    load,
    multiply_add,
    reinterpret,
    shuffle,
    smaller,
    splat,
    store,
    where,
)

_GRADIENT_UNIT = 2.0**-20
_CATEGORY_PRIOR_ROWS = 10.0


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


class Line(NamedTuple):
    """A column's bins in the order in which they may be cut, as running sums from `slot` on."""

    sums: Ints
    slot: int
    n_bins: int


@inline
def is_wide(tree: Tree, node: Record) -> bool:
    return tree.progress[0].is_precise or node.count > NARROW_ROWS


@inline
def _narrow_sides(
    limits: Limits, sums: Ints, slot: int, extra: int, lanes: Vector
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """As `sides_of`, with lanes in the order of `half_words`."""
    packed = load(sums, slot, lanes) + extra
    low, high = half_words(packed, 0), half_words(packed, 1)
    gradient = reinterpret(high, np.int32) >> GRADIENT_SHIFT - 32
    hessian = reinterpret(
        low >> COUNT_BITS | (high & (1 << GRADIENT_SHIFT - 32) - 1) << 32 - COUNT_BITS, np.int32
    )
    count = reinterpret(low & NARROW_ROWS, np.int32)
    return (
        convert(gradient, np.float32), convert(hessian, np.float32),
        convert(limits.gradient - gradient, np.float32),
        convert(limits.hessian - hessian, np.float32),
        (count >= limits.min_rows) & (count <= limits.n_rows - limits.min_rows),
    )  # fmt: skip


@inline
def sides_of(
    limits: Limits, gradient: Vector, hessian: Vector, count: Vector
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """From the float64 sums on the left of some cuts: the gradient and hessian of the left and of
    the right in float32, and whether both have enough rows."""
    unit = _GRADIENT_UNIT if limits.is_wide else 1.0
    return (
        convert(gradient * unit, np.float32), convert(hessian, np.float32),
        convert((limits.gradient - gradient) * unit, np.float32),
        convert(limits.hessian - hessian, np.float32),
        (count >= limits.min_rows) & (count <= limits.n_rows - limits.min_rows),
    )  # fmt: skip


@inline
def _wide_sides(
    limits: Limits, sums: Ints, slot: int, extra: tuple[int, int, int], lanes: Vector
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    size = plane_size(sums)
    extra_gradient, extra_hessian, extra_count = extra
    gradient = as_float(load(sums, slot, lanes) + extra_gradient)
    hessian = as_float(load(sums, size + slot, lanes) + extra_hessian)
    count = as_float(load(sums, 2 * size + slot, lanes) + extra_count)
    return sides_of(limits, gradient, hessian, count)


@inline
def cut_scores(
    limits: Limits, sides: tuple[Vector, Vector, Vector, Vector, Vector], is_cut: Vector,
    direction: int, is_free: bool,
) -> Vector:  # fmt: skip
    """Minus infinity in lanes that hold no cut, or one that the rules forbid."""
    left_g, left_h, right_g, right_h, is_valid = sides
    is_valid &= (smaller(left_h, right_h) >= limits.min_hessian) & is_cut
    left_h = multiply_add(left_h, limits.hessian_unit, limits.l2)
    right_h = multiply_add(right_h, limits.hessian_unit, limits.l2)
    if is_free:
        score = free_score(left_g, left_h, right_g, right_h)
    else:
        left = best_value(left_g, left_h, limits.l1, limits.lower, limits.upper)
        right = best_value(right_g, right_h, limits.l1, limits.lower, limits.upper)
        is_valid &= (right - left) * direction >= 0
        score = loss_drop(left_g, left_h, limits.l1, left) + loss_drop(
            right_g, right_h, limits.l1, right
        )
    return where(is_valid, score, -np.inf)


@inline
def _scan_as(
    limits: Limits, sums: Ints, slot: int, n_bins: int, extra: tuple[int, int, int],
    direction: int, is_wide: bool, is_free: bool, lanes: Vector,
) -> tuple[float, int]:  # fmt: skip
    """It takes a bin for each of the `lanes` at once."""
    best, best_bin = splat(np.float32(-np.inf), lanes), splat(np.int32(0), lanes)
    bins = lanes if is_wide else convert(half_words(convert(lanes, np.int64), 0), np.int32)
    packed_extra = pack(*extra)
    for first in range(slot, slot + n_bins, len(lanes)):
        if is_wide:
            sides = _wide_sides(limits, sums, first, extra, lanes)
        else:
            sides = _narrow_sides(limits, sums, first, packed_extra, lanes)
        score = cut_scores(limits, sides, bins < n_bins, direction, is_free)
        best, best_bin = larger(score, best), where(score > best, bins, best_bin)
        bins += len(lanes)
    top = largest_lane(best)
    return np.float64(top), -largest_lane(where(best == top, 0 - best_bin, -n_bins))


@subroutine
def _scan(
    limits: Limits, sums: Ints, slot: int, n_bins: int, extra: tuple[int, int, int], direction: int
) -> tuple[float, int]:
    """The best score with `extra` and the first bins on the left, and the lowest such last bin."""
    is_wide, is_free, lanes = limits.is_wide, limits.is_free, lane_numbers(8)
    if is_wide or not is_free:
        return _scan_as(limits, sums, slot, n_bins, extra, direction, is_wide, is_free, lanes)
    if has_wide_vectors():  # The common case is compiled on its own.
        return _scan_as(limits, sums, slot, n_bins, extra, 0, False, True, lane_numbers(16))
    return _scan_as(limits, sums, slot, n_bins, extra, 0, False, True, lanes)


@inline
def _bin_sums(limits: Limits, sums: Ints, slot: int, bin_: int) -> tuple[int, int, int]:
    gradient, hessian, count = sums_at(sums, limits.is_wide, slot + bin_)
    if bin_ == 0:
        return gradient, hessian, count
    earlier_gradient, earlier_hessian, earlier_count = sums_at(
        sums, limits.is_wide, slot + bin_ - 1
    )
    return gradient - earlier_gradient, hessian - earlier_hessian, count - earlier_count


@inline
def _ratio(limits: Limits, gradient: Vector, hessian: Vector) -> Vector:
    """What a category's levels are ordered by, shrunk toward the node's mean."""
    prior = _CATEGORY_PRIOR_ROWS * limits.hessian / limits.n_rows + 1
    mean = limits.gradient / (limits.hessian + 1)
    return (gradient - mean * hessian) / (hessian + prior)


@inline
def level_ratio(limits: Limits, histogram: Ints, column: Record, level: int) -> tuple[float, int]:
    """One level's ratio, and its rows."""
    gradient, hessian, count = _bin_sums(limits, histogram, column.slot, level)
    return _ratio(limits, gradient, hessian), count


@inline
def _eight_levels(plane: Ints, first: int) -> Vector:
    """The levels' own parts of a column's running sums."""
    sums = load(plane, first, 8)
    if first > 0:
        return sums - load(plane, first - 1, 8)
    return sums - shuffle(splat(0, 8), sums, 0, 8, 9, 10, 11, 12, 13, 14)


@inline
def _list_levels(
    limits: Limits, histogram: Ints, column: Record, min_rows: int, order: Ints, ratios: Floats
) -> tuple[int, float, float]:
    """Fill `ratios` by level, and list the levels with enough rows in `order`.

    Returns their count, and the range of all the ratios.
    """
    own, size, n_levels = histogram[column.slot :], plane_size(histogram), 0
    low, high = splat(np.inf, 8), splat(-np.inf, 8)
    for first in range(0, column.missing_bin, 8):
        gradient = _eight_levels(own, first)
        if limits.is_wide:
            hessian, count = _eight_levels(own[size:], first), _eight_levels(own[2 * size :], first)
        else:
            gradient, hessian, count = unpack(gradient)
        is_level = lane_numbers(8) < column.missing_bin - first
        ratio = _ratio(limits, as_float(gradient), as_float(hessian))
        store(ratios, first, ratio)
        low = smaller(low, where(is_level, ratio, np.inf))
        high = larger(high, where(is_level, ratio, -np.inf))
        has_enough = lane_bits(is_level & (count >= min_rows))
        for lane in range(8):
            order[n_levels] = first + lane
            n_levels += has_enough >> lane & 1
    return n_levels, -largest_lane(0 - low), largest_lane(high)


@inline
def ratio_key(ratio: float, low: float, high: float) -> int:
    """Sixteen bits that order the ratios from `low` to `high`."""
    return int((ratio - low) * (65535 / (high - low) if high > low else 0.0))


@inline
def level_sum(plane: Ints, level: int) -> int:
    """One level's own part of a column's running sums."""
    return plane[level] - where(level > 0, plane[larger(level - 1, 0)], 0)


@subroutine
def _sort_levels(
    limits: Limits, histogram: Ints, column: Record, min_rows: int, order: Ints, sums: Ints
) -> int:
    """List the levels with enough rows in `order`, by value, with running `sums`; count them.

    The other levels go with the missing values.
    """
    ratios = view(sums, np.float64)
    n_levels, low, high = _list_levels(limits, histogram, column, min_rows, order, ratios)
    for i in range(n_levels):
        order[i] |= ratio_key(ratios[order[i]], low, high) << 32
    sort_by_high_half(order[:n_levels], order[len(order) >> 1 :])
    for plane in range(3 if limits.is_wide else 1):
        source, total = histogram[plane * plane_size(histogram) + column.slot :], 0
        for i in range(n_levels):
            total += level_sum(source, order[i] & LOW_HALF)
            sums[plane * plane_size(sums) + i] = total
    return n_levels


@inline
def limits_of(tree: Tree, node: Record, histogram: Ints, column: Record) -> Limits:
    progress, wide = tree.progress[0], is_wide(tree, node)
    gradient, hessian, count = sums_at(histogram, wide, column.slot + column.missing_bin)
    gradient_unit, hessian_unit = _GRADIENT_UNIT if wide else 1.0, 1 / (hessian + progress.l2 + 1)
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
    gradient = limits.gradient * (_GRADIENT_UNIT if limits.is_wide else 1.0)
    value = best_value(gradient, 1.0, limits.l1, limits.lower, limits.upper)
    return loss_drop(gradient, 1.0, limits.l1, value)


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
    _, _, n_zeros = _bin_sums(limits, histogram, column.slot, column.zero_bin)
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
    score, bin_ = _scan(limits, line.sums, slot, n_bins, (0, 0, 0), direction)
    flags = 0
    if missing[2] > 0:
        other_score, other_bin = _scan(limits, line.sums, slot, n_bins, missing, direction)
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
    level_sums = search.level_sums[3 * group * (width + 16) :][: 3 * (width + 16)]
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
            n_bins = _sort_levels(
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
