"""Reads and writes masters and moments in each format, for the CPU. `bits.py` and `blocks.py` explain them.

A function that takes `careful` leaves out its handling of NaN when that is false. The caller must then have
checked that the block is finite.
"""

import math
from typing import Any

import numba
from numba import float32, int64, uint32

from nemo_optim.kernels import blocks
from nemo_optim.kernels.bits import HALF_ULP, INDEX_STRIDE, MIX1, MIX2, QUIET_NAN, STEP_STRIDE
from nemo_optim.kernels.blocks import BLOCK, ONE
from nemo_optim.kernels.cpu.intrinsics import (
    IS_BF16,
    IS_FP16,
    IS_INT16,
    IS_UINT8,
    first_index,
    kind,
    lanes,
    load,
    load_codes,
    load_float,
    store,
    store_codes,
    store_float,
    store_normal_bf16,
)
from nemo_optim.kernels.cpu.vectors import (
    bits_of,
    fabs,
    from_bits,
    reduce_max,
    reduce_sum,
    through_fp16,
    truncate,
    where,
)

FIRST, SECOND = 0, 1
_SIGNED_RANGE, _ROOT_UNIT = float32(blocks.SIGNED_RANGE * ONE), float32(1 / (blocks.ROOT_LEVELS * ONE))
_ROOT_TOP, _MIN_SCALE, _MIN_ROOT_SCALE = map(
    float32, (blocks.ROOT_TOP, blocks.MIN_SCALE, blocks.MIN_ROOT_SCALE)
)

inline = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@inline
def read_master(tags: Any, addresses: Any, elements: Any, careful: bool) -> Any:
    (weight_tag, master_tag), (weight, master) = tags, addresses
    wide = load(weight_tag, weight, elements)
    if kind(master_tag) == kind(weight_tag):
        return wide
    stored = load(master_tag, master, elements)
    if kind(master_tag) == IS_INT16:
        joined = from_bits(bits_of(wide) + bits_of(stored))
        return where(joined == joined, joined, wide) if careful else joined
    if kind(weight_tag) == IS_FP16:
        return where(through_fp16(stored) == wide, stored, wide)
    near = bits_of(stored) - bits_of(wide) + HALF_ULP <= 2 * HALF_ULP
    return where(near & (stored == stored), stored, wide)


@inline
def write_master(tags: Any, addresses: Any, elements: Any, p: Any, careful: bool) -> None:
    (weight_tag, master_tag), (weight, master) = tags, addresses
    bits = _bits_for_rounding(p, careful)
    if kind(master_tag) == IS_INT16:
        store(master_tag, master, elements, from_bits(bits))
        p = from_bits(bits + HALF_ULP)
    else:
        if kind(master_tag) != kind(weight_tag):
            store(master_tag, master, elements, p)
        if kind(weight_tag) == IS_BF16:
            p = from_bits(bits + (HALF_ULP - 1) + ((bits >> 16) & 1))
    store(weight_tag, weight, elements, p)


@inline
def _bits_for_rounding(value: Any, careful: bool) -> Any:
    """Return a number's bits, to be rounded by adding an offset and dropping the low 16. A NaN stays NaN."""
    return where(value == value, bits_of(value), QUIET_NAN) if careful else bits_of(value)


@inline
def read_moment(which: int, tag: Any, address: int, scales: int, elements: Any) -> Any:
    if kind(tag) != IS_UINT8:
        return load(tag, address, elements)
    scale = load_float(scales, first_index(elements) // BLOCK)
    if which == FIRST:
        signed = load_codes(address, elements, True)
        return signed / (_SIGNED_RANGE - fabs(signed)) * scale
    root = load_codes(address, elements, False) * (scale * _ROOT_UNIT)
    return root * root


@inline
def block_scale(magnitudes: Any, careful: bool) -> Any:
    if careful and math.isnan(reduce_sum(magnitudes)):
        return float32(math.nan)
    return reduce_max(magnitudes)


@inline
def write_moment(
    which: int, tag: Any, address: int, scales: int, elements: Any, moment: Any, key: int, careful: bool
) -> None:
    """Round, flush and store a moment, given with its magnitudes and scale. `key` is element 0's noise."""
    value, magnitude, scale = moment
    noise = lanes(elements) * INDEX_STRIDE + advance_noise(key, first_index(elements))
    noise = noise & 0xFFFF if which == FIRST else noise >> 16
    if kind(tag) == IS_UINT8:
        if which == FIRST:
            fixed = value / (max(scale, _MIN_SCALE) + magnitude) * _SIGNED_RANGE
            store_codes(address, elements, truncate(fixed) + noise, True)
        else:
            fixed = magnitude * (_ROOT_TOP / max(scale, _MIN_ROOT_SCALE))
            store_codes(address, elements, truncate(fixed) + noise, False)
        least = _MIN_SCALE if which == FIRST else _MIN_ROOT_SCALE
        store_float(scales, first_index(elements) // BLOCK, float32(0) if scale < least else scale)
    elif kind(tag) == IS_BF16:
        store_normal_bf16(address, elements, _bits_for_rounding(value, careful) + noise)
    else:
        store(tag, address, elements, where(fabs(value) < _MIN_SCALE, 0, value))


@inline
def noise_key(step: int) -> int:
    """Hash a step count. Numba computes in 64 bits, so each product is cut back to 32."""
    bits = uint32(step * STEP_STRIDE)
    bits = uint32((bits ^ (bits >> 16)) * MIX1)
    bits = uint32((bits ^ (bits >> 15)) * MIX2)
    return int64(bits ^ (bits >> 15))


@inline
def advance_noise(key: int, elements: int) -> int:
    return key + elements * INDEX_STRIDE
