"""Grows trees on one table, one after another."""

import math

import numpy as np

from quickwood.data.ranks import RankTable
from quickwood.grow.cart.allocation import allocate
from quickwood.grow.cart.growth import grow_for_a_while, plant
from quickwood.grow.cart.packing import Grown, class_shares, label_rows, pack_nodes, settle_rows
from quickwood.grow.cart.pruning import weakest_links
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.cart.workspace import LEAF
from quickwood.model.trees import LEAF_FIELDS, SPLIT_FIELDS, Trees
from quickwood.runtime.arrays import Array, Floats, Ints, binary_scale, for_kernel

__all__ = ["TreeGrower", "TreeRules"]


def _safe_scale(magnitude: float) -> float:
    """1, unless products of a few such numbers could overflow or vanish."""
    return 1.0 if 1e-30 < magnitude < 1e30 else binary_scale(magnitude)


class TreeGrower:
    """Holds scratch memory, so each thread needs its own.

    `targets` is (rows, targets) of numbers, or of class codes if `output_sizes` counts classes.
    """

    def __init__(
        self, table: RankTable, targets: Array, output_sizes: tuple[int, ...], rules: TreeRules
    ) -> None:
        targets = for_kernel(np.reshape(targets, (table.n_rows, -1)), np.float64)
        self._rules, self._n_classes = rules, sum(output_sizes)
        self._target_scale = _safe_scale(max(targets.max(), -targets.min()))
        if self._target_scale != 1:
            targets = targets / self._target_scale
        self._work = allocate(table, targets, output_sizes, rules)
        # From the kernels' units to impurity as scikit-learn has it.
        per_target = {"squared_error": self._target_scale, "entropy": 1 / math.log(2)}
        self._impurity_scale = (
            per_target.get(rules.criterion, 1.0) * self._target_scale / targets.shape[1]
        )
        self._weight_scale = 1.0
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True

    def _grow_nodes(self, weights: Floats, seed: int, columns: Ints | None) -> Array:
        work, rules = self._work, self._rules
        buffers = work.settings.targets, work.row_ids, work.items, work.position
        n_rows, total, largest = plant(weights, *buffers)
        if n_rows == 0:
            raise ValueError("Sample weights must contain at least one non-zero number.")
        self._weight_scale = _safe_scale(largest)
        if self._weight_scale != 1:
            n_rows, total, _ = plant(weights / self._weight_scale, *buffers)
        work.state[:] = 0
        state = work.state[0]
        state["seed"] = seed
        state["min_leaf_weight"] = max(rules.min_weight_fraction_leaf * total, math.ulp(0))
        if rules.min_impurity_decrease > 0:
            with np.errstate(divide="ignore"):
                state["min_gain"] = np.divide(
                    rules.min_impurity_decrease * total, self._impurity_scale
                )
        order = np.arange(len(work.table.columns)) if columns is None else np.unique(columns)
        work = work._replace(columns=order.astype(np.int32))
        while not grow_for_a_while(work, n_rows):
            if self._is_cancelled:
                raise InterruptedError("The fit was cancelled")
            needed = work.set_start[state["n_sets"]] + len(work.level_sums)
            if needed > len(work.set_codes):
                work = work._replace(set_codes=np.resize(work.set_codes, 2 * needed))
        self._work = work
        nodes = work.nodes[: state["n_nodes"]]
        settle_rows(nodes, work.row_ids)
        return nodes

    def grow(self, weights: Floats, seed: int, columns: Ints | None = None) -> Trees:
        """One tree on the rows that have weight, using only `columns` if they are given."""
        weights = for_kernel(weights, np.float64)
        nodes = self._grow_nodes(weights, int(seed), columns)
        if self._rules.ccp_alpha > 0:
            links, _, prices = weakest_links(nodes)
            alphas = prices * (self._impurity_scale / nodes["weight"][0])
            nodes["left"][links[alphas <= self._rules.ccp_alpha]] = LEAF
        return self._pack(nodes, weights, int(seed))

    def pruning_path(self, weights: Floats, seed: int) -> tuple[Floats, Floats]:
        """Each `ccp_alpha` at which the tree shrinks, and the total impurity of its leaves then."""
        if self._rules.multiway:
            raise ValueError("Trees with categorical_split='multiway' cannot be pruned")
        nodes = self._grow_nodes(for_kernel(weights, np.float64), int(seed), None)
        _, added, prices = weakest_links(nodes)
        scale = self._impurity_scale / nodes["weight"][0]
        costs = np.cumsum([nodes["cost"][nodes["left"] == LEAF].sum(), *added])
        return np.array([0, *prices]) * scale, costs * scale

    def row_leaves(self) -> Ints:
        """Each row's leaf in the tree just grown, or -1."""
        leaves = np.full(self._work.table.n_rows, -1, np.int32)
        label_rows(self._grown, len(self._grown.leaf_node), leaves)
        return leaves

    def _pack(self, nodes: Array, weights: Floats, seed: int) -> Trees:
        work, rules, size = self._work, self._rules, len(nodes) // 2 + 1
        settings, n_sets = work.settings, work.state["n_sets"][0]
        keeps_gain = rules.multiway or rules.monotonic is not None or work.medians is not None
        trees = Trees(
            np.zeros(2, np.int64), np.ones(1), np.zeros(1, np.int32), np.zeros(1, np.int32),
            np.array([seed], np.int64),
            column=np.empty(size, np.int32),
            threshold=np.empty(size),
            children=np.empty((size, 2), np.int32),
            flags=np.empty(size, np.uint8),
            gain=np.empty(size * keeps_gain),
            leaf_value=np.empty(size, np.int32),
            leaf_weight=np.empty(size),
            leaf_rows=np.empty(size, np.int32),
            leaf_impurity=np.empty(0 if self._n_classes else size),
            values=np.empty((0, 1)),
            set_start=work.set_start[: n_sets + 1].copy(),
            set_codes=work.set_codes[: work.set_start[n_sets]].copy(),
        )  # fmt: skip
        grown = Grown(nodes, work.row_ids, np.empty(size, np.int32), np.empty(size, np.int32))
        shares_values = settings.n_targets == 1 and rules.monotonic is None
        value_of_class = np.full(self._n_classes * shares_values, -1, np.int32)
        is_random, stack = rules.splitter == "random", np.empty(2 * size + 2, np.int32)
        n_splits, n_values = pack_nodes(
            grown, work.table.cells, is_random, settings.targets, value_of_class, stack, trees
        )
        self._grown = grown._replace(leaf_node=grown.leaf_node[: n_splits + 1])
        trees.split_start[1] = n_splits
        with np.errstate(over="ignore"):
            for array, scale in [
                (trees.gain[:n_splits], self._impurity_scale * self._weight_scale),
                (trees.leaf_impurity[: n_splits + 1], self._impurity_scale),
                (trees.leaf_weight[: n_splits + 1], self._weight_scale),
            ]:
                if scale != 1:
                    np.multiply(array, scale, out=array, where=array > 0)
        trees = trees._replace(values=self._values(grown.value_node[:n_values], weights))
        return trees._replace(
            **{name: getattr(trees, name)[:n_splits] for name in SPLIT_FIELDS},
            **{name: getattr(trees, name)[: n_splits + 1] for name in LEAF_FIELDS},
        )

    def _values(self, value_node: Ints, weights: Floats) -> Floats:
        work, settings = self._work, self._work.settings
        if self._rules.monotonic is not None:
            values = np.clip(work.node_values[value_node, 0], *work.bounds[value_node].T)[:, None]
            if self._n_classes:
                return np.hstack([1 - values, values])[:, : self._n_classes].copy()
            return values * self._target_scale
        if not self._n_classes:
            return work.node_values.take(value_node, axis=0) * self._target_scale
        shares = np.zeros((len(value_node), self._n_classes))
        class_shares(self._grown, weights, settings.targets, settings.class_start, shares)
        return shares
