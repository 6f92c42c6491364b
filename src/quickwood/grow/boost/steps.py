"""The steps of a boosted tree's growth, as tasks that this machine's threads share.

Rows are shared out by shard and columns by group. A large node's histogram is built by shard, and
the parts summed by group; a small node's is built by group, which moves less between cores.
The smallest nodes are not divided: each thread takes whole ones from a batch.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.grow.boost import state
from quickwood.grow.boost.columns import allow_columns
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
from quickwood.grow.boost.limits import is_wide
from quickwood.grow.boost.losses import review_share
from quickwood.grow.boost.partition import range_of, split_rows
from quickwood.grow.boost.scores import add_tree, weigh_leaves
from quickwood.grow.boost.search import clear_candidate, search_group
from quickwood.grow.boost.shared import Classes, LeafSteps, move_some_rows, sum_share
from quickwood.grow.boost.state import NONE, SCALE, SPREAD_SIZE, LossRows, Rows, Search, Tree
from quickwood.grow.boost.tree import (
    left_bins_of,
    may_split,
    settle_split,
)
from quickwood.runtime import board
from quickwood.runtime.arrays import Array, Int32s, Int64s, Ints, Record, UInt8s, record_type
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import prefetch
from quickwood.runtime.span import view
from quickwood.runtime.vectors import smaller

# The kinds of step. SEARCH has a task for each group of columns, EXPAND one for each job of the
# batch, and the others one a shard.
ROUND, SPLIT, SEARCH, EXPAND, GATHER, SELECT, WEIGH, ADD, SUM_LEAVES, MOVE, REVIEW = range(11)
_NODE_BYTES = state.NODE.itemsize

# What the leading thread tells the others about the step at hand.
JOB = record_type(
    output=np.int64, key=np.int64, n_free=np.int64, n_batched=np.int64,
    parent=np.int64,  # The node whose rows are to be split, or NONE.
    built=np.int64,  # The node whose histogram is to be built from its rows, or NONE.
    derived=np.int64,  # Its sibling, which has the parent's histogram, or NONE.
    is_by_shard=np.bool_,
    wants_losses=np.bool_,
    is_growing=np.bool_,  # A tree has been started, and is not yet finished.
)  # fmt: skip


class Batch(NamedTuple):
    """Small nodes to expand side by side. It is empty where `make_engine` allows none."""

    jobs: Annotated[Array, JOB]  # The first `job.n_batched` are to be done.
    popped: Int32s  # Scratch for choosing them.
    # Each thread's own copy of the scratch in `Search` and `Tree`, one after another.
    search: Search
    shuffled: Int32s
    on_path: UInt8s


class Engine(NamedTuple):
    """All that the threads share while they grow a tree."""

    tree: Tree
    search: Search
    loss_rows: LossRows
    rows: Rows
    job: Annotated[Array, JOB]
    batch: Batch
    n_spare: int  # The tree has room for so many nodes to be expanded and never chosen.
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
    engine: Engine, worker: int, number: int, shards: tuple[int, int], columns: tuple[int, int],
    target: int,
) -> None:  # fmt: skip
    """Add a node's rows in a range of shards to a range of a histogram's columns."""
    tree = engine.tree
    node, is_precise = tree.nodes[number], tree.progress[0].is_precise
    histogram, wide = histogram_at(engine, target), is_wide(tree, node)
    build_histogram(
        engine.rows, worker, shards, number, node.buffer, columns, histogram, wide, is_precise
    )


@inline
def _split_shard(engine: Engine, job: Record, shard: int, worker: int) -> None:
    """Move the shard's rows to the children, and build its part of a large child's histogram."""
    tree, parent = engine.tree, job.parent
    if parent != NONE:
        node, left_bins = tree.nodes[parent], left_bins_of(tree, parent)
        split_rows(engine.rows, worker, shard, parent, node, left_bins)
    if job.built != NONE and job.is_by_shard:
        target = shard - 1 if shard > 0 else tree.nodes[job.built].histogram
        _build(engine, worker, job.built, (shard, shard + 1), (0, len(tree.columns)), target)


@inline
def _search_columns(engine: Engine, job: Record, search: Search, group: int, worker: int) -> None:
    """Complete the job's histograms for a group of columns, and find their best splits.

    It does all of that for one strip of columns at a time, while the strip is in the cache.
    """
    tree, built = engine.tree, engine.tree.nodes[job.built]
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
            _build(
                engine, worker, job.built, (0, count_shards(engine)), (first, stop), built.histogram
            )
        if may_split(tree, built):
            search_group(tree, search, group, 0, job.built, own, first, stop)
        if job.derived != NONE:
            derived = tree.nodes[job.derived]
            other = histogram_at(engine, derived.histogram)
            was_wide = is_wide(tree, tree.nodes[derived.parent])
            subtract_histogram(other, own, low, high, was_wide, wide, is_wide(tree, derived))
            search_group(tree, search, group, 1, job.derived, other, first, stop)


@inline
def count_threads(engine: Engine) -> int:
    return len(engine.rows.scratch) // engine.rows.scratch_size


@inline
def _share(scratch: Array, worker: int, n_threads: int) -> Array:
    size = len(scratch) // n_threads
    return scratch[worker * size :][:size]


@inline
def _expand_alone(engine: Engine, job: Record, worker: int) -> None:
    """Do all the steps of a job, in this thread's own scratch."""
    batch, shared, every, n = engine.batch, engine.tree, engine.batch.search, count_threads(engine)
    tree = Tree(
        shared.rules, shared.columns, shared.progress, shared.nodes, shared.left_bins,
        shared.open_nodes, shared.tree_columns, _share(batch.shuffled, worker, n),
        _share(batch.on_path, worker, n),
    )  # fmt: skip
    search = Search(
        every.group_start, _share(every.allowed, worker, n), _share(every.candidates, worker, n),
        _share(every.candidate_bins, worker, n), _share(every.level_sums, worker, n),
        _share(every.level_order, worker, n),
    )  # fmt: skip
    for shard in range(count_shards(engine)):
        _split_shard(engine, job, shard, worker)
    if job.built != NONE:
        allow_job_columns(tree, search, job)
        _search_columns(engine, job, search, 0, worker)
        settle_job(tree, search, job)


@inline
def allow_job_columns(tree: Tree, search: Search, job: Record) -> None:
    for side in range(1 + (job.derived != NONE)):
        allow_columns(tree, search, side, job.derived if side else job.built)


@inline
def settle_job(tree: Tree, search: Search, job: Record) -> None:
    for side in range(1 + (job.derived != NONE)):
        settle_split(tree, search, side, job.derived if side else job.built)


@subroutine
def _do_task(engine: Engine, kind: int, task: int, worker: int) -> None:
    tree, loss_rows, rows, job = engine.tree, engine.loss_rows, engine.rows, engine.job[0]
    if kind == SEARCH:
        _search_columns(engine, job, engine.search, task, worker)
    elif kind == EXPAND:
        _expand_alone(engine, engine.batch.jobs[task], worker)
    elif kind == SPLIT:
        _split_shard(engine, job, task, worker)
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
        add_tree(tree, rows, worker, task, scores)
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
    n_tasks, n_threads = board.task_count(step), count_threads(engine)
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
    n_tasks = engine.job[0].n_batched if kind == EXPAND else n_tasks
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
