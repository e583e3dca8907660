"""Checks the hyperparameters of a group that has `use_muon=True`."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from nemo_optim.optimizers.hyperparameters import as_number, check_amounts

MUON_KEYS = (
    "momentum",
    "nesterov",
    "ns_coefficients",
    "ns_steps",
    "adjust_lr_fn",
    "split_sizes",
    "split_dim",
)
"""The keys that only a Muon group reads."""
ADAM_KEYS = ("betas", "bias_correction", "adam_w_mode")
"""The keys that only an Adam group reads. Both read `lr`, `weight_decay` and an `eps` of their own."""
_ADJUSTMENTS = (None, "original", "match_rms_adamw")
_MAX_STEPS = 99


def is_muon(group: Mapping[str, Any]) -> bool:
    """Whether a group, live or saved, is Muon's. Those of `torch.optim.Muon` have no `use_muon`."""
    return {"ns_steps", "ns_coefficients", "adjust_lr_fn"} <= group.keys() and bool(
        group.get("use_muon", True)
    )


def read_muon_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Check Muon's own keys, and return them as plain values, which `weights_only=True` can load."""
    check_amounts(group, "eps", "weight_decay")
    momentum, nesterov, coefficients, steps, adjustment, sizes, dim = (group[key] for key in MUON_KEYS)
    if not 0 <= as_number(momentum) < 1:
        raise ValueError(f"momentum must be a number, at least 0 and below 1, not {momentum!r}")
    if not isinstance(nesterov, bool | np.bool_):
        raise ValueError(f"nesterov must be True or False, not {nesterov!r}")
    if _length(coefficients) != 3 or not all(math.isfinite(as_number(value)) for value in coefficients):
        raise ValueError(f"ns_coefficients must be three finite numbers, not {coefficients!r}")
    if not _is_integer(steps) or not 0 <= steps <= _MAX_STEPS:
        raise ValueError(f"ns_steps must be a whole number from 0 to {_MAX_STEPS}, not {steps!r}")
    if adjustment not in _ADJUSTMENTS:
        raise ValueError(f'adjust_lr_fn must be "match_rms_adamw" or "original", not {adjustment!r}')
    if sizes is not None and not (_length(sizes) and all(_is_integer(size) and size > 0 for size in sizes)):
        raise ValueError(f"split_sizes must be None or a list of whole numbers above 0, not {sizes!r}")
    if not _is_integer(dim) or dim not in (0, 1):
        raise ValueError(f"split_dim must be 0 or 1, not {dim!r}")
    return {
        "momentum": float(momentum),
        "nesterov": bool(nesterov),
        "ns_coefficients": tuple(map(float, coefficients)),
        "ns_steps": int(steps),
        "adjust_lr_fn": adjustment,
        "split_sizes": None if sizes is None else tuple(map(int, sizes)),
        "split_dim": int(dim),
    }


def _length(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") else 0


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
