"""The GPU kernels. `reference.py` explains the arithmetic.

One program handles one chunk, and finds its tensor by bisecting the address table. Nothing is autotuned,
because a trial run would apply the update.
"""

import triton
import triton.language as tl

from nemo_optim.kernels import interface, table
from nemo_optim.kernels.gpu.formats import (
    FIRST,
    SECOND,
    load,
    noise_key,
    read_master,
    read_moment,
    write_master,
    write_moment,
)

# A kernel may only use globals that are marked constant.
_FIRST_CHUNK, _SIZE, _MEASURED, _COUNTED = map(
    tl.constexpr, (table.FIRST_CHUNK, table.SIZE, table.MEASURED, table.COUNTED)
)
(
    _WEIGHT,
    _GRAD,
    _EXP_AVG,
    _EXP_AVG_SQ,
    _MASTER,
    _STEP,
    _GROUP,
    _OFFSET,
    _EXP_AVG_SCALES,
    _EXP_AVG_SQ_SCALES,
) = map(tl.constexpr, range(table.WEIGHT, table.UPDATE_COLUMNS))
_MEASURE_COLUMNS, _UPDATE_COLUMNS = map(tl.constexpr, (table.MEASURE_COLUMNS, table.UPDATE_COLUMNS))
_LR, _ONE_MINUS_BETA1, _ONE_MINUS_BETA2, _LOG_BETA1, _LOG_BETA2, _EPS, _L2, _DECAY = map(
    tl.constexpr, range(interface.HYPERPARAM_COLUMNS)
)
_HYPERPARAM_COLUMNS, _COEFFICIENTS = map(tl.constexpr, (interface.HYPERPARAM_COLUMNS, interface.COEFFICIENTS))
(
    _C_ONE_MINUS_BETA1,
    _C_ONE_MINUS_BETA2,
    _C_EPS,
    _C_L2,
    _C_DECAY,
    _C_STEP_SIZE,
    _C_RSQRT_CORRECTION2,
    _C_STEP,
) = map(tl.constexpr, interface.COLUMN_OF)
_MAX = tl.constexpr((2 - 2.0**-23) * 2.0**127)


@triton.jit
def _locate(rows: tl.tensor, count: tl.tensor, chunk: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(rows + middle * COLUMNS + _FIRST_CHUNK) <= chunk
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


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
        g = load(grad, start, tl.arange(0, BLOCK) < BLOCK, GRAD, True) * unscale
        wide += g * g
        start += BLOCK
    while start < stop:
        g = load(grad, start, tl.arange(0, BLOCK // 4) < (stop - start).to(tl.int32), GRAD, False) * unscale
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
    tl.store(c + _C_ONE_MINUS_BETA1, tl.load(h + _ONE_MINUS_BETA1).to(tl.float32), mask=mask)
    tl.store(c + _C_ONE_MINUS_BETA2, tl.load(h + _ONE_MINUS_BETA2).to(tl.float32), mask=mask)
    tl.store(c + _C_EPS, tl.load(h + _EPS).to(tl.float32), mask=mask)
    tl.store(c + _C_L2, tl.load(h + _L2).to(tl.float32), mask=mask)
    tl.store(c + _C_DECAY, (lr * tl.load(h + _DECAY)).to(tl.float32), mask=mask)
    tl.store(
        c + _C_STEP_SIZE,
        (lr / (1 - tl.exp(exact * tl.load(h + _LOG_BETA1)))).to(tl.float32),
        mask=mask,
    )
    tl.store(
        c + _C_RSQRT_CORRECTION2,
        (1 / tl.sqrt(1 - tl.exp(exact * tl.load(h + _LOG_BETA2)))).to(tl.float32),
        mask=mask,
    )
    tl.store(c + _C_STEP, step, mask=mask)


@triton.jit
def _update_block(
    addresses: tl.tuple,
    start: tl.tensor,
    mask: tl.tensor,
    numbers: tl.tuple,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    GRAD: tl.constexpr,
    EXP_AVG: tl.constexpr,
    EXP_AVG_SQ: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    weight, master, grad, exp_avg, exp_avg_sq, exp_avg_scales, exp_avg_sq_scales = addresses
    grad_scale, one_minus_beta1, one_minus_beta2, eps, l2, decay, step_size, rsqrt_correction2, key = numbers
    p = read_master(weight, master, start, mask, WEIGHT, MASTER, FULL)
    g = load(grad, start, mask, GRAD, FULL)
    m = read_moment(FIRST, exp_avg, exp_avg_scales, start, mask, EXP_AVG, FULL)
    v = read_moment(SECOND, exp_avg_sq, exp_avg_sq_scales, start, mask, EXP_AVG_SQ, FULL)

    finite = tl.where(tl.abs(p) <= _MAX, p, 0.0)
    g = g * grad_scale + l2 * finite
    m = (m - one_minus_beta1 * m) + one_minus_beta1 * g
    v = (v - one_minus_beta2 * v) + one_minus_beta2 * g * g
    p = p - (decay * finite + tl.div_rn(step_size * m, tl.sqrt_rn(v) * rsqrt_correction2 + eps))

    # The master goes first, which frees its registers for the rounding of the moments.
    write_master(weight, master, start, mask, p, WEIGHT, MASTER, FULL)
    write_moment(FIRST, exp_avg, exp_avg_scales, start, mask, m, key, EXP_AVG, FULL)
    write_moment(SECOND, exp_avg_sq, exp_avg_sq_scales, start, mask, v, key, EXP_AVG_SQ, FULL)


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
    EXP_AVG: tl.constexpr,
    EXP_AVG_SQ: tl.constexpr,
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
    exp_avg_scales, exp_avg_sq_scales = tl.load(row + _EXP_AVG_SCALES), tl.load(row + _EXP_AVG_SQ_SCALES)
    addresses = (weight, master, grad, exp_avg, exp_avg_sq, exp_avg_scales, exp_avg_sq_scales)
    key = noise_key(tl.load(c + _C_STEP), tl.load(row + _OFFSET))
    one_minus_beta1 = tl.load(c + _C_ONE_MINUS_BETA1)
    one_minus_beta2 = tl.load(c + _C_ONE_MINUS_BETA2)
    eps, l2, decay = tl.load(c + _C_EPS), tl.load(c + _C_L2), tl.load(c + _C_DECAY)
    step_size, rsqrt_correction2 = (
        tl.load(c + _C_STEP_SIZE),
        tl.load(c + _C_RSQRT_CORRECTION2),
    )
    scale = tl.load(grad_scale)
    numbers = (scale, one_minus_beta1, one_minus_beta2, eps, l2, decay, step_size, rsqrt_correction2, key)

    wide_stop = tl.where((weight | master | grad | exp_avg | exp_avg_sq) % 16 == 0, stop, start)
    while start + BLOCK <= wide_stop:
        _update_block(
            addresses,
            start,
            tl.arange(0, BLOCK) < BLOCK,
            numbers,
            WEIGHT,
            MASTER,
            GRAD,
            EXP_AVG,
            EXP_AVG_SQ,
            True,
        )
        start += BLOCK
    while start < stop:  # smaller blocks, so that this rare path needs no extra registers
        mask = tl.arange(0, BLOCK // 2) < (stop - start).to(tl.int32)
        _update_block(addresses, start, mask, numbers, WEIGHT, MASTER, GRAD, EXP_AVG, EXP_AVG_SQ, False)
        start += BLOCK // 2
