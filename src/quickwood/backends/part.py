"""Rows in this process's memory, with all that a booster needs to know of each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix


class Part(NamedTuple):
    """The rows to train on, or those that the user gave to validate on."""

    matrix: Matrix
    targets: Floats  # Flat, or (rows, targets) for several.
    weights: Floats
    offset: Floats | None  # (rows, outputs).
    # With text features: `TrainingTable.relearn`, and each row's number for it.
    relearn: Callable[[Ints, Array], dict[int, Array]] | None = None
    numbers: Ints | None = None
    context: Floats | None = None  # See `Objective.with_context`.

    def take(self, rows: Ints) -> "Part":
        """Some rows, ascending. The first so many are a view."""
        chosen = slice(len(rows)) if rows[-1] == len(rows) - 1 else rows
        matrix = self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.tocsr()
        offset = None if self.offset is None else self.offset[chosen]
        numbers = None if self.numbers is None else self.numbers[chosen]
        targets, weights = self.targets[chosen], self.weights[chosen]
        context = None if self.context is None else self.context[chosen]
        return Part(matrix[chosen], targets, weights, offset, self.relearn, numbers, context)

    def raw_scores(self, ensemble: Ensemble, n_threads: int) -> Floats:
        """The ensemble's raw scores for these rows, with their offsets added."""
        raw = predict_raw(ensemble, self.matrix, n_threads)
        return raw if self.offset is None else raw + self.offset

    def learned_from(self, is_learned: Array) -> "Part":
        """The same rows, with text features that only the marked rows' targets have fed."""
        if self.relearn is None or self.numbers is None:
            return self
        matrix = self.matrix.copy(order="K")
        for column, values in self.relearn(self.numbers, is_learned).items():
            matrix[:, column] = values
        return self._replace(matrix=matrix)


# Makes, for some rows, the function that scores their raw scores.
Scoring = Callable[[Part], Callable[[Floats], float]]
