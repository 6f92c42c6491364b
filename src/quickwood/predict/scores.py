"""Predictions of an ensemble: chooses a kernel, shares out the rows and combines the leaves."""

from collections.abc import Callable

import numpy as np

from quickwood.data.cells import cells_of
from quickwood.model.ensemble import Ensemble, Link
from quickwood.predict import blend
from quickwood.predict.derived import with_derived
from quickwood.predict.walk import Walker
from quickwood.runtime.arrays import Floats, Ints, Matrix
from quickwood.runtime.threads import run_tasks, thread_count

_NO_LABELS = np.zeros((0, 1), np.int32)
_NO_VALUES = np.zeros((0, 1))
# In CPU cycles: what is worth waking a thread for, and what may run without seeing Ctrl-C.
_SMALLEST_TASK = 300_000
_LARGEST_TASK = 500_000_000
_BLOCK_CELLS = 1 << 20


class Plan:
    """What a prediction needs beyond the ensemble's arrays, with rough costs in cycles a row."""

    def __init__(self, ensemble: Ensemble) -> None:
        trees = ensemble.trees
        n_splits = np.diff(trees.split_start)
        values = trees.values
        if ensemble.combiner == "vote":
            groups = np.split(values, np.cumsum(ensemble.output_sizes)[:-1], axis=1)
            votes = [group.argmax(1)[:, None] == np.arange(group.shape[1]) for group in groups]
            values = np.hstack(votes, dtype=np.float64)
        # Vector leaves are added four lanes at a time.
        padding = -values.shape[1] % 4 if values.shape[1] > 1 else 0
        self.values = np.pad(values, ((0, 0), (0, padding))) if padding else values
        self.stride = ensemble.n_outputs + padding
        self.divisor = 1.0 if ensemble.combiner == "sum" else float(trees.weight.sum())
        self.n_columns = ensemble.n_columns + len(ensemble.derived)
        n_used = min(self.n_columns, len(trees.column))
        self.walk_cost = 4 * float(np.log2(2 * n_splits + 2).sum()) + 3 * n_used + 1
        self.blend_cost = len(trees.column) / 16 + 1.5 * len(n_splits) + 7 * n_used + 1
        self.can_blend = values is trees.values and values.shape[1] == 1
        self.can_blend &= bool(n_splits.max(initial=0) < blend.MAX_LEAVES)
        self.can_blend &= len(trees.set_codes) < 64 * len(trees.column) + 64


def _value_walker(ensemble: Ensemble) -> Walker:
    return Walker(ensemble.trees, ensemble.layout(Plan).n_columns, label_values=True)


def _leaf_walker(ensemble: Ensemble) -> Walker:
    return Walker(ensemble.trees, ensemble.layout(Plan).n_columns, label_values=False)


def _program(ensemble: Ensemble) -> blend.Program:
    return blend.compile_program(ensemble.trees)


def _in_blocks(
    run: Callable[[int, int], None], n_rows: int, cost: float, width: int, n_jobs: int | None
) -> None:
    """Call `run(start, stop)` over all rows, in blocks as large as memory and Ctrl-C allow."""
    if n_rows == 1:
        return run(0, 1)
    n_threads = 1
    if n_rows * cost > 2 * _SMALLEST_TASK:
        n_threads = min(thread_count(n_jobs), int(n_rows * cost / _SMALLEST_TASK))
    largest = max(64, min(_BLOCK_CELLS // width, int(_LARGEST_TASK / cost)))
    n_blocks = min(n_rows, -(-n_rows // (largest * n_threads)) * n_threads)
    run_tasks(
        lambda block, _: run(n_rows * block // n_blocks, n_rows * (block + 1) // n_blocks),
        n_blocks,
        n_threads,
    )


def _sums(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None) -> Floats:
    plan = ensemble.layout(Plan)
    n_rows, cells = matrix.shape[0], cells_of(matrix)
    out = np.zeros((n_rows, plan.stride))
    # Blending pays for whole vectors of rows, and for a longer call.
    is_worth_it = (n_rows + blend.LANES) * plan.blend_cost < n_rows * plan.walk_cost
    if plan.can_blend and is_worth_it and isinstance(matrix, np.ndarray):
        program = ensemble.layout(_program)
        _in_blocks(
            lambda start, stop: blend.run_program(program, cells, start, stop, out),
            n_rows, plan.blend_cost, 32, n_jobs,
        )  # fmt: skip
    else:
        walker = ensemble.layout(_value_walker)
        _in_blocks(
            lambda start, stop: walker.run(cells, start, stop, plan.values, out, _NO_LABELS),
            n_rows, plan.walk_cost, walker.n_slots + 2 * plan.stride, n_jobs,
        )  # fmt: skip
    if plan.stride > ensemble.n_outputs:
        out = out[:, : ensemble.n_outputs]
    return out if plan.divisor == 1.0 else out / plan.divisor


def _labels(ensemble: Ensemble, walker: Walker, matrix: Matrix, n_jobs: int | None) -> Ints:
    cells, cost = cells_of(matrix), ensemble.layout(Plan).walk_cost
    labels = np.empty((matrix.shape[0], ensemble.n_trees), np.int32)
    if labels.size:
        _in_blocks(
            lambda start, stop: walker.run(cells, start, stop, _NO_VALUES, _NO_VALUES, labels),
            len(labels), cost, walker.n_slots + ensemble.n_trees, n_jobs,
        )  # fmt: skip
    return labels


def median_of(ensemble: Ensemble, value_rows: Ints) -> Floats:
    """`value_rows` is the `leaf_value` that each row reaches in each tree."""
    values = ensemble.trees.values[value_rows]
    if ensemble.combiner == "median":
        return np.median(values, axis=1)
    order = np.argsort(values, axis=1)
    running = np.cumsum(ensemble.trees.weight[order], axis=1)
    middle = np.argmax(running >= running[:, -1:] / 2, axis=1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, middle, 1), 1)[:, 0]


def _medians(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None) -> Floats:
    walker = ensemble.layout(_value_walker)
    out = np.empty((matrix.shape[0], ensemble.n_outputs))

    def run(start: int, stop: int) -> None:
        out[start:stop] = median_of(ensemble, _labels(ensemble, walker, matrix[start:stop], 1))

    n_values = ensemble.n_trees * ensemble.n_outputs
    _in_blocks(run, len(out), ensemble.layout(Plan).walk_cost + 30 * n_values, n_values, n_jobs)
    return out


def predict_raw(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Floats:
    """The score before the link, of shape (rows, outputs)."""
    if hasattr(ensemble, "predict_on_device"):
        return ensemble.predict_on_device(matrix)
    combine = _medians if ensemble.combiner.endswith("median") else _sums
    return combine(ensemble, with_derived(ensemble, matrix), n_jobs) + ensemble.base_score


def apply(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Ints:
    """Each row's leaf in each tree, counted within the tree."""
    return _labels(ensemble, ensemble.layout(_leaf_walker), with_derived(ensemble, matrix), n_jobs)


def inverse_link(link: Link, raw: Floats) -> Floats:
    if link == "identity":
        return raw
    if link == "exp":
        return np.exp(raw)
    if link == "logistic":
        return 1 / (1 + np.exp(np.minimum(-raw, 700.0)))
    shares = np.exp(raw - raw.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def predict(
    ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None, offset: Floats | None = None
) -> Floats:
    """The prediction after the link, of shape (rows, outputs)."""
    raw = predict_raw(ensemble, matrix, n_jobs)
    if offset is not None:
        raw += np.reshape(offset, (len(raw), -1))
    return inverse_link(ensemble.link, raw)
