"""Muon's update rule, for the matrices that this data-parallel rank owns."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.interface import Batch, StepDecision, hyperparam_row
from nemo_optim.optimizers.base import StateShard
from nemo_optim.optimizers.hyperparameters import hyperparam_table
from nemo_optim.optimizers.masters import stored_master
from nemo_optim.optimizers.moments import MOMENTUM
from nemo_optim.optimizers.muon.matrices import MatrixSpec
from nemo_optim.optimizers.muon.newton_schulz import orthogonalize
from nemo_optim.parallel.buckets import is_tied
from nemo_optim.parallel.model import group_size
from nemo_optim.parallel.tensor_shards import as_whole_matrices

_HOST_BATCH, _DEVICE_BATCH = 1 << 20, 1 << 25
"""Elements orthogonalized at a time, unless one weight has more. This bounds the temporaries."""
_FP32_TINY = torch.finfo(torch.float32).tiny


class Operand(NamedTuple):
    """One weight to step. Its tensors are flat."""

    weight: Tensor
    grad: Tensor
    state: StateShard
    group: int
    spec: MatrixSpec


class MuonRule:
    def __init__(self, backend: str) -> None:
        self._kernels = Kernels(backend)  # Its own, so that Adam's table of addresses stays valid.

    def update(
        self,
        operands: list[Operand],
        groups: list[dict[str, Any]],
        decision: StepDecision,
        dtype: torch.dtype,
    ) -> None:
        """Step some weights, iterating in `dtype`. Collective over the ranks that hold shards of them."""
        if not operands:
            return
        device = operands[0].weight.device
        on_host = self._kernels.runs_on_host(device)
        if on_host and decision.found_inf:
            return
        hyperparams = hyperparam_table(groups, device, _sgd_row)
        unscaled = decision._replace(grad_scale=torch.ones_like(decision.grad_scale))
        with torch.autocast(device.type, enabled=False):
            for batch in _batches(operands, _HOST_BATCH if device.type == "cpu" else _DEVICE_BATCH):
                group, spec = groups[batch[0].group], batch[0].spec
                directions = _advance_momenta(batch, group, decision, may_skip=not on_host).to(dtype)
                with as_whole_matrices(directions, spec.partition_dim, spec.tensor_group) as whole:
                    if len(whole):
                        _orthogonalize_parts(whole, spec, group)
                self._kernels.update(_sgd_batch(batch, directions.float()), hyperparams, unscaled)


def _batches(operands: list[Operand], limit: int) -> list[list[Operand]]:
    alike = defaultdict(list)
    for operand in operands:
        # A product's rounding may depend on its batch, and the copies of a tied weight must stay equal.
        apart = id(param) if is_tied(param := operand.state.param) else None
        alike[operand.group, operand.spec, apart].append(operand)
    batches = []
    for (_, spec, _), members in alike.items():
        size = max(limit // math.prod(spec.global_shape), 1) * group_size(spec.tensor_group)
        batches += [members[start : start + size] for start in range(0, len(members), size)]
    return batches


def _advance_momenta(
    batch: list[Operand], group: dict[str, Any], decision: StepDecision, may_skip: bool
) -> Tensor:
    """Update each momentum, and return the directions to orthogonalize, stacked in fp32.

    With `may_skip` only the device knows whether the step is skipped, so that case gets a weight of zero.
    """
    momentum = float(group["momentum"])
    weight: Any = (~decision.found_inf).float() * (1 - momentum) if may_skip else 1 - momentum
    directions = batch[0].grad.new_empty(len(batch), *batch[0].spec.local_shape, dtype=torch.float32)
    for operand, grad in zip(batch, directions.flatten(1), strict=True):
        torch.mul(operand.grad.float(), decision.grad_scale, out=grad)
        if may_skip:
            grad.masked_fill_(decision.found_inf, 0)
        average = operand.state.tensors[MOMENTUM.name].lerp_(grad, weight)
        # As in Adam's kernels: a decaying momentum would stay subnormal, which slows a CPU down.
        torch.hardshrink(average, _FP32_TINY, out=average)
        if group["nesterov"]:
            grad.lerp_(average, momentum)
        else:
            grad.copy_(average)
    return directions


def _orthogonalize_parts(whole: Tensor, spec: MatrixSpec, group: dict[str, Any]) -> None:
    """Replace each logical matrix by its orthogonalized form, scaled as `adjust_lr_fn` says."""
    for part in spec.split(whole):
        matrices = part.flatten(spec.split_dim + 1, spec.split_dim + 2)
        _, rows, columns = matrices.shape
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / columns))
        result = orthogonalize(matrices, group["ns_coefficients"], group["ns_steps"], float(group["eps"]))
        torch.mul(result.view(part.shape), scale, out=part)


def _sgd_row(group: dict[str, Any], lr: float) -> list[float]:
    """Return hyperparameters that turn the fused Adam into plain SGD with decoupled weight decay.

    The first moment is then the gradient, and the second stays 0, so the divisor is eps = 1. Muon thus shares
    the kernels' handling of masters, edited weights, step counts and skipped steps.
    """
    return hyperparam_row(lr, (0.0, 1.0), 1.0, group["weight_decay"], adam_w_mode=True, bias_correction=False)


def _sgd_batch(batch: list[Operand], directions: Tensor) -> Batch:
    """Under `_sgd_row` the kernels write back the moments that they read, so those need no memory each."""
    flat = list(directions.flatten(1))
    masters = [stored_master(operand.state.tensors) for operand in batch]
    return Batch(
        weights=[operand.weight for operand in batch],
        grads=flat,
        exp_avgs=flat,
        exp_avg_sqs=[torch.zeros_like(flat[0])] * len(batch),
        masters=[o.weight if master is None else master for o, master in zip(batch, masters, strict=True)],
        steps=[operand.state.step for operand in batch],  # type: ignore[misc]
        groups=[operand.group for operand in batch],
        offsets=[0] * len(batch),
    )
