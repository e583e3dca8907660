"""The model-parallel process groups, and which rank counts each gradient in the global norm."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from types import ModuleType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_EXPERTS_NEED_MEGATRON = (
    "A parameter has allreduce=False, which marks an expert, but only megatron-core's groups can say where "
    "the other experts are. Call its initialize_model_parallel() first"
)


def megatron_state() -> ModuleType | None:
    """Return megatron-core's `parallel_state` module, if the caller has imported and initialized it."""
    state = sys.modules.get("megatron.core.parallel_state")
    initialized = state is not None and is_distributed() and state.model_parallel_is_initialized()
    return state if initialized else None


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def group_size(group: ProcessGroup | None) -> int:
    """Return a group's size. Throughout this package, a group of None means this rank alone."""
    return 1 if group is None else group.size()


def group_rank(group: ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def group_members(group: ProcessGroup | None) -> set[int]:
    if group is None:
        return {dist.get_rank() if is_distributed() else 0}
    return set(dist.get_process_group_ranks(group))


def backend_for(group: ProcessGroup | None, device_type: str) -> str | None:
    """Return the name of the group's backend for a type of device, or None if it has none.

    `dist.get_backend` cannot tell: it says "undefined" after a plain `init_process_group()`.
    """
    return None if group is None else _backends(group).get(device_type)


def collective_device(group: ProcessGroup, devices: Iterable[torch.device] = ()) -> torch.device:
    """Choose a device on which this group can reduce a few numbers from the host.

    The first choice that the group's backends support wins: the CPU, then each of `devices`, then the current
    accelerator.
    """
    backends = _backends(group)
    candidates = chain([torch.device("cpu")], devices, map(torch.device, backends))
    return next(device for device in candidates if device.type in backends)


def _backends(group: ProcessGroup) -> dict[str, str]:
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def check_group(name: str, group: object) -> None:
    if group is not None and not isinstance(group, ProcessGroup):
        raise ValueError(f"{name} must be a process group that this rank belongs to, not {group!r}")


def is_expert(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def default_data_group() -> ProcessGroup | None:
    """Return megatron-core's data-parallel group if it is initialized, and else all ranks."""
    if state := megatron_state():
        return state.get_data_parallel_group(with_context_parallel=True)
    return dist.group.WORLD if is_distributed() else None


def expert_data_group() -> ProcessGroup | None:
    """Return the ranks that hold the same experts as this one."""
    if state := megatron_state():
        return state.get_expert_data_parallel_group()
    if group_size(default_data_group()) > 1:
        raise ValueError(_EXPERTS_NEED_MEGATRON)
    return None


@dataclass(frozen=True)
class NormScope:
    """Which gradients this rank counts in the norm, and the groups over which the squares are summed."""

    counted: list[bool]
    groups: list[ProcessGroup | None]

    def all_reduce(self, total: Tensor) -> None:
        for group in self.groups:
            if group is None or group_size(group) == 1:
                continue
            if total.is_cpu and backend_for(group, "cpu") is None:  # offloaded gradients, and only NCCL
                moved = total.to(collective_device(group))
                dist.all_reduce(moved, group=group)
                total.copy_(moved)
            else:
                dist.all_reduce(total, group=group)


@dataclass(frozen=True)
class ModelParallelism:
    """The caller's model-parallel groups. A missing one is looked up in megatron-core each time."""

    model_group: ProcessGroup | None = None
    tensor_group: ProcessGroup | None = None

    def __post_init__(self) -> None:
        check_group("model_parallel_group", self.model_group)
        check_group("tensor_parallel_group", self.tensor_group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def group(self) -> ProcessGroup | None:
        """Return the tensor and pipeline ranks that hold one copy of the dense model."""
        if self.model_group is not None:
            return self.model_group
        state = megatron_state()
        return state.get_model_parallel_group() if state else self.tensor_group

    def tensor_ranks(self) -> ProcessGroup | None:
        """Return the tensor-parallel ranks. Given only `model_group`, it assumes no pipeline."""
        if self.tensor_group is not None:
            return self.tensor_group
        state = megatron_state()
        return state.get_tensor_model_parallel_group() if state else self.model_group

    def tensor_ranks_of(self, param: Tensor) -> ProcessGroup | None:
        """Return the ranks over which a tensor-parallel parameter is sharded. Experts have their own."""
        state = megatron_state()
        return state.get_expert_tensor_parallel_group() if state and is_expert(param) else self.tensor_ranks()

    def unique(self, params: list[Tensor]) -> list[bool]:
        """Return whether this rank counts each parameter. One rank per copy of the model counts each."""
        state = megatron_state()
        first = group_rank(self.tensor_ranks()) == 0
        if not state and group_size(default_data_group()) > 1 and any(map(is_expert, params)):
            raise ValueError(_EXPERTS_NEED_MEGATRON)
        first_expert = state.get_expert_tensor_parallel_rank() == 0 if state else first
        if first and first_expert:
            return [not getattr(param, "shared", False) for param in params]
        return [
            not getattr(param, "shared", False)
            and (
                getattr(param, "tensor_model_parallel", False)
                or (first_expert if is_expert(param) else first)
            )
            for param in params
        ]

    def replicated_scope(self, params: list[Tensor]) -> NormScope:
        """Return the norm's scope for gradients that are unsharded, and equal on all data-parallel ranks."""
        counted = self.unique(params)
        state = megatron_state()
        if not state or not spreads_experts(state):
            return NormScope(counted, [self.group()])
        # Experts are spread over the data-parallel ranks too, so sum over all ranks and count one replica.
        dense = state.get_data_parallel_rank(with_context_parallel=True) == 0
        expert = state.get_expert_data_parallel_rank() == 0
        counted = [c and (expert if is_expert(p) else dense) for c, p in zip(counted, params, strict=True)]
        return NormScope(counted, [dist.group.WORLD])


def spreads_experts(state: ModuleType) -> bool:
    """Whether experts are laid out differently from the dense layers."""
    return bool(
        state.get_expert_model_parallel_world_size() > 1
        or state.get_expert_tensor_parallel_world_size() != state.get_tensor_model_parallel_world_size()
    )
