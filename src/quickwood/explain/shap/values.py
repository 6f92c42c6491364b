"""SHAP values of an encoded table."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from quickwood.explain.shap.blocks import BlockExplainer
from quickwood.explain.shap.class_trees import dense_parts, mean_shares
from quickwood.explain.shap.kernels import MOST_POINT_LANES, RowScratch, explain_row
from quickwood.explain.shap.layout import ShapLayout, shap_layout
from quickwood.explain.subject import Subject, by_source, by_user_column, take_rows
from quickwood.model.ensemble import Ensemble
from quickwood.predict.derived import with_derived
from quickwood.predict.offsets import column_offset
from quickwood.runtime.arrays import Floats, Ints, Matrix, by_rows, reserve
from quickwood.runtime.threads import run_tasks, thread_count

_FEW_ROWS = 5  # Up to here, one row at a time is faster than a mostly empty block.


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
        out[:] = by_table_column(
            ensemble,
            rows_with_derived(ensemble, matrix, slice(None)),
            lambda cells: np.array([_explain_one(layout, row, n_threads) for row in cells]),
        )
    for source in ensemble.offset_columns:
        added = column_offset(source, matrix, ensemble.link)
        out[:, source.column, source.output] = added - source.mean
    return out


def _explain_by_class(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None) -> Floats:
    """`shap_array` for sparse trees, whose whole layout would be too large to hold."""
    out = np.zeros((matrix.shape[0], ensemble.n_columns, ensemble.n_outputs))
    for classes, part in dense_parts(ensemble):
        out[..., classes] += shap_array(part, matrix, n_jobs)
    return out


def model_expectations(subject: Subject) -> Floats:
    return functools.reduce(
        np.add, (weight * expected_values(ensemble) for weight, ensemble in subject.terms())
    )


def model_shap(subject: Subject, matrix: Matrix) -> Floats:
    """`shap_array` for an estimator, which may be an average of several ensembles."""
    return summed_terms(subject, lambda ensemble: shap_array(ensemble, matrix, subject.n_jobs))


def summed_terms(subject: Subject, explain: Callable[[Ensemble], Floats]) -> Floats:
    """Add up each ensemble's values (rows, encoded columns, outputs), by the user's columns."""
    (weight, ensemble), *others = subject.terms()
    values = explain(ensemble)
    values *= weight
    for weight, ensemble in others:
        values += weight * explain(ensemble)
    by_column = by_user_column(subject.schema, values.transpose(0, 2, 1))
    return np.ascontiguousarray(by_column.transpose(0, 2, 1))


def rows_with_derived(ensemble: Ensemble, matrix: Matrix, rows: Ints | slice) -> Floats:
    """Some rows as the trees see them, in an array fit for kernels."""
    return np.ascontiguousarray(with_derived(ensemble, take_rows(matrix, rows)))


def worth_alone(
    ensemble: Ensemble, cells: Floats, explain: Callable[[Floats], Floats]
) -> Iterator[tuple[int, int, Floats]]:
    """The SHAP values that features would have if only one of their sources were known.

    Yields the feature's column, the source's side, and values of shape (rows, outputs).
    """
    derived = dict(enumerate(ensemble.derived, ensemble.n_columns))
    for side in (0, 1):
        found = {column: one.with_one_source(cells, side) for column, one in derived.items()}
        if not (changed := {column: own for column, own in found.items() if own is not None}):
            break
        alone = cells.copy()
        alone[:, list(changed)] = np.column_stack(list(changed.values()))
        worth = explain(alone)
        yield from ((column, side, worth[..., column]) for column in changed)


def by_table_column(
    ensemble: Ensemble, cells: Floats, explain: Callable[[Floats], Floats]
) -> Floats:
    """(rows, columns, outputs), where `explain(cells)` gives (rows, outputs, all columns).

    Where a feature knows its value with one source alone, its credit is shared as in a game of
    the two: each gets half, plus half of how much more the feature is worth with that source alone.
    """
    values = explain(cells)
    for column, side, worth in worth_alone(ensemble, cells, explain):
        sources = ensemble.derived[column - ensemble.n_columns].sources
        values[..., sources[side]] += worth / 2
        values[..., sources[1 - side]] -= worth / 2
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


def _explain_many(
    ensemble: Ensemble, layout: ShapLayout, matrix: Matrix, n_threads: int, out: Floats
) -> None:
    matrix, n_columns = by_rows(matrix), ensemble.n_columns + len(ensemble.derived)
    blocks = BlockExplainer(layout, len(out), n_threads)

    def explain_rows(chosen: slice, worker: int) -> None:
        cells = rows_with_derived(ensemble, matrix, chosen)
        out[chosen] = by_table_column(ensemble, cells, functools.partial(blocks.values, worker))

    blocks.share_rows(explain_rows, n_columns * out.shape[2])
