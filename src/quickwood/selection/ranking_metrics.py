"""Scores of the order that a ranker gives the rows of each query."""

import math
from typing import NamedTuple, Self

import numpy as np

from quickwood.data.queries import Queries, discounted_totals, gains_of, ideal_totals
from quickwood.runtime.arrays import Array, Floats, Ints


class Ranking(NamedTuple):
    """Queries with their rows from the highest score down.

    Those of one row or of equal grades are left out, as no order of theirs is wrong. Rows with
    equal scores share their grades, so the order of a file cannot flatter a model.
    """

    queries: Queries
    ties: Ints  # Numbers the runs of equal scores.
    grades: Floats  # Of the table's rows.
    weights: Floats  # Of each query: the mean of its rows'.

    @classmethod
    def of(cls, grades: Floats, numbers: Array, scores: Floats, weights: Floats) -> Self:
        """Order each query's rows by score. `numbers` has their queries; weightless rows go."""
        queries = Queries.of(numbers, np.flatnonzero(weights > 0)).with_unequal(grades)
        rows = queries.rows[queries.descending(scores[queries.rows])]
        is_new = (np.diff(scores[rows], prepend=0) != 0) | (queries.places == 0)
        own_weights = queries.sums(weights[rows]) / queries.sizes
        return cls(queries._replace(rows=rows), np.cumsum(is_new) - 1, grades, own_weights)

    def _shared(self, values: Floats) -> Floats:
        return (np.bincount(self.ties, values) / np.bincount(self.ties))[self.ties]

    def _mean(self, values: Floats) -> float:
        return float(np.average(values, weights=self.weights)) if len(values) else math.nan

    def each_ndcg(self, n_counted: int, has_linear_gain: bool = False) -> Floats:
        """For each query, the discounted gain of its first places over the best possible."""
        gains = gains_of(self.queries, self.grades, has_linear_gain)
        found = discounted_totals(self.queries, self._shared(gains), n_counted)
        return found / ideal_totals(self.queries, gains, n_counted)

    def ndcg(self, n_counted: int, has_linear_gain: bool = False) -> float:
        """The weighted mean of `each_ndcg`, or NaN if there is no query."""
        return self._mean(self.each_ndcg(n_counted, has_linear_gain))

    def best_first(self) -> float:
        """The share of queries whose first row has their highest grade."""
        queries, grades = self.queries, self.grades[self.queries.rows]
        is_best = grades == np.repeat(queries.tops(grades), queries.sizes)
        return self._mean(self._shared(is_best * 1.0)[queries.start[:-1]])
