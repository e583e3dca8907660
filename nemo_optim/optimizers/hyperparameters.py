"""Adam's settings: checking a parameter group, and getting its numbers to the device."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from nemo_optim.kernels.interface import HYPER_COLUMNS, LR, hyper_row, is_capturing, widest_float

_SETTINGS = ("betas", "eps", "weight_decay", "adam_w_mode", "bias_correction")
"""A group's keys that reach the kernels, apart from the rate."""


def check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= _number(group[name]) < math.inf:
            raise ValueError(f"{name} must be a finite number, at least 0, not {group[name]!r}")
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2 or not all(0 <= _number(beta) < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas!r}")
    for name, fix in (("amsgrad", "Use torch.optim.AdamW for it"), ("maximize", "Negate the loss instead")):
        if group.get(name):
            raise ValueError(f"{name}=True is not supported. {fix}")


def _number(value: object) -> float:
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    return float(value) if is_number else math.nan  # type: ignore[arg-type]


def _row(group: dict[str, Any], lr: float) -> list[float]:
    return hyper_row(lr, *(group[name] for name in _SETTINGS))


class DeviceGroup(dict[str, Any]):
    """A parameter group whose settings are mirrored on the device as they are assigned.

    A replayed CUDA graph runs no Python, so `group["lr"] = x` must itself write to the memory that the
    graph reads. `group["lr"]` is always a tensor: either a view of that memory, or the caller's own, which
    each step reads.
    """

    def __init__(self, group: dict[str, Any], device: torch.device) -> None:
        super().__init__(group)
        self._captured: list[Tensor] = []
        """The caller's rate tensors that some graph reads."""
        self._in_graph = False
        self._view: Tensor | None = None
        self._place(device)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (self.plain(),)

    def plain(self) -> dict[str, Any]:
        """A copy with the rate as a number."""
        return {**self, "lr": float(self["lr"])}

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            value = self._set_rate(value)
        elif key in _SETTINGS:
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
        lr, capturing = self["lr"], is_capturing(device)
        self._in_graph |= capturing
        if capturing and lr.device != device:
            raise RuntimeError(
                f"lr is a tensor on {lr.device}, which a graph on {device} cannot read. Move it"
            )
        if lr is not self._view:
            self._row[LR].copy_(lr.reshape(()))
            if capturing:
                self._captured.append(lr)
        return self._row

    def _place(self, device: torch.device) -> None:
        lr = self["lr"]
        lr = lr.item() if self._view is not None else lr
        self._row = torch.zeros(HYPER_COLUMNS, dtype=widest_float(device), device=device)
        self._write_settings(self)
        self["lr"] = lr

    def _write_settings(self, group: dict[str, Any]) -> None:
        values = torch.tensor(_row(group, 0.0)[LR + 1 :], dtype=self._row.dtype, device="cpu")
        self._row[LR + 1 :].copy_(values, non_blocking=True)

    def _set_rate(self, value: float | Tensor) -> Tensor:
        if value is self._view:
            return value
        if self._view is not None:
            # Whoever kept the old `group["lr"]`, as the base of a schedule say, must keep the old value.
            self._view.data = self._view.clone()
            self._view = None
        value = value.detach() if isinstance(value, Tensor) and value.requires_grad else value
        self._row[LR].fill_(value.reshape(()) if isinstance(value, Tensor) else value)
        if self._captured:
            for tensor in self._captured:
                tensor.fill_(self._row[LR])
            return self._captured[-1]
        if isinstance(value, Tensor) and not self._in_graph:
            return value
        self._view = self._row[LR].detach()
        return self._view


def hyper_table(groups: list[dict[str, Any]], device: torch.device) -> Tensor:
    """The kernels' table of settings, with one row for each group."""
    if all(isinstance(group, DeviceGroup) for group in groups):
        return torch.stack([group.row(device) for group in groups])  # type: ignore[attr-defined]
    rates = [group["lr"] for group in groups]
    rows = [
        _row(group, 0.0 if isinstance(lr, Tensor) else lr) for group, lr in zip(groups, rates, strict=True)
    ]
    table = torch.tensor(rows, dtype=widest_float(device), device="cpu").to(device, non_blocking=True)
    for index, lr in enumerate(rates):
        if isinstance(lr, Tensor):
            table[index, LR].copy_(lr.reshape(()))
    return table
