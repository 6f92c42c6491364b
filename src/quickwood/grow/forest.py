"""Grows independent trees, one to a thread."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

import numpy as np

from quickwood.data.labels import balancing_weights
from quickwood.data.ranks import rank_table
from quickwood.data.splittable import splittable_columns
from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags
from quickwood.grow.cart.grower import TreeGrower, TreeRules
from quickwood.model.ensemble import Combiner, Ensemble
from quickwood.model.trees import TreeCollector, Trees
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.threads import run_tasks

_TINY_TREE = 2000  # Rows times the columns searched at a split.
_FEW_ROWS, _BATCH_ROWS = 10_000, 100_000  # Of all the trees in one task.


def _rules_for(kept: Ints, n_columns: int, rules: TreeRules) -> TreeRules:
    """The rules for the `kept` columns alone. A split draws as many of them as among all."""
    n_drawn = rules.max_features and -(-rules.max_features * len(kept) // n_columns)
    monotonic = None if rules.monotonic is None else rules.monotonic[kept]
    return dataclasses.replace(rules, max_features=n_drawn, monotonic=monotonic)


def make_growers(
    table: TrainingTable, rules: TreeRules, count: int, n_threads: int
) -> list[TreeGrower]:
    matrix, n_levels = table.matrix, table.schema.n_levels
    if (kept := splittable_columns(matrix, rules.min_samples_leaf)) is not None:
        rules = _rules_for(kept, matrix.shape[1], rules)
        matrix, n_levels = matrix[:, kept], n_levels[kept]
    ranks = rank_table(matrix, n_levels, n_threads)
    return [TreeGrower(ranks, table.targets, table.output_sizes, rules, kept) for _ in range(count)]


def as_ensemble(
    trees: Trees, table: TrainingTable, rules: TreeRules, combiner: Combiner = "mean"
) -> Ensemble:
    return Ensemble(
        trees,
        n_columns=table.matrix.shape[1],
        base_score=np.zeros(trees.values.shape[1]),
        combiner=combiner,
        criterion=rules.criterion,
        output_sizes=table.output_sizes,
    )


def _bag_weights(
    table: TrainingTable, draw_weights: Floats, counts: Ints, balanced: bool
) -> Floats:
    weights = counts.astype(np.float64)
    if draw_weights.strides[0]:  # Otherwise a broadcast 1.
        weights *= draw_weights
    if balanced:
        weights *= np.prod([balancing_weights(codes, weights) for codes in table.targets.T], axis=0)
    return weights


def _batches(seeds: list[int], n_rows: int, n_growers: int) -> Iterator[list[int]]:
    """The seeds of each task. The last tasks are short, so that the threads finish together."""
    # A task's trees are held twice until they are joined, so it gets a small share of them.
    share = max(len(seeds) // (8 * n_growers), _FEW_ROWS // n_rows)
    start, most = 0, min(_BATCH_ROWS // n_rows, share)
    while start < len(seeds):
        size = max(1, min(most, (len(seeds) - start) // (2 * n_growers - 1)))
        yield seeds[start : start + size]
        start += size


def grow_forest(
    table: TrainingTable,
    rules: TreeRules,
    bags: Bags,
    seeds: list[int],
    *,
    n_threads: int,
    advance: Callable[[], None],
    balanced: bool = False,
    earlier: Trees | None = None,
) -> Trees:
    """The `earlier` trees, then one for each seed. `balanced` evens the classes in each bag."""
    collector = TreeCollector(len(seeds) + (0 if earlier is None else len(earlier.weight)))
    if earlier is not None:
        collector.add(earlier)
        rules = dataclasses.replace(rules, is_sparse=earlier.is_sparse)
    n_rows, n_columns = table.matrix.shape
    # The threads would only queue for the GIL between tiny trees.
    n_growers = (
        1 if n_rows * (rules.max_features or n_columns) < _TINY_TREE else min(n_threads, len(seeds))
    )
    growers = make_growers(table, rules, n_growers, n_threads)
    batches = list(_batches(seeds, n_rows, n_growers))
    waiting: dict[int, list[Trees]] = {}  # Trees join in order, whichever thread finishes first.
    n_joined = 0
    joining = threading.Lock()
    draw_weights = bags.draw_weights(table.weights)

    @contextlib.contextmanager
    def cancelling_on_error() -> Iterator[None]:
        try:
            yield
        except BaseException:
            for grower in growers:
                grower.cancel()
            raise

    def bag(seed: int) -> tuple[Floats, Ints | None]:
        return _bag_weights(table, draw_weights, bags.counts(seed), balanced), bags.columns(seed)

    def grow(index: int, worker: int) -> None:
        nonlocal n_joined
        # A cancelled thread ends quietly, so that the caller sees the error that cancelled it.
        with cancelling_on_error(), contextlib.suppress(InterruptedError):
            parts = growers[worker].grow_many(batches[index], bag)
            with joining:
                waiting[index] = parts
                while n_joined in waiting:
                    for part in waiting.pop(n_joined):
                        collector.add(part)
                    n_joined += 1
            for _ in batches[index]:
                advance()

    with cancelling_on_error():
        run_tasks(grow, len(batches), n_growers)
    trees = collector.finish()
    return trees._replace(round=np.arange(len(trees.round), dtype=np.int32))
