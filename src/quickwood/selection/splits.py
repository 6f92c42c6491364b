"""Decides how rows are split, wherever a model is judged on rows that it has not seen."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from quickwood.data.copies import find_copies
from quickwood.data.schema import Schema
from quickwood.data.training import TrainingTable
from quickwood.runtime.arrays import Array, Ints
from quickwood.selection.time_order import TimeOrder, column_times, find_time_order

Validation = Literal["auto", "random", "latest"]
VALIDATIONS = ("auto", "random", "latest")


class NoFoldsError(ValueError):
    """No rows can be held out."""


class Fold(NamedTuple):
    """Ascending row numbers. In time order, the rows after the held-out ones are in neither."""

    train: Ints
    held_out: Ints


@dataclasses.dataclass(frozen=True, eq=False)
class Splitter:
    """Splits one table's rows so that held-out rows are as new to a model as its later input."""

    targets: Array  # Random folds have even shares of their values.
    essential: Ints | None = None  # Each row's class, say: training must keep some of every kind.
    copies: Ints | None = None  # As `find_copies` gives them. A copy goes where its first row goes.
    groups: Ints | None = None  # Numbered from 0. Each stays on one side.
    order: TimeOrder | None = None
    reason: str = "the rows show no order in time"
    date_column: int | None = None  # The table's first, whether or not the rows are in its order.

    @property
    def kind(self) -> Literal["random", "latest"]:
        return "random" if self.order is None else "latest"

    def describe(self, n_copies: int = 0) -> str:
        """What is held out and why, to follow "Validated on". `n_copies` adds to its own count."""
        text, count = (
            f"{'random' if self.order is None else 'later'} rows, as {self.reason}",
            n_copies,
        )
        if self.copies is not None:
            count += int(np.count_nonzero(self.copies != np.arange(len(self.copies))))
        if count:
            text += f"; {count:,} repeated {'row stays' if count == 1 else 'rows stay'} with "
            text += "the original" if count == 1 else "the originals"
        return text

    def no_folds(self, n_rows: int) -> NoFoldsError:
        """The error for when early stopping gets none from a table of so many rows."""
        kind = "sample(s)" if self.groups is None else "samples in too few groups"
        return NoFoldsError(f"Early stopping cannot split {n_rows} {kind} for validation")

    def take(self, rows: Ints) -> Self:
        """The same rules for some of the rows, which are given in ascending order."""
        copies, order = self.copies, self.order
        if copies is not None:
            _, firsts, unit = np.unique(copies[rows], return_index=True, return_inverse=True)
            copies = firsts[unit]
        return dataclasses.replace(
            self,
            targets=self.targets[rows],
            essential=None if self.essential is None else self.essential[rows],
            copies=copies,
            groups=None if self.groups is None else _numbered(self.groups[rows]),
            order=None if order is None else order._replace(times=order.times[rows]),
        )

    def fold_numbers(self, n_folds: float, seed: int) -> Ints:
        """A fold for every row, for when each needs a prediction from the other folds.

        Rows in time order are cut into spans of time. With a fractional count, each fold has its
        share of the rows and the last is short.
        """
        if self.order is not None:
            return (self.progress() * n_folds).astype(np.int64)
        rng = np.random.default_rng(seed)
        if self.groups is not None:
            groups = rng.permutation(self.groups.max() + 1)[self._of_firsts(self.groups)]
            sizes = np.bincount(groups)
            folds = ((np.cumsum(sizes) - sizes) * n_folds / len(groups)).astype(np.int64)
            # A large group must not skip a fold, nor small ones leave the last folds empty.
            place = np.arange(len(sizes))
            folds = np.minimum.accumulate(folds - place) + place
            return np.maximum(folds, place - max(len(sizes) - math.ceil(n_folds), 0))[groups]
        rows = np.arange(len(self.targets))
        rows = rng.permutation(rows if self.copies is None else rows[self.copies == rows])
        rows = rows[np.argsort(self.targets[rows], kind="stable")]
        numbers = np.empty(len(self.targets), np.int64)
        numbers[rows] = (np.arange(len(rows)) + n_folds / 2) % n_folds
        return self._of_firsts(numbers)

    def folds(self, n_folds: int, seed: int, share: float | None = None) -> list[Fold]:
        """Up to `n_folds` folds that each hold out a `share` of the rows; none is empty.

        Random folds do not overlap, and by default hold out every row once. In time order they are
        the last spans of time, each with all earlier rows to train on; by default the first of
        `n_folds + 1` equal spans is only trained on.
        """
        if self.order is None:
            numbers = self.fold_numbers(n_folds if share is None else 1 / share, seed)
            sides = [(numbers != fold, numbers == fold) for fold in range(n_folds)]
        else:
            progress, share = self.progress(), share or 1 / (n_folds + 1)
            # Each span starts at a moment that some row has, however coarse the times are.
            moments = np.unique(progress)[1 if progress.any() else 0 :]
            wanted = 1 - share * np.arange(n_folds, 0, -1)
            starts = np.unique(moments[np.searchsorted((moments[1:] + moments[:-1]) / 2, wanted)])
            sides = [
                (progress < start, (start <= progress) & (progress < stop))
                for start, stop in zip(starts, [*starts[1:], 1.0], strict=True)
            ]
        folds = [self._sparing_essential(*side) for side in sides if side[0].any()]
        return [fold for fold in folds if len(fold.held_out)]

    def _of_firsts(self, values: Array) -> Array:
        return values if self.copies is None else values[self.copies]

    def progress(self) -> Array:
        """For each row, the share of the rows that are earlier."""
        assert self.order is not None
        times = self._of_firsts(self.order.times)
        if self.groups is not None:  # A group is as late as its last row.
            latest = np.full(self.groups.max() + 1, -np.inf)
            np.maximum.at(latest, self.groups, times)
            times = self._of_firsts(latest[self.groups])
        _, moment, counts = np.unique(times, return_inverse=True, return_counts=True)
        return ((np.cumsum(counts) - counts) / len(times))[moment]

    def _sparing_essential(self, train: Array, held_out: Array) -> Fold:
        if self.essential is not None:
            is_lacking = (np.bincount(self.essential, train) == 0)[self.essential]
            train, held_out = train | is_lacking, held_out & ~is_lacking
        return Fold(np.flatnonzero(train), np.flatnonzero(held_out))


