"""SHAP values of an encoded table."""

import functools
import threading
from collections.abc import Callable

import numpy as np

from quickwood.explain.shap.class_trees import class_trees, mean_shares
from quickwood.explain.shap.kernels import (
    MOST_POINT_LANES,
    ROW_LANES,
    BlockScratch,
    RowScratch,
    explain_blocks,
    explain_row,
)
from quickwood.explain.shap.layout import ShapLayout, shap_layout
from quickwood.explain.subject import Subject, by_rows, by_source, by_user_column, take_rows
from quickwood.model.ensemble import Ensemble
from quickwood.predict.derived import with_derived
from quickwood.predict.offsets import column_offset
from quickwood.runtime.arrays import Floats, Ints, Matrix, reserve
from quickwood.runtime.threads import run_tasks, thread_count

_FEW_ROWS = 5  # Up to here, one row at a time is faster than a mostly empty block.
_TASK_STEPS = 1 << 22  # Splits times rows: some milliseconds.
_TASK_CELLS = 1 << 20


def expected_values(ensemble: Ensemble) -> Floats:
    """The mean raw score of the training rows, for each explained output."""
    if ensemble.trees.is_sparse:
        return mean_shares(ensemble)
    expected = ensemble.layout(shap_layout).expected.copy()
    for source in ensemble.offset_columns:
        expected[source.output] += source.mean
    return expected


def shap_array(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None = None) -> Floats:
    """Shape (rows, columns, outputs). Of two classes' shares, only the second is an output."""
    if ensemble.trees.is_sparse:
        return _explain_by_class(ensemble, matrix, n_jobs)
    layout = ensemble.layout(shap_layout)
    n_rows = matrix.shape[0]
    out = np.zeros((n_rows, ensemble.n_columns, len(layout.expected)))
    if n_rows > _FEW_ROWS:
        _explain_many(ensemble, layout, matrix, thread_count(n_jobs), out)
    elif n_rows:
        n_threads = thread_count(n_jobs) if len(layout.parts) > 1 else 1
        out[:] = _by_table_column(
            ensemble,
            _rows_with_derived(ensemble, matrix, slice(None)),
            lambda cells: np.array([_explain_one(layout, row, n_threads) for row in cells]),
        )
    for source in ensemble.offset_columns:
        added = column_offset(source, matrix, ensemble.link)
        out[:, source.column, source.output] = added - source.mean
    return out


def _explain_by_class(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None) -> Floats:
    """`shap_array` for sparse trees, whose whole layout would be too large to hold."""
    out = np.zeros((matrix.shape[0], ensemble.n_columns, ensemble.n_outputs))
    for tree in range(ensemble.n_trees):
        for classes, part in class_trees(ensemble, tree):
            out[..., classes] += shap_array(part, matrix, n_jobs)
    return out


def model_expectations(subject: Subject) -> Floats:
    return functools.reduce(
        np.add, (weight * expected_values(ensemble) for weight, ensemble in subject.terms())
    )


def model_shap(subject: Subject, matrix: Matrix) -> Floats:
    """`shap_array` for an estimator, which may be an average of several ensembles."""
    (weight, ensemble), *others = subject.terms()
    values = shap_array(ensemble, matrix, subject.n_jobs)
    values *= weight
    for weight, ensemble in others:
        values += weight * shap_array(ensemble, matrix, subject.n_jobs)
    by_column = by_user_column(subject.schema, values.transpose(0, 2, 1))
    return np.ascontiguousarray(by_column.transpose(0, 2, 1))


def _rows_with_derived(ensemble: Ensemble, matrix: Matrix, rows: Ints | slice) -> Floats:
    """Some rows as the trees see them, in an array fit for kernels."""
    return np.ascontiguousarray(with_derived(ensemble, take_rows(matrix, rows)))


