"""Carries out a node's split."""

from quickwood.grow.cart.keys import fetch, order_levels
from quickwood.grow.cart.summary import items_of, rows_of
from quickwood.grow.cart.workspace import LANES, LEAF, MISSING, Work
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT
from quickwood.runtime.arrays import Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.vectors import larger, load, smaller, store, where

_NO_ROW = MISSING << 32


@inline
def add_child(work: Work, parent: Record, start: int, stop: int) -> Record:
    state = work.state[0]
    child = work.nodes[state.n_nodes]
    child.key = state.n_nodes
    state.n_nodes += 1
    child.start, child.stop, child.buffer = start, stop, 1 - parent.buffer
    child.depth, child.n_constant = parent.depth + 1, parent.n_constant
    child.left, child.answers_for_parent = LEAF, False
    return child


@inline
def push_pending(work: Work, number: int) -> None:
    work.pending[work.state[0].n_pending] = number
    work.state[0].n_pending += 1


@inline
def start_set(work: Work) -> int:
    state = work.state[0]
    state.n_sets += 1
    work.set_start[state.n_sets] = work.set_start[state.n_sets - 1]
    return state.n_sets - 1


@inline
def add_to_set(work: Work, code: int) -> None:
    number = work.state[0].n_sets
    work.set_codes[work.set_start[number]] = code
    work.set_start[number] += 1


@inline
def note_positions(work: Work, node: Record) -> None:
    """After a node's rows have moved to the other buffer."""
    if len(work.position) > 0:
        moved = work.row_ids[(1 - node.buffer) * work.table.n_rows :]
        for position in range(node.start, node.stop):
            work.position[moved[position]] = position


@inline
def lane_holding(work: Work, number: int) -> int:
    """A lane with the keys of the node's chosen column, fetched again only if they are gone."""
    node, state = work.nodes[number], work.state[0]
    if state.keyed_node == number and work.table.columns[node.column].n_levels == 0:
        for lane in range(LANES):
            if work.lanes[lane].column == node.column:
                return lane
    for lane in range(LANES):
        work.lanes[lane].column, work.lanes[lane].handicap = node.column, 0.0
    fetch(work, node, 1)
    state.keyed_node = number
    return 0


@subroutine
def _record_set(work: Work, node: Record, n_levels: int) -> None:
    levels, n_listed = work.sorting.order, 0
    for i in range(n_levels):
        levels[n_listed] = work.touched[i] << 32
        n_listed += (work.level_keys[work.touched[i]] > node.cut) == (
            node.flags & MISSING_LEFT != 0
        )
    sort_by_high_half(levels[:n_listed], work.sorting.spare)
    node.cut = start_set(work)
    node.flags |= CATEGORICAL
    for i in range(n_listed):
        add_to_set(work, levels[i] >> 32)


@subroutine
def split_in_two(work: Work, number: int) -> None:
    """The right side is filled from its end. Either way rows stay in table order, up or down."""
    node = work.nodes[number]
    keys = work.rows.keys[lane_holding(work, number) :]
    is_category = work.table.columns[node.column].n_levels > 0
    n_levels = order_levels(work, node, 0) if is_category else 0
    row_ids, items, cut = rows_of(work, node), items_of(work, node), node.cut
    first = (1 - node.buffer) * work.table.n_rows + node.start
    new_ids, new_items = work.row_ids[first:], work.items[2 * first :]
    left_too = MISSING if node.flags & MISSING_LEFT else -1
    n_left, end, left_weight = 0, len(row_ids) - 1, 0.0
    below, above, largest = -1, _NO_ROW, 0
    for i in range(len(row_ids)):
        key, row, item = keys[i * LANES], row_ids[i], load(items, 2 * i, 2)
        is_low, tagged = key <= cut, key << 32 | row
        goes_left = is_low | (key == left_too)
        place = n_left + where(goes_left, 0, end - i)
        new_ids[place] = row
        store(new_items, 2 * place, item)
        n_left += goes_left
        left_weight += item[0] * goes_left
        below, above = (
            larger(below, where(is_low, tagged, -1)),
            smaller(above, where(is_low, _NO_ROW, tagged)),
        )
        largest = larger(largest, key)
    if largest != MISSING:
        node.flags = MISSING_LEFT if 2 * left_weight > node.weight else 0
    if is_category:
        _record_set(work, node, n_levels)
    else:
        node.cut, node.focus = below & LOW_HALF, above & LOW_HALF if above < _NO_ROW else -1
    note_positions(work, node)
    node.left = work.state[0].n_nodes
    add_child(work, node, node.start, node.start + n_left)
    add_child(work, node, node.start + n_left, node.stop)
    push_pending(work, node.left + 1)
    push_pending(work, node.left)
