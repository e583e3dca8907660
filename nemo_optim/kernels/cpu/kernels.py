"""The CPU kernels. `reference.py` explains the arithmetic.

No fast-math flag is set, so results are the same on every CPU and infinities are not assumed away.

Numba's disk cache watches this file alone. After editing one that it imports, delete `__pycache__`.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import float32, float64, int64
from numba.np.unsafe.ndarray import to_fixed_tuple

from nemo_optim.kernels import interface, table
from nemo_optim.kernels.blocks import BLOCK
from nemo_optim.kernels.cpu.formats import (
    FIRST,
    SECOND,
    advance_noise,
    block_scale,
    inline,
    noise_key,
    read_master,
    read_moment,
    write_master,
    write_moment,
)
from nemo_optim.kernels.cpu.intrinsics import (
    copy_bytes,
    fetch_add,
    itemsize,
    kind,
    load,
    load_float,
    prefetch,
    span,
    span_for,
    store_float,
    zeroed_scratch,
    zeros,
)
from nemo_optim.kernels.cpu.vectors import fabs, reduce_sum, sqrt, surely_finite, where
from nemo_optim.kernels.interface import COEFFICIENTS, COLUMN_OF, Coefficients

_MAX = np.finfo(np.float32).max
_WIDTH = BLOCK
"""Elements per vector: four registers of AVX2 or two of AVX-512, and one block of an 8-bit moment."""
_SCRATCH_BYTES = 5 * 4 * _WIDTH
"""Room for one block of each of the five tensors that the update walks."""
_MEASURE_BLOCK = 512
"""Squares are summed in an fp32 vector within a block of this many elements, and in fp64 across blocks."""
_MEASURE_AHEAD, _UPDATE_AHEAD = 2048, 1024
"""How many elements ahead each pass prefetches."""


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


@inline
def _locate(rows: Any, chunk: int, length: int) -> tuple[int, int, int]:
    """Find a chunk's row in the table, and the range of its elements."""
    low, high = 0, len(rows)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if rows[middle, table.FIRST_CHUNK] <= chunk else (low, middle)
    start = (chunk - rows[low, table.FIRST_CHUNK]) * length
    return low, start, min(start + length, rows[low, table.SIZE])


@_kernel
def measure(
    rows: Any, counter: Any, end: int, length: int, inv_scale: float, sums: Any, grad_tag: Any
) -> None:
    """Write the sum of squares of each chunk that this thread takes from the shared counter."""
    unscale = float32(inv_scale)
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
def decide(rows: Any, hyperparams: Any, coefficients: Any) -> None:
    """Increment each tensor's step count, and compute its coefficients in fp64."""
    for row in range(len(rows)):
        count = load_float(rows[row, table.STEP], 0) + float32(1)
        store_float(rows[row, table.STEP], 0, count)
        h, c, step = hyperparams[rows[row, table.GROUP]], coefficients[row], float64(count)
        c[COLUMN_OF.one_minus_beta1] = h[interface.ONE_MINUS_BETA1]
        c[COLUMN_OF.one_minus_beta2] = h[interface.ONE_MINUS_BETA2]
        c[COLUMN_OF.eps], c[COLUMN_OF.l2] = h[interface.EPS], h[interface.L2]
        c[COLUMN_OF.decay] = h[interface.LR] * h[interface.DECAY]
        c[COLUMN_OF.step_size] = h[interface.LR] / -math.expm1(step * h[interface.LOG_BETA1])
        c[COLUMN_OF.rsqrt_correction2] = 1 / math.sqrt(-math.expm1(step * h[interface.LOG_BETA2]))
        c[COLUMN_OF.step] = step


@inline
def _finite_or_zero(p: Any, careful: bool) -> Any:
    return where(fabs(p) <= _MAX, p, 0) if careful else p


@inline
def _master(tags: Any, addresses: Any, start: int, careful: bool) -> Any:
    elements = span_for(tags, start, _WIDTH)
    return read_master((tags[0], tags[1]), (addresses[0], addresses[1]), elements, careful)


@inline
def _new_moments(tags: Any, addresses: Any, numbers: Any, start: int, careful: bool) -> Any:
    """The first stage: return a block's new moments, in fp32."""
    _, _, grad_tag, first_tag, second_tag = tags
    _, _, grad, exp_avg, exp_avg_sq, exp_avg_scales, exp_avg_sq_scales = addresses
    (c, grad_scale, _), elements = numbers, span_for(tags, start, _WIDTH)
    g = load(grad_tag, grad, elements) * grad_scale
    if c.l2:
        g = g + c.l2 * _finite_or_zero(_master(tags, addresses, start, careful), careful)
    m = read_moment(FIRST, first_tag, exp_avg, exp_avg_scales, elements)
    v = read_moment(SECOND, second_tag, exp_avg_sq, exp_avg_sq_scales, elements)
    m = (m - c.one_minus_beta1 * m) + c.one_minus_beta1 * g
    v = (v - c.one_minus_beta2 * v) + c.one_minus_beta2 * g * g
    return m, v


@inline
def _with_scales(moments: Any, careful: bool) -> Any:
    """The second stage: add the root, and the scales. The compiler drops those that no format uses."""
    m, v = moments
    root = sqrt(v)
    return m, v, root, block_scale(fabs(m), careful), block_scale(root, careful)


