"""Parses and checks the distributed Adam's options."""

from numbers import Integral, Real

import torch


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
