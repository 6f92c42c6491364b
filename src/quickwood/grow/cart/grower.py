"""Grows trees on one table, one after another."""

from collections.abc import Callable, Sequence

import numpy as np

from quickwood.data.ranks import RankTable
from quickwood.data.splittable import places_among
from quickwood.grow.cart.allocation import allocate
from quickwood.grow.cart.growth import DONE, NO_ROWS, grow_for_a_while
from quickwood.grow.cart.packed.growth import grow_packed
from quickwood.grow.cart.packed.scratch import allocate_packed, suits_packed
from quickwood.grow.cart.packing import (
    N_COUNTS,
    label_rows,
    list_nodes,
    make_shelf,
    shelve_tree,
    shelved_trees,
)
from quickwood.grow.cart.pruning import weakest_links
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.cart.workspace import LEAF
from quickwood.model.trees import Trees
from quickwood.runtime.arrays import Array, Floats, Ints, for_kernel

__all__ = ["TreeGrower", "TreeRules"]


class TreeGrower:
    """Holds scratch memory, so each thread needs its own.

    `targets` is (rows, targets) of numbers, or of class codes if `output_sizes` counts classes.
    If `table` has only the `kept` columns of a wider one, bags and trees number them as that does.
    """

    def __init__(
        self,
        table: RankTable,
        targets: Array,
        output_sizes: tuple[int, ...],
        rules: TreeRules,
        kept: Ints | None = None,
    ) -> None:
        targets = for_kernel(np.reshape(targets, (table.n_rows, -1)), np.float64)
        self._rules, self._kept = rules, kept
        self._work = allocate(table, targets, output_sizes, rules)
        self._packed = allocate_packed(self._work) if suits_packed(self._work, rules) else None
        self._all_columns = self._work.columns.copy()
        self._no_shelf = make_shelf(self._work, np.zeros(N_COUNTS, np.int64), rules)
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True

    def _grow_some(self, weights: Floats, seed: int, is_new: bool) -> int:
        if self._packed is None:
            return grow_for_a_while(self._work, weights, seed, is_new)
        return grow_packed(self._work, self._packed, weights, seed, is_new)

    def _grow_nodes(self, weights: Floats, seed: int, columns: Ints | None) -> None:
        if columns is not None and self._kept is not None:
            columns = places_among(self._kept, columns)
        work, order = self._work, self._all_columns if columns is None else columns
        if len(order) != len(work.columns):
            work = self._work = work._replace(columns=np.empty(len(order), np.int32))
        work.columns[:], is_new = order, True
        while (status := self._grow_some(weights, int(seed), is_new)) != DONE:
            if status == NO_ROWS:
                raise ValueError("Sample weights must contain at least one non-zero number.")
            if self._is_cancelled:
                raise InterruptedError("The fit was cancelled")
            needed, is_new = work.set_start[work.state["n_sets"][0]] + len(work.level_sums), False
            if needed > len(work.set_codes):
                work = self._work = work._replace(set_codes=np.resize(work.set_codes, 2 * needed))

    def _nodes_and_alpha_unit(self) -> tuple[Array, float]:
        nodes = self._work.nodes[: self._work.state["n_nodes"][0]]
        return nodes, self._work.settings.impurity_scale / nodes["weight"][0]

    def grow_many(
        self, seeds: Sequence[int], bag: Callable[[int], tuple[Floats, Ints | None]]
    ) -> list[Trees]:
        """A tree for each seed, in one or more parts. `bag(seed)` gives its weights, and its
        distinct columns or None for all."""
        parts, shelf = [], self._no_shelf
        for number, seed in enumerate(seeds):
            weights, columns = bag(seed)
            flags = weights.flags
            if weights.dtype != np.float64 or not (flags.c_contiguous and flags.writeable):
                weights = for_kernel(weights, np.float64)
            self._grow_nodes(weights, seed, columns)
            if self._rules.ccp_alpha > 0:
                nodes, unit = self._nodes_and_alpha_unit()
                links, _, prices = weakest_links(nodes)
                nodes["left"][links[prices * unit <= self._rules.ccp_alpha]] = LEAF
            if self._packed is None:
                list_nodes(self._work)
            while not shelve_tree(self._work, weights, shelf):
                parts += [shelved_trees(shelf)] if number else []
                n_to_come = len(seeds) - number
                room = shelf.needed * (n_to_come + n_to_come // 4)
                shelf = make_shelf(self._work, room, self._rules)
        parts.append(shelved_trees(shelf))
        if self._kept is None:
            return parts
        return [part._replace(column=self._kept[part.column]) for part in parts]

    def grow(self, weights: Floats, seed: int) -> Trees:
        """One tree on the rows that have weight."""
        self._packed = None  # Only the general grower keeps what `row_leaves` needs.
        return self.grow_many([seed], lambda _: (weights, None))[0]

    def pruning_path(self, weights: Floats, seed: int) -> tuple[Floats, Floats]:
        """Each `ccp_alpha` at which the tree shrinks, and the total impurity of its leaves then."""
        if self._rules.multiway:
            raise ValueError("Trees with categorical_split='multiway' cannot be pruned")
        self._packed = None
        self._grow_nodes(for_kernel(weights, np.float64), seed, None)
        nodes, unit = self._nodes_and_alpha_unit()
        _, added, prices = weakest_links(nodes)
        costs = np.cumsum([nodes["cost"][nodes["left"] == LEAF].sum(), *added])
        return np.array([0, *prices]) * unit, costs * unit

    def row_leaves(self) -> Ints:
        """Each row's leaf in the tree just grown, or -1."""
        leaves = np.full(self._work.table.n_rows, -1, np.int32)
        label_rows(self._work, leaves)
        return leaves
