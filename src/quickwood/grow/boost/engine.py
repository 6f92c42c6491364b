"""Grows boosted trees on this machine's threads, many rounds to a call."""

from quickwood.grow.boost import state
from quickwood.grow.boost.gradients import fit_scale
from quickwood.grow.boost.journal import keep_rows, total_losses, write_tree, write_vectors
from quickwood.grow.boost.leaf_quantiles import (
    take_quantiles,
)
from quickwood.grow.boost.shared import settle_steps
from quickwood.grow.boost.state import NONE, SPREAD_SIZE, Tree
from quickwood.grow.boost.steps import (
    ADD,
    EXPAND,
    GATHER,
    MOVE,
    REVIEW,
    ROUND,
    SEARCH,
    SELECT,
    SPLIT,
    SUM_LEAVES,
    WEIGH,
    Engine,
    allow_job_columns,
    assist,
    count_shards,
    histogram_at,
    run_step,
    settle_job,
)
from quickwood.grow.boost.tree import (
    add_children,
    children_by_size,
    is_leaf,
    may_split,
    next_to_expand,
    plant_root,
    send_missing_to_heavier,
    settle_root,
)
from quickwood.runtime.arrays import Int64s, Record
from quickwood.runtime.heap import pop_node, push_node
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.vectors import smaller

# What `work_on_trees` answers.
DONE, PAUSED = range(2)
# How far it goes after a round's last tree. Each does all that the one before it does.
TREES_ONLY, END_ROUNDS, NOTE_LOSSES, KEEP_SCORES = range(4)

# A step on fewer rows, or cells, than these is not worth handing to other threads.
_SHARED_ROWS, _SHARED_CELLS = 3000, 12_000
_BATCHED_CELLS = 64_000  # A node of more work is better divided among the threads.
_LOOKAHEAD = 0.3  # Of the splits that are left, the share that is given out in one batch.
_CELLS_A_CALL = 400_000_000  # A fraction of a second, after which Python can see Ctrl-C.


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
        is_large = count * len(tree.columns) > 2 * engine.histogram_size * count_shards(engine)
        job.is_by_shard = len(table.row_start) > 0 or (
            count > _SHARED_ROWS and (is_large or n_groups < count_shards(engine))
        )
        _acquire(engine, tree.nodes[built])
        allow_job_columns(tree, engine.search, job)
    if parent != NONE or job.is_by_shard:
        run_step(engine, SPLIT, job.is_by_shard or tree.nodes[parent].count > _SHARED_ROWS)
    if built == NONE:
        return
    n_cells = engine.histogram_size + tree.nodes[built].count * len(tree.columns)
    run_step(engine, SEARCH, n_cells > _SHARED_CELLS)
    if built == 0:
        settle_root(tree, engine.search, histogram_at(engine, tree.nodes[0].histogram))
        return
    settle_job(tree, engine.search, job)
    _release_unsplit(engine, job)


@inline
def _release_unsplit(engine: Engine, job: Record) -> None:
    for number in (job.built, job.derived):
        if number != NONE and engine.tree.nodes[number].column == NONE:
            _release(engine, engine.tree.nodes[number])


@inline
def _add_children(engine: Engine, number: int) -> tuple[int, int, int]:
    """Returns which children to build, to derive by subtraction, and to build afterwards."""
    tree, node = engine.tree, engine.tree.nodes[number]
    add_children(tree, number)
    small, large = children_by_size(node)
    is_last = tree.progress[0].n_leaves + 1 == tree.rules.max_leaves
    splits_small = may_split(tree, tree.nodes[small]) and not is_last
    splits_large = may_split(tree, tree.nodes[large]) and not is_last
    if splits_large and node.histogram != NONE:
        tree.nodes[large].histogram, node.histogram = node.histogram, NONE
        return small, large, NONE
    _release(engine, node)
    return small if splits_small else NONE, NONE, large if splits_large else NONE


@inline
def _expand(engine: Engine, number: int) -> None:
    built, derived, rebuilt = _add_children(engine, number)
    _examine(engine, number, built, derived)
    if rebuilt != NONE:
        _examine(engine, NONE, rebuilt, NONE)


@inline
def _suits_batch(engine: Engine, node: Record) -> bool:
    n_built = smaller(node.left_count, node.count - node.left_count)
    n_cells = 3 * engine.histogram_size + 2 * node.count + n_built * len(engine.tree.columns)
    return node.left == NONE and node.histogram != NONE and n_cells < _BATCHED_CELLS


@subroutine
def _expand_batch(engine: Engine) -> bool:
    """Expand the best node, and ahead of their turn the next best, if they are small.

    Only leaves of the tree so far are taken: a node's rows are lost once its children's are split.
    """
    tree, batch, progress = engine.tree, engine.batch, engine.tree.progress[0]
    n_ahead = (progress.n_nodes + 1) // 2 - progress.n_leaves
    most_jobs = smaller(len(batch.jobs), engine.n_spare - n_ahead)
    n_likely = int(_LOOKAHEAD * (tree.rules.max_leaves - progress.n_leaves))
    n_looked = smaller(smaller(n_likely, progress.n_open), len(batch.popped))
    if smaller(most_jobs, n_looked) < 2 or not _suits_batch(engine, tree.nodes[tree.open_nodes[0]]):
        return False
    n_suited = 0
    for i in range(n_looked):
        batch.popped[i] = pop_node(tree.open_nodes, progress.n_open - i, tree.nodes)
        n_suited += _suits_batch(engine, tree.nodes[batch.popped[i]])
    n_jobs = 0
    for i in range(n_looked):
        number = batch.popped[i]
        push_node(tree.open_nodes, progress.n_open - n_looked + i, tree.nodes, number)
        if n_suited > 1 and n_jobs < most_jobs and _suits_batch(engine, tree.nodes[number]):
            job, n_jobs = batch.jobs[n_jobs], n_jobs + 1
            job.parent = number
            job.built, job.derived, _ = _add_children(engine, number)
            if job.built != NONE:
                _acquire(engine, tree.nodes[job.built])
    engine.job[0].n_batched = n_jobs
    run_step(engine, EXPAND, True)
    for i in range(n_jobs):
        _release_unsplit(engine, batch.jobs[i])
    return n_jobs > 0


