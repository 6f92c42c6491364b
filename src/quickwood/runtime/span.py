"""Spans: how kernels see arrays.

A span is a pointer and a length. It supports `span[i]`, `span[a:b]`, `span[a:]` and `len`, with no
negative indices, so an access is one instruction and compiles quickly. An array of several
dimensions becomes a span of all its elements. With `QUICKWOOD_CHECK_BOUNDS=1` a checkout checks
every access.
"""

from typing import Any

from quickwood.runtime.arrays import Array
from quickwood.runtime.helpers import operation


@operation
def view(span: Array, dtype: type) -> Any:
    """The same bytes as a span of another type, such as `view(data, np.float32)`."""


@operation
def aligned(span: Array) -> Any:
    """A span of bytes from its first cache-line boundary on."""


@operation
def on_stack(length: int, dtype: type) -> Any:
    """Uninitialised scratch of a small, constant length, which lives as long as the caller."""


@operation
def element_size(span: Array) -> Any:
    """The bytes that one element takes, as a constant."""
