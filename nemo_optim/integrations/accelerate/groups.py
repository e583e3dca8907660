"""Finds an optimizer's data-parallel and model-parallel process groups."""

from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from nemo_optim.grads.sharded import ShardedGrads
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers.base import ClippingOptimizer
from nemo_optim.parallel.gradients import is_sequence_parallel
from nemo_optim.parallel.model import (
    check_group,
    default_data_group,
    group_members,
    group_size,
    is_distributed,
    is_expert,
)


@dataclass
class ProcessGroups:
    """One optimizer's groups. None stands for this rank alone."""

    optimizer: ClippingOptimizer
    data: ProcessGroup | None
    model: ProcessGroup | None
    tensor: ProcessGroup | None
    under_ddp: set[Tensor] = field(default_factory=set)
    """The parameters whose gradients are averaged by the end of the backward pass."""
    with_buffers: list[Module] = field(default_factory=list)
    """The models whose buffers DDP would have kept equal."""

    @property
    def splits_model(self) -> bool:
        return group_size(self.model) > 1

    @property
    def spreads_experts(self) -> bool:
        return group_size(self.data) > 1 and any(map(is_expert, params_of(self.optimizer)))


def find_groups(optimizer: ClippingOptimizer, data: ProcessGroup | None, processes: int) -> ProcessGroups:
    check_group("data_parallel_group", data)
    world, grads = dist.get_world_size() if is_distributed() else 1, optimizer.grads
    if world != processes:
        raise ValueError(
            f"The accelerator counts {processes} processes, but torch.distributed counts {world}. On "
            "CPUs pass Accelerator(cpu=True) under a launcher, and on XLA call init_process_group('xla')"
        )
    model = grads.parallelism.group()
    if isinstance(grads, ShardedGrads):
        if data is not None and group_members(data) != group_members(grads.data.process_group):
            raise ValueError("data_parallel_group differs from the optimizer's process_group. Drop it")
        data = grads.data.process_group
    elif data is None:
        params = params_of(optimizer)
        split = (getattr(p, "tensor_model_parallel", False) or is_sequence_parallel(p) for p in params)
        if world > 1 and model is None and any(split):
            raise ValueError(
                "Parameters are tensor- or sequence-parallel, but their process group is unknown, and "
                "different shards would be averaged. Initialize megatron-core's groups, or give the "
                "optimizer its model_parallel_group (torch's take it through MixedPrecisionOptimizer)"
            )
        data = None if group_size(model) == world else default_data_group()
    rows, columns = group_members(data), group_members(model)
    if len(rows & columns) != 1 or len(rows) * len(columns) != world:
        raise ValueError(
            f"The data-parallel ranks {sorted(rows)} and the model-parallel ranks {sorted(columns)} must be "
            f"a row and a column of a grid of all {world}. Give the optimizer its model_parallel_group, and "
            "the wrapper its data_parallel_group"
        )
    return ProcessGroups(optimizer, data, model, grads.parallelism.tensor_ranks())
