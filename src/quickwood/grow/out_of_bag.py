"""Predicts each training row from the trees that did not see it."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags
from quickwood.model.ensemble import Ensemble
from quickwood.model.entries import NO_ENTRIES, Entries
from quickwood.predict.leaves import CHUNK_ROWS, leaf_blocks
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints, UInt8s
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.threads import run_tasks, thread_count

# What is summed over the scored rows for each target. A classifier uses only the first target's.
_ROWS, _LOSS, _TARGET, _SQUARED_TARGET, _BRIER, _N_SUMS = range(6)


class OutOfBag(NamedTuple):
    """What the members predict for the rows that they did not see."""

    predictions: Floats  # NaN for a row that is in every bag.
    scores: Floats  # Accuracy or R² after each member.
    brier_scores: Floats  # For classes: the shares' squared errors, summed over a target's classes.


class _Forest(NamedTuple):
    split_start: Int64s
    leaf_value: Int32s
    values: Floats  # Of a regression.
    shares: Entries  # Of classes: what each leaf adds.
    class_start: Int64s  # Of each target; empty for a regression.
    target_of: Int64s  # Each class's target.
    centre: Floats  # Subtracted from the values and targets of a regression.
    left_out: UInt8s  # One bit for each tree and row.
    takes_median: bool


@inline
def _add_shares(forest: _Forest, row: int, total: Floats, leaders: Ints) -> float:
    """Add a row of shares or votes to `total`, and return how much its sum of squares grows.

    `leaders` is kept as each target's first class with the largest total.
    """
    shares, growth = forest.shares, 0.0
    for entry in range(shares.start[row], shares.start[row + 1]):
        output, share = shares.output[entry], shares.value[entry]
        growth += share * (2 * total[output] + share)
        total[output] += share
        leader = leaders[forest.target_of[output]]
        leads = total[output] > total[leader] or (
            total[output] == total[leader] and output < leader
        )
        leaders[forest.target_of[output]] = output if leads else leader
    return growth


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
    leaves: Int32s,
    targets: Floats,
    predictions: Floats,
    steps: Floats,
    voters: Int64s,
    ordered: Floats,
    leaders: Int64s,
) -> None:
    """Fill `predictions`, which are zeros, and add to `steps` how each tree changes the sums."""
    n_trees, width = len(forest.split_start) - 1, len(forest.centre)
    n_targets = len(leaders)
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
            value_at[voter] = forest.leaf_value[leaf]
        total = predictions[row * width : (row + 1) * width]
        truth = targets[row * n_targets : (row + 1) * n_targets]
        if n_voters == 0:
            for output in range(width):
                total[output] = np.nan
        elif len(forest.class_start):
            steps[voters[0] * n_targets * _N_SUMS + _ROWS] += 1.0
            for target in range(n_targets):
                leaders[target] = forest.class_start[target]
            before = brier_before = squares = 0.0
            for voter in range(n_voters):
                squares += _add_shares(forest, value_at[voter], total, leaders)
                loss = right_shares = 0.0
                for target in range(n_targets):
                    label = forest.class_start[target] + int(truth[target])
                    loss = 1.0 if leaders[target] != label else loss
                    right_shares += total[label]
                brier = 1 + (squares / (voter + 1) - 2 * right_shares) / ((voter + 1) * n_targets)
                step = steps[voters[voter] * n_targets * _N_SUMS :]
                step[_LOSS] += loss - before
                step[_BRIER] += brier - brier_before
                before, brier_before = loss, brier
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
                    value = forest.values[value_at[voter] * width + target] - forest.centre[target]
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
    rows, loss, target, squared_target, _ = np.moveaxis(sums, 2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        if classify:
            return (rows[:, 0] - loss[:, 0]) / rows[:, 0]
        spread = squared_target - target * target / rows
        r2 = np.where(spread > 0, 1 - loss / spread, loss <= 0)
    return np.where(rows[:, 0] > 0, r2.mean(axis=1), np.nan)


def out_of_bag(
    ensemble: Ensemble, table: TrainingTable, bags: Bags, n_jobs: int | None
) -> OutOfBag:
    """Predict and score each training row with the trees whose bags left it out."""
    trees, n_trees, n_threads = ensemble.trees, ensemble.n_trees, thread_count(n_jobs)
    targets, classify = table.targets, bool(table.classes)

    def left_out(tree: int, _: int) -> Ints:
        return np.packbits(bags.counts(trees.seed[tree]) == 0, bitorder="little")

    sampled = targets[:: len(targets) // 1000 + 1]
    forest = _Forest(
        trees.split_start,
        trees.leaf_value,
        trees.values,
        ensemble.added_entries if classify else NO_ENTRIES,
        np.cumsum([0, *table.output_sizes], dtype=np.int64)[:-1],
        np.repeat(np.arange(len(table.classes), dtype=np.int64), np.array(table.output_sizes, int)),
        np.zeros(ensemble.n_outputs) if classify else np.median(sampled, axis=0),
        np.array(run_tasks(left_out, n_trees, n_threads)),
        ensemble.combiner == "median",
    )
    predictions = np.zeros((len(targets), ensemble.n_outputs))
    shape = (n_trees, targets.shape[1], _N_SUMS)

    def predict_chunk(start: int, leaves: Ints, chunk: int, _: int) -> Floats:
        leaves = leaves[chunk * CHUNK_ROWS : (chunk + 1) * CHUNK_ROWS]
        start += chunk * CHUNK_ROWS
        steps = np.zeros(shape)
        scratch = np.zeros(2 * n_trees, np.int64), np.zeros(n_trees), np.zeros(shape[1], np.int64)
        _predict_rows(forest, start, leaves, targets[start:], predictions[start:], steps, *scratch)
        return steps

    def chunk_steps() -> Iterator[Floats]:
        for start, leaves in leaf_blocks(ensemble, table.matrix, n_jobs):
            n_chunks = -(-len(leaves) // CHUNK_ROWS)
            yield from run_tasks(partial(predict_chunk, start, leaves), n_chunks, n_threads)

    sums = np.cumsum(sum(chunk_steps()), axis=0)
    with np.errstate(invalid="ignore"):
        brier_scores = sums[:, 0, _BRIER] / sums[:, 0, _ROWS]
    return OutOfBag(predictions, _scores(sums, classify), brier_scores)
