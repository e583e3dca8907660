"""The CPU kernels. `reference.py` and `bits.py` explain the arithmetic.

Numba has no 16-bit floats, so a kernel is told each tensor's dtype by the type of a dummy scalar, its tag,
and is compiled once for each mix of tags. No fast-math flag is set, except on the norm's additions: the
results are then the same on every CPU, and infinities are not assumed away.

The intrinsics stay in this file because Numba's disk cache notices changes to this file alone.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import float32, int32, int64, types, uint32
from numba.extending import intrinsic

from nemo_optim.kernels import interface as hyper
from nemo_optim.kernels import table
from nemo_optim.kernels.bits import HALF_ULP, MIX1, MIX2, QUIET_NAN, STEP_STRIDE

TAGS = {
    torch.float32: np.float32(0),
    torch.float16: np.uint8(0),
    torch.bfloat16: np.uint16(0),
    torch.int16: np.int16(0),
}
COEFFICIENTS = 8
_FP32, _FP16, _BF16, _INT16 = types.float32, types.uint8, types.uint16, types.int16
_IS_FP32, _IS_FP16, _IS_BF16, _IS_INT16 = range(4)
_F32, _F16, _I16, _I32 = ir.FloatType(), ir.HalfType(), ir.IntType(16), ir.IntType(32)
_MAX, _TINY = np.finfo(np.float32).max, np.finfo(np.float32).tiny
_BLOCK = 2048
"""Squares are summed in fp32 over this many elements, and in fp64 beyond."""

_inline = numba.njit(error_model="numpy", forceinline=True)


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:
        warnings.warn(
            "There is no writable folder for the CPU kernels' cache, so every process compiles them "
            "again. Set NUMBA_CACHE_DIR.",
            stacklevel=1,
        )
        return numba.njit(nogil=True, error_model="numpy")(function)


def _element(builder: Any, tag: Any, address: Any, index: Any) -> Any:
    stored = {_FP32: _F32, _FP16: _F16, _BF16: _I16, _INT16: _I16}[tag]
    return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)


@intrinsic
def _kind(_: Any, tag: Any) -> Any:
    """A tag as a constant, so that branches on it vanish."""
    return int32(tag), lambda *_: _I32([_FP32, _FP16, _BF16, _INT16].index(tag))


@intrinsic
def _load(_: Any, tag: Any, address: Any, index: Any) -> Any:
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
def _store(_: Any, tag: Any, address: Any, index: Any, value: Any) -> Any:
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
def _bits(_: Any, value: Any) -> Any:
    return uint32(float32), lambda context, builder, signature, args: builder.bitcast(args[0], _I32)


@intrinsic
def _float(_: Any, bits: Any) -> Any:
    return float32(uint32), lambda context, builder, signature, args: builder.bitcast(args[0], _F32)


@intrinsic
def _through_fp16(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.fptrunc(args[0], _F16), _F32)

    return float32(float32), emit


@intrinsic
def _add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=["reassoc"])

    return float32(float32, float32), emit


@intrinsic
def _claim(_: Any, counter: Any) -> Any:
    """Atomically take the next number from a one-element array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return int64(counter), emit


@_inline
def _locate(rows: Any, chunk: int, length: int) -> tuple[int, int, int]:
    """The row of a chunk, and the range of its elements."""
    low, high = 0, len(rows)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if rows[middle, table.FIRST_CHUNK] <= chunk else (low, middle)
    start = (chunk - rows[low, table.FIRST_CHUNK]) * length
    return low, start, min(start + length, rows[low, table.SIZE])


@_kernel
def measure(rows: Any, counter: Any, end: int, length: int, inv_scale: Any, sums: Any, grad_tag: Any) -> None:
    """Write the sum of squares of each chunk that this thread can claim."""
    unscale = inv_scale[0]
    while True:
        chunk = _claim(counter)
        if chunk >= end:
            return
        row, start, stop = _locate(rows, chunk, length)
        grad, total = rows[row, table.MEASURED], 0.0
        for block in range(start, stop, _BLOCK):
            partial = float32(0)
            for i in range(block, min(block + _BLOCK, stop)):
                g = _load(grad_tag, grad, i) * unscale
                partial = _add_in_any_order(partial, g * g)
            total += partial
        sums[chunk] = total * rows[row, table.COUNTED]


