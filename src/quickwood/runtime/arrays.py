"""Array types and allocation."""

import contextlib
import math
import mmap
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Record: TypeAlias = Any  # An element of an array of some `record_type`.
Ints: TypeAlias = NDArray[np.integer[Any]]

# Arrays of one dtype, as a kernel's parameters declare them. Records are `Annotated[Array, dtype]`.
Floats: TypeAlias = Annotated[NDArray[np.float64], np.float64]
Float32s: TypeAlias = Annotated[Array, np.float32]
Bools: TypeAlias = Annotated[Array, np.bool_]
Int8s: TypeAlias = Annotated[Ints, np.int8]
Int32s: TypeAlias = Annotated[Ints, np.int32]
Int64s: TypeAlias = Annotated[Ints, np.int64]
UInt8s: TypeAlias = Annotated[Ints, np.uint8]
UInt16s: TypeAlias = Annotated[Ints, np.uint16]

# An encoded table: an array of one of `CELL_TYPES` and any strides, or a SciPy CSR or CSC matrix of
# floats with sorted indices and no duplicates. NaN is missing and a category is its code.
Matrix: TypeAlias = Any
CELL_TYPES = (np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.uint8))

_MAPPED_BYTES, _HUGE_PAGE, _HUGE_BYTES = 1 << 18, 1 << 21, 1 << 23


def for_kernel(values: object, dtype: type) -> Array:
    """A plain, writable, C-contiguous array of this type; a copy only if it has to be."""
    return np.require(np.asarray(values), dtype, ["C", "W", "A"])


def by_rows(matrix: Matrix) -> Matrix:
    """The table in a form from which rows are quickly taken."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()


def reserve(length: int, dtype: DTypeLike, n_expected: int = 0) -> Array:
    """Zeros that take memory only where they are touched, and give it back when they are freed.

    They start on a cache line, so that no vector load straddles two. NumPy's own large arrays are
    committed two megabytes at a time, and smaller ones may stay with the allocator. Such
    huge pages are much quicker to fill, so the `n_expected` elements that will be touched get them.
    """
    n_bytes = length * np.dtype(dtype).itemsize
    if n_bytes >= _MAPPED_BYTES:
        n_huge = n_bytes if n_bytes >= _HUGE_BYTES else n_expected * np.dtype(dtype).itemsize
        # A whole number of huge pages starts on the boundary of one.
        n_spare = -n_bytes % _HUGE_PAGE if n_huge >= _HUGE_PAGE else 0
        pages = mmap.mmap(-1, n_bytes + n_spare, access=mmap.ACCESS_COPY)
        if n_huge >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE, 0, n_huge - n_huge % _HUGE_PAGE)
        return np.frombuffer(pages, dtype, length)
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + n_bytes].view(dtype)


def record_type(**fields: type) -> np.dtype[np.void]:
    """A dtype whose elements have these attributes in kernels, to read and to set."""
    return np.dtype(list(fields.items()), align=True)


def dot(first: Array, second: Array) -> float:
    """Not by BLAS, whose sums depend on its threads, and whose threads then spin on our cores."""
    return float(np.einsum("i,i", first.ravel(), second.ravel()))


def binary_scale(magnitude: float) -> float:
    """A scale that divides without rounding, and brings the magnitude to between 1 and 2."""
    return math.ldexp(0.5, math.frexp(magnitude)[1]) if magnitude > 0 else 1.0
