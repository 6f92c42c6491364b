"""The arrays that the packed grower adds to `Work`.

A node's rows are items: one int64 holds a row's class, its count in the bag and its number. Before
a search each row gets an amount: its weight and its signal (see `workspace.py`) as whole units, in
the two halves of an int64. So a cell takes one add, and sums are exact in any order and on any CPU.

A node of few enough rows copies their keys into a small table that stays in the cache. In
that subtree, which is called local, items number the rows of the small table.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.data.ranks import RankTable
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.cart.workspace import EXACT, GINI, MAX_CELLS, SQUARED_ERROR, Work
from quickwood.runtime.arrays import (
    Array,
    Bools,
    Float32s,
    Floats,
    Int32s,
    Int64s,
    UInt8s,
    record_type,
    reserve,
)

WIDTH = 8  # Columns that are searched at once, one in each vector lane.
HALF = WIDTH // 2
SPARE_CUTS = 5  # Rows of keys that a small node may read past its own.
PAIR_SUMS = 2 * WIDTH  # The int32 sums of one pair, in all lanes.
CLASS_COPIES = 4  # Of each class's total, so that neighbouring rows do not wait for each other.
COUNT_SHIFT, CLASS_SHIFT, MAX_COUNT = 32, 40, 255  # The layout of an item.
UNIT_BITS = 29  # Of a node's weight; its signal has one more. Scores then just fit a float32.
_MAX_ROWS = 1 << 25  # With more, a row would have too few units.
_MAX_COLUMNS = 4096  # With more, a local table would cost more to fill than it saves.
_MAX_CLASSES = 256
_ROWS_APART, _CACHED_KEYS, _MOST_LOCAL = 48, 1 << 17, 8192

# For each choice of four items, the lanes of their halves that put the chosen ones last, in order.
_IS_CHOSEN = np.arange(16)[:, None] >> np.arange(WIDTH) // 2 & 1
_LANE_ORDERS = np.argsort(_IS_CHOSEN, kind="stable").astype(np.uint8)

PACKED_STATE = record_type(
    has_counts=np.bool_,  # All weights are small whole numbers, which the items hold.
    # Nodes are grown from left to right, so one that starts before this is in the local subtree.
    local_stop=np.int64,
    n_reordered=np.int64,  # In `Packed.reordered_columns`.
    n_pairs=np.int64,  # Of the node at hand, without the pair that counts rows.
    units=np.int64,  # Its weight.
    full_score=np.float32,  # What a split that left it no impurity would score.
)


class Packed(NamedTuple):
    state: Annotated[Array, PACKED_STATE]
    random: Int32s  # A generator for each lane.
    # Two stacks that grow downward, with the node at hand on top of one. A split leaves its right
    # child's items there and moves the left's to the other, so a vector may spill below either.
    items: Int64s
    tops: Int64s
    sides: Int32s  # For each eight items from the last, the bits of those that go left.
    lane_orders: UInt8s  # `_LANE_ORDERS`.
    # By position in the node at hand.
    amounts: Int64s
    differences: Floats  # Of number targets, from the first row's.
    pair_offset: Int32s  # Where in a cell the amount goes, if there are several pairs.
    ones: Int64s  # The amounts that count rows, if leaves have a minimum number. Otherwise empty.
    keys: Int32s  # (rows, lanes) in a local node, and one column's in a large one.
    # Sums of amounts.
    totals: Int64s  # (pairs), of the whole node.
    cells: Int64s  # (cells, pairs, lanes); cell 0 is missing. All zero between searches.
    left: Int32s  # (pairs, weight or signal, lanes).
    missing: Int32s  # Likewise.
    class_units: Int64s  # All zero between uses.
    class_factors: Int64s  # From a row's units to its amount, by the half that its class has.
    level_amounts: Int64s  # All zero between uses.
    # By column, and padded to whole vectors.
    masks: Int32s
    biases: Int32s
    optimism: Float32s
    constant_until: Int32s  # A column is constant in the nodes that start before this.
    is_reordered: Bools  # A category whose keys in this tree are not its codes.
    level_byte_start: Int64s
    reordered_columns: Int32s
    level_bytes: UInt8s  # (category columns, rows): byte keys in this tree's order of the levels.
    # The local table.
    local_keys: Int32s  # (rows, columns).
    local_rows: Int32s  # Its length is the most rows of a local node.
    local_weights: Floats
    local_targets: Floats


def suits_packed(work: Work, rules: TreeRules) -> bool:
    """Whether the packed grower can grow these trees."""
    settings, table = work.settings, work.table
    has_rare_rule = (
        settings.min_weight_share > 0
        or settings.min_impurity_decrease > 0
        or settings.max_leaves > 0
        or settings.is_multiway
        or rules.ccp_alpha > 0
        or len(settings.direction) > 0
    )
    return (
        settings.splitter != EXACT
        and settings.criterion in (GINI, SQUARED_ERROR)
        and settings.n_targets == 1
        and not has_rare_rule
        and len(table.by_row) > 0
        and table.n_rows <= _MAX_ROWS
        and len(table.columns) <= _MAX_COLUMNS
        and settings.class_start[-1] <= _MAX_CLASSES
    )


def _most_local_rows(table: RankTable) -> int:
    """Bytes are the faster while a node has more rows than a byte has values, and its rows lie
    close enough in a column to share cache lines. A local table should also fit the cache."""
    wanted = max(table.n_rows // _ROWS_APART, 2 * MAX_CELLS)
    cached = max(_CACHED_KEYS // len(table.columns), MAX_CELLS)
    return min(table.n_rows, wanted, cached, _MOST_LOCAL)


def allocate_packed(work: Work) -> Packed:
    columns, n_rows = work.table.columns, work.table.n_rows
    n_classes, is_category = len(work.class_slot), columns["n_levels"] > 0
    n_pairs, padding = 1 + max((n_classes + 1) // 2, 1), (0, -len(columns) % WIDTH)
    n_padded = len(columns) + padding[1]
    n_local = _most_local_rows(work.table)
    return Packed(
        state=np.zeros(1, PACKED_STATE),
        random=np.zeros(WIDTH, np.int32),
        items=reserve(2 * (n_rows + WIDTH) + WIDTH, np.int64),
        tops=np.zeros(2, np.int64),
        sides=np.empty(n_rows // WIDTH + 1, np.int32),
        lane_orders=_LANE_ORDERS,
        amounts=reserve(n_rows + WIDTH, np.int64),
        differences=reserve((n_rows + WIDTH) * (n_classes == 0), np.float64),
        pair_offset=reserve(n_rows + WIDTH, np.int32),
        ones=np.ones(n_rows * (work.settings.min_leaf_rows > 1), np.int64),
        keys=reserve(max(n_rows + WIDTH, (n_local + SPARE_CUTS) * WIDTH), np.int32),
        totals=np.zeros(n_pairs, np.int64),
        cells=reserve((MAX_CELLS + 1) * n_pairs * WIDTH, np.int64),
        left=reserve(n_pairs * PAIR_SUMS, np.int32),
        missing=reserve(n_pairs * PAIR_SUMS, np.int32),
        class_units=np.zeros(CLASS_COPIES * n_classes, np.int64),
        class_factors=np.zeros(n_classes, np.int64),
        level_amounts=np.zeros(columns["n_levels"].max() + 2, np.int64),
        masks=np.pad(columns["mask"], padding),
        biases=np.pad(columns["bias"], padding),
        optimism=np.zeros(n_padded, np.float32),
        constant_until=np.zeros(n_padded, np.int32),
        level_byte_start=(np.cumsum(is_category, dtype=np.int64) - 1) * n_rows,
        is_reordered=np.zeros(n_padded, bool),
        reordered_columns=np.empty(is_category.sum(), np.int32),
        level_bytes=reserve(int(is_category.sum()) * n_rows, np.uint8),
        local_keys=reserve(n_local * n_padded, np.int32),
        local_rows=np.empty(n_local, np.int32),
        local_weights=np.empty(n_local),
        local_targets=np.empty(n_local),
    )
