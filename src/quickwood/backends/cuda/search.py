"""Searches a batch's histograms on the GPU: a warp for each column of each pair of nodes.

The lanes share out the bins, and score their cuts with the CPU's formulas.
"""

import numpy as np

from quickwood.backends.cuda.state import Workspace, part_of
from quickwood.backends.cuda.threads import (
    Thread,
    grid_size,
    sum_before,
    sync_warp,
    warp_float_max,
    warp_max,
    warp_sum,
)
from quickwood.grow.boost.histogram import subtract_histogram
from quickwood.grow.boost.levels import level_ratio, level_sum, ratio_key
from quickwood.grow.boost.limits import Limits, is_wide, limits_of, unsplit_score
from quickwood.grow.boost.planner import Planner, pooled
from quickwood.grow.boost.scan import cut_scores, sides_of
from quickwood.grow.boost.search import Line, clear_candidate, is_varied, missing_sums, offer_cut
from quickwood.grow.boost.state import NONE, WITH_MISSING, Search, Tree
from quickwood.grow.boost.sums import as_float, load_sums, plane_size, store_sums, sums_at
from quickwood.grow.boost.tree import may_split, settle_root, settle_split
from quickwood.model.trees import MISSING_LEFT
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import Vector, convert, larger, smaller, splat, vector, where

_LAST = 1 << 62


@inline
def node_of(planner: Planner, pair: int, side: int) -> int:
    return planner.derived[pair] if side else planner.built[pair]


@inline
def search_of(work: Workspace, pair: int, searcher: int) -> Search:
    whole, n_pairs = work.planner.search, len(work.places)
    return Search(
        whole.group_start,
        part_of(whole.allowed, pair, n_pairs),
        part_of(whole.candidates, pair, n_pairs),
        part_of(whole.candidate_bins, pair, n_pairs),
        part_of(whole.level_sums, searcher, work.n_searchers),
        part_of(whole.level_order, searcher, work.n_searchers),
    )


@inline
def _own_run(thread: Thread, count: int) -> tuple[int, int]:
    """The lane's range of so many bins. It starts at a multiple of four, as vectors need."""
    length = (count + 4 * thread.warp_size - 1) // (4 * thread.warp_size) * 4
    return smaller(thread.lane * length, count), smaller((thread.lane + 1) * length, count)


@inline
def _running(four: Vector, before: int) -> Vector:
    first = before + four[0]
    second = first + four[1]
    return vector(first, second, second + four[2], second + four[2] + four[3])


@inline
def _accumulate(thread: Thread, sums: Ints, own: Ints, wide: bool, first: int, stop: int) -> None:
    """Move a column's `sums` to the histogram `own`, as running sums. Each lane has some slots."""
    gradients = hessians = counts = zeros = splat(0, 4)
    for slot in range(first, stop, 4):
        gradient, hessian, count = load_sums(sums, True, slot)
        gradients, hessians, counts = gradients + gradient, hessians + hessian, counts + count
    gradients = splat(sum_before(thread, _running(gradients, 0)[3]), 4)
    hessians = splat(sum_before(thread, _running(hessians, 0)[3]), 4)
    counts = splat(sum_before(thread, _running(counts, 0)[3]), 4)
    for slot in range(first, stop, 4):
        gradient, hessian, count = load_sums(sums, True, slot)
        gradients, hessians = _running(gradient, gradients[3]), _running(hessian, hessians[3])
        counts = _running(count, counts[3])
        store_sums(own, wide, slot, gradients, hessians, counts)
        store_sums(sums, True, slot, zeros, zeros, zeros)


@inline
def _sort(thread: Thread, items: Ints) -> None:
    """A bitonic sort whose exchanges all go upward, so that the length may be any."""
    size = 2
    while size < 2 * len(items):
        partner_bits, distance = size - 1, size >> 1
        while distance > 0:
            sync_warp(thread)
            for place in range(thread.lane, len(items), thread.warp_size):
                partner = place ^ partner_bits
                if place < partner < len(items) and items[place] > items[partner]:
                    items[place], items[partner] = items[partner], items[place]
            partner_bits = distance = distance >> 1
        size *= 2
    sync_warp(thread)


@inline
def _line_of_levels(
    thread: Thread, limits: Limits, histogram: Ints, column: Record, min_rows: int, search: Search
) -> Line:
    """The levels with enough rows, by value. They are listed in `search.level_order`."""
    order, sums = search.level_order[: column.missing_bin], search.level_sums
    low, high, n_levels = np.inf, -np.inf, 0
    for level in range(thread.lane, len(order), thread.warp_size):
        ratio, count = level_ratio(limits, histogram, column, level)
        low, high = smaller(low, ratio), larger(high, ratio)
        n_levels += count >= min_rows
    low, high = -warp_float_max(thread, -low), warp_float_max(thread, high)
    n_levels = warp_sum(thread, n_levels)
    for level in range(thread.lane, len(order), thread.warp_size):
        ratio, count = level_ratio(limits, histogram, column, level)
        order[level] = ratio_key(ratio, low, high) << 32 | level if count >= min_rows else _LAST
    _sort(thread, order)
    first, stop = _own_run(thread, n_levels)
    for plane in range(3 if limits.is_wide else 1):
        source, total = histogram[plane * plane_size(histogram) + column.slot :], 0
        for i in range(first, stop):
            total += level_sum(source, order[i] & LOW_HALF)
        total = sum_before(thread, total)
        for i in range(first, stop):
            total += level_sum(source, order[i] & LOW_HALF)
            sums[plane * plane_size(sums) + i] = total
    sync_warp(thread)
    return Line(sums, 0, n_levels)


