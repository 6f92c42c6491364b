"""The time between two date columns."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from quickwood.data.schema import Column
from quickwood.features.feature import ColumnFeature, ReadArray
from quickwood.runtime.arrays import Floats

if TYPE_CHECKING:
    from quickwood.model.onnx.graph import Graph

_MICROSECONDS_A_DAY = 86_400e6
_MOST_FULLY_PAIRED = 6


@dataclasses.dataclass(frozen=True, eq=False)
class Elapsed(ColumnFeature):
    """The days from the first source to the second, with their fraction."""

    kind = "elapsed"
    width = 1

    def names(self, sources: Sequence[str], number_text: Callable[[float], str]) -> list[str]:
        return [f"days({sources[1]} - {sources[0]})"]

    def state(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_state(cls, sources: tuple[int, ...], state: dict[str, Any], read: ReadArray) -> Self:
        return cls(sources)

    def problem(self, sources: Sequence[Column]) -> str | None:
        is_valid = [source.kind for source in sources] == ["date", "date"]
        return None if is_valid else "an elapsed time is not between two date columns"

    def compute(self, sources: Sequence[Any], n_threads: int) -> Floats:
        return np.subtract(sources[1], sources[0], dtype=np.float64)[None] / _MICROSECONDS_A_DAY

    def to_onnx(self, graph: "Graph", sources: Sequence[str]) -> list[str]:
        return [graph.add("Div", graph.add("Sub", sources[1], sources[0]), _MICROSECONDS_A_DAY)]


def choose_elapsed(columns: Sequence[int]) -> list[Elapsed]:
    """Every pair of these date columns or, if they are many, each with the next."""
    is_few = len(columns) <= _MOST_FULLY_PAIRED
    pairs = itertools.combinations(columns, 2) if is_few else itertools.pairwise(columns)
    return [Elapsed(pair) for pair in pairs]
