"""The decorators that mark the functions which kernels may call."""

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
