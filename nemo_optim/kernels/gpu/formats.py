"""Reads and writes masters and moments in each format, for a GPU. `bits.py` and `blocks.py` explain them.

bf16 is converted with integer arithmetic, because the interpreter's cast truncates where a GPU's rounds.
"""

import triton
import triton.language as tl

from nemo_optim.kernels import bits, blocks

FP32, FP16, BF16, INT16, UINT8 = map(tl.constexpr, range(5))
FIRST, SECOND = map(tl.constexpr, range(2))

# A kernel may only use globals that are marked constant.
_HALF_ULP, _QUIET_NAN, _MIX1, _MIX2 = map(tl.constexpr, (bits.HALF_ULP, bits.QUIET_NAN, bits.MIX1, bits.MIX2))
_STEP_STRIDE, _INDEX_STRIDE = map(tl.constexpr, (bits.STEP_STRIDE, bits.INDEX_STRIDE))
_GROUP, _ONE, _SIGNED_RANGE, _ROOT_LEVELS = map(
    tl.constexpr, (blocks.BLOCK, blocks.ONE, blocks.SIGNED_RANGE, blocks.ROOT_LEVELS)
)
"""`_GROUP` is a block of an 8-bit moment. Here, as in Triton, a block is all that a program holds at once."""
_ROOT_TOP, _MIN_SCALE, _MIN_ROOT_SCALE = map(
    tl.constexpr, (blocks.ROOT_TOP, blocks.MIN_SCALE, blocks.MIN_ROOT_SCALE)
)