@inline
def _best_cut(
    thread: Thread, tree: Tree, index: int, limits: Limits, line: Line
) -> tuple[float, int, int]:
    """As the CPU's. A vector holds a bin's two cuts: with missing values right, and left."""
    direction = tree.rules.direction[index] if len(tree.rules.direction) > 0 else 0
    missing = missing_sums(limits, line)
    is_cut = vector(1, missing[2]) > 0
    best, best_bin = splat(np.float32(-np.inf), 2), splat(np.int32(0), 2)
    for bin_ in range(thread.lane, line.n_bins, thread.warp_size):
        gradient, hessian, count = sums_at(line.sums, limits.is_wide, line.slot + bin_)
        sides = sides_of(
            limits, as_float(vector(0, missing[0]) + gradient),
            as_float(vector(0, missing[1]) + hessian), as_float(vector(0, missing[2]) + count),
        )  # fmt: skip
        scores = cut_scores(limits, sides, is_cut, direction, limits.is_free)
        best, best_bin = larger(scores, best), where(scores > best, bin_, best_bin)
    side = 1 if best[1] > best[0] else 0
    score, own = convert(larger(best[1], best[0]), np.float64), best_bin[1] if side else best_bin[0]
    top = warp_float_max(thread, score)
    first = -warp_max(thread, -((side << 32) + own) if score == top else -_LAST)
    return top, first & LOW_HALF, MISSING_LEFT * (first >> 32)


@inline
def _search_column(
    thread: Thread, work: Workspace, search: Search, index: int, side: int, number: int,
    histogram: Ints,
) -> None:  # fmt: skip
    tree = work.planner.tree
    node, column = tree.nodes[number], tree.columns[index]
    if not (may_split(tree, node) and search.allowed[side * len(tree.columns) + index]):
        return
    limits = limits_of(tree, node, histogram, column)
    if not is_varied(limits, histogram, column):
        return
    line = Line(histogram, column.slot, convert(column.missing_bin, np.int64))
    if column.is_category:
        min_rows = tree.rules.min_category_rows
        line = _line_of_levels(thread, limits, histogram, column, min_rows, search)
        if line.n_bins == 0:
            return
    score, bin_, flags = _best_cut(thread, tree, index, limits, line)
    best = search.candidates[2 * index + side]
    if thread.lane == 0:
        offer_cut(tree, node, index, limits, line, score - unsplit_score(limits), bin_, flags, best)
    if column.is_category:
        left_bins = part_of(search.candidate_bins, 2 * index + side, len(search.candidates))
        for level in range(thread.lane, column.missing_bin, thread.warp_size):
            left_bins[level] = WITH_MISSING
        sync_warp(thread)
        for i in range(thread.lane, line.n_bins, thread.warp_size):
            left_bins[search.level_order[i] & LOW_HALF] = i <= bin_
    sync_warp(thread)


@inline
def _search_pair(thread: Thread, work: Workspace, search: Search, pair: int, index: int) -> None:
    planner, tree = work.planner, work.planner.tree
    built, column = tree.nodes[planner.built[pair]], tree.columns[index]
    first, stop = _own_run(thread, column.n_slots)
    first, stop = column.slot + first, column.slot + stop
    own = other = pooled(planner, work.places[pair])
    wide, has_sibling = is_wide(tree, built), planner.derived[pair] != NONE
    _accumulate(thread, work.sums[pair * len(own) :][: len(own)], own, wide, first, stop)
    if has_sibling:
        derived = tree.nodes[planner.derived[pair]]
        other, was_wide = (
            pooled(planner, derived.histogram),
            is_wide(tree, tree.nodes[built.parent]),
        )
        subtract_histogram(other, own, first, stop, was_wide, wide, is_wide(tree, derived))
    if thread.lane == 0:
        clear_candidate(search, index, 0)
        clear_candidate(search, index, 1)
    sync_warp(thread)
    for side in range(1 + has_sibling):
        number = node_of(planner, pair, side)
        _search_column(thread, work, search, index, side, number, other if side else own)


@inline
def search_pairs(thread: Thread, work: Workspace, n_pairs: int) -> None:
    """Turn each pair's `sums` into its histograms, and find a candidate in each column."""
    searcher = thread.warp * thread.n_blocks + thread.block
    n_columns = len(work.planner.tree.columns)
    n_searchers = smaller(work.n_searchers, grid_size(thread) // thread.warp_size)
    if searcher < n_searchers:
        for task in range(searcher, n_pairs * n_columns, n_searchers):
            pair = task // n_columns
            _search_pair(thread, work, search_of(work, pair, searcher), pair, task % n_columns)


@inline
def settle_node(thread: Thread, work: Workspace, pair: int, side: int) -> None:
    """The warp finds the best of the columns' candidates, and one lane gives that to the node."""
    planner, search = work.planner, search_of(work, pair, 0)
    score, tie_break, winner = 0.0, 0, 0
    for index in range(thread.lane, len(planner.tree.columns), thread.warp_size):
        one = search.candidates[2 * index + side]
        if one.column != NONE and (one.score, one.tie_break) > (score, tie_break):
            score, tie_break, winner = one.score, one.tie_break, index
    is_best = score == warp_float_max(thread, score)
    is_best &= tie_break == warp_max(thread, tie_break if is_best else 0)
    winner, n_columns = warp_max(thread, winner if is_best else 0), len(planner.tree.columns)
    if thread.lane == 0:
        best = Search(
            search.group_start, search.allowed, search.candidates[2 * winner :][:2],
            part_of(search.candidate_bins, winner, n_columns), search.level_sums,
            search.level_order,
        )  # fmt: skip
        if node_of(planner, pair, side) == 0:
            settle_root(planner.tree, best, pooled(planner, work.places[0]))
        else:
            settle_split(planner.tree, best, side, node_of(planner, pair, side))
