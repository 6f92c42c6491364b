"""The flat arrays that hold the trees of every model."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from quickwood.runtime.arrays import (
    Array,
    Floats,
    Int32s,
    Int64s,
    Ints,
    UInt8s,
    for_kernel,
    reserve,
)
from quickwood.runtime.jit import inline

# Bits of `Trees.flags`.
MISSING_LEFT = 1
CATEGORICAL = 2
CHAINED = 4
MET_MISSING = 8  # Only while growing: the side for missing values was learned.


class Trees(NamedTuple):
    """Binary trees, with splits and leaves in separate arrays. Never changed once built.

    Tree `t` owns the splits from `split_start[t]` to `split_start[t + 1]`, in preorder, and one
    more leaf than that from `split_start[t] + t`, left to right. Children are counted within the
    tree: `c >= 0` is a split and `c < 0` is leaf `~c`. The root is split 0, or the only leaf.

    A numeric split sends `x <= threshold` left. A CATEGORICAL split's `threshold` is the number of
    a category set: the codes in the set go the opposite way to missing values, and all others go
    with them. A multiway node is a chain of category splits that each send their set left; every
    link but the first is CHAINED, and the last right child is the leaf for values with no branch,
    which may have no weight.

    Most classes are absent from a leaf when there are many. Such trees are sparse: `values` has its
    width but no rows, and the `entry_` arrays hold the rows' non-zero entries. `entries.py` reads
    either form.

    Every array is C-contiguous, writable and of the type in `FIELD_TYPES`.
    """

    split_start: Int64s
    # Per tree.
    weight: Floats  # Multiplies the tree's values, or its vote.
    output: Int32s  # The first output that the tree's values go to.
    round: Int32s  # Ascending; trees of one round are added together.
    seed: Int64s  # A forest's bag is regenerated from it.
    # Per split.
    column: Int32s
    threshold: Floats
    children: Int32s  # Shape (splits, 2).
    flags: UInt8s
    gain: Floats  # Fall in weight * impurity, or in loss. Empty if the leaves determine it.
    # Per leaf.
    leaf_value: Int32s  # A row of `values`, which leaves may share, across trees too.
    leaf_weight: Floats  # Total weight of its training rows.
    leaf_rows: Int32s
    leaf_impurity: Floats  # Empty for classes, whose values determine it, and for boosters.
    values: Floats  # Shape (any, width): class shares, targets, or one number.
    # Set `s` is `set_codes[set_start[s]:set_start[s + 1]]`, ascending.
    set_start: Int64s
    set_codes: Int32s
    # Empty unless the trees are sparse.
    entry_count: Int32s  # For each row of values.
    entry_output: Int32s  # Ascending within a row.
    entry_value: Floats

    @property
    def is_sparse(self) -> bool:
        return len(self.entry_count) > 0

    @property
    def n_value_rows(self) -> int:
        return len(self.values) + len(self.entry_count)


ENTRY_FIELDS = ("entry_count", "entry_output", "entry_value")
_TREE_FIELDS = ("weight", "output", "round", "seed")
SPLIT_FIELDS = ("column", "threshold", "children", "flags", "gain")
LEAF_FIELDS = ("leaf_value", "leaf_weight", "leaf_rows", "leaf_impurity")
FIELD_TYPES: dict[str, type] = {
    "split_start": np.int64,
    "weight": np.float64,
    "output": np.int32,
    "round": np.int32,
    "seed": np.int64,
    "column": np.int32,
    "threshold": np.float64,
    "children": np.int32,
    "flags": np.uint8,
    "gain": np.float64,
    "leaf_value": np.int32,
    "leaf_weight": np.float64,
    "leaf_rows": np.int32,
    "leaf_impurity": np.float64,
    "values": np.float64,
    "set_start": np.int64,
    "set_codes": np.int32,
    "entry_count": np.int32,
    "entry_output": np.int32,
    "entry_value": np.float64,
}


def make_trees(**fields: object) -> Trees:
    """Trees from lists or arrays of any type, copied only where the kernels need it."""
    fields = dict.fromkeys(ENTRY_FIELDS, ()) | fields
    return Trees(**{name: for_kernel(fields[name], dtype) for name, dtype in FIELD_TYPES.items()})


class SplitTests(NamedTuple):
    """The part of `Trees` that decides a split; fewer arrays make a kernel call cheaper."""

    column: Int32s
    threshold: Floats
    flags: UInt8s
    set_start: Int64s
    set_codes: Int32s


def split_tests(trees: Trees) -> SplitTests:
    return SplitTests(*(getattr(trees, name) for name in SplitTests._fields))


@inline
def root_of(trees: Trees, tree: int) -> int:
    return 0 if trees.split_start[tree + 1] > trees.split_start[tree] else -1


@inline
def goes_left(trees: Trees | SplitTests, split: int, value: float) -> bool:
    """The one rule for which way a value goes. `split` is counted across all trees."""
    missing_left: bool = trees.flags[split] & MISSING_LEFT != 0
    if value != value:
        return missing_left
    if trees.flags[split] & CATEGORICAL == 0:
        return value <= trees.threshold[split]
    category_set = np.int64(trees.threshold[split])
    low = trees.set_start[category_set]
    size = trees.set_start[category_set + 1] - low
    while size > 1:  # With no branch on the codes, which would be mispredicted.
        half = size >> 1
        low, size = low + half * (trees.set_codes[low + half] <= value), size - half
    return missing_left != (size > 0 and trees.set_codes[low] == value)


class TreeCollector:
    """Joins trees as they arrive. Room is set aside from the sizes so far, and untouched room
    costs nothing, so the trees are seldom held twice."""

    def __init__(self, n_expected: int = 0) -> None:
        self._n_expected, self._growth = n_expected, 1.0
        self._arrays: dict[str, Array] = {
            name: np.zeros(0, dtype) for name, dtype in FIELD_TYPES.items()
        }
        self._used = dict.fromkeys(FIELD_TYPES, 0)
        self._width = 1
        self._extend("split_start", np.zeros(1))
        self._extend("set_start", np.zeros(1))

    def _extend(self, name: str, new: Array) -> None:
        array, start = self._arrays[name], self._used[name]
        self._used[name] = end = start + new.size
        if end > len(array):
            n_expected = int(end * self._growth)
            self._arrays[name] = reserve(n_expected * 3 // 2, array.dtype, n_expected)
            self._arrays[name][:start], array = array[:start], self._arrays[name]
        array[start:end] = new.reshape(-1)

    def add(self, trees: Trees) -> None:
        used = self._used
        self._width = trees.values.shape[1]
        self._growth = max(self._n_expected / max(used["weight"] + len(trees.weight), 1), 1)
        threshold = trees.threshold
        if len(trees.set_start) > 1:
            is_set = trees.flags & CATEGORICAL != 0
            threshold = np.where(is_set, threshold + (used["set_start"] - 1), threshold)
        shifted = trees._replace(
            split_start=trees.split_start[1:] + used["column"],
            threshold=threshold,
            leaf_value=trees.leaf_value + used["values"] // self._width + used["entry_count"],
            set_start=trees.set_start[1:] + used["set_codes"],
        )
        for name, new in zip(Trees._fields, shifted, strict=True):
            self._extend(name, new)

    def finish(self) -> Trees:
        arrays = {name: array[: self._used[name]] for name, array in self._arrays.items()}
        return Trees(**arrays)._replace(
            children=arrays["children"].reshape(-1, 2),
            values=arrays["values"].reshape(-1, self._width),
        )


def join_trees(parts: Iterable[Trees]) -> Trees:
    """All the parts' trees, in order. The parts have one width and keep the same arrays empty."""
    parts = list(parts)
    collector = TreeCollector(sum(len(part.weight) for part in parts))
    for part in parts:
        collector.add(part)
    return collector.finish()


