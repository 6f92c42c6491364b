"""How a kernel sees its arguments: arrays as spans, and named tuples by reference.

Passing a wide tuple by value would copy every field at every call, and take LLVM far longer. A
reference points to the tuple's fields in the block that `gateway.py` lays out.
"""

from types import NoneType
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.core.datamodel import models
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, register_model

from quickwood.runtime.compiler.span import INDEX, SpanType
from quickwood.runtime.signatures import Fields, Kind

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, NoneType: types.none}


class ReferenceType(types.Type):
    """Points to a named tuple that does not change while the kernel's body runs."""

    def __init__(self, target: Fields) -> None:
        self.target = target
        self.fields = dict(zip(target.names, map(numba_type, target.kinds), strict=True))
        super().__init__(f"{getattr(target.owner, '__name__', '')}@{hash(target):x}")

    @property
    def key(self) -> Any:
        return self.name, *self.fields.items()


@register_model(ReferenceType)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: ReferenceType) -> None:
        super().__init__(manager, kind, INDEX.as_pointer())


def numba_type(kind: Kind) -> Any:
    if isinstance(kind, Fields):
        return ReferenceType(kind)
    return SpanType(numba.from_dtype(kind)) if isinstance(kind, np.dtype) else _SCALARS[kind]


@infer_getattr
class _Fields(AttributeTemplate):
    key = ReferenceType

    def generic_resolve(self, kind: ReferenceType, name: str) -> Any:
        return kind.fields.get(name)


def read_field(context: Any, builder: Any, kind: ReferenceType, block: Any, name: str) -> Any:
    member = kind.fields[name]
    if member == types.none:
        return context.get_dummy_value()
    slot = builder.gep(block, [INDEX(2 * kind.target.names.index(name))], inbounds=True)
    field = builder.load(builder.bitcast(slot, context.get_value_type(member).as_pointer()))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))
    return field


lower_getattr_generic(ReferenceType)(read_field)
