"""How a kernel sees its arguments: arrays as spans, and named tuples by reference.

Passing a wide tuple by value would copy every field at every call, and take LLVM far longer.
"""

from typing import Any

from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, register_model

from quickwood.runtime.lowering import Lowering, operation
from quickwood.runtime.span import SpanType, make_span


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


def _seen_as(kind: Any) -> Any:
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
