"""Quantile regression forests (Meinshausen, 2006).

Each tree shares a weight of 1 among the training rows in a new row's leaf. A quantile is the lowest
training target at which the running weight reaches its share, so quantiles never cross.

The targets in a tree's leaves need not rise where its predictions must. So a forest under monotonic
constraints stores residuals, and looks them up without the constrained columns. Its quantile is the
prediction, which is monotone, plus an amount that those columns do not change.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import FittedModel
from quickwood.model.trees import CHAINED, MISSING_LEFT, Trees
from quickwood.predict.intervals import boosted_quantiles
from quickwood.predict.leaves import CHUNK_ROWS, first_leaves, leaf_blocks
from quickwood.predict.scores import predict
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints, Matrix
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.machine import prefetch, trailing_zeros
from quickwood.runtime.threads import run_tasks, thread_count


class LeafTargets(NamedTuple):
    """The training targets in each leaf."""

    targets: Floats  # Ascending.
    weights: Floats  # Of each target.
    members: Ints  # Positions in `targets`: all of them for each tree, grouped by leaf.
    leaf_sizes: Ints


class Lookup(NamedTuple):
    """`LeafTargets` as kernels read them."""

    targets: Floats
    weights: Floats
    members: Int32s
    first_leaf: Int64s
    bounds: Int64s  # Where each leaf's members start and stop.


@kernel
def _group_by_leaf(
    leaves: Int32s, order: Int64s, sizes: Int32s, ends: Int32s, members: Int32s
) -> None:
    for row in range(len(leaves)):
        sizes[leaves[row]] += 1
    end = 0
    for leaf in range(len(sizes)):
        ends[leaf] = end
        end += sizes[leaf]
    for position in range(len(order)):
        leaf = leaves[order[position]]
        members[ends[leaf]] = position
        ends[leaf] += 1


def blind_to(ensemble: Ensemble, signs: Ints | None) -> Ensemble:
    """The forest in which a split on a constrained column sends every row the way of gaps."""
    if signs is None:
        return ensemble
    trees = ensemble.trees
    taken = np.where(trees.flags & MISSING_LEFT, trees.children[:, 0], trees.children[:, 1])
    children = np.where(signs[trees.column, None] != 0, taken[:, None], trees.children)
    return dataclasses.replace(ensemble, trees=trees._replace(children=children))


def collect_targets(ensemble: Ensemble, table: TrainingTable, n_jobs: int | None) -> LeafTargets:
    order, first_leaf = np.argsort(table.targets[:, 0], kind="stable"), first_leaves(ensemble)
    members = np.empty((ensemble.n_trees, len(order)), np.int32)
    for start, leaves in leaf_blocks(ensemble, table.matrix, n_jobs):
        members[:, start : start + len(leaves)] = leaves.T
    leaf_sizes = np.zeros(first_leaf[-1], np.int32)

    def group(tree: int, _: int) -> None:
        sizes = leaf_sizes[first_leaf[tree] : first_leaf[tree + 1]]
        _group_by_leaf(members[tree].copy(), order, sizes, np.empty_like(sizes), members[tree])

    run_tasks(group, ensemble.n_trees, thread_count(n_jobs))
    return LeafTargets(table.targets[order, 0], table.weights[order], members, leaf_sizes)


@kernel
def _widen_fallbacks(trees: Trees, bounds: Int64s) -> None:
    """Give the last leaf of each multiway node, if it is empty, all the rows of that node."""
    for tree in range(len(trees.split_start) - 1):
        start = trees.split_start[tree]
        children = trees.children[2 * start : 2 * trees.split_start[tree + 1]]
        for split in range(len(children) // 2):
            if trees.flags[start + split] & CHAINED:
                continue
            last = children[2 * split + 1]
            while last >= 0 and trees.flags[start + last] & CHAINED:
                last = children[2 * last + 1]
            leaf = 2 * (start + tree + ~last)
            if last < 0 and bounds[leaf] == bounds[leaf + 1]:
                first = children[2 * split]
                while first >= 0:
                    first = children[2 * first]
                bounds[leaf] = bounds[2 * (start + tree + ~first)]


def checked_lookup(ensemble: Ensemble, stored: LeafTargets) -> Lookup:
    """Checks the arrays, which may come from a file, since the kernel trusts them."""
    targets, weights = (np.require(array, np.float64, ["C", "W"]).ravel() for array in stored[:2])
    members, first_leaf = np.require(stored.members, np.int32, ["C", "W"]), first_leaves(ensemble)
    ends = np.cumsum(stored.leaf_sizes, dtype=np.int64)
    if not (
        len(ends) == first_leaf[-1]
        and len(weights) == len(targets)
        and ends[-1] == members.size > 0
        and stored.leaf_sizes.min() >= 0
        and 0 <= members.min() <= members.max() < len(targets)
    ):
        raise ValueError("The model's stored targets do not match its trees")
    bounds = np.column_stack([np.append(0, ends[:-1]), ends])
    _widen_fallbacks(ensemble.trees, bounds)
    return Lookup(targets, weights, members, first_leaf, bounds)


class Hidden(NamedTuple):
    """Keeps training rows from being predicted by themselves. A row's copies share its original."""

    of_targets: Int64s  # The original of each of the lookup's targets; empty to hide none.
    of_rows: Int64s  # Of each row to predict.


