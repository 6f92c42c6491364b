"""Grows one boosted tree on this machine's threads.

Rows are shared out by shard and columns by group. A large node's histogram is built by shard, and
the parts summed by group; a small node's is built by group, which moves less between cores.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.grow.boost import state
from quickwood.grow.boost.columns import allow_columns
from quickwood.grow.boost.gradients import fit_scale, round_gradients, sample_rows
from quickwood.grow.boost.histogram import (
    add_histogram,
    build_histogram,
    end_of_strip,
    subtract_histogram,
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

_ROUND, _SPLIT, _SEARCH, _WEIGH, _ADD = range(5)
_NODE_BYTES = state.NODE.itemsize
_SHARED_ROWS = 3000  # Fewer are not worth a hand-off.
_SHARED_CELLS = 12_000
_CELLS_A_CALL = 400_000_000  # A fraction of a second, after which Python can see Ctrl-C.

JOB = record_type(
    output=np.int64, key=np.int64, n_free=np.int64,
    parent=np.int64,  # The node whose rows are to be split, or NONE.
    built=np.int64,  # The node whose histogram is to be built from its rows, or NONE.
    derived=np.int64,  # Its sibling, which has the parent's histogram, or NONE.
    is_by_shard=np.bool_,
)  # fmt: skip


class Engine(NamedTuple):
    tree: Tree
    search: Search
    loss_rows: LossRows
    rows: Rows
    job: Annotated[Array, JOB]
    scales: Annotated[Array, SCALE]  # Of each output's last tree.
    spreads: Int64s
    histograms: Int64s  # One for each shard but the first, then those of nodes.
    histogram_size: int
    free: Int32s
    leaf_weights: Int64s  # (shards, nodes).
    stack: Int64s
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
    tree, number = engine.tree, engine.job[0].built
    node, is_precise = tree.nodes[number], tree.progress[0].is_precise
    histogram, wide = _histogram(engine, target), is_wide(tree, node)
    build_histogram(
        engine.rows, worker, shards, number, node.buffer, columns, histogram, wide, is_precise
    )


@inline
def _split_shard(engine: Engine, shard: int, worker: int) -> None:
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
    """A strip at a time, while its histograms are in the cache."""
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
        if not job.is_by_shard:
            _build(engine, worker, (0, _n_shards(engine)), (first, stop), built.histogram)
        for part in range(_n_shards(engine) - 1 if job.is_by_shard else 0):
            add_histogram(own, _histogram(engine, part), wide, low, high)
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
        spread[state.SAMPLED] = sample_rows(loss_rows, rows, task, job.key)
        root[0], root[1] = rows.shard_start[task], rows.shard_start[task] + spread[state.SAMPLED]
    elif kind == _WEIGH:
        weigh_leaves(tree, loss_rows, rows, task, engine.leaf_weights[task * len(tree.nodes) :])
    else:
        add_tree(tree, rows, task, loss_rows.scores[job.output * rows.table.n_rows :])


@subroutine
def _take_tasks(engine: Engine, step: int, worker: int) -> None:
    """Each thread starts at its own share, whose data is in its cache."""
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
    """Ask for all that the leader has just written at once, rather than one miss after another."""
    prefetch(engine.job, 0)
    prefetch(engine.tree.progress, 0)
    nodes = view(engine.tree.nodes, np.uint8)
    for offset in range(left * _NODE_BYTES, (left + 2) * _NODE_BYTES + 64, 64):
        prefetch(nodes, offset)


@subroutine
def _run_step(engine: Engine, kind: int, is_shared: bool) -> None:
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
    """If memory is short, the least promising leaf loses its histogram."""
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
    tree, job, table = engine.tree, engine.job[0], engine.rows.table
    job.parent, job.built, job.derived, job.is_by_shard = parent, built, derived, False
    if built != NONE:
        count, n_groups = tree.nodes[built].count, len(engine.search.group_start) - 1
        # Parts cost about as much to sum as a few rows a slot do to add.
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
    tree, quantum = engine.tree, engine.loss_rows.weight_quantum
    is_shared = engine.rows.table.n_rows > _SHARED_ROWS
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
    """START a tree for output `number`, and CONTINUE it while it is PAUSED. If it `finishes`, or
    at FINISH once it is GROWN, the scores are updated and the result is that of `write_notes`.

    Other threads ASSIST as worker `number`, again and again until it is CLOSED.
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
