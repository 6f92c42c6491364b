"""Lossless packing that is quick to undo. A stored byte never unpacks to more than 64."""

from typing import Any

import numpy as np

from quickwood.model.files.container import require
from quickwood.model.trees import Trees
from quickwood.runtime.arrays import Array, Int32s, Int64s, Ints, UInt8s
from quickwood.runtime.jit import kernel

_NARROW_TYPES = (np.uint8, np.int8, np.uint16, np.int16, np.int32, np.float32)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _narrowest(array: Array) -> Array:
    def fits(part: Array, dtype: type) -> bool:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.array_equal(_bits(part.astype(dtype).astype(part.dtype)), _bits(part))

    for dtype in _NARROW_TYPES:
        smaller = np.dtype(dtype).itemsize < array.itemsize
        smaller &= np.can_cast(dtype, array.dtype, "same_kind")
        # The first few values nearly always rule a type out.
        if smaller and fits(array[:256], dtype) and fits(array, dtype):
            return array.astype(dtype)
    return array


def pack_array(array: Array) -> Any:
    """A flat array in its narrowest type; without its zeros, if that saves much."""
    array = _narrowest(np.ascontiguousarray(array).reshape(-1))
    nonzero = _bits(array) != 0
    if array.itemsize == 1 or 2 * np.count_nonzero(nonzero) + 64 > len(array):
        return array
    mask = np.packbits(nonzero, bitorder="little")
    return {"length": len(array), "mask": mask, "nonzero": array[nonzero]}


def unpack_array(packed: Any, dtype: type) -> Array:
    if isinstance(packed, dict):
        mask, nonzero = unpack_array(packed["mask"], np.uint8), packed["nonzero"]
        require(0 <= 8 * len(mask) - packed["length"] < 8, "a mask has the wrong length")
        array: Array = np.zeros(packed["length"], dtype)
        if len(nonzero) or mask.any():
            is_set = np.unpackbits(mask, count=len(array), bitorder="little").view(bool)
            array[is_set] = unpack_array(nonzero, dtype)
        return array
    require(
        isinstance(packed, np.ndarray) and np.can_cast(packed.dtype, dtype),
        "an array has the wrong type",
    )
    with np.errstate(invalid="ignore"):
        return np.require(packed, dtype, ("C", "W", "A"))


@kernel
def _write_shapes(split_start: Int64s, children: Int32s, stack: Int64s, is_split: UInt8s) -> bool:
    """False unless the splits are in preorder and the leaves from left to right."""
    node = 0
    for tree in range(len(split_start) - 1):
        start = split_start[tree]
        n_splits = split_start[tree + 1] - start
        stack[0] = 0 if n_splits else -1
        top, splits, leaves = 0, 0, 0
        while top >= 0:
            if splits < n_splits and stack[top] == splits:
                is_split[node] = 1
                stack[top] = children[2 * (start + splits) + 1]
                stack[top + 1] = children[2 * (start + splits)]
                top, splits = top + 1, splits + 1
            elif stack[top] == ~leaves:
                top, leaves = top - 1, leaves + 1
            else:
                return False
            node += 1
    return node == len(is_split)


def pack_shapes(trees: Trees) -> Array:
    """One bit a node, in preorder: 1 for a split and 0 for a leaf."""
    stack = np.empty(len(trees.column) + 2, np.int64)
    is_split = np.zeros(len(trees.column) + len(trees.leaf_value), np.uint8)
    in_order = _write_shapes(trees.split_start, trees.children, stack, is_split)
    require(in_order, "the trees' nodes are not in preorder")
    return np.packbits(is_split, bitorder="little")


@kernel
def _read_shapes(bits: UInt8s, stack: Int64s, split_start: Int64s, slots: Int32s) -> bool:
    """Rebuild the trees' links from their bits, and say whether those were sound.

    `stack` holds the slots still to be filled. Slot 0 is for roots; the children follow it.
    """
    n_splits, node, split = len(slots) // 2, 0, 0
    for tree in range(len(split_start) - 1):
        start, leaf, top = split, 0, 0
        stack[0] = 0
        while top >= 0:
            # Branch-free, since the bits cannot be predicted.
            is_split = (bits[node >> 3] >> (node & 7)) & 1
            if split + is_split > n_splits:
                return False
            slots[stack[top]] = ((split - start) & -is_split) | (~leaf & (is_split - 1))
            stack[top], stack[top + 1] = 2 * split + 2, 2 * split + 1
            top += 2 * is_split - 1
            split += is_split
            leaf += 1 - is_split
            node += 1
        split_start[tree + 1] = split
    return split == n_splits


def unpack_shapes(packed: Any, n_trees: int, n_splits: int) -> tuple[Ints, Ints]:
    """Read the trees' `split_start` and `children`. No bits can describe a cycle or a stray."""
    bits = unpack_array(packed, np.uint8)
    split_start, slots = np.zeros(n_trees + 1, np.int64), np.empty(2 * n_splits + 1, np.int32)
    require(
        len(bits) == (2 * n_splits + n_trees + 7) // 8
        and _read_shapes(bits, np.empty(n_splits + 2, np.int64), split_start, slots),
        "the trees' shapes do not match their number of splits",
    )
    return split_start, slots[1:].reshape(-1, 2)