def _numbered(values: Any) -> Ints:
    return np.unique(values, return_inverse=True)[1]


def first_date_column(schema: Schema) -> int | None:
    kinds = [] if schema.is_numeric else [column.kind for column in schema.columns]
    return kinds.index("date") if "date" in kinds else None


def _order_by_request(table: TrainingTable) -> TimeOrder:
    """Rows that show no order go by their first date column, or else as they stand."""
    reason, index = "validation='latest'", first_date_column(table.schema)
    if index is not None and isinstance(table.matrix, np.ndarray):
        return TimeOrder(column_times(table.matrix[:, index]), index, reason)
    return TimeOrder(np.arange(len(table.weights)), None, reason)


def plan_task_splits(
    task: str, table: TrainingTable, validation: str = "auto", groups: Array | None = None
) -> Splitter:
    """`plan_splits` for a table of any task. A ranker's second target is each row's query."""
    if task == "ranking":  # A copy would follow its original out of its own query.
        splitter = plan_splits(table, validation, table.targets[:, 1])
        reason = "whole queries are held out" if validation == "auto" else splitter.reason
        return dataclasses.replace(splitter, copies=None, reason=reason)
    if task != "survival":
        return plan_splits(table, validation, groups)
    # Rows that are sorted by their durations would pass for rows in time order.
    splitter = plan_splits(table, "random" if validation == "auto" else validation, groups)
    reason = "the times are durations" if groups is None else "whole groups are held out"
    reason = reason if validation == "auto" else splitter.reason
    return dataclasses.replace(splitter, essential=splitter.targets.astype(np.intp), reason=reason)


def plan_splits(
    table: TrainingTable, validation: str = "auto", groups: Array | None = None
) -> Splitter:
    """Study the table, and choose how to split it.

    Accidental copies of a row always stay on one side, and so does each of the `groups`, which have
    a value for each of the table's rows. Under `validation="auto"` rows in time order are judged on
    later rows, unless there are groups: those say that new rows will be of new groups.
    """
    if validation not in VALIDATIONS:
        raise ValueError(f"validation must be 'auto', 'random' or 'latest', not {validation!r}")
    targets, copies = table.targets[:, 0], find_copies(table.matrix, table.targets)
    order, reason = None, "validation='random'"
    if validation == "latest" or (validation == "auto" and groups is None):
        order = find_time_order(table.schema, table.matrix, targets, copies)
        order = order or (_order_by_request(table) if validation == "latest" else None)
        reason = order.reason if order else Splitter.reason
    elif validation == "auto":
        reason = "whole groups are held out"
    return Splitter(
        targets,
        targets.astype(np.intp) if table.classes else None,
        copies,
        None if groups is None else _numbered(groups),
        order,
        reason,
        first_date_column(table.schema),
    )
