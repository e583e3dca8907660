"""Checks a parameter group's hyperparameters, and copies them to the device."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_optim.kernels.interface import HYPERPARAM_COLUMNS, LR, hyperparam_row, is_capturing, widest_float

_SETTINGS = ("betas", "eps", "weight_decay", "adam_w_mode", "bias_correction")
"""A group's keys that reach the kernels, apart from the learning rate."""
_UNSUPPORTED = {"amsgrad": "Use torch.optim.AdamW for it", "maximize": "Negate the loss instead"}


def check_amounts(group: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if not 0 <= as_number(group[name]) < math.inf:
            raise ValueError(f"{name} must be a finite number, at least 0, not {group[name]!r}")


def check_settings(group: dict[str, Any]) -> None:
    check_amounts(group, "lr", "eps", "weight_decay")
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2 or not all(0 <= as_number(b) < 1 for b in betas):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas!r}")
    for name, fix in _UNSUPPORTED.items():
        if group.get(name):
            raise ValueError(f"{name}=True is not supported. {fix}")


def as_number(value: object) -> float:
    """Return a number or a tensor of one element as a float, and anything else as NaN."""
    if type(value) is float:
        return value
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    return float(value) if is_number else math.nan  # type: ignore[arg-type]


def _row(group: dict[str, Any], lr: float) -> list[float]:
    check_settings({**group, "lr": 0.0})  # the learning rate may be on the device
    return hyperparam_row(lr, *(group[name] for name in _SETTINGS))


class DeviceGroup(dict[str, Any]):
    """A parameter group that mirrors its hyperparameters on the device as they are assigned.

    A replayed CUDA graph runs no Python, so `group["lr"] = x` must itself write to the memory that the graph
    reads. It copies the value there, and `group["lr"]` becomes a view of that memory. If the caller built the
    group with an `lr` tensor, each step reads that tensor instead, until another value is assigned.
    """

    def __init__(self, group: dict[str, Any], device: torch.device, others: list[dict[str, Any]]) -> None:
        super().__init__(group)
        lr = group["lr"]
        # A DeviceGroup's `lr` is always a tensor, so this may be another group's view and not the caller's.
        ours = (v for g in others if isinstance(g, DeviceGroup) for v in g.values() if v is not g.source)
        callers = isinstance(lr, Tensor) and not any(lr is value for value in ours)
        self.source: Any = lr if callers else None
        self._view: Tensor | None = None
        self._place(device)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, ({**self, "lr": float(self["lr"])},)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            value = self._set_lr(value)
        elif key in (*_SETTINGS, *_UNSUPPORTED):
            self._write_settings({**self, key: value})
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> "DeviceGroup":  # type: ignore[override,misc]
        self.update(other)
        return self

    def row(self, device: torch.device) -> Tensor:
        if device != self._row.device:
            self._place(device)
        if (lr := self["lr"]) is self.source:
            if lr.device != device and is_capturing(device):
                raise RuntimeError(f"lr is on {lr.device}, which a graph on {device} cannot read. Move it")
            self._row[LR].copy_(torch.where(self._follows_source, lr.reshape(()), self._row[LR]))
        return self._row

    def _place(self, device: torch.device) -> None:
        lr = self["lr"]
        self._row = torch.zeros(HYPERPARAM_COLUMNS, dtype=widest_float(device), device=device)
        self._follows_source = torch.ones((), dtype=torch.bool, device=device)
        self._write_settings(self)
        if lr is not self.source:
            self["lr"] = float(lr)

    def _write_settings(self, group: dict[str, Any]) -> None:
        values = torch.tensor(_row(group, 0.0)[LR + 1 :], dtype=self._row.dtype, device="cpu")
        self._row[LR + 1 :].copy_(values, non_blocking=True)

    def _set_lr(self, value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor) and value is self["lr"]:  # as after `group["lr"] *= x`
            return value
        if self._view is not None:
            # A scheduler may have kept the old `group["lr"]` as its base, so that tensor must not change.
            self._view.data = self._view.clone()
        elif self.source is not None:
            self._follows_source.zero_()
        if isinstance(value, Tensor):
            self._row[LR].copy_(value.detach().reshape(()))
        else:
            self._row[LR].fill_(value)
        if isinstance(value, Tensor) and value is self.source:  # torch's dummy step puts it back
            self._follows_source.fill_(True)
            self._view = None
            return value
        self._view = self._row[LR].detach()
        return self._view


def hyperparam_table(
    groups: list[dict[str, Any]],
    device: torch.device,
    row: Callable[[dict[str, Any], float], list[float]] = _row,
) -> Tensor:
    """Build the kernels' table of hyperparameters, with one row for each group."""
    if all(isinstance(group, DeviceGroup) for group in groups):
        return torch.stack([group.row(device) for group in groups])  # type: ignore[attr-defined]
    lrs = [group["lr"] for group in groups]
    rows = [row(group, 0.0 if isinstance(lr, Tensor) else lr) for group, lr in zip(groups, lrs, strict=True)]
    table = torch.from_numpy(np.array(rows, dtype=np.float64))
    if device.type != "cpu":
        table = table.to(widest_float(device)).to(device, non_blocking=True)
    for index, lr in enumerate(lrs):
        if isinstance(lr, Tensor):
            table[index, LR].copy_(lr.reshape(()))
    return table
