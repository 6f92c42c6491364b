"""The decorators that compile kernels.

Compiled code releases the GIL, never allocates and counts no references. It sees each array as a
flat span (see `span.py`), also inside named tuples.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from quickwood.runtime.arguments import Frozen, kernel_view
from quickwood.runtime.cache import KernelCache
from quickwood.runtime.lowering import Lowering, native
from quickwood.runtime.ranges import with_plain_ranges

Function = TypeVar("Function", bound=Callable[..., Any])
_ENTRY_POINTS: dict[Any, Any] = {}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for the lock forever.
    os.register_at_fork(
        before=global_compiler_lock._lock.acquire,
        after_in_parent=global_compiler_lock._lock.release,
        after_in_child=global_compiler_lock._lock._at_fork_reinit,
    )


class _UnoptimisedLibrary(JITCodeLibrary):
    """Holds a helper's IR for linking into kernels.

    Numba would optimise and generate code for each helper, and again within each of its callers.
    Doing so once, in the kernel, cuts compile time several times.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _widened(kind: Any) -> Any:
    """Helpers take integers as int64, so that each is compiled once."""
    kind = types.unliteral(kind)
    return types.int64 if isinstance(kind, types.Integer) and kind != types.uint64 else kind


def _helper(function: Function, always_inline: bool, is_optional: bool = False) -> Function:
    @functools.cache
    def compiled(argument_types: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.no_rewrites = True
        flags.nrt = False
        flags.error_model = "numpy"
        flags.forceinline = always_inline
        context = cpu_target.target_context
        library = _UnoptimisedLibrary(context.codegen(), function.__qualname__)
        source = with_plain_ranges(function)
        result = compiler.compile_extra(
            cpu_target.typing_context, context, source, argument_types, None, flags, {}, library
        )
        if not always_inline:
            library.get_function(result.fndesc.mangled_name).add_function_attribute("noinline")
        return result

    def call(*argument_types: Any) -> Lowering:
        if is_optional and argument_types[0] == types.none:
            return types.none, lambda *_: None
        result = compiled(argument_types)

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, result.signature, values)

        return result.signature.return_type, emit

    native(function, prepare=_widened)(call)
    return function


def inline(function: Function) -> Function:
    """Let kernels call `function`, with positional arguments. Python can still call it too."""
    return _helper(function, always_inline=True)


def subroutine(function: Function) -> Function:
    """Like `inline`, for a long function: it stays a call, so its code is generated once."""
    return _helper(function, always_inline=False)


def optional(function: Callable[..., None]) -> Callable[..., None]:
    """A subroutine with no result that is left out, uncompiled, if its first argument is None."""
    return _helper(function, always_inline=False, is_optional=True)


def kernel(function: Function) -> Function:
    """Compile `function` on its first call from Python, and keep the result on disk.

    Arguments are scalars, C-contiguous arrays and named tuples of those. Each combination of
    types compiles anew, and a read-only array is another type than a writable one.
    """
    body = subroutine(function)

    def entry(*arguments: Any) -> Any:
        return body(*kernel_view(arguments))

    entry.__name__ = entry.__qualname__ = function.__name__
    entry.__module__, entry.__doc__ = function.__module__, function.__doc__
    dispatcher = numba.njit(nogil=True, _nrt=False, no_cfunc_wrapper=True, no_rewrites=True)(entry)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


class BoundKernel:
    """A kernel whose first argument is one named tuple, and whose calls cost under a microsecond.

    The tuple is laid out once, and no call checks types. So in every call of the kernel with that
    type of tuple, the caller must make the other arguments itself, with the same types.
    """

    def __init__(self, function: Callable[..., Any], first: Frozen) -> None:
        self._function: Any = function
        self._first, self._key = first, (function, first._numba_type_)
        self._entry: Any = _ENTRY_POINTS.get(self._key)

    def __call__(self, *others: Any) -> Any:
        arguments = self._first, *others
        if self._entry is None:
            kinds = self._function.typeof_pyval(arguments)
            self._entry = _ENTRY_POINTS[self._key] = self._function.compile((kinds,))
        return self._entry(arguments)
