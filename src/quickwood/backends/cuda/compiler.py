"""Compiles the CPU's `@inline` and `@subroutine` helpers for the GPU, from the same source.

The operations on spans and vectors are generic LLVM, which CUDA's compiler takes as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import builtin_registry
from numba.cuda.compiler import compile_cuda
from numba.cuda.core import config
from numba.cuda.descriptor import cuda_target

from quickwood.backends.cuda.rebinding import rebound
from quickwood.runtime.lowering import Lowering, native
from quickwood.runtime.ranges import with_plain_ranges
from quickwood.runtime.span import SpanType, make_span

# A GPU reserves every thread's stack in advance, so the radix sort gets fewer counters.
_CONSTANTS = {"quickwood.runtime.sorting": {"_MAX_DIGIT": 6, "_COUNTERS": 64}}

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 looks it up as it loads, and NumPy 2.5 has none.
    vars(np)["row_stack"] = np.vstack
    try:
        cuda_target.target_context.refresh()
    finally:
        del vars(np)["row_stack"]

# numba-cuda adopts our other operations, but takes the loop counter's step for one of Numba's.
cuda_target.target_context.insert_func_defn(
    (emit, name, kinds)
    for emit, name, kinds in builtin_registry.functions
    if name == "iternext" and kinds[0].__module__.startswith("quickwood.")
)


def _widened(kind: Any) -> Any:
    kind = types.unliteral(kind)
    return types.int64 if isinstance(kind, types.Integer) and kind != types.uint64 else kind


def _with_spans(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return SpanType(kind.dtype)
    if not isinstance(kind, types.BaseNamedTuple):
        return kind
    return types.BaseTuple.from_types(list(map(_with_spans, kind)), kind.instance_class)


def _to_spans(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        return make_span(builder, array.data, array.nitems)
    if _with_spans(kind) == kind:
        return value
    members = zip(cgutils.unpack_tuple(builder, value, len(kind)), kind, strict=True)
    converted = [_to_spans(context, builder, *member) for member in members]
    return context.make_tuple(builder, _with_spans(kind), converted)


def _adapt(module: Any) -> None:
    """Fuse every `multiply_add`, and read vectors by the element rather than by the byte."""
    for function in list(module.functions):
        for step in (step for block in function.blocks for step in block.instructions):
            if isinstance(step, ir.LoadInstr | ir.StoreInstr) and step.align == 1:
                moved = step.operands[-1].type.pointee
                if isinstance(moved, ir.VectorType):
                    lane = moved.element
                    step.align = getattr(lane, "width", 32 + 32 * (lane == ir.DoubleType())) // 8
            elif isinstance(step, ir.CallInstr) and step.callee.name.startswith("llvm.fmuladd"):
                name = step.callee.name.replace("fmuladd", "fma")
                step.callee = cgutils.get_or_insert_function(module, step.callee.ftype, name)


@functools.cache
def for_device(helper: Callable[..., Any]) -> Callable[..., Any]:
    """What device code calls in the helper's place."""

    @functools.cache
    def compiled(argument_types: tuple[Any, ...]) -> Any:
        source = with_plain_ranges(rebound(helper, for_device))
        source.__globals__.update(_CONSTANTS.get(helper.__module__, {}))
        capability = config.CUDA_DEFAULT_PTX_CC  # The kernel that links it decides the real one.
        result = compile_cuda(source, None, argument_types, forceinline=True, cc=capability)
        _adapt(result.library._module)
        return result

    def call(*given: Any) -> Lowering:
        result = compiled(tuple(map(_with_spans, given)))

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            library = context.active_code_library
            library.add_linking_library(result.library)
            # CUDA would fuse products with sums where the CPU does not, and near ties would differ.
            library._nvvm_options = {**library._nvvm_options, "fma": False}
            spans = [_to_spans(context, builder, *pair) for pair in zip(values, given, strict=True)]
            return context.call_internal(builder, result.fndesc, result.signature, spans)

        return result.signature.return_type, emit

    def stand_in(*arguments: Any) -> Any:
        raise TypeError(f"{helper.__name__} was compiled for the GPU")

    stand_in.__name__ = stand_in.__qualname__ = helper.__name__
    native(stand_in, prepare=_widened)(call)
    return stand_in
