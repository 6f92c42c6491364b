"""Predictions of an ensemble: chooses a kernel, shares out the rows and combines the leaves."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.data.cells import Cells, cells_of
from quickwood.model.ensemble import Ensemble
from quickwood.model.entries import Entries, add_row
from quickwood.predict.blend import Blender
from quickwood.predict.crowns import CrownScorer, make_crowns
from quickwood.predict.derived import check_columns, with_derived
from quickwood.predict.leaf_values import LeafValues, leaf_values
from quickwood.predict.links import Totals, class_count, class_shares, inverse_link
from quickwood.predict.methods import Method, Name, list_methods
from quickwood.predict.offsets import row_offsets
from quickwood.predict.row_masks import ROWS as MASK_ROWS
from quickwood.predict.sieve import Sieve
from quickwood.predict.small_crowns import SmallCrownScorer
from quickwood.predict.walk import Walker
from quickwood.predict.zero_paths import ZeroPathScorer
from quickwood.runtime.arrays import Array, Floats, Int32s, Ints, Matrix, for_kernel
from quickwood.runtime.cached import cached_property
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import run_tasks, thread_count

# In CPU cycles: what is worth waking a thread for, and what may run without seeing Ctrl-C.
_SMALLEST_TASK = 300_000
_LARGEST_TASK = 1_000_000_000
_HEAD_START = 150_000  # Of the caller, so that it never waits for a helper to wake or report.
_DERIVED_COST = 20  # Of one derived cell.
_BLOCK_WORDS = 1 << 18  # Of scratch for one thread's block of rows.


@kernel
def _add_leaves(entries: Entries, weights: Floats, value_rows: Int32s, sums: Floats) -> None:
    """Add to `sums` (rows, outputs) each tree's weight times its row of `entries`."""
    n_trees = len(weights)
    n_rows = len(value_rows) // n_trees
    for row in range(n_rows):
        own = sums[row * (len(sums) // n_rows) :]
        for tree in range(n_trees):
            add_row(entries, value_rows[row * n_trees + tree], weights[tree], own)


class _Threads:
    """The threads that one call may use. Counting them is slow, so it is done at most once."""

    def __init__(self, n_jobs: int | None) -> None:
        self._n_jobs, self._most = n_jobs, 0

    def worth(self, cost: float) -> int:
        if (n_tasks := int(cost / _SMALLEST_TASK)) < 2:
            return 1
        self._most = self._most or thread_count(self._n_jobs)
        return min(self._most, n_tasks)


class Predictor:
    """Predicts with one ensemble, and keeps the layouts that it makes for that."""

    def __init__(self, ensemble: Ensemble) -> None:
        # A copy with no layouts, or this one would keep its owner alive until a garbage collection.
        self._ensemble = ensemble = dataclasses.replace(ensemble)
        trees = ensemble.trees
        # For these the walk only finds each row's leaves, and `combined` does the rest.
        self.combines_leaves = "median" in ensemble.combiner or trees.is_sparse
        values = for_kernel(trees.values if trees.is_sparse else ensemble.added_values, np.float64)
        # Vector leaves are added four lanes at a time.
        padding = -values.shape[1] % 4 if values.shape[1] > 1 else 0
        self.values = np.pad(values, ((0, 0), (0, padding))) if padding else values
        divisor = 1.0 if ensemble.combiner == "sum" else float(trees.weight.sum())
        base_score = for_kernel(ensemble.base_score, np.float64)
        self.totals = Totals(ensemble.n_outputs + padding, divisor, base_score)
        self.n_classes = class_count(ensemble.link, ensemble.n_outputs)
        self._n_outputs, self._row_shape = ensemble.n_outputs, (1, ensemble.n_columns)
        self._n_columns = ensemble.n_columns + len(ensemble.derived)
        self.methods = list_methods(trees, self._n_columns, ensemble.n_outputs, values.shape[1])
        self._scorers: dict[tuple[str, bool], Any] = {}

    @cached_property
    def _leaves(self) -> LeafValues:
        trees = self._ensemble.trees
        return leaf_values(trees.weight, trees.output, self.values, trees.leaf_value)

    def scorer(self, name: Name, labels_values: bool = True) -> Any:
        """A method's layout. A walker labels leaves by their rows of values or their numbers."""
        if (made := self._scorers.get((name, labels_values))) is not None:
            return made
        trees, n_steps = self._ensemble.trees, self.methods.n_steps
        if name == "walk":
            made = Walker(trees, self._n_columns, self._leaves, labels_values, self.totals, n_steps)
        elif name == "crowns_and_walk":
            crowns = make_crowns(trees, self.methods.in_crown, labels_values)
            made = self.scorer("walk", labels_values).below(crowns)
        elif name == "sieve":
            made = Sieve(self.scorer("walk").paths, self._leaves, self.totals)
        elif name == "zero_paths":
            made = ZeroPathScorer(trees, self._n_columns, self._leaves, self.totals)
        elif name == "small_crowns":
            made = SmallCrownScorer(trees, self._leaves, self.totals)
        elif name == "crowns":
            made = CrownScorer(trees, self._leaves, self.totals)
        else:
            made = Blender(trees, self._n_columns, self.values, self.totals)
        self._scorers[name, labels_values] = made
        return made

    @cached_property
    def _row_walker(self) -> Walker | None:
        """The walker, if it can take a lone row by its short path."""
        walker = None if self.combines_leaves else self.scorer("walk")
        return walker if walker and walker.suits_lone_rows else None

    def _method(self, matrix: Matrix, threads: _Threads, must_label: bool) -> Method:
        n_rows = matrix.shape[0]
        n_threads = threads.worth(n_rows * self.methods.walk.row_cost)
        is_dense = isinstance(matrix, np.ndarray)
        return self.methods.choose(n_rows, n_threads, is_dense, must_label, matrix.size)

    def _in_blocks(
        self, fill: Callable[[Cells, int, Any], None], matrix: Matrix, out: Array, method: Method,
        row_words: int, threads: _Threads, more_cost: float = 0.0,
    ) -> Array:  # fmt: skip
        """Share the rows among threads, in blocks as large as memory and Ctrl-C allow.

        Each block calls `fill(cells, start, its rows of out)`. A row takes `row_words` of scratch,
        and `more_cost` cycles beside the method's.
        """
        ensemble, n_rows = self._ensemble, len(out)
        cost = method.cost(n_rows) / max(n_rows, 1) + more_cost + 1
        check_columns(ensemble, matrix)
        if ensemble.derived:
            matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
            row_words += self._n_columns
            cost += _DERIVED_COST * len(ensemble.derived)
        cells = None if ensemble.derived else cells_of(matrix)
        n_threads = threads.worth(n_rows * cost)
        # Each block reads the trees from memory, which takes about a row for each split to repay.
        n_splits = len(ensemble.trees.column) // max(ensemble.n_trees, 1)
        n_words = min(max(n_splits * row_words, _BLOCK_WORDS), 4 * _BLOCK_WORDS)
        largest = min(max(n_words // row_words, method.block_rows), int(_LARGEST_TASK / cost))
        largest = max(largest, 64)
        n_blocks = min(n_rows, -(-n_rows // (largest * n_threads)) * n_threads)
        lead = min(int(_HEAD_START / cost), n_rows - n_blocks) if n_threads > 1 else 0

        # Part of a mask costs as much as a whole one, but a thread's only block must be its share.
        has_masks, is_one_each = method.block_rows == MASK_ROWS, n_blocks == n_threads
        unit = MASK_ROWS if has_masks and not is_one_each else 1
        lead = 0 if has_masks and method.block_cost > _HEAD_START else lead

        def end_of(block: int) -> int:
            end = lead + (n_rows - lead) * (block + 1) // n_blocks
            return n_rows if end == n_rows else min(round(end / unit) * unit, n_rows)

        def fill_block(block: int, _: int) -> None:
            start, stop = end_of(block - 1) if block else 0, end_of(block)
            if start == stop:
                return
            if cells is None:
                fill(cells_of(with_derived(ensemble, matrix[start:stop])), 0, out[start:stop])
            else:
                fill(cells, start, out[start:stop])

        run_tasks(fill_block, n_blocks if out.size else 0, n_threads)
        return out

    @cached_property
    def _entries(self) -> Entries:
        return self._ensemble.added_entries

    def combined(self, value_rows: Ints) -> Floats:
        """Scores without the base, from the `leaf_value` that each row reaches in each tree."""
        ensemble = self._ensemble
        if not ensemble.trees.is_sparse:
            return median_of(ensemble, value_rows)
        sums = np.zeros((len(value_rows), ensemble.n_outputs))
        _add_leaves(self._entries, ensemble.trees.weight, for_kernel(value_rows, np.int32), sums)
        sums /= self.totals.divisor
        return sums

    def _combined_scores(self, matrix: Matrix, threads: _Threads) -> Floats:
        ensemble, n_rows, is_dense = self._ensemble, matrix.shape[0], isinstance(matrix, np.ndarray)
        method = self._method(matrix, threads, must_label=True)
        walker = self.scorer(method.name)

        def fill(cells: Cells, start: int, out: Floats) -> None:
            value_rows = np.empty((len(out), ensemble.n_trees), np.int32)
            walker.label(cells, start, value_rows)
            np.add(self.combined(value_rows), self.totals.base_score, out=out)

        n_values = ensemble.n_trees * (1 if ensemble.trees.is_sparse else ensemble.n_outputs)
        raw, row_words = np.empty((n_rows, ensemble.n_outputs)), walker.row_words(is_dense)
        return self._in_blocks(
            fill, matrix, raw, method, n_values + row_words, threads, 30 * n_values
        )

    def scores(self, matrix: Matrix, n_jobs: int | None, n_classes: int) -> Floats:
        """Raw scores or, if given its `n_classes`, their shares under the link."""
        ensemble, is_dense = self._ensemble, isinstance(matrix, np.ndarray)
        if is_dense and matrix.shape == self._row_shape and (walker := self._row_walker):
            out = np.empty((1, n_classes or self._n_outputs))
            row = with_derived(ensemble, matrix) if ensemble.derived else matrix
            walker.score_row(row, n_classes, out)
            return out
        n_rows, threads = matrix.shape[0], _Threads(n_jobs)
        if self.combines_leaves:
            raw = self._combined_scores(matrix, threads)
            return class_shares(ensemble.link, raw) if n_classes else raw
        method = self._method(matrix, threads, must_label=False)
        scorer = self.scorer(method.name)
        out = np.empty((n_rows, n_classes or self._n_outputs))
        cost = method.cost(n_rows) + n_rows * _DERIVED_COST * len(ensemble.derived)
        if n_rows and cost < 2 * _SMALLEST_TASK:
            scorer.score(cells_of(with_derived(ensemble, matrix)), 0, n_classes, out)
            return out

        def fill(cells: Cells, start: int, rows: Floats) -> None:
            scorer.score(cells, start, n_classes, rows)

        return self._in_blocks(fill, matrix, out, method, scorer.row_words(is_dense), threads)

    def leaves(self, matrix: Matrix, n_jobs: int | None) -> Ints:
        """Each row's leaf in each tree, counted within the tree."""
        n_rows, n_trees = matrix.shape[0], self._ensemble.n_trees
        is_dense, threads = isinstance(matrix, np.ndarray), _Threads(n_jobs)
        method = self._method(matrix, threads, must_label=True)
        walker, labels = self.scorer(method.name, False), np.empty((n_rows, n_trees), np.int32)
        row_words = walker.row_words(is_dense) + n_trees // 2
        return self._in_blocks(walker.label, matrix, labels, method, row_words, threads)


def weighted_median(values: Floats, weights: Floats) -> Floats:
    """Along axis 1: the lowest value at which the running weight reaches half the total."""
    order = np.argsort(values, axis=1)
    running = np.cumsum(weights[order], axis=1)
    middle = np.argmax(running >= running[:, -1:] / 2, axis=1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, middle, 1), 1)[:, 0]


def median_of(ensemble: Ensemble, value_rows: Ints) -> Floats:
    """The ensemble's kind of median, from the `leaf_value` that each row reaches in each tree."""
    values = ensemble.trees.values[value_rows]
    if ensemble.combiner == "median":
        return np.median(values, axis=1)
    return weighted_median(values, ensemble.trees.weight)


def predict_raw(
    ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None, offset: Any = None
) -> Floats:
    """The score before the link, with any offsets, of shape (rows, outputs)."""
    raw = ensemble.layout(Predictor).scores(matrix, n_jobs, 0)
    if ensemble.has_offsets or offset is not None:
        return raw + row_offsets(ensemble, matrix, offset)
    return raw


def predict_shares(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Floats:
    """Each class's probability: the raw score, unless the link is logistic or softmax."""
    if ensemble.has_offsets or ensemble.has_several_labels:
        return class_shares(ensemble.link, predict_raw(ensemble, matrix, n_jobs))
    predictor = ensemble.layout(Predictor)
    return predictor.scores(matrix, n_jobs, predictor.n_classes)


def apply(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Ints:
    """Each row's leaf in each tree, counted within the tree."""
    return ensemble.layout(Predictor).leaves(matrix, n_jobs)


def predict(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Floats:
    """The prediction after the link, of shape (rows, outputs)."""
    return inverse_link(ensemble.link, predict_raw(ensemble, matrix, n_jobs))
