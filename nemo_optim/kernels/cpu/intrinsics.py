"""Memory access for the CPU kernels: raw addresses, narrow numbers, prefetches and an atomic counter.

Each dtype is passed as a "tag", a dummy scalar of a matching type, so Numba compiles once per mix of dtypes.
"""

import sys
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import int32, int64, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from nemo_optim.kernels.cpu.vectors import BITS, FLOAT, Vector, shuffle

TAGS = {
    torch.float32: np.float32(0),
    torch.float16: np.int8(0),
    torch.bfloat16: np.uint16(0),
    torch.int16: np.int16(0),
    torch.uint8: np.uint8(0),
}
IS_FP32, IS_FP16, IS_BF16, IS_INT16, IS_UINT8 = range(5)
_FP32, _FP16, _BF16, _INT16, _UINT8 = types.float32, types.int8, types.uint16, types.int16, types.uint8
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_STORED = {_FP32: ir.FloatType(), _FP16: ir.HalfType(), _BF16: _I16, _INT16: _I16, _UINT8: _I8}
_ITEMSIZES = {_FP32: 4, _FP16: 2, _BF16: 2, _INT16: 2, _UINT8: 1}
_CACHE_LINE = 64


class _Span(types.Type):
    """Consecutive elements of a tensor. The value is the first one's index, and the type has their count.

    The vectors of a `paired` span hold the even elements and then the odd ones. 16-bit numbers then widen and
    narrow within their 32-bit pairs, which takes half the instructions.
    """

    def __init__(self, count: int, paired: bool = False) -> None:
        super().__init__(f"Span({count}, {paired})")
        self.count, self.paired = count, paired

    @property
    def order(self) -> list[int]:
        return [*range(0, self.count, 2), *range(1, self.count, 2)] if self.paired else [*range(self.count)]


@register_model(_Span)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Span) -> None:
        super().__init__(manager, kind, _I64)


def _pointer(builder: Any, tag: Any, address: Any, index: Any, pointee: Any) -> Any:
    byte = builder.add(address, builder.mul(index, _I64(_ITEMSIZES[tag])))
    return builder.inttoptr(byte, pointee.as_pointer())


def _read(builder: Any, tag: Any, address: Any, index: Any, count: int) -> Any:
    pointer = _pointer(builder, tag, address, index, ir.VectorType(_STORED[tag], count))
    return builder.load(pointer, align=_ITEMSIZES[tag])


def _write(builder: Any, tag: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, tag, address, index, value.type), align=_ITEMSIZES[tag])


def _all(vector: Any, number: int) -> Any:
    return vector.type([number] * vector.type.count)


