"""How a kernel sees its arguments: arrays as spans, and named tuples by reference.

Passing a wide tuple by value would copy every field at every call, and take LLVM far longer.
"""

import struct
from typing import Any, Self

import numba
import numpy as np
from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, lower_getattr_generic, register_model, typeof_impl, unbox

from quickwood.runtime.lowering import Lowering, operation
from quickwood.runtime.span import SpanType, make_span

_STRUCT_CODES: dict[type, str] = {
    bool: "?",
    int: "q",
    np.int64: "q",
    float: "d",
    np.float64: "d",
    type(None): "P",
}
_FROZEN_TYPES: dict[tuple[Any, ...], Any] = {}


class ReferenceType(types.Type):
    """Points to a named tuple that does not change while the kernel's body runs."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"{target.instance_class.__name__}@{hash(target):x}")

    @property
    def key(self) -> Any:
        return self.target


@register_model(ReferenceType)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: ReferenceType) -> None:
        super().__init__(manager, kind, manager.lookup(kind.target).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = ReferenceType

    def generic_resolve(self, kind: ReferenceType, name: str) -> Any:
        return dict(zip(kind.target.fields, kind.target, strict=True)).get(name)


def _read_field(context: Any, builder: Any, kind: ReferenceType, pointer: Any, name: str) -> Any:
    field = builder.load(cgutils.gep_inbounds(builder, pointer, 0, kind.target.fields.index(name)))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))
    return field


lower_getattr_generic(ReferenceType)(_read_field)


class Frozen(int):
    """A named tuple of arrays, numbers and such tuples, laid out once as kernels see it.

    A call then passes its address, where it would unpack every array. The arrays must stay put.
    """

    _numba_type_: Any
    _held: list[Any]

    def __new__(cls, value: Any) -> Self:
        held: list[Any] = [value]
        address, form = _lay_out(value, held)
        if form not in _FROZEN_TYPES:  # Numba is slow to find a wide tuple's type.
            _FROZEN_TYPES[form] = _FrozenType(numba.typeof(value))
        frozen = super().__new__(cls, address)
        frozen._numba_type_, frozen._held = _FROZEN_TYPES[form], held
        return frozen

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self._held[0],)


def _lay_out(value: Any, held: list[Any]) -> tuple[int, tuple[Any, ...]]:
    """The address of a C struct of the fields, and all that their Numba types depend on."""
    codes = ""
    words: list[Any] = []
    form: list[Any] = [type(value)]
    for field in value:
        if isinstance(field, np.ndarray):
            codes, flags = codes + "Pq", field.flags
            words += field.ctypes.data, field.size
            form += field.dtype, field.ndim, flags.c_contiguous, flags.writeable
        elif isinstance(field, tuple):
            address, inner = _lay_out(field, held)
            codes += "P"
            words.append(address)
            form.append(inner)
        else:
            codes += _STRUCT_CODES[type(field)]
            words.append(0 if field is None else field)
            form.append(type(field))
    held.append(np.frombuffer(struct.pack(codes + "0q", *words), np.int64).copy())
    return held[-1].ctypes.data, tuple(form)


class _FrozenType(types.Type):
    def __init__(self, given: Any) -> None:
        self.given = given
        super().__init__(f"frozen({given})")  # Its name is its key, which is quick to hash.


@register_model(_FrozenType)
class _FrozenModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _FrozenType) -> None:
        super().__init__(manager, kind, manager.lookup(_seen_as(kind)).get_value_type())


typeof_impl.register(Frozen)(lambda frozen, _: frozen._numba_type_)


def _unbox_frozen(kind: _FrozenType, frozen: Any, call: Any) -> Any:
    address = call.pyapi.long_as_voidptr(frozen)
    return NativeValue(call.builder.bitcast(address, call.context.get_value_type(kind)))


unbox(_FrozenType)(_unbox_frozen)


def _seen_as(kind: Any) -> Any:
    if isinstance(kind, _FrozenType):
        return _seen_as(kind.given)
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError(f"kernels take C-contiguous arrays, not {kind}")
        return SpanType(kind.dtype)
    if not isinstance(kind, types.BaseTuple):
        return kind
    named = getattr(kind, "instance_class", None)
    members = types.BaseTuple.from_types([_seen_as(member) for member in kind], named)
    return ReferenceType(members) if named else members


@operation
def kernel_view(given: Any) -> Lowering:
    """Only for a function that passes the result to a subroutine and does nothing else."""

    def convert(context: Any, builder: Any, value: Any, kind: Any = given) -> Any:
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            return make_span(builder, array.data, array.nitems)
        if not isinstance(kind, types.BaseTuple):
            return value
        members = zip(cgutils.unpack_tuple(builder, value, len(kind)), kind, strict=True)
        converted = [convert(context, builder, *member) for member in members]
        seen = _seen_as(kind)
        if not isinstance(seen, ReferenceType):
            return context.make_tuple(builder, seen, converted)
        whole = context.make_tuple(builder, seen.target, converted)
        return cgutils.alloca_once_value(builder, whole)

    return _seen_as(given), convert
