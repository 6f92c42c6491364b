"""Trees rearranged for SHAP: one output each, with the constants of every split.

A tree with vector leaves becomes one tree for each output, without the subtrees in which that
output is constant. Most classes are absent from most of a forest's subtrees, so this is far less
work than carrying every class through every split.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.nodes import split_weights
from quickwood.model.trees import Trees
from quickwood.runtime.arrays import Floats, Int32s, Int64s, UInt8s
from quickwood.runtime.jit import inline, kernel

# A node's slot is twice its depth, plus 1 for a right child. In preorder, or its reverse, nothing
# else uses a slot between a parent's turn and its child's.

# Each split's `links`. EARLIER is the slot on its path just below the last split on the same
# column, or 0. BRANCHES has bit 0 if the left child is a split, and bit 1 if the right one is.
COLUMN, SLOT, EARLIER, BRANCHES, N_LINKS = range(5)
# Each split's `numbers`. SHARE is the left child's share of the weight, and PRIOR the product of
# the shares taken at earlier splits on the same column. A child that is a split has the value 0.
SHARE, PRIOR, LEFT_VALUE, RIGHT_VALUE, N_NUMBERS = range(5)
# Each tree's `heads`.
START, STOP, OUTPUT, DISTINCT, N_HEADS = range(5)

POINT_LANES = 4
_PART_SPLITS = 1 << 16


class Part(NamedTuple):
    """Some trees' splits, in preorder. The last four arrays are what `goes_left` reads."""

    heads: Int64s
    links: Int32s
    numbers: Floats
    # Each tree's quadrature rule is `rule_size` points from `rule_start`, in `points` and `masses`.
    rule_start: Int64s
    rule_size: Int64s
    points: Floats
    masses: Floats
    flags: UInt8s
    threshold: Floats
    set_start: Int64s
    set_codes: Int32s


class ShapLayout(NamedTuple):
    parts: list[Part]
    expected: Floats  # One for each explained output.
    n_splits: int
    n_slots: int
    most_points: int  # A multiple of POINT_LANES.
    most_splits: int  # In one tree.


class _Draft(NamedTuple):
    """What `_add_trees` writes, and its scratch."""

    heads: Int64s
    links: Int32s
    numbers: Floats
    sources: Int64s  # Each split's number in `Trees`.
    expected: Floats
    mean: Floats  # By split of the tree in hand.
    varies: Int64s
    slot: Int64s
    path: Int64s  # By depth: the split written there.
    latest: Int64s  # By column: the depth of its last split on the path, or -1.
    replaced: Int64s  # By depth: what `latest` held before.
    taken: Int64s  # By depth: the path's slot.


@inline
def child_slot(slot: int) -> int:
    """The left child's slot; the right child's is the next."""
    return (slot | 1) + 1


@inline
def _left_share(trees: Trees, weights: Floats, tree: int, split: int) -> float:
    start, left = trees.split_start[tree], trees.children[2 * split]
    weight = weights[start + left] if left >= 0 else trees.leaf_weight[start + tree + ~left]
    return weight / weights[split] if weights[split] > 0 else 0.5


@inline
def _mean(trees: Trees, values: Floats, width: int, draft: _Draft, tree: int, child: int) -> float:
    if child >= 0:
        return draft.mean[child]
    return values[trees.leaf_value[trees.split_start[tree] + tree + ~child] * width]


@kernel
def _add_trees(
    trees: Trees,
    weights: Floats,
    values: Floats,
    width: int,
    scales: Floats,
    first_tree: int,
    last_tree: int,
    first_value: int,
    draft: _Draft,
) -> int:
    """Write the trees for `values[:, first_value:]`, and return how many vary."""
    n_heads = written = 0
    n_values = width - first_value
    for task in range(first_tree * n_values, last_tree * n_values):
        tree, offset = divmod(task, n_values)
        start, scale = trees.split_start[tree], scales[tree]
        n_splits, output = trees.split_start[tree + 1] - start, trees.output[tree] + offset
        leaves, children = values[first_value + offset :], trees.children[2 * start :]
        for split in range(n_splits - 1, -1, -1):
            left, right = children[2 * split], children[2 * split + 1]
            low = _mean(trees, leaves, width, draft, tree, left)
            high = _mean(trees, leaves, width, draft, tree, right)
            draft.mean[split] = high + (low - high) * _left_share(
                trees, weights, tree, start + split
            )
            below = (left >= 0 and draft.varies[left] > 0) or (
                right >= 0 and draft.varies[right] > 0
            )
            draft.varies[split] = below or low != high
        centre = _mean(trees, leaves, width, draft, tree, 0 if n_splits else -1)
        draft.expected[output] += scale * centre
        if n_splits == 0 or not draft.varies[0]:
            continue

        head = draft.heads[n_heads * N_HEADS :]
        head[START], head[OUTPUT], head[DISTINCT] = written, output, 0
        height = distinct = draft.slot[0] = 0
        for split in range(n_splits + 1):
            if split < n_splits and not draft.varies[split]:
                continue
            slot = draft.slot[split] if split < n_splits else 0
            depth = slot >> 1
            while height > depth:
                height -= 1
                column = draft.links[draft.path[height] * N_LINKS + COLUMN]
                draft.latest[column] = draft.replaced[height]
                distinct -= draft.replaced[height] < 0
            if split == n_splits:
                break
            column = trees.column[start + split]
            earlier = draft.replaced[depth] = draft.latest[column]
            draft.latest[column], draft.path[depth], draft.taken[depth] = depth, written, slot
            height += 1
            distinct += earlier < 0
            head[DISTINCT] = max(head[DISTINCT], distinct)

            links, numbers = draft.links[written * N_LINKS :], draft.numbers[written * N_NUMBERS :]
            links[COLUMN], links[SLOT], links[EARLIER], links[BRANCHES] = column, slot, 0, 0
            numbers[SHARE], numbers[PRIOR] = _left_share(trees, weights, tree, start + split), 1.0
            if earlier >= 0:
                links[EARLIER] = draft.taken[earlier + 1]
                above = draft.numbers[draft.path[earlier] * N_NUMBERS :]
                share = 1 - above[SHARE] if links[EARLIER] & 1 else above[SHARE]
                numbers[PRIOR] = above[PRIOR] * share
            for side in range(2):
                child = children[2 * split + side]
                value = scale * (_mean(trees, leaves, width, draft, tree, child) - centre)
                if child >= 0 and draft.varies[child]:
                    draft.slot[child], value = child_slot(slot) + side, 0.0
                    links[BRANCHES] |= 1 << side
                numbers[LEFT_VALUE + side] = value
            draft.sources[written] = start + split
            written += 1
        head[STOP] = written
        n_heads += 1
    return n_heads


