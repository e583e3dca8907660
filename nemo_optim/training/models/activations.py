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
    """The same function, as x * sigmoid(a x + b x^3). On a CPU, torch's tanh is slower than all of this.

    The forward pass has the sigmoid at hand, so it computes the slope and keeps that in place of x.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        linear = x.new_full((), _LINEAR)
        sigmoid = torch.addcmul(linear, x, x, value=_CUBIC).mul_(x).sigmoid_()
        output = sigmoid * x
        if ctx.needs_input_grad[0]:
            slope = torch.addcmul(linear, x, x, value=3 * _CUBIC).mul_(output)
            ctx.save_for_backward(slope.lerp_(x.new_ones(()), sigmoid))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]
