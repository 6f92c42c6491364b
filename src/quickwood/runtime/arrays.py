"""Array types and allocation."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]

# An encoded table: a float32 or float64 array of any strides, or a SciPy CSR or CSC matrix with
# sorted indices and no duplicates. NaN is missing and a category is its code.
Matrix: TypeAlias = Any


def aligned_zeros(length: int, dtype: type) -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    raw = np.zeros(length * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + len(raw) - 64].view(dtype)
