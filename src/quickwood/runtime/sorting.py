"""Sorting within kernels."""

import numpy as np

from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import convert, lane_numbers, larger, load, smaller, splat, store

LOW_HALF = 0xFFFFFFFF
_FEW, _LANES = 128, 16
_MAX_DIGIT = 11
_COUNTERS = 1 << _MAX_DIGIT


@inline
def _sort_few(items: Ints, spare: Ints) -> None:
    """An item's place is the count of those that go before it, which takes no branch to find."""
    keys, places = on_stack(_FEW, np.int32), on_stack(_FEW, np.int32)
    n_items = len(items)
    for i in range(n_items):
        keys[i], spare[i] = items[i] >> 32, items[i]
    for first in range(0, n_items, _LANES):
        own, stop = load(keys, first, _LANES), smaller(first + _LANES, n_items)
        before = splat(np.int32(0), _LANES)
        for other in range(first):
            before += convert(own >= keys[other], np.int32)
        for other in range(first, stop):
            wins_tie = (own == keys[other]) & (lane_numbers(_LANES) > other - first)
            before += convert((own > keys[other]) | wins_tie, np.int32)
        for other in range(stop, n_items):
            before += convert(own > keys[other], np.int32)
        store(places, first, before)
    for i in range(n_items):
        items[places[i]] = spare[i]


@subroutine
def sort_by_high_half(items: Ints, spare: Ints) -> None:
    """Stably sort int64 items of the form `key << 32 | payload`, with keys from 0.

    `spare` is scratch, and at least as long.
    """
    n_items = len(items)
    if n_items <= _FEW:
        _sort_few(items, spare)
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
