"""A stand-in for the function behind megatron-core's linear layers, for the cases where torch's is faster."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_optim.training.config.schema import ModelConfig
from nemo_optim.training.models.compat import matmul_dtype


def fast_linear_layers(
    settings: ModelConfig, dtype: torch.dtype, device: torch.device
) -> AbstractContextManager[Any]:
    """Use the stand-in for the length of a block.

    It adds the bias within the product, `torch.compile` can trace it, and it avoids a CPU's slow dtypes.
    megatron-core's own overlaps tensor parallelism's communication, so it stays where nothing else counts.
    """
    if (
        settings.tensor_model_parallel_size > 1
        and not settings.compile
        and matmul_dtype(dtype, device) == dtype
    ):
        return nullcontext()
    return patch.object(tensor_parallel.layers, "linear_with_grad_accumulation_and_async_allreduce", _linear)


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    if options["sequence_parallel"]:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=options["tp_group"])
    elif options["allreduce_dgrad"]:
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=options["tp_group"])
    if matmul_dtype(hidden.dtype, hidden.device) == hidden.dtype:
        return F.linear(hidden, weight, bias)
    output = _WideProduct.apply(hidden, weight)
    return output if bias is None else output + bias


class _WideProduct(torch.autograd.Function):
    """Keeps 16-bit tensors for the backward pass, and multiplies them in fp32."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return (hidden.float() @ weight.float().t()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (hidden, weight), wide = ctx.saved_tensors, grad.float()
        weight_grad = wide.flatten(0, -2).t() @ hidden.float().flatten(0, -2)
        return (wide @ weight.float()).to(grad.dtype), weight_grad.to(grad.dtype)
