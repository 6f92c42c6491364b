"""The rows and columns that each member of an ensemble is given, as a function of its seed."""

from typing import NamedTuple

import numpy as np

from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import kernel
from quickwood.runtime.random import draw, draw_below

_BAG_STREAM = 1 << 62  # Keeps these draws apart from those that the grower makes from the seed.


@kernel
def _draw_rows(seed: int, n_draws: int, replace: bool, counts: Ints) -> None:
    key, n_rows = draw(seed, _BAG_STREAM), len(counts)
    if replace:
        for index in range(n_draws):
            counts[draw_below(key, index, n_rows)] += 1
    else:
        for row in range(n_rows):
            counts[row] = 1 if draw_below(key, row, n_rows - row) < n_draws else 0
            n_draws -= counts[row]


class Bags(NamedTuple):
    n_rows: int
    n_drawn_rows: int
    replace_rows: bool
    n_columns: int
    n_drawn_columns: int
    replace_columns: bool = False

    def counts(self, seed: int) -> Ints:
        """How often each row is drawn."""
        if not self.replace_rows and self.n_drawn_rows == self.n_rows:
            return np.ones(self.n_rows, np.int32)
        counts = np.zeros(max(self.n_rows, 1), np.int32)
        _draw_rows(int(seed), int(self.n_drawn_rows), bool(self.replace_rows), counts)
        return counts

    def columns(self, seed: int) -> Ints | None:
        """The distinct columns that are drawn, or None for all."""
        if not self.replace_columns and self.n_drawn_columns == self.n_columns:
            return None
        generator = np.random.default_rng(seed)
        drawn = generator.choice(self.n_columns, self.n_drawn_columns, self.replace_columns)
        return np.unique(drawn).astype(np.int32)
