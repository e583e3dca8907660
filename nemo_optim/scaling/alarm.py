"""A warning that depends on a value on the device, raised without waiting for the device."""

import warnings
from typing import Any

import torch
from torch import Tensor

from nemo_optim.kernels.interface import is_capturing


class Alarm:
    """Warns once, when a condition has held some number of times in a row.

    The count is copied to the host without blocking, so on a GPU the warning can come a few steps late.
    It never comes from a replayed CUDA graph, where no Python runs, or from XLA, where any read stalls.
    """

    def __init__(self) -> None:
        self._raised = False
        self._streak: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Alarm, ()

    def watch(self, condition: Tensor, patience: int, message: str) -> None:
        device = condition.device
        if self._raised or device.type in ("xla", "meta") or is_capturing(device):
            return
        if self._streak is None or self._streak.device != device:
            self._streak = torch.zeros((), dtype=torch.int32, device=device)
            self._mirror = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
            self._seen = self._mirror.numpy()
        # A full streak is never reset, as the host may not have seen it yet.
        lasting = condition | (self._streak >= patience)
        self._mirror.copy_(self._streak.add_(1).mul_(lasting), non_blocking=True)
        if self._seen >= patience:
            self._raised = True
            warnings.warn(message, RuntimeWarning, stacklevel=3)
