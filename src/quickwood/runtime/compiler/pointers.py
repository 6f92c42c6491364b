"""The instructions behind `runtime/pointers.py`."""

from typing import Any

from llvmlite import ir
from numba.core import types

from quickwood.runtime import pointers
from quickwood.runtime.compiler.lowering import Lowering, native
from quickwood.runtime.compiler.span import INDEX, SpanType, make_span


@native(pointers.span_at)
def _span_at(address: Any, length: Any, scalar: Any) -> Lowering:
    def emit(context: Any, builder: Any, start: Any, count: Any, _: Any) -> Any:
        element = context.get_data_type(scalar.instance_type)
        return make_span(builder, builder.inttoptr(start, element.as_pointer()), count)

    return SpanType(scalar.instance_type), emit


@native(pointers.address_of)
def _address_of(span: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.ptrtoint(
        builder.extract_value(value, 0), INDEX
    )


@native(pointers.call_address)
def _call_address(address: Any, scalar: Any, *arguments: Any) -> Lowering:
    def emit(context: Any, builder: Any, target: Any, _: Any, *values: Any) -> Any:
        result = context.get_value_type(scalar.instance_type)
        prototype = ir.FunctionType(result, [value.type for value in values])
        return builder.call(builder.inttoptr(target, prototype.as_pointer()), values)

    return scalar.instance_type, emit


@native(pointers.python_table)
def _python_table() -> Lowering:
    def emit(context: Any, builder: Any) -> Any:
        table = builder.module.globals.get(pointers.TABLE_SYMBOL)
        if table is None:
            words = ir.ArrayType(INDEX, pointers.TABLE_LENGTH)
            table = ir.GlobalVariable(builder.module, words, pointers.TABLE_SYMBOL)
            table.linkage, table.initializer = "weak", words(None)
        first = builder.bitcast(table, INDEX.as_pointer())
        return make_span(builder, first, INDEX(pointers.TABLE_LENGTH))

    return SpanType(types.int64), emit
