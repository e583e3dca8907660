"""From the backward passes of a step to gradients that the optimizer can take."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_optim.parallel import reduce_data_parallel_grads, sum_sequence_parallel_grads
from nemo_optim.parallel.gradients import gradients_of, is_sequence_parallel


def accumulate_in_fp32(params: list[Tensor], *, sharded: bool) -> None:
    """Sum 16-bit gradients into an fp32 `main_grad`: a 16-bit sum of many micro-batches drops the later ones.

    A `sharded` optimizer does its own summing, except of the gradients that `complete_gradients` needs whole.
    The optimizer's `zero_grad` clears the buffers.
    """

    def move(param: Any) -> None:
        param.main_grad.add_(param.grad)
        param.grad = None

    narrow: list[Any] = [param for param in params if param.dtype != torch.float32]
    for param in narrow:
        if not sharded or is_sequence_parallel(param) or _is_tied_across_stages(param):
            param.main_grad = torch.zeros_like(param, dtype=torch.float32)
            param.register_post_accumulate_grad_hook(move)


def complete_gradients(params: list[Tensor], *, sharded: bool) -> None:
    """Combine the parts that other ranks hold, once a step. A `sharded` optimizer averages for itself."""
    sum_sequence_parallel_grads(params)
    if not sharded:
        reduce_data_parallel_grads(params)
    # Last, because the two stages' averages may round differently, and the copies would then drift apart.
    for grad in gradients_of(filter(_is_tied_across_stages, params)):
        dist.all_reduce(grad, group=parallel_state.get_embedding_group())


def _is_tied_across_stages(param: Tensor) -> bool:
    return getattr(param, "shared_embedding", False)
