"""Short vectors for kernels, as generic LLVM types that compile for any CPU.

Arithmetic, comparisons and bit operations work lane by lane, and a scalar operand stands for
that value in every lane. `vector[i]` reads a lane. Widths must be constants. `where`, `smaller`,
`larger`, `convert` and `reinterpret` take scalars too.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.extending import register_model

from quickwood.runtime.lowering import Lowering, native, operation
from quickwood.runtime.span import INDEX, element_pointer

Vector: TypeAlias = Any
_LANE = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"vector({dtype}, {width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.width))


def _lane_type(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, VectorType) else types.unliteral(kind)


def _with_lanes(kind: Any, dtype: Any) -> Any:
    return VectorType(dtype, kind.width) if isinstance(kind, VectorType) else dtype


def _common(left: Any, right: Any) -> Any:
    for kind in (left, right):
        if isinstance(kind, VectorType):
            return kind
    return max(types.unliteral(left), types.unliteral(right), key=lambda k: k in types.real_domain)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_LANE, len(lanes))(lanes))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, target: Any) -> Any:
    if isinstance(kind, VectorType):
        assert kind == target, f"{kind} is not {target}"
        return value
    value = context.cast(builder, value, kind, _lane_type(target))
    if not isinstance(target, VectorType):
        return value
    first = builder.insert_element(context.get_value_type(target)(ir.Undefined), value, _LANE(0))
    return _shuffle(builder, first, first, [0] * target.width)


def _lanewise(left: Any, right: Any, combine: Callable[..., Any], result: Any = None) -> Lowering:
    kind = _common(left, right)

    def emit(context: Any, builder: Any, first: Any, second: Any) -> Any:
        first = _broadcast(context, builder, first, left, kind)
        second = _broadcast(context, builder, second, right, kind)
        return combine(builder, _lane_type(kind), first, second)

    return _with_lanes(kind, result) if result else kind, emit


def _compare(builder: Any, dtype: Any, symbol: str, first: Any, second: Any) -> Any:
    if dtype in types.real_domain:
        return builder.fcmp_ordered(symbol, first, second)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, first, second)


def _register_operator(name: str, combine: Callable[..., Any], result: Any = None) -> None:
    in_place = [] if result else [getattr(operator, f"i{name.rstrip('_')}")]
    for function in [getattr(operator, name), *in_place]:
        for patterns in [(VectorType, types.Type), (types.Number, VectorType)]:
            native(function, *patterns)(lambda left, right: _lanewise(left, right, combine, result))


def _instruction(signed: str, unsigned: str = "", real: str = "") -> Callable[..., Any]:
    def combine(builder: Any, dtype: Any, first: Any, second: Any) -> Any:
        name = unsigned if unsigned and not dtype.signed else signed
        return getattr(builder, real if dtype in types.real_domain else name)(first, second)

    return combine


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, dtype, first, second: _compare(builder, dtype, symbol, first, second)


for _name in ("add", "sub", "mul"):
    _register_operator(_name, _instruction(_name, real=f"f{_name}"))
for _name in ("and_", "or_", "xor"):
    _register_operator(_name, _instruction(_name))
_register_operator("truediv", _instruction("", real="fdiv"))
_register_operator("lshift", _instruction("shl"))
_register_operator("rshift", _instruction("ashr", unsigned="lshr"))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _register_operator(_name, _comparison(_symbol), types.boolean)


def _chooser(symbol: str) -> Callable[..., Any]:
    return lambda builder, dtype, a, b: builder.select(_compare(builder, dtype, symbol, a, b), a, b)


@operation
def smaller(left: Any, right: Any) -> Lowering:
    """The smaller value, without a branch; the second if either is NaN."""
    return _lanewise(left, right, _chooser("<"))


@operation
def larger(left: Any, right: Any) -> Lowering:
    """The larger value, without a branch; the second if either is NaN."""
    return _lanewise(left, right, _chooser(">"))


@operation
def where(condition: Any, left: Any, right: Any) -> Lowering:
    """`left` where the condition holds and `right` elsewhere, without a branch."""
    kind = _common(left, right)
    if isinstance(condition, VectorType):
        kind = VectorType(_lane_type(kind), condition.width)

    def emit(context: Any, builder: Any, test: Any, first: Any, second: Any) -> Any:
        first = _broadcast(context, builder, first, left, kind)
        chosen = builder.select(test, first, _broadcast(context, builder, second, right, kind))
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return kind, emit


@native(operator.getitem, VectorType, types.Integer)
def _lane(vector: Any, index: Any) -> Lowering:
    return vector.dtype, lambda context, builder, value, lane: builder.extract_element(value, lane)


@operation
def vector(*lanes: Any) -> Lowering:
    """A vector of the given lanes, which take the type of the first."""
    kind = VectorType(types.unliteral(lanes[0]), len(lanes))

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        result = context.get_value_type(kind)(ir.Undefined)
        for lane, value in enumerate(values):
            value = context.cast(builder, value, lanes[lane], kind.dtype)
            result = builder.insert_element(result, value, _LANE(lane))
        return result

    return kind, emit


@operation
def splat(scalar: Any, width: Any) -> Lowering:
    """A vector with the scalar in every lane."""
    kind = VectorType(types.unliteral(scalar), width.literal_value)
    return kind, lambda context, builder, x, _: _broadcast(context, builder, x, scalar, kind)


def _vector_pointer(context: Any, builder: Any, span: Any, index: Any, kind: VectorType) -> Any:
    pointer = element_pointer(context, builder, span, index, INDEX(kind.width))
    return builder.bitcast(pointer, context.get_value_type(kind).as_pointer())


@operation
def load(span: Any, index: Any, width: Any) -> Lowering:
    """`span[index:index + width]` as a vector."""
    kind = VectorType(span.dtype, width.literal_value)

    def emit(context: Any, builder: Any, source: Any, start: Any, _: Any) -> Any:
        return builder.load(_vector_pointer(context, builder, source, start, kind), align=1)

    return kind, emit


@operation
def store(span: Any, index: Any, kind: Any) -> Lowering:
    """Write a vector to the span from `index` on."""
    assert kind.dtype == span.dtype, f"cannot store {kind} in {span}"

    def emit(context: Any, builder: Any, target: Any, start: Any, value: Any) -> None:
        builder.store(value, _vector_pointer(context, builder, target, start, kind), align=1)

    return types.none, emit


@operation
def gather(span: Any, indices: Any, start: Any, width: Any) -> Lowering:
    """`span[indices[start:start + width]]` as a vector."""
    kind = VectorType(span.dtype, width.literal_value)

    def emit(context: Any, builder: Any, source: Any, picks: Any, first: Any, _: Any) -> Any:
        result = context.get_value_type(kind)(ir.Undefined)
        for lane in range(kind.width):
            pick = element_pointer(
                context, builder, picks, builder.add(first, INDEX(lane)), INDEX(1)
            )
            pick = context.cast(builder, builder.load(pick), indices.dtype, types.int64)
            value = builder.load(element_pointer(context, builder, source, pick, INDEX(1)))
            result = builder.insert_element(result, value, _LANE(lane))
        return result

    return kind, emit


@operation
def shuffle(left: Any, right: Any, *lanes: Any) -> Lowering:
    """The given lanes, counted through the first vector and then the second."""
    picks = [lane.literal_value for lane in lanes]
    kind = VectorType(left.dtype, len(picks))
    return kind, lambda context, builder, a, b, *_: _shuffle(builder, a, b, picks)


@operation
def permute(kind: Any, picks: Any) -> Lowering:
    """Like `shuffle` for one vector, with lanes that are given by another at run time."""

    def emit(context: Any, builder: Any, value: Any, lanes: Any) -> Any:
        result = value
        for lane in map(_LANE, range(kind.width)):
            picked = builder.extract_element(value, builder.extract_element(lanes, lane))
            result = builder.insert_element(result, picked, lane)
        return result

    return kind, emit


@operation
def convert(kind: Any, scalar: Any) -> Lowering:
    """The same numbers in another type, such as `convert(x, np.float64)`; true becomes 1."""
    source, dtype = _lane_type(kind), scalar.instance_type
    result = _with_lanes(kind, dtype)
    signed = getattr(source, "signed", False)
    widens = dtype.bitwidth > getattr(source, "bitwidth", 1)
    if source in types.real_domain:
        name = ("fpext" if widens else "fptrunc") if dtype in types.real_domain else "fptosi"
    elif dtype in types.real_domain:
        name = "sitofp" if signed else "uitofp"
    else:
        name = ("sext" if signed else "zext") if widens else "trunc"

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return getattr(builder, name)(value, context.get_value_type(result))

    return result, emit


@operation
def reinterpret(kind: Any, scalar: Any) -> Lowering:
    """The same bits as lanes of another type; a scalar where they fill just one lane."""
    dtype = scalar.instance_type
    width = getattr(kind, "width", 1) * getattr(_lane_type(kind), "bitwidth", 1) // dtype.bitwidth
    result = dtype if width == 1 else VectorType(dtype, width)

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return builder.bitcast(value, context.get_value_type(result))

    return result, emit


@operation
def lane_bits(mask: Any) -> Lowering:
    """A comparison's lanes as the low bits of an integer."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.width)), INDEX)

    return types.int64, emit


@operation
def multiply_add(kind: Any, factor: Any, addend: Any) -> Lowering:
    """`a * b + c`, in one instruction where the CPU has it."""
    suffix = f"v{kind.width}" if isinstance(kind, VectorType) else ""
    name = f"llvm.fmuladd.{suffix}f{_lane_type(kind).bitwidth}"

    def emit(context: Any, builder: Any, first: Any, second: Any, third: Any) -> Any:
        second = _broadcast(context, builder, second, factor, kind)
        third = _broadcast(context, builder, third, addend, kind)
        prototype = ir.FunctionType(first.type, [first.type] * 3)
        function = cgutils.get_or_insert_function(builder.module, prototype, name)
        return builder.call(function, [first, second, third])

    return kind, emit
