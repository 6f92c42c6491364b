"""Queries: the groups of rows that a ranker puts in order, and what their grades are worth."""

from typing import Any, NamedTuple, Self

import numpy as np

from quickwood.data.labels import (
    distinct_labels,
    read_target,
    read_weights,
    refuse_rows,
    target_columns,
)
from quickwood.data.outcomes import two_columns
from quickwood.data.pairing import refuse_reordered
from quickwood.data.tables import as_array, is_instance, open_table
from quickwood.data.training import check_shape
from quickwood.runtime.arrays import Array, Floats, Int64s, Ints


def query_position(X: Any, column: str | int) -> int:
    """Where the parameter `query_column` is among the columns of X."""
    table = open_table(X)
    names = table.names() or []
    if isinstance(column, str) and column in names:
        return names.index(column)
    if isinstance(column, str) or not 0 <= column < table.shape[1]:
        advice = "" if names else "; X has no column names, so give a position from 0"
        raise ValueError(f"query_column={column!r} is not a column of X{advice}")
    return int(column)


def _numbers_in_column(X: Any, position: int) -> Ints:
    table = open_table(X)
    if hasattr(table.source, "tocsr"):
        return _numbers(table.source.tocsr()[:, [position]].toarray()[:, 0])
    return table.values(position, True).data


def _numbers(qid: Any) -> Ints:
    column = qid if is_instance(qid, "pandas", "Series") else as_array(qid)
    if column.ndim != 1:
        raise ValueError(f"qid must have one id for each row, but has the shape {column.shape}")
    return distinct_labels(column)[0]


def _read_queries(X: Any, qid: Any, column: str | int | None, counted: Array) -> Ints:
    """Each row's query, from `qid` or else a `column` of X, as a number that is not negative.

    Only the `counted` rows need one. The numbers do not depend on how the ids are spelt.
    """
    if (qid is None) == (column is None):
        raise ValueError(
            "A ranker needs each row's query, from just one of qid=, the parameter query_column, "
            "and a second column of y"
        )
    numbers = _numbers(qid) if column is None else _numbers_in_column(X, query_position(X, column))
    if len(numbers) != len(counted):
        raise ValueError(
            f"X has {len(counted)} rows but qid has {len(numbers)}; it must give each row's "
            "query, not the sizes of the queries"
        )
    refuse_rows((numbers < 0) & counted, "The query id is missing")
    _, firsts, numbers = np.unique(numbers, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[numbers]


def read_graded(X: Any, y: Any, sample_weight: Any, qid: Any, column: str | int | None) -> Floats:
    """Each row's grade and the number of its query, as (rows, 2). So `y` may be, too."""
    refuse_reordered(X=X, y=y, sample_weight=sample_weight, qid=qid)
    if qid is None and (pair := two_columns(y)):
        (y, qid), column = pair, None
    n_rows = check_shape(*open_table(X).shape)
    counted = read_weights(sample_weight, n_rows) > 0
    grades = read_target(target_columns(y, n_rows, False)[0], counted, "The y of a ranker")
    refuse_rows((grades < 0) & counted, "A grade must be 0 or more, but y is negative")
    return np.column_stack([grades, _read_queries(X, qid, column, counted)])


def whole_queries(numbers: Ints, count: int) -> Ints:
    """The rows of random queries, the same each time, until there are `count`. They ascend."""
    sizes = np.bincount(numbers)
    order = np.random.default_rng(0).permutation(len(sizes))
    is_taken = np.cumsum(sizes[order]) - sizes[order] < count
    return np.flatnonzero(np.isin(numbers, order[is_taken]))


class Queries(NamedTuple):
    """Rows, query by query."""

    rows: Ints
    start: Int64s  # Of each query in `rows`, and then their end.

    @classmethod
    def of(cls, numbers: Array, rows: Ints) -> Self:
        """Group these rows by their queries' `numbers`. Within a query they keep their order."""
        rows = rows[np.argsort(numbers[rows], kind="stable")]
        firsts = np.flatnonzero(np.diff(numbers[rows], prepend=-1))
        return cls(rows, np.append(firsts, len(rows)).astype(np.int64))

    @property
    def sizes(self) -> Ints:
        return np.diff(self.start)

    @property
    def places(self) -> Ints:
        """The place of each of `rows` within its query, from 0."""
        return np.arange(len(self.rows)) - np.repeat(self.start[:-1], self.sizes)

    def sums(self, values: Floats) -> Floats:
        """For each query, from a value for each of `rows`."""
        return np.add.reduceat(values, self.start[:-1])

    def tops(self, values: Floats) -> Floats:
        return np.maximum.reduceat(values, self.start[:-1])

    def descending(self, values: Floats) -> Ints:
        """The order of `rows` in which each query's highest value is first."""
        return np.lexsort((-values, np.repeat(np.arange(len(self.sizes)), self.sizes)))

    def with_unequal(self, grades: Floats) -> Self:
        """The queries in which some order is wrong: those whose grades are not all equal."""
        is_kept = self.tops(grades[self.rows]) > -self.tops(-grades[self.rows])
        start = np.cumsum(np.insert(self.sizes[is_kept], 0, 0), dtype=np.int64)
        return type(self)(self.rows[np.repeat(is_kept, self.sizes)], start)


def gains_of(queries: Queries, grades: Floats, is_linear: bool) -> Floats:
    """For each of the queries' rows, its grade or `2 ** grade - 1`, on its query's own scale."""
    grades = grades[queries.rows]
    tops = np.repeat(queries.tops(grades), queries.sizes)
    return grades / tops if is_linear else np.exp2(grades - tops) * -np.expm1(-np.log(2) * grades)


def discounts(n_places: int) -> Floats:
    """What a gain is multiplied by at each place."""
    return 1 / np.log2(np.arange(n_places) + 2.0)


def discounted_totals(queries: Queries, gains: Floats, n_counted: int) -> Floats:
    """Each query's DCG, with its gains in the order given."""
    places = queries.places
    return queries.sums(gains * discounts(places.max(initial=0) + 1)[places] * (places < n_counted))


def ideal_totals(queries: Queries, gains: Floats, n_counted: int) -> Floats:
    """Each query's best possible DCG."""
    return discounted_totals(queries, gains[queries.descending(gains)], n_counted)
