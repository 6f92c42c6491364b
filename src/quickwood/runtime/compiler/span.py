"""The instructions behind `runtime/span.py`."""

import operator
from typing import Any

from llvmlite import ir
from numba.core import callconv, cgutils, types
from numba.core.datamodel import models
from numba.extending import register_model

from quickwood.runtime import span as spans
from quickwood.runtime.builds import CHECKS_BOUNDS
from quickwood.runtime.compiler.lowering import Lowering, native

INDEX = ir.IntType(64)


class SpanType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"span({dtype})")


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        members = [("data", types.CPointer(span.dtype)), ("length", types.int64)]
        super().__init__(manager, span, members)


def make_span(builder: Any, pointer: Any, length: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, [pointer, length])


def _fail(context: Any, builder: Any, message: str) -> None:
    """Return as from an exception, with a C string where Numba would put a pickle."""
    target = context.call_conv._get_excinfo_argument(builder.function)
    text = context.insert_const_string(builder.module, message)
    builder.store(builder.bitcast(text, target.type.pointee), target)
    builder.ret(callconv.RETCODE_USEREXC)


def element_pointer(context: Any, builder: Any, span: Any, index: Any, count: Any) -> Any:
    """The address of `span[index]`, from which `count` elements will be touched."""
    index = builder.sext(index, INDEX)
    if CHECKS_BOUNDS:
        length = builder.extract_value(span, 1)
        outside = builder.or_(
            builder.icmp_unsigned(">", index, length),
            builder.icmp_unsigned(">", count, builder.sub(length, index)),
        )
        with cgutils.if_unlikely(builder, outside):
            _fail(context, builder, f"out of bounds in {builder.module.name}")
    return builder.gep(builder.extract_value(span, 0), [index], inbounds=True)


@native(spans.view)
def _view(span: Any, scalar: Any) -> Lowering:
    dtype = scalar.instance_type

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        target = context.get_data_type(dtype)
        size = context.get_abi_sizeof(context.get_data_type(span.dtype))
        size = builder.mul(builder.extract_value(value, 1), INDEX(size))
        pointer = builder.bitcast(builder.extract_value(value, 0), target.as_pointer())
        return make_span(builder, pointer, builder.udiv(size, INDEX(dtype.bitwidth // 8)))

    return SpanType(dtype), emit


@native(spans.aligned)
def _aligned(span: Any) -> Lowering:
    def emit(context: Any, builder: Any, value: Any) -> Any:
        pointer, length = cgutils.unpack_tuple(builder, value, 2)
        skipped = builder.and_(builder.neg(builder.ptrtoint(pointer, INDEX)), INDEX(63))
        return make_span(builder, builder.gep(pointer, [skipped]), builder.sub(length, skipped))

    return span, emit


@native(spans.on_stack)
def _on_stack(length: Any, scalar: Any) -> Lowering:
    dtype, size = scalar.instance_type, length.literal_value

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            element = context.get_data_type(dtype)
            block = builder.alloca(ir.ArrayType(element, size))
            block.align = 64
        return make_span(builder, builder.bitcast(block, element.as_pointer()), INDEX(size))

    return SpanType(dtype), emit


@native(len, SpanType)
def _length(span: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.extract_value(value, 1)


@native(operator.getitem, SpanType, types.Integer)
def _get(span: Any, index: Any) -> Lowering:
    # Integers widen as they are read, so that variables keep one type and helpers one signature.
    widens = isinstance(span.dtype, types.Integer) and span.dtype.bitwidth < 64
    result = types.int64 if widens else span.dtype

    def emit(context: Any, builder: Any, value: Any, position: Any) -> Any:
        position = context.cast(builder, position, index, types.int64)
        pointer = element_pointer(context, builder, value, position, INDEX(1))
        return context.cast(
            builder, context.unpack_value(builder, span.dtype, pointer), span.dtype, result
        )

    return result, emit


@native(operator.setitem, SpanType, types.Integer, types.Type)
def _set(span: Any, index: Any, item: Any) -> Lowering:
    def emit(context: Any, builder: Any, value: Any, position: Any, new: Any) -> None:
        position = context.cast(builder, position, index, types.int64)
        pointer = element_pointer(context, builder, value, position, INDEX(1))
        new = context.cast(builder, new, item, span.dtype)
        context.pack_value(builder, span.dtype, new, pointer)

    return types.none, emit


@native(operator.getitem, SpanType, types.SliceType)
def _slice(span: Any, bounds: Any) -> Lowering:
    def emit(context: Any, builder: Any, value: Any, given: Any) -> Any:
        given = context.make_helper(builder, bounds, given)
        is_open = builder.icmp_signed("==", given.stop, INDEX(2**63 - 1))
        stop = builder.select(is_open, builder.extract_value(value, 1), given.stop)
        length = builder.sub(stop, given.start)
        pointer = element_pointer(context, builder, value, given.start, length)
        return make_span(builder, pointer, length)

    return None if bounds.has_step else (span, emit)


@native(spans.element_size)
def _element_size(span: Any) -> Lowering:
    return types.int64, lambda *_: INDEX(span.dtype.bitwidth // 8)
