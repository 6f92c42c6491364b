"""A table's rows on the cluster, as a booster sees them: encoded, and with their offsets."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from quickwood.backends.dask.partitions import Partition, Partitions, group_numbers
from quickwood.backends.dask.survey import Reader, stack_rows
from quickwood.backends.part import Part
from quickwood.data.training import TrainingTable
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix, by_rows
from quickwood.selection.split_rule import FoldRule, SplitRule

Result = TypeVar("Result")
# From a table and the `offset` argument: the rows that have exposure, as the trees may see them,
# and their total offsets.
SplitOff = Callable[[TrainingTable, Any], tuple[TrainingTable, Floats | None]]
_BY_ROW = ("targets", "weights", "offset", "firsts", "groups", "places")


class Piece(NamedTuple):
    """Some rows. `firsts`, `groups` and `places` are as in `SplitRule`."""

    matrix: Matrix
    targets: Floats
    weights: Floats
    offset: Floats | None
    firsts: Ints
    groups: Ints | None
    places: Floats | None = None
    first_row: int = 0  # Of its partition, in the whole table.
    is_validation: bool = False  # From the user's validation table.

    @property
    def part(self) -> Part:
        return Part(self.matrix, self.targets, self.weights, self.offset)

    def take(self, rows: Ints | slice) -> "Piece":
        own = {name: getattr(self, name) for name in _BY_ROW}
        taken = {name: values[rows] for name, values in own.items() if values is not None}
        return self._replace(matrix=by_rows(self.matrix)[rows], **taken)

    def where(self, is_kept: Array) -> "Piece":
        return self if is_kept.all() else self.take(np.flatnonzero(is_kept))

    def among(self, numbers: Ints) -> "Piece":
        """The rows of this whole partition that have these ascending numbers in the table."""
        bounds = np.searchsorted(numbers, [self.first_row, self.first_row + len(self.targets)])
        return self.take(numbers[slice(*bounds)] - self.first_row)

    def sides(self, fold: FoldRule | None) -> tuple[Array, Array]:
        """Which rows are trained on, and which are held out."""
        if fold is not None and self.places is not None:
            return fold.sides(self.places, self.targets)
        is_held_out = np.full(len(self.targets), self.is_validation)
        return ~is_held_out, is_held_out

    def in_fold(self, fold: FoldRule | None) -> "Piece":
        """The rows that the fold trains on or holds out. Later rows are in neither."""
        return self.where(np.logical_or(*self.sides(fold)))


def stacked(pieces: Sequence[Piece]) -> Piece:
    names = [name for name in _BY_ROW if getattr(pieces[0], name) is not None]
    joined: dict[str, Any] = {n: np.concatenate([getattr(p, n) for p in pieces]) for n in names}
    return pieces[0]._replace(matrix=stack_rows([piece.matrix for piece in pieces]), **joined)


@dataclasses.dataclass(frozen=True)
class Source:
    """How any worker makes a `Piece` of a partition."""

    reader: Reader
    starts: Ints  # As in `Reader`, but of the rows that are left.
    split_off: SplitOff | None = None
    is_validation: bool = False
    merged_scale: float | None = None  # If set, a row has its copies' weight times this.
    rule: SplitRule | None = None
    changes: tuple[Callable[[Part], Part], ...] = ()

    def read(self, partition: Partition) -> Piece:
        table, offset, first_row = self.reader.read(partition), None, self.starts[partition.number]
        with partition.blamed():
            if self.split_off is not None:
                table, offset = self.split_off(table, partition.offset)
            groups = group_numbers(partition, table)
        firsts, totals = partition.copies or (first_row + np.arange(len(table.weights)), None)
        piece = Piece(
            table.matrix, table.targets[:, 0], table.weights, offset, firsts, groups,
            first_row=int(first_row), is_validation=self.is_validation,
        )  # fmt: skip
        if self.merged_scale is not None and totals is not None:
            piece = piece._replace(weights=totals * self.merged_scale).where(totals > 0)
        if self.rule is not None:
            places = self.rule.places(piece.matrix, piece.firsts, piece.groups)
            piece = piece._replace(places=places)
        for change in self.changes:
            part = change(piece.part)
            piece = piece._replace(targets=part.targets, weights=part.weights, offset=part.offset)
        return piece


def _on_rows(context: tuple[Source, Callable[[Piece], Result]], partition: Partition) -> Result:
    source, function = context
    return function(source.read(partition))


@dataclasses.dataclass(frozen=True)
class Rows:
    """The client's handle on one table."""

    partitions: Partitions
    source: Source

    @property
    def n_rows(self) -> int:
        return int(self.source.starts[-1] - self.source.starts[0])

    @property
    def filled(self) -> list[int]:
        """The partitions that have rows."""
        return np.flatnonzero(np.diff(self.source.starts)).tolist()

    def reading(self, **changes: Any) -> Self:
        """The same rows, read from a source with these changes."""
        return dataclasses.replace(self, source=dataclasses.replace(self.source, **changes))

    def with_sizes(self, sizes: Ints, first_row: int = 0) -> Self:
        """The rows numbered afresh, once each of the `filled` partitions has only so many."""
        counts = np.zeros(len(self.source.starts), np.int64)
        counts[1:][self.filled] = sizes
        return self.reading(starts=first_row + np.cumsum(counts))

    def submit(self, function: Callable[[Piece], Any]) -> list[Any]:
        """A future of the result for each of the `filled` partitions."""
        groups = [[number] for number in self.filled]
        return self.partitions.submit(_on_rows, (self.source, function), groups)

    def gather(self, function: Callable[[Piece], Result]) -> list[Result]:
        return self.partitions.cluster.results(self.submit(function))

    def take(self, numbers: Ints) -> Piece:
        """The rows with these ascending numbers, in this process."""
        return stacked(self.gather(partial(Piece.among, numbers=numbers)))
