"""One fit of a forest on a cluster. Its tasks keep no state, so Dask reruns those that are lost."""

import itertools
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quickwood.backends.dask.partitions import Partition, Partitions
from quickwood.backends.dask.survey import Reader, stack_rows
from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags, capped_weights
from quickwood.grow.cart.grower import TreeRules
from quickwood.grow.forest import as_ensemble, grow_forest
from quickwood.model.trees import TreeCollector, Trees, join_trees
from quickwood.runtime.arrays import Floats, Ints, Matrix, by_rows
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import run_tasks

_TABLE_SHARE = 0.3  # Of a worker's memory limit, for the rows that it grows trees on,
_TREES_SHARE = 0.1  # and for one task's trees.
_CELL_BYTES = 22  # As it arrives, joined, and ranked.
_GROWER_ROW_BYTES = 100
_TREE_ROW_BYTES = 40
_DEFAULT_SAMPLE_ROWS = 1_000_000


class _Piece(NamedTuple):
    matrix: Matrix
    targets: Floats
    weights: Floats


class _Growth(NamedTuple):
    outline: TrainingTable
    rules: TreeRules
    balanced: bool

    def joined(self, *pieces: _Piece) -> TrainingTable:
        matrices, targets, weights = zip(*pieces, strict=True)
        return self.outline._replace(
            matrix=stack_rows(matrices),
            targets=np.concatenate(targets),
            weights=np.concatenate(weights),
        )

    def grow(self, bags: Bags, seeds: list[int], n_threads: int, table: TrainingTable) -> Trees:
        return grow_forest(
            table, self.rules, bags, seeds,
            n_threads=n_threads, advance=lambda: None, balanced=self.balanced,
        )  # fmt: skip

    def grow_on_table(
        self, bags: Bags, seeds: list[int], n_threads: int, table: TrainingTable
    ) -> Trees:
        """The trees that one machine grows on the whole table."""
        bags = bags.with_copies(table.matrix, table.targets).with_weights(table.weights)
        return self.grow(bags, seeds, n_threads, table)

    def grow_on_samples(self, seeds: list[int], n_threads: int, *pieces: list[_Piece]) -> Trees:
        """Each partition gives a piece for each seed."""

        def grow_tree(index: int, _: int) -> Trees:
            table = self.joined(*(own[index] for own in pieces))
            n_rows, n_columns = table.matrix.shape
            bags = Bags(n_rows, n_rows, False, n_columns, n_columns)
            return self.grow(bags, seeds[index : index + 1], 1, table)

        return join_trees(run_tasks(grow_tree, len(seeds), n_threads))


def _read(reader: Reader, partition: Partition) -> _Piece:
    table = reader.read(partition)
    return _Piece(table.matrix, table.targets, table.weights)


def _drawing_weight(reader: Reader, partition: Partition) -> float:
    """The total of the weights by which a partition's rows are drawn."""
    return float(capped_weights(reader.read(partition).weights).sum())


def drawn_by_weight(
    ends: Floats, n_draws: int, rows: Bags, seed: int, number: int
) -> tuple[Ints, Ints]:
    """Like `drawn_rows`, where the partitions' shares of the weight add up to `ends`."""
    offset = np.random.default_rng(seed).random()
    first, last = np.floor(ends[number : number + 2] * n_draws + offset).astype(int).tolist()
    own_seed = int(np.random.default_rng([seed, number, 1]).integers(2**31))
    counts = rows._replace(n_drawn_rows=last - first).counts(own_seed)
    return np.flatnonzero(counts), counts[counts > 0]


