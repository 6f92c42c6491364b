"""SHAP interaction values of an encoded table, and the pairs of columns that interact most."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.data.schema import Schema
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.shap.blocks import BlockExplainer
from quickwood.explain.shap.class_trees import dense_parts
from quickwood.explain.shap.layout import explained_outputs, shap_layout
from quickwood.explain.shap.players import Players
from quickwood.explain.shap.values import (
    model_shap,
    rows_with_derived,
    worth_alone,
)
from quickwood.explain.subject import Subject, check_count, subject_of, take_rows, thinned_rows
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Floats, Ints, Matrix, by_rows
from quickwood.runtime.threads import thread_count

MOST_VALUES = 1 << 30
_RANKED_COLUMNS = 100
_RANKED_CELLS = 1 << 21  # Of one row.
_HELD_CELLS = 1 << 23


def _share_table(players: Players, sources: Ints, columns: Ints) -> Floats:
    """For each of the trees' columns in `sources`, the share of each of the user's `columns`."""
    place = {column: number for number, column in enumerate(columns.tolist())}
    table = np.zeros((len(sources), len(columns)))
    for number, source in enumerate(sources.tolist()):
        for column, share in players.shares(source).items():
            if column in place:
                table[number, place[column]] = share
    return table


def _add_pairs(
    schema: Schema,
    ensemble: Ensemble,
    matrix: Matrix,
    columns: Ints,
    n_threads: int,
    add: Callable[[slice, Floats], None],
) -> None:
    """Call `add(rows, pairs)` with (rows, outputs, columns, columns), whose diagonal is no use."""
    layout, players = ensemble.layout(shap_layout), Players(schema, ensemble)
    used = np.unique(players.owner[ensemble.trees.column])
    shares = _share_table(players, used, columns)
    used, shares = used[shares.any(axis=1)], shares[shares.any(axis=1)]
    number = np.full(len(players.owner), len(used))  # All the others are one more player.
    number[used] = np.arange(len(used))
    player = number[players.owner]
    joint = {
        column: np.outer(*_share_table(players, np.array(players.sources(column)), columns))
        for column in used.tolist()
        if len(players.sources(column)) == 2
    }
    blocks = BlockExplainer(layout, matrix.shape[0], n_threads, most_vectors=2)

    def explain_rows(chosen: slice, worker: int) -> None:
        cells = rows_with_derived(ensemble, matrix, chosen)
        values, pairs = blocks.with_pairs(worker, cells, player, len(used) + 1)
        pairs = pairs[..., :-1, :-1]
        pairs[..., number[used], number[used]] = 0
        if not np.array_equal(used, columns):
            pairs = shares.T @ pairs @ shares
        # A feature of two sources is their interaction, less what each is worth alone. Where that
        # is not known, the feature's value is spread evenly over the four cells of the two.
        together = {column: values[..., column] / 2 for column in joint}
        explain = functools.partial(blocks.values, worker)
        for column, _, worth in worth_alone(ensemble, cells, explain) if joint else ():
            if column in joint:
                together[column] += values[..., column] / 4 - worth
        for column, cell_shares in joint.items():
            first, second = np.nonzero(cell_shares)
            pairs[..., first, second] += together[column][..., None] * cell_shares[first, second]
        add(chosen, (pairs + pairs.swapaxes(2, 3)) / 2)

    n_cells = len(players.owner) + max(len(used), len(columns)) ** 2
    blocks.share_rows(explain_rows, 4 * n_cells * len(layout.expected))


def pair_values(subject: Subject, matrix: Matrix, columns: Ints) -> Floats:
    """The interaction values (rows, outputs, columns, columns) of some of the user's columns.

    `columns` is ascending. The diagonal is 0.
    """
    terms, matrix = subject.terms(), by_rows(matrix)
    n_outputs, n_threads = explained_outputs(terms[0][1]), thread_count(subject.n_jobs)
    out = np.zeros((matrix.shape[0], n_outputs, len(columns), len(columns)))

    def add(weight: float, outputs: Ints | slice, rows: slice, pairs: Floats) -> None:
        out[rows, outputs] += weight * pairs

    for weight, ensemble in terms:
        for outputs, part in dense_parts(ensemble):
            add_part = functools.partial(add, weight, outputs)
            _add_pairs(subject.schema, part, matrix, columns, n_threads, add_part)
    out[..., np.arange(len(columns)), np.arange(len(columns))] = 0
    return out


def table_interactions(subject: Subject, X: Any) -> Floats:
    """The interaction values of a user's table, with a last axis only for several outputs."""
    n_outputs = explained_outputs(subject.terms()[0][1])
    matrix, columns = (
        subject.schema.encode(X, subject.n_jobs),
        np.arange(len(subject.schema.columns)),
    )
    if (size := matrix.shape[0] * len(columns) ** 2 * n_outputs) > MOST_VALUES:
        raise ValueError(
            f"These rows have {size:,} interaction values, and the limit is {MOST_VALUES:,}. "
            "Give fewer rows, or rank the pairs with quickwood.interactions"
        )
    pairs = pair_values(subject, matrix, columns)
    own = model_shap(subject, matrix).transpose(0, 2, 1) - pairs.sum(axis=3)
    pairs[..., columns, columns] = own
    return pairs[:, 0] if n_outputs == 1 else np.moveaxis(pairs, 1, 3)


