"""Adds a parameter's name to errors, and issues warnings once, without waiting for the device."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.kernels.checks import TensorError
from nemo_optim.kernels.interface import is_capturing
from nemo_optim.optimizer_utils import GRAD_ATTRIBUTES, params_of
from nemo_optim.torch_internals import local_tensor


def name_of(optimizer: Optimizer, param: Tensor) -> str:
    for number, group in enumerate(optimizer.param_groups):
        for index, candidate in enumerate(group["params"]):
            if candidate is param:
                if len(group.get("param_names", ())) == len(group["params"]):
                    return f"parameter {group['param_names'][index]!r}"
                return f"parameter {index} of group {number}, of shape {tuple(param.shape)}"
    return f"a tensor of shape {tuple(param.shape)}"


@contextmanager
def naming_errors(optimizer: Optimizer) -> Iterator[None]:
    """Turn a `TensorError` about a weight, its gradient or its state into an error naming the parameter."""
    try:
        yield
    except TensorError as error:
        wanted = local_tensor(error.tensor)
        owners = (p for p in params_of(optimizer) if any(t is wanted for t in _tensors_of(optimizer, p)))
        name = name_of(optimizer, next(owners, error.tensor))
        raise ValueError(f"{type(optimizer).__name__} cannot take {name}: {error}") from None


def _tensors_of(optimizer: Optimizer, param: Tensor) -> list[Tensor]:
    state = optimizer.state.get(param)
    values = state.values() if isinstance(state, Mapping) else ()
    grads = [getattr(param, name, None) for name in GRAD_ATTRIBUTES]
    return [local_tensor(each) for each in (param, *grads, *values) if isinstance(each, Tensor)]


class WarnOnce:
    """Warns with each message at most once. Python's own filter would silence every other optimizer too."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


class DeferredWarning:
    """Warns once, when a condition on the device has held some number of times in a row.

    The count is copied to the host without blocking, so on a GPU the warning can come a few steps late.
    It never comes from a replayed CUDA graph, where no Python runs, or from XLA, where any read stalls.
    """

    def __init__(self) -> None:
        self._raised, self._count = False, 0
        self._streak: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return DeferredWarning, ()

    def watch(self, condition: Tensor | bool, patience: int, message: str) -> None:
        if self._raised:
            return
        if isinstance(condition, bool):
            self._count = self._count + 1 if condition else 0
        else:
            self._count_on_device(condition, patience)
        if self._count >= patience:
            self._raised = True
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _count_on_device(self, condition: Tensor, patience: int) -> None:
        device = condition.device
        if device.type in ("xla", "meta") or is_capturing(device):
            return
        if self._streak is None or self._streak.device != device:
            self._streak = torch.zeros((), dtype=torch.int32, device=device)
            self._mirror = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
            self._seen = self._mirror.numpy()
        # A streak that has reached `patience` is never reset, as the host may not have seen it yet.
        lasting = condition | (self._streak >= patience)
        self._mirror.copy_(self._streak.add_(1).mul_(lasting), non_blocking=True)
        self._count = int(self._seen)
