"""The types that a kernel takes, read from its annotations.

A parameter is an `int`, a `float`, a `bool`, `None`, a C-contiguous array of one dtype (see
`arrays.py`), or a named tuple of such things. A union gives a signature for each alternative. Equal
unions take the same alternative throughout a signature, as a type variable would.
"""

import functools
import itertools
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Kind: TypeAlias = Any  # One of `SCALARS`, an array's dtype, or `Fields`.
SCALARS = (int, float, bool, types.NoneType)


class Fields(NamedTuple):
    """A named tuple's type. A signature is the same thing for a call, with no `owner`."""

    owner: type | None
    names: tuple[str, ...]
    kinds: tuple[Kind, ...]


Signature: TypeAlias = Fields


def _is_named_tuple(annotation: Any) -> bool:
    return isinstance(annotation, type) and hasattr(annotation, "_fields")


def _is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


@functools.cache
def _annotations(owner: Any) -> dict[str, Any]:
    found = typing.get_type_hints(owner, include_extras=True)
    names = owner._fields if _is_named_tuple(owner) else _parameters(owner)
    return {name: found.get(name) for name in names}


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _unions(owner: Any) -> Iterator[Any]:
    for annotation in _annotations(owner).values():
        if _is_union(annotation):
            yield annotation
        for alternative in typing.get_args(annotation) if _is_union(annotation) else [annotation]:
            if _is_named_tuple(alternative):
                yield from _unions(alternative)


def _fields(owner: Any, choices: Mapping[Any, Any]) -> Fields:
    kinds: list[Kind] = []
    for name, annotation in _annotations(owner).items():
        annotation = choices.get(annotation, annotation)
        if annotation in SCALARS:
            kinds.append(annotation)
        elif _is_named_tuple(annotation):
            kinds.append(_fields(annotation, choices))
        elif typing.get_origin(annotation) is typing.Annotated:
            kinds.append(np.dtype(annotation.__metadata__[-1]))
        else:
            raise TypeError(
                f"`{name}` of {owner.__module__}.{owner.__name__} reaches a kernel, so it needs an "
                "exact annotation, such as `int`, `Int32s` or `Annotated[Array, NODE]`"
            )
    return Fields(owner if _is_named_tuple(owner) else None, (*_annotations(owner),), (*kinds,))


@functools.cache
def declared_signatures(function: Callable[..., Any]) -> list[Signature]:
    """One for each way to choose among the unions."""
    unions = list(dict.fromkeys(_unions(function)))
    signatures = [
        _fields(function, dict(zip(unions, choice, strict=True)))
        for choice in itertools.product(*map(typing.get_args, unions))
    ]
    return list({describe(signature): signature for signature in signatures}.values())


def _kind_of(value: Any) -> Kind:
    if isinstance(value, np.ndarray):
        return value.dtype
    if _is_named_tuple(type(value)):
        return Fields(type(value), value._fields, tuple(map(_kind_of, value)))
    kind = type(value.item() if isinstance(value, np.generic) else value)
    if kind not in SCALARS:
        raise TypeError(f"A kernel cannot take a {kind.__name__}")
    return kind


def signature_of_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Signature:
    """For a kernel with no annotations."""
    return Fields(None, _parameters(function), tuple(map(_kind_of, arguments)))


def describe(kind: Kind) -> str:
    """All that compiled code depends on, in the same words for every Python and platform."""
    if isinstance(kind, Fields):
        fields = zip(kind.names, map(describe, kind.kinds), strict=True)
        return f"({', '.join(map(': '.join, fields))})"
    return f"array{kind.descr}" if isinstance(kind, np.dtype) else kind.__name__
