"""The search of a batch of histograms: a GPU thread's part, and the host's before and after it.

A batch is of pairs: a node whose histogram was built from its rows, and perhaps a sibling that
has their parent's. Each pair has an equal part of the arrays of one `Search`.
"""

from typing import NamedTuple

from quickwood.grow.boost.batched import Planner, release_histogram
from quickwood.grow.boost.columns import allow_columns
from quickwood.grow.boost.histogram import subtract_histogram
from quickwood.grow.boost.search import clear_candidate, is_wide, search_group
from quickwood.grow.boost.state import NONE, Search, Tree
from quickwood.grow.boost.sums import pack, plane_size
from quickwood.grow.boost.tree import may_split, settle_root, settle_split
from quickwood.runtime.arrays import Array, Ints
from quickwood.runtime.jit import inline, kernel, subroutine


class Histograms(NamedTuple):
    size: int
    sums: Ints  # Of each pair's built node, as the rows left them; all zero between batches.
    pool: Ints  # As `sums.py` has them, at the places in the nodes' `histogram`.
    totals: Ints  # The first pair's sums over all bins, a number for each plane.


@inline
def _part(array: Array, pair: int, n_pairs: int) -> Array:
    size = len(array) // n_pairs
    return array[pair * size :][:size]


@inline
def _search_of(whole: Search, pair: int, n_pairs: int) -> Search:
    return Search(
        whole.group_start,
        _part(whole.allowed, pair, n_pairs),
        _part(whole.candidates, pair, n_pairs),
        _part(whole.candidate_bins, pair, n_pairs),
        _part(whole.level_sums, pair, n_pairs),
        _part(whole.level_order, pair, n_pairs),
    )


@inline
def _accumulate(sums: Ints, own: Ints, wide: bool, first: int, stop: int) -> None:
    size, gradient, hessian, count = plane_size(sums), 0, 0, 0
    for slot in range(first, stop):
        gradient += sums[slot]
        hessian += sums[size + slot]
        count += sums[2 * size + slot]
        sums[slot] = sums[size + slot] = sums[2 * size + slot] = 0
        own[slot] = gradient if wide else pack(gradient, hessian, count)
        if wide:
            own[size + slot], own[2 * size + slot] = hessian, count


@subroutine
def search_pair(tree: Tree, whole: Search, histograms: Histograms, pair: int, group: int) -> None:
    """The tree has three nodes a pair: the built one, its sibling and their parent."""
    search, size = _search_of(whole, pair, len(tree.nodes) // 3), histograms.size
    built, derived = tree.nodes[3 * pair], tree.nodes[3 * pair + 1]
    first, stop = search.group_start[group], search.group_start[group + 1]
    own, wide = histograms.pool[built.histogram * size :][:size], is_wide(tree, built)
    for index in range(first, stop):
        low = tree.columns[index].slot
        high = low + tree.columns[index].n_slots
        _accumulate(histograms.sums[pair * size :][:size], own, wide, low, high)
        if derived.histogram != NONE:
            other = histograms.pool[derived.histogram * size :][:size]
            was_wide = is_wide(tree, tree.nodes[3 * pair + 2])
            subtract_histogram(other, own, low, high, was_wide, wide, is_wide(tree, derived))
    for plane in range(3 if pair == 0 and group == 0 else 0):
        histograms.totals[plane] = own[plane * plane_size(own) + tree.columns[0].missing_bin]
    for side in range(2):
        node = tree.nodes[3 * pair + side]
        clear_candidate(search, group, side)
        if node.histogram != NONE and may_split(tree, node):
            histogram = histograms.pool[node.histogram * size :][:size]
            search_group(tree, search, group, side, 3 * pair + side, histogram, first, stop)


@kernel
def prepare_pairs(planner: Planner, whole: Search, n_pairs: int) -> None:
    """Give the built nodes places in the pool while there are any, and draw each node's columns."""
    for pair in range(n_pairs):
        if planner.free[0] > 0:
            planner.tree.nodes[planner.built[pair]].histogram = planner.free[planner.free[0]]
            planner.free[0] -= 1
        for side in range(1 + (planner.derived[pair] != NONE)):
            number = planner.derived[pair] if side else planner.built[pair]
            allow_columns(planner.tree, _search_of(whole, pair, n_pairs), side, number)


@kernel
def settle_pairs(planner: Planner, whole: Search, n_pairs: int, root_histogram: Ints) -> None:
    for pair in range(n_pairs):
        search = _search_of(whole, pair, n_pairs)
        for side in range(1 + (planner.derived[pair] != NONE)):
            number = planner.derived[pair] if side else planner.built[pair]
            if number == 0:
                settle_root(planner.tree, search, root_histogram)
            else:
                settle_split(planner.tree, search, side, number)
            if planner.tree.nodes[number].column == NONE:
                release_histogram(planner, number)
