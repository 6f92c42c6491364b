"""Sizes the arrays of `state.py` and `steps.py`. Pages that are never touched cost nothing."""

from collections.abc import Sequence

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost import state
from quickwood.grow.boost.gradients import WIDTH
from quickwood.grow.boost.histogram import BYTE_STRIDE, STRIP
from quickwood.grow.boost.journal import Journal
from quickwood.grow.boost.leaf_quantiles import make_leaf_quantiles
from quickwood.grow.boost.losses import count_blocks
from quickwood.grow.boost.partition import LANE_ORDERS
from quickwood.grow.boost.record import LEAF, SPLIT, Notes
from quickwood.grow.boost.scan import MOST_LANES
from quickwood.grow.boost.shared import NO_CLASSES, Classes, make_leaf_steps, numbering_rules
from quickwood.grow.boost.state import LossRows, Rows, Rules, Search, Tree
from quickwood.grow.boost.steps import JOB, Batch, Engine
from quickwood.runtime.arrays import Array, Int64s, reserve
from quickwood.runtime.board import make_board

_HISTOGRAM_BYTES = 384 << 20  # Beyond this, some histograms are rebuilt rather than kept.
_JOBS_A_THREAD = 4
_JOURNAL_BYTES, _MOST_ROUNDS = 1 << 20, 128  # One round may need more bytes.


def histogram_size(columns: Array) -> int:
    """The words of one histogram: three planes, each padded so that a vector may overrun it."""
    return 3 * (int(columns["n_slots"].sum()) + MOST_LANES + 7 & -8)


def _category_slots(columns: Array) -> int:
    return int(columns["n_slots"][columns["is_category"]].max(initial=0))