def runs(starts: Ints, sizes: Ints) -> Ints:
    """So many consecutive numbers from each start."""
    return np.repeat(starts + sizes - np.cumsum(sizes), sizes) + np.arange(sizes.sum())


def slice_trees(trees: Trees, start: int, stop: int) -> Trees:
    """Trees `start` to `stop`, with only the values and category sets that they use."""
    splits = slice(trees.split_start[start], trees.split_start[stop])
    leaves = slice(splits.start + start, splits.stop + stop)
    used_values, leaf_value = np.unique(trees.leaf_value[leaves], return_inverse=True)
    threshold = trees.threshold[splits].copy()
    is_set = trees.flags[splits] & CATEGORICAL != 0
    sets = threshold[is_set].astype(np.int64)
    threshold[is_set] = np.arange(len(sets))
    sizes = trees.set_start[sets + 1] - trees.set_start[sets]
    no_rows = used_values[:0]
    full_rows, sparse_rows = (no_rows, used_values) if trees.is_sparse else (used_values, no_rows)
    counts = trees.entry_count[sparse_rows]
    entries = runs(np.cumsum(trees.entry_count)[sparse_rows] - counts, counts)
    return make_trees(
        split_start=trees.split_start[start : stop + 1] - splits.start,
        **{name: getattr(trees, name)[start:stop] for name in _TREE_FIELDS},
        **{name: getattr(trees, name)[splits] for name in ("column", "children", "flags", "gain")},
        **{n: getattr(trees, n)[leaves] for n in ("leaf_weight", "leaf_rows", "leaf_impurity")},
        threshold=threshold,
        leaf_value=leaf_value,
        values=trees.values[full_rows],
        set_start=np.append(0, np.cumsum(sizes)),
        set_codes=trees.set_codes[runs(trees.set_start[sets], sizes)],
        entry_count=counts,
        entry_output=trees.entry_output[entries],
        entry_value=trees.entry_value[entries],
    )


def reorder_trees(trees: Trees, order: Ints) -> Trees:
    """A booster's trees in another order. The caller numbers the rounds afresh."""
    starts, sizes = trees.split_start[order], np.diff(trees.split_start)[order]
    splits, leaves = runs(starts, sizes), runs(starts + order, sizes + 1)
    moved = trees._replace(
        split_start=np.append(0, np.cumsum(sizes)),
        **{name: getattr(trees, name)[order] for name in _TREE_FIELDS},
        **{name: getattr(trees, name)[splits] for name in SPLIT_FIELDS},
        **{name: getattr(trees, name)[leaves] for name in ("leaf_weight", "leaf_rows")},
        leaf_value=np.arange(len(leaves)),
        values=trees.values[trees.leaf_value[leaves]],
    )
    return slice_trees(moved, 0, len(order))
