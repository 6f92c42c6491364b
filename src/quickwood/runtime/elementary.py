"""exp and log as plain arithmetic, within a few ulp, for scalars and vectors alike.

Unlike the C library's, they vectorise, and give the same bits wherever they are inlined.
"""

import math

import numpy as np

from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, larger, multiply_add, reinterpret, smaller

_LN2_HIGH, _LN2_LOW = 0.693147180369123816490, 1.90821492927058770002e-10
_LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest whole number in the low bits.
ROUNDER_BITS = 0x4338000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


@inline
def exp(x: Vector) -> Vector:
    """Saturates beyond ±700, so the result is finite and above zero."""
    x = smaller(larger(x, -700.0), 700.0)
    shifted = multiply_add(x, _LOG2_E, ROUNDER)
    twos = shifted - ROUNDER
    r = multiply_add(twos, -_LN2_LOW, multiply_add(twos, -_LN2_HIGH, x))
    # The (6, 6) Padé approximant.
    square = r * r
    even = multiply_add(multiply_add(square, 1 / 665280, 1 / 792), square, 5 / 44)
    even = multiply_add(even, square, 1.0)
    odd = r * multiply_add(multiply_add(square, 1 / 15840, 1 / 66), square, 0.5)
    bits = reinterpret((even + odd) / (even - odd), np.int64)
    return reinterpret(bits + (reinterpret(shifted, np.int64) << 52), np.float64)


@inline
def log(x: Vector) -> Vector:
    """Anything below 1e-300 counts as 1e-300, so that `x * log(x)` is 0 at 0."""
    bits = reinterpret(larger(x, 1e-300), np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    fraction = reinterpret(bits - (exponent << 52), np.float64)
    twos = reinterpret(exponent + ROUNDER_BITS, np.float64) - ROUNDER
    # The series of 2 atanh(z), for |z| < 0.172.
    z = (fraction - 1.0) / (fraction + 1.0)
    z2 = z * z
    z4 = z2 * z2
    high = multiply_add(multiply_add(z2, 2 / 19, 2 / 17), z4, multiply_add(z2, 2 / 15, 2 / 13))
    middle = multiply_add(high, z4, multiply_add(z2, 2 / 11, 2 / 9))
    low = multiply_add(middle, z4, multiply_add(z2, 2 / 7, 2 / 5))
    series = multiply_add(low, z4, multiply_add(z2, 2 / 3, 2.0))
    return multiply_add(twos, _LN2_HIGH + _LN2_LOW, z * series)
