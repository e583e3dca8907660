"""The MLP's activation functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def activation(name: str, fused: bool) -> Callable[[Tensor], Tensor]:
    """Return the function for `Architecture.activation`. For a gated MLP, that is the gate's."""
    if name == "swiglu":
        return F.silu
    if name == "gelu_new":  # Given `F.gelu` itself, megatron-core runs its fused kernel of the tanh form.
        return F.gelu if fused else gelu
    from transformers.activations import get_activation

    return get_activation(name).forward


def gelu(hidden: Tensor) -> Tensor:
    """GELU's tanh form."""
    if hidden.is_cpu and hidden.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _SigmoidGelu.apply(hidden)
    return F.gelu(hidden, approximate="tanh")


class _SigmoidGelu(torch.autograd.Function):
    """The same function, as x * sigmoid(a x + b x^3). On a CPU, torch's tanh is slower than all of this."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _odd_cubic(x, _CUBIC).sigmoid_().mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        sigmoid = _odd_cubic(x, _CUBIC).sigmoid_()
        slope = _odd_cubic(x, 3 * _CUBIC).mul_(sigmoid)
        return slope.addcmul_(slope, sigmoid, value=-1).add_(sigmoid).mul_(grad)


def _odd_cubic(x: Tensor, cubic: float) -> Tensor:
    return torch.addcmul(x.new_full((), _LINEAR), x, x, value=cubic).mul_(x)
