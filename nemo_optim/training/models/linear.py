"""Runs megatron-core's linear layers with torch's own function, in the cases where that is faster."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from nemo_optim.training.config.schema import ModelConfig
from nemo_optim.training.models.compat import matmul_dtype


def use_torch_linear(
    layer: torch.nn.Module, settings: ModelConfig, dtype: torch.dtype, device: torch.device
) -> None:
    """Switch a layer's linear modules over, unless megatron-core's overlap of communication matters more.

    torch's function adds the bias within the product, and `torch.compile` can trace it. It also lets us
    avoid a CPU's slow dtypes.
    """
    if settings.tensor_model_parallel_size == 1 or settings.compile or matmul_dtype(dtype, device) != dtype:
        for module in layer.modules():
            if isinstance(module, ColumnParallelLinear | RowParallelLinear):
                module.__class__ = _Column if isinstance(module, ColumnParallelLinear) else _Row


class _Column(ColumnParallelLinear):
    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the bias if the next kernel is to add it."""
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp_group)
        elif self.config.tensor_model_parallel_size > 1:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group)
        if self.skip_bias_add and self.config.bias_activation_fusion:
            return _linear(hidden, self.weight), self.bias
        return _linear(hidden, self.weight, self.bias), None


class _Row(RowParallelLinear):
    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.config.tensor_model_parallel_size == 1:
            return _linear(hidden, self.weight, self.bias), None
        part = _linear(hidden, self.weight)
        if self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(
                part, group=self.tp_group
            ), self.bias
        return tensor_parallel.reduce_from_tensor_model_parallel_region(part, group=self.tp_group), self.bias


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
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
