"""Grows one boosted tree in one launch, with no word from the host.

All blocks work on rows and columns. Between those steps the first block, and where order matters
its first thread, runs the planner that a cluster's client runs.
"""

from quickwood.backends.cuda.histograms import build_histograms, clear_shared_sums
from quickwood.backends.cuda.partition import split_rows, weigh_rows, write_route
from quickwood.backends.cuda.rows import add_steps, round_gradients, subsample
from quickwood.backends.cuda.search import node_of, search_of, search_pairs, settle_node
from quickwood.backends.cuda.state import Workspace, digit_count, line_up, part_of
from quickwood.backends.cuda.threads import Thread, afresh, sync_block, sync_grid
from quickwood.grow.boost.columns import allow_columns
from quickwood.grow.boost.planner import (
    acquire_histogram,
    plan_batch,
    plant_tree,
    release_histogram,
    weigh_nodes,
)
from quickwood.grow.boost.record import Notes, write_notes
from quickwood.grow.boost.state import NONE, Tree
from quickwood.grow.boost.tree import is_leaf, leaf_step, may_split
from quickwood.runtime.jit import inline


@inline
def _list_pairs(work: Workspace, n_built: int) -> None:
    """Built nodes keep their histograms while there is room. The pool ends in places for others."""
    planner = work.planner
    for pair in range(n_built):
        place = acquire_histogram(planner, planner.built[pair])
        work.places[pair] = len(planner.free) - 1 + pair if place == NONE else place
    line_up(planner.tree.nodes, planner.built[:n_built], work.built_ends)
    work.job[0].n_built = n_built


@inline
def _plant(work: Workspace, output: int, key: int) -> None:
    job = work.job[0]
    job.is_planted = plant_tree(work.planner, work.loss_rows, key, work.spread, work.scales[output])
    for field in range(len(work.spread)):
        work.spread[field] = 0
    if job.is_planted:
        job.n_split = work.starts[0] = 0
        _list_pairs(work, 1)


@inline
def _plan(work: Workspace) -> None:
    """Choose the next batch. Rows are moved only if their nodes will be searched or weighed."""
    planner, tree, job = work.planner, work.planner.tree, work.job[0]
    for task in range(2 * job.n_built):
        number = node_of(planner, task >> 1, task & 1)
        if number != NONE and tree.nodes[number].column == NONE:
            release_histogram(planner, number)
    is_weighted, n_split, n_built = work.loss_rows.weight_quantum > 0, 1, 0
    is_idle = True
    while is_idle:
        n_split, n_built = plan_batch(planner, work.lookahead)
        is_idle = n_split > 0 and n_built == 0 and not is_weighted
    job.n_split = 0
    for task in range(n_split):
        left = tree.nodes[planner.split[task]].left
        if (
            is_weighted
            or may_split(tree, tree.nodes[left])
            or may_split(tree, tree.nodes[left + 1])
        ):
            planner.split[job.n_split] = planner.split[task]
            job.n_split += 1
    line_up(tree.nodes, planner.split[: job.n_split], work.split_ends)
    _list_pairs(work, n_built)


@inline
def _prepare_batch(thread: Thread, work: Workspace) -> None:
    """Place the children of the nodes to split, and draw the columns of the nodes to search."""
    planner, tree, job = work.planner, work.planner.tree, work.job[0]
    for task in range(thread.number, job.n_split, thread.block_size):
        number = planner.split[task]
        node = tree.nodes[number]
        start = work.starts[number] + work.table.n_rows * (-1 if node.buffer else 1)
        work.starts[node.left], work.starts[node.left + 1] = start, start + node.left_count
        work.n_moved[task] = 0
        write_route(tree, number, node.left, work.routes)
    for task in range(thread.number, 2 * job.n_built, thread.block_size):
        number, n_sides = node_of(planner, task >> 1, task & 1), 2 * len(work.places)
        if number != NONE:
            own = Tree(
                tree.rules, tree.columns, tree.progress, tree.nodes, tree.left_bins,
                tree.open_nodes, tree.tree_columns, part_of(work.shuffled, task, n_sides),
                part_of(work.on_path, task, n_sides),
            )  # fmt: skip
            allow_columns(own, search_of(work, task >> 1, 0), task & 1, number)


