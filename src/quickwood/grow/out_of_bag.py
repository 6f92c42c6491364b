"""Predicts each training row from the trees that did not see it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags
from quickwood.model.ensemble import Ensemble
from quickwood.predict.leaves import CHUNK_ROWS, leaf_blocks
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.threads import run_tasks, thread_count

# What is summed over the scored rows for each target. A classifier uses only the first target's.
_ROWS, _LOSS, _TARGET, _SQUARED_TARGET = range(4)
_N_SUMS = 4


class _Forest(NamedTuple):
    split_start: Ints
    leaf_value: Ints
    values: Floats
    output_sizes: Ints
    centre: Floats  # Subtracted from the values and targets of a regression.
    left_out: Ints  # One bit for each tree and row.
    votes: bool
    takes_median: bool


@inline
def _first_largest(values: Floats, start: int, stop: int) -> int:
    best = start
    for index in range(start + 1, stop):
        best = index if values[index] > values[best] else best
    return best


@inline
def _add_shares(forest: _Forest, shares: Floats, labels: Floats, total: Floats) -> float:
    """Add one tree's class shares or votes, and return 1 if the row is then misclassified."""
    start, wrong = 0, 0.0
    for target in range(len(labels)):
        stop = start + forest.output_sizes[target]
        if forest.votes:
            total[_first_largest(shares, start, stop)] += 1.0
        else:
            for output in range(start, stop):
                total[output] += shares[output]
        wrong = 1.0 if _first_largest(total, start, stop) - start != labels[target] else wrong
        start = stop
    return wrong


@inline
def _add_to_median(ordered: Floats, count: int, value: float) -> float:
    """Insert `value` among the first `count` values, and return their median."""
    position = count
    while position > 0 and ordered[position - 1] > value:
        ordered[position] = ordered[position - 1]
        position -= 1
    ordered[position] = value
    return ordered[count // 2] * 0.5 + ordered[(count + 1) // 2] * 0.5


@kernel
def _predict_rows(
    forest: _Forest,
    first_row: int,
    leaves: Ints,
    targets: Floats,
    predictions: Floats,
    steps: Floats,
    voters: Ints,
    ordered: Floats,
) -> None:
    """Fill `predictions`, which are zeros, and add to `steps` how each tree changes the sums."""
    n_trees, width = len(forest.split_start) - 1, len(forest.centre)
    n_targets = len(forest.output_sizes) if len(forest.output_sizes) else width
    n_bytes = len(forest.left_out) // n_trees
    for row in range(len(leaves) // n_trees):
        n_voters, bit = 0, first_row + row
        for tree in range(n_trees):
            voters[n_voters] = tree
            n_voters += (forest.left_out[tree * n_bytes + (bit >> 3)] >> (bit & 7)) & 1
        # Loads in a loop of their own miss the cache together.
        value_at = voters[n_trees:]
        for voter in range(n_voters):
            tree = voters[voter]
            leaf = forest.split_start[tree] + tree + leaves[row * n_trees + tree]
            value_at[voter] = forest.leaf_value[leaf] * width
        total = predictions[row * width : (row + 1) * width]
        truth = targets[row * n_targets : (row + 1) * n_targets]
        if n_voters == 0:
            for output in range(width):
                total[output] = np.nan
        elif len(forest.output_sizes):
            steps[voters[0] * n_targets * _N_SUMS + _ROWS] += 1.0
            before = 0.0
            for voter in range(n_voters):
                loss = _add_shares(forest, forest.values[value_at[voter] :], truth, total)
                steps[voters[voter] * n_targets * _N_SUMS + _LOSS] += loss - before
                before = loss
            for output in range(width):
                total[output] /= n_voters
        else:
            for target in range(width):
                wanted = truth[target] - forest.centre[target]
                first = (voters[0] * width + target) * _N_SUMS
                steps[first + _ROWS] += 1.0
                steps[first + _TARGET] += wanted
                steps[first + _SQUARED_TARGET] += wanted * wanted
                before = running = estimate = 0.0
                for voter in range(n_voters):
                    value = forest.values[value_at[voter] + target] - forest.centre[target]
                    running += value
                    estimate = running / (voter + 1)
                    if forest.takes_median:
                        estimate = _add_to_median(ordered, voter, value)
                    loss = (estimate - wanted) * (estimate - wanted)
                    steps[(voters[voter] * width + target) * _N_SUMS + _LOSS] += loss - before
                    before = loss
                total[target] = estimate + forest.centre[target]


def _scores(sums: Floats, classify: bool) -> Floats:
    """Accuracy or R² after each tree, NaN while no row is scored."""
    rows, loss, target, squared_target = np.moveaxis(sums, 2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        if classify:
            return (rows[:, 0] - loss[:, 0]) / rows[:, 0]
        spread = squared_target - target * target / rows
        r2 = np.where(spread > 0, 1 - loss / spread, loss <= 0)
    return np.where(rows[:, 0] > 0, r2.mean(axis=1), np.nan)


def out_of_bag(
    ensemble: Ensemble, table: TrainingTable, bags: Bags, n_jobs: int | None
) -> tuple[Floats, Floats]:
    """Each row's prediction, NaN if it is in every bag, and the score after each tree."""
    trees, n_trees, n_threads = ensemble.trees, ensemble.n_trees, thread_count(n_jobs)
    targets, classify = table.targets, bool(table.classes)

    def left_out(tree: int, _: int) -> Ints:
        return np.packbits(bags.counts(trees.seed[tree]) == 0, bitorder="little")

    sampled = targets[:: len(targets) // 1000 + 1]
    forest = _Forest(
        trees.split_start,
        trees.leaf_value,
        trees.values,
        np.array(table.output_sizes, np.int64),
        np.zeros(ensemble.n_outputs) if classify else np.median(sampled, axis=0),
        np.array(run_tasks(left_out, n_trees, n_threads)),
        ensemble.combiner == "vote",
        ensemble.combiner == "median",
    )
    predictions = np.zeros((len(targets), ensemble.n_outputs))
    shape = (n_trees, targets.shape[1], _N_SUMS)

    def predict_chunk(start: int, leaves: Ints, chunk: int, _: int) -> Floats:
        leaves = leaves[chunk * CHUNK_ROWS : (chunk + 1) * CHUNK_ROWS]
        start += chunk * CHUNK_ROWS
        steps, scratch = np.zeros(shape), (np.zeros(2 * n_trees, np.int64), np.zeros(n_trees))
        _predict_rows(forest, start, leaves, targets[start:], predictions[start:], steps, *scratch)
        return steps

    def chunk_steps() -> Iterator[Floats]:
        for start, leaves in leaf_blocks(ensemble, table.matrix, n_jobs):
            n_chunks = -(-len(leaves) // CHUNK_ROWS)
            yield from run_tasks(partial(predict_chunk, start, leaves), n_chunks, n_threads)

    return predictions, _scores(np.cumsum(sum(chunk_steps()), axis=0), classify)
