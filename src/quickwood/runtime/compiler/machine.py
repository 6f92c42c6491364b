"""The instructions behind `runtime/machine.py`."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from quickwood.runtime import machine
from quickwood.runtime.compiler.backend import WIDE_SYMBOL
from quickwood.runtime.compiler.lowering import Lowering, native
from quickwood.runtime.compiler.span import INDEX, element_pointer

_INT = ir.IntType(32)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    prototype = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


@native(machine.bit_length)
def _bit_length(number: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.sub(
        INDEX(64), builder.ctlz(value, cgutils.false_bit)
    )


@native(machine.count_ones)
def _count_ones(number: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.ctpop(value)


@native(machine.trailing_zeros)
def _trailing_zeros(number: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.cttz(value, cgutils.false_bit)


@native(machine.has_wide_vectors)
def _has_wide_vectors() -> Lowering:
    return types.boolean, lambda context, builder: _call(builder, WIDE_SYMBOL, cgutils.bool_t)


@native(machine.rarely)
def _rarely(condition: Any) -> Lowering:
    return types.boolean, lambda context, builder, value: _call(
        builder, "llvm.expect.i1", value.type, value, cgutils.false_bit
    )


@native(machine.prefetch)
def _prefetch(span: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: Any, source: Any, position: Any) -> None:
        pointer = builder.gep(builder.extract_value(source, 0), [position])
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))

    return types.none, emit


@native(machine.yield_core)
def _yield_core() -> Lowering:
    def emit(context: Any, builder: Any) -> None:
        _call(builder, "sched_yield", _INT)

    return types.none, emit


@native(machine.atomic_load)
def _atomic_load(span: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: Any, source: Any, position: Any) -> Any:
        pointer = element_pointer(context, builder, source, position, INDEX(1))
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64, emit


@native(machine.atomic_add)
def _atomic_add(span: Any, index: Any, amount: Any) -> Lowering:
    def emit(context: Any, builder: Any, target: Any, position: Any, value: Any) -> Any:
        pointer = element_pointer(context, builder, target, position, INDEX(1))
        return builder.atomic_rmw("add", pointer, value, "acq_rel")

    return types.int64, emit


@native(machine.atomic_replace)
def _atomic_replace(span: Any, index: Any, expected: Any, new: Any) -> Lowering:
    def emit(context: Any, builder: Any, target: Any, position: Any, old: Any, value: Any) -> Any:
        pointer = element_pointer(context, builder, target, position, INDEX(1))
        return builder.extract_value(builder.cmpxchg(pointer, old, value, "acq_rel", "acquire"), 1)

    return types.boolean, emit
