"""SIMD vectors for Numba, with the usual operators. A scalar operand is broadcast to every element.

LLVM's own vectorizer takes one register at a time and tests the pointers for overlap. The update's long chain
of dependent operations then leaves an AVX2 core idle for much of the time. A vector several registers wide
runs that many chains side by side.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FLOAT, BITS, MASK = "float", "bits", "mask"
"""The element types: fp32, uint32, and the result of a comparison."""
_ELEMENTS = {FLOAT: ir.FloatType(), BITS: ir.IntType(32), MASK: ir.IntType(1)}
_SCALARS = {FLOAT: types.float32, BITS: types.uint32}
_INSTRUCTIONS = {
    operator.add: {FLOAT: "fadd", BITS: "add"},
    operator.sub: {FLOAT: "fsub", BITS: "sub"},
    operator.mul: {FLOAT: "fmul", BITS: "mul"},
    operator.truediv: {FLOAT: "fdiv"},
    operator.and_: {BITS: "and_", MASK: "and_"},
    operator.xor: {BITS: "xor"},
    operator.rshift: {BITS: "lshr"},
}
_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.eq: "=="}


class Vector(types.Type):
    def __init__(self, element: str, count: int) -> None:
        super().__init__(f"Vector({element}, {count})")
        self.element, self.count = element, count

    @property
    def llvm_type(self) -> Any:
        return ir.VectorType(_ELEMENTS[self.element], self.count)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


def splat(builder: Any, scalar: Any, count: int) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, count)(None))


def _first_vector(*kinds: Any) -> Vector | None:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    vector = _first_vector(*kinds)
    assert vector is not None
    return [
        value
        if isinstance(kind, Vector)
        else splat(builder, context.cast(builder, value, kind, _SCALARS[vector.element]), vector.count)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Callable[..., Any]) -> None:
    def result(left, right):  # type: ignore[no-untyped-def]  # Numba cannot copy annotations
        vector = _first_vector(left, right)
        return Vector(MASK, vector.count) if vector and function in _COMPARISONS else vector

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _operands(context, builder, signature.args, args)
        if function not in _COMPARISONS:
            return getattr(builder, _INSTRUCTIONS[function][signature.return_type.element])(*operands)
        is_float = operands[0].type.element == _ELEMENTS[FLOAT]
        return (builder.fcmp_ordered if is_float else builder.icmp_unsigned)(
            _COMPARISONS[function], *operands
        )

    type_callable(function)(lambda context: result)
    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *kinds)(emit)


for _function in (*_INSTRUCTIONS, *_COMPARISONS):
    _define(_function)


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_operands(context, builder, signature.args[1:], args[1:]))

    vector = _first_vector(chosen, other)
    return vector and (vector(mask, chosen, other), emit)


def _call(name: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        llvm_type = args[0].type
        kind, symbol = ir.FunctionType(llvm_type, [llvm_type]), f"llvm.{name}.v{llvm_type.count}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), args)

    return emit


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], signature.return_type.llvm_type)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    return value(value), _call("sqrt")


@intrinsic
def fabs(_: Any, value: Any) -> Any:
    return value(value), _call("fabs")


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    return Vector(BITS, value.count)(value), _bitcast


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return Vector(FLOAT, bits.count)(bits), _bitcast


@intrinsic
def truncate(_: Any, value: Any) -> Any:
    """Convert to int32, toward zero. A NaN gives an arbitrary number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptosi(args[0], signature.return_type.llvm_type)

    return Vector(BITS, value.count)(value), emit


@intrinsic
def through_fp16(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(
            builder.fptrunc(args[0], ir.VectorType(ir.HalfType(), value.count)), value.llvm_type
        )

    return value(value), emit


def shuffle(builder: Any, first: Any, picks: Iterable[int], second: Any = None) -> Any:
    """Pick elements from one vector, or from two laid end to end."""
    picks = list(picks)
    mask = ir.VectorType(ir.IntType(32), len(picks))(picks)
    return builder.shuffle_vector(first, first if second is None else second, mask)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine a vector's halves until one element is left. Their count must be a power of two."""
    while half := vector.type.count // 2:
        vector = combine(*(shuffle(builder, vector, range(first, first + half)) for first in (0, half)))
    return builder.extract_element(vector, ir.IntType(32)(0))


@intrinsic
def reduce_max(_: Any, value: Any) -> Any:
    """Return the largest element. None may be NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, args[0], lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

    return types.float32(value), emit


@intrinsic
def surely_finite(_: Any, value: Any) -> Any:
    """Whether all elements are finite. It tests their partial sums, so it may also say no to huge ones."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        while (half := total.type.count // 2) >= 8:
            total = builder.fadd(*(shuffle(builder, total, range(at, at + half)) for at in (0, half)))
        zero = builder.fsub(total, total)
        mask = builder.bitcast(builder.fcmp_unordered("uno", zero, zero), ir.IntType(total.type.count))
        return builder.icmp_unsigned("==", mask, mask.type(0))

    return types.boolean(value), emit


@intrinsic
def reduce_sum(_: Any, value: Any) -> Any:
    """Sum a vector's elements in fp64, in a fixed order."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(
            builder, builder.fpext(args[0], ir.VectorType(ir.DoubleType(), value.count)), builder.fadd
        )

    return types.float64(value), emit