_NOTHING_HIDDEN = Hidden(np.zeros(0, np.int64), np.zeros(0, np.int64))


@inline
def _is_shown(hidden: Hidden, row: int, member: int) -> bool:
    return len(hidden.of_targets) == 0 or hidden.of_targets[member] != hidden.of_rows[row]


@kernel
def _quantile_rows(
    lookup: Lookup,
    hidden: Hidden,
    leaves: Int32s,
    shares: Floats,
    out: Floats,
    mass: Floats,
    marks: Int64s,
    runs: Int64s,
) -> None:
    """Find each row's quantiles at the ascending `shares`, from the targets in its leaves.

    `mass` and `marks` are scratch, all zero before and after. Leaf -1 skips a tree.

    The targets that have weight are marked in two levels of bits, which lists them in order
    without a sort.
    """
    n_trees, n_words = len(lookup.first_leaf) - 1, (len(mass) + 63) >> 6
    summary = marks[n_words:]
    for row in range(len(leaves) // n_trees):
        for tree in range(n_trees):
            reached = leaves[row * n_trees + tree]
            leaf = 2 * (lookup.first_leaf[tree] + max(reached, 0))
            runs[2 * tree] = lookup.bounds[leaf]
            runs[2 * tree + 1] = lookup.bounds[leaf + (reached >= 0)]
            prefetch(lookup.members, runs[2 * tree])
        total = 0.0
        for tree in range(n_trees):
            leaf_weight = 0.0
            for index in range(runs[2 * tree], runs[2 * tree + 1]):
                if _is_shown(hidden, row, lookup.members[index]):
                    leaf_weight += lookup.weights[lookup.members[index]]
            total += leaf_weight > 0
            for index in range(runs[2 * tree], runs[2 * tree + 1]):
                member = lookup.members[index]
                if not _is_shown(hidden, row, member):
                    continue
                mass[member] += lookup.weights[member] / leaf_weight
                marks[member >> 6] |= 1 << (member & 63)
                summary[member >> 12] |= 1 << ((member >> 6) & 63)
        total *= 1 - 1e-12  # Rounding must not carry a share past the target that reaches it.
        answers, n_answered = out[row * len(shares) : (row + 1) * len(shares)], 0
        running, member = 0.0, 0
        for group in range(len(summary)):
            while summary[group]:
                word = (group << 6) + trailing_zeros(summary[group])
                summary[group] ^= 1 << (word & 63)
                while marks[word]:
                    member = (word << 6) + trailing_zeros(marks[word])
                    marks[word] ^= 1 << (member & 63)
                    running += mass[member]
                    mass[member] = 0.0
                    while n_answered < len(shares) and running >= shares[n_answered] * total:
                        answers[n_answered] = lookup.targets[member]
                        n_answered += 1
        for index in range(n_answered, len(shares)):
            answers[index] = lookup.targets[member]


def _no_lookups(_: Ensemble) -> list[tuple[Lookup, Ensemble | None]]:
    return []


def predict_quantiles(
    ensemble: Ensemble,
    stored: LeafTargets,
    signs: Ints | None,
    matrix: Matrix,
    shares: Floats,
    n_jobs: int | None,
) -> Floats:
    """Quantiles of the stored targets, with shape (rows, shares), blind to columns with `signs`."""
    cache = ensemble.layout(_no_lookups)
    if not cache:
        # An ensemble that held itself would live until a garbage collection.
        blind = None if signs is None else blind_to(ensemble, signs)
        cache.append((checked_lookup(ensemble, stored), blind))
    lookup, blind = cache[0]
    out = np.empty((matrix.shape[0], len(shares)))
    for start, leaves in leaf_blocks(blind or ensemble, matrix, n_jobs):
        out[start : start + len(leaves)] = leaf_quantiles(lookup, leaves, shares, n_jobs)
    return out


def model_quantiles(model: FittedModel, X: Any, quantiles: Any, n_jobs: int | None) -> Floats:
    """The target's corrected quantiles: of shape (rows, quantiles), or (rows,) for a scalar."""
    matrix, records = model.schema.encode(X, n_jobs), model.records
    if not model.has_quantiles:
        raise ValueError("predict_quantiles needs a model that was fitted with quantiles=True")
    shares = np.array(quantiles, np.float64, ndmin=1)
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"quantiles must be numbers from 0 to 1, not {quantiles!r}")
    if "quantile_trees_" in records:
        predicted = boosted_quantiles(model, matrix, shares, n_jobs)
        return predicted if np.ndim(quantiles) else predicted[:, 0]
    # Files before version 3 have no correction.
    levels = records.get("quantile_levels_", (0, 1))
    shifts, grid = records.get("quantile_shifts_", (0, 0)), np.linspace(0, 1, len(levels))
    signs, looked_up = records.get("monotonic_signs_"), np.interp(shares, grid, levels)
    stored = LeafTargets(*records["leaf_targets_"])
    predicted = predict_quantiles(model.ensemble, stored, signs, matrix, looked_up, n_jobs)
    with np.errstate(over="ignore"):  # The range of the targets brings the sums back.
        predicted += np.interp(shares, grid, shifts)
        if signs is not None:  # Then the stored targets are residuals.
            predicted += predict(model.ensemble, matrix, n_jobs)
    predicted = predicted.clip(*records.get("target_range_", (-np.inf, np.inf)))
    return predicted if np.ndim(quantiles) else predicted[:, 0]


def leaf_quantiles(
    lookup: Lookup,
    leaves: Ints,
    shares: Floats,
    n_jobs: int | None,
    hidden: Hidden = _NOTHING_HIDDEN,
) -> Floats:
    """Quantiles of the targets in each row's `leaves`, with shape (rows, shares)."""
    out, order = np.empty((len(leaves), len(shares))), np.argsort(shares)
    n_words = (len(lookup.targets) + 63) >> 6
    scratch: dict[int, tuple[Array, Array, Array]] = {}

    def predict_chunk(chunk: int, worker: int) -> None:
        if worker not in scratch:
            marks = np.zeros(n_words + ((n_words + 63) >> 6), np.int64)
            runs = np.zeros(2 * leaves.shape[1], np.int64)
            scratch[worker] = (np.zeros(len(lookup.targets)), marks, runs)
        rows = slice(chunk * CHUNK_ROWS, (chunk + 1) * CHUNK_ROWS)
        own = hidden._replace(of_rows=hidden.of_rows[rows])
        _quantile_rows(lookup, own, leaves[rows], shares[order], out[rows], *scratch[worker])

    run_tasks(predict_chunk, -(-len(leaves) // CHUNK_ROWS), thread_count(n_jobs))
    return out[:, np.argsort(order)]
