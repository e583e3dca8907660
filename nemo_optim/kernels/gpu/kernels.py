"""The GPU kernels. `reference.py` and `bits.py` explain the arithmetic.

One program handles one chunk, and finds its tensor by bisecting the address table. bf16 is converted with
integer arithmetic, because the interpreter's cast truncates where a GPU's rounds. Nothing is autotuned,
because a trial run would apply the update.
"""

import triton
import triton.language as tl

from nemo_optim.kernels import bits, interface, table

FP32, FP16, BF16, INT16 = map(tl.constexpr, range(4))

# A kernel may only use globals that are marked constant.
_FIRST_CHUNK, _SIZE, _MEASURED, _COUNTED = map(
    tl.constexpr, (table.FIRST_CHUNK, table.SIZE, table.MEASURED, table.COUNTED)
)
_WEIGHT, _GRAD, _EXP_AVG, _EXP_AVG_SQ, _MASTER, _STEP, _GROUP, _OFFSET = map(
    tl.constexpr, range(table.WEIGHT, table.UPDATE_COLUMNS)
)
_MEASURE_COLUMNS, _UPDATE_COLUMNS = map(tl.constexpr, (table.MEASURE_COLUMNS, table.UPDATE_COLUMNS))
_LR, _ONE_MINUS_BETA1, _ONE_MINUS_BETA2, _LOG_BETA1, _LOG_BETA2, _EPS, _L2, _DECAY = map(
    tl.constexpr, range(interface.HYPERPARAM_COLUMNS)
)
_HYPERPARAM_COLUMNS, _COEFFICIENTS = map(tl.constexpr, (interface.HYPERPARAM_COLUMNS, interface.COEFFICIENTS))
_HALF_ULP, _QUIET_NAN, _STEP_STRIDE, _MIX1, _MIX2 = map(
    tl.constexpr, (bits.HALF_ULP, bits.QUIET_NAN, bits.STEP_STRIDE, bits.MIX1, bits.MIX2)
)
_TINY, _MAX = tl.constexpr(2.0**-126), tl.constexpr((2 - 2.0**-23) * 2.0**127)


