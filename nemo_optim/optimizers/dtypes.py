"""Parses the options that name a dtype, which configs spell in several ways."""

import warnings

import torch

from nemo_optim.kernels.checks import FLOATS
from nemo_optim.kernels.formats import StateFormat

DType = torch.dtype | str | None
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _parse(value: DType) -> object:
    if isinstance(value, str):
        name = value.strip().lower().removeprefix("torch.")
        return vars(torch).get(_SHORT_NAMES.get(name, name))
    return torch.float32 if value is None else value


def read_dtype(option: str, value: DType, integers: bool = False) -> torch.dtype:
    """Parse a dtype or its name. None means fp32."""
    dtype = _parse(value)
    if isinstance(dtype, torch.dtype) and (dtype in FLOATS or (integers and not dtype.is_floating_point)):
        return dtype
    raise ValueError(f'{option} must be "fp32", "bf16" or "fp16", or that torch dtype, not {value!r}')


def read_moment_dtype(option: str, value: DType, stacklevel: int = 3) -> torch.dtype:
    dtype = _parse(value)
    if not isinstance(dtype, torch.dtype) or dtype not in (*FLOATS, torch.uint8):
        raise ValueError(f'{option} must be "fp32", "bf16" or "uint8", or that torch dtype, not {value!r}')
    if dtype == torch.float16:
        message = (
            f"{option}=fp16 has too little range for squared gradients, so the moments are bf16 instead."
        )
        warnings.warn(message, stacklevel=stacklevel)
        return torch.bfloat16
    return dtype


def read_format(dtype: torch.dtype, exp_avg_dtype: DType, exp_avg_sq_dtype: DType) -> StateFormat:
    """Return each moment's dtype: the one given for it, or else `dtype`."""
    first = dtype if exp_avg_dtype is None else read_moment_dtype("exp_avg_dtype", exp_avg_dtype, 4)
    second = dtype if exp_avg_sq_dtype is None else read_moment_dtype("exp_avg_sq_dtype", exp_avg_sq_dtype, 4)
    return StateFormat(first, second)


def read_ns_dtype(value: DType) -> torch.dtype | None:
    """Parse the dtype of Muon's iteration. None leaves the choice to the device."""
    if value is None:
        return None
    if isinstance(dtype := _parse(value), torch.dtype) and dtype in (torch.float32, torch.bfloat16):
        return dtype
    raise ValueError(f'ns_dtype must be "fp32", "bf16", that torch dtype or None, not {value!r}')


def check_master_dtype(value: DType) -> None:
    if _parse(value) != torch.float32:
        raise ValueError(
            f"master_weight_dtype={value} is not supported: masters are exact, in fp32. Leave "
            "master_weight_dtype out"
        )
