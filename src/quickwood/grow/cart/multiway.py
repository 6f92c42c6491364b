"""ID3's splits: one branch for each category.

Rows whose category is missing, or too rare here to be a leaf, stop at the node. As in C4.5, the
gain is measured on the other rows.
"""

from quickwood.grow.cart.criteria import pair_term, side_score
from quickwood.grow.cart.histogram import add_row, sort_lane
from quickwood.grow.cart.levels import add_to_set, start_set
from quickwood.grow.cart.partition import (
    add_child,
    lane_holding,
    note_positions,
    push_pending,
)
from quickwood.grow.cart.scan import cell_size, offer_split
from quickwood.grow.cart.summary import items_of, rows_of
from quickwood.grow.cart.workspace import PAIR, Work
from quickwood.model.trees import CATEGORICAL, CHAINED
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import load, store


@inline
def _sort_by_level(work: Work, node: Record, lane: int) -> Ints:
    n_levels = work.table.columns[work.lanes[lane].column].n_levels
    return sort_lane(work.sorting, work.rows.keys, node.stop - node.start, lane, 0, n_levels - 1)


@subroutine
def _next_level(
    work: Work, node: Record, column: int, order: Ints, start: int
) -> tuple[int, float, bool]:
    """Where the level at `start` ends, its weight, and whether it gets a branch."""
    items, stop, weight = items_of(work, node), start, 0.0
    while stop < len(order) and order[stop] >> 32 == order[start] >> 32:
        stop, weight = stop + 1, weight + items[2 * (order[stop] & LOW_HALF)]
    is_known = order[start] >> 32 < work.table.columns[column].n_levels
    is_large = (
        stop - start >= work.settings.min_leaf_rows and weight >= work.state[0].min_leaf_weight
    )
    return stop, weight, is_known and is_large


@subroutine
def _take_score(work: Work, cell: int, weight: float) -> float:
    """The score of a cell's first lane, which is then emptied."""
    settings, sums, terms = work.settings, work.cells[cell * cell_size(work) :], 0.0
    for offset in range(0, cell_size(work), PAIR):
        if offset < work.state[0].n_pairs * PAIR:
            terms += pair_term(settings.criterion, sums[offset], sums[offset + 1])
        sums[offset] = sums[offset + 1] = 0.0
    return side_score(settings.criterion, terms, weight, settings.n_targets)


@subroutine
def search_multiway(work: Work, node: Record, lane: int) -> None:
    order, column = _sort_by_level(work, node, lane), work.lanes[lane].column
    start, n_branches, gain, branched_weight = 0, 0, 0.0, 0.0
    while start < len(order):
        stop, weight, is_branch = _next_level(work, node, column, order, start)
        if is_branch:
            for i in range(start, stop):
                add_row(work, work.rows, order[i] & LOW_HALF, 0)
                add_row(work, work.rows, order[i] & LOW_HALF, cell_size(work))
            gain += _take_score(work, 0, weight)
            n_branches, branched_weight = n_branches + 1, branched_weight + weight
        start = stop
    gain -= _take_score(work, 1, branched_weight)
    if n_branches > 1:
        offer_split(work, node, lane, gain, 0, 0, False)


@subroutine
def split_multiway(work: Work, number: int) -> None:
    node, state = work.nodes[number], work.state[0]
    order = _sort_by_level(work, node, lane_holding(work, number))
    row_ids = rows_of(work, node)
    items = items_of(work, node)
    first = (1 - node.buffer) * work.table.n_rows
    node.flags = CATEGORICAL
    link, front, back, start, rest_weight = node, node.start, node.stop, 0, 0.0
    while start < len(order):
        stop, weight, is_branch = _next_level(work, node, node.column, order, start)
        back -= 0 if is_branch else stop - start
        for i in range(start, stop):
            place = first + (front if is_branch else back) + i - start
            work.row_ids[place] = row_ids[order[i] & LOW_HALF]
            store(work.items, 2 * place, load(items, 2 * (order[i] & LOW_HALF), 2))
        if is_branch:
            link.left, link.cut = state.n_nodes, start_set(work)
            add_to_set(work, order[start] >> 32)
            push_pending(work, link.left)
            add_child(work, node, front, front + stop - start)
            front += stop - start
            link = add_child(work, node, front, node.stop)
            link.column, link.flags, link.gain = node.column, CATEGORICAL | CHAINED, 0.0
        else:
            rest_weight += weight
        start = stop
    link.answers_for_parent, link.cut, link.is_pure = True, number, False
    link.weight, link.cost = rest_weight, node.cost * rest_weight / node.weight
    note_positions(work, node)