def _rule_size(distinct: int) -> int:
    """Points that integrate a product of `distinct - 1` linear factors.

    Half as many are exact. The factors lie in [0, 1], which bounds the error of n points by about
    exp(-2 n**2 / distinct): past 74 columns, fewer are exact to the last bit.
    """
    return min((distinct + 1) // 2, math.ceil(4.3 * math.sqrt(distinct)))


@functools.cache
def _rule(size: int) -> Floats:
    """Gauss-Legendre points and masses on (0, 1), padded to whole vectors with no mass."""
    points, masses = np.polynomial.legendre.leggauss(size)
    rule = np.pad([points, masses], [(0, 0), (0, -size % POINT_LANES)])
    return (rule + np.array([[1.0], [0.0]])) / 2


def _finish_part(trees: Trees, draft: _Draft, n_heads: int) -> Part:
    heads = draft.heads[:n_heads].copy()
    n_splits = heads[-1, STOP]
    tree_sizes = np.array([_rule_size(distinct) for distinct in heads[:, DISTINCT].tolist()])
    sizes, rule_of = np.unique(tree_sizes, return_inverse=True)
    rules = [_rule(size) for size in sizes.tolist()]
    starts = np.cumsum([0, *(rule.shape[1] for rule in rules)])
    points, masses = np.concatenate(rules, axis=1)
    sources = draft.sources[:n_splits]
    return Part(
        heads,
        draft.links[:n_splits].copy(),
        draft.numbers[:n_splits].copy(),
        starts[rule_of],
        tree_sizes,
        points,
        masses,
        trees.flags[sources],
        trees.threshold[sources],
        trees.set_start,
        trees.set_codes,
    )


def explained_outputs(ensemble: Ensemble) -> int:
    """How many outputs have SHAP values. Of two classes' shares, only the second does."""
    return 1 if ensemble.output_sizes == (2,) else ensemble.n_outputs


def shap_layout(ensemble: Ensemble) -> ShapLayout:
    trees, values = ensemble.trees, ensemble.added_values
    width = values.shape[1]
    first_value = ensemble.n_outputs - explained_outputs(ensemble)
    n_values = width - first_value
    scales = trees.weight if ensemble.combiner == "sum" else trees.weight / trees.weight.sum()
    weights, tree_splits = split_weights(trees), np.diff(trees.split_start)
    most_splits = int(tree_splits.max(initial=0))
    room = min(_PART_SPLITS + most_splits * n_values, len(trees.column) * n_values)
    mean = np.zeros(most_splits)
    varies, slot, path, replaced, taken = np.zeros((5, most_splits), np.int64)
    draft = _Draft(
        np.empty((min(room, ensemble.n_trees * n_values), N_HEADS), np.int64),
        np.empty((room, N_LINKS), np.int32),
        np.empty((room, N_NUMBERS)),
        np.empty(room, np.int64),
        ensemble.base_score[first_value:].astype(np.float64),
        mean,
        varies,
        slot,
        path,
        np.full(ensemble.n_columns + len(ensemble.derived), -1, np.int64),
        replaced,
        taken,
    )
    part_of = trees.split_start[:-1] * n_values // _PART_SPLITS
    firsts = np.unique(part_of, return_index=True)[1].tolist()
    parts = []
    for first, last in zip(firsts, [*firsts[1:], ensemble.n_trees], strict=False):
        n_heads = _add_trees(trees, weights, values, width, scales, first, last, first_value, draft)
        if n_heads:
            parts.append(_finish_part(trees, draft, n_heads))
    most_points = max((int(part.rule_size.max()) for part in parts), default=0)
    return ShapLayout(
        parts,
        draft.expected,
        n_splits=sum(len(part.links) for part in parts),
        n_slots=max((int(part.links[:, SLOT].max()) for part in parts), default=0) + 4,
        most_points=most_points + -most_points % POINT_LANES,
        most_splits=most_splits,
    )
