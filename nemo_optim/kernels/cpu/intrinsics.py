"""Memory access for the CPU kernels: raw addresses, 16-bit floats, prefetches and an atomic counter.

Each dtype is passed as a "tag", a dummy scalar of a matching type, so Numba compiles once per mix of dtypes.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import int32, int64, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from nemo_optim.kernels.cpu.vectors import BITS, FLOAT, Vector, splat

TAGS = {
    torch.float32: np.float32(0),
    torch.float16: np.uint8(0),
    torch.bfloat16: np.uint16(0),
    torch.int16: np.int16(0),
}
IS_FP32, IS_FP16, IS_BF16, IS_INT16 = range(4)
_FP32, _FP16, _BF16, _INT16 = types.float32, types.uint8, types.uint16, types.int16
_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))
_STORED = {_FP32: ir.FloatType(), _FP16: ir.HalfType(), _BF16: _I16, _INT16: _I16}
_CACHE_LINE = 64


class _Span(types.Type):
    """Consecutive elements of a tensor. The value is the first one's index, and the type has their count."""

    def __init__(self, count: int) -> None:
        super().__init__(f"Span({count})")
        self.count = count


@register_model(_Span)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Span) -> None:
        super().__init__(manager, kind, _I64)


def _itemsize(tag: Any) -> int:
    return 4 if tag == _FP32 else 2


def _pointer(builder: Any, tag: Any, address: Any, index: Any, pointee: Any) -> Any:
    byte = builder.add(address, builder.mul(index, _I64(_itemsize(tag))))
    return builder.inttoptr(byte, pointee.as_pointer())


@intrinsic(prefer_literal=True)
def span(_: Any, index: Any, count: Any) -> Any:
    return _Span(count.literal_value)(int64, count), lambda context, builder, signature, args: args[0]


@intrinsic
def zeros(_: Any, elements: Any) -> Any:
    return Vector(FLOAT, elements.count)(elements), lambda *_: Vector(FLOAT, elements.count).llvm_type(None)


@intrinsic
def indices(_: Any, elements: Any) -> Any:
    """Return the low 32 bits of each element's index."""
    vector = Vector(BITS, elements.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = splat(builder, builder.trunc(args[0], _I32), elements.count)
        return builder.add(first, vector.llvm_type(list(range(elements.count))))

    return vector(elements), emit


@intrinsic
def kind(_: Any, tag: Any) -> Any:
    """Turn a tag into a compile-time constant, so that branches on it are optimized away."""
    return int32(tag), lambda *_: _I32([_FP32, _FP16, _BF16, _INT16].index(tag))


@intrinsic
def load(_: Any, tag: Any, address: Any, elements: Any) -> Any:
    """Load elements as fp32. An int16 remainder is sign-extended, and returned as the result's raw bits."""
    floats, bits = Vector(FLOAT, elements.count), Vector(BITS, elements.count).llvm_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(builder, tag, args[1], args[2], ir.VectorType(_STORED[tag], elements.count))
        value = builder.load(pointer, align=_itemsize(tag))
        if tag == _FP16:
            return builder.fpext(value, floats.llvm_type)
        if tag == _BF16:
            value = builder.shl(builder.zext(value, bits), bits([16] * elements.count))
        elif tag == _INT16:
            value = builder.sext(value, bits)
        return builder.bitcast(value, floats.llvm_type)

    return floats(tag, int64, elements), emit


@intrinsic
def store(_: Any, tag: Any, address: Any, elements: Any, value: Any) -> Any:
    """Store fp32. fp16 is rounded, bf16 takes the high half of the bits, and a remainder the low half."""
    stored, bits = ir.VectorType(_STORED[tag], elements.count), Vector(BITS, elements.count).llvm_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[3]
        if tag == _FP16:
            value = builder.fptrunc(value, stored)
        elif tag != _FP32:
            shift = bits([16 if tag == _BF16 else 0] * elements.count)
            value = builder.trunc(builder.lshr(builder.bitcast(value, bits), shift), stored)
        builder.store(value, _pointer(builder, tag, args[1], args[2], stored), align=_itemsize(tag))

    return types.void(tag, int64, elements, value), emit


@intrinsic
def prefetch(_: Any, tag: Any, address: Any, elements: Any) -> Any:
    """Prefetch some elements' cache lines. An address past the end of a tensor is harmless here."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = ir.IntType(8)
        shape = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        for offset in range(0, elements.count, _CACHE_LINE // _itemsize(tag)):
            pointer = _pointer(builder, tag, args[1], builder.add(args[2], _I64(offset)), byte)
            builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])  # a read, of data, into L1

    return types.void(tag, int64, elements), emit


@intrinsic
def fetch_add(_: Any, counter: Any) -> Any:
    """Atomically increment a one-element array, and return its old value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "monotonic")

    return int64(counter), emit
