"""A hash of all that a kernel's code depends on, and of little else.

It is taken from the live functions: their bytecode, and the helpers and constants that they name.
So comments, moved lines and plain Python in the same file leave it as it was.
"""

import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from quickwood.runtime import gateway
from quickwood.runtime.builds import CHECKS_BOUNDS
from quickwood.runtime.helpers import HELPERS
from quickwood.runtime.libraries import Export
from quickwood.runtime.signatures import describe

_MAKES_NO_CODE = {"__init__", "__main__", "fingerprint", "linking", "package", "store"}


@functools.cache
def _toolchain() -> str:
    try:
        versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    except importlib.metadata.PackageNotFoundError as error:
        raise ImportError(
            "A checkout compiles with Numba: run `pip install --editable .`"
        ) from error
    paths = [p for p in sorted(Path(__file__).parent.glob("*.py")) if p.stem not in _MAKES_NO_CODE]
    sources = b"".join(path.read_bytes() for path in [*paths, Path(gateway.__file__)])
    return (
        f"{versions} {sys.version_info[:2]} {CHECKS_BOUNDS} {hashlib.sha256(sources).hexdigest()}"
    )


@functools.cache
def _file_hash(path: str) -> str:
    """Of the file that declares an operation, as a test keeps the instructions there too."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _named_values(function: Any) -> dict[str, Any]:
    """What its code may mean by each name. Some are only attributes' names, which does no harm."""
    names, scope = list(_names_in(function.__code__)), function.__globals__
    values = {name: scope[name] for name in names if name in scope}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    values |= zip(function.__code__.co_freevars, cells, strict=True)
    for owner, value in list(values.items()):
        if isinstance(value, ModuleType) and value is not np:
            values |= {
                f"{owner}.{name}": vars(value)[name] for name in names if name in vars(value)
            }
    return values


def _spelled(value: Any) -> str:
    if isinstance(value, CodeType):
        names = value.co_names, value.co_freevars, value.co_argcount
        return f"{value.co_code.hex()} {names} {_spelled(value.co_consts)}"
    if isinstance(value, tuple):
        return f"{_spelled(type(value))}({', '.join(map(_spelled, value))})"
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype.descr} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, int | float | str | bytes | np.dtype | None):
        return repr(value)
    if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        return f"{value.__name__} {_file_hash(value.__wrapped__.__code__.co_filename)}"
    members = getattr(value, "_fields", None) or getattr(value, "__members__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)
    return f"{getattr(value, '__module__', '')}.{name} {members if isinstance(value, type) else ''}"


def functions_reached(function: Callable[..., Any]) -> dict[Callable[..., Any], str]:
    """The function and every helper that it may call, each with a spelling of its code."""
    found, pending = {}, [function]
    while pending:
        current = pending.pop()
        if current not in found:
            found[current], helpers = _spelled_function(current)
            pending += helpers
    return found


@functools.cache
def _spelled_function(function: Any) -> tuple[str, list[Callable[..., Any]]]:
    values, code = _named_values(function), function.__code__
    constants = tuple(None if value is function.__doc__ else value for value in code.co_consts)
    words = [
        function.__qualname__,
        HELPERS.get(function),
        _spelled(code.replace(co_consts=constants)),
    ]
    words += [f"{name}={_spelled(value)}" for name, value in values.items()]
    return repr(words), [value for value in values.values() if callable(value) and value in HELPERS]


def fingerprint(export: Export) -> str:
    kinds = describe(export.signature) if export.signature else ""
    parts = _toolchain(), export.symbol, kinds, *functions_reached(export.function).values()
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
