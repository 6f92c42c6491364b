"""Interventional SHAP values of an encoded table, against background rows."""

import dataclasses
import functools
import itertools

import numpy as np

from quickwood.data.schema import Schema
from quickwood.explain.shap.background_kernel import (
    PLACE_LANES,
    WORD_BITS,
    PathScratch,
    Patterns,
    explain_against,
)
from quickwood.explain.shap.class_trees import dense_parts
from quickwood.explain.shap.layout import DISTINCT, ShapLayout, explained_outputs, shap_layout
from quickwood.explain.shap.players import Players
from quickwood.explain.shap.values import by_table_column, rows_with_derived, summed_terms
from quickwood.explain.subject import Subject
from quickwood.model.ensemble import Ensemble
from quickwood.predict.offsets import column_offset
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Floats, Int64s, Matrix, by_rows, reserve
from quickwood.runtime.threads import run_tasks, thread_count

# Rows of one call share their patterns, so more are cheaper until they outgrow the cache.
_MOST_ROWS = 4096
_MOST_CELLS = 1 << 22
_CALL_STEPS = 1 << 26  # Splits times rows: about a second, after which Ctrl-C is heard.


def _patterns(cells: Floats, n_levels: int, n_words: int) -> Patterns:
    size = n_levels * len(cells)
    return Patterns(
        np.ascontiguousarray(cells.T),
        keys=reserve(size, np.int32),
        key_rows=reserve(2 * size, np.int32),
        n_patterns=np.ones(n_levels, np.int64),
        failed=reserve(size * n_words, np.int64),
        n_failed=reserve(size, np.int32),
        pattern_of=np.zeros(2 * len(cells), np.int32),
        pattern_rows=np.zeros(len(cells), np.int32),
    )


def _shapley_weights(most: int) -> Floats:
    """`beta(a, b + 1)` for counts up to `most`, and 0 where a is 0."""
    a, b = np.ogrid[1 : most + 1, : most + 1]
    return np.vstack([np.zeros(most + 1), np.cumprod(np.maximum(b, 1) / (a + b), axis=1)])


def _summed_values(layout: ShapLayout, owner: Int64s, cells: Floats, others: Floats) -> Floats:
    """The values (rows, outputs, columns) of `cells`, summed over the background rows `others`."""
    most = max((int(part.heads[:, DISTINCT].max()) for part in layout.parts), default=1)
    n_levels, n_words = layout.n_slots // 2 + 2, -(-most // WORD_BITS)
    path = PathScratch(
        owner,
        _shapley_weights(most),
        most,
        n_words,
        place=np.zeros(n_levels, np.int64),
        n_places=np.zeros(n_levels, np.int64),
        column_at=np.zeros(most, np.int64),
        partners=np.zeros(len(others), np.int32),
        credit=reserve(len(cells) * most + PLACE_LANES, np.float64),
    )
    table, background = (_patterns(rows, n_levels, n_words) for rows in (cells, others))
    out = np.zeros((len(cells), len(layout.expected), len(owner)))
    for part in layout.parts:
        explain_against(part, table, background, path, out)
    return out


def _slices(n_rows: int, most: int, multiple: int = 1) -> list[slice]:
    """Equal slices of at most so many rows. Their count is a multiple, if there are enough rows."""
    count = min(n_rows, -(-n_rows // (most * multiple)) * multiple)
    edges = np.linspace(0, n_rows, count + 1).astype(np.int64).tolist()
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _tree_values(
    schema: Schema, ensemble: Ensemble, matrix: Matrix, background: Matrix, n_threads: int
) -> Floats:
    layout, owner = ensemble.layout(shap_layout), Players(schema, ensemble).owner
    n_outputs, n_others = len(layout.expected), background.shape[0]
    most_splits = max((len(part.links) for part in layout.parts), default=1)
    most = min(_MOST_ROWS, _MOST_CELLS // (len(owner) * n_outputs + layout.n_slots))
    most = max(1, min(most, _CALL_STEPS // most_splits))
    tasks = _slices(matrix.shape[0], most, n_threads)
    out: Floats = np.zeros((matrix.shape[0], ensemble.n_columns, n_outputs))

    def explain_rows(index: int, _: int) -> None:
        cells = rows_with_derived(ensemble, matrix, tasks[index])
        for chosen in _slices(n_others, most):
            others = rows_with_derived(ensemble, background, chosen)
            explain = functools.partial(_summed_values, layout, owner, others=others)
            out[tasks[index]] += by_table_column(ensemble, cells, explain) / n_others

    run_tasks(explain_rows, len(tasks), n_threads, abandons=True)
    return out


def interventional_array(
    schema: Schema,
    ensemble: Ensemble,
    matrix: Matrix,
    background: Matrix,
    n_jobs: int | None = None,
) -> Floats:
    """Like `shap_array`, with the background's rows in place of the training rows' shares."""
    matrix, background = by_rows(matrix), by_rows(background)
    out = np.zeros((matrix.shape[0], ensemble.n_columns, explained_outputs(ensemble)))
    for outputs, part in dense_parts(ensemble):
        out[..., outputs] += _tree_values(schema, part, matrix, background, thread_count(n_jobs))
    for source in ensemble.offset_columns:
        mean = column_offset(source, background, ensemble.link).mean()
        if not np.isfinite(mean):
            raise ValueError("The background has a row with an exposure of 0; leave such rows out")
        out[:, source.column, source.output] = column_offset(source, matrix, ensemble.link) - mean
    return out


def interventional_shap(subject: Subject, matrix: Matrix, background: Matrix) -> Floats:
    """`model_shap` against background rows."""
    return summed_terms(
        subject,
        lambda trees: interventional_array(
            subject.schema, trees, matrix, background, subject.n_jobs
        ),
    )


def background_expectations(subject: Subject, background: Matrix) -> Floats:
    """What `interventional_shap` starts from: the background's mean raw score, for each output."""
    means = []
    for weight, ensemble in subject.terms():
        # SHAP values leave out an `offset` array.
        trees = (
            dataclasses.replace(ensemble, needs_offset=False) if ensemble.needs_offset else ensemble
        )
        raw = predict_raw(trees, background, subject.n_jobs)
        means.append(weight * raw.mean(axis=0)[-explained_outputs(ensemble) :])
    return np.sum(means, axis=0)
