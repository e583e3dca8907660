"""From the backward passes of a step to gradients that the optimizer can take."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.parallel import reduce_data_parallel_grads, sum_sequence_parallel_grads
from nemo_optim.parallel.gradients import gradients_of, is_sequence_parallel


def prepare_gradients(params: list[Tensor], optimizer: Optimizer, micro_batches: int) -> None:
    """Allocate what a step's gradients add up in. The optimizer's `zero_grad` clears all of it."""
    tied = _tied_across_stages(params)
    if isinstance(optimizer, DistributedFusedAdam):
        if micro_batches > 1:  # It sums the others itself, and leaves these whole for `complete_gradients`.
            _accumulate_in_fp32([*tied, *filter(is_sequence_parallel, params)])
        optimizer.init_params()
    elif micro_batches > 1:
        _accumulate_in_fp32(params)


def complete_gradients(params: list[Tensor], optimizer: Optimizer) -> None:
    """Combine the parts that other ranks hold. Call it once a step, after the last backward pass."""
    sum_sequence_parallel_grads(params)
    if not isinstance(optimizer, DistributedFusedAdam):
        reduce_data_parallel_grads(params)
    # Last, because the two stages' averages round differently, and the copies must get equal gradients.
    for grad in gradients_of(_tied_across_stages(params)):
        dist.all_reduce(grad, group=parallel_state.get_embedding_group())


def _tied_across_stages(params: list[Tensor]) -> list[Tensor]:
    return [param for param in params if getattr(param, "shared_embedding", False)]


def _accumulate_in_fp32(params: list[Any]) -> None:
    """Sum 16-bit gradients into an fp32 `main_grad`: a 16-bit sum of many micro-batches drops later ones."""

    def move(param: Any) -> None:
        param.main_grad.add_(param.grad)
        param.grad = None

    for param in params:
        if param.dtype != torch.float32:
            param.main_grad = torch.zeros_like(param, dtype=torch.float32)
            param.register_post_accumulate_grad_hook(move)
