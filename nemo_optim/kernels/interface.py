"""What a back end is handed, and what it must provide."""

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
"""What `decide` leaves for each tensor: the reference's `Coefficients`, then the step count."""


def hyperparam_row(
    lr: float,
    betas: Sequence[float],
    eps: float,
    weight_decay: float,
    adam_w_mode: bool,
    bias_correction: bool,
) -> list[float]:
    """One row of the hyperparameter table.

    It holds 1 - beta and log(beta) because fp32 cannot get either accurately from a beta near 1.
    A logarithm of -inf makes the correction 1 - exp(step * log) equal to 1, which switches it off.
    """
    beta1, beta2 = map(float, betas)
    logs = [math.log(beta) if bias_correction and beta > 0 else -math.inf for beta in (beta1, beta2)]
    decays = [0.0, float(weight_decay)] if adam_w_mode else [float(weight_decay), 0.0]
    return [float(lr), 1 - beta1, 1 - beta2, *logs, float(eps), *decays]


def widest_float(device: torch.device) -> torch.dtype:
    """The type of scalar arithmetic on a device."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def is_capturing(device: torch.device) -> bool:
    """Whether work sent to a device is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@dataclass(slots=True)
class Batch:
    """The tensors of one update, as parallel lists.

    A record for each tensor would read better, but ten thousand new records a step keep the garbage
    collector busier than the kernel.
    """

    weights: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    masters: list[Tensor]
    """An fp32 master, an int16 remainder, or the weight itself where it is all there is."""
    steps: list[Tensor]
    """fp32 scalars, advanced by the update. No two rows share one."""
    groups: list[int]
    """Rows of the hyperparameter table."""
    offsets: list[int]
    """Where each tensor starts in its parameter, so that stochastic rounding ignores sharding."""

    @classmethod
    def empty(cls) -> Self:
        """To be filled for one update."""
        return cls(TensorList(), *([] for _ in fields(cls)[1:]))

    def columns(self) -> list[list[Tensor]]:
        """The lists that are walked element by element."""
        return [self.weights, self.grads, self.exp_avgs, self.exp_avg_sqs, self.masters]

    def select(self, rows: Sequence[int]) -> Self:
        return type(self)(*([getattr(self, field.name)[row] for row in rows] for field in fields(self)))


class StepDecision(NamedTuple):
    """What the measured norm decided, as device scalars."""

    grad_scale: Tensor
    """fp32. Multiplies every gradient: the inverse loss scale and the clip in one."""
    found_inf: Tensor

    def to(self, device: torch.device) -> "StepDecision":
        return StepDecision(self.grad_scale.to(device), self.found_inf.to(device))


Update = Callable[[Tensor, StepDecision], None]
"""Applies a checked batch, given the hyperparameter table and the verdict."""


class Backend(Protocol):
    """The two passes, for tensors on one device."""

    def measure(self, grads: list[Tensor], counted: list[bool], inv_scale: Tensor) -> Tensor:
        """The sum of squares of the unscaled gradients.

        A gradient that is not counted adds zero times its sum, so its overflow still shows.
        """

    def prepare(self, batch: Batch) -> Update:
        """Check a batch and change nothing. The result is good for one call, made at once."""
