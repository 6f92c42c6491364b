"""The decorators that mark Python functions as kernels, or as their helpers.

Compiled code releases the GIL, never allocates and counts no references. It sees each array as a
flat span (see `span.py`), also inside named tuples.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

from quickwood.runtime.entries import ArgumentMismatch, entry_for
from quickwood.runtime.helpers import Function, inline, subroutine

__all__ = ["Kernel", "inline", "kernel", "subroutine"]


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
