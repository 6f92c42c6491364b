"""Which of the user's columns stand behind each column that the trees read."""

from collections import Counter

import numpy as np

from quickwood.data.schema import Schema
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Int64s


class Players:
    """The features of one column of the user's play as that column. Any other plays alone."""

    def __init__(self, schema: Schema, ensemble: Ensemble) -> None:
        self._sources = {
            column: feature.sources for feature, own in schema.placed_features for column in own
        }
        for column, derived in enumerate(ensemble.derived, ensemble.n_columns):
            self._sources[column] = derived.sources
        # For each column, the one that it plays as.
        self.owner: Int64s = np.arange(ensemble.n_columns + len(ensemble.derived))
        for column in self._sources:
            if len(shares := self.shares(column)) == 1:
                self.owner[column] = next(iter(shares))

    def shares(self, column: int) -> Counter[int]:
        """The user's columns that it is made from. Each source of a feature has an equal share."""
        if column not in self._sources:
            return Counter({column: 1})
        total: Counter[int] = Counter()
        for source in (sources := self._sources[column]):
            total.update({own: part / len(sources) for own, part in self.shares(source).items()})
        return total

    def sources(self, column: int) -> tuple[int, ...]:
        """The columns that a feature is computed from; none for a column of the user's."""
        return self._sources.get(column, ())