def drawn_rows(starts: Ints, bags: Bags, seed: int, number: int) -> tuple[Ints, Ints]:
    """A tree's rows within one partition, which gives its share, and how often each is drawn."""
    offset = int(np.random.default_rng(seed).integers(bags.n_rows))
    start, stop = starts[number : number + 2].tolist()
    first, last = ((row * bags.n_drawn_rows + offset) // bags.n_rows for row in (start, stop))
    rows = np.random.default_rng([seed, start, 1]).choice(
        stop - start, last - first, bags.replace_rows
    )
    return np.unique(rows, return_counts=True)


def _sample(
    context: tuple[Reader, Bags, Floats | None, list[list[int]]], partition: Partition
) -> list[list[_Piece]]:
    reader, bags, weight_ends, tasks = context
    matrix, targets, weights = _read(reader, partition)
    if weight_ends is not None:
        own = bags._replace(n_rows=len(weights)).with_weights(weights)
        weights = np.ones(len(weights)) if own.chances is None else own.draw_weights(weights)

    def piece(seed: int) -> _Piece:
        if weight_ends is None:
            rows, counts = drawn_rows(reader.starts, bags, seed, partition.number)
        else:
            rows, counts = drawn_by_weight(
                weight_ends, bags.n_drawn_rows, own, seed, partition.number
            )
        return _Piece(by_rows(matrix)[rows], targets[rows], weights[rows] * counts)

    return [list(map(piece, seeds)) for seeds in tasks]


class ClusterForest:
    def __init__(
        self, model: Any, partitions: Partitions, reader: Reader, seeds: list[int]
    ) -> None:
        self._seeds = seeds
        self._model, self._partitions, self._reader = model, partitions, reader
        self._cluster, self._workers = partitions.cluster, partitions.cluster.workers()
        outline, tree = reader.outline(), model._tree()
        self._bags: Bags = model._bags(outline)
        splitter = "cells" if tree.splitter == "best" else "random"
        rules = tree._rules(outline, splitter, self._bags.n_columns)
        balanced = model._parameter("class_weight") == "balanced_subsample"
        # A broadcast array would be pickled in full.
        self._growth = _Growth(outline._replace(weights=np.zeros(0)), rules, balanced)
        self._groups = [[number] for number in reader.filled]

    def _rows_that_fit(self, memory: float, n_growers: int) -> int:
        row_bytes = _CELL_BYTES * (self._bags.n_columns + 2) + _GROWER_ROW_BYTES * n_growers
        return int(_TABLE_SHARE * memory / row_bytes)

    def _waves(self, most_trees: list[int]) -> Iterator[list[list[int]]]:
        """The seeds of each worker's task, wave by wave, in proportion to the workers' threads."""
        seeds = self._seeds
        threads = np.array([worker.n_threads for worker in self._workers])
        pairs = zip(self._workers, most_trees, strict=True)
        tree_bytes = _TREE_ROW_BYTES * self._bags.n_drawn_rows
        limits = [min(most, _TREES_SHARE * worker.memory / tree_bytes) for worker, most in pairs]
        size = int(max(1, (limits / threads).min()) * threads.sum())
        for first in range(0, len(seeds), size):
            wave = seeds[first : first + size]
            bounds = -(-np.cumsum([0, *threads]) * len(wave) // threads.sum())
            yield [wave[start:stop] for start, stop in itertools.pairwise(bounds)]

    def _submit(self, worker: int, task: Any, *futures: Any) -> Any:
        return self._cluster.client.submit(
            task, *futures, pure=False,
            workers=[self._workers[worker].address], allow_other_workers=True,
        )  # fmt: skip

    def _on_whole_table(self) -> Iterator[Any]:
        """Futures of the trees. They are the ones that one machine grows."""
        growth = self._growth
        pieces = self._partitions.submit(_read, self._reader, self._groups)
        table = self._cluster.client.submit(growth.joined, *pieces, pure=False)
        del pieces
        futures = [
            self._submit(
                i, partial(growth.grow_on_table, self._bags, seeds, worker.n_threads), table
            )
            for wave in self._waves([self._model.n_estimators] * len(self._workers))
            for i, (worker, seeds) in enumerate(zip(self._workers, wave, strict=True))
            if seeds
        ]
        while futures:
            yield futures.pop(0)

    def _weight_ends(self) -> Floats | None:
        """The share of the weight before each partition, then 1; None if rows are drawn evenly."""
        is_weighted = self._partitions.has_weights or self._reader.class_weight is not None
        if not (is_weighted and self._bags.replace_rows):
            return None
        totals = np.zeros(len(self._reader.starts))
        futures = self._partitions.submit(_drawing_weight, self._reader, self._groups)
        totals[1:][self._reader.filled] = list(map(self._cluster.result, futures))
        ends = np.cumsum(totals)
        return ends / ends[-1]

    def _on_samples(self) -> Iterator[Any]:
        """Futures of the trees. Each wave takes one pass over the table, after the wave before."""
        client, n_drawn = self._cluster.client, self._bags.n_drawn_rows
        weight_ends = self._weight_ends()
        for wave in self._waves(
            [self._rows_that_fit(w.memory, 1) // n_drawn for w in self._workers]
        ):
            samples = self._partitions.submit(
                _sample, (self._reader, self._bags, weight_ends, wave), self._groups
            )
            futures = [
                self._submit(
                    i,
                    partial(self._growth.grow_on_samples, seeds, worker.n_threads),
                    *client.map(operator.itemgetter(i), samples, pure=False),
                )
                for i, (worker, seeds) in enumerate(zip(self._workers, wave, strict=True))
                if seeds
            ]
            del samples
            while futures:
                yield futures.pop(0)

    def _limit_samples(self) -> None:
        most = min(self._rows_that_fit(w.memory, 1) // w.n_threads for w in self._workers)
        if self._model.max_samples is None:
            n_drawn = max(1, min(most, _DEFAULT_SAMPLE_ROWS, self._bags.n_rows))
            self._bags = self._bags._replace(n_drawn_rows=n_drawn)
        elif self._bags.n_drawn_rows > most:
            raise ValueError(
                f"max_samples asks for {self._bags.n_drawn_rows:,} rows a tree, "
                f"but each thread of the smallest worker has memory for {most:,}"
            )

    def run(self) -> dict[str, Any]:
        """The model's fitted attributes."""
        model, collector = self._model, TreeCollector()
        most = min(self._rows_that_fit(w.memory, w.n_threads) for w in self._workers)
        if is_sampled := self._bags.n_rows > most:
            self._limit_samples()
        with progress_bar("Growing trees", model.n_estimators, model.verbose) as advance:
            for future in self._on_samples() if is_sampled else self._on_whole_table():
                trees = self._cluster.result(future)
                collector.add(trees)
                for _ in trees.weight:
                    advance()
        trees = collector.finish()._replace(round=np.arange(model.n_estimators, dtype=np.int32))
        outline, rules, _ = self._growth
        params = {"max_samples": self._bags.n_drawn_rows, "sampled_across_partitions": is_sampled}
        return {
            "ensemble_": as_ensemble(trees, outline, rules, model.aggregation),
            "params_": params,
        }