@triton.jit
def _pointers(
    address: tl.tensor, start: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    """Return a block's pointers. FULL promises a full, aligned block, which allows 16-byte accesses."""
    if KIND == FP32:
        first = (address + start * 4).to(tl.pointer_type(tl.float32))
    elif KIND == FP16:
        first = (address + start * 2).to(tl.pointer_type(tl.float16))
    elif KIND == UINT8:
        first = (address + start).to(tl.pointer_type(tl.int8))
    else:
        first = (address + start * 2).to(tl.pointer_type(tl.int16))
    if FULL:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def load(
    address: tl.tensor, start: tl.tensor, mask: tl.tensor, KIND: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    """Load a block as fp32, or a block of remainders or codes as int32, extending their sign."""
    pointers = _pointers(address, start, KIND, mask.shape[0], FULL)
    value = tl.load(pointers) if FULL else tl.load(pointers, mask=mask, other=0)
    if KIND == BF16:
        value = _from_bits(value.to(tl.int32) << 16)
    elif KIND == INT16 or KIND == UINT8:  # noqa: SIM109
        value = value.to(tl.int32)
    else:
        value = value.to(tl.float32)
    return value


@triton.jit
def _store(
    address: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    KIND: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    """Store fp32 or codes. fp16 is rounded, bf16 takes the high half of the bits, and a remainder the low."""
    if KIND == FP16:
        value = value.to(tl.float16)
    elif KIND == BF16:
        value = (_bits(value) >> 16).to(tl.int16)
    elif KIND == INT16:
        value = _bits(value).to(tl.int16)
    elif KIND == UINT8:
        value = value.to(tl.int8)
    pointers = _pointers(address, start, KIND, mask.shape[0], FULL)
    if FULL:
        tl.store(pointers, value)
    else:
        tl.store(pointers, value, mask=mask)


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(pattern: tl.tensor) -> tl.tensor:
    return pattern.to(tl.float32, bitcast=True)


@triton.jit
def _add_to_bits(value: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """Add to the bits of a number, so that dropping their low half rounds it."""
    return _from_bits(tl.where(value == value, _bits(value) + amount, _QUIET_NAN))


@triton.jit
def noise_key(step: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Return the rounding noise of the element at `offset`."""
    key = (step.to(tl.int64) * _STEP_STRIDE).to(tl.uint32)
    key = (key ^ (key >> 16)) * _MIX1
    key = (key ^ (key >> 15)) * _MIX2
    return (key ^ (key >> 15)) + offset.to(tl.uint32) * _INDEX_STRIDE


@triton.jit
def read_master(
    weight: tl.tensor,
    master: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    p = load(weight, start, mask, WEIGHT, FULL)
    if MASTER == INT16:
        joined = _from_bits(_bits(p) + load(master, start, mask, MASTER, FULL))
        p = tl.where(joined == joined, joined, p)
    elif MASTER != WEIGHT:
        stored = load(master, start, mask, MASTER, FULL)
        if WEIGHT == FP16:
            current = stored.to(tl.float16).to(tl.float32) == p
        else:
            gap = _bits(stored) - _bits(p)
            current = (gap >= -_HALF_ULP) & (gap <= _HALF_ULP) & (stored == stored)
        p = tl.where(current, stored, p)
    return p


@triton.jit
def write_master(
    weight: tl.tensor,
    master: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    p: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    if MASTER == INT16:
        _store(master, start, mask, _add_to_bits(p, 0), MASTER, FULL)
        p = _add_to_bits(p, _HALF_ULP)
    else:
        if MASTER != WEIGHT:
            _store(master, start, mask, p, MASTER, FULL)
        if WEIGHT == BF16:
            p = _add_to_bits(p, _HALF_ULP - 1 + ((_bits(p) >> 16) & 1))
    _store(weight, start, mask, p, WEIGHT, FULL)


@triton.jit
def _in_groups(block: tl.tensor) -> tl.tensor:
    return tl.reshape(block, (block.shape[0] // _GROUP, _GROUP))


@triton.jit
def _scale_pointers(scales: tl.tensor, start: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return scales.to(tl.pointer_type(tl.float32)) + start // _GROUP + tl.arange(0, mask.shape[0] // _GROUP)


@triton.jit
def _groups_in(mask: tl.tensor) -> tl.tensor:
    return tl.max(_in_groups(mask.to(tl.int32)), 1) > 0


@triton.jit
def read_moment(
    WHICH: tl.constexpr,
    address: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    value = load(address, start, mask, KIND, FULL)
    if KIND == UINT8:
        pointers = _scale_pointers(scales, start, mask)
        scale = tl.load(pointers) if FULL else tl.load(pointers, mask=_groups_in(mask), other=0)
        if WHICH == FIRST:
            signed = _in_groups(value.to(tl.float32))
            decoded = tl.div_rn(signed, _SIGNED_RANGE - tl.abs(signed)) * scale[:, None]
        else:
            root = _in_groups(((value & 0xFF) + 1).to(tl.float32)) * (scale * (1 / _ROOT_LEVELS))[:, None]
            decoded = root * root
        value = tl.reshape(decoded, mask.shape)
    return value


@triton.jit
def write_moment(
    WHICH: tl.constexpr,
    address: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    key: tl.tensor,
    KIND: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    """Round, flush and store a moment. `key` is element 0's noise, of which each moment takes half."""
    index = start.to(tl.uint32) + tl.arange(0, mask.shape[0]).to(tl.uint32)
    noise = _half(key + index * _INDEX_STRIDE, WHICH)
    if KIND == BF16:
        value = _add_to_bits(value, noise)
    elif KIND == UINT8:
        magnitude = _in_groups(tl.abs(value) if WHICH == FIRST else tl.sqrt_rn(value))
        scale = _from_bits(tl.max(_bits(magnitude) & 0x7FFFFFFF, 1))  # by their bits, so that a NaN wins
        noise = _in_groups(noise)
        if WHICH == FIRST:
            share = tl.div_rn(_in_groups(value), tl.maximum(scale, _MIN_SCALE)[:, None] + magnitude)
            codes = ((share * (_SIGNED_RANGE * _ONE)).to(tl.int32) + noise) >> 16
        else:
            factor = tl.div_rn(
                tl.full(scale.shape, _ROOT_TOP, tl.float32), tl.maximum(scale, _MIN_ROOT_SCALE)
            )
            codes = (((magnitude * factor[:, None]).to(tl.int32) + noise) >> 16) - 1
            codes = tl.minimum(tl.maximum(codes, 0), _ROOT_LEVELS - 1)
        value = tl.reshape(codes, mask.shape)
        scale = tl.where(scale < (_MIN_SCALE if WHICH == FIRST else _MIN_ROOT_SCALE), 0.0, scale)
        if FULL:
            tl.store(_scale_pointers(scales, start, mask), scale)
        else:
            tl.store(_scale_pointers(scales, start, mask), scale, mask=_groups_in(mask))
    if KIND != UINT8:
        value = tl.where(tl.abs(value) < _MIN_SCALE, 0.0, value)
    _store(address, start, mask, value, KIND, FULL)


@triton.jit
def _half(noise: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return (noise & 0xFFFF if WHICH == FIRST else noise >> 16).to(tl.int32)
