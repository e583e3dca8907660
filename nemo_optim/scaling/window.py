"""Reading, discarding and stepping the gradients that any kind of optimizer has accumulated."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.scaling.handshake import UnscalingOptimizer, reciprocal


def inner_of(optimizer: Optimizer) -> Optimizer | None:
    """The optimizer inside one that decides for itself when to take a global step, as hivemind's does."""
    inner = getattr(optimizer, "opt", None)
    if isinstance(inner, Optimizer) and "grad_scaler" in inspect.signature(optimizer.step).parameters:
        return inner
    return None


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def largest(grads: Iterable[Tensor]) -> float:
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    return float(torch.nn.utils.get_total_norm([value for value in values if value.numel()], math.inf))


def magnitude(optimizer: Optimizer) -> float:
    """A norm of the gradients: zero if there are none, and not finite if they overflowed."""
    if not isinstance(optimizer, UnscalingOptimizer):
        return largest(_grads(optimizer))
    if sharded_norm := getattr(optimizer, "grad_norm", None):
        return float(sharded_norm(force=True))
    return float(optimizer._stored_norm())


@torch.no_grad()
def unscale(optimizer: Optimizer, scale: Tensor) -> None:
    inverse = reciprocal(scale)
    if isinstance(optimizer, UnscalingOptimizer):
        optimizer._unscale(inverse)
    else:
        factor = float(inverse)  # as a tensor, it would be rounded to fp16 on some devices
        for grad in _grads(optimizer):
            grad.mul_(factor)


def discard(optimizer: Optimizer) -> None:
    if inner_of(optimizer) is None:
        optimizer.zero_grad()
    else:  # its buffers must stay where they are, and its zero_grad may be forbidden
        for grad in _grads(optimizer):
            grad.detach().zero_()


def take_step(
    optimizer: Optimizer, scale: Tensor | None, overflowed: bool, *args: Any, **kwargs: Any
) -> bool:
    """Step on gradients that carry `scale`, or none. Returns whether the step was skipped."""
    if not isinstance(optimizer, UnscalingOptimizer):
        if overflowed or not math.isfinite(magnitude(optimizer)):
            return True
        if scale is not None:
            unscale(optimizer, scale)
        optimizer.step(*args, **kwargs)
        return False
    # The attributes of torch's handshake keep the step away from the scaler, which may have moved on.
    lent = {"grad_scale": scale, "found_inf": torch.tensor(float(overflowed))}
    vars(optimizer).update(lent)
    try:
        optimizer.step(*args, **kwargs)
    finally:
        for name in lent:
            delattr(optimizer, name)
    return bool(optimizer.last_step.skipped)


def _grads(optimizer: Optimizer) -> list[Tensor]:
    return [param.grad for param in params_of(optimizer) if param.grad is not None]
