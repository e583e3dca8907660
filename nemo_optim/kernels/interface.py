"""The arguments that a backend receives, and the methods that it must provide."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from nemo_optim.kernels.metadata import TensorList

# Columns of the hyperparameter table, which has one row for each parameter group.
LR, ONE_MINUS_BETA1, ONE_MINUS_BETA2, LOG_BETA1, LOG_BETA2, EPS, L2, DECAY = range(8)
HYPERPARAM_COLUMNS = 8


class Coefficients(NamedTuple):
    """The fp32 numbers that `decide` computes for each tensor, in the order of their columns."""

    one_minus_beta1: Any
    one_minus_beta2: Any
    eps: Any
    l2: Any
    decay: Any
    step_size: Any
    rsqrt_correction2: Any
    step: Any


COEFFICIENTS = len(Coefficients._fields)
COLUMN_OF = Coefficients(*range(COEFFICIENTS))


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
    log1 = math.log(beta1) if bias_correction and beta1 > 0 else -math.inf
    log2 = math.log(beta2) if bias_correction and beta2 > 0 else -math.inf
    l2, decay = (0.0, float(weight_decay)) if adam_w_mode else (float(weight_decay), 0.0)
    return [float(lr), 1 - beta1, 1 - beta2, log1, log2, float(eps), l2, decay]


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
    exp_avg_scales: list[Tensor] = field(default_factory=list)
    exp_avg_sq_scales: list[Tensor] = field(default_factory=list)
    """A moment's scales if it is 8-bit, which it is for all tensors or none. Blocks start with the tensor."""

    @classmethod
    def empty(cls) -> Self:
        """Return a batch with no tensors, to fill for one update."""
        return cls(TensorList(), *([] for _ in fields(cls)[1:]))

    def columns(self) -> list[list[Tensor]]:
        """Return the lists of tensors that the kernels walk element by element."""
        return [self.weights, self.grads, self.exp_avgs, self.exp_avg_sqs, self.masters]

    def moments(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """Return each moment's list of tensors, and its list of scales."""
        return [(self.exp_avgs, self.exp_avg_scales), (self.exp_avg_sqs, self.exp_avg_sq_scales)]

    def select(self, rows: Sequence[int]) -> Self:
        lists = (getattr(self, column.name) for column in fields(self))
        return type(self)(*([values[row] for row in rows] if values else [] for values in lists))


class StepDecision(NamedTuple):
    """How to scale the gradients, and whether to skip the step. Both are scalars on the device."""

    grad_scale: Tensor
    """The fp32 factor that multiplies every gradient: the inverse loss scale times the clip coefficient."""
    found_inf: Tensor

    def to(self, device: torch.device) -> "StepDecision":
        if self.grad_scale.device == self.found_inf.device == device:
            return self
        return StepDecision(self.grad_scale.to(device), self.found_inf.to(device))


Update = Callable[[Tensor, StepDecision], None]
"""Applies a checked batch, given the hyperparameter table and the decision."""


class Backend(Protocol):
    """The two passes, for tensors on one device."""

    on_host: bool
    """Whether it reads the scalars on the host. Its callers may then do so too."""

    def measure(self, grads: list[Tensor], counted: list[bool], inv_scale: Tensor) -> Tensor:
        """Return the sum of squares of the unscaled gradients.

        A gradient that is not `counted` is multiplied by zero, so an inf or NaN in it still shows.
        """

    def prepare(self, batch: Batch) -> Update:
        """Check a batch, changing nothing, and return the function that updates it. Call it right away."""
