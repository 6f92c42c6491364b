"""The decorators that mark Python functions as kernels, or as their helpers.

Compiled code releases the GIL, never allocates and counts no references. It sees each array as a
flat span (see `span.py`), also inside named tuples.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
Role: TypeAlias = Literal["inline", "subroutine"]

HELPERS: dict[Callable[..., Any], Role] = {}


def inline(function: Function) -> Function:
    """Let kernels call `function`, with positional arguments. Python can still call it too."""
    HELPERS[function] = "inline"
    return function


def subroutine(function: Function) -> Function:
    """Like `inline`, for a long function: it stays a call, so its code is generated once."""
    HELPERS[function] = "subroutine"
    return function


def operation(declaration: Function) -> Function:
    """Declare a function that exists only in kernels. `compiler/` holds its instructions."""

    @functools.wraps(declaration)
    def refuse(*arguments: Any) -> Any:
        raise TypeError(f"{declaration.__name__} can only be called from a kernel")

    return cast(Function, refuse)


class ArgumentMismatch(Exception):
    """A compiled entry refused its arguments, and ran nothing. It holds the value's number."""


class Kernel:
    """Calls the compiled function, through the entry that took the last call if that one fits."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._entry: Callable[..., Any] = self._refuse

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._entry(*arguments)
        except ArgumentMismatch:
            pass
        from quickwood.runtime.entries import entry_for  # It imports this module.

        entry = entry_for(self.function, arguments)
        if self.function.__annotations__:
            self._entry = entry
        return entry(*arguments)

    @staticmethod
    def _refuse(*arguments: Any) -> None:
        raise ArgumentMismatch

    def __reduce__(self) -> str:
        return self.function.__qualname__


def kernel(function: Function) -> Function:
    """Let Python call the compiled `function`, with the types that its annotations declare.

    `signatures.py` says which types there are. A test's kernel may have no annotations at all,
    and is then compiled for the types of each call.
    """
    return cast(Function, Kernel(function))
