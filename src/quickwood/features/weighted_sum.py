"""Weighted sums of two number columns, on which one split does the work of a staircase."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from quickwood.features.deriver import Deriver
from quickwood.features.feature import CellFeature, Filler, ReadArray
from quickwood.runtime.arrays import Floats, Int64s, Ints
from quickwood.runtime.jit import inline, kernel

if TYPE_CHECKING:
    from quickwood.model.onnx.graph import Graph

_FEWEST_VALUES = 11  # Trees combine coarser columns well enough by themselves.
FEW_SUMS, MANY_SUMS = 16, 48
_SUMMED_COLUMNS = {FEW_SUMS: 10, MANY_SUMS: 14}
_RIVAL_COLUMNS = 20


@inline
def weighted_sum(first: Any, factor: float, second: Any) -> Any:
    """The one formula of the sum, for numbers or arrays. It rounds after each operation."""
    return first + factor * second


@dataclasses.dataclass(frozen=True, eq=False)
class WeightedSum(CellFeature):
    """The `weighted_sum` of two number columns."""

    kind = "weighted_sum"
    setting = "number_pairs"

    factor: float  # Finite, and not 0.
    medians: tuple[
        float, ...
    ]  # Of the sources. Each stands in for its source when that is unknown.

    def names(self, sources: Sequence[str], number_text: Callable[[float], str]) -> list[str]:
        sign = "+" if self.factor > 0 else "-"
        return [f"({sources[0]} {sign} {number_text(abs(self.factor))} * {sources[1]})"]

    def state(self) -> dict[str, Any]:
        return {"factor": float(self.factor), "medians": list(self.medians)}

    @classmethod
    def from_state(cls, sources: tuple[int, ...], state: dict[str, Any], read: ReadArray) -> Self:
        return cls(sources, float(state["factor"]), tuple(map(float, state["medians"])))

    def problem(self, n_levels: Ints) -> str | None:
        is_valid = (
            len(self.sources) == len(self.medians) == 2
            and not n_levels[list(self.sources)].any()
            and all(map(math.isfinite, (self.factor, *self.medians)))
            and self.factor != 0
        )
        return None if is_valid else "a derived column is not a sum of two number columns"

    @classmethod
    def filler(cls, features: Sequence[Self]) -> Filler:
        return functools.partial(_add_up, np.array([one.factor for one in features], np.float64))

    def with_one_source(self, cells: Floats, side: int) -> Floats:
        first, second = (
            cells[:, self.sources[i]] if i == side else self.medians[i] for i in (0, 1)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            return weighted_sum(first, self.factor, second)

    def to_onnx(self, graph: "Graph", sources: Sequence[str]) -> list[str]:
        return [graph.add("Add", sources[0], graph.add("Mul", sources[1], self.factor))]


@kernel
def _add_up(factors: Floats, table: Floats, sources: Int64s, out: Floats) -> None:
    n_rows = len(out) // len(factors)
    for index in range(len(factors)):
        first, second = (
            table[sources[2 * index] * n_rows :],
            table[sources[2 * index + 1] * n_rows :],
        )
        factor, sums = factors[index], out[index * n_rows :]
        for row in range(n_rows):
            sums[row] = weighted_sum(first[row], factor, second[row])


def _spreads(sample: Floats, columns: list[int]) -> tuple[dict[int, float], dict[int, float]]:
    """The spread and the median of each of the columns that is fine enough to sum.

    A spread is half the distance from the 5th percentile to the 95th.
    """
    spreads, medians = {}, {}
    for column in columns:
        values = np.sort(sample[:, column]).astype(np.float64, copy=False)
        values = values[np.isfinite(values)]
        if np.count_nonzero(values[1:] != values[:-1]) + 1 >= _FEWEST_VALUES:
            tail = len(values) // 20
            spreads[column] = float(values[-1 - tail] / 2 - values[tail] / 2)
            medians[column] = float(values[len(values) // 2])
    return {
        column: spread for column, spread in spreads.items() if 1e-100 < spread < 1e100
    }, medians


def choose_sums(
    sample: Floats,
    n_levels: Ints,
    columns: list[int],
    may_pair: Callable[[int, int], bool],
    gains_of: Callable[[Floats, Ints], Floats],
    most: int,
) -> tuple[WeightedSum, ...]:
    """The `most` useful sums and differences of the best `columns`, at equal spread.

    If there are more than `FEW_SUMS`, the best come first.
    `gains_of(matrix, n_levels)` fits a small model to these rows, and gives each column's gain.
    """
    spreads, medians = _spreads(sample, columns)
    if len(spreads) < 2:
        return ()
    ranked = list(range(len(n_levels)))
    if len(spreads) > _SUMMED_COLUMNS[most] or len(ranked) > _RIVAL_COLUMNS:
        ranked = np.argsort(-gains_of(sample, n_levels), kind="stable").tolist()
    summed = sorted([column for column in ranked if column in spreads][: _SUMMED_COLUMNS[most]])
    sums = [
        WeightedSum(
            (first, second),
            sign * spreads[first] / spreads[second],
            (medians[first], medians[second]),
        )
        for first, second in itertools.combinations(summed, 2)
        if may_pair(first, second)
        for sign in (1, -1)
    ]
    if len(sums) <= FEW_SUMS:
        return tuple(sums)
    rivals = sorted({*ranked[:_RIVAL_COLUMNS], *summed})
    values = Deriver(sums).appended(sample)[:, len(n_levels) :]
    matrix = np.concatenate([sample.T[rivals], values.T]).T
    gains = gains_of(matrix, np.pad(n_levels[rivals], (0, len(sums))))[len(rivals) :]
    return tuple(sums[i] for i in np.argsort(-gains, kind="stable")[:most] if gains[i] > 0)
