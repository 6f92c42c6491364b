"""Copies of functions that call other versions of Quickwood's helpers."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from quickwood.runtime import lowering

Function = Callable[..., Any]


def _is_helper(value: Any) -> bool:
    """Rather than an operation, which is written as instructions and serves any target."""
    is_ours = isinstance(value, FunctionType) and value.__module__.startswith("quickwood.")
    return is_ours and value.__globals__ is not vars(lowering)


def rebound(function: Function, replace: Callable[[Function], Function]) -> Function:
    scope = dict(function.__globals__)
    for name in function.__code__.co_names:
        if _is_helper(scope.get(name)):
            scope[name] = replace(scope[name])
    return FunctionType(function.__code__, scope, function.__name__)
