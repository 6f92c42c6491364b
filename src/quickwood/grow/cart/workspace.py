"""The records and scratch arrays that the grower's kernels share.

Four columns, a bundle, are searched at once, one in each vector lane. Statistics come in pairs of
(weight, signal). A number target has one pair, whose signal is `weight * (target - pivot)`. Two
classes share a pair, whose signal is the weight of the second. If leaves have a minimum number of
rows, one more pair counts them.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.data.ranks import RankTable
from quickwood.runtime.arrays import (
    Array,
    Bools,
    Floats,
    Int8s,
    Int32s,
    Int64s,
    record_type,
)

GINI, ENTROPY, SQUARED_ERROR, POISSON, ABSOLUTE_ERROR = range(5)
EXACT, CELLS, RANDOM = range(3)

LANES = 4
PAIR = 2 * LANES  # Numbers that one pair takes in a cell.
MAX_CELLS = 256
SPARE_CELLS = 4  # After those, for the rows of a key that is too common for one cell.
MISSING = 2**31 - 1  # A key is a rank minus 1, or this.
LEAF = -1
# Weights and targets beyond these are scaled, or products of a few could overflow or vanish.
SAFE_LOW, SAFE_HIGH = 1e-30, 1e30

NODE = record_type(
    weight=np.float64,
    cost=np.float64,  # Weight times impurity.
    gain=np.float64,
    # Its own number, which breaks ties in best-first growth. Once listed: what its parent calls it.
    key=np.int32,
    start=np.int32,  # Its range in the row buffers.
    stop=np.int32,
    depth=np.int32,
    left=np.int32,  # The right child is the next node.
    column=np.int32,
    cut=np.int32,  # Keys up to this go left. Once split: the last row on the left, or a set number.
    # The class that orders categories, or a pure leaf's. Once split: the first row on the right.
    focus=np.int32,
    n_constant=np.int32,  # How many columns at the front of `Work.columns` are constant here.
    flags=np.uint8,
    buffer=np.uint8,
    is_pure=np.bool_,
    answers_for_parent=np.bool_,  # The rest of a multiway node, which `cut` names.
)

# Mutable scalars: of the tree, then of the node at hand.
STATE = record_type(
    seed=np.int64,
    random=np.int64,
    n_nodes=np.int64,
    n_pending=np.int64,
    n_waiting=np.int64,
    n_sets=np.int64,
    n_splits=np.int64,  # In `Work.splits`.
    n_leaves=np.int64,
    n_pure_leaves=np.int64,
    min_leaf_weight=np.float64,
    weight_scale=np.float64,
    min_gain=np.float64,
    n_pairs=np.int64,  # Without the pair that counts rows.
    parent_score=np.float64,
    pivot=np.float64,
    lower=np.float64,  # Bounds on a child's value, less the pivot.
    upper=np.float64,
    tolerance=np.float64,  # Gains this close are tied.
    best_score=np.float64,  # The best split's gain, less its column's handicap.
    n_levels=np.int64,  # In `Work.touched`.
    keyed_node=np.int64,  # Whose rows `Work.keys` describes, or -1.
)

LANE = record_type(column=np.int64, handicap=np.float64)


class Settings(NamedTuple):
    criterion: int
    splitter: int
    max_depth: int
    min_rows_to_split: int
    min_leaf_rows: int
    min_level_rows: int
    min_weight_share: float
    min_impurity_decrease: float  # In the kernels' units.
    max_features: int
    max_leaves: int  # Above 0 for best-first growth.
    is_multiway: bool
    keeps_gain: bool  # Otherwise the gains are quickly worked out from the leaves.
    n_targets: int
    n_entries: int  # Pairs that a row adds to.
    has_class_pairs: bool  # Classes are numbered afresh in each node.
    direction: Int8s  # A column's monotonic constraint; empty if there is none.
    targets: Floats  # (rows, targets).
    class_start: Int64s
    target_scale: float
    impurity_scale: float  # From the kernels' units to impurity as scikit-learn has it.


class Rows(NamedTuple):
    """Rows as a search sees them."""

    keys: Int32s  # (rows, lanes).
    amounts: Floats  # (rows, entries, 2).
    pair_offset: Int32s  # (rows, entries): where in a cell the amounts go.


class Sorting(NamedTuple):
    order: Int64s  # (lanes, rows) of `key << 32 | position`.
    spare: Int64s


class Medians(NamedTuple):
    """Scratch for absolute error, and empty for other criteria."""

    target_rank: Int32s
    by_target: Int32s  # (targets, rows): each row's place in the order of the target.
    links: Int32s
    costs: Floats  # Of both sides together, by the number of rows on the left.
    medians: Floats


class Work(NamedTuple):
    table: RankTable
    settings: Settings
    state: Annotated[Array, STATE]
    nodes: Annotated[Array, NODE]
    node_values: Floats  # (nodes, targets), for number targets.
    bounds: Floats  # (nodes, 2), under monotonic constraints.
    pending: Int32s  # A stack of nodes to search.
    waiting: Int32s  # A heap of searched nodes, in best-first growth.
    # The finished tree's nodes, in the order of a model's arrays.
    splits: Int32s
    leaves: Int32s
    # Two buffers each; a split moves a node's rows from one to the other.
    row_ids: Int32s
    items: Floats  # Weight and first target.
    position: Int32s  # Of each row in its buffer, for sparse tables.
    columns: Int32s
    is_constant: Bools
    lanes: Annotated[Array, LANE]
    rows: Rows
    sparse_rows: Rows
    sparse_slot: Int32s
    totals: Floats  # A cell of the whole node, with halves apart as in `left`.
    left: Floats  # (pairs, 2, lanes).
    cells: Floats  # (cells, pairs, lanes, 2); cell 0 is missing. All zero between searches.
    class_slot: Int32s
    class_weights: Floats
    level_sums: Floats  # (levels, 2), all zero between uses.
    level_start: Int64s  # Of each column in the next two.
    level_keys: Int32s
    key_levels: Int32s
    level_marks: Int64s  # A bit for each level of the set that is being recorded.
    marked_words: Int64s  # A bit for each word of those that has any.
    optimism: Floats  # The share of a node's cost that a column gains by chance.
    touched: Int32s
    set_start: Int64s
    set_codes: Int32s
    sorting: Sorting
    medians: Medians
