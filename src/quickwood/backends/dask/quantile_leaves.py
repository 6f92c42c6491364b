"""Gives each leaf the exact quantile of its residuals, though they stay with the workers.

Residuals are read as integers of the same order. A quantile's bytes are found one an exchange, the
highest first, from the weight of each next byte among the residuals that match it so far.
"""

from typing import Any

import numpy as np

from quickwood.grow.boost.batched import BatchedBooster, Grown
from quickwood.grow.boost.blocks import BinnedBlock, BlockRows
from quickwood.grow.boost.leaf_quantiles import (
    LeafQuantiles,
    make_leaf_quantiles,
    take_quantiles,
    weight_needed,
)
from quickwood.grow.boost.state import LossRows, Rules, Tree
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.jit import kernel

_SIGN = np.uint64(1 << 63)
_SHIFTS = range(56, -8, -8)


def _ordered_bits(values: Floats) -> Array:
    bits = values.view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _from_ordered_bits(bits: Array) -> Floats:
    return np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float64)


@kernel
def _take_quantiles(quantiles: LeafQuantiles, tree: Tree) -> None:
    take_quantiles(quantiles, tree, 0)


class QuantileRows(BlockRows):
    # Of each block's rows that are still in question: the leaves, residuals and weights.
    _candidates: list[tuple[Ints, Array, Ints]]

    def gather_residuals(self, grown: Grown) -> None:
        """Keep the sampled rows' residuals by leaf. A node's value is the number of its leaf."""
        ends = np.flatnonzero(~grown.nodes["is_chosen"])
        buffers, leaves = grown.nodes["buffer"][ends], grown.nodes["value"][ends].astype(np.int64)

        def gather(block: BinnedBlock, _: int) -> tuple[Ints, Array, Ints]:
            loss_rows, (starts, stops) = block.loss_rows, block.rows.ranges[0, ends].T
            # Together the nodes' ranges cover the first places of the buffers.
            order = np.argsort(starts, kind="stable")
            node = np.repeat(order, (stops - starts)[order])
            rows = block.rows.order.reshape(2, -1)[buffers[node], np.arange(len(node))]
            weights = loss_rows.row_weights()[rows] / (loss_rows.weight_quantum or 1)
            residuals = loss_rows.targets[rows] - loss_rows.scores[0, rows]
            return leaves[node], _ordered_bits(residuals), np.rint(weights).astype(np.int64)

        self._candidates = self._for_each(gather)

    def weigh_bytes(self, known: Array, shift: int) -> Ints:
        """The weight of each value of the residuals' byte at `shift`, as (leaves, 256).

        Only residuals count whose higher bits are those `known` of their leaf's quantile.
        """
        totals = np.zeros(len(known) * 256, np.int64)
        for index, (leaves, bits, weights) in enumerate(self._candidates):
            if len(matching := np.flatnonzero((bits ^ known[leaves]) >> shift < 256)) < len(bits):
                leaves, bits, weights = leaves[matching], bits[matching], weights[matching]
                self._candidates[index] = leaves, bits, weights
            np.add.at(totals, leaves * 256 + (bits >> shift & 255).view(np.int64), weights)
        return totals.reshape(-1, 256)


class QuantileLeader(BatchedBooster):
    """Grows trees whose leaves are quantiles. `rows` passes calls on to `QuantileRows`."""

    def __init__(
        self, rows: Any, columns: Array, loss_rows: LossRows, rules: Rules, level: float
    ) -> None:
        super().__init__(rows, columns, loss_rows, rules)
        self._all_rows, self._level = rows, level
        no_rows = loss_rows._replace(targets=np.zeros(0))
        self._quantiles = make_leaf_quantiles([level], no_rows, len(self._planner.tree.nodes))

    def _needed(self, totals: Ints) -> Ints:
        if self._loss_rows.weight_quantum:
            return np.array([weight_needed(total, self._level) for total in totals.tolist()])
        return np.maximum(np.ceil(self._level * totals), 1).astype(np.int64)

    def _refit_leaves(self) -> None:
        tree = self._planner.tree
        leaves = self._leaves()
        tree.nodes["value"][leaves] = np.arange(len(leaves))
        self._all_rows.tell("gather_residuals", self._grown())
        known, needed = np.zeros(len(leaves), np.uint64), None
        for shift in _SHIFTS:
            (weights,) = self._all_rows.ask("weigh_bytes", known, shift)
            needed = self._needed(weights.sum(axis=1)) if needed is None else needed
            is_below = np.cumsum(weights, axis=1) < needed[:, None]
            known |= is_below.sum(axis=1).astype(np.uint64) << shift
            needed = needed - weights.sum(axis=1, where=is_below)
        self._quantiles.found[leaves, 0] = _from_ordered_bits(known)
        _take_quantiles(self._quantiles, tree)
