"""Grows survival trees, one to a thread, and joins them."""

from collections.abc import Callable

import numpy as np

from quickwood.data.outcomes import EVENT, TIME
from quickwood.data.ranks import rank_table
from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.survival.growth import N_COUNTS, PENDING, grow_tree
from quickwood.grow.survival.search import CELLS_A_ROW, GROUP, SEARCH, Work
from quickwood.model.leaf_curves import LeafCurves
from quickwood.model.trees import FIELD_TYPES, SPLIT_FIELDS, Trees, join_trees
from quickwood.runtime.arrays import Array, Floats, binary_scale, reserve
from quickwood.runtime.threads import run_tasks


class _Grower:
    """Holds scratch memory, so each thread needs its own."""

    def __init__(self, work: Work, by_time: Array) -> None:
        self._work, self._by_time = work, by_time
        n_leaves = len(by_time) // work.min_leaf_rows + 1
        self._pending = reserve(n_leaves + 1, PENDING)
        room: dict[str, Array] = {
            name: np.zeros(2 * n_leaves, dtype) for name, dtype in FIELD_TYPES.items()
        }
        self._room = Trees(**room)
        n_steps = int(work.events.sum())
        self._curves = LeafCurves(
            np.empty(n_leaves, np.int32), np.empty(n_steps, np.int32), np.empty(n_steps, np.float32)
        )

    def grow(self, weights: Floats, seed: int) -> tuple[Trees, LeafCurves]:
        """One tree on the rows that have weight."""
        scale, counts, curves = (
            binary_scale(weights.max()),
            np.zeros(N_COUNTS, np.int64),
            self._curves,
        )
        np.divide(weights, scale, out=self._work.weights)  # So that no square overflows.
        while not grow_tree(
            self._work, self._by_time, seed, self._pending, self._room, curves, counts
        ):
            n_codes = 2 * len(self._room.set_codes) + len(self._work.levels)
            self._room = self._room._replace(set_codes=np.empty(n_codes, np.int32))
        n_splits, n_sets, n_steps = counts.tolist()
        sizes = {
            **dict.fromkeys(SPLIT_FIELDS, n_splits),
            **dict.fromkeys(["leaf_value", "leaf_weight", "leaf_rows", "values"], n_splits + 1),
            **dict.fromkeys(["weight", "output", "round", "seed"], 1),
            "split_start": 2,
            "children": 2 * n_splits,
            "set_start": n_sets + 1,
            "set_codes": self._room.set_start[n_sets],
        }
        tree = Trees(*(a[: sizes.get(name, 0)].copy() for name, a in self._room._asdict().items()))
        tree.split_start[1], tree.weight[0], tree.seed[0] = n_splits, 1, seed
        tree.leaf_weight[:] *= scale
        tree.gain[:] *= scale
        used = zip(curves, (n_splits + 1, n_steps, n_steps), strict=True)
        return tree._replace(values=tree.values[:, None]), LeafCurves(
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
        return _Grower(work, by_time)

    growers = [new_grower() for _ in range(min(n_threads, len(seeds)))]

    def grow(index: int, worker: int) -> tuple[Trees, LeafCurves]:
        grown = growers[worker].grow(bags.counts(seeds[index]) * draw_weights, seeds[index])
        advance()
        return grown

    trees, curves = zip(*run_tasks(grow, len(seeds), len(growers)), strict=True)
    joined = join_trees(trees)._replace(round=np.arange(len(seeds), dtype=np.int32))
    return joined, LeafCurves(*map(np.concatenate, zip(*curves, strict=True))), event_times
