"""Estimates what each way of evaluating an ensemble's trees would cost, in CPU cycles.

All the ways give the same bits, so a wrong estimate costs only time.
"""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from quickwood.model.trees import Trees
from quickwood.predict import blend, crowns, row_masks, sieve, small_crowns
from quickwood.predict.keyed_nodes import split_shares
from quickwood.runtime.arrays import Bools

Name = Literal["walk", "blend", "small_crowns", "crowns", "crowns_and_walk", "sieve", "zero_paths"]

_LAYOUT, _LAYOUT_A_SPLIT = 2_000_000, 300
_BLENDED_VALUES = 1 << 25  # The blender keeps its own copy.
# For each row: a step of the walker, and one split or one code of a set in a crown.
_STEP, _CROWN_SPLIT, _CROWN_CODE = 6, 0.03, 0.008
_ZERO_STEP, _TURNS = 2, 600  # Along a path of zeros; and all of a tree's turns off them.
_DEEP = 1.5  # Steps below a crown miss the cache more often than the average step.
_MOST_SIFTED_COLUMNS = 32  # The keys of more leave the cache, which makes the sieve slow.
# With more, the exits or the sums of one block of rows would take over 8 MB.
_MOST_CROWNED_TREES, _MOST_CROWNED_OUTPUTS = 4096, 512


@dataclasses.dataclass
class Method:
    """A way of evaluating trees, whose layout is made once the time that it saves pays for it."""

    name: Name
    row_cost: float
    block_cost: float = 0.0  # For every `block_rows`, or part of them.
    block_rows: int = 1
    unpaid: float = 0.0  # Of the layout.
    entry_cost: float = 0.0  # For each stored value of a sparse table.

    def cost(self, n_rows: int) -> float:
        """Of so many rows on one thread."""
        return n_rows * self.row_cost - (-n_rows // self.block_rows) * self.block_cost


class Methods(NamedTuple):
    n_steps: float  # The nodes that a typical row meets in all the trees.
    walk: Method
    for_dense: list[Method]
    for_sparse: list[Method]
    in_crown: Bools  # The splits that "crowns_and_walk" does not walk.

    def choose(
        self, n_rows: int, n_threads: int, is_dense: bool, must_label: bool, n_entries: int = 0
    ) -> Method:
        """The quickest method whose layout is paid for. Only walkers can label leaves.

        What a quicker one would have saved goes toward its layout.
        """
        share = n_rows // n_threads
        best, least = self.walk, share * self.walk.row_cost
        for method in self.for_dense if is_dense else self.for_sparse:
            if (
                method.block_cost >= least
                or n_rows == 1
                or (must_label and method.name != "crowns_and_walk")
            ):
                continue
            if (cost := method.cost(share) + method.entry_cost * n_entries / n_threads) < least:
                method.unpaid -= (least - cost) * n_threads
                if method.unpaid < 0:
                    best, least = method, cost
        return best


def _by_masks(name: Name, row_cost: float, n_splits: int, split_cost: float) -> Method:
    block_cost = row_masks.ROWS * n_splits * split_cost
    return Method(name, row_cost, block_cost, row_masks.ROWS, _LAYOUT + _LAYOUT_A_SPLIT * n_splits)


def list_methods(trees: Trees, n_columns: int, n_outputs: int, width: int) -> Methods:
    """The methods that suit the trees, whose leaves add `width` values each."""
    sizes, shares = np.diff(trees.split_start), split_shares(trees)
    n_trees, n_splits, n_codes = len(sizes), len(shares), len(trees.set_codes)
    n_steps, n_used = float(shares.sum()) + n_trees, min(n_columns, n_splits)
    adding = 2 * n_trees * (0 if trees.is_sparse else -(-width // 4) * (width > 1)) + 4 * n_outputs
    step = _STEP * (1 + min(n_codes / max(n_splits, 1), 7) / 7)  # Sets take more loads.
    keying = 4 * min(n_used, 3 * n_steps)
    walk = Method("walk", step * n_steps + keying + adding)
    for_dense, for_sparse = [], []

    is_small = sizes.max(initial=0) < blend.MAX_LEAVES and width in (1, n_outputs)
    if is_small and len(trees.leaf_value) * width <= _BLENDED_VALUES:
        row_cost, block_cost = 1.5 * n_trees + adding, blend.LANES * (n_splits + n_codes / 2) / 12
        blending = Method(
            "blend", row_cost, block_cost, blend.LANES, _LAYOUT + _LAYOUT_A_SPLIT * n_splits
        )
        for_dense.append(dataclasses.replace(blending, row_cost=row_cost + 10 * n_used))
        if len(trees.set_start) == 1:
            for_sparse.append(blending)

    # Only a sparse table grows trees so deep that this is quicker, and their paths are its zeros.
    row_cost = _ZERO_STEP * n_steps + _TURNS * n_trees + adding
    layout = _LAYOUT + 50 * n_splits
    for_sparse.append(Method("zero_paths", row_cost, unpaid=layout, entry_cost=8 * n_trees))

    split_cost = _CROWN_SPLIT + _CROWN_CODE * n_codes / max(n_splits, 1)
    masking = 25 * n_used + 2 * n_trees + adding
    if sizes.max(initial=0) <= crowns.MAX_SPLITS and n_outputs <= _MOST_CROWNED_OUTPUTS:
        if sizes.max(initial=0) < small_crowns.MAX_LEAVES and width == 1 and not trees.is_sparse:
            row_cost = 8 * n_used + n_trees + adding
            for_dense.append(_by_masks("small_crowns", row_cost, n_splits, 0.7 * split_cost))
        else:
            for_dense.append(_by_masks("crowns", masking, n_splits, split_cost))

    in_crown = shares > split_cost / (_DEEP * step)
    splits = np.flatnonzero(in_crown)
    largest = np.diff(np.searchsorted(splits, trees.split_start)).max(initial=0)
    if largest <= crowns.MAX_SPLITS and n_trees <= _MOST_CROWNED_TREES:
        walking = _DEEP * step * (n_steps + n_trees - float(shares[splits].sum())) + keying
        for_dense.append(_by_masks("crowns_and_walk", masking + walking, len(splits), split_cost))

    if n_codes > 2 * n_splits and n_used <= _MOST_SIFTED_COLUMNS:
        row_cost, block_cost = (
            3 * (n_steps + n_trees) + keying + adding,
            120 * n_splits + 20 * n_codes,
        )
        for_dense.append(Method("sieve", row_cost, block_cost, sieve.ROWS))
    return Methods(n_steps, walk, for_dense, for_sparse, in_crown)
