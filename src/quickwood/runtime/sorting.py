"""Sorting within kernels."""

import numpy as np

from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import larger, smaller

LOW_HALF = 0xFFFFFFFF
_MAX_DIGIT = 11
_COUNTERS = 1 << _MAX_DIGIT


@subroutine
def sort_by_high_half(items: Ints, spare: Ints) -> None:
    """Stably sort int64 items of the form `key << 32 | payload`, with keys from 0."""
    n_items = len(items)
    if n_items <= 24:
        for i in range(1, n_items):
            item, place = items[i], i
            while place > 0 and items[place - 1] >> 32 > item >> 32:
                items[place] = items[place - 1]
                place -= 1
            items[place] = item
        return
    largest = 0
    for i in range(n_items):
        largest |= items[i]
    n_bits = larger(bit_length(largest >> 32), 1)
    widest = smaller(bit_length(n_items) + 1, _MAX_DIGIT)
    n_passes = (n_bits + widest - 1) // widest
    digit = (n_bits + n_passes - 1) // n_passes
    places, mask = on_stack(_COUNTERS, np.int32), (1 << digit) - 1
    source, target = items, spare
    for number in range(n_passes):
        shift = 32 + number * digit
        for value in range(mask + 1):
            places[value] = 0
        for i in range(n_items):
            places[source[i] >> shift & mask] += 1
        total = 0
        for value in range(mask + 1):
            places[value], total = total, total + places[value]
        for i in range(n_items):
            item = source[i]
            place = places[item >> shift & mask]
            target[place], places[item >> shift & mask] = item, place + 1
        source, target = target, source
    if n_passes & 1:
        for i in range(n_items):
            items[i] = spare[i]
