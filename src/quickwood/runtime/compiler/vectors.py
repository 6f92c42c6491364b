"""The instructions behind `runtime/vectors.py`."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models
from numba.extending import register_model

from quickwood.runtime import vectors
from quickwood.runtime.compiler.lowering import Lowering, native
from quickwood.runtime.compiler.span import INDEX, element_pointer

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


def _width(given: Any) -> int:
    return given.width if isinstance(given, VectorType) else given.literal_value


def _common(left: Any, right: Any) -> Any:
    for kind in (left, right):
        if isinstance(kind, VectorType):
            return kind
    return max(types.unliteral(left), types.unliteral(right), key=lambda k: k in types.real_domain)


def _pick_lanes(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_LANE, len(lanes))(lanes))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, target: Any) -> Any:
    if isinstance(kind, VectorType):
        assert kind == target, f"{kind} is not {target}"
        return value
    value = context.cast(builder, value, kind, _lane_type(target))
    if not isinstance(target, VectorType):
        return value
    first = builder.insert_element(context.get_value_type(target)(ir.Undefined), value, _LANE(0))
    return _pick_lanes(builder, first, first, [0] * target.width)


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


@native(vectors.smaller)
def _smaller(left: Any, right: Any) -> Lowering:
    return _lanewise(left, right, _chooser("<"))


@native(vectors.larger)
def _larger(left: Any, right: Any) -> Lowering:
    return _lanewise(left, right, _chooser(">"))


@native(vectors.where)
def _where(condition: Any, left: Any, right: Any) -> Lowering:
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


@native(vectors.vector)
def _vector(*lanes: Any) -> Lowering:
    kind = VectorType(types.unliteral(lanes[0]), len(lanes))

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        result = context.get_value_type(kind)(ir.Undefined)
        for lane, value in enumerate(values):
            value = context.cast(builder, value, lanes[lane], kind.dtype)
            result = builder.insert_element(result, value, _LANE(lane))
        return result

    return kind, emit


@native(len, VectorType)
def _length(vector: Any) -> Lowering:
    return types.int64, lambda context, builder, _: INDEX(vector.width)


@native(vectors.lane_numbers)
def _lane_numbers(width: Any) -> Lowering:
    kind = VectorType(types.int32, _width(width))
    return kind, lambda context, builder, _: context.get_value_type(kind)(list(range(kind.width)))


@native(vectors.largest_lane)
def _largest_lane(kind: Any) -> Lowering:
    def emit(context: Any, builder: Any, value: Any) -> Any:
        while half := value.type.count // 2:
            low = _pick_lanes(builder, value, value, list(range(half)))
            high = _pick_lanes(builder, value, value, list(range(half, 2 * half)))
            value = _chooser(">")(builder, kind.dtype, low, high)
        return builder.extract_element(value, _LANE(0))

    return kind.dtype, emit


@native(vectors.splat)
def _splat(scalar: Any, width: Any) -> Lowering:
    kind = VectorType(types.unliteral(scalar), _width(width))
    return kind, lambda context, builder, x, _: _broadcast(context, builder, x, scalar, kind)


def _vector_pointer(context: Any, builder: Any, span: Any, index: Any, kind: VectorType) -> Any:
    pointer = element_pointer(context, builder, span, index, INDEX(kind.width))
    return builder.bitcast(pointer, context.get_value_type(kind).as_pointer())


@native(vectors.load)
def _load(span: Any, index: Any, width: Any) -> Lowering:
    kind = VectorType(span.dtype, _width(width))

    def emit(context: Any, builder: Any, source: Any, start: Any, _: Any) -> Any:
        return builder.load(_vector_pointer(context, builder, source, start, kind), align=1)

    return kind, emit


@native(vectors.store)
def _store(span: Any, index: Any, kind: Any) -> Lowering:
    assert kind.dtype == span.dtype, f"cannot store {kind} in {span}"

    def emit(context: Any, builder: Any, target: Any, start: Any, value: Any) -> None:
        builder.store(value, _vector_pointer(context, builder, target, start, kind), align=1)

    return types.none, emit


@native(vectors.gather)
def _gather(span: Any, indices: Any, start: Any, width: Any) -> Lowering:
    kind = VectorType(span.dtype, _width(width))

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


@native(vectors.half_words)
def _half_words(words: Any, half: Any) -> Lowering:
    order = [
        first + lane for first in range(0, words.width, 8) for lane in (0, 1, 4, 5, 2, 3, 6, 7)
    ]

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        value = builder.bitcast(value, ir.VectorType(_LANE, 2 * words.width))
        return _pick_lanes(builder, value, value, [2 * lane + half.literal_value for lane in order])

    return VectorType(types.uint32, words.width), emit


@native(vectors.shuffle)
def _shuffle(left: Any, right: Any, *lanes: Any) -> Lowering:
    picks = [lane.literal_value for lane in lanes]
    kind = VectorType(left.dtype, len(picks))
    return kind, lambda context, builder, a, b, *_: _pick_lanes(builder, a, b, picks)


@native(vectors.interleave)
def _interleave(kind: Any, right: Any, half: Any) -> Lowering:
    size = 64 // kind.dtype.bitwidth
    own = [lane for lane in range(kind.width) if lane // size % 2 == half.literal_value]
    picks = [lane + side for lane in own for side in (0, kind.width)]
    return kind, lambda context, builder, a, b, _: _pick_lanes(builder, a, b, picks)


@native(vectors.permute)
def _permute(kind: Any, picks: Any) -> Lowering:
    def emit(context: Any, builder: Any, value: Any, lanes: Any) -> Any:
        result = value
        for lane in map(_LANE, range(kind.width)):
            picked = builder.extract_element(value, builder.extract_element(lanes, lane))
            result = builder.insert_element(result, picked, lane)
        return result

    return kind, emit


@native(vectors.convert)
def _convert(kind: Any, scalar: Any) -> Lowering:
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


@native(vectors.reinterpret)
def _reinterpret(kind: Any, scalar: Any) -> Lowering:
    dtype = scalar.instance_type
    width = getattr(kind, "width", 1) * getattr(_lane_type(kind), "bitwidth", 1) // dtype.bitwidth
    result = dtype if width == 1 else VectorType(dtype, width)

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return builder.bitcast(value, context.get_value_type(result))

    return result, emit


@native(vectors.lane_bits)
def _lane_bits(mask: Any) -> Lowering:
    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.width)), INDEX)

    return types.int64, emit


@native(vectors.multiply_add)
def _multiply_add(kind: Any, factor: Any, addend: Any) -> Lowering:
    suffix = f"v{kind.width}" if isinstance(kind, VectorType) else ""
    name = f"llvm.fmuladd.{suffix}f{_lane_type(kind).bitwidth}"

    def emit(context: Any, builder: Any, first: Any, second: Any, third: Any) -> Any:
        second = _broadcast(context, builder, second, factor, kind)
        third = _broadcast(context, builder, third, addend, kind)
        prototype = ir.FunctionType(first.type, [first.type] * 3)
        function = cgutils.get_or_insert_function(builder.module, prototype, name)
        return builder.call(function, [first, second, third])

    return kind, emit
