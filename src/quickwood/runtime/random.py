"""Counter-based random numbers: a draw depends on its key alone, never on the order of work."""

import numpy as np

from quickwood.runtime.jit import inline


@inline
def draw(key: int, counter: int) -> int:
    """63 random bits for the pair, from the SplitMix64 finaliser. A draw can be the next key."""
    bits = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@inline
def draw_below(key: int, counter: int, limit: int) -> int:
    """A whole number in [0, limit), for a limit up to 2**31."""
    return np.int64(draw_fraction(key, counter) * limit)  # type: ignore[return-value]


@inline
def draw_fraction(key: int, counter: int) -> float:
    """A number in [0, 1)."""
    return (draw(key, counter) >> 11) * 2.0**-52
