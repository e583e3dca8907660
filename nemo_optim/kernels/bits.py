"""Reads master weights and rounds to 16 bits, in plain torch. The compiled backends match it bit for bit."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from nemo_optim.kernels.interface import widest_float

HALF_ULP = 0x8000
"""Half the distance between two bf16 values, in units of the last place of fp32."""
QUIET_NAN = 0x7FC00000
_HIGH_HALF = -0x10000
STEP_STRIDE, INDEX_STRIDE, MIX1, MIX2 = 0x61C88647, 0x3C6E9E37, 0x21F0AAAD, 0x735A2D97
"""Constants of `rounding_noise`: two from the golden ratio, and two from Wellons's hash-prospector."""


def read_master(weight: Tensor, master: Tensor) -> Tensor:
    """Return the fp32 value that a step starts from. It always rounds to the weight.

    `master` is an fp32 copy, an int16 remainder or the weight itself. If a copy no longer rounds to the
    weight, the user has edited the weight, so the weight is used instead.
    """
    wide = weight.float()
    if master.dtype == weight.dtype:
        return wide
    if master.dtype == torch.int16:
        joined = _view(_view(wide, torch.int32) + master, torch.float32)
        # A remainder left over from before an edit can turn a zero or an infinity into a NaN.
        return torch.where(joined.isnan(), wide, joined)
    if weight.dtype == torch.float16:
        current = master.half() == weight
    else:
        gap = _view(master, torch.int32) - _view(wide, torch.int32)
        current = (gap >= -HALF_ULP) & (gap <= HALF_ULP) & ~master.isnan()  # a tie may round either way
    return torch.where(current, master, wide)


def split_master(value: Tensor) -> tuple[Tensor, Tensor]:
    """Split fp32 into the nearest bf16 (ties away from zero) and the int16 remainder that restores it."""
    bits = torch.where(value.isnan(), QUIET_NAN, _view(value, torch.int32))
    high = (bits + HALF_ULP) & _HIGH_HALF
    return _as_bf16(high), (bits - high).short()


def rounding_noise(index: Tensor, step: Tensor) -> Tensor:
    """Return 32 random bits, as int64, that depend only on an element's index and the step count.

    Only the step is hashed, which makes an element's noise independent from step to step. From there the
    elements are spread evenly, in both 16-bit halves, at the cost of one addition each.
    """
    mask = 0xFFFFFFFF
    bits = (step.long().reshape(()) * STEP_STRIDE) & mask
    bits = ((bits ^ (bits >> 16)) * MIX1) & mask
    bits = ((bits ^ (bits >> 15)) * MIX2) & mask
    return ((bits ^ (bits >> 15)) + (index & mask) * INDEX_STRIDE) & mask


def round_stochastically(value: Tensor, noise: Tensor) -> Tensor:
    """Round fp32 to bf16 without bias, given 16 random bits per element.

    Rounding to nearest would drop every change below 0.2%, so a second moment with beta2 = 0.999 would
    never decay.
    """
    bits = torch.where(value.isnan(), QUIET_NAN, _view(value, torch.int32))
    return _as_bf16((bits + noise.int()) & _HIGH_HALF)


def exact_sqrt(value: Tensor) -> Tensor:
    """Return the correctly rounded square root. torch's fp32 one, from MKL on x86, can be off by one ulp."""
    return value.to(widest_float(value.device)).sqrt().float()


def _as_bf16(high: Tensor) -> Tensor:
    """Take the high 16 bits as bf16. The low 16 must be zero, as XLA's shift rounds toward zero."""
    return _view((high >> 16).short(), torch.bfloat16)


def _view(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return _xla_bitcast(dtype)(tensor) if tensor.device.type == "xla" else tensor.view(dtype)


@cache
def _xla_bitcast(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Build a bitcast for XLA, where `view(dtype)` would end the graph and run on the host."""
    target = import_module("torch_xla.core.xla_builder").Op.from_torch_type(dtype)
    register = import_module("torch_xla.core.xla_op_registry").register
    return register(f"bitcast_{target}", lambda operand: operand.bitcast(target))
