"""Wraps the private names of torch that this package needs, so that a new torch can break only this file.

`scaling/amp.py` does the same for torch's loss scaler.
"""

import gc
import sys
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import repeat
from typing import Any, NamedTuple
from weakref import WeakSet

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
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])
_fsdp1_modules: WeakSet[torch.nn.Module] = WeakSet()


def is_lazy_zero_or_negation(tensor: Tensor) -> bool:
    """Whether a tensor is an autograd zero tensor, which has no memory, or has its negative bit set."""
    return tensor._is_zerotensor() or tensor.is_neg()


def has_native_bf16(device: torch.device) -> bool:
    """Whether a device multiplies bf16 matrices in hardware. Emulation is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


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


def local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or any other tensor as it is. `to_local` is much slower."""
    return getattr(tensor, "_local_tensor", tensor)


def local_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Apply `local_tensor` to a list. A list of plain tensors is returned as it is."""
    if _PLAIN_TYPES.issuperset(map(type, tensors)):
        return tensors
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def dtensor_specs(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Return each DTensor's record of its `mesh` and `placements`, and None for anything else."""
    return list(map(getattr, tensors, repeat("_spec"), repeat(None)))


def sharded_like(template: Tensor, local: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Wrap a shard as a DTensor with the template's layout, or another `shape`, if the template is one.

    `DTensor.from_local` would move the shard to the mesh's device, and so undo CPU offload.
    """
    if (spec := getattr(template, "_spec", None)) is None:
        return local
    from torch.distributed.tensor import DTensor

    meta = spec.tensor_meta._replace(dtype=local.dtype)
    if shape is not None:
        meta = meta._replace(shape=torch.Size(shape), stride=torch.empty(shape, device="meta").stride())
    return DTensor(local, replace(spec, tensor_meta=meta), requires_grad=False)


def wait_for_collective(tensor: Tensor) -> Tensor:
    """Unwrap the result of one of DTensor's asynchronous collectives. On NCCL only the stream waits."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def has_fsdp1_params(params: Iterable[Tensor]) -> bool:
    """Whether FSDP1 manages any of these, as a flat parameter or as an original one."""
    return any(map(hasattr, params, repeat("_fsdp_flattened")))


class Fsdp1Unit(NamedTuple):
    """What one `FullyShardedDataParallel` module manages."""

    params: list[Tensor]
    shard_group: ProcessGroup | None
    replica_group: ProcessGroup | None
    holds_dtensors: bool


def fsdp1_units(params: list[Tensor]) -> dict[int, Fsdp1Unit]:
    """Return the unit of each FSDP1 parameter that can be found, by the parameter's id.

    No parameter refers to its module or its process group, so a new one makes this search all objects.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel

    def known() -> dict[int, Fsdp1Unit]:
        return {id(param): unit for unit in map(_describe_fsdp1, _fsdp1_modules) for param in unit.params}

    units = known()
    if has_fsdp1_params(param for param in params if id(param) not in units):
        modules = (each for each in gc.get_objects() if issubclass(type(each), FullyShardedDataParallel))
        _fsdp1_modules.update(module for module in modules if vars(module).get("_handle"))
        units = known()
    return units


def _describe_fsdp1(module: Any) -> Fsdp1Unit:
    handle = module._handle
    flat, group, is_sharded = handle.flat_param, handle.process_group, handle.uses_sharded_strategy
    return Fsdp1Unit(
        [flat, *(flat._params or ()), *(flat._shared_params or ())],
        group if is_sharded else None,
        vars(module).get("_inter_node_pg") if is_sharded else group,
        any(extension is not None for extension in flat._param_extensions),
    )


def enclosing_zero_group() -> ProcessGroup | None:
    """Return the group of the `ZeroRedundancyOptimizer` that is building its local optimizer, if one is."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "torch.distributed.optim.zero_redundancy_optimizer":
            return frame.f_locals["self"].process_group
    return None