def most_leaves(rules: Rules, n_rows: int) -> int:
    return max(
        1, min(rules.max_leaves, 2 ** min(rules.max_depth, 40), n_rows // rules.min_leaf_rows)
    )


def make_tree(rules: Rules, columns: Array, n_nodes: int) -> Tree:
    return Tree(
        rules=rules,
        columns=columns,
        progress=np.zeros(1, state.PROGRESS),
        nodes=np.zeros(n_nodes, state.NODE),
        left_bins=np.zeros(n_nodes * _category_slots(columns), np.uint8),
        open_nodes=np.empty(n_nodes, np.int32),
        tree_columns=np.arange(len(columns), dtype=np.int32),
        shuffled=np.empty(len(columns), np.int32),
        on_path=np.zeros(len(columns), np.uint8),
    )


def make_search(columns: Array, n_groups: int) -> Search:
    """Scratch for the search, with the columns cut into groups that take about equally long."""
    adding = 600 / np.bincount(columns["place"])[columns["place"]]
    work = np.cumsum(columns["n_slots"] * (1 + 6 * columns["is_category"]) + 30 + adding)
    ends = np.searchsorted(
        work - np.diff(work, prepend=0) / 2, np.arange(n_groups + 1) * work[-1] / n_groups
    )
    return _search_scratch(columns, np.unique(ends).astype(np.int64), 1)


def _search_scratch(columns: Array, group_start: Int64s, n_copies: int) -> Search:
    n_groups, width = n_copies * (len(group_start) - 1), _category_slots(columns)
    return Search(
        group_start=group_start,
        allowed=np.ones(n_copies * 2 * len(columns), np.uint8),
        candidates=reserve(2 * n_groups, state.CANDIDATE),
        candidate_bins=np.zeros(2 * n_groups * width, np.uint8),
        level_sums=np.zeros(3 * n_groups * (width + MOST_LANES), np.int64),
        level_order=np.zeros(2 * n_groups * width, np.int64),
    )


def _make_batch(columns: Array, n_threads: int, n_jobs: int) -> Batch:
    return Batch(
        jobs=np.zeros(n_jobs, JOB),
        popped=np.empty(2 * n_jobs, np.int32),
        search=_search_scratch(columns, np.array([0, len(columns)], np.int64), n_threads),
        shuffled=np.empty(n_threads * len(columns), np.int32),
        on_path=np.zeros(n_threads * len(columns), np.uint8),
    )


def make_notes(columns: Array, n_leaves: int) -> Notes:
    in_set = np.empty(n_leaves * _category_slots(columns), np.uint8)
    return Notes(np.empty(n_leaves, SPLIT), np.empty(n_leaves, LEAF), in_set)


def make_rows(table: BinTable, n_nodes: int, n_threads: int) -> Rows:
    n_rows, is_sparse = table.n_rows, len(table.row_start) > 0
    shard_start = np.minimum(
        np.arange(n_threads + 1) * (-(-n_rows // (64 * n_threads)) * 64), n_rows
    )
    shard_start, widest = np.unique(shard_start), int(table.columns["n_slots"].max())
    n_shards, is_left_size = len(shard_start) - 1, max(256, 1 << widest.bit_length())
    stride = BYTE_STRIDE if table.by_row.itemsize == 1 else widest + 8
    scratch_size = histogram_size(table.columns) // 3 if is_sparse else (STRIP + 1) * stride
    return Rows(
        table=table,
        shard_start=shard_start.astype(np.int64),
        order=np.empty(2 * n_rows, np.int32),
        ranges=np.zeros((n_shards, n_nodes, 2), np.int32),
        packed=reserve(3 * (n_rows + WIDTH), np.int64),
        scratch=reserve(n_threads * scratch_size, np.int64),
        scratch_size=scratch_size,
        lane_orders=LANE_ORDERS,
        is_left=reserve(n_threads * is_left_size, np.uint8),
        is_left_size=is_left_size,
        expanded=np.zeros(n_rows * is_sparse, table.by_row.dtype),
    )


def _make_journal(columns: Array, loss_rows: LossRows, classes: Classes, n_leaves: int) -> Journal:
    n_outputs, held_out = len(loss_rows.scores), np.flatnonzero(loss_rows.held_out).astype(np.int32)
    n_kept = len(held_out) * (classes.width // 2 or n_outputs)
    leaf_bytes = SPLIT.itemsize + LEAF.itemsize + _category_slots(columns) + 8 * classes.n_classes
    round_bytes = 8 * n_kept + n_outputs * n_leaves * leaf_bytes
    n_rounds = max(1, min(_JOURNAL_BYTES // round_bytes, _MOST_ROUNDS))
    n_trees = n_rounds * n_outputs
    vectors = np.empty(n_trees * n_leaves * classes.n_classes)
    return Journal(
        n_trees=np.zeros(1, np.int64),
        starts=np.zeros((n_trees + 1, 2), np.int64),
        notes=make_notes(columns, n_trees * n_leaves)._replace(vectors=vectors),
        stack=np.empty(2 * n_leaves + 2, np.int64),
        block_losses=np.empty((count_blocks(len(loss_rows.targets)), 2)),
        losses=np.empty((n_rounds, 2)),
        held_out=held_out,
        kept=np.empty((n_rounds, n_kept)),
    )


def make_engine(
    table: BinTable,
    loss_rows: LossRows,
    rules: Rules,
    n_threads: int,
    quantile_levels: Sequence[float] = (),
    numbers_leaves: bool = False,
    classes: Classes = NO_CLASSES,
) -> Engine:
    """With `quantile_levels`, leaves take a quantile of their residuals and not a Newton step."""
    columns, n_leaves = table.columns, most_leaves(rules, table.n_rows)
    # A batch changes the order of the nodes, by which leaves are numbered.
    has_batches = n_threads > 1 and not len(table.row_start) and not numbers_leaves
    n_spare = n_leaves // 2 * has_batches
    n_nodes = 2 * (n_leaves + n_spare)
    rows = make_rows(table, n_nodes, n_threads)
    n_shards, size = len(rows.shard_start) - 1, histogram_size(columns)
    # With `r` splits to go only the best `r` leaves can split, so half the histograms are enough.
    # Finding the one to drop takes a pass over the nodes, which does not suit the largest trees.
    n_useful = n_leaves // 2 + 2 if n_leaves <= 256 else n_leaves
    n_kept = max(3, min(n_useful, _HISTOGRAM_BYTES // (8 * size)))
    n_groups = n_threads * (4 if len(columns) > 64 * n_threads > 64 else 1)
    n_batched = min(_JOBS_A_THREAD * n_threads, n_kept // 2) * has_batches
    return Engine(
        tree=make_tree(numbering_rules(rules) if numbers_leaves else rules, columns, n_nodes),
        search=make_search(columns, n_groups),
        loss_rows=loss_rows,
        rows=rows,
        job=np.zeros(1, JOB),
        batch=_make_batch(columns, n_threads * has_batches, n_batched),
        n_spare=n_spare,
        scales=np.zeros(len(loss_rows.scores), state.SCALE),
        spreads=reserve(n_shards * state.SPREAD_SIZE, np.int64),
        histograms=reserve((n_kept + n_shards - 1) * size, np.int64),
        histogram_size=size,
        free=np.empty(n_kept, np.int32),
        quantiles=make_leaf_quantiles(quantile_levels, loss_rows, n_nodes),
        leaf_weights=np.empty(n_shards * n_nodes, np.int64),
        numbers_leaves=numbers_leaves,
        classes=classes,
        leaf_steps=make_leaf_steps(classes, rules, n_leaves),
        journal=_make_journal(columns, loss_rows, classes, n_leaves),
        board=make_board(max(n_groups, n_batched)),
    )
