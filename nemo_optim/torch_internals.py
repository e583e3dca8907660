"""Wraps the private names of torch that this package needs, so that a new torch can break only this file.

`scaling/amp.py` does the same for torch's loss scaler.
"""

from collections.abc import Callable, Container, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves as tree_leaves

disable_dynamo = torch._disable_dynamo
"""Does what `torch.compiler.disable` does, without the seconds that importing the compiler takes."""
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
current_autograd_node = torch._C._current_autograd_node
GRAD_HOOKS_ATTRIBUTE = Tensor._post_accumulate_grad_hooks  # type: ignore[misc]


def is_lazy_zero_or_negation(tensor: Tensor) -> bool:
    """Whether a tensor is an autograd zero tensor, which has no memory, or has its negative bit set."""
    return tensor._is_zerotensor() or tensor.is_neg()


def version_of(tensor: Tensor) -> int:
    return tensor._version


def grad_hooks(param: Tensor) -> Iterable[Callable[[Tensor], None]]:
    return (param._post_accumulate_grad_hooks or {}).values()


def call_after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def group_timeout(group: Any) -> timedelta:
    return group._get_backend(group._device_types[0]).options._timeout


def broadcast_coalesced(group: ProcessGroup, tensors: list[Tensor], bucket_bytes: int) -> None:
    dist._broadcast_coalesced(group, tensors, bucket_bytes, 0)


def names_ignored_by_ddp(model: torch.nn.Module) -> Container[str]:
    return getattr(model, "_ddp_params_and_buffers_to_ignore", ())
