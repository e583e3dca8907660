"""Parses and checks the distributed Adam's options, which configs spell in several ways."""

import warnings
from numbers import Integral, Real

import torch

from nemo_optim.kernels.checks import FLOATS

DType = torch.dtype | str | None
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def read_dtype(option: str, value: DType, integers: bool = False) -> torch.dtype:
    """Parse a dtype or its name. None means fp32."""
    dtype: object = torch.float32 if value is None else value
    if isinstance(value, str):
        name = value.strip().lower().removeprefix("torch.")
        dtype = vars(torch).get(_SHORT_NAMES.get(name, name))
    if isinstance(dtype, torch.dtype) and (dtype in FLOATS or (integers and not dtype.is_floating_point)):
        return dtype
    raise ValueError(f'{option} must be "fp32", "bf16" or "fp16", or that torch dtype, not {value!r}')


def read_moment_dtype(value: DType) -> torch.dtype:
    dtype = read_dtype("dtype", value)
    if dtype == torch.float16:
        message = "dtype=fp16 has too little range for squared gradients, so the moments are bf16 instead."
        warnings.warn(message, stacklevel=3)
        return torch.bfloat16
    return dtype


def check_state_dtypes(master: DType, exp_avg: DType, exp_avg_sq: DType, moments: DType = None) -> None:
    """Check Transformer Engine's three dtype keywords against the dtypes in which the state is kept."""
    for option, value, kept in (
        ("master_weight_dtype", master, torch.float32),
        ("exp_avg_dtype", exp_avg, moments or torch.float32),
        ("exp_avg_sq_dtype", exp_avg_sq, moments or torch.float32),
    ):
        if value is not None and read_dtype(option, value, integers=True) != kept:
            raise ValueError(f"{option}={value} is not supported: that state is {kept}. Leave {option} out")


def read_flags(**flags: object) -> dict[str, bool]:
    for name, value in flags.items():
        if isinstance(value, str):
            raise ValueError(f"{name} must be True or False, not the string {value!r}")
    return {name: bool(value) for name, value in flags.items()}


def read_offload(offload_fraction: float, capturable: bool) -> float:
    if not isinstance(offload_fraction, Real) or not 0 <= float(offload_fraction) <= 1:
        raise ValueError(f"offload_fraction must be a number from 0 to 1, not {offload_fraction!r}")
    if offload_fraction and capturable:
        raise ValueError("offload_fraction steps on the host, which capturable=True forbids. Give only one")
    return float(offload_fraction)


def read_lookahead(value: int | None) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 1):
        raise ValueError(
            f"param_sync_lookahead must be a number of buckets, 1 or more, or None, not {value!r}"
        )
    return value if value is None else int(value)


def check_state_device(device: torch.device | str | None, actual: torch.device) -> None:
    wanted = actual if device is None else torch.device(device)
    if wanted.type != actual.type or (actual.index is not None and wanted.index not in (None, actual.index)):
        raise ValueError(
            f"device={str(device)!r}, but the parameters are on {actual}, where the state is kept too. "
            "Leave device out. To keep the state on the host, use offload_fraction"
        )