@_kernel
def decide(rows: Any, hypers: Any, skipped: Any, coefficients: Any) -> None:
    """Advance each tensor's count, and work out its coefficients in fp64."""
    if skipped[0]:
        return
    for row in range(len(rows)):
        step = _load(float32(0), rows[row, table.STEP], 0) + float32(1)
        _store(float32(0), rows[row, table.STEP], 0, step)
        h, c = hypers[rows[row, table.GROUP]], coefficients[row]
        c[0], c[1], c[2], c[3] = h[hyper.GAIN1], h[hyper.GAIN2], h[hyper.EPS], h[hyper.L2]
        c[4] = h[hyper.LR] * h[hyper.DECAY]
        c[5] = h[hyper.LR] / -math.expm1(step * h[hyper.LOG_BETA1])
        c[6] = 1 / math.sqrt(-math.expm1(step * h[hyper.LOG_BETA2]))
        c[7] = step


@_inline
def _read_master(weight_tag: Any, weight: int, master_tag: Any, master: int, i: int) -> Any:
    wide = _load(weight_tag, weight, i)
    if _kind(master_tag) == _kind(weight_tag):
        return wide
    stored = _load(master_tag, master, i)
    if _kind(master_tag) == _IS_INT16:
        joined = _float(_bits(wide) + _bits(stored))
        return joined if joined == joined else wide
    if _kind(weight_tag) == _IS_FP16:
        return stored if _through_fp16(stored) == wide else wide
    near = uint32(_bits(stored) - _bits(wide) + uint32(HALF_ULP)) <= uint32(2 * HALF_ULP)
    return stored if near & (stored == stored) else wide


@_inline
def _nudge(value: Any, amount: Any) -> Any:
    """Add to the bits of a number, so that dropping their low half rounds it."""
    return _float(_bits(value) + uint32(amount)) if value == value else _float(QUIET_NAN)


@_inline
def _write_master(weight_tag: Any, weight: int, master_tag: Any, master: int, i: int, p: Any) -> None:
    if _kind(master_tag) == _IS_INT16:
        _store(master_tag, master, i, _nudge(p, 0))
        p = _nudge(p, HALF_ULP)
    else:
        if _kind(master_tag) != _kind(weight_tag):
            _store(master_tag, master, i, p)
        if _kind(weight_tag) == _IS_BF16:
            p = _nudge(p, uint32(HALF_ULP - 1) + ((_bits(p) >> uint32(16)) & uint32(1)))
    _store(weight_tag, weight, i, p)


@_inline
def _dither(key: int) -> Any:
    bits = uint32(key)
    bits = uint32((bits ^ (bits >> uint32(16))) * uint32(MIX1))
    bits = uint32((bits ^ (bits >> uint32(15))) * uint32(MIX2))
    return uint32(bits ^ (bits >> uint32(15)))


@_inline
def _flush(moment: Any) -> Any:
    return float32(0) if abs(moment) < _TINY else moment


@_kernel
def update(
    rows: Any,
    counter: Any,
    end: int,
    length: int,
    coefficients: Any,
    grad_factor: Any,
    skipped: Any,
    weight_tag: Any,
    master_tag: Any,
    grad_tag: Any,
    moment_tag: Any,
) -> None:
    """Step each chunk that this thread can claim."""
    if skipped[0]:
        return
    factor = grad_factor[0]
    while True:
        chunk = _claim(counter)
        if chunk >= end:
            return
        row, start, stop = _locate(rows, chunk, length)
        r, c = rows[row], coefficients[row]
        weight, grad, master = r[table.WEIGHT], r[table.GRAD], r[table.MASTER]
        exp_avg, exp_avg_sq = r[table.EXP_AVG], r[table.EXP_AVG_SQ]
        gain1, gain2, eps, l2, decay, step_size, unbias2 = c[0], c[1], c[2], c[3], c[4], c[5], c[6]
        key = r[table.OFFSET] + int64(c[7]) * STEP_STRIDE
        for i in range(start, stop):
            p = _read_master(weight_tag, weight, master_tag, master, i)
            m, v = _load(moment_tag, exp_avg, i), _load(moment_tag, exp_avg_sq, i)
            finite = p if p < _MAX else _MAX
            finite = finite if finite > -_MAX else -_MAX
            g = _load(grad_tag, grad, i) * factor + l2 * finite
            m = _flush((m - gain1 * m) + gain1 * g)
            v = _flush((v - gain2 * v) + gain2 * g * g)
            p = p - (decay * finite + step_size * m / (np.sqrt(v) * unbias2 + eps))
            if _kind(moment_tag) == _IS_BF16:
                noise = _dither(key + i)
                m, v = _nudge(m, noise & uint32(0xFFFF)), _nudge(v, noise >> uint32(16))
            _store(moment_tag, exp_avg, i, m)
            _store(moment_tag, exp_avg_sq, i, v)
            _write_master(weight_tag, weight, master_tag, master, i, p)
