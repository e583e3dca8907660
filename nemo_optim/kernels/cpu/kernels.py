"""The CPU kernels. `reference.py` and `bits.py` explain the arithmetic.

No fast-math flag is set, so results are the same on every CPU and infinities are not assumed away.

Numba's disk cache watches this file alone. After editing one that it imports, delete `__pycache__`.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import float32, int64

from nemo_optim.kernels import interface, table
from nemo_optim.kernels.bits import HALF_ULP, MIX1, MIX2, QUIET_NAN, STEP_STRIDE
from nemo_optim.kernels.cpu.intrinsics import (
    IS_BF16,
    IS_FP16,
    IS_INT16,
    fetch_add,
    indices,
    kind,
    load,
    prefetch,
    span,
    store,
    zeros,
)
from nemo_optim.kernels.cpu.vectors import bits_of, fabs, from_bits, reduce_sum, sqrt, through_fp16, where

_MAX, _TINY = np.finfo(np.float32).max, np.finfo(np.float32).tiny
_WIDTH = 32
"""Elements per vector. Those left over at the end of a tensor are processed one by one."""
_MEASURE_BLOCK = 512
"""Squares are summed in an fp32 vector within a block of this many elements, and in fp64 across blocks."""
_MEASURE_AHEAD, _UPDATE_AHEAD = 2048, 512
"""How many elements ahead each pass prefetches."""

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
    """Find a chunk's row in the table, and the range of its elements."""
    low, high = 0, len(rows)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if rows[middle, table.FIRST_CHUNK] <= chunk else (low, middle)
    start = (chunk - rows[low, table.FIRST_CHUNK]) * length
    return low, start, min(start + length, rows[low, table.SIZE])


@_kernel
def measure(rows: Any, counter: Any, end: int, length: int, inv_scale: Any, sums: Any, grad_tag: Any) -> None:
    """Write the sum of squares of each chunk that this thread takes from the shared counter."""
    unscale = inv_scale[0]
    while True:
        chunk = fetch_add(counter)
        if chunk >= end:
            return
        row, start, stop = _locate(rows, chunk, length)
        grad, total, rest = rows[row, table.MEASURED], 0.0, stop - (stop - start) % _WIDTH
        for block in range(start, rest, _MEASURE_BLOCK):
            partial = zeros(span(block, _WIDTH))
            for i in range(block, min(block + _MEASURE_BLOCK, rest), _WIDTH):
                prefetch(grad_tag, grad, span(i + _MEASURE_AHEAD, _WIDTH))
                g = load(grad_tag, grad, span(i, _WIDTH)) * unscale
                partial = partial + g * g
            total += reduce_sum(partial)
        for i in range(rest, stop):
            last = load(grad_tag, grad, span(i, 1)) * unscale
            total += reduce_sum(last * last)
        sums[chunk] = total * rows[row, table.COUNTED]


@_kernel
def decide(rows: Any, hyperparams: Any, found_inf: Any, coefficients: Any) -> None:
    """Increment each tensor's step count, and compute its coefficients in fp64."""
    if found_inf[0]:
        return
    for row in range(len(rows)):
        count = load(float32(0), rows[row, table.STEP], span(0, 1)) + 1
        store(float32(0), rows[row, table.STEP], span(0, 1), count)
        h, c, step = hyperparams[rows[row, table.GROUP]], coefficients[row], reduce_sum(count)
        c[0], c[1] = h[interface.ONE_MINUS_BETA1], h[interface.ONE_MINUS_BETA2]
        c[2], c[3] = h[interface.EPS], h[interface.L2]
        c[4] = h[interface.LR] * h[interface.DECAY]
        c[5] = h[interface.LR] / -math.expm1(step * h[interface.LOG_BETA1])
        c[6] = 1 / math.sqrt(-math.expm1(step * h[interface.LOG_BETA2]))
        c[7] = step


@_inline
def _read_master(weight_tag: Any, weight: int, master_tag: Any, master: int, elements: Any) -> Any:
    wide = load(weight_tag, weight, elements)
    if kind(master_tag) == kind(weight_tag):
        return wide
    stored = load(master_tag, master, elements)
    if kind(master_tag) == IS_INT16:
        joined = from_bits(bits_of(wide) + bits_of(stored))
        return where(joined == joined, joined, wide)
    if kind(weight_tag) == IS_FP16:
        return where(through_fp16(stored) == wide, stored, wide)
    near = bits_of(stored) - bits_of(wide) + HALF_ULP <= 2 * HALF_ULP
    return where(near & (stored == stored), stored, wide)