def _by_table_column(
    ensemble: Ensemble, cells: Floats, explain: Callable[[Floats], Floats]
) -> Floats:
    """(rows, columns, outputs), where `explain(cells)` gives (rows, outputs, all columns).

    Where a feature knows its value with one source alone, its credit is shared as in a game of
    the two: each gets half, plus half of how much more the feature is worth with that source alone.
    """
    values, derived = explain(cells), dict(enumerate(ensemble.derived, ensemble.n_columns))
    for side in (0, 1):
        found = {column: one.with_one_source(cells, side) for column, one in derived.items()}
        if not (changed := {column: own for column, own in found.items() if own is not None}):
            break
        alone = cells.copy()
        alone[:, list(changed)] = np.column_stack(list(changed.values()))
        worth = explain(alone)
        for column in changed:
            sources = derived[column].sources
            values[..., sources[side]] += worth[..., column] / 2
            values[..., sources[1 - side]] -= worth[..., column] / 2
    return by_source(ensemble, values).transpose(0, 2, 1)


def _explain_one(layout: ShapLayout, row: Floats, n_threads: int) -> Floats:
    scratch: dict[int, RowScratch] = {}

    def explain_part(index: int, worker: int) -> Floats:
        if worker not in scratch:
            by_slot = reserve(layout.n_slots * MOST_POINT_LANES, np.float64)
            kept = reserve(layout.most_splits * 2 * MOST_POINT_LANES, np.float64)
            scratch[worker] = RowScratch(np.empty(layout.n_slots), by_slot, kept)
        values = np.zeros((len(layout.expected), len(row)))
        explain_row(layout.parts[index], row, scratch[worker], values)
        return values

    # Adding the parts in order keeps the result the same on any number of threads.
    parts = run_tasks(explain_part, len(layout.parts), n_threads)
    return sum(parts[1:], parts[0]) if parts else np.zeros((len(layout.expected), len(row)))


def _block_scratch(layout: ShapLayout, rows: int) -> BlockScratch:
    slots, depths, points = layout.n_slots, layout.n_slots // 2, layout.most_points
    agreed = reserve(slots * rows, np.float64)
    agreed[:rows] = 1
    return BlockScratch(
        agreed=agreed,
        reach=reserve(slots * points * rows, np.float64),
        mean=reserve(slots * points * rows, np.float64),
        pull=reserve(depths * rows, np.float64),
        known=np.zeros((depths + 1) * points),
        slope=np.zeros((depths + 1) * points),
        path=np.zeros(depths, np.int64),
    )


def _explain_many(
    ensemble: Ensemble, layout: ShapLayout, matrix: Matrix, n_threads: int, out: Floats
) -> None:
    matrix = by_rows(matrix)
    n_rows, _, n_outputs = out.shape
    n_columns = ensemble.n_columns + len(ensemble.derived)
    # A block's reaches and means for the lowest few levels should stay in the first cache.
    vectors = min(4 if layout.most_points <= 4 else 2, -(-n_rows // (n_threads * ROW_LANES)))
    rows = vectors * ROW_LANES
    task_rows = min(_TASK_STEPS // (layout.n_splits + 1), _TASK_CELLS // (n_columns * n_outputs))
    task_rows = max(1, min(task_rows, n_rows // (4 * n_threads)) // rows) * rows
    scratch: dict[int, BlockScratch] = {}
    interrupted = threading.Event()

    def explain_cells(worker: int, cells: Floats) -> Floats:
        if worker not in scratch:
            scratch[worker] = _block_scratch(layout, rows)
        n_blocks = -(-len(cells) // rows)
        padded = np.zeros((n_blocks, rows, n_columns))
        padded.reshape(-1, n_columns)[: len(cells)] = cells
        blocks = padded.transpose(0, 2, 1).copy()
        values = np.zeros((n_blocks, n_outputs, n_columns, rows))
        try:
            for part in layout.parts:
                if not interrupted.is_set():
                    explain_blocks(part, blocks, n_columns, rows, scratch[worker], values)
        except KeyboardInterrupt:
            interrupted.set()  # A huge forest takes seconds for one block.
            raise
        return values.transpose(0, 3, 1, 2).reshape(-1, n_outputs, n_columns)[: len(cells)]

    def explain_rows(index: int, worker: int) -> None:
        chosen = slice(index * task_rows, min((index + 1) * task_rows, n_rows))
        cells = _rows_with_derived(ensemble, matrix, chosen)
        out[chosen] = _by_table_column(ensemble, cells, functools.partial(explain_cells, worker))

    run_tasks(explain_rows, -(-n_rows // task_rows), n_threads)
