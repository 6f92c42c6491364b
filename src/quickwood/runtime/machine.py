"""Bit counts, prefetching and atomic memory operations for kernels."""

from typing import Any

from quickwood.runtime.arrays import Array
from quickwood.runtime.helpers import operation


@operation
def bit_length(number: int) -> Any:
    """As `int.bit_length`, for an int64 that is not negative."""


@operation
def count_ones(number: int) -> Any:
    """How many bits of an int64 are set."""


@operation
def trailing_zeros(number: int) -> Any:
    """How many bits of an int64 lie below its lowest set bit."""


@operation
def has_wide_vectors() -> Any:
    """Whether a register holds 64 bytes. It is a constant in each build of a kernel."""


@operation
def rarely(condition: Any) -> Any:
    """The condition, with a hint to keep what it guards out of the hot loop's way."""


@operation
def prefetch(span: Array, index: int) -> None:
    """Start to bring `span[index]` into the cache. Any index is safe."""


@operation
def yield_core() -> None:
    """Let another thread have this core, if one is waiting."""


@operation
def atomic_load(span: Array, index: int) -> Any:
    """Read an int64, and see all that its writer wrote before."""


@operation
def atomic_add(span: Array, index: int, amount: int) -> Any:
    """Add to an int64 and return what it held."""


@operation
def atomic_replace(span: Array, index: int, expected: int, new: int) -> Any:
    """Set an int64 to `new` if it holds `expected`, and say whether it did."""
