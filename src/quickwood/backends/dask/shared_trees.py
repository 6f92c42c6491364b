"""The trees of `grow/boost/shared.py`, whose leaves move every class, on rows in blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quickwood.grow.boost import shared
from quickwood.grow.boost.batched import BatchedBooster, Grown
from quickwood.grow.boost.blocks import BinnedBlock, BlockRows, sums_by_side
from quickwood.grow.boost.record import LEAF, Notes
from quickwood.grow.boost.shared import Classes
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.runtime.arrays import Array, Floats, Ints, binary_scale


def take_steps(classes: Classes, steps: Floats, key: int) -> None:
    """End a round. Each row's `half_scores` is its row of `steps`, which is (leaves, classes)."""
    padded = np.pad(steps, [(0, 0), (0, classes.width - classes.n_classes)])
    shared.move_rows(classes, 0, len(classes.labels), shared.next_factors(classes, padded, key))


class SharedRows(BlockRows):
    """The `blocks` have the problems of the two halves of their `classes`."""

    def __init__(
        self, blocks: Sequence[BinnedBlock], classes: Sequence[Classes], rules: Rules,
        n_threads: int,
        release: Callable[[int], None],
    ) -> None:  # fmt: skip
        super().__init__(blocks, shared.numbering_rules(rules), n_threads, release)
        self._classes = dict(zip(map(id, blocks), classes, strict=True))

    def _for_classes(self, work: Callable[[Classes], Any]) -> list[Any]:
        return self._for_each(lambda block, _: work(self._classes[id(block)]))

    def add_tree(self, grown: Grown) -> None:
        self._for_classes(lambda classes: classes.half_scores.fill(0))
        super().add_tree(grown)

    def sum_leaves(self, n_leaves: int, quantum: float) -> Ints:
        """Each leaf's sums, in whole quanta, so that they do not depend on where the blocks are."""

        def rounded(classes: Classes) -> Ints:
            sums = shared.leaf_sums(classes, n_leaves, 0, len(classes.labels))
            return np.rint(sums / quantum).astype(np.int64)

        return np.sum(self._for_classes(rounded), axis=0)

    def take_steps(self, steps: Floats, key: int) -> None:
        self._for_classes(lambda classes: take_steps(classes, steps, key))

    def losses(self) -> Floats:
        parts = self._for_each(
            lambda block, _: sums_by_side(block.loss_rows, self._classes[id(block)].losses)
        )
        return np.apply_along_axis(math.fsum, 0, parts)


class SharedLeader(BatchedBooster):
    """Grows trees that all classes share.

    `rows` passes calls on to `SharedRows`. `weight` is no less than the table's total.
    """

    def __init__(
        self, rows: Any, columns: Array, halves: LossRows, rules: Rules, n_classes: int,
        weight: float,
    ) -> None:  # fmt: skip
        super().__init__(rows, columns, halves, shared.numbering_rules(rules))
        self._all_rows, self._rules, self._n_classes = rows, rules, n_classes
        self._quantum = binary_scale(weight) * 2.0**-60

    def _refit_leaves(self) -> None:
        tree, leaves = self._planner.tree, self._leaves()
        in_quanta = tree.progress[0]["hessian_quantum"] / tree.progress[0]["gradient_quantum"]
        tree.nodes["value"][leaves] = np.arange(len(leaves)) * in_quanta

    def add_round(self, keys: list[int]) -> list[Notes]:
        if not keys:
            return super().add_round(keys)
        (notes,) = super().add_round(keys)
        numbers = notes.leaves.view(LEAF)["value"].astype(np.intp)
        (sums,) = self._all_rows.ask("sum_leaves", len(numbers), self._quantum)
        steps = shared.leaf_steps(self._rules, sums * self._quantum)[:, : self._n_classes]
        self._all_rows.tell("take_steps", steps, *keys)
        return [notes._replace(vectors=steps[numbers])]
