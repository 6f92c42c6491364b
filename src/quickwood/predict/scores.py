"""Predictions of an ensemble: chooses a kernel, shares out the rows and combines the leaves."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.data.cells import Cells, cells_of
from quickwood.model.ensemble import Ensemble
from quickwood.model.entries import Entries, add_row
from quickwood.predict import blend
from quickwood.predict.derived import check_columns, with_derived
from quickwood.predict.keyed_nodes import mean_steps
from quickwood.predict.links import Totals, class_count, class_shares, inverse_link
from quickwood.predict.offsets import row_offsets
from quickwood.predict.walk import Walker
from quickwood.runtime.arrays import Array, Floats, Int32s, Ints, Matrix, for_kernel
from quickwood.runtime.cached import cached_property
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import run_tasks, thread_count

# In CPU cycles: what is worth waking a thread for, and what may run without seeing Ctrl-C.
_SMALLEST_TASK = 300_000
_LARGEST_TASK = 500_000_000
_HEAD_START = 100_000  # Of the caller, so that it never waits for a helper to wake or report.
_DERIVED_COST = 20  # Of one derived cell.
_LAYOUT_COST = 2_000_000
_BLOCK_WORDS = 1 << 18
_BLENDED_VALUES = 1 << 25  # The blender keeps its own copy.


@kernel
def _add_leaves(entries: Entries, weights: Floats, value_rows: Int32s, sums: Floats) -> None:
    """Add to `sums` (rows, outputs) each tree's weight times its row of `entries`."""
    n_trees = len(weights)
    n_rows = len(value_rows) // n_trees
    for row in range(n_rows):
        own = sums[row * (len(sums) // n_rows) :]
        for tree in range(n_trees):
            add_row(entries, value_rows[row * n_trees + tree], weights[tree], own)


class Predictor:
    """What a prediction needs beyond the ensemble's arrays, with rough costs in cycles a row."""

    def __init__(self, ensemble: Ensemble) -> None:
        # A copy with no layouts, or this one would keep its owner alive until a garbage collection.
        self._ensemble = ensemble = dataclasses.replace(ensemble)
        trees = ensemble.trees
        # Then the walk only finds each row's leaves, and `combined` does the rest.
        self.combines_leaves = "median" in ensemble.combiner or trees.is_sparse
        values = for_kernel(trees.values if trees.is_sparse else ensemble.added_values, np.float64)
        # Vector leaves are added four lanes at a time.
        padding = -values.shape[1] % 4 if values.shape[1] > 1 else 0
        self.values = np.pad(values, ((0, 0), (0, padding))) if padding else values
        divisor = 1.0 if ensemble.combiner == "sum" else float(trees.weight.sum())
        base_score = for_kernel(ensemble.base_score, np.float64)
        self.totals = Totals(ensemble.n_outputs + padding, divisor, base_score)
        self.n_classes = class_count(ensemble.link, ensemble.n_outputs)
        self._n_columns = ensemble.n_columns + len(ensemble.derived)
        n_splits, n_used = np.diff(trees.split_start), min(self._n_columns, len(trees.column))
        self._n_steps = mean_steps(trees) + len(n_splits)
        adding = len(n_splits) * (0 if trees.is_sparse else self.values.shape[1] // 4) * 2
        adding += 4 * ensemble.n_outputs
        self._walk_cost = 6 * self._n_steps + 4 * min(n_used, 3 * self._n_steps) + adding
        step_cost = (len(trees.column) + len(trees.set_codes) / 6) / 12
        sparse_cost = step_cost + 1.5 * len(n_splits) + adding
        self._blend_cost = sparse_cost + 10 * n_used
        # Blending pays for whole vectors of rows, and once for its layout.
        self._blend_floor = 1.5 * blend.LANES * step_cost
        self._forgone = -_LAYOUT_COST - 300.0 * len(trees.column)
        self._dense_saving = self._sparse_saving = 0.0
        n_values = len(trees.leaf_value) * values.shape[1]
        is_small = n_splits.max(initial=0) < blend.MAX_LEAVES and n_values <= _BLENDED_VALUES
        if is_small and values.shape[1] in (1, ensemble.n_outputs):
            self._dense_saving = self._walk_cost - self._blend_cost
            self._sparse_saving = (self._walk_cost - sparse_cost) * (len(trees.set_start) == 1)

    @cached_property
    def _walker(self) -> Walker:
        return Walker(
            self._ensemble.trees, self._n_columns, self.values, self.totals, self._n_steps
        )

    @cached_property
    def _leaf_walker(self) -> Walker:
        return Walker(self._ensemble.trees, self._n_columns, None, self.totals, self._n_steps)

    @cached_property
    def _blender(self) -> blend.Blender:
        return blend.Blender(self._ensemble.trees, self._n_columns, self.values, self.totals)

    def _in_blocks(
        self, fill: Callable[[Cells, int, Any], None], matrix: Matrix, out: Array, cost: float,
        row_words: int, n_jobs: int | None,
    ) -> Array:  # fmt: skip
        """`fill(cells, start, rows of out)`, in blocks as large as memory and Ctrl-C allow."""
        ensemble, n_rows = self._ensemble, len(out)
        check_columns(ensemble, matrix)
        if ensemble.derived:
            matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
            row_words += self._n_columns
            cost += _DERIVED_COST * len(ensemble.derived)
        cells = None if ensemble.derived else cells_of(matrix)
        n_threads = int(n_rows * cost / _SMALLEST_TASK)
        n_threads = min(thread_count(n_jobs), n_threads) if n_threads > 1 else 1
        largest = max(64, min(_BLOCK_WORDS // row_words, int(_LARGEST_TASK / cost)))
        n_blocks = min(n_rows, -(-n_rows // (largest * n_threads)) * n_threads)
        lead = min(int(_HEAD_START / cost), n_rows - n_blocks) if n_threads > 1 else 0

        def fill_block(block: int, _: int) -> None:
            start = lead * (block > 0) + (n_rows - lead) * block // n_blocks
            stop = lead + (n_rows - lead) * (block + 1) // n_blocks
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

    def _fill_combined(self, cells: Cells, start: int, out: Floats) -> None:
        value_rows = np.empty((len(out), self._ensemble.n_trees), np.int32)
        self._walker.label(cells, start, value_rows)
        np.add(self.combined(value_rows), self.totals.base_score, out=out)

    def scores(self, matrix: Matrix, n_jobs: int | None, n_classes: int) -> Floats:
        """Raw scores or, if given its `n_classes`, their shares under the link."""
        n_rows, ensemble = matrix.shape[0], self._ensemble
        is_dense = isinstance(matrix, np.ndarray)
        scorer: Walker | blend.Blender
        if self.combines_leaves:
            n_values = ensemble.n_trees * (1 if ensemble.trees.is_sparse else ensemble.n_outputs)
            raw = np.empty((n_rows, ensemble.n_outputs))
            cost, row_words = (
                self._walk_cost + 30 * n_values,
                n_values + self._walker.row_words(is_dense),
            )
            self._in_blocks(self._fill_combined, matrix, raw, cost, row_words, n_jobs)
            return class_shares(ensemble.link, raw) if n_classes else raw
        saving = (
            n_rows * (self._dense_saving if is_dense else self._sparse_saving) - self._blend_floor
        )
        if saving > 0:
            self._forgone += saving
        if saving > 0 and n_rows > 1 and self._forgone > 0:
            scorer, cost = self._blender, self._blend_cost
        else:
            scorer, cost = self._walker, self._walk_cost
        out = np.empty((n_rows, n_classes or len(self.totals.base_score)))
        if n_rows and n_rows * (cost + _DERIVED_COST * len(ensemble.derived)) < 2 * _SMALLEST_TASK:
            scorer.score(cells_of(with_derived(ensemble, matrix)), 0, n_classes, out)
            return out

        def fill(cells: Cells, start: int, rows: Floats) -> None:
            scorer.score(cells, start, n_classes, rows)

        return self._in_blocks(fill, matrix, out, cost, scorer.row_words(is_dense), n_jobs)

    def leaves(self, matrix: Matrix, n_jobs: int | None) -> Ints:
        walker, n_trees = self._leaf_walker, self._ensemble.n_trees
        labels = np.empty((matrix.shape[0], n_trees), np.int32)
        return self._in_blocks(
            walker.label,
            matrix,
            labels,
            self._walk_cost,
            walker.row_words(isinstance(matrix, np.ndarray)) + n_trees // 2,
            n_jobs,
        )


def weighted_median(values: Floats, weights: Floats) -> Floats:
    """Along axis 1: the lowest value at which the running weight reaches half the total."""
    order = np.argsort(values, axis=1)
    running = np.cumsum(weights[order], axis=1)
    middle = np.argmax(running >= running[:, -1:] / 2, axis=1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, middle, 1), 1)[:, 0]


def median_of(ensemble: Ensemble, value_rows: Ints) -> Floats:
    """`value_rows` is the `leaf_value` that each row reaches in each tree."""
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
    if ensemble.has_offsets:
        return class_shares(ensemble.link, predict_raw(ensemble, matrix, n_jobs))
    predictor = ensemble.layout(Predictor)
    return predictor.scores(matrix, n_jobs, predictor.n_classes)


def apply(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Ints:
    """Each row's leaf in each tree, counted within the tree."""
    return ensemble.layout(Predictor).leaves(matrix, n_jobs)


def predict(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Floats:
    """The prediction after the link, of shape (rows, outputs)."""
    return inverse_link(ensemble.link, predict_raw(ensemble, matrix, n_jobs))
