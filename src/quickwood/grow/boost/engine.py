"""Grows one boosted tree on this machine's threads.

Rows are shared out by shard and columns by group. A large node's histogram is built by shard, and
the parts summed by group; a small node's is built by group, which moves less between cores.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.grow.boost import state
from quickwood.grow.boost.columns import allow_columns
from quickwood.grow.boost.gradients import fit_scale, round_gradients, subsample
from quickwood.grow.boost.histogram import (
    add_histogram,
    build_histogram,
    end_of_strip,
    subtract_histogram,
)
from quickwood.grow.boost.leaf_quantiles import (
    LeafQuantiles,
    gather_residuals,
    select_quantiles,
    take_quantiles,
)
from quickwood.grow.boost.partition import range_of, split_rows
from quickwood.grow.boost.record import Notes, write_notes
from quickwood.grow.boost.scores import add_tree, weigh_leaves
from quickwood.grow.boost.search import clear_candidate, is_wide, search_group
from quickwood.grow.boost.state import NONE, SCALE, SPREAD_SIZE, LossRows, Rows, Search, Tree
from quickwood.grow.boost.tree import (
    add_children,
    is_leaf,
    left_bins_of,
    may_split,
    next_to_expand,
    plant_root,
    send_missing_to_heavier,
    settle_root,
    settle_split,
)
from quickwood.runtime import board
from quickwood.runtime.arrays import Array, Int32s, Int64s, Ints, Record, record_type
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import prefetch
from quickwood.runtime.span import view
from quickwood.runtime.vectors import smaller

# What `work_on_tree` is asked to do, and what it answers.
START, CONTINUE, FINISH, ASSIST = range(4)
PAUSED, GROWN, CLOSED = -1, -2, -3

# The kinds of step. A search has a task for each group of columns, and the others one a shard.
_ROUND, _SPLIT, _SEARCH, _GATHER, _SELECT, _WEIGH, _ADD = range(7)
_NODE_BYTES = state.NODE.itemsize
# A step on fewer rows, or cells, than these is not worth handing to other threads.
_SHARED_ROWS, _SHARED_CELLS = 3000, 12_000
_CELLS_A_CALL = 400_000_000  # A fraction of a second, after which Python can see Ctrl-C.

# What the leading thread tells the others about the step at hand.
JOB = record_type(
    output=np.int64, key=np.int64, n_free=np.int64,
    parent=np.int64,  # The node whose rows are to be split, or NONE.
    built=np.int64,  # The node whose histogram is to be built from its rows, or NONE.
    derived=np.int64,  # Its sibling, which has the parent's histogram, or NONE.
    is_by_shard=np.bool_,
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
    stack: Int64s  # Scratch for `write_notes`.
    notes: Notes
    board: Int64s


@inline
def _n_shards(engine: Engine) -> int:
    return len(engine.rows.shard_start) - 1


@inline
def _histogram(engine: Engine, number: int) -> Ints:
    return engine.histograms[number * engine.histogram_size :][: engine.histogram_size]


@inline
def _build(
    engine: Engine, worker: int, shards: tuple[int, int], columns: tuple[int, int], target: int
) -> None:
    """Add the built node's rows in a range of shards to a range of a histogram's columns."""
    tree, number = engine.tree, engine.job[0].built
    node, is_precise = tree.nodes[number], tree.progress[0].is_precise
    histogram, wide = _histogram(engine, target), is_wide(tree, node)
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
    own, wide = _histogram(engine, built.histogram), is_wide(tree, built)
    for side in range(2):
        clear_candidate(search, group, side)
    stop, end = search.group_start[group], search.group_start[group + 1]
    while stop < end:
        first, stop = stop, smaller(end_of_strip(engine.rows.table, stop), end)
        low = tree.columns[first].slot
        high = tree.columns[stop - 1].slot + tree.columns[stop - 1].n_slots
        if job.is_by_shard:
            for part in range(_n_shards(engine) - 1):
                add_histogram(own, _histogram(engine, part), wide, low, high)
        else:
            _build(engine, worker, (0, _n_shards(engine)), (first, stop), built.histogram)
        if may_split(tree, built):
            search_group(tree, search, group, 0, job.built, own, first, stop)
        if job.derived != NONE:
            derived = tree.nodes[job.derived]
            other = _histogram(engine, derived.histogram)
            was_wide = is_wide(tree, tree.nodes[derived.parent])
            subtract_histogram(other, own, low, high, was_wide, wide, is_wide(tree, derived))
            search_group(tree, search, group, 1, job.derived, other, first, stop)


@subroutine
def _do_task(engine: Engine, kind: int, task: int, worker: int) -> None:
    tree, loss_rows, rows, job = engine.tree, engine.loss_rows, engine.rows, engine.job[0]
    if kind == _SEARCH:
        _search_columns(engine, task, worker)
    elif kind == _SPLIT:
        _split_shard(engine, task, worker)
    elif kind == _ROUND:
        spread, root = engine.spreads[task * SPREAD_SIZE :], range_of(rows, task, 0)
        round_gradients(
            loss_rows, rows, task, job.output, job.key, engine.scales[job.output], spread
        )
        spread[state.SAMPLED] = subsample(loss_rows, rows, task, job.key)
        root[0], root[1] = rows.shard_start[task], rows.shard_start[task] + spread[state.SAMPLED]
    elif kind == _GATHER:
        gather_residuals(engine.quantiles, tree, loss_rows, rows, task)
    elif kind == _SELECT:
        select_quantiles(engine.quantiles, tree, task, _n_shards(engine))
    elif kind == _WEIGH:
        weigh_leaves(tree, loss_rows, rows, task, engine.leaf_weights[task * len(tree.nodes) :])
    else:
        add_tree(tree, rows, task, loss_rows.scores[job.output * rows.table.n_rows :])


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
def _run_step(engine: Engine, kind: int, is_shared: bool) -> None:
    """Do all of a step's tasks, with the other threads' help if it `is_shared`."""
    n_tasks = len(engine.search.group_start) - 1 if kind == _SEARCH else _n_shards(engine)
    if is_shared and n_tasks > 1:
        step = board.post_step(engine.board, kind, n_tasks, engine.tree.progress[0].n_nodes - 2)
        _take_tasks(engine, step, 0)
        board.await_tasks(engine.board, step)
    else:
        for task in range(n_tasks):
            _do_task(engine, kind, task, 0)


@inline
def _release(engine: Engine, node: Record) -> None:
    if node.histogram != NONE:
        engine.free[engine.job[0].n_free], node.histogram = node.histogram, NONE
        engine.job[0].n_free += 1


@inline
def _acquire(engine: Engine, node: Record) -> None:
    """Give the node a histogram. If none is free, the leaf with the least gain loses its own."""
    tree, job = engine.tree, engine.job[0]
    if job.n_free == 0:
        weakest = NONE
        for number in range(tree.progress[0].n_nodes):
            other = tree.nodes[number]
            if other.histogram != NONE and other.column != NONE:
                weakest = (
                    number if weakest == NONE or other.gain < tree.nodes[weakest].gain else weakest
                )
        _release(engine, tree.nodes[weakest])
    job.n_free -= 1
    node.histogram = engine.free[job.n_free]


@subroutine
def _examine(engine: Engine, parent: int, built: int, derived: int) -> None:
    """Split the parent's rows, and find the best splits of the other two nodes. See `JOB`."""
    tree, job, table = engine.tree, engine.job[0], engine.rows.table
    job.parent, job.built, job.derived, job.is_by_shard = parent, built, derived, False
    if built != NONE:
        count, n_groups = tree.nodes[built].count, len(engine.search.group_start) - 1
        # Summing the shards' histograms pays only if the node has several rows for each slot.
        is_large = count * len(tree.columns) > 2 * engine.histogram_size * _n_shards(engine)
        job.is_by_shard = len(table.row_start) > 0 or (
            count > _SHARED_ROWS and (is_large or n_groups < _n_shards(engine))
        )
        _acquire(engine, tree.nodes[built])
        allow_columns(tree, engine.search, 0, built)
    if derived != NONE:
        allow_columns(tree, engine.search, 1, derived)
    if parent != NONE or job.is_by_shard:
        _run_step(engine, _SPLIT, job.is_by_shard or tree.nodes[parent].count > _SHARED_ROWS)
    if built == NONE:
        return
    n_cells = engine.histogram_size + tree.nodes[built].count * len(tree.columns)
    _run_step(engine, _SEARCH, n_cells > _SHARED_CELLS)
    if built == 0:
        settle_root(tree, engine.search, _histogram(engine, tree.nodes[0].histogram))
        return
    for side in range(1 + (derived != NONE)):
        number = derived if side else built
        settle_split(tree, engine.search, side, number)
        if tree.nodes[number].column == NONE:
            _release(engine, tree.nodes[number])


