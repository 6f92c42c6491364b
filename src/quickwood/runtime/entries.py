"""Makes the built-in functions that call kernels, and words the error when none fits a call."""

import ctypes
import functools
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.runtime import gateway
from quickwood.runtime.libraries import GATEWAY, Export, installed_library
from quickwood.runtime.pointers import TABLE_LENGTH, TABLE_SYMBOL
from quickwood.runtime.signatures import (
    SCALARS,
    Fields,
    Kind,
    Signature,
    declared_signatures,
    signature_of_call,
)

_SCALAR_CODES = dict(
    zip(SCALARS, (gateway.INT, gateway.FLOAT, gateway.BOOL, gateway.NONE), strict=True)
)
_METH_FASTCALL = 0x80
_NAME = ctypes.c_char_p(b"kernel")


class ArgumentMismatch(Exception):
    """A compiled entry refused its arguments, and ran nothing. It holds the value's number."""


def _library_with(export: Export) -> ctypes.CDLL:
    function, library = export.function, installed_library()
    if library and function.__module__.startswith("quickwood.") and function.__annotations__:
        return library
    from quickwood.runtime.compiler.store import own_library  # Only a checkout needs it.

    return ctypes.CDLL(str(own_library(export)))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _method_definition() -> int:
    """Load the gateway, fill its table, and return the address of its `PyMethodDef`."""
    probe, header = np.zeros(1), object.__basicsize__
    if ctypes.c_int64.from_address(id(probe) + header + gateway.DTYPE).value != id(probe.dtype):
        raise ImportError(f"This Quickwood cannot read the arrays of NumPy {np.__version__}")
    library = _library_with(GATEWAY)
    words: list[Any] = [_address(ctypes.pythonapi[name]) for name in gateway.FUNCTIONS]
    words += map(
        id, (None, False, True, np.False_, np.True_, np.ndarray, ArgumentMismatch, IndexError)
    )
    words += header, tuple.__basicsize__
    (ctypes.c_int64 * TABLE_LENGTH).in_dll(library, TABLE_SYMBOL)[: len(words)] = words
    function = _address(library[GATEWAY.symbol])
    definition = (ctypes.c_int64 * 4)(_address(_NAME), function, _METH_FASTCALL, 0)
    # Python reads it for as long as any entry lives, even while the interpreter shuts down.
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(definition)
    return ctypes.addressof(definition)


def _values(signature: Signature) -> list[tuple[tuple[str, ...], Kind]]:
    """The path of names to each value, and its kind, in the order of a plan's steps."""
    values: list[tuple[tuple[str, ...], Kind]] = [((), signature)]
    for path, kind in values:
        if isinstance(kind, Fields):
            values += zip([(*path, name) for name in kind.names], kind.kinds, strict=False)
    return values[1:]


def _built_in(signature: Signature, address: int) -> Callable[..., Any]:
    """The plan holds the addresses of dtypes and classes, so the signature must stay alive."""
    values, n_placed = _values(signature), len(signature.names)
    if len(values) > gateway.MAX_STEPS:
        raise TypeError(f"A kernel takes at most {gateway.MAX_STEPS} values, fields included")
    plan = [address, n_placed, len(values)]
    for _, kind in values:
        if isinstance(kind, Fields):
            plan += gateway.TUPLE, id(kind.owner), n_placed, len(kind.names)
            n_placed += len(kind.names)
        elif isinstance(kind, np.dtype):
            plan += gateway.ARRAY, id(kind), 0, 0
        else:
            plan += _SCALAR_CODES[kind], 0, 0, 0
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(_method_definition(), np.array(plan, np.int64), None)


class _Variant:
    """One signature of a kernel. Its code is loaded only once a call is known to fit it."""

    def __init__(self, export: Export, signature: Signature) -> None:
        self._export, self.signature = export, signature
        self.check = _built_in(signature, 0)
        self._entry: Callable[..., Any] | None = None

    def entry(self) -> Callable[..., Any]:
        if self._entry is None:
            address = _address(_library_with(self._export)[self._export.symbol])
            self._entry = _built_in(self.signature, address)
        return self._entry


_VARIANTS: dict[Export, _Variant] = {}


def _variant(function: Callable[..., Any], signature: Signature) -> _Variant:
    export = Export(function, signature)
    return _VARIANTS.get(export) or _VARIANTS.setdefault(export, _Variant(export, signature))


def _in_words(kind: Kind) -> str:
    if isinstance(kind, Fields):
        kind = kind.owner
    if isinstance(kind, np.dtype):
        return f"a C-contiguous array of {kind}"
    return kind.__name__


def _complaint(signature: Signature, number: int, arguments: tuple[Any, ...]) -> str:
    if number < 0:
        return f"{len(signature.names)} arguments, not {len(arguments)}"
    path, kind = _values(signature)[number]
    value = functools.reduce(getattr, path[1:], arguments[signature.names.index(path[0])])
    if isinstance(value, np.ndarray):
        found = f"{'an' if value.flags.c_contiguous else 'a strided'} array of {value.dtype}"
    else:
        found = f"{type(value).__name__} {reprlib.repr(value)}"
    return f"{_in_words(kind)} as `{'.'.join(path)}`, not {found}"


def entry_for(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """The built-in function that runs the kernel on arguments of these types."""
    if function.__annotations__:
        signatures = declared_signatures(function)
    else:
        signatures = [signature_of_call(function, arguments)]
    refusals = []
    for signature in signatures:
        variant = _variant(function, signature)
        try:
            variant.check(*arguments)
        except ArgumentMismatch as mismatch:
            refusals.append((mismatch.args[0], signature))
        else:
            return variant.entry()
    number, nearest = max(refusals, key=lambda refusal: refusal[0])
    raise TypeError(f"{function.__name__} takes {_complaint(nearest, number, arguments)}")
