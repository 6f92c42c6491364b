"""The steps of a boosted tree's growth, as tasks that this machine's threads share.

Rows are shared out by shard and columns by group. A large node's histogram is built by shard, and
the parts summed by group; a small node's is built by group, which moves less between cores.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.grow.boost import state
from quickwood.grow.boost.gradients import round_gradients, subsample
from quickwood.grow.boost.histogram import (
    add_histogram,
    build_histogram,
    end_of_strip,
    subtract_histogram,
)
from quickwood.grow.boost.journal import (
    Journal,
)
from quickwood.grow.boost.leaf_quantiles import (
    LeafQuantiles,
    gather_residuals,
    select_quantiles,
)
from quickwood.grow.boost.losses import review_share
from quickwood.grow.boost.partition import range_of, split_rows
from quickwood.grow.boost.scores import add_tree, weigh_leaves
from quickwood.grow.boost.search import clear_candidate, is_wide, search_group
from quickwood.grow.boost.shared import Classes, LeafSteps, move_some_rows, sum_share
from quickwood.grow.boost.state import NONE, SCALE, SPREAD_SIZE, LossRows, Rows, Search, Tree
from quickwood.grow.boost.tree import (
    left_bins_of,
    may_split,
)
from quickwood.runtime import board
from quickwood.runtime.arrays import Array, Int32s, Int64s, Ints, record_type
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import prefetch
from quickwood.runtime.span import view
from quickwood.runtime.vectors import smaller

# The kinds of step. A search has a task for each group of columns, and the others one a shard.
ROUND, SPLIT, SEARCH, GATHER, SELECT, WEIGH, ADD, SUM_LEAVES, MOVE, REVIEW = range(10)
_NODE_BYTES = state.NODE.itemsize

# What the leading thread tells the others about the step at hand.
JOB = record_type(
    output=np.int64, key=np.int64, n_free=np.int64,
    parent=np.int64,  # The node whose rows are to be split, or NONE.
    built=np.int64,  # The node whose histogram is to be built from its rows, or NONE.
    derived=np.int64,  # Its sibling, which has the parent's histogram, or NONE.
    is_by_shard=np.bool_,
    wants_losses=np.bool_,
    is_growing=np.bool_,  # A tree has been started, and is not yet finished.
)  # fmt: skip


class Engine(NamedTuple):
    """All that the threads share while they grow a tree."""

    tree: Tree
    search: Search
    loss_rows: LossRows
    rows: Rows
    job: Annotated[Array, JOB]
    scales: Annotated[Array, SCALE]  # Of each output's last tree.
    spreads: Int64s  # (shards, SPREAD_SIZE).
    histograms: Int64s  # One for each shard but the first, then those of nodes.
    histogram_size: int
    free: Int32s  # The first `job.n_free` are the numbers of histograms that no node holds.
    quantiles: LeafQuantiles
    leaf_weights: Int64s  # (shards, nodes).
    # For a tree that several outputs share: it sets each row's score to the number of its leaf.
    numbers_leaves: bool
    classes: Classes
    leaf_steps: LeafSteps
    journal: Journal
    board: Int64s


@inline
def count_shards(engine: Engine) -> int:
    return len(engine.rows.shard_start) - 1


@inline
def histogram_at(engine: Engine, number: int) -> Ints:
    return engine.histograms[number * engine.histogram_size :][: engine.histogram_size]


@inline
def _build(
    engine: Engine, worker: int, shards: tuple[int, int], columns: tuple[int, int], target: int
) -> None:
    """Add the built node's rows in a range of shards to a range of a histogram's columns."""
    tree, number = engine.tree, engine.job[0].built
    node, is_precise = tree.nodes[number], tree.progress[0].is_precise
    histogram, wide = histogram_at(engine, target), is_wide(tree, node)
    build_histogram(
        engine.rows, worker, shards, number, node.buffer, columns, histogram, wide, is_precise
    )


@inline
def _split_shard(engine: Engine, shard: int, worker: int) -> None:
    """Move the shard's rows to the children, and build its part of a large child's histogram."""
    tree, job = engine.tree, engine.job[0]
    if job.parent != NONE:
        split_rows(
            engine.rows, shard, job.parent, tree.nodes[job.parent], left_bins_of(tree, job.parent)
        )
    if job.built != NONE and job.is_by_shard:
        target = shard - 1 if shard > 0 else tree.nodes[job.built].histogram
        _build(engine, worker, (shard, shard + 1), (0, len(tree.columns)), target)


@inline
def _search_columns(engine: Engine, group: int, worker: int) -> None:
    """Complete the job's histograms for a group of columns, and find their best splits.

    It does all of that for one strip of columns at a time, while the strip is in the cache.
    """
    tree, search, job = engine.tree, engine.search, engine.job[0]
    built = tree.nodes[job.built]
    own, wide = histogram_at(engine, built.histogram), is_wide(tree, built)
    for side in range(2):
        clear_candidate(search, group, side)
    stop, end = search.group_start[group], search.group_start[group + 1]
    while stop < end:
        first, stop = stop, smaller(end_of_strip(engine.rows.table, stop), end)
        low = tree.columns[first].slot
        high = tree.columns[stop - 1].slot + tree.columns[stop - 1].n_slots
        if job.is_by_shard:
            for part in range(count_shards(engine) - 1):
                add_histogram(own, histogram_at(engine, part), wide, low, high)
        else:
            _build(engine, worker, (0, count_shards(engine)), (first, stop), built.histogram)
        if may_split(tree, built):
            search_group(tree, search, group, 0, job.built, own, first, stop)
        if job.derived != NONE:
            derived = tree.nodes[job.derived]
            other = histogram_at(engine, derived.histogram)
            was_wide = is_wide(tree, tree.nodes[derived.parent])
            subtract_histogram(other, own, low, high, was_wide, wide, is_wide(tree, derived))
            search_group(tree, search, group, 1, job.derived, other, first, stop)


@subroutine
def _do_task(engine: Engine, kind: int, task: int, worker: int) -> None:
    tree, loss_rows, rows, job = engine.tree, engine.loss_rows, engine.rows, engine.job[0]
    if kind == SEARCH:
        _search_columns(engine, task, worker)
    elif kind == SPLIT:
        _split_shard(engine, task, worker)
    elif kind == ROUND:
        spread, root = engine.spreads[task * SPREAD_SIZE :], range_of(rows, task, 0)
        round_gradients(
            loss_rows, rows, task, job.output, job.key, engine.scales[job.output], spread
        )
        spread[state.SAMPLED] = subsample(loss_rows, rows, task, job.key)
        root[0], root[1] = rows.shard_start[task], rows.shard_start[task] + spread[state.SAMPLED]
    elif kind == GATHER:
        gather_residuals(engine.quantiles, tree, loss_rows, rows, task)
    elif kind == SELECT:
        select_quantiles(engine.quantiles, tree, task, count_shards(engine))
    elif kind == WEIGH:
        weigh_leaves(tree, loss_rows, rows, task, engine.leaf_weights[task * len(tree.nodes) :])
    elif kind == ADD:
        scores = loss_rows.scores[job.output * rows.table.n_rows :]
        if engine.numbers_leaves:
            for row in range(rows.shard_start[task], rows.shard_start[task + 1]):
                scores[row] = 0.0
        add_tree(tree, rows, task, scores)
    elif kind == SUM_LEAVES:
        n_leaves = tree.progress[0].n_leaves
        sum_share(engine.classes, engine.leaf_steps, n_leaves, task, count_shards(engine))
    elif kind == MOVE:
        start, stop = rows.shard_start[task], rows.shard_start[task + 1]
        move_some_rows(engine.classes, start, stop, engine.leaf_steps.factors)
    else:
        sums = engine.journal.block_losses
        sums = sums[: len(sums) if job.wants_losses else 0]
        review_share(loss_rows, engine.classes.losses, task, count_shards(engine), sums)


@subroutine
def _take_tasks(engine: Engine, step: int, worker: int) -> None:
    """Claim and do the step's tasks, starting with the one whose data this thread has cached."""
    n_tasks = board.task_count(step)
    n_threads = len(engine.rows.scratch) // engine.rows.scratch_size
    first = worker * n_tasks // n_threads
    # Only the leader must look at every task. Each look costs the task's owner a cache miss.
    for turn in range(first, first + (n_tasks if worker == 0 or n_tasks > n_threads else 1)):
        task = turn - n_tasks if turn >= n_tasks else turn
        if board.claim(engine.board, step, task):
            _do_task(engine, board.kind_of(step), task, worker)
            if board.report_done(engine.board, step):
                break


