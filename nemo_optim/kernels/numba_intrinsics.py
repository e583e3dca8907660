"""What the CPU kernels need and Numba lacks: raw addresses, 16-bit floats, prefetches and an atomic.

A tensor's dtype is told by the type of a dummy scalar, its tag, so a kernel compiles once for each mix.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import float32, int32, int64, types, uint32
from numba.core import cgutils
from numba.extending import intrinsic

TAGS = {
    torch.float32: np.float32(0),
    torch.float16: np.uint8(0),
    torch.bfloat16: np.uint16(0),
    torch.int16: np.int16(0),
}
IS_FP32, IS_FP16, IS_BF16, IS_INT16 = range(4)
_FP32, _FP16, _BF16, _INT16 = types.float32, types.uint8, types.uint16, types.int16
_F32, _F16, _I16, _I32 = ir.FloatType(), ir.HalfType(), ir.IntType(16), ir.IntType(32)


def _element(builder: Any, tag: Any, address: Any, index: Any) -> Any:
    stored = {_FP32: _F32, _FP16: _F16, _BF16: _I16, _INT16: _I16}[tag]
    return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)


@intrinsic
def kind(_: Any, tag: Any) -> Any:
    """A tag as a constant, so that branches on it vanish."""
    return int32(tag), lambda *_: _I32([_FP32, _FP16, _BF16, _INT16].index(tag))


@intrinsic
def load(_: Any, tag: Any, address: Any, index: Any) -> Any:
    """An element as fp32. A remainder comes sign-extended, as the bits of the result."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_element(builder, tag, args[1], args[2]))
        if tag == _FP16:
            return builder.fpext(value, _F32)
        if tag == _BF16:
            return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _F32)
        return builder.bitcast(builder.sext(value, _I32), _F32) if tag == _INT16 else value

    return float32(tag, int64, int64), emit


@intrinsic
def store(_: Any, tag: Any, address: Any, index: Any, value: Any) -> Any:
    """Store fp32. fp16 is rounded, bf16 takes the high half of the bits, and a remainder the low half."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[3]
        if tag == _FP16:
            value = builder.fptrunc(value, _F16)
        elif tag != _FP32:
            shift = _I32(16 if tag == _BF16 else 0)
            value = builder.trunc(builder.lshr(builder.bitcast(value, _I32), shift), _I16)
        builder.store(value, _element(builder, tag, args[1], args[2]))

    return types.void(tag, int64, int64, float32), emit


@intrinsic
def prefetch_line(_: Any, tag: Any, address: Any, index: Any) -> Any:
    """Ask for an element's cache line. An address past the end of a tensor is harmless here."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = builder.add(args[1], builder.mul(args[2], args[2].type(4 if tag == _FP32 else 2)))
        pointer = builder.inttoptr(byte, ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [pointer, _I32(0), _I32(3), _I32(1)])  # a read, of data, into L1

    return types.void(tag, int64, int64), emit


@intrinsic
def use_widest_vectors(_: Any) -> Any:
    """LLVM holds back from AVX-512's full width unless the function asks for it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # llvmlite's own add() knows no attributes with values.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), emit


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    return uint32(float32), lambda context, builder, signature, args: builder.bitcast(args[0], _I32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    return float32(uint32), lambda context, builder, signature, args: builder.bitcast(args[0], _F32)


@intrinsic
def through_fp16(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.fptrunc(args[0], _F16), _F32)

    return float32(float32), emit


@intrinsic
def add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=["reassoc"])

    return float32(float32, float32), emit


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """Atomically take the next number from a one-element array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return int64(counter), emit