@inline
def _start(engine: Engine, output: int, key: int) -> None:
    """Round the gradients, again if their scale has changed, and search the root."""
    job, is_shared = engine.job[0], engine.rows.table.n_rows > _SHARED_ROWS
    job.output, job.key, job.n_free = output, key, len(engine.free)
    for i in range(len(engine.free)):
        engine.free[i] = len(engine.free) + count_shards(engine) - 2 - i
    run_step(engine, ROUND, is_shared)
    if not fit_scale(engine.loss_rows, engine.spreads, engine.scales[output]):
        run_step(engine, ROUND, is_shared)
    count = 0
    for shard in range(count_shards(engine)):
        count += engine.spreads[shard * SPREAD_SIZE + state.SAMPLED]
    plant_root(engine.tree, key, count, engine.scales[output])
    _examine(engine, NONE, 0, NONE)


@inline
def _number_leaves(tree: Tree) -> None:
    """Make each leaf's step its number, in the order of the nodes."""
    progress, n_leaves = tree.progress[0], 0
    for number in range(progress.n_nodes):
        if is_leaf(tree, number):
            in_quanta = progress.hessian_quantum / progress.gradient_quantum
            tree.nodes[number].value, n_leaves = n_leaves * in_quanta, n_leaves + 1


@inline
def _finish(engine: Engine) -> None:
    """Settle the leaves' values and weights, add the tree to the scores, and write its notes."""
    tree, quantum = engine.tree, engine.loss_rows.weight_quantum
    is_shared = engine.rows.table.n_rows > _SHARED_ROWS
    if engine.numbers_leaves:
        _number_leaves(tree)
    elif len(engine.quantiles.levels) > 0:
        run_step(engine, GATHER, is_shared)
        run_step(engine, SELECT, is_shared)
        take_quantiles(engine.quantiles, tree, 0)
    if quantum > 0:
        run_step(engine, WEIGH, is_shared)
        for number in range(tree.progress[0].n_nodes):
            if is_leaf(tree, number):
                total = 0
                for place in range(number, len(engine.leaf_weights), len(tree.nodes)):
                    total += engine.leaf_weights[place]
                tree.nodes[number].weight = total * quantum
    send_missing_to_heavier(tree)
    run_step(engine, ADD, is_shared)
    write_tree(engine.journal, tree)


@inline
def _step_classes(engine: Engine, key: int) -> None:
    """Give the leaves of a shared tree a step for each class, and move the rows by them."""
    classes, is_shared = engine.classes, engine.rows.table.n_rows > _SHARED_ROWS
    run_step(engine, SUM_LEAVES, is_shared)
    settle_steps(classes, engine.leaf_steps, engine.tree.progress[0].n_leaves, key)
    write_vectors(engine.journal, engine.leaf_steps.steps, classes.n_classes, classes.width)
    run_step(engine, MOVE, is_shared)


@inline
def _end_round(engine: Engine, number: int, extent: int) -> None:
    loss_rows, journal = engine.loss_rows, engine.journal
    engine.job[0].wants_losses = extent >= NOTE_LOSSES
    if extent >= NOTE_LOSSES or len(loss_rows.log_totals) > 0:
        run_step(engine, REVIEW, engine.rows.table.n_rows > _SHARED_ROWS)
    if extent >= NOTE_LOSSES:
        total_losses(journal, number)
    if extent == KEEP_SCORES:
        keep_rows(journal, number, loss_rows, engine.classes)


@kernel
def work_on_trees(engine: Engine, worker: int, keys: Int64s, first_output: int, extent: int) -> int:
    """Grow a tree for each of the `keys`, for the outputs in turn, and write them in the journal.

    It does a bounded amount of work, so that Python can see Ctrl-C, and must be called again for
    as long as it answers PAUSED. Worker 0 leads. Any other helps it until its board is closed.
    """
    if worker > 0:
        return DONE if assist(engine, worker) else PAUSED
    tree, job, n_outputs, n_cells = engine.tree, engine.job[0], len(engine.scales), 0
    for number in range(engine.journal.n_trees[0], len(keys)):
        output = (first_output + number) % n_outputs
        if not job.is_growing:
            _start(engine, output, keys[number])
            job.is_growing = True
            n_cells += engine.rows.table.n_rows * len(tree.columns)
        node = next_to_expand(tree)
        while node != NONE and n_cells <= _CELLS_A_CALL:
            if not _expand_batch(engine):
                _expand(engine, node)
            n_cells += tree.nodes[node].count * len(tree.columns) // 2 + engine.histogram_size
            node = next_to_expand(tree)
        if n_cells > _CELLS_A_CALL:
            return PAUSED
        _finish(engine)
        job.is_growing = False
        if engine.classes.n_classes > 0:
            _step_classes(engine, keys[number])
        if extent > TREES_ONLY and output == n_outputs - 1:
            _end_round(engine, number // n_outputs, extent)
    return DONE
