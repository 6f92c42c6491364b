"""Copies of functions that call other versions of Quickwood's helpers."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from quickwood.runtime import lowering
from quickwood.runtime.jit import kernel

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


def _on_host(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_on_host, value))
    return int(value) if isinstance(value, np.integer) else getattr(value, "_ary", value)


@functools.cache
def for_simulator(helper: Function) -> Function:
    """The simulator runs a kernel as Python. Its helpers stay compiled, so that they have the
    integer widths and the rounding that they have on a GPU."""
    compiled = kernel(rebound(helper, lambda same: same))
    return lambda *arguments: compiled(*map(_on_host, arguments))