def _widen(builder: Any, halves: Any, elements: _Span) -> Any:
    """Turn 16-bit numbers into the high halves of 32-bit ones."""
    if not elements.paired:
        wide = builder.zext(halves, ir.VectorType(_I32, elements.count))
        return builder.shl(wide, _all(wide, 16))
    pairs = builder.bitcast(halves, ir.VectorType(_I32, elements.count // 2))
    even, odd = builder.shl(pairs, _all(pairs, 16)), builder.and_(pairs, _all(pairs, -0x10000))
    return shuffle(builder, even, range(elements.count), odd)


def _narrow(builder: Any, bits: Any, elements: _Span, high: bool = True) -> Any:
    """Take the high or low halves of 32-bit numbers."""
    count, halves = elements.count, ir.VectorType(_I16, elements.count)
    if not elements.paired:
        return builder.trunc(builder.lshr(bits, _all(bits, 16 * high)), halves)
    even, odd = (shuffle(builder, bits, range(first, first + count // 2)) for first in (0, count // 2))
    even, odd = (builder.lshr(even, _all(even, 16)), odd) if high else (even, builder.shl(odd, _all(odd, 16)))
    picks = [index + count * (index % 2) for index in range(count)]
    return shuffle(builder, builder.bitcast(even, halves), picks, builder.bitcast(odd, halves))


@intrinsic(prefer_literal=True)
def span(_: Any, index: Any, count: Any) -> Any:
    return _Span(count.literal_value)(int64, count), lambda context, builder, signature, args: args[0]


@intrinsic(prefer_literal=True)
def span_for(_: Any, tags: Any, index: Any, count: Any) -> Any:
    """Return a span in the order that suits these dtypes. Pairing costs fp32 and fp16 a shuffle."""
    paired = sum(tag in (_FP32, _FP16) for tag in tags) <= 1 and sys.byteorder == "little"
    elements = _Span(count.literal_value, paired)
    return elements(tags, int64, count), lambda context, builder, signature, args: args[1]


@intrinsic
def zeros(_: Any, elements: Any) -> Any:
    return Vector(FLOAT, elements.count)(elements), lambda *_: Vector(FLOAT, elements.count).llvm_type(None)


@intrinsic
def first_index(_: Any, elements: Any) -> Any:
    return int64(elements), lambda context, builder, signature, args: args[0]


@intrinsic
def lanes(_: Any, elements: Any) -> Any:
    """Return each element's index within its span."""
    vector = Vector(BITS, elements.count)
    return vector(elements), lambda *_: vector.llvm_type(elements.order)


@intrinsic
def kind(_: Any, tag: Any) -> Any:
    """Turn a tag into a compile-time constant, so that branches on it are optimized away."""
    return int32(tag), lambda *_: _I32([_FP32, _FP16, _BF16, _INT16, _UINT8].index(tag))


@intrinsic
def itemsize(_: Any, tag: Any) -> Any:
    return int64(tag), lambda *_: _I64(_ITEMSIZES[tag])


@intrinsic
def load(_: Any, tag: Any, address: Any, elements: Any) -> Any:
    """Load elements as fp32. An int16 remainder is sign-extended, and returned as the result's raw bits."""
    floats = Vector(FLOAT, elements.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if tag == _UINT8:  # only in branches that are optimized away
            return floats.llvm_type(None)
        value = _read(builder, tag, args[1], args[2], elements.count)
        if tag in (_FP32, _FP16):
            return builder.fpext(shuffle(builder, value, elements.order), floats.llvm_type)
        value = _widen(builder, value, elements)
        if tag == _INT16:
            value = builder.ashr(value, _all(value, 16))
        return builder.bitcast(value, floats.llvm_type)

    return floats(tag, int64, elements), emit


@intrinsic
def store(_: Any, tag: Any, address: Any, elements: Any, value: Any) -> Any:
    """Store fp32. fp16 is rounded, bf16 takes the high half of the bits, and a remainder the low half."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if tag in (_FP32, _FP16):
            value = builder.fptrunc(args[3], ir.VectorType(_STORED[tag], elements.count))
            value = shuffle(builder, value, map(elements.order.index, range(elements.count)))
        else:
            bits = builder.bitcast(args[3], Vector(BITS, elements.count).llvm_type)
            value = _narrow(builder, bits, elements, high=tag == _BF16)
        if tag != _UINT8:
            _write(builder, tag, args[1], args[2], value)

    return types.void(tag, int64, elements, value), emit


@intrinsic
def store_normal_bf16(_: Any, address: Any, elements: Any, bits: Any) -> Any:
    """Store the high halves of fp32 bits, with subnormal numbers as zero. It tests them once narrowed."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        halves = _narrow(builder, args[2], elements)
        exponents, zero = builder.and_(halves, _all(halves, 0x7F80)), _all(halves, 0)
        flushed = builder.select(builder.icmp_unsigned("==", exponents, zero), zero, halves)
        _write(builder, _BF16, args[0], args[1], flushed)

    return types.void(int64, elements, bits), emit


@intrinsic(prefer_literal=True)
def load_codes(_: Any, address: Any, elements: Any, signed: Any) -> Any:
    """Load 8-bit codes as fp32, times 65536. An unsigned one stands for one more than its value."""
    floats = Vector(FLOAT, elements.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        codes, halves = _read(builder, _UINT8, args[0], args[1], elements.count), _halves(elements)
        if signed.literal_value:
            codes = builder.sext(codes, halves)
        else:
            codes = builder.add(builder.zext(codes, halves), halves([1] * elements.count))
        return builder.sitofp(_widen(builder, codes, elements), floats.llvm_type)

    return floats(int64, elements, signed), emit


@intrinsic(prefer_literal=True)
def store_codes(_: Any, address: Any, elements: Any, fixed: Any, signed: Any) -> Any:
    """Store the high halves of fixed-point numbers as `load_codes` reads them, clamped to their range."""
    low, high = (-128, 127) if signed.literal_value else (0, 255)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        codes = _narrow(builder, args[2], elements)
        if not signed.literal_value:
            codes = builder.sub(codes, _all(codes, 1))
        for relation, bound in (("<", _all(codes, low)), (">", _all(codes, high))):
            codes = builder.select(builder.icmp_signed(relation, codes, bound), bound, codes)
        _write(builder, _UINT8, args[0], args[1], builder.trunc(codes, ir.VectorType(_I8, elements.count)))

    return types.void(int64, elements, fixed, signed), emit


def _halves(elements: _Span) -> Any:
    return ir.VectorType(_I16, elements.count)


@intrinsic
def load_float(_: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(builder, _FP32, args[0], args[1], ir.FloatType()))

    return _FP32(int64, int64), emit


@intrinsic
def store_float(_: Any, address: Any, index: Any, value: Any) -> Any:
    return types.void(int64, int64, _FP32), lambda _, builder, signature, args: _write(builder, _FP32, *args)


@intrinsic(prefer_literal=True)
def zeroed_scratch(_: Any, size: Any) -> Any:
    """Return the address of zeros on the stack. Aligning them aligns the spilled registers too."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scratch = cgutils.alloca_once(builder, ir.ArrayType(_I8, size.literal_value), zfill=True)
        scratch.align = _CACHE_LINE
        return builder.ptrtoint(scratch, _I64)

    return int64(size), emit


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(at, _I8.as_pointer()) for at in args[:2]), args[2], 1)

    return types.void(int64, int64, int64), emit


@intrinsic
def prefetch(_: Any, tag: Any, address: Any, elements: Any) -> Any:
    """Prefetch some elements' cache lines. An address past the end of a tensor is harmless here."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = ir.IntType(8)
        shape = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        for offset in range(0, elements.count, _CACHE_LINE // _ITEMSIZES[tag]):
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
