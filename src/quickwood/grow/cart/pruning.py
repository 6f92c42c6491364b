"""Minimal cost-complexity pruning. Children come after their parent in `nodes`."""

import heapq

import numpy as np

from quickwood.grow.cart.workspace import LEAF
from quickwood.runtime.arrays import Array, Floats, Ints


def weakest_links(nodes: Array) -> tuple[Ints, Floats, Floats]:
    """The nodes in the order they collapse, with the cost that each adds, and that cost a leaf.

    Each subtree keeps a heap of its collapses. Its root takes over those that would come no
    sooner than its own.
    """
    left, cost = nodes["left"].tolist(), nodes["cost"].tolist()
    heaps: dict[int, list[tuple[float, int, float, int]]] = {}
    for node in reversed(np.flatnonzero(nodes["left"] != LEAF).tolist()):
        child = left[node]
        few, heap = sorted([heaps.pop(child, []), heaps.pop(child + 1, [])], key=len)
        for link in few:
            heapq.heappush(heap, link)
        added, n_leaves = max(cost[node] - cost[child] - cost[child + 1], 0.0), 1
        while heap and -heap[0][0] >= added / n_leaves:
            _, _, more, more_leaves = heapq.heappop(heap)
            added, n_leaves = added + more, n_leaves + more_leaves
        heapq.heappush(heap, (-added / n_leaves, node, added, n_leaves))
        heaps[node] = heap
    links = np.reshape(sorted(heaps.get(0, []), reverse=True), (-1, 4))
    return links[:, 1].astype(np.int64), links[:, 2], -links[:, 0]
