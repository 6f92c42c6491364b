"""The loop that grows one tree, depth first."""

from quickwood.grow.cart.growth import (
    DONE,
    NO_ROWS,
    PAUSED,
    VISITS_A_CALL,
    has_room_for_a_set,
    may_split,
    start_tree,
    weight_scale,
)
from quickwood.grow.cart.packed.amounts import is_local, is_two_rows, items_of, read_node
from quickwood.grow.cart.packed.categories import order_categories
from quickwood.grow.cart.packed.local import make_local
from quickwood.grow.cart.packed.partition import split_node
from quickwood.grow.cart.packed.scratch import (
    CLASS_SHIFT,
    COUNT_SHIFT,
    MAX_COUNT,
    UNIT_BITS,
    WIDTH,
    Packed,
)
from quickwood.grow.cart.packed.search import find_split, find_split_of_two
from quickwood.grow.cart.packing import list_leaf, list_split
from quickwood.grow.cart.workspace import SQUARED_ERROR, Work
from quickwood.runtime.arrays import Floats
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import larger, smaller


@subroutine
def _plant(work: Work, packed: Packed, weights: Floats, seed: int) -> bool:
    """Make a root of the rows that have weight, and say whether there are any."""
    items, targets, state = packed.items[WIDTH:], work.settings.targets, packed.state[0]
    has_classes = work.settings.criterion != SQUARED_ERROR
    n_rows, total, largest, has_counts = 0, 0, 0.0, True
    for row in range(len(weights)):
        weight = weights[row]
        count = int(smaller(weight, float(MAX_COUNT)))
        label = int(targets[row]) if has_classes else 0
        items[n_rows] = label << CLASS_SHIFT | count << COUNT_SHIFT | row
        n_rows, total, largest = n_rows + (weight > 0), total + count, larger(largest, weight)
        has_counts &= count == weight
    packed.tops[0], packed.tops[1] = WIDTH, len(packed.items) - WIDTH
    state.has_counts, state.local_stop = has_counts and total < 1 << UNIT_BITS, 0
    work.state[0].weight_scale = weight_scale(largest)
    for column in range(len(packed.constant_until)):
        packed.constant_until[column] = 0
    for lane in range(WIDTH):
        packed.random[lane] = draw(draw(seed, -2), lane)
    start_tree(work, seed, n_rows, 0.0)
    return n_rows > 0


@inline
def _close_leaf(work: Work, packed: Packed, number: int) -> None:
    """List the leaf, with what packing needs for its class shares: its one class, or its rows."""
    node = work.nodes[number]
    items, rows = items_of(packed, node), work.row_ids[node.start :]
    node.focus = items[0] >> CLASS_SHIFT
    packed.tops[node.buffer] += len(items)
    list_leaf(work, number)
    if work.settings.criterion != SQUARED_ERROR and not node.is_pure:
        in_local_table, local_rows = is_local(packed, node), packed.local_rows
        for i in range(len(items)):
            rows[i] = local_rows[items[i] & LOW_HALF] if in_local_table else items[i] & LOW_HALF


@inline
def _finish(work: Work) -> None:
    for label in range(len(work.class_slot)):
        work.class_slot[label] = -1
    if work.settings.keeps_gain:
        nodes = work.nodes
        for split in range(work.state[0].n_splits):
            node = nodes[work.splits[split]]
            node.gain = node.cost - nodes[node.left].cost - nodes[node.left + 1].cost


@kernel
def grow_packed(work: Work, packed: Packed, weights: Floats, seed: int, is_new: bool) -> int:
    """As `grow_for_a_while`."""
    state, visits = work.state[0], 0
    if is_new and not _plant(work, packed, weights, seed):
        return NO_ROWS
    while state.n_pending > 0:
        if visits > VISITS_A_CALL or not has_room_for_a_set(work):
            return PAUSED
        state.n_pending -= 1
        number = work.pending[state.n_pending]
        node = work.nodes[number]
        n_rows = node.stop - node.start
        read_node(work, packed, number, weights)
        has_split = may_split(work, node)
        if has_split:
            visits += (n_rows + 8) * work.settings.max_features
            if number == 0:
                order_categories(work, packed)
            if n_rows <= len(packed.local_rows) and not is_local(packed, node):
                make_local(work, packed, node, weights)
            has_split = (
                find_split_of_two(work, packed, node)
                if is_two_rows(work, packed, node)
                else find_split(work, packed, node)
            )
        if has_split:
            list_split(work, number)
            split_node(work, packed, node)
        else:
            _close_leaf(work, packed, number)
    _finish(work)
    return DONE
