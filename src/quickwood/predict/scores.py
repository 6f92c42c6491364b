"""Predictions of an ensemble: chooses a kernel, shares out the rows and combines the leaves."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.data.cells import cells_of
from quickwood.model.ensemble import Ensemble
from quickwood.predict import blend
from quickwood.predict.derived import with_derived
from quickwood.predict.links import inverse_link
from quickwood.predict.walk import Walker
from quickwood.runtime.arrays import Floats, Ints, Matrix, for_kernel
from quickwood.runtime.threads import run_tasks, thread_count

_NO_LABELS = np.zeros((0, 1), np.int32)
_NO_VALUES = np.zeros((0, 1))
# In CPU cycles: what is worth waking a thread for, and what may run without seeing Ctrl-C.
_SMALLEST_TASK = 300_000
_LARGEST_TASK = 500_000_000
_BLOCK_CELLS = 1 << 19
_BLENDED_VALUES = 1 << 25  # The blender keeps its own copy.


class Plan:
    """What a prediction needs beyond the ensemble's arrays, with rough costs in cycles a row."""

    def __init__(self, ensemble: Ensemble) -> None:
        trees = ensemble.trees
        n_splits = np.diff(trees.split_start)
        values = for_kernel(ensemble.added_values, np.float64)
        # Vector leaves are added four lanes at a time.
        padding = -values.shape[1] % 4 if values.shape[1] > 1 else 0
        self.values = np.pad(values, ((0, 0), (0, padding))) if padding else values
        self.n_outputs, self.stride = ensemble.n_outputs, ensemble.n_outputs + padding
        self.divisor = 1.0 if ensemble.combiner == "sum" else float(trees.weight.sum())
        self.n_columns = ensemble.n_columns + len(ensemble.derived)
        n_used = min(self.n_columns, len(trees.column))
        self.walk_cost = 6 * float(np.log2(2 * n_splits + 2).sum()) + 5 * n_used + 1
        step_cost = (len(trees.column) + len(trees.set_codes) / 6) / 12
        self.blend_cost = step_cost + 1.5 * len(n_splits) + 10 * n_used + 1
        # Blending pays for whole vectors of rows.
        saving, self.blend_from = self.walk_cost - self.blend_cost, math.inf
        self.has_categories = len(trees.set_start) > 1
        n_values = len(trees.leaf_value) * values.shape[1]
        is_small = n_splits.max(initial=0) < blend.MAX_LEAVES and n_values <= _BLENDED_VALUES
        if saving > 0 and is_small:
            self.blend_from = max(2.0, 1.5 * blend.LANES * step_cost / saving)
        adding = len(n_splits) * (self.values.shape[1] // 4) * 2
        self.walk_cost, self.blend_cost = self.walk_cost + adding, self.blend_cost + adding


def _value_walker(ensemble: Ensemble) -> Walker:
    return Walker(ensemble.trees, ensemble.layout(Plan).n_columns, label_values=True)


def _leaf_walker(ensemble: Ensemble) -> Walker:
    return Walker(ensemble.trees, ensemble.layout(Plan).n_columns, label_values=False)


def _blender(ensemble: Ensemble) -> blend.Blender:
    plan = ensemble.layout(Plan)
    return blend.Blender(ensemble.trees, plan.values, plan.n_columns)


def _in_blocks(
    run: Callable[..., None], arguments: tuple[Any, ...], n_rows: int, cost: float, width: int,
    n_jobs: int | None,
) -> None:  # fmt: skip
    """Call `run(start, stop, *arguments)` over all rows, in blocks as large as memory and Ctrl-C
    allow."""
    if n_rows * cost < 2 * _SMALLEST_TASK and 0 < n_rows * width < _BLOCK_CELLS:
        return run(0, n_rows, *arguments)
    n_threads = max(1, min(thread_count(n_jobs), int(n_rows * cost / _SMALLEST_TASK)))
    largest = max(64, min(_BLOCK_CELLS // width, int(_LARGEST_TASK / cost)))
    n_blocks = min(n_rows, -(-n_rows // (largest * n_threads)) * n_threads)
    run_tasks(
        lambda i, _: run(n_rows * i // n_blocks, n_rows * (i + 1) // n_blocks, *arguments),
        n_blocks,
        n_threads,
    )


def _sums(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None) -> Floats:
    plan = ensemble.layout(Plan)
    n_rows, cells = matrix.shape[0], cells_of(matrix)
    out = np.zeros((n_rows, plan.stride))
    if n_rows >= plan.blend_from and (isinstance(matrix, np.ndarray) or not plan.has_categories):
        _in_blocks(ensemble.layout(_blender).run, (cells, out), n_rows, plan.blend_cost, 32, n_jobs)
    else:
        walker, arguments = ensemble.layout(_value_walker), (cells, plan.values, out, _NO_LABELS)
        width = walker.n_slots + 2 * plan.stride
        _in_blocks(walker.run, arguments, n_rows, plan.walk_cost, width, n_jobs)
    if plan.stride > plan.n_outputs:
        return out[:, : plan.n_outputs] / plan.divisor
    return out if plan.divisor == 1.0 else out / plan.divisor


def _labels(ensemble: Ensemble, walker: Walker, matrix: Matrix, n_jobs: int | None) -> Ints:
    labels = np.empty((matrix.shape[0], ensemble.n_trees), np.int32)
    if labels.size:
        arguments = cells_of(matrix), _NO_VALUES, _NO_VALUES, labels
        cost, width = ensemble.layout(Plan).walk_cost, walker.n_slots + ensemble.n_trees
        _in_blocks(walker.run, arguments, len(labels), cost, width, n_jobs)
    return labels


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


def _medians(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None) -> Floats:
    walker = ensemble.layout(_value_walker)
    out = np.empty((matrix.shape[0], ensemble.n_outputs))

    def run(start: int, stop: int) -> None:
        out[start:stop] = median_of(ensemble, _labels(ensemble, walker, matrix[start:stop], 1))

    n_values = ensemble.n_trees * ensemble.n_outputs
    _in_blocks(run, (), len(out), ensemble.layout(Plan).walk_cost + 30 * n_values, n_values, n_jobs)
    return out


def predict_raw(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Floats:
    """The score before the link, of shape (rows, outputs)."""
    if hasattr(ensemble, "predict_on_device"):
        return ensemble.predict_on_device(matrix)
    combine = _medians if "median" in ensemble.combiner else _sums
    raw = combine(ensemble, with_derived(ensemble, matrix), n_jobs)
    raw += ensemble.base_score
    return raw


def apply(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Ints:
    """Each row's leaf in each tree, counted within the tree."""
    return _labels(ensemble, ensemble.layout(_leaf_walker), with_derived(ensemble, matrix), n_jobs)


def predict(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Floats:
    """The prediction after the link, of shape (rows, outputs)."""
    return inverse_link(ensemble.link, predict_raw(ensemble, matrix, n_jobs))
