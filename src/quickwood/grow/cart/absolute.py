"""Absolute error, whose costs come from medians rather than sums.

The rows sit in a list linked in target order. Removing them one by one moves the median a step or
so each time, which gives the cost of every prefix in about linear time.
"""

import numpy as np

from quickwood.grow.cart.histogram import random_cuts, sort_lane
from quickwood.grow.cart.keys import Extent
from quickwood.grow.cart.scan import offer_split, respects_order
from quickwood.grow.cart.summary import items_of, rows_of, target_of
from quickwood.grow.cart.workspace import LANES, RANDOM, Medians, Work
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.vectors import Vector, larger


@inline
def _sorted_items(work: Work, n_rows: int, target: int) -> Floats:
    """Weight and `target - median` in target order. Sums are not needed, so they lend the room."""
    return work.rows.amounts[2 * target * n_rows :]


@subroutine
def summarise_medians(scratch: Medians, work: Work, number: int) -> None:
    node, n_targets = work.nodes[number], work.settings.n_targets
    row_ids, items = rows_of(work, node), items_of(work, node)
    n_rows = len(row_ids)
    order = work.sorting.order[:n_rows]
    node.cost = 0.0
    for target in range(n_targets):
        for i in range(n_rows):
            order[i] = scratch.target_rank[row_ids[i] * n_targets + target] << 32 | i
        sort_by_high_half(order, work.sorting.spare)
        ordered, below, median = _sorted_items(work, n_rows, target), 0.0, 0.0
        for place in range(n_rows):
            i = order[place] & LOW_HALF
            scratch.by_target[target * n_rows + i] = place
            value = target_of(work, row_ids, items, i, target)
            ordered[2 * place], ordered[2 * place + 1] = items[2 * i], value
            if 2 * below < node.weight:
                median = value
            elif 2 * below == node.weight:
                median = median / 2 + value / 2
            below += items[2 * i]
        for place in range(n_rows):
            ordered[2 * place + 1] -= median
            node.cost += ordered[2 * place] * np.abs(ordered[2 * place + 1])
        work.node_values[number * n_targets + target] = work.state[0].pivot = median
    work.state[0].tolerance = node.cost * 2.0**-40


@subroutine
def _add_costs(
    scratch: Medians, ordered: Floats, places: Ints, order: Ints, side: int, first: int
) -> None:
    """Add the cost of each prefix (side 0) or suffix (side 1) of `order`, rotated to `first`."""
    n_rows, links = len(order), scratch.links
    weight = total = 0.0
    for place in range(n_rows):
        links[2 * place + 2], links[2 * place + 3] = place - 1, place + 1
        weight += ordered[2 * place]
        total += ordered[2 * place] * ordered[2 * place + 1]
    median, weight_below, total_below = 0, 0.0, 0.0
    for step in range(n_rows - 1):
        index = step if side else n_rows - 1 - step
        rotated = index + first - (n_rows if index + first >= n_rows else 0)
        place = places[order[rotated] & LOW_HALF]
        before, after = links[2 * place + 2], links[2 * place + 3]
        links[2 * before + 3], links[2 * after + 2] = after, before
        own, amount = ordered[2 * place], ordered[2 * place] * ordered[2 * place + 1]
        weight, total = weight - own, total - amount
        weight_below -= own * (place < median)
        total_below -= amount * (place < median)
        if place == median and after < n_rows:
            median = after
        elif place == median:
            median = before
            weight_below -= ordered[2 * median]
            total_below -= ordered[2 * median] * ordered[2 * median + 1]
        while 2 * weight_below > weight and links[2 * median + 2] >= 0:
            median = links[2 * median + 2]
            weight_below -= ordered[2 * median]
            total_below -= ordered[2 * median] * ordered[2 * median + 1]
        while 2 * (weight_below + ordered[2 * median]) < weight and links[2 * median + 3] < n_rows:
            weight_below += ordered[2 * median]
            total_below += ordered[2 * median] * ordered[2 * median + 1]
            median = links[2 * median + 3]
        value, n_left = ordered[2 * median + 1], index + side
        scratch.costs[n_left] += total - 2 * total_below + value * (2 * weight_below - weight)
        scratch.medians[2 * n_left + side] = value


@inline
def _search_order(
    scratch: Medians, work: Work, node: Record, lane: int, order: Ints, low: int, n_present: int,
    missing_left: int, only_cut: int,
) -> None:  # fmt: skip
    settings, state, items, n_rows = work.settings, work.state[0], items_of(work, node), len(order)
    first = n_present if missing_left else 0
    for i in range(n_rows):
        scratch.costs[i] = 0.0
    for target in range(settings.n_targets):
        ordered, places = _sorted_items(work, n_rows, target), scratch.by_target[target * n_rows :]
        for side in range(2):
            _add_costs(scratch, ordered, places, order, side, first)
    n_left, weight = 0, 0.0
    for i in range(first, n_rows * missing_left):
        n_left, weight = n_left + 1, weight + items[2 * (order[i] & LOW_HALF)]
    for i in range(n_present):
        n_left, weight = n_left + 1, weight + items[2 * (order[i] & LOW_HALF)]
        if n_rows - n_left < settings.min_leaf_rows:
            break
        cut, following = (order[i] >> 32) + low, (order[i + 1] >> 32) + low
        is_valid = cut < following and n_left >= settings.min_leaf_rows
        is_valid &= (
            weight >= state.min_leaf_weight and node.weight - weight >= state.min_leaf_weight
        )
        is_valid &= only_cut < 0 or cut <= only_cut < following
        if is_valid and len(settings.direction) > 0:
            left, right = scratch.medians[2 * n_left], scratch.medians[2 * n_left + 1]
            is_valid = respects_order(
                state, settings.direction[work.lanes[lane].column], left, right
            )
        if is_valid:
            gain = larger(node.cost - scratch.costs[n_left], 0.0)
            offer_split(work, node, lane, gain, cut, missing_left, n_present < n_rows)


@subroutine
def search_medians(
    scratch: Medians, work: Work, node: Record, live: Vector, extent: Extent
) -> None:
    n_rows, cuts = node.stop - node.start, random_cuts(work, extent)
    for lane in range(LANES):
        if not live[lane]:
            continue
        low, high = extent.low[lane], extent.high[lane]
        order, n_present = sort_lane(work.sorting, work.rows.keys, n_rows, lane, low, high), n_rows
        while order[n_present - 1] >> 32 > high - low:
            n_present -= 1
        only_cut = cuts[lane] if work.settings.splitter == RANDOM else -1
        for missing_left in range(1 + (n_present < n_rows)):
            _search_order(scratch, work, node, lane, order, low, n_present, missing_left, only_cut)
