"""The CPU kernels. `reference.py` and `bits.py` explain the arithmetic.

No fast-math flag is set, except on the norm's additions: the update is then the same on every CPU, and
infinities are not assumed away.

Numba's disk cache watches this file alone. After editing one that it imports, delete `__pycache__`.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import float32, int64, uint32

from nemo_optim.kernels import interface as hyper
from nemo_optim.kernels import table
from nemo_optim.kernels.bits import HALF_ULP, MIX1, MIX2, QUIET_NAN, STEP_STRIDE
from nemo_optim.kernels.numba_intrinsics import (
    IS_BF16,
    IS_FP16,
    IS_FP32,
    IS_INT16,
    add_in_any_order,
    bits_of,
    claim,
    from_bits,
    kind,
    load,
    prefetch_line,
    store,
    through_fp16,
    use_widest_vectors,
)

_MAX, _TINY = np.finfo(np.float32).max, np.finfo(np.float32).tiny
# Each pass takes a block of elements at a time, and prefetches the block that lies some way ahead.
# Squares are summed in fp32 within a block, and in fp64 beyond.
_MEASURE_BLOCK, _MEASURE_AHEAD = 256, 2048
_UPDATE_BLOCK, _UPDATE_AHEAD = 64, 512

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


@_inline
def _locate(rows: Any, chunk: int, length: int) -> tuple[int, int, int]:
    """The row of a chunk, and the range of its elements."""
    low, high = 0, len(rows)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if rows[middle, table.FIRST_CHUNK] <= chunk else (low, middle)
    start = (chunk - rows[low, table.FIRST_CHUNK]) * length
    return low, start, min(start + length, rows[low, table.SIZE])


@_inline
def _prefetch(tag: Any, address: int, start: int, count: int) -> None:
    for i in range(0, count, 16 if kind(tag) == IS_FP32 else 32):
        prefetch_line(tag, address, start + i)


@_kernel
def measure(rows: Any, counter: Any, end: int, length: int, inv_scale: Any, sums: Any, grad_tag: Any) -> None:
    """Write the sum of squares of each chunk that this thread can claim."""
    use_widest_vectors()
    unscale = inv_scale[0]
    while True:
        chunk = claim(counter)
        if chunk >= end:
            return
        row, start, stop = _locate(rows, chunk, length)
        grad, total = rows[row, table.MEASURED], 0.0
        for block in range(start, stop, _MEASURE_BLOCK):
            _prefetch(grad_tag, grad, block + _MEASURE_AHEAD, _MEASURE_BLOCK)
            partial = float32(0)
            for i in range(block, min(block + _MEASURE_BLOCK, stop)):
                g = load(grad_tag, grad, i) * unscale
                partial = add_in_any_order(partial, g * g)
            total += partial
        sums[chunk] = total * rows[row, table.COUNTED]


@_kernel
def decide(rows: Any, hypers: Any, skipped: Any, coefficients: Any) -> None:
    """Advance each tensor's count, and work out its coefficients in fp64."""
    if skipped[0]:
        return
    for row in range(len(rows)):
        step = load(float32(0), rows[row, table.STEP], 0) + float32(1)
        store(float32(0), rows[row, table.STEP], 0, step)
        h, c = hypers[rows[row, table.GROUP]], coefficients[row]
        c[0], c[1], c[2], c[3] = h[hyper.GAIN1], h[hyper.GAIN2], h[hyper.EPS], h[hyper.L2]
        c[4] = h[hyper.LR] * h[hyper.DECAY]
        c[5] = h[hyper.LR] / -math.expm1(step * h[hyper.LOG_BETA1])
        c[6] = 1 / math.sqrt(-math.expm1(step * h[hyper.LOG_BETA2]))
        c[7] = step


@_inline
def _read_master(weight_tag: Any, weight: int, master_tag: Any, master: int, i: int) -> Any:
    wide = load(weight_tag, weight, i)
    if kind(master_tag) == kind(weight_tag):
        return wide
    stored = load(master_tag, master, i)
    if kind(master_tag) == IS_INT16:
        joined = from_bits(bits_of(wide) + bits_of(stored))
        return joined if joined == joined else wide
    if kind(weight_tag) == IS_FP16:
        return stored if through_fp16(stored) == wide else wide
    near = uint32(bits_of(stored) - bits_of(wide) + uint32(HALF_ULP)) <= uint32(2 * HALF_ULP)
    return stored if near & (stored == stored) else wide


@_inline
def _nudge(value: Any, amount: Any) -> Any:
    """Add to the bits of a number, so that dropping their low half rounds it."""
    return from_bits(bits_of(value) + uint32(amount)) if value == value else from_bits(QUIET_NAN)


@_inline
def _write_master(weight_tag: Any, weight: int, master_tag: Any, master: int, i: int, p: Any) -> None:
    if kind(master_tag) == IS_INT16:
        store(master_tag, master, i, _nudge(p, 0))
        p = _nudge(p, HALF_ULP)
    else:
        if kind(master_tag) != kind(weight_tag):
            store(master_tag, master, i, p)
        if kind(weight_tag) == IS_BF16:
            p = _nudge(p, uint32(HALF_ULP - 1) + ((bits_of(p) >> uint32(16)) & uint32(1)))
    store(weight_tag, weight, i, p)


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
    use_widest_vectors()
    factor = grad_factor[0]
    while True:
        chunk = claim(counter)
        if chunk >= end:
            return
        row, start, stop = _locate(rows, chunk, length)
        r, c = rows[row], coefficients[row]
        weight, grad, master = r[table.WEIGHT], r[table.GRAD], r[table.MASTER]
        exp_avg, exp_avg_sq = r[table.EXP_AVG], r[table.EXP_AVG_SQ]
        gain1, gain2, eps, l2, decay, step_size, unbias2 = c[0], c[1], c[2], c[3], c[4], c[5], c[6]
        key = r[table.OFFSET] + int64(c[7]) * STEP_STRIDE
        for block in range(start, stop, _UPDATE_BLOCK):
            ahead = block + _UPDATE_AHEAD
            _prefetch(weight_tag, weight, ahead, _UPDATE_BLOCK)
            _prefetch(grad_tag, grad, ahead, _UPDATE_BLOCK)
            _prefetch(moment_tag, exp_avg, ahead, _UPDATE_BLOCK)
            _prefetch(moment_tag, exp_avg_sq, ahead, _UPDATE_BLOCK)
            if kind(master_tag) != kind(weight_tag):
                _prefetch(master_tag, master, ahead, _UPDATE_BLOCK)
            for i in range(block, min(block + _UPDATE_BLOCK, stop)):
                p = _read_master(weight_tag, weight, master_tag, master, i)
                m, v = load(moment_tag, exp_avg, i), load(moment_tag, exp_avg_sq, i)
                finite = p if abs(p) <= _MAX else float32(0)
                g = load(grad_tag, grad, i) * factor + l2 * finite
                m = _flush((m - gain1 * m) + gain1 * g)
                v = _flush((v - gain2 * v) + gain2 * g * g)
                p = p - (decay * finite + step_size * m / (np.sqrt(v) * unbias2 + eps))
                if kind(moment_tag) == IS_BF16:
                    noise = _dither(key + i)
                    m, v = _nudge(m, noise & uint32(0xFFFF)), _nudge(v, noise >> uint32(16))
                store(moment_tag, exp_avg, i, m)
                store(moment_tag, exp_avg_sq, i, v)
                _write_master(weight_tag, weight, master_tag, master, i, p)