@_inline
def _bits_for_rounding(value: Any) -> Any:
    """Return a number's bits, to be rounded by adding an offset and dropping the low 16. A NaN stays NaN."""
    return where(value == value, bits_of(value), QUIET_NAN)


@_inline
def _write_master(weight_tag: Any, weight: int, master_tag: Any, master: int, elements: Any, p: Any) -> None:
    bits = _bits_for_rounding(p)
    if kind(master_tag) == IS_INT16:
        store(master_tag, master, elements, from_bits(bits))
        p = from_bits(bits + HALF_ULP)
    else:
        if kind(master_tag) != kind(weight_tag):
            store(master_tag, master, elements, p)
        if kind(weight_tag) == IS_BF16:
            p = from_bits(bits + (HALF_ULP - 1) + ((bits >> 16) & 1))
    store(weight_tag, weight, elements, p)


@_inline
def _rounding_noise(bits: Any) -> Any:
    bits = (bits ^ (bits >> 16)) * MIX1
    bits = (bits ^ (bits >> 15)) * MIX2
    return bits ^ (bits >> 15)


@_inline
def _flush_subnormal(moment: Any) -> Any:
    return where(fabs(moment) < _TINY, 0, moment)


@_inline
def _update_span(tags: Any, addresses: Any, numbers: Any, elements: Any) -> None:
    weight_tag, master_tag, grad_tag, moment_tag = tags
    weight, master, grad, exp_avg, exp_avg_sq = addresses
    grad_scale, one_minus_beta1, one_minus_beta2, eps, l2, decay, step_size, rsqrt_correction2, key = numbers
    p = _read_master(weight_tag, weight, master_tag, master, elements)
    m, v = load(moment_tag, exp_avg, elements), load(moment_tag, exp_avg_sq, elements)
    finite = where(fabs(p) <= _MAX, p, 0)
    g = load(grad_tag, grad, elements) * grad_scale + l2 * finite
    m = _flush_subnormal((m - one_minus_beta1 * m) + one_minus_beta1 * g)
    v = _flush_subnormal((v - one_minus_beta2 * v) + one_minus_beta2 * g * g)
    p = p - (decay * finite + step_size * m / (sqrt(v) * rsqrt_correction2 + eps))
    if kind(moment_tag) == IS_BF16:
        noise = _rounding_noise(indices(elements) + key)
        m = from_bits(_bits_for_rounding(m) + (noise & 0xFFFF))
        v = from_bits(_bits_for_rounding(v) + (noise >> 16))
    store(moment_tag, exp_avg, elements, m)
    store(moment_tag, exp_avg_sq, elements, v)
    _write_master(weight_tag, weight, master_tag, master, elements, p)


@_kernel
def update(
    rows: Any,
    counter: Any,
    end: int,
    length: int,
    coefficients: Any,
    grad_scale: Any,
    found_inf: Any,
    weight_tag: Any,
    master_tag: Any,
    grad_tag: Any,
    moment_tag: Any,
) -> None:
    """Step each chunk that this thread takes from the shared counter."""
    if found_inf[0]:
        return
    tags = weight_tag, master_tag, grad_tag, moment_tag
    while True:
        chunk = fetch_add(counter)
        if chunk >= end:
            return
        row, start, stop = _locate(rows, chunk, length)
        r, c = rows[row], coefficients[row]
        weight, grad, master = r[table.WEIGHT], r[table.GRAD], r[table.MASTER]
        exp_avg, exp_avg_sq = r[table.EXP_AVG], r[table.EXP_AVG_SQ]
        addresses = weight, master, grad, exp_avg, exp_avg_sq
        key = r[table.OFFSET] + int64(c[7]) * STEP_STRIDE
        numbers = grad_scale[0], c[0], c[1], c[2], c[3], c[4], c[5], c[6], key
        rest = stop - (stop - start) % _WIDTH
        for i in range(start, rest, _WIDTH):
            ahead = span(i + _UPDATE_AHEAD, _WIDTH)
            prefetch(weight_tag, weight, ahead)
            prefetch(grad_tag, grad, ahead)
            prefetch(moment_tag, exp_avg, ahead)
            prefetch(moment_tag, exp_avg_sq, ahead)
            if kind(master_tag) != kind(weight_tag):
                prefetch(master_tag, master, ahead)
            _update_span(tags, addresses, numbers, span(i, _WIDTH))
        for i in range(rest, stop):
            _update_span(tags, addresses, numbers, span(i, 1))
