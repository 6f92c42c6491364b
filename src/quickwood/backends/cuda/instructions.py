"""The instructions behind the operations of `threads.py`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types

from quickwood.backends.cuda import threads
from quickwood.runtime.compiler.frontend import widened
from quickwood.runtime.compiler.lowering import Lowering, Rule, native
from quickwood.runtime.compiler.span import INDEX, element_pointer
from quickwood.runtime.compiler.vectors import VectorType

_INT = ir.IntType(32)


def _atomic(name: str) -> Rule:
    def rule(span: Any, index: Any, amount: Any) -> Lowering:
        def emit(context: Any, builder: Any, target: Any, position: Any, value: Any) -> Any:
            pointer = element_pointer(context, builder, target, position, INDEX(1))
            value = context.cast(builder, value, amount, span.dtype)
            held = builder.atomic_rmw(name, pointer, value, "monotonic")
            return context.cast(builder, held, span.dtype, types.int64)

        return types.int64, emit

    return rule


def _load_four_as(context: Any, builder: Any, values: Any, kind: Any, bits: int) -> Any:
    span, number = values
    pointer = element_pointer(context, builder, span, builder.mul(number, INDEX(4)), INDEX(4))
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=bits // 8)


def _load_four(span: Any, number: Any) -> Lowering:
    kind, bits = VectorType(span.dtype, 4), 4 * span.dtype.bitwidth
    return kind, lambda context, builder, *values: _load_four_as(
        context, builder, values, context.get_value_type(kind), bits
    )


def _load_joined(span: Any, number: Any) -> Lowering:
    bits = 4 * span.dtype.bitwidth
    return types.int64, lambda context, builder, *values: builder.zext(
        _load_four_as(context, builder, values, ir.IntType(bits), bits), INDEX
    )


def _ptx(builder: Any, text: str, constraints: str, result: Any, *values: Any) -> Any:
    """An instruction that the compiler may not move or copy."""
    kind = ir.FunctionType(result, [value.type for value in values])
    code = ir.InlineAsm(kind, text, ",".join([*constraints.split(), "~{memory}"]), side_effect=True)
    return builder.call(code, values, attrs=["convergent"])


def _statement(text: str) -> Rule:
    def emit(context: Any, builder: Any, *_: Any) -> None:
        _ptx(builder, text, "", ir.VoidType())

    return lambda *_: (types.none, emit)


def _poll(span: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: Any, source: Any, position: Any) -> Any:
        pointer = element_pointer(context, builder, source, position, INDEX(1))
        address = builder.ptrtoint(pointer, INDEX)
        return _ptx(builder, "ld.relaxed.gpu.u64 $0, [$1];", "=l l", INDEX, address)

    return types.int64, emit


def _preload(span: Any, index: Any) -> Lowering:
    def emit(context: Any, builder: Any, source: Any, position: Any) -> None:
        pointer = element_pointer(context, builder, source, position, INDEX(1))
        _ptx(builder, "prefetch.L1 [$0];", "l", ir.VoidType(), builder.ptrtoint(pointer, INDEX))

    return types.none, emit


def _from_lane(thread: Any, value: Any, lane: Any) -> Lowering:
    text = """{ .reg .b32 low, high;
        mov.b64 {low, high}, $1;
        shfl.sync.idx.b32 low, low, $2, 31, -1;
        shfl.sync.idx.b32 high, high, $2, 31, -1;
        mov.b64 $0, {low, high}; }"""
    return types.int64, lambda context, builder, _, own, source: _ptx(
        builder, text, "=l l r", INDEX, own, builder.trunc(source, _INT)
    )


def _lanes_where(thread: Any, condition: Any) -> Lowering:
    text = "{ .reg .pred holds; setp.ne.u32 holds, $1, 0; vote.sync.ballot.b32 $0, holds, -1; }"
    return types.int64, lambda context, builder, _, holds: builder.zext(
        _ptx(builder, text, "=r r", _INT, builder.zext(holds, _INT)), INDEX
    )


def _opaque(number: Any) -> Lowering:
    return types.int64, lambda context, builder, value: builder.zext(
        _ptx(builder, "mov.u32 $0, $1;", "=r r", _INT, builder.trunc(value, _INT)), INDEX
    )


_RULES: dict[Callable[..., Any], Rule] = {
    # The first four are generic LLVM, which a CPU runs too.
    threads.add_atomically: _atomic("add"),
    threads.raise_atomically: _atomic("max"),
    threads.load_four: _load_four,
    threads.load_joined: _load_joined,
    threads.sync_warp: _statement("bar.warp.sync -1;"),
    # Unlike `bar.sync`, it lets the lanes of a warp arrive apart.
    threads.sync_block: _statement("barrier.sync 0;"),
    threads.fence: _statement("fence.acq_rel.gpu;"),
    threads.poll: _poll,
    threads.preload: _preload,
    threads.from_lane: _from_lane,
    threads.lanes_where: _lanes_where,
    threads.opaque: _opaque,
}
for _operation, _rule in _RULES.items():
    native(_operation, prepare=widened)(_rule)