def interactions(model: Any, X: Any, *, top: int = 20, max_rows: int = 1000) -> NamedArrays:
    """Rank the pairs of columns by how much they act together.

    Parameters
    ----------
    model : estimator
        A fitted Quickwood model that has SHAP values.
    X : table
        The rows to explain.
    top : int, default=20
        How many pairs to list, from among the 100 columns with the largest SHAP values.
    max_rows : int, default=1000
        A larger table is sampled.

    Returns
    -------
    table : dict of arrays
        "first" and "second" name the columns. "strength" is the mean size of their joint effect,
        which is twice their SHAP interaction value, summed over any classes or targets.

    Examples
    --------
    >>> import quickwood as qw
    >>> X = [[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 0, 1]]
    >>> qw.interactions(qw.DecisionTreeRegressor().fit(X, [0, 0, 0, 4]), X)
    first  second  strength
    x0     x2             1
    """
    check_count("top", top, 1)
    check_count("max_rows", max_rows, 1)
    subject = subject_of(model)
    subject.terms()
    matrix = subject.encode(X)
    return ranked_pairs(subject, by_rows(matrix)[thinned_rows(matrix.shape[0], max_rows)], top)


def ranked_pairs(subject: Subject, matrix: Matrix, top: int) -> NamedArrays:
    """`interactions` for all the rows of an encoded table. Pairs that never meet are left out."""
    n_rows, n_outputs = matrix.shape[0], explained_outputs(subject.terms()[0][1])

    def summed_sizes(explain: Callable[[Floats], Floats], row_cells: int) -> Floats:
        step = max(1, _HELD_CELLS // (row_cells * n_outputs))
        blocks = (take_rows(matrix, slice(at, at + step)) for at in range(0, n_rows, step))
        return functools.reduce(
            np.add, (np.abs(explain(cells)).sum(axis=(0, 1)) for cells in blocks)
        )

    columns = np.arange(len(subject.schema.columns))
    if len(columns) > (most := min(_RANKED_COLUMNS, math.isqrt(_RANKED_CELLS // n_outputs))):
        sizes = summed_sizes(
            lambda cells: model_shap(subject, cells).swapaxes(1, 2), matrix.shape[1]
        )
        columns = np.sort(np.argsort(-sizes, kind="stable")[:most])
    row_cells = len(columns) ** 2 + matrix.shape[1]
    sizes = summed_sizes(lambda cells: pair_values(subject, cells, columns), row_cells)
    first, second = np.nonzero(np.triu(sizes))
    names = np.array([subject.schema.columns[column].name for column in columns.tolist()], object)
    table = NamedArrays(
        first=names[first], second=names[second], strength=2 * sizes[first, second] / n_rows
    )
    return NamedArrays({name: values[:top] for name, values in table.sorted_by("strength").items()})