@inline
def _expand(engine: Engine, number: int) -> None:
    """Give a node its children. The larger's histogram is found by subtraction, if it can be."""
    tree, node = engine.tree, engine.tree.nodes[number]
    add_children(tree, number)
    small = node.left + (2 * node.left_count > node.count)
    large = 2 * node.left + 1 - small
    is_last = tree.progress[0].n_leaves + 1 == tree.rules.max_leaves
    splits_small = may_split(tree, tree.nodes[small]) and not is_last
    splits_large = may_split(tree, tree.nodes[large]) and not is_last
    if splits_large and node.histogram != NONE:
        tree.nodes[large].histogram, node.histogram = node.histogram, NONE
        _examine(engine, number, small, large)
        return
    _release(engine, node)
    _examine(engine, number, small if splits_small else NONE, NONE)
    if splits_large:
        _examine(engine, NONE, large, NONE)


@inline
def _start(engine: Engine, output: int, key: int) -> None:
    """Round the gradients, again if their scale has changed, and search the root."""
    job, is_shared = engine.job[0], engine.rows.table.n_rows > _SHARED_ROWS
    job.output, job.key, job.n_free = output, key, len(engine.free)
    for i in range(len(engine.free)):
        engine.free[i] = len(engine.free) + _n_shards(engine) - 2 - i
    _run_step(engine, _ROUND, is_shared)
    if not fit_scale(engine.loss_rows, engine.spreads, engine.scales[output]):
        _run_step(engine, _ROUND, is_shared)
    count = 0
    for shard in range(_n_shards(engine)):
        count += engine.spreads[shard * SPREAD_SIZE + state.SAMPLED]
    plant_root(engine.tree, key, count, engine.scales[output])
    _examine(engine, NONE, 0, NONE)


