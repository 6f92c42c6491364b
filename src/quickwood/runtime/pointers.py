"""Raw addresses, which only `gateway.py` needs. An address is an int64."""

from typing import Any

from quickwood.runtime.arrays import Array
from quickwood.runtime.helpers import operation

TABLE_SYMBOL, TABLE_LENGTH = "quickwood_python", 32


@operation
def span_at(address: int, length: int, dtype: type) -> Any:
    """The memory at an address, as a span."""


@operation
def address_of(span: Array) -> Any:
    """Where a span starts."""


@operation
def call_address(address: int, result_type: type, *arguments: int | float) -> Any:
    """Call a C function whose parameters are 64-bit integers, pointers or doubles."""


@operation
def python_table() -> Any:
    """A span of int64 that the library exports as `TABLE_SYMBOL`, for its loader to fill."""
