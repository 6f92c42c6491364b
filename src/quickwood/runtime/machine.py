"""Bit counts, prefetching and atomic memory operations for kernels."""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types

from quickwood.runtime.lowering import Lowering, operation
from quickwood.runtime.span import INDEX, element_pointer

_INT = ir.IntType(32)

if sys.platform == "win32":
    _yield_function = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_function = ctypes.CDLL(None).sched_yield
binding.add_symbol("quickwood_yield", ctypes.cast(_yield_function, ctypes.c_void_p).value)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    prototype = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


@operation
def bit_length(number: Any) -> Lowering:
    """As `int.bit_length`, for an int64 that is not negative."""
    return types.int64, lambda context, builder, value: builder.sub(
        INDEX(64), builder.ctlz(value, cgutils.false_bit)
    )


@operation
def count_ones(number: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.ctpop(value)


@operation
def trailing_zeros(number: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.cttz(value, cgutils.false_bit)


@operation
def rarely(condition: Any) -> Lowering:
    """The condition, with a hint to keep what it guards out of the hot loop's way."""
    return types.boolean, lambda context, builder, value: _call(
        builder, "llvm.expect.i1", value.type, value, cgutils.false_bit
    )


@operation
def prefetch(span: Any, index: Any) -> Lowering:
    """Start to bring `span[index]` into the cache. Any index is safe."""

    def emit(context: Any, builder: Any, source: Any, position: Any) -> None:
        pointer = builder.gep(builder.extract_value(source, 0), [position])
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))

    return types.none, emit


@operation
def yield_core() -> Lowering:
    """Let another thread have this core, if one is waiting."""

    def emit(context: Any, builder: Any) -> None:
        _call(builder, "quickwood_yield", _INT)

    return types.none, emit


@operation
def atomic_load(span: Any, index: Any) -> Lowering:
    """Read an int64, and see all that its writer wrote before."""

    def emit(context: Any, builder: Any, source: Any, position: Any) -> Any:
        pointer = element_pointer(context, builder, source, position, INDEX(1))
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64, emit


@operation
def atomic_add(span: Any, index: Any, amount: Any) -> Lowering:
    """Add to an int64 and return what it held."""

    def emit(context: Any, builder: Any, target: Any, position: Any, value: Any) -> Any:
        pointer = element_pointer(context, builder, target, position, INDEX(1))
        return builder.atomic_rmw("add", pointer, value, "acq_rel")

    return types.int64, emit


@operation
def atomic_replace(span: Any, index: Any, expected: Any, new: Any) -> Lowering:
    """Set an int64 to `new` if it holds `expected`, and say whether it did."""

    def emit(context: Any, builder: Any, target: Any, position: Any, old: Any, value: Any) -> Any:
        pointer = element_pointer(context, builder, target, position, INDEX(1))
        return builder.extract_value(builder.cmpxchg(pointer, old, value, "acq_rel", "acquire"), 1)

    return types.boolean, emit
