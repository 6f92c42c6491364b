"""Trees as tables of nodes, with the inner nodes' statistics rebuilt from the leaves."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quickwood.model.ensemble import Ensemble
from quickwood.model.entries import value_table
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, make_trees, slice_trees
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints
from quickwood.runtime.jit import inline, kernel

# As in scikit-learn.
NO_CHILD = -1
UNDEFINED = -2


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Nodes:
    """One tree's splits and leaves, numbered together in preorder. The arrays are read-only.

    An inner node's value is the weighted mean of the leaves below it. The tree's own weight is not
    applied. A booster's leaves have no impurity, so its inner nodes show the loss that they remove.
    """

    children_left: Ints
    children_right: Ints
    feature: Ints
    threshold: Floats  # NaN at a category split.
    missing_go_to_left: Ints
    values: Floats  # Shape (nodes, width), like `Trees.values`.
    impurity: Floats
    n_node_samples: Ints
    weighted_n_node_samples: Floats
    flags: Ints
    gain: Floats
    depth: Ints
    split_nodes: Ints  # The node of each split, and of each leaf, as `Trees` numbers them.
    leaf_nodes: Ints
    category_sets: dict[int, Ints]  # By node: the codes that go the opposite way to missing values.
    n_features: int
    output_sizes: tuple[int, ...]

    @property
    def node_count(self) -> int:
        return len(self.feature)

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_nodes)

    @property
    def max_depth(self) -> int:
        return int(self.depth.max())

    @property
    def n_outputs(self) -> int:
        return len(self.output_sizes) or self.values.shape[1]

    @property
    def n_classes(self) -> Ints:
        return np.array(self.output_sizes or (1,) * self.n_outputs, np.intp)

    @property
    def max_n_classes(self) -> int:
        return int(self.n_classes.max())

    @property
    def value(self) -> Floats:
        """`values` in scikit-learn's shape: (nodes, outputs, most classes)."""
        shape = (self.node_count, self.n_outputs, self.max_n_classes)
        if len(set(self.output_sizes)) <= 1:
            return self.values.reshape(shape)
        padded = np.zeros(shape)
        padded[:, np.arange(self.max_n_classes) < self.n_classes[:, None]] = self.values
        return padded


class _Sums(NamedTuple):
    """One tree's statistics: those of its splits, then those of its leaves."""

    left: Int64s  # A split's children, as positions in these arrays.
    right: Int64s
    weight: Floats
    rows: Int64s
    values: Floats
    impurity: Floats
    gain: Floats


@inline
def _divergence(weight: float, part: float, whole: float) -> float:
    return weight * part * math.log(part / whole) if weight * part > 0 and whole > 0 else 0.0


@kernel
def _add_up(sums: _Sums, gain_is_known: bool, logarithmic: bool, gain_scale: float) -> None:
    width = len(sums.values) // len(sums.weight)
    for split in range(len(sums.left) - 1, -1, -1):
        left, right = sums.left[split], sums.right[split]
        left_weight, right_weight = sums.weight[left], sums.weight[right]
        weight = left_weight + right_weight
        share = right_weight / weight if weight > 0 else 0.5
        gain = 0.0
        for output in range(width):
            low, high = sums.values[left * width + output], sums.values[right * width + output]
            mean = high if share == 1 else low + (high - low) * share
            sums.values[split * width + output] = mean
            if logarithmic:
                gain += _divergence(left_weight, low, mean) + _divergence(right_weight, high, mean)
            else:
                gain += left_weight * share * (high - low) * (high - low)
        if not gain_is_known:
            sums.gain[split] = gain * gain_scale if gain > 0 else 0.0
        impurity = sums.impurity[left] * (1 - share) + sums.impurity[right] * share
        sums.impurity[split] = impurity + sums.gain[split] / weight if weight > 0 else impurity
        sums.weight[split] = weight
        sums.rows[split] = sums.rows[left] + sums.rows[right]


def _class_impurity(shares: Floats, criterion: str) -> Floats:
    if criterion == "gini":
        return (shares * (1 - shares)).sum(axis=1)
    return 0.0 - (shares * np.log2(np.where(shares > 0, shares, 1))).sum(axis=1)


