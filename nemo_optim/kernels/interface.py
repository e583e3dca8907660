"""The arguments that a backend receives, and the methods that it must provide."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from nemo_optim.kernels.metadata import TensorList

# Columns of the hyperparameter table, which has one row for each parameter group.
LR, ONE_MINUS_BETA1, ONE_MINUS_BETA2, LOG_BETA1, LOG_BETA2, EPS, L2, DECAY = range(8)
HYPERPARAM_COLUMNS = 8
COEFFICIENTS = 8
"""How many numbers `decide` writes per tensor: the reference's `Coefficients`, then the step count."""


def hyperparam_row(
    lr: float,
    betas: Sequence[float],
    eps: float,
    weight_decay: float,
    adam_w_mode: bool,
    bias_correction: bool,
) -> list[float]:
    """Build one row of the hyperparameter table.

    It holds 1 - beta and log(beta) because fp32 cannot get either accurately from a beta near 1.
    A logarithm of -inf makes the correction 1 - exp(step * log) equal to 1, which switches it off.
    """
    beta1, beta2 = map(float, betas)
    logs = [math.log(beta) if bias_correction and beta > 0 else -math.inf for beta in (beta1, beta2)]
    decays = [0.0, float(weight_decay)] if adam_w_mode else [float(weight_decay), 0.0]
    return [float(lr), 1 - beta1, 1 - beta2, *logs, float(eps), *decays]


def widest_float(device: torch.device) -> torch.dtype:
    """Return the dtype for scalar arithmetic on a device: float64 where it is supported."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def is_capturing(device: torch.device) -> bool:
    """Whether work sent to a device is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@dataclass(slots=True)
class Batch:
    """The tensors of one update, as parallel lists.

    One record per tensor would read better, but with ten thousand tensors, garbage collection of the records
    would take longer than the kernel.
    """

    weights: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    masters: list[Tensor]
    """An fp32 master, an int16 remainder, or the weight itself if it has no master."""
    steps: list[Tensor]
    """Step counts: fp32 scalars that the update increments. No two tensors share one."""
    groups: list[int]
    """Each tensor's parameter group, which is its row of the hyperparameter table."""
    offsets: list[int]
    """Where each tensor starts in its parameter, so that sharding does not change stochastic rounding."""

    @classmethod
    def empty(cls) -> Self:
        """Return a batch with no tensors, to fill for one update."""
        return cls(TensorList(), *([] for _ in fields(cls)[1:]))

    def columns(self) -> list[list[Tensor]]:
        """Return the lists of tensors that the kernels walk element by element."""
        return [self.weights, self.grads, self.exp_avgs, self.exp_avg_sqs, self.masters]

    def select(self, rows: Sequence[int]) -> Self:
        return type(self)(*([getattr(self, field.name)[row] for row in rows] for field in fields(self)))


class StepDecision(NamedTuple):
    """How to scale the gradients, and whether to skip the step. Both are scalars on the device."""

    grad_scale: Tensor
    """The fp32 factor that multiplies every gradient: the inverse loss scale times the clip coefficient."""
    found_inf: Tensor

    def to(self, device: torch.device) -> "StepDecision":
        return StepDecision(self.grad_scale.to(device), self.found_inf.to(device))


Update = Callable[[Tensor, StepDecision], None]
"""Applies a checked batch, given the hyperparameter table and the decision."""


class Backend(Protocol):
    """The two passes, for tensors on one device."""

    def measure(self, grads: list[Tensor], counted: list[bool], inv_scale: Tensor) -> Tensor:
        """Return the sum of squares of the unscaled gradients.

        A gradient that is not `counted` is multiplied by zero, so an inf or NaN in it still shows.
        """

    def prepare(self, batch: Batch) -> Update:
        """Check a batch, changing nothing, and return the function that updates it. Call it right away."""
