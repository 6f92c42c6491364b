"""Short vectors for kernels, as generic LLVM types that compile for any CPU.

Arithmetic, comparisons and bit operations work lane by lane, and a scalar operand stands for
that value in every lane. `vector[i]` reads a lane. A width is a constant, or a vector that has
it. `where`, `smaller`, `larger`, `convert` and `reinterpret` take scalars too.
"""

from typing import Any, TypeAlias

from quickwood.runtime.arrays import Array
from quickwood.runtime.helpers import operation

Vector: TypeAlias = Any


@operation
def smaller(left: Vector, right: Vector) -> Any:
    """The smaller value, without a branch; the second if either is NaN."""


@operation
def larger(left: Vector, right: Vector) -> Any:
    """The larger value, without a branch; the second if either is NaN."""


@operation
def where(condition: Vector, left: Vector, right: Vector) -> Any:
    """`left` where the condition holds and `right` elsewhere, without a branch."""


@operation
def vector(*lanes: Any) -> Any:
    """A vector of the given lanes, which take the type of the first."""


@operation
def lane_numbers(width: int) -> Any:
    """The int32 lanes 0, 1, 2 and so on."""


@operation
def largest_lane(values: Vector) -> Any:
    """The largest of the lanes, as a scalar. None of them may be NaN."""


@operation
def splat(scalar: Any, width: int) -> Any:
    """A vector with the scalar in every lane."""


@operation
def load(span: Array, index: int, width: int) -> Any:
    """`span[index:index + width]` as a vector."""


@operation
def store(span: Array, index: int, values: Vector) -> None:
    """Write a vector to the span from `index` on."""


@operation
def gather(span: Array, indices: Array, start: int, width: int) -> Any:
    """`span[indices[start:start + width]]` as a vector."""


@operation
def shuffle(left: Vector, right: Vector, *lanes: int) -> Any:
    """The given lanes, counted through the first vector and then the second."""


@operation
def half_words(words: Vector, half: int) -> Any:
    """The low (0) or high (1) uint32 of int64 lanes.

    Each eight come in the order 0, 1, 4, 5, 2, 3, 6, 7, which AVX2 makes in one instruction.
    """


@operation
def interleave(left: Vector, right: Vector, half: int) -> Any:
    """Within every 16 bytes, the lanes of half 0 or 1 of the two vectors, taking turns."""


@operation
def permute(values: Vector, picks: Vector) -> Any:
    """Like `shuffle` for one vector, with lanes that are given by another at run time."""


@operation
def convert(values: Vector, dtype: type) -> Any:
    """The same numbers in another type, such as `convert(x, np.float64)`; true becomes 1."""


@operation
def reinterpret(values: Vector, dtype: type) -> Any:
    """The same bits as lanes of another type; a scalar where they fill just one lane."""


@operation
def lane_bits(mask: Vector) -> Any:
    """A comparison's lanes as the low bits of an integer."""


@operation
def multiply_add(a: Vector, b: Vector, c: Vector) -> Any:
    """`a * b + c`, in one instruction where the CPU has it."""
