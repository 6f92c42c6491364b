"""The rows and columns that each member of an ensemble is given, as a function of its seed."""

import math
from typing import NamedTuple

import numpy as np

from quickwood.data.copies import find_copies
from quickwood.model.fitted import FittedModel
from quickwood.runtime.arrays import Floats, Int32s, Ints, Matrix, for_kernel
from quickwood.runtime.jit import kernel
from quickwood.runtime.random import draw, draw_below, draw_fraction

_BAG_STREAM = 1 << 62  # Keeps these draws apart from those that the grower makes from the seed.
# Of a bag's draws, for one row. More would crowd out the others, so the rest stays a weight.
_LARGEST_SHARE = 0.02
_LIGHTEST = 1e-200  # Of the heaviest weight, so that every row keeps a chance.
# A row that is far likelier than the mean would be in every bag, and have no out-of-bag prediction.
# So it rests from a share of the bags.
_SURE_CHANCE, _RESTING_SHARE = 2.0, 0.05


@kernel
def _draw_rows(seed: int, n_draws: int, replace: bool, counts: Int32s) -> None:
    key, n_rows = draw(seed, _BAG_STREAM), len(counts)
    if replace:
        for index in range(n_draws):
            counts[draw_below(key, index, n_rows)] += 1
    else:
        for row in range(n_rows):
            counts[row] = 1 if draw_below(key, row, n_rows - row) < n_draws else 0
            n_draws -= counts[row]


@kernel
def _draw_by_chance(
    seed: int, n_draws: int, chances: Floats, ends: Floats, guide: Int32s, counts: Int32s
) -> None:
    """Add draws with replacement to `counts`. `ends` and `guide` are scratch.

    The rows lie along a line, each as long as its chance. `guide` has the first row of each equal
    stretch of the line, so that a random point finds its row in a step or two.
    """
    key, n_rows, total = draw(seed, _BAG_STREAM), len(counts), 0.0
    for row in range(n_rows):
        rests = chances[row] > _SURE_CHANCE and draw_fraction(key, ~row) < _RESTING_SHARE
        total += 0.0 if rests else chances[row]
        ends[row] = total
    row, stretch = 0, total / n_rows
    for index in range(n_rows):
        while row < n_rows - 1 and ends[row] <= index * stretch:
            row += 1
        guide[index] = row
    for index in range(n_draws):
        place = draw_fraction(key, index) * n_rows
        row = guide[min(int(place), n_rows - 1)]
        while row < n_rows - 1 and ends[row] <= place * stretch:
            row += 1
        counts[row] += 1


def capped_weights(weights: Floats) -> Floats:
    """The weights, with the heaviest lowered until none has too large a share of their total."""
    share = max(_LARGEST_SHARE, len(weights) ** -0.5)
    n_capped = np.arange(math.ceil(1 / share - 1e-9))  # Each count that leaves some for the rest.
    relative = np.maximum(weights / weights.max(), _LIGHTEST)
    light, heavy = np.split(np.partition(relative, -len(n_capped)), [-len(n_capped)])
    others = light.sum() + np.cumsum(np.sort(heavy))[::-1]
    cap = min((share * others / (1 - share * n_capped)).min() * (1 + 1e-14), 1)
    return weights.clip(_LIGHTEST * weights.max(), cap * weights.max())