@inline
def _finish(engine: Engine) -> tuple[int, int]:
    """Settle the leaves' values and weights, add the tree to the scores, and write its notes."""
    tree, quantum = engine.tree, engine.loss_rows.weight_quantum
    is_shared = engine.rows.table.n_rows > _SHARED_ROWS
    if len(engine.quantiles.levels) > 0:
        _run_step(engine, _GATHER, is_shared)
        _run_step(engine, _SELECT, is_shared)
        take_quantiles(engine.quantiles, tree, 0)
    if quantum > 0:
        _run_step(engine, _WEIGH, is_shared)
        for number in range(tree.progress[0].n_nodes):
            if is_leaf(tree, number):
                total = 0
                for place in range(number, len(engine.leaf_weights), len(tree.nodes)):
                    total += engine.leaf_weights[place]
                tree.nodes[number].weight = total * quantum
    send_missing_to_heavier(tree)
    _run_step(engine, _ADD, is_shared)
    return write_notes(tree, engine.stack, engine.notes)


@kernel
def work_on_tree(
    engine: Engine, action: int, number: int, key: int, finishes: bool
) -> tuple[int, int]:
    """Do a bounded amount of work on a tree, so that Python can see Ctrl-C in between.

    The leading thread calls with START and the `number` of an output, and with CONTINUE for as long
    as the answer is PAUSED. If the tree `finishes`, it is then added to the scores, and the answer
    is that of `write_notes`. Otherwise the answer is GROWN, and the caller may change the leaves'
    values before it calls with FINISH.

    Each other thread calls with ASSIST and its own `number`, until the answer is CLOSED.
    """
    if action == ASSIST:
        seen, step = 0, board.await_step(engine.board, 0)
        while step != seen and step != board.CLOSED:
            _prefetch_job(engine, board.hint(engine.board))
            _take_tasks(engine, step, number)
            seen, step = step, board.await_step(engine.board, step)
        return CLOSED if step == board.CLOSED else PAUSED, 0
    if action == START:
        _start(engine, number, key)
    tree, n_cells = engine.tree, 0
    node = next_to_expand(tree)
    while node != NONE:
        if n_cells > _CELLS_A_CALL:
            return PAUSED, 0
        _expand(engine, node)
        n_cells += tree.nodes[node].count * len(tree.columns) // 2 + engine.histogram_size
        node = next_to_expand(tree)
    return _finish(engine) if finishes or action == FINISH else (GROWN, 0)