def _sums(ensemble: Ensemble, tree: int) -> _Sums:
    trees, criterion = ensemble.trees, ensemble.criterion
    start, stop = trees.split_start[tree : tree + 2]
    n_splits, leaves = stop - start, slice(start + tree, stop + tree + 1)
    values = value_table(trees, trees.leaf_value[leaves])
    n_targets = len(ensemble.output_sizes) or values.shape[1]
    if len(trees.leaf_impurity):
        impurity = trees.leaf_impurity[leaves]
    elif criterion in ("gini", "entropy"):
        impurity = _class_impurity(values, criterion) / n_targets
    else:
        impurity = np.zeros(n_splits + 1)

    def after_splits(of_leaves: Array, dtype: type = np.float64) -> Array:
        return np.concatenate([np.zeros((n_splits, *of_leaves.shape[1:]), dtype), of_leaves])

    children = trees.children[start:stop].astype(np.int64)
    left, right = np.where(children < 0, n_splits + ~children, children).T.copy()
    sums = _Sums(
        left,
        right,
        after_splits(trees.leaf_weight[leaves]),
        after_splits(trees.leaf_rows[leaves], np.int64),
        after_splits(values),
        after_splits(impurity),
        np.zeros(2 * n_splits + 1),
    )
    if len(trees.gain):
        sums.gain[:n_splits] = trees.gain[start:stop]
    gain_scale = (1 / math.log(2) if criterion == "entropy" else 1.0) / n_targets
    _add_up(sums, len(trees.gain) > 0, criterion in ("entropy", "poisson"), gain_scale)
    return sums


@kernel
def _preorder(left: Int64s, right: Int64s, stack: Int64s, order: Int64s, depth: Int64s) -> int:
    """Lists the nodes below node 0 and returns their count, or -1 if they form no tree.

    A node is a leaf if it has no entry in `left`, or a negative one. `depth` starts as zeros.
    """
    count, height = 0, 1
    stack[0] = 0
    while height > 0:
        height -= 1
        node = stack[height]
        order[count] = node
        count += 1
        if node < len(left) and left[node] >= 0:
            for side in range(2):
                child = left[node] if side else right[node]
                if child <= 0 or child >= len(depth) or depth[child] > 0:
                    return -1
                depth[child] = depth[node] + 1
                stack[height] = child
                height += 1
    return count


def _walk(left: Ints, right: Ints, n_nodes: int) -> tuple[Ints, Ints]:
    """The nodes in preorder, and their depths in that order."""
    stack, order, depth = np.zeros((3, n_nodes), np.int64)
    count = _preorder(left, right, stack, order, depth)
    if count < 0:
        raise ValueError("the nodes do not form a tree")
    return order[:count], depth[order[:count]]


def node_table(ensemble: Ensemble, tree: int) -> Nodes:
    tree = range(ensemble.n_trees)[tree]
    trees, sums = ensemble.trees, _sums(ensemble, tree)
    splits, n_splits = slice(*trees.split_start[tree : tree + 2]), len(sums.left)
    order, depth = _walk(sums.left, sums.right, len(sums.weight))
    node_at = np.empty_like(order)
    node_at[order] = np.arange(len(order))
    split_nodes = node_at[:n_splits]

    def by_node(of_splits: Array, at_leaves: int, dtype: type = np.int64) -> Array:
        spread: Array = np.full(len(order), at_leaves, dtype)
        spread[split_nodes] = of_splits
        return spread

    flags, threshold = trees.flags[splits], trees.threshold[splits]
    is_set = flags & CATEGORICAL != 0
    sets = threshold[is_set].astype(np.int64)
    bounds = zip(split_nodes[is_set], trees.set_start[sets], trees.set_start[sets + 1], strict=True)
    nodes = Nodes(
        children_left=by_node(node_at[sums.left], NO_CHILD),
        children_right=by_node(node_at[sums.right], NO_CHILD),
        feature=by_node(trees.column[splits], UNDEFINED),
        threshold=by_node(np.where(is_set, np.nan, threshold), UNDEFINED, np.float64),
        missing_go_to_left=by_node(flags & MISSING_LEFT, 0, np.uint8),
        values=sums.values[order],
        impurity=sums.impurity[order],
        n_node_samples=sums.rows[order],
        weighted_n_node_samples=sums.weight[order],
        flags=by_node(flags, 0, np.uint8),
        gain=sums.gain[order],
        depth=depth,
        split_nodes=split_nodes,
        leaf_nodes=node_at[n_splits:],
        category_sets={int(node): trees.set_codes[low:high] for node, low, high in bounds},
        n_features=ensemble.n_columns,
        output_sizes=ensemble.output_sizes if trees.values.shape[1] == ensemble.n_outputs else (),
    )
    for array in [*vars(nodes).values(), *nodes.category_sets.values()]:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    return nodes


