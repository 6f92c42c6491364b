"""Compiles the CPU's `@inline` and `@subroutine` helpers for the GPU, from the same source.

The operations on spans and vectors are generic LLVM, which CUDA's compiler takes as they are.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.core import Program, ProgramOptions
from llvmlite import ir
from numba import cuda, from_dtype
from numba.core import cgutils, types
from numba.core.imputils import builtin_registry
from numba.cuda.compiler import compile_cuda
from numba.cuda.core import config
from numba.cuda.descriptor import cuda_target

from quickwood.backends.cuda import instructions  # noqa: F401  It registers the operations.
from quickwood.backends.cuda.rebinding import rebound
from quickwood.backends.cuda.threads import WARP_SIZE, Thread
from quickwood.runtime.compiler.frontend import widened
from quickwood.runtime.compiler.lowering import Lowering, native
from quickwood.runtime.compiler.ranges import with_plain_ranges
from quickwood.runtime.compiler.span import SpanType, make_span
from quickwood.runtime.helpers import HELPERS, operation

_SCALARS = {"bool": types.boolean, "int": types.int64, "float": types.float64}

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


def _adapt(module: Any) -> None:
    """Fuse every `multiply_add`, and read vectors by the element rather than by the byte."""
    for function in list(module.functions):
        for step in (step for block in function.blocks for step in block.instructions):
            if isinstance(step, ir.LoadInstr | ir.StoreInstr) and step.align == 1:
                moved = step.operands[-1].type.pointee
                if isinstance(moved, ir.VectorType):
                    lane = moved.element
                    step.align = getattr(lane, "width", 32 + 32 * (lane == ir.DoubleType())) // 8
            elif isinstance(step, ir.CallInstr) and "fmuladd" in getattr(step.callee, "name", ""):
                name = step.callee.name.replace("fmuladd", "fma")
                step.callee = cgutils.get_or_insert_function(module, step.callee.ftype, name)


@functools.cache
def for_device(helper: Callable[..., Any]) -> Callable[..., Any]:
    """What device code calls in the helper's place. An operation serves as it is."""
    if helper not in HELPERS:
        return helper

    @functools.cache
    def compiled(argument_types: tuple[Any, ...]) -> Any:
        source = with_plain_ranges(rebound(helper, for_device))
        capability = config.CUDA_DEFAULT_PTX_CC  # The kernel that links it decides the real one.
        result = compile_cuda(source, None, argument_types, forceinline=True, cc=capability)
        _adapt(result.library._module)
        return result

    def call(*given: Any) -> Lowering:
        result = compiled(given)

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            library = context.active_code_library
            library.add_linking_library(result.library)
            # CUDA would fuse products with sums where the CPU does not, and near ties would differ.
            library._nvvm_options = {**library._nvvm_options, "fma": False}
            return context.call_internal(builder, result.fndesc, result.signature, values)

        return result.signature.return_type, emit

    def stand_in(*arguments: Any) -> Any:
        raise TypeError(f"{helper.__name__} was compiled for the GPU")

    stand_in.__name__ = stand_in.__qualname__ = helper.__name__
    native(stand_in, prepare=widened)(call)
    return stand_in


@operation
def _as_span(array: Any) -> Any:
    """One of numba-cuda's arrays as a span."""


@native(_as_span)
def _span_of_array(array: Any) -> Lowering:
    def emit(context: Any, builder: Any, value: Any) -> Any:
        parts = context.make_array(array)(context, builder, value)
        return make_span(builder, parts.data, parts.nitems)

    return SpanType(array.dtype), emit


def _type_of(outline: Any) -> Any:
    if isinstance(outline, tuple):
        return types.BaseTuple.from_types(list(map(_type_of, outline)), type(outline))
    return _SCALARS[outline] if isinstance(outline, str) else SpanType(from_dtype(outline))


def ptx_of(
    function: Callable[..., None], outline: Any, block_size: int, capability: tuple[int, int]
) -> str:
    """The kernel's assembly, whose entry has the function's name."""
    body = for_device(function)
    whole: Any = np.int64

    def entry(arguments: Any) -> None:
        number, block = whole(cuda.threadIdx.x), whole(cuda.blockIdx.x)
        thread = Thread(
            number, number & WARP_SIZE - 1, number // WARP_SIZE, block, whole(WARP_SIZE),
            whole(block_size), whole(cuda.gridDim.x),
            _as_span(cuda.shared.array(0, np.int64)),
        )  # fmt: skip
        body(thread, *arguments)

    ptx, _ = cuda.compile_ptx(
        entry, (_type_of(outline),), cc=capability, device=False, abi="numba",
        launch_bounds=(block_size, 1),
    )  # fmt: skip
    return ptx.replace(re.findall(r"\.entry (\S+)\(", ptx)[0], function.__name__)


def compile_kernel(
    function: Callable[..., None], outline: Any, block_size: int, capability: tuple[int, int]
) -> bytes:
    """Machine code. A driver that is older than the compiler could not assemble the PTX."""
    ptx = ptx_of(function, outline, block_size, capability)
    options = ProgramOptions(arch="sm_{}{}".format(*capability))
    return bytes(Program(ptx, "ptx", options).compile("cubin").code)