@triton.jit
def _locate(rows: tl.tensor, count: tl.tensor, chunk: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(rows + middle * COLUMNS + _FIRST_CHUNK) <= chunk
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _pointers(
    address: tl.tensor, start: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    """Return a block's pointers. FULL promises a full, aligned block, which allows 16-byte accesses."""
    if KIND == FP32:
        first = (address + start * 4).to(tl.pointer_type(tl.float32))
    elif KIND == FP16:
        first = (address + start * 2).to(tl.pointer_type(tl.float16))
    else:
        first = (address + start * 2).to(tl.pointer_type(tl.int16))
    if FULL:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def _load(
    address: tl.tensor, start: tl.tensor, mask: tl.tensor, KIND: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    """Load a block as fp32, or a block of remainders as int32."""
    pointers = _pointers(address, start, KIND, mask.shape[0], FULL)
    value = tl.load(pointers) if FULL else tl.load(pointers, mask=mask, other=0)
    if KIND == BF16:
        value = _from_bits(value.to(tl.int32) << 16)
    elif KIND == INT16:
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
    """Store fp32. fp16 is rounded, bf16 takes the high half of the bits, and a remainder the low half."""
    if KIND == FP16:
        value = value.to(tl.float16)
    elif KIND == BF16:
        value = (_bits(value) >> 16).to(tl.int16)
    elif KIND == INT16:
        value = _bits(value).to(tl.int16)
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
def _flush_subnormal(moment: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(moment) < _TINY, 0.0, moment)


@triton.jit
def _rounding_noise(key: tl.tensor) -> tl.tensor:
    key = (key ^ (key >> 16)) * _MIX1
    key = (key ^ (key >> 15)) * _MIX2
    return key ^ (key >> 15)


@triton.jit(do_not_specialize=["rows", "count", "first", "inv_scale", "sums"])
def measure(
    rows: tl.tensor,
    count: tl.int32,
    first: tl.int32,
    inv_scale: tl.tensor,
    sums: tl.tensor,
    GRAD: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one chunk's sum of squares."""
    chunk = first + tl.program_id(0)
    row = rows + _locate(rows, count, chunk, _MEASURE_COLUMNS) * _MEASURE_COLUMNS
    start = (chunk - tl.load(row + _FIRST_CHUNK)) * CHUNK
    stop = tl.minimum(start + CHUNK, tl.load(row + _SIZE))
    grad, unscale = tl.load(row + _MEASURED), tl.load(inv_scale)
    wide_stop = tl.where(grad % 16 == 0, stop, start)
    wide, narrow = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK // 4], tl.float32)
    while start + BLOCK <= wide_stop:
        g = _load(grad, start, tl.arange(0, BLOCK) < BLOCK, GRAD, True) * unscale
        wide += g * g
        start += BLOCK
    while start < stop:
        g = _load(grad, start, tl.arange(0, BLOCK // 4) < (stop - start).to(tl.int32), GRAD, False) * unscale
        narrow += g * g
        start += BLOCK // 4
    tl.store(sums + chunk, (tl.sum(wide) + tl.sum(narrow)) * tl.load(row + _COUNTED).to(tl.float32))


@triton.jit(do_not_specialize=["rows", "count", "hyperparams", "found_inf", "coefficients"])
def decide(
    rows: tl.tensor,
    count: tl.int32,
    hyperparams: tl.tensor,
    found_inf: tl.tensor,
    coefficients: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Increment the step counts of a block of tensors, and compute their coefficients in fp64."""
    if tl.load(found_inf):
        return
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    row = rows + tl.minimum(index, count - 1) * _UPDATE_COLUMNS
    counter = tl.load(row + _STEP).to(tl.pointer_type(tl.float32))
    step = tl.load(counter, mask=mask, other=0) + 1
    tl.debug_barrier()  # several threads may hold one element, and all must read it before one writes
    tl.store(counter, step, mask=mask)

    h, c = hyperparams + tl.load(row + _GROUP) * _HYPERPARAM_COLUMNS, coefficients + index * _COEFFICIENTS
    lr, exact = tl.load(h + _LR), step.to(tl.float64)
    tl.store(c + 0, tl.load(h + _ONE_MINUS_BETA1).to(tl.float32), mask=mask)
    tl.store(c + 1, tl.load(h + _ONE_MINUS_BETA2).to(tl.float32), mask=mask)
    tl.store(c + 2, tl.load(h + _EPS).to(tl.float32), mask=mask)
    tl.store(c + 3, tl.load(h + _L2).to(tl.float32), mask=mask)
    tl.store(c + 4, (lr * tl.load(h + _DECAY)).to(tl.float32), mask=mask)
    tl.store(c + 5, (lr / (1 - tl.exp(exact * tl.load(h + _LOG_BETA1)))).to(tl.float32), mask=mask)
    tl.store(c + 6, (1 / tl.sqrt(1 - tl.exp(exact * tl.load(h + _LOG_BETA2)))).to(tl.float32), mask=mask)
    tl.store(c + 7, step, mask=mask)


@triton.jit
def _update_block(
    addresses: tl.tuple,
    start: tl.tensor,
    mask: tl.tensor,
    numbers: tl.tuple,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENT: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    weight, master, grad, exp_avg, exp_avg_sq = addresses
    grad_scale, one_minus_beta1, one_minus_beta2, eps, l2, decay, step_size, rsqrt_correction2, key = numbers
    p = _load(weight, start, mask, WEIGHT, FULL)
    g = _load(grad, start, mask, GRAD, FULL)
    m = _load(exp_avg, start, mask, MOMENT, FULL)
    v = _load(exp_avg_sq, start, mask, MOMENT, FULL)
    if MASTER == INT16:
        joined = _from_bits(_bits(p) + _load(master, start, mask, MASTER, FULL))
        p = tl.where(joined == joined, joined, p)
    elif MASTER != WEIGHT:
        stored = _load(master, start, mask, MASTER, FULL)
        if WEIGHT == FP16:
            current = stored.to(tl.float16).to(tl.float32) == p
        else:
            gap = _bits(stored) - _bits(p)
            current = (gap >= -_HALF_ULP) & (gap <= _HALF_ULP) & (stored == stored)
        p = tl.where(current, stored, p)

    finite = tl.where(tl.abs(p) <= _MAX, p, 0.0)
    g = g * grad_scale + l2 * finite
    m = _flush_subnormal((m - one_minus_beta1 * m) + one_minus_beta1 * g)
    v = _flush_subnormal((v - one_minus_beta2 * v) + one_minus_beta2 * g * g)
    p = p - (decay * finite + tl.div_rn(step_size * m, tl.sqrt_rn(v) * rsqrt_correction2 + eps))

    if MOMENT == BF16:
        noise = _rounding_noise((key + start).to(tl.uint32) + tl.arange(0, mask.shape[0]).to(tl.uint32))
        m, v = _add_to_bits(m, (noise & 0xFFFF).to(tl.int32)), _add_to_bits(v, (noise >> 16).to(tl.int32))
    _store(exp_avg, start, mask, m, MOMENT, FULL)
    _store(exp_avg_sq, start, mask, v, MOMENT, FULL)
    if MASTER == INT16:
        _store(master, start, mask, _add_to_bits(p, 0), MASTER, FULL)
        p = _add_to_bits(p, _HALF_ULP)
    else:
        if MASTER != WEIGHT:
            _store(master, start, mask, p, MASTER, FULL)
        if WEIGHT == BF16:
            p = _add_to_bits(p, _HALF_ULP - 1 + ((_bits(p) >> 16) & 1))
    _store(weight, start, mask, p, WEIGHT, FULL)


@triton.jit(do_not_specialize=["rows", "count", "first", "coefficients", "grad_scale", "found_inf"])
def update(
    rows: tl.tensor,
    count: tl.int32,
    first: tl.int32,
    coefficients: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENT: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Step one chunk."""
    if tl.load(found_inf):
        return
    chunk = first + tl.program_id(0)
    index = _locate(rows, count, chunk, _UPDATE_COLUMNS)
    row, c = rows + index * _UPDATE_COLUMNS, coefficients + index * _COEFFICIENTS
    start = (chunk - tl.load(row + _FIRST_CHUNK)) * CHUNK
    stop = tl.minimum(start + CHUNK, tl.load(row + _SIZE))
    weight, master, grad = tl.load(row + _WEIGHT), tl.load(row + _MASTER), tl.load(row + _GRAD)
    exp_avg, exp_avg_sq = tl.load(row + _EXP_AVG), tl.load(row + _EXP_AVG_SQ)
    addresses = (weight, master, grad, exp_avg, exp_avg_sq)
    key = tl.load(row + _OFFSET) + tl.load(c + 7).to(tl.int64) * _STEP_STRIDE
    one_minus_beta1, one_minus_beta2, eps, l2 = tl.load(c + 0), tl.load(c + 1), tl.load(c + 2), tl.load(c + 3)
    decay, step_size, rsqrt_correction2 = tl.load(c + 4), tl.load(c + 5), tl.load(c + 6)
    scale = tl.load(grad_scale)
    numbers = (scale, one_minus_beta1, one_minus_beta2, eps, l2, decay, step_size, rsqrt_correction2, key)

    wide_stop = tl.where((weight | master | grad | exp_avg | exp_avg_sq) % 16 == 0, stop, start)
    while start + BLOCK <= wide_stop:
        _update_block(
            addresses, start, tl.arange(0, BLOCK) < BLOCK, numbers, WEIGHT, MASTER, GRAD, MOMENT, True
        )
        start += BLOCK
    while start < stop:  # smaller blocks, so that this rare path needs no extra registers
        mask = tl.arange(0, BLOCK // 2) < (stop - start).to(tl.int32)
        _update_block(addresses, start, mask, numbers, WEIGHT, MASTER, GRAD, MOMENT, False)
        start += BLOCK // 2
