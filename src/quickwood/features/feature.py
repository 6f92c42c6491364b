"""What every kind of derived column provides."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from quickwood.data.schema import Column
from quickwood.runtime.arrays import Array, Floats, Ints

if TYPE_CHECKING:
    from quickwood.model.onnx.graph import Graph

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
        """Add the nodes that compute each of its columns from the encoded sources.

        Raises NotImplementedError if ONNX cannot, with what to do instead as its message.
        """

    def is_question(self, column: int) -> bool:
        """Whether that column of its own is 1 for yes and 0 for no, and its name a statement."""
        return False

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


class ColumnFeature(Feature):
    """Any number of columns, from whole columns of the user's table. A `Schema` holds it.

    Encoding appends them to the table, so every model and back end learns from them as they are.
    """

    reads_text: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many columns it makes."""

    @abc.abstractmethod
    def compute(self, sources: Sequence[Any], n_threads: int) -> Floats:
        """Its columns, of shape (width, rows).

        A source is an array of encoded cells or, if the kind `reads_text`, the user's `Values`.
        """

    @abc.abstractmethod
    def problem(self, sources: Sequence[Column]) -> str | None:
        """Why it is not sound or does not fit these columns, or None if all is well."""

    def __getstate__(self) -> dict[str, Any]:
        """Its fields, without the tables that are built from them on first use."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
