"""From a kernel's Python to LLVM IR that suits every platform, by way of Numba's compiler."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from quickwood.runtime import gateway
from quickwood.runtime.compiler import machine, pointers, vectors  # noqa: F401  They register.
from quickwood.runtime.compiler.lowering import Lowering, native
from quickwood.runtime.compiler.ranges import with_plain_ranges
from quickwood.runtime.compiler.references import ReferenceType, read_field
from quickwood.runtime.compiler.span import INDEX
from quickwood.runtime.helpers import HELPERS, Role
from quickwood.runtime.libraries import Export


class _UnoptimisedLibrary(JITCodeLibrary):
    """Holds a function's IR for linking into its callers.

    Numba would optimise and generate code for each helper, and again within each of its callers.
    Doing so once, in the kernel, cuts compile time several times.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def widened(kind: Any) -> Any:
    """Helpers take integers as int64, so that each is compiled once."""
    kind = types.unliteral(kind)
    return types.int64 if isinstance(kind, types.Integer) and kind != types.uint64 else kind


@functools.cache
def _compiled(function: Callable[..., Any], role: Role, argument_types: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites = True
    flags.nrt = False
    flags.error_model = "numpy"
    flags.forceinline = role == "inline"
    context = cpu_target.target_context
    library = _UnoptimisedLibrary(context.codegen(), function.__qualname__)
    source = with_plain_ranges(function)
    result = compiler.compile_extra(
        cpu_target.typing_context, context, source, argument_types, None, flags, {}, library
    )
    if role != "inline":
        library.get_function(result.fndesc.mangled_name).add_function_attribute("noinline")
    return result


@functools.cache
def _register(helper: Callable[..., Any], role: Role) -> None:
    def call(*argument_types: Any) -> Lowering:
        result = _compiled(helper, role, argument_types)

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, result.signature, values)

        return result.signature.return_type, emit

    native(helper, prepare=widened)(call)


def _coded(context: Any, builder: Any, value: Any, kind: Any) -> tuple[Any, Any]:
    """A result as the code and the word that the gateway wraps."""
    if kind == types.none:
        return INDEX(gateway.NONE), INDEX(0)
    if isinstance(kind, types.Float):
        number = context.cast(builder, value, kind, types.float64)
        return INDEX(gateway.FLOAT), builder.bitcast(number, INDEX)
    if not isinstance(kind, types.Boolean | types.Integer):
        raise TypeError(f"A kernel returns None, a scalar or a tuple of scalars, not {kind}")
    code = gateway.BOOL if isinstance(kind, types.Boolean) else gateway.INT
    return INDEX(code), context.cast(builder, value, kind, types.int64)


def _write_results(context: Any, builder: Any, results: Any, value: Any, kind: Any) -> None:
    if isinstance(kind, types.BaseTuple) and len(kind) <= gateway.MAX_RESULTS:
        words = [INDEX(len(kind))]
        for i, member in enumerate(kind):
            words += _coded(context, builder, builder.extract_value(value, i), member)
    else:
        words = [INDEX(gateway.BARE), *_coded(context, builder, value, kind)]
    for i, word in enumerate(words):
        builder.store(word, builder.gep(results, [INDEX(i)]))


def _call(context: Any, builder: Any, body: Any, values: Any) -> tuple[Any, Any]:
    callee, signature = context.declare_function(builder.module, body.fndesc), body.signature
    return context.call_conv.call_function(
        builder, callee, signature.return_type, signature.args, values
    )


def _define(module: Any, symbol: str, parameters: list[Any]) -> Any:
    function = ir.Function(module, ir.FunctionType(INDEX, parameters), symbol)
    return ir.IRBuilder(function.append_basic_block())


def _define_entry(context: Any, module: Any, export: Export) -> Any:
    """Define the C function `symbol`, and return the compiled body that it calls."""
    function, signature = export
    if signature is None:
        n_arguments = function.__code__.co_argcount
        body = _compiled(function, "inline", (types.int64,) * n_arguments)
        builder = _define(module, export.symbol, [INDEX] * n_arguments)
        builder.ret(_call(context, builder, body, builder.function.args)[1])
        return body
    arguments = ReferenceType(signature)
    body = _compiled(function, "subroutine", tuple(arguments.fields.values()))
    builder = _define(module, export.symbol, [INDEX.as_pointer()] * 2)
    block, results = builder.function.args
    values = [read_field(context, builder, arguments, block, name) for name in signature.names]
    status, result = _call(context, builder, body, values)
    with builder.if_then(status.is_error, likely=False):
        builder.ret(builder.ptrtoint(status.excinfoptr, INDEX))
    _write_results(context, builder, results, result, body.signature.return_type)
    builder.ret(INDEX(0))
    return body


def bitcode(export: Export) -> bytes:
    """The function with all its helpers, not yet optimised."""
    with global_compiler_lock:
        for helper, role in list(HELPERS.items()):
            _register(helper, role)
        context = cpu_target.target_context
        module = context.create_module(export.symbol)
        body = _define_entry(context, module, export)
        library = _UnoptimisedLibrary(context.codegen(), export.symbol)
        library.add_ir_module(module)
        library.add_linking_library(body.library)
        library.finalize()
        return library._final_module.as_bitcode()