@inline
def _prefetch_job(engine: Engine, left: int) -> None:
    """Fetch the job and the two nodes from `left` together, not one cache miss after another."""
    prefetch(engine.job, 0)
    prefetch(engine.tree.progress, 0)
    nodes = view(engine.tree.nodes, np.uint8)
    for offset in range(left * _NODE_BYTES, (left + 2) * _NODE_BYTES + 64, 64):
        prefetch(nodes, offset)


@subroutine
def run_step(engine: Engine, kind: int, is_shared: bool) -> None:
    """Do all of a step's tasks, with the other threads' help if it `is_shared`."""
    n_tasks = len(engine.search.group_start) - 1 if kind == SEARCH else count_shards(engine)
    if is_shared and n_tasks > 1:
        step = board.post_step(engine.board, kind, n_tasks, engine.tree.progress[0].n_nodes - 2)
        _take_tasks(engine, step, 0)
        board.await_tasks(engine.board, step)
    else:
        for task in range(n_tasks):
            _do_task(engine, kind, task, 0)


@inline
def assist(engine: Engine, worker: int) -> bool:
    """Take tasks until a moment passes with none. Returns whether the board is closed."""
    seen, step = 0, board.await_step(engine.board, 0)
    while step != seen and step != board.CLOSED:
        _prefetch_job(engine, board.hint(engine.board))
        _take_tasks(engine, step, worker)
        seen, step = step, board.await_step(engine.board, step)
    return step == board.CLOSED
