"""Whole-number arithmetic that adds its steps to an ONNX graph."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from quickwood.runtime.arrays import Int64s

if TYPE_CHECKING:
    from quickwood.model.onnx.graph import Graph


@dataclasses.dataclass(frozen=True)
class Integers:
    """An int64 tensor, whose operators round as Python's do."""

    graph: "Graph"
    name: str

    def _with(self, operator: str, other: Self | int) -> Self:
        second = other.name if isinstance(other, Integers) else np.int64(other)
        return dataclasses.replace(self, name=self.graph.add(operator, self.name, second))

    def __add__(self, other: Self | int) -> Self:
        return self._with("Add", other)

    def __sub__(self, other: Self | int) -> Self:
        return self._with("Sub", other)

    def __mul__(self, other: int) -> Self:
        return self._with("Mul", other)

    def __mod__(self, other: int) -> Self:
        return self._with("Mod", other)

    def __floordiv__(self, other: int) -> Self:
        return (self - self % other)._with("Div", other)  # "Div" rounds towards zero.

    def step_function(self, starts: Int64s, values: Int64s) -> Self | int:
        """`values[i]`, where i of the ascending `starts` are at most the number."""
        if not len(starts):
            return int(values[0])
        graph, n_halvings = self.graph, len(starts).bit_length()
        padded = np.full(1 << n_halvings, np.iinfo(np.int64).max)
        padded[1 : len(starts) + 1] = starts
        table, count = graph.add("Constant", value=padded), (self * 0).name
        for halving in reversed(range(n_halvings)):
            more = graph.add("Add", count, np.int64(1 << halving))
            has_begun = graph.add("LessOrEqual", graph.add("Gather", table, more), self.name)
            count = graph.add("Where", has_begun, more, count)
        return dataclasses.replace(self, name=graph.add("Gather", values, count))
