"""Grows survival trees, one to a thread, and joins them."""

from collections.abc import Callable

import numpy as np

from quickwood.data.outcomes import EVENT, TIME
from quickwood.data.ranks import rank_table
from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.survival.growth import N_COUNTS, PENDING, grow_trees
from quickwood.grow.survival.search import CELLS_A_ROW, GROUP, SEARCH, Work
from quickwood.model.leaf_curves import LeafCurves
from quickwood.model.trees import FIELD_TYPES, SPLIT_FIELDS, Trees, join_trees
from quickwood.runtime.arrays import Array, Floats, Int64s, binary_scale, reserve
from quickwood.runtime.threads import run_tasks

_ROWS_A_CALL = 12_000  # A small table's trees are grown several at a time, to spare Python's share.


class _Grower:
    """Holds scratch memory for so many trees, so each thread needs its own."""

    def __init__(self, work: Work, by_time: Array, n_trees: int) -> None:
        self._work, self._by_time = work, by_time
        n_leaves = len(by_time) // work.min_leaf_rows + 1
        self._pending = reserve(n_leaves + 1, PENDING)
        n_leaves, n_steps = n_trees * n_leaves, n_trees * int(work.events.sum())
        room = {name: reserve(2 * n_leaves, dtype) for name, dtype in FIELD_TYPES.items()}
        self._room = Trees(**room)
        self._curves = LeafCurves(
            np.empty(n_leaves, np.int32), np.empty(n_steps, np.int32), np.empty(n_steps, np.float32)
        )

    def grow(self, weights: Floats, seeds: Int64s) -> tuple[Trees, LeafCurves]:
        """A tree for each seed and row of `weights`, which it overwrites."""
        scales = np.array([binary_scale(top) for top in weights.max(axis=1).tolist()])
        weights /= scales[:, None]  # So that no square overflows.
        counts, curves = np.zeros(N_COUNTS, np.int64), self._curves
        while not grow_trees(
            self._work, self._by_time, seeds, weights, self._pending, self._room, curves, counts
        ):
            n_codes = 2 * len(self._room.set_codes) + len(self._work.levels)
            self._room = self._room._replace(set_codes=np.empty(n_codes, np.int32))
        n_splits, n_leaves, n_sets, n_steps = counts.tolist()
        sizes = {
            **dict.fromkeys(SPLIT_FIELDS, n_splits),
            **dict.fromkeys(["leaf_value", "leaf_weight", "leaf_rows", "values"], n_leaves),
            **dict.fromkeys(["weight", "output", "round", "seed"], len(seeds)),
            "split_start": len(seeds) + 1,
            "children": 2 * n_splits,
            "set_start": n_sets + 1,
            "set_codes": self._room.set_start[n_sets],
        }
        own = Trees(*(a[: sizes.get(name, 0)].copy() for name, a in self._room._asdict().items()))
        own.leaf_weight[:] *= scales.repeat(np.diff(own.split_start) + 1)
        own.gain[:] *= scales.repeat(np.diff(own.split_start))
        used = zip(curves, (n_leaves, n_steps, n_steps), strict=True)
        return own._replace(values=own.values[:, None]), LeafCurves(
            *(a[:n].copy() for a, n in used)
        )


def grow_survival_forest(
    table: TrainingTable,
    rules: TreeRules,
    bags: Bags,
    seeds: list[int],
    *,
    n_threads: int,
    advance: Callable[[], None],
) -> tuple[Trees, LeafCurves, Floats]:
    """A tree for each seed, the curves in their leaves, and the distinct times of the events.

    A leaf's value is its risk: one less its curve, averaged over the times of all the events.
    """
    (n_rows, n_columns), n_levels = table.matrix.shape, table.schema.n_levels
    events, times = table.targets[:, EVENT].astype(np.uint8), table.targets[:, TIME]
    event_times = np.unique(times[events > 0])
    moments = np.searchsorted(event_times, times, "right").astype(np.int32)
    by_time = np.argsort(moments, kind="stable").astype(np.int32)
    event_weights = events * table.weights
    later = np.bincount(moments, event_weights / event_weights.max())[::-1].cumsum()[::-1]
    later_share, n_keys = later / later[0], int(n_levels.max()) + 1
    ranks, draw_weights = (
        rank_table(table.matrix, n_levels, n_threads),
        bags.draw_weights(table.weights),
    )

    def new_grower() -> _Grower:
        work = Work(
            ranks,
            events,
            moments,
            later_share,
            max_depth=rules.max_depth or n_rows,
            min_rows_to_split=max(rules.min_samples_split, 2 * rules.min_samples_leaf),
            min_leaf_rows=rules.min_samples_leaf,
            max_features=rules.max_features or n_columns,
            search=np.zeros(1, SEARCH),
            weights=np.empty(n_rows),
            rows=np.empty(n_rows, np.int32),
            columns=np.empty(n_columns, np.int32),
            excess=np.empty(n_rows),
            expected=np.empty(n_rows),
            items=np.empty(n_rows, np.int64),
            spare=np.empty(n_rows, np.int64),
            groups=reserve(CELLS_A_ROW * n_rows, GROUP),
            levels=np.empty(n_keys, np.int32),
            is_left_level=np.zeros(n_keys, np.uint8),
        )
        return _Grower(work, by_time, at_once)

    at_once = max(1, min(_ROWS_A_CALL // n_rows, len(seeds) // (2 * n_threads)))
    batches = [seeds[first : first + at_once] for first in range(0, len(seeds), at_once)]
    growers = [new_grower() for _ in range(min(n_threads, len(batches)))]

    def grow(index: int, worker: int) -> tuple[Trees, LeafCurves]:
        own = batches[index]
        weights = np.array([bags.counts(seed) for seed in own]) * draw_weights
        grown = growers[worker].grow(weights, np.array(own, np.int64))
        for _ in own:
            advance()
        return grown

    trees, curves = zip(*run_tasks(grow, len(batches), len(growers)), strict=True)
    joined = join_trees(trees)._replace(round=np.arange(len(seeds), dtype=np.int32))
    return joined, LeafCurves(*map(np.concatenate, zip(*curves, strict=True))), event_times