@inline
def _settle_batch(thread: Thread, work: Workspace) -> None:
    n_warps = thread.block_size // thread.warp_size
    for task in range(thread.warp, 2 * work.job[0].n_built, n_warps):
        if node_of(work.planner, task >> 1, task & 1) != NONE:
            settle_node(thread, work, task >> 1, task & 1)
    sync_block(thread)
    if thread.number == 0:
        _plan(work)


@inline
def _list_childless(work: Workspace) -> None:
    planner, count = work.planner, 0
    for number in range(planner.tree.progress[0].n_nodes):
        work.weights[number] = 0
        if planner.tree.nodes[number].left == NONE:
            planner.split[count], count = number, count + 1
    line_up(planner.tree.nodes, planner.split[:count], work.split_ends)


@inline
def _number_leaves(tree: Tree) -> None:
    """Give each leaf the value whose step is its number."""
    progress, count = tree.progress[0], 0
    for number in range(progress.n_nodes):
        if is_leaf(tree, number):
            tree.nodes[number].value = count * progress.hessian_quantum / progress.gradient_quantum
            count += 1


@inline
def _finish(thread: Thread, work: Workspace) -> None:
    """Weigh the nodes, and write the routes and steps of the finished tree."""
    tree, quantum = work.planner.tree, work.loss_rows.weight_quantum
    n_nodes = tree.progress[0].n_nodes
    if quantum > 0:
        if thread.block == 0 and thread.number == 0:
            _list_childless(work)
        sync_grid(thread, work.arrivals)
        weigh_rows(thread, work, (n_nodes + 1) // 2)
        sync_grid(thread, work.arrivals)
    if thread.block == 0:
        if thread.number == 0:
            weigh_nodes(tree, work.weights[: n_nodes if quantum > 0 else 0], quantum)
            if work.numbers_leaves:
                _number_leaves(tree)
        sync_block(thread)
        for number in range(thread.number, n_nodes, thread.block_size):
            node = tree.nodes[number]
            write_route(tree, number, node.left if node.is_chosen else NONE, work.routes)
            work.steps[number] = leaf_step(tree, node)
    sync_grid(thread, work.arrivals)


@inline
def _report(work: Workspace, output: int) -> None:
    notes, lengths, n_outputs = work.report.notes, work.report.lengths, len(work.scales)
    own = Notes(
        part_of(notes.splits, output, n_outputs), part_of(notes.leaves, output, n_outputs),
        part_of(notes.in_set, output, n_outputs), notes.vectors,
    )  # fmt: skip
    n_splits, n_set_bins = write_notes(work.planner.tree, work.planner.heap, own)
    lengths[2 * output], lengths[2 * output + 1] = n_splits, n_set_bins


@inline
def grow_tree(thread: Thread, work: Workspace, output: int, key: int) -> None:
    """Add a tree to the output's scores, and write it in the report.

    The loops end for all threads alike, since `job` changes only between two meetings of the grid
    in which no other block reads it.
    """
    job, is_leader = work.job[0], thread.block == 0 and thread.number == 0
    clear_shared_sums(thread)
    is_planted = False
    while not is_planted:
        round_gradients(afresh(thread), work, output, key)
        subsample(afresh(thread), work, key)
        sync_grid(thread, work.arrivals)
        if is_leader:
            _plant(work, output, key)
        sync_grid(thread, work.arrivals)
        is_planted = job.is_planted != 0
    is_growing = True
    while is_growing:
        if thread.block == 0:
            sync_block(thread)
            _prepare_batch(afresh(thread), work)
        sync_grid(thread, work.arrivals)
        n_split, n_built = job.n_split, job.n_built
        is_growing = n_split + n_built > 0
        if n_split > 0:
            split_rows(afresh(thread), work, n_split)
            sync_grid(thread, work.arrivals)
        if n_built > 0:
            build_histograms(afresh(thread), work, n_built, digit_count(work.scales[output].bits))
            sync_grid(thread, work.arrivals)
            search_pairs(afresh(thread), work, n_built)
            sync_grid(thread, work.arrivals)
        if is_growing and thread.block == 0:
            _settle_batch(afresh(thread), work)
    _finish(afresh(thread), work)
    if is_leader:
        _report(work, output)
    n_spared = 1 if thread.n_blocks > 1 else 0  # The first block is busy with the report.
    if thread.block >= n_spared:
        add_steps(afresh(thread), work, output, n_spared)
