"""A heap of node numbers, with the largest `gain` on top and ties to the smaller `key`."""

from quickwood.runtime.arrays import Array, Ints
from quickwood.runtime.jit import inline, subroutine


@inline
def _comes_first(nodes: Array, one: int, other: int) -> bool:
    first, second = nodes[one], nodes[other]
    return first.gain > second.gain or (first.gain == second.gain and first.key < second.key)


@subroutine
def push_node(heap: Ints, size: int, nodes: Array, number: int) -> None:
    while size > 0 and _comes_first(nodes, number, heap[(size - 1) >> 1]):
        heap[size], size = heap[(size - 1) >> 1], (size - 1) >> 1
    heap[size] = number


@subroutine
def pop_node(heap: Ints, size: int, nodes: Array) -> int:
    best, moved, place = heap[0], heap[size - 1], 0
    while 2 * place + 2 < size:
        child = 2 * place + 1
        child += child + 2 < size and _comes_first(nodes, heap[child + 1], heap[child])
        if not _comes_first(nodes, heap[child], moved):
            break
        heap[place], place = heap[child], child
    heap[place] = moved
    return best
