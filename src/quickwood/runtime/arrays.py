"""Array types and allocation."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Record: TypeAlias = Any  # An element of an array of some `record_type`.
Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]

# An encoded table: a float32 or float64 array of any strides, or a SciPy CSR or CSC matrix with
# sorted indices and no duplicates. NaN is missing and a category is its code.
Matrix: TypeAlias = Any


def for_kernel(values: object, dtype: type) -> Array:
    """A plain, writable, C-contiguous array of this type; a copy only if it has to be."""
    return np.require(np.asarray(values), dtype, ["C", "W", "A"])


def aligned_zeros(length: int, dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    raw = np.zeros(length * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + len(raw) - 64].view(dtype)


def record_type(**fields: type) -> np.dtype[np.void]:
    """A dtype whose elements have these attributes in kernels, to read and to set."""
    return np.dtype(list(fields.items()), align=True)


def binary_scale(magnitude: float) -> float:
    """A scale that divides without rounding, and brings the magnitude to between 1 and 2."""
    return math.ldexp(0.5, math.frexp(magnitude)[1]) if magnitude > 0 else 1.0
