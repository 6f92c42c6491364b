"""The records and arrays of a boosted tree in the making.

`Tree` knows nothing of rows and `Rows` nothing of gains, so the rows may be held by threads, by
other machines or by a GPU, which exchange only splits and histograms with the tree.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from quickwood.data.bins import COLUMN, Bins, BinTable
from quickwood.runtime.arrays import Array, Floats, Int8s, Int32s, Int64s, Ints, UInt8s, record_type

NONE = -1
WITH_MISSING = 2  # In `left_bins`, beside 0 and 1.

# Sums, values and gains of nodes are in the round's quanta.
NODE = record_type(
    gradient=np.int64, hessian=np.int64, count=np.int64,
    key=np.int64,  # For random draws: it depends on the node's path, not on the order of growth.
    value=np.float64, lower=np.float64, upper=np.float64,
    weight=np.float64,
    # Its best split, if `column` is not NONE.
    gain=np.float64, left_gradient=np.int64, left_hessian=np.int64, left_count=np.int64,
    column=np.int32, bin=np.int32, flags=np.uint8,
    is_chosen=np.bool_,  # The split is in the tree. A node may have children before it is.
    buffer=np.uint8, depth=np.int32, parent=np.int32,
    left=np.int32,  # The right child is the next node.
    histogram=np.int32,
)  # fmt: skip

# The best split of a node in one group of columns. It fills a cache line.
CANDIDATE = record_type(
    score=np.float64, tie_break=np.int64, column=np.int64, bin=np.int64, flags=np.int64,
    left_gradient=np.int64, left_hessian=np.int64, left_count=np.int64,
)  # fmt: skip

# A gradient is rounded to a multiple of 2**(its exponent - bits), and likewise a hessian.
SCALE = record_type(
    gradient_exponent=np.int64, hessian_exponent=np.int64, is_precise=np.bool_, bits=np.int64
)

# What `gradients.py` reports of some rows, to choose the scale by. Maxima, then sums.
SPREAD_SIZE = 8
TOP_GRADIENT, TOP_HESSIAN, GRADIENT_LOGS, GRADIENTS, HESSIAN_LOGS, HESSIANS, SAMPLED = range(7)

PROGRESS = record_type(
    n_nodes=np.int64, n_leaves=np.int64, n_open=np.int64, n_columns=np.int64, is_precise=np.bool_,
    gradient_quantum=np.float64, hessian_quantum=np.float64,
    l1=np.float64, l2=np.float64, min_hessian=np.float64,
)  # fmt: skip


class Rules(NamedTuple):
    """Limits on one tree. Penalties and hessians are in the loss's own units."""

    learning_rate: float = 0.1
    max_leaves: int = 31
    max_depth: int = 2**30
    min_leaf_rows: int = 20
    min_leaf_hessian: float = 1e-3
    l1: float = 0.0
    l2: float = 0.0
    max_step: float = np.inf  # Of a leaf, before the learning rate.
    column_share_by_tree: float = 1.0
    column_share_by_split: float = 1.0
    min_category_rows: int = 10
    has_random_cuts: bool = False  # A number column offers only the cuts beside one random row.
    direction: Int8s = np.zeros(0, np.int8)  # Monotonic constraints, if any.
    # A path's columns must be within one group, and no more than `max_path_columns`.
    group_start: Int64s = np.zeros(0, np.int64)
    group_columns: Int64s = np.zeros(0, np.int64)
    max_path_columns: int = 0

    def with_groups(self, groups: Sequence[Sequence[int] | Ints]) -> "Rules":
        starts = np.cumsum([0, *map(len, groups)] if groups else [], dtype=np.int64)
        columns = np.concatenate([np.asarray(group, np.int64) for group in [(), *groups]])
        return self._replace(group_start=starts, group_columns=columns)

    def groups(self) -> list[Int64s]:
        return np.split(self.group_columns, self.group_start[1:-1]) if len(self.group_start) else []


class Tree(NamedTuple):
    rules: Rules
    columns: Annotated[Array, COLUMN]
    progress: Annotated[Array, PROGRESS]
    nodes: Annotated[Array, NODE]
    left_bins: UInt8s  # (nodes, category slots): which bins a category split sends left.
    open_nodes: Int32s  # A heap of the leaves that have a split, best first.
    tree_columns: Int32s  # The tree's sample of the columns is in front.
    shuffled: Int32s
    on_path: UInt8s


class Search(NamedTuple):
    """Scratch for searching two nodes, by groups of columns."""

    group_start: Int64s
    allowed: UInt8s  # (2, columns).
    candidates: Annotated[Array, CANDIDATE]  # (groups, 2).
    candidate_bins: UInt8s  # (groups, 2, category slots).
    level_sums: Int64s  # For each group, a histogram of one category column in sorted order.
    level_order: Int64s  # (groups, 2, category slots).


class LossRows(NamedTuple):
    """An objective and the rows that it scores, as the kernels see them."""

    loss: int  # The number of its formula.
    parameter: float
    has_bounded_gradients: bool
    targets: Floats
    weights: Floats  # Empty if none were given.
    held_out: UInt8s  # Rows that only follow the trees; empty if there are none.
    scores: Floats  # (outputs, rows).
    log_totals: Floats  # Of each row's exponentiated scores. Empty but for softmax.
    given: Floats  # (2, outputs, rows) derivatives. Empty if the loss has a formula.
    subsample: float
    first_row: int  # Random draws are keyed by a row's number in the whole table,
    total_rows: int  # and the bits of a gradient depend on that table's size.
    weight_quantum: float  # 0 if all weights are 1.
    has_wide_weights: bool

    def row_weights(self) -> Floats:
        return self.weights if len(self.weights) else np.broadcast_to(1.0, len(self.targets))


class Rows(NamedTuple):
    """Shard `s` is the rows from `shard_start[s]` to the next, in the same range of both buffers
    of `order`. Its sampled rows are in front and the others behind."""

    table: BinTable
    shard_start: Int64s
    order: Int32s
    ranges: Int32s  # (shards, nodes, 2).
    packed: Int64s  # (planes, rows): what each row adds to a histogram.
    scratch: Int64s  # For each thread, all zero between uses.
    scratch_size: int
    lane_orders: UInt8s
    is_left: UInt8s  # For each thread, the side of each bin in the split at hand.
    is_left_size: int
    expanded: Bins  # A sparse column, made dense; all zero between uses.
