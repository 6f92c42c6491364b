"""Copies of functions that call other versions of Quickwood's helpers."""

import dis
from collections.abc import Callable
from types import FunctionType
from typing import Any

Function = Callable[..., Any]


def rebound(function: Function, replace: Callable[[Function], Function]) -> Function:
    """A copy that calls `replace(other)` in place of each function that it names."""
    scope = dict(function.__globals__)
    steps = dis.get_instructions(function)
    for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}:
        if isinstance(scope.get(name), FunctionType):
            scope[name] = replace(scope[name])
    return FunctionType(function.__code__, scope, function.__name__)
