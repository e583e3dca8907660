"""The data-parallel process groups: which ranks shard the optimizer's state, and which replicate it."""

import socket
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_optim.parallel.agreement import all_gather, all_reduce_max, is_same_on_all_ranks
from nemo_optim.parallel.model import (
    ModelParallelism,
    NormScope,
    check_group,
    collective_device,
    default_data_group,
    expert_data_group,
    group_members,
    group_rank,
    group_size,
    is_expert,
)
from nemo_optim.torch_internals import group_timeout


@dataclass(frozen=True)
class Sharding:
    group: ProcessGroup | None
    """The ranks that each own one slice."""
    replicas: ProcessGroup | None = None
    """The ranks that own the same slice as this one."""

    @property
    def size(self) -> int:
        return group_size(self.group)

    @property
    def rank(self) -> int:
        return group_rank(self.group)


@dataclass(frozen=True)
class DataParallelism:
    process_group: ProcessGroup | None
    dense: Sharding

    @classmethod
    def from_options(
        cls,
        process_group: ProcessGroup | None,
        distributed_process_group: ProcessGroup | None,
        redundant_process_group: ProcessGroup | None,
        disable_distributed_parameters: bool,
        distribute_within_nodes: bool,
        distributed_size: int | None,
    ) -> Self:
        check_group("process_group", process_group)
        check_group("distributed_process_group", distributed_process_group)
        check_group("redundant_process_group", redundant_process_group)
        process_group = default_data_group() if process_group is None else process_group
        given = distributed_process_group is not None or redundant_process_group is not None
        ways = {
            "distributed_process_group": given,
            "disable_distributed_parameters": disable_distributed_parameters,
            "distribute_within_nodes": distribute_within_nodes,
            "distributed_size": distributed_size is not None,
        }
        if len(chosen := [name for name, value in ways.items() if value]) > 1:
            raise ValueError(f"{' and '.join(chosen)} each say how to shard the state. Give only one")
        if given:
            shared = process_group if distributed_process_group is None else distributed_process_group
            return cls(process_group, _checked(Sharding(shared, redundant_process_group), process_group))
        if distribute_within_nodes and group_size(process_group) > 1:
            return cls(process_group, _split(process_group, all_gather(socket.gethostname(), process_group)))
        size = group_size(process_group)
        width = (
            1 if disable_distributed_parameters else size if distributed_size is None else distributed_size
        )
        if not isinstance(width, Integral) or width < 1 or size % width:
            raise ValueError(f"distributed_size={width!r} must divide the {size} data-parallel ranks")
        if width in (1, size):
            dense = Sharding(process_group) if width == size else Sharding(None, process_group)
            return cls(process_group, dense)
        return cls(process_group, _split(process_group, [rank // width for rank in range(size)]))

    def sharding(self, param: Tensor) -> Sharding:
        return Sharding(expert_data_group()) if is_expert(param) else self.dense

    def all_ranks_of(self, sharding: Sharding) -> ProcessGroup | None:
        """Return the ranks whose gradients are summed under a sharding."""
        return self.process_group if sharding == self.dense else sharding.group

    @cached_property
    def _ranks(self) -> set[int]:
        return group_members(self.process_group)

    def check_device(self, device: torch.device) -> None:
        if _device_for(self.process_group, device) != device:
            raise ValueError(
                "The parameters are on the CPU, but the process group's backend is "
                f"{dist.get_backend_config(self.process_group)}, which takes no CPU tensors. Move the "
                "model to the GPU before training, or use a gloo group"
            )

    def check_disjoint(self, model: ModelParallelism) -> None:
        if len(self._ranks & group_members(model.group())) > 1:
            raise ValueError(
                "process_group holds ranks of the model-parallel group, whose weights differ. Pass the "
                "data-parallel group as process_group, or initialize megatron-core before the optimizer"
            )
        if self.process_group is None and group_size(default_data_group()) > 1:
            raise ValueError(
                "The optimizer was built before the process group, so it would not reduce its gradients. "
                "Build it after init_process_group()"
            )

    def check_same_on_all_ranks(self, signature: object, device: torch.device) -> None:
        """Raise unless all ranks have the same signature. With different buckets, their collectives fail."""
        if not is_same_on_all_ranks(signature, _device_for(self.process_group, device), self.process_group):
            raise ValueError(
                "The data-parallel ranks passed different parameters or options. Shapes, dtypes, order and "
                "requires_grad must agree. With model parallelism, pass the data-parallel process_group"
            )

    def all_reduce_max(self, values: list[int], device: torch.device) -> list[int]:
        if group_size(self.process_group) == 1:
            return values
        return all_reduce_max(values, _device_for(self.process_group, device), self.process_group)

    @torch.no_grad()
    def broadcast(self, params: list[Tensor]) -> None:
        """Give every rank the first rank's weights."""
        for param in params:
            group = expert_data_group() if is_expert(param) else self.process_group
            if group_size(group) > 1 and param.numel():
                values = param.detach().to(_device_for(group, param.device)).contiguous()
                dist.broadcast(values, group=group, group_src=0)
                if values.device != param.device or not param.is_contiguous():
                    param.copy_(values)

    def norm_scope(self, model: ModelParallelism, params: list[Tensor]) -> NormScope:
        """Return what this rank counts in the norm of these sharded gradients, and the groups to sum over."""
        counted = model.unique(params)
        if group_rank(self.dense.replicas):
            counted = [unique and is_expert(param) for unique, param in zip(counted, params, strict=True)]
        groups = [self.process_group, model.group()]
        sizes = [group_size(group) for group in groups]
        if min(sizes) > 1 and sizes[0] * sizes[1] == dist.get_world_size():
            return NormScope(counted, [dist.group.WORLD])
        return NormScope(counted, groups)


def _device_for(group: ProcessGroup | None, device: torch.device) -> torch.device:
    """Choose a device that the group's backend takes. The model may not have moved to the GPU yet."""
    if device.type in ("cpu", "meta") and group is not None and group.size() > 1:
        return collective_device(group)
    return device


def _checked(sharding: Sharding, process_group: ProcessGroup | None) -> Sharding:
    shared, repeated = group_members(sharding.group), group_members(sharding.replicas)
    fills = sharding.size * group_size(sharding.replicas) == group_size(process_group)
    if not fills or len(shared & repeated) > 1 or not shared | repeated <= group_members(process_group):
        raise ValueError(
            f"distributed_process_group {sorted(shared)} and redundant_process_group {sorted(repeated)} "
            "must be a row and a column of a grid of process_group's ranks, "
            f"{sorted(group_members(process_group))}"
        )
    return sharding


def _split(process_group: ProcessGroup | None, labels: list[Any]) -> Sharding:
    """Shard among the ranks that have this rank's label. It creates groups, so every rank must call it."""
    assert process_group is not None
    rows: dict[Any, list[int]] = {}
    for label, rank in zip(labels, dist.get_process_group_ranks(process_group), strict=True):
        rows.setdefault(label, []).append(rank)
    if len(counts := {len(row) for row in rows.values()}) > 1:
        raise ValueError(
            f"distribute_within_nodes needs equally many of these ranks on each node, not {sorted(counts)}"
        )
    row = rows[labels[process_group.rank()]]
    column = [other[row.index(dist.get_rank())] for other in rows.values()]
    own = tuple(row), tuple(column)
    timeout = group_timeout(process_group)
    made = {
        ranks: dist.new_group(ranks, timeout, dist.get_backend(process_group))
        for ranks in sorted({ranks for pair in all_gather(own) for ranks in pair if len(ranks) > 1})
    }
    return Sharding(*map(made.get, own))