class Bags(NamedTuple):
    """How members' samples are drawn. A row and its copies are one original, and go together."""

    n_rows: int
    n_drawn_rows: int
    replace_rows: bool
    n_columns: int
    n_drawn_columns: int
    replace_columns: bool = False
    originals: Ints | None = None  # Each row's, numbered from 0; None if there are no copies.
    chances: Floats | None = None  # Of each original, with a mean of 1; None if all are equal.

    @property
    def sizes(self) -> list[int]:
        """The fields that do not depend on the table's contents."""
        return list(self[:6])

    @property
    def _takes_all_rows(self) -> bool:
        return not self.replace_rows and self.n_drawn_rows == self.n_rows

    def with_copies(self, matrix: Matrix, targets: Floats) -> "Bags":
        """Bags that keep the table's copies of a row together, so that none passes for unseen."""
        firsts = None if self._takes_all_rows else find_copies(matrix, targets)
        if firsts is None:
            return self
        numbers = np.cumsum(firsts == np.arange(self.n_rows), dtype=np.int32) - 1
        return self._replace(originals=numbers[firsts])

    def with_weights(self, weights: Floats) -> "Bags":
        """Bags that draw rows by weight, since a weight changes nothing in a leaf of one class."""
        if not self.replace_rows or weights.min() == weights.max():
            return self
        if self.originals is not None:
            row_weights, weights = weights, np.zeros(self.originals.max() + 1)
            np.maximum.at(weights, self.originals, row_weights)
        chances = capped_weights(weights / weights.max())
        return self._replace(chances=chances / chances.mean())

    def draw_weights(self, weights: Floats) -> Floats:
        """What one draw of each row weighs: the part of its weight that its chance leaves over."""
        if self.chances is None:
            return weights
        chances = self.chances if self.originals is None else self.chances[self.originals]
        left_over = np.maximum(weights / weights.max(), _LIGHTEST) / chances
        # Rounding must not keep the draws of ordinary rows from being whole repeats.
        left_over /= left_over[chances.argmin()]
        return np.where(np.abs(left_over - 1) < 1e-12, 1.0, left_over)

    def counts(self, seed: int) -> Ints:
        """How often each row is drawn."""
        if self._takes_all_rows:
            return np.ones(self.n_rows, np.int32)
        n_originals, n_draws = max(self.n_rows, 1), int(self.n_drawn_rows)
        if self.originals is not None:
            n_originals = int(self.originals.max()) + 1
            n_draws = max(1, n_draws * n_originals // self.n_rows)
        counts = np.zeros(n_originals, np.int32)
        if self.chances is None:
            _draw_rows(int(seed), n_draws, bool(self.replace_rows), counts)
        else:
            scratch = np.empty(n_originals), np.empty(n_originals, np.int32)
            chances = for_kernel(self.chances, np.float64)
            _draw_by_chance(int(seed), n_draws, chances, *scratch, counts)
        return counts if self.originals is None else counts.take(self.originals)

    def columns(self, seed: int) -> Ints | None:
        """The distinct columns that are drawn, or None for all."""
        if not self.replace_columns and self.n_drawn_columns == self.n_columns:
            return None
        generator = np.random.default_rng(seed)
        drawn = generator.choice(self.n_columns, self.n_drawn_columns, self.replace_columns)
        is_drawn = np.zeros(self.n_columns, bool)
        is_drawn[drawn] = True
        return np.flatnonzero(is_drawn).astype(np.int32)


def stored_bags(model: FittedModel) -> Bags:
    """The bags that a model's records describe."""
    if not model.has_bags:
        raise AttributeError("The members' bags are unknown: they were not fitted on one table")
    return Bags(*model.records["bags_"]["sizes"])._replace(
        originals=model.records.get("bag_originals_"), chances=model.records.get("bag_chances_")
    )


def member_seeds(model: FittedModel) -> Ints:
    """The seed from which each member's bag was drawn."""
    stored_bags(model)  # Without the bags, the seeds tell nothing.
    return model.ensemble.trees.seed if model.has_trees else np.array(model.records["seeds_"])


def _as_given(model: FittedModel, rows: Ints) -> Ints:
    kept = model.records.get("kept_rows_")
    return rows if kept is None else kept[rows]


def drawn_rows(model: FittedModel, member: int) -> Ints:
    """The rows that a member drew, with repeats, numbered as they were given to `fit`."""
    counts = stored_bags(model).counts(member_seeds(model)[member])
    return _as_given(model, np.repeat(np.arange(len(counts)), counts))


def left_out_rows(model: FittedModel, member: int) -> Ints:
    """The rows with weight that a member did not draw, numbered likewise."""
    counts = stored_bags(model).counts(member_seeds(model)[member])
    return _as_given(model, np.flatnonzero(counts == 0))
