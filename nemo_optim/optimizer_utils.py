"""Looks into any torch optimizer: at its parameters, and at the optimizers that it wraps."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

Params = Tensor | Iterable[Tensor]
GRAD_ATTRIBUTES = ("decoupled_grad", "main_grad", "grad")
"""Where a parameter's gradient may be kept, in order of precedence."""


def as_list(params: Params) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else list(params)


def params_of(*optimizers: Optimizer) -> list[Tensor]:
    return [param for each in optimizers for group in each.param_groups for param in group["params"]]


def layers_of(optimizer: Optimizer) -> list[Optimizer]:
    """List an optimizer and those that it wraps, from the outside in."""
    inner = next((value for value in vars(optimizer).values() if isinstance(value, Optimizer)), None)
    return [optimizer, *([] if inner is None else layers_of(inner))]
