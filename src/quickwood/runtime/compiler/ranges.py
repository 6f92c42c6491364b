"""What `range` means in kernels: a plain counter, which LLVM can unroll and vectorise.

Numba's own range keeps a second counter that steps conditionally, and costs several instructions
in every loop that LLVM does not see through.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, register_model

from quickwood.runtime.compiler.lowering import Lowering, native
from quickwood.runtime.compiler.span import INDEX
from quickwood.runtime.helpers import operation


class _CounterType(types.SimpleIteratorType):
    pass


_COUNTER = _CounterType("counter", types.int64)


@register_model(_CounterType)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, kind: _CounterType) -> None:
        members = [
            ("next", types.CPointer(types.int64)),
            ("stop", types.int64),
            ("step", types.int64),
        ]
        super().__init__(manager, kind, members)


@operation
def counter(*bounds: int) -> Any:
    """Counts as `range` does."""


@native(counter)
def _counter(*bounds: Any) -> Lowering:
    def emit(context: Any, builder: Any, *values: Any) -> Any:
        given = [
            context.cast(builder, *pair, types.int64) for pair in zip(values, bounds, strict=True)
        ]
        start, stop, step = ([INDEX(0)] * (len(given) == 1) + given + [INDEX(1)])[:3]
        position = cgutils.alloca_once_value(builder, start)
        return cgutils.make_anonymous_struct(builder, [position, stop, step])

    return _COUNTER, emit


def with_plain_ranges(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the function that calls `counter` wherever it says `range`."""
    code = function.__code__
    names = tuple("_counter" if name == "range" else name for name in code.co_names)
    scope = {**function.__globals__, "_counter": counter}
    return FunctionType(code.replace(co_names=names), scope, closure=function.__closure__)


def _start(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return values[0]


def _advance(context: Any, builder: Any, call: Any, values: Any, result: Any) -> None:
    position, stop, step = cgutils.unpack_tuple(builder, values[0], 3)
    current = builder.load(position)
    is_before, is_after = (builder.icmp_signed(symbol, current, stop) for symbol in "<>")
    result.set_valid(builder.select(builder.icmp_signed(">", step, INDEX(0)), is_before, is_after))
    result.yield_(current)
    builder.store(builder.add(current, step, flags=["nsw"]), position)


lower_builtin("getiter", _CounterType)(_start)
lower_builtin("iternext", _CounterType)(iternext_impl(RefType.UNTRACKED)(_advance))
