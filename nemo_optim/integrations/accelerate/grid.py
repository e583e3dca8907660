"""Which ranks share a model and which repeat it, and completing a step's gradients among them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from nemo_optim.optimizers.base import ClippingOptimizer
from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.parallel.data import DataParallelism, Sharding
from nemo_optim.parallel.gradients import (
    bucket_bytes,
    gradients_of,
    is_sequence_parallel,
    reduce_data_parallel_grads,
    sum_sequence_parallel_grads,
)
from nemo_optim.parallel.model import (
    check_group,
    default_data_group,
    group_rank,
    group_size,
    is_distributed,
    is_expert,
    megatron_state,
)


def members(group: ProcessGroup | None) -> set[int]:
    if group is None:
        return {dist.get_rank() if is_distributed() else 0}
    return set(dist.get_process_group_ranks(group))


class Grid:
    """One optimizer's groups. None stands for this rank alone."""

    def __init__(
        self, optimizer: ClippingOptimizer, data: ProcessGroup | None, bucket_cap_mb: float, processes: int
    ) -> None:
        check_group("data_parallel_group", data)
        bucket_bytes(bucket_cap_mb)
        world = dist.get_world_size() if is_distributed() else 1
        if world != processes:
            raise ValueError(
                f"The accelerator counts {processes} processes, but torch.distributed counts {world}. On "
                "CPUs pass Accelerator(cpu=True) under a launcher, and on XLA call init_process_group('xla')"
            )
        self._optimizer, self._bucket_cap_mb = optimizer, bucket_cap_mb
        self.sharded = isinstance(optimizer, DistributedFusedAdam)
        self.model, self.tensor = optimizer._parallelism.group(), optimizer._parallelism.tensor_group
        if self.tensor is None:
            self.tensor = s.get_tensor_model_parallel_group() if (s := megatron_state()) else self.model
        self.data = self._data_group(data, world)
        apart = len(members(self.data) & members(self.model)) == 1
        if not apart or group_size(self.data) * group_size(self.model) != world:
            raise ValueError(
                f"The data-parallel ranks {sorted(members(self.data))} and the model-parallel ranks "
                f"{sorted(members(self.model))} must be a row and a column of a grid of all {world}. Give "
                "the optimizer its model_parallel_group, and the wrapper its data_parallel_group"
            )
        self.under_ddp: set[Tensor] = set()
        """The parameters whose gradients are averaged by the end of the backward pass."""
        self.with_buffers: list[Module] = []
        """The models whose buffers DDP would have kept equal."""
        self._reduced: list[tuple[Tensor | None, int]] | None = None
        """The gradients and their versions, if they were reduced ahead of the step."""

    def _data_group(self, given: ProcessGroup | None, world: int) -> ProcessGroup | None:
        if isinstance(self._optimizer, DistributedFusedAdam):
            own = self._optimizer._data.everyone
            if given is not None and members(given) != members(own):
                raise ValueError("data_parallel_group differs from the optimizer's process_group. Drop it")
            return own
        if given is not None:
            return given
        marked = (getattr(p, "tensor_model_parallel", False) or is_sequence_parallel(p) for p in self._params)
        if world > 1 and self.model is None and any(marked):
            raise ValueError(
                "Parameters are marked as tensor- or sequence-parallel, but their ranks are unknown, and "
                "different shards would be averaged. Initialise megatron-core's groups, or give the "
                "optimizer its model_parallel_group (torch's take it through MixedPrecisionOptimizer)"
            )
        return None if group_size(self.model) == world else default_data_group()

    @property
    def _params(self) -> list[Tensor]:
        return list(self._optimizer._params())

    @property
    def splits_model(self) -> bool:
        return group_size(self.model) > 1

    @property
    def spreads_experts(self) -> bool:
        return group_size(self.data) > 1 and any(map(is_expert, self._params))

    def broadcast(self, tensors: list[Tensor]) -> None:
        DataParallelism(self.data, Sharding(None)).broadcast(tensors)

    def complete(self) -> None:
        """Sum the sequence-parallel gradients, then average all that no one else averages."""
        if self._optimizer._parallelism.group() is not self.model:
            raise RuntimeError("megatron-core's groups have changed. Set them up before AcceleratedOptimizer")
        params = self._params
        owed = [] if self.sharded or group_size(self.data) == 1 else params
        if (owed := [param for param in owed if param not in self.under_ddp]) and self._still_reduced():
            owed = []
        self._reduced = None
        if group_size(self.tensor) > 1:
            sum_sequence_parallel_grads(params, self.tensor)
        if owed:
            reduce_data_parallel_grads(owed, self.data, bucket_cap_mb=self._bucket_cap_mb)

    @contextmanager
    def completed_early(self) -> Iterator[None]:
        """The gradients are complete in here. More backward passes may follow before the step."""
        self.complete()
        try:
            yield
        finally:
            if group_rank(self.tensor):  # one rank keeps the sum, so that summing again changes nothing
                for grad in gradients_of(filter(is_sequence_parallel, self._params)):
                    if grad is not None:
                        grad.detach().zero_()
            self._reduced = self._versions()

    def forget(self) -> None:
        self._reduced = None

    def _versions(self) -> list[tuple[Tensor | None, int]]:
        return [(grad, 0 if grad is None else grad._version) for grad in gradients_of(self._params)]

    def _still_reduced(self) -> bool:
        """The ranks must agree, as one alone may have changed a gradient since."""
        if self._reduced is None:
            return False
        now, before = (
            [(id(g), version) for g, version in seen] for seen in (self._versions(), self._reduced)
        )
        changed = torch.tensor(int(now != before), device=self._optimizer._device)
        dist.all_reduce(changed, group=self.data)
        if changed and self.spreads_experts:
            raise RuntimeError(
                "The gradients changed after they were reduced for the accelerator's clip or unscale, and "
                "an expert's cannot be reduced twice. Use prepare_clip_grad_norm, which waits for the step"
            )
        return not changed
