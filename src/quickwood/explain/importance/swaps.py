"""Two ways to predict rows whose columns are swapped, group by group, for those of donor rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from quickwood.data.schema import Schema
from quickwood.explain.importance import rewalk
from quickwood.explain.subject import Subject, take_rows
from quickwood.features.feature import ColumnFeature
from quickwood.model.ensemble import Ensemble
from quickwood.model.entries import NO_ENTRIES
from quickwood.predict.leaves import first_leaves
from quickwood.predict.links import inverse_link
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix, reserve
from quickwood.runtime.threads import run_tasks, thread_count

Result = TypeVar("Result")
MOST_BLOCK_ROWS = 1024
_BLOCK_CELLS = 1 << 21


def predictions_of(subject: Subject, sums: Floats, total_weight: Floats) -> Floats:
    """Turn weighted sums of trees into targets or probabilities. It overwrites the sums."""
    ensemble = subject.ensemble
    if ensemble.combiner != "sum":
        sums /= total_weight
    if ensemble.base_score.any():
        sums += ensemble.base_score
    linked = inverse_link(ensemble.link, sums)
    if ensemble.link == "logistic" and subject.classes:  # Each label lacks its first class.
        return np.stack([1 - linked, linked], -1).reshape(*linked.shape[:-1], 2 * linked.shape[-1])
    return linked


def out_of_bag_medians(ensemble: Ensemble, matrix: Matrix, counts: Array) -> Floats:
    """The median of the trees that `counts` (trees, rows) marks; NaN where it marks none."""
    trees = ensemble.trees
    values = trees.values[trees.leaf_value[apply(ensemble, matrix) + first_leaves(ensemble)[:-1]]]
    ordered, n_counted = (
        np.sort(np.where(counts.T[..., None], values, np.nan), axis=1),
        counts.sum(axis=0, dtype=int),
    )
    rows = np.arange(len(ordered))
    return (ordered[rows, (n_counted - 1) // 2] + ordered[rows, n_counted // 2]) / 2


def shared_features(schema: Schema, group: Ints) -> list[tuple[ColumnFeature, range]]:
    """The features with sources both in the group and outside it, which a swap computes anew."""
    return [
        (feature, own)
        for feature, own in schema.placed_features
        if 0 < np.isin(feature.sources, group).sum() < len(feature.sources)
    ]


@dataclasses.dataclass(eq=False)
class Swapper:
    """Asks any model for each group's predictions anew."""

    subject: Subject
    matrix: Matrix
    donors: Ints  # (repeats, rows)
    groups: Sequence[Ints]
    seen: Array | None  # For each tree, a bit for each row that it must not predict.

    def __post_init__(self) -> None:
        """A group takes its features along. One with `shared_features` must be the only group."""
        schema = self.subject.schema
        self._shared = [pair for group in self.groups for pair in shared_features(schema, group)]
        shared_columns = [column for _, own in self._shared for column in own]
        self.groups = [np.array(schema.with_features_of(g) + shared_columns) for g in self.groups]

    def _donated(self, rows: slice, donor_rows: Ints) -> Floats:
        """The cells that these rows get from their donors, which are given row after row."""
        cells = take_rows(self.matrix, donor_rows)
        for feature, own in self._shared:
            kept = take_rows(self.matrix, rows).repeat(len(cells) // (rows.stop - rows.start), 0)
            sources = [(cells if i in self.groups[0] else kept)[:, i] for i in feature.sources]
            cells[:, own] = feature.compute(sources, 1).T
        return cells

    def each_block(self, use: Callable[[slice, Floats, Floats], Result]) -> list[Result]:
        """Call `use(rows, own, swapped)` with (rows, outputs) and (rows, groups, donors, same)."""
        n_rows, size = self.matrix.shape[0], self._block_rows()
        blocks = [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]
        # Other libraries' estimators may not be safe to call from two threads.
        n_threads = thread_count(self.subject.n_jobs) if self.subject.has_trees else 1
        return run_tasks(
            lambda i, _: use(blocks[i], *self._predict(blocks[i])), len(blocks), n_threads
        )

    def _block_rows(self) -> int:
        return 8 * max(
            1, min(MOST_BLOCK_ROWS, _BLOCK_CELLS // (len(self.donors) * self.matrix.shape[1])) // 8
        )

    def _seen_bits(self, rows: slice) -> Array:
        bits = np.zeros((self.subject.ensemble.n_trees, self._block_rows() // 8), np.uint8)
        if self.seen is not None:
            known = self.seen[:, rows.start // 8 :][:, : bits.shape[1]]
            bits[:, : known.shape[1]] = known
        return bits

    def _counts(self, rows: slice) -> Array:
        return np.unpackbits(~self._seen_bits(rows), 1, rows.stop - rows.start, "little")

    def _predict(self, rows: slice) -> tuple[Floats, Floats]:
        def predict(cells: Floats, copies: int) -> Floats:
            if self.seen is None:
                return self.subject.predict(cells)
            return out_of_bag_medians(
                self.subject.ensemble, cells, self._counts(rows).repeat(copies, axis=1)
            )

        cells, n_donors = take_rows(self.matrix, rows), len(self.donors)
        own, donated = predict(cells, 1), self._donated(rows, self.donors[:, rows].T.ravel())
        cells = cells.repeat(n_donors, axis=0)
        swapped = np.empty((len(own), len(self.groups), n_donors, own.shape[1]))
        for index, columns in enumerate(self.groups):
            kept, cells[:, columns] = cells[:, columns], donated[:, columns]
            swapped[:, index] = predict(cells, n_donors).reshape(len(own), n_donors, -1)
            cells[:, columns] = kept
        return own, swapped


@dataclasses.dataclass(eq=False)
class Rewalker(Swapper):
    """Walks again only what a swap changes. For sums of trees with no derived column or offset."""

    def __post_init__(self) -> None:
        super().__post_init__()
        trees, n_columns = self.subject.ensemble.trees, self.matrix.shape[1]
        is_used = np.bincount(trees.column, minlength=n_columns) > 0
        is_used |= bool(self._shared)  # Their sources are found by their numbers in the table.
        self.matrix = self.matrix if is_used.all() else self.matrix[:, is_used]
        group_of = np.full(n_columns, len(self.groups), np.int64)
        for number, columns in enumerate(self.groups):
            group_of[columns] = number
        self._nodes = np.empty((len(trees.column), rewalk.NODE_SIZE), np.int32)
        rewalk.pack_nodes(trees, np.cumsum(is_used, dtype=np.int64) - 1, group_of, self._nodes)
        if trees.values.shape[1] == 1:
            self._values, self._entries = self.subject.ensemble.added_values, NO_ENTRIES
        else:
            self._values, self._entries = np.zeros((0, 1)), self.subject.ensemble.added_entries

    def _block_rows(self) -> int:
        return rewalk.BLOCK_ROWS

    def _predict(self, rows: slice) -> tuple[Floats, Floats]:
        ensemble, own_cells = self.subject.ensemble, take_rows(self.matrix, rows)
        trees, (n_rows, n_cells), n_groups = ensemble.trees, own_cells.shape, len(self.groups)
        seen, changes = self._seen_bits(rows), []
        for first in range(0, len(self.donors), rewalk.LANES - 1):
            donors = self.donors[first : first + rewalk.LANES - 1, rows]
            cells = reserve(own_cells.size * (rewalk.LANES + 1), np.float64)
            lanes = cells[: own_cells.size * rewalk.LANES].reshape(n_rows, n_cells, rewalk.LANES)
            lanes[..., 0], cells[lanes.size :] = own_cells, own_cells.ravel()
            for lane, donor_rows in enumerate(donors, 1):
                lanes[..., lane] = self._donated(rows, donor_rows)
            own = np.zeros((n_rows, ensemble.n_outputs))
            changes.append(np.zeros((n_rows, n_groups, len(donors), ensemble.n_outputs)))
            block = rewalk.SwappedRows(
                cells, n_cells, n_rows, len(donors), n_groups, seen, own, changes[-1]
            )
            is_plain = len(trees.set_start) == 1 and not np.isnan(cells).any()
            scratch = rewalk.scratch_for(n_groups, len(donors))
            rewalk.rewalk(trees, self._nodes, self._values, self._entries, block, scratch, is_plain)
        swapped = np.concatenate(changes, axis=2) if changes[1:] else changes[0]
        swapped += own[:, None, None]
        total = (trees.weight[:, None] * self._counts(rows)).sum(axis=0)[:, None]
        own = predictions_of(self.subject, own, total)
        return own, predictions_of(self.subject, swapped, total[:, None, None])


def swapper_type(subject: Subject) -> type[Swapper]:
    if not subject.is_additive or subject.ensemble.derived or subject.ensemble.has_offsets:
        return Swapper
    return Rewalker
