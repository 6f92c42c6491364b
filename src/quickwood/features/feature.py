"""What every kind of derived column provides."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from quickwood.runtime.arrays import Array, Floats, Ints

if TYPE_CHECKING:
    from quickwood.model.onnx_graph import Graph

# Gives back an array of `Feature.state`, flat and of this dtype, from what a file holds for it.
ReadArray = Callable[[Any, type], Array]
# `fill(table, sources, out)` computes some features of one kind. `table` and `out` have a row for
# each column. `sources` has two rows of `table` for each feature; the first is -1 if it has one.
Filler = Callable[[Floats, Ints, Floats], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Feature(abc.ABC):
    """Columns of numbers that are computed from the `sources`, which are earlier columns.

    A kind owns its columns from end to end: how they are chosen, computed, saved, checked,
    exported and named, and how their credit goes to the sources. `kinds.py` lists the kinds.
    """

    kind: ClassVar[str]  # Its name in a model file.
    # If so, each training row had a value from the other rows' targets, not the one it gets now.
    learns_target: ClassVar[bool] = False

    sources: tuple[int, ...]

    @abc.abstractmethod
    def names(self, sources: Sequence[str], number_text: Callable[[float], str]) -> list[str]:
        """Each of its columns in the user's words, given the names of the sources."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any]:
        """What a file holds beside the kind and the sources: JSON values and arrays."""

    @classmethod
    @abc.abstractmethod
    def from_state(cls, sources: tuple[int, ...], state: dict[str, Any], read: ReadArray) -> Self:
        """The inverse of `state`. The result is not fit for use until it has been checked."""

    @abc.abstractmethod
    def to_onnx(self, graph: "Graph", sources: Sequence[str]) -> list[str]:
        """Add the nodes that compute each of its columns from the encoded sources."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Feature) or (other.kind, other.sources) != (
            self.kind,
            self.sources,
        ):
            return False
        theirs = other.state()
        return all(np.array_equal(value, theirs[name]) for name, value in self.state().items())

    def __hash__(self) -> int:
        return hash((self.kind, self.sources))


class CellFeature(Feature):
    """One column, from one or two of a row's encoded cells. An `Ensemble` holds it."""

    @property
    @abc.abstractmethod
    def setting(self) -> str:
        """The booster's setting that turns it on."""

    @classmethod
    @abc.abstractmethod
    def filler(cls, features: Sequence[Self]) -> Filler:
        """What computes all of these in one call, so that a single row stays cheap."""

    @abc.abstractmethod
    def problem(self, n_levels: Ints) -> str | None:
        """Why it does not fit columns with these numbers of levels, or None if it does."""

    def with_one_source(self, cells: Floats, side: int) -> Floats | None:
        """Its value for each row of `cells` if only that source were known.

        SHAP divides its credit by that. With None, the sources get equal shares.
        """
        return None