@inline
def _finish(tags: Any, addresses: Any, numbers: Any, start: int, p: Any, block: Any, careful: bool) -> None:
    """The third stage: step the master, and write everything."""
    weight_tag, master_tag, _, first_tag, second_tag = tags
    weight, master, _, exp_avg, exp_avg_sq, exp_avg_scales, exp_avg_sq_scales = addresses
    (c, _, key), (m, v, root, m_scale, v_scale), elements = numbers, block, span_for(tags, start, _WIDTH)
    p = p - (c.decay * _finite_or_zero(p, careful) + c.step_size * m / (root * c.rsqrt_correction2 + c.eps))
    write_moment(FIRST, first_tag, exp_avg, exp_avg_scales, elements, (m, fabs(m), m_scale), key, careful)
    write_moment(
        SECOND, second_tag, exp_avg_sq, exp_avg_sq_scales, elements, (v, root, v_scale), key, careful
    )
    write_master((weight_tag, master_tag), (weight, master), elements, p, careful)


@inline
def _prefetch(tags: Any, addresses: Any, start: int) -> None:
    elements = span(start, _WIDTH)
    prefetch(tags[0], addresses[0], elements)
    if kind(tags[1]) != kind(tags[0]):
        prefetch(tags[1], addresses[1], elements)
    prefetch(tags[2], addresses[2], elements)
    prefetch(tags[3], addresses[3], elements)
    prefetch(tags[4], addresses[4], elements)


@inline
def _update_finite(tags: Any, addresses: Any, numbers: Any, start: int, stop: int) -> int:
    """Step whole blocks until one's master or new moments are not finite. Returns the index that it reached.

    That one test replaces six selects. Each turn of the loop runs the three stages on three different blocks,
    which keeps the core busy while square roots and divisions finish. Stages that would run past the end
    read the last block again, and their results are dropped.
    """
    last = stop - _WIDTH
    if start > last:
        return start
    ready = _with_scales(_new_moments(tags, addresses, numbers, start, False), False)
    waiting = _new_moments(tags, addresses, numbers, min(start + _WIDTH, last), False)
    while start <= last:
        _prefetch(tags, addresses, start + _UPDATE_AHEAD)
        p = _master(tags, addresses, start, False)
        if not surely_finite(p + ready[0] + ready[2]):
            break
        _finish(tags, addresses, numbers, start, p, ready, False)
        ready = _with_scales(waiting, False)
        waiting = _new_moments(tags, addresses, numbers, min(start + 2 * _WIDTH, last), False)
        start += _WIDTH
    return start


@inline
def _update_copy(tags: Any, addresses: Any, numbers: Any, start: int, count: int) -> None:
    """Step any block, in a copy that is padded with zeros, as it may be a tensor's short last one."""
    sizes = itemsize(tags[0]), itemsize(tags[1]), itemsize(tags[2]), itemsize(tags[3]), itemsize(tags[4])
    base, pitch, scale = zeroed_scratch(_SCRATCH_BYTES), 4 * _WIDTH, 4 * (start // BLOCK)
    for n in range(len(sizes)):
        copy_bytes(base + n * pitch, addresses[n] + start * sizes[n], count * sizes[n])
    copies = base, base + pitch, base + 2 * pitch, base + 3 * pitch, base + 4 * pitch
    staged = copies + (addresses[5] + scale, addresses[6] + scale)  # noqa: RUF005
    block = _with_scales(_new_moments(tags, staged, numbers, 0, True), True)
    shifted = numbers[0], numbers[1], advance_noise(numbers[2], start)
    _finish(tags, staged, shifted, 0, _master(tags, staged, 0, True), block, True)
    for n in (0, 1, 3, 4):  # all but the gradient
        if n != 1 or kind(tags[1]) != kind(tags[0]):
            copy_bytes(addresses[n] + start * sizes[n], base + n * pitch, count * sizes[n])


@_kernel
def update(
    rows: Any,
    counter: Any,
    end: int,
    length: int,
    coefficients: Any,
    grad_scale: float,
    weight_tag: Any,
    master_tag: Any,
    grad_tag: Any,
    first_tag: Any,
    second_tag: Any,
) -> None:
    """Step each chunk that this thread takes from the shared counter."""
    tags = weight_tag, master_tag, grad_tag, first_tag, second_tag
    while True:
        chunk = fetch_add(counter)
        if chunk >= end:
            return
        row, start, stop = _locate(rows, chunk, length)
        r, c = rows[row], Coefficients(*to_fixed_tuple(coefficients[row], COEFFICIENTS))
        addresses = (
            r[table.WEIGHT],
            r[table.MASTER],
            r[table.GRAD],
            r[table.EXP_AVG],
            r[table.EXP_AVG_SQ],
            r[table.EXP_AVG_SCALES],
            r[table.EXP_AVG_SQ_SCALES],
        )
        numbers = c, float32(grad_scale), advance_noise(noise_key(int64(c.step)), r[table.OFFSET])
        while start < stop:
            start = _update_finite(tags, addresses, numbers, start, stop)
            if start < stop:
                _update_copy(tags, addresses, numbers, start, min(stop - start, _WIDTH))
                start += _WIDTH