def node_shapes(ensemble: Ensemble, tree: int) -> Nodes:
    """`node_table` with values of 0, which saves a share of every class in every node."""
    trees = slice_trees(ensemble.trees, tree, tree + 1)
    blank = trees._replace(
        leaf_value=np.zeros_like(trees.leaf_value),
        values=np.zeros((1, 1)),
        entry_count=trees.entry_count[:0],
    )
    return node_table(dataclasses.replace(ensemble, trees=blank), 0)


def split_gains(ensemble: Ensemble) -> Floats:
    """Each split's fall in weight times impurity, or in loss, over all trees."""
    trees = ensemble.trees
    if len(trees.gain) == len(trees.column):
        return trees.gain
    gains = np.empty(len(trees.column))
    for tree in range(ensemble.n_trees):
        start, stop = trees.split_start[tree : tree + 2]
        gains[start:stop] = _sums(ensemble, tree).gain[: stop - start]
    return gains


@kernel
def _add_weights(
    split_start: Int64s, children: Int32s, leaf_weight: Floats, weight: Floats
) -> None:
    for tree in range(len(split_start) - 1):
        start = split_start[tree]
        for split in range(split_start[tree + 1] - 1, start - 1, -1):
            for side in range(2):
                child = children[2 * split + side]
                below = weight[start + child] if child >= 0 else leaf_weight[start + tree + ~child]
                weight[split] += below


def split_weights(trees: Trees) -> Floats:
    """The training weight that reached each split, over all trees."""
    weight = np.zeros(len(trees.column))
    _add_weights(trees.split_start, trees.children, trees.leaf_weight, weight)
    return weight


def trees_from_nodes(
    children_left: ArrayLike,
    children_right: ArrayLike,
    feature: ArrayLike,
    threshold: ArrayLike,
    values: ArrayLike,
    *,
    missing_go_to_left: ArrayLike = 0,
    weighted_n_node_samples: ArrayLike = 1.0,
    n_node_samples: ArrayLike = 1,
    impurity: ArrayLike | None = None,
    gain: ArrayLike | None = None,
    flags: ArrayLike = 0,
    category_sets: Mapping[int, ArrayLike] | None = None,
    weight: float = 1.0,
    output: int = 0,
    round: int = 0,
) -> Trees:
    """One tree from arrays like those of `Nodes`, in any order that starts with the root.

    Only the leaves' values, weights, rows and impurities are read. A scalar stands for every node.
    """
    left, right = np.array([children_left, children_right], np.int64)
    order, _ = _walk(left, right, len(left))
    splits, leaves = order[left[order] >= 0], order[left[order] < 0]
    child_number = np.zeros_like(left)
    child_number[splits], child_number[leaves] = np.arange(len(splits)), ~np.arange(len(leaves))

    def pick(array: ArrayLike | None, nodes: Ints) -> Array:
        return np.zeros(0) if array is None else np.broadcast_to(array, left.shape)[nodes]

    category_sets = category_sets or {}
    is_set = np.isin(splits, list(category_sets))
    sets = [np.unique(np.asarray(category_sets[node], np.int64)) for node in splits[is_set]]
    missing_left = pick(missing_go_to_left, splits) != 0
    return make_trees(
        split_start=[0, len(splits)],
        weight=[weight],
        output=[output],
        round=[round],
        seed=[0],
        column=pick(feature, splits),
        threshold=np.where(is_set, np.cumsum(is_set) - 1, pick(threshold, splits)),
        children=np.column_stack([child_number[left[splits]], child_number[right[splits]]]),
        flags=pick(flags, splits) | MISSING_LEFT * missing_left | CATEGORICAL * is_set,
        gain=pick(gain, splits),
        leaf_value=np.arange(len(leaves)),
        leaf_weight=pick(weighted_n_node_samples, leaves),
        leaf_rows=pick(n_node_samples, leaves),
        leaf_impurity=pick(impurity, leaves),
        values=np.reshape(values, (len(left), -1))[leaves],
        set_start=np.cumsum([0, *map(len, sets)]),
        set_codes=np.concatenate([np.zeros(0), *sets]),
    )
