"""The stage that checks the bits of bf16 and 8-bit moments against the CPU's, and times their steps."""

from itertools import product

import torch
from torch import Tensor

from nemo_optim import MegatronFusedAdam
from scripts.benchmark_step import compare
from scripts.gpu_check.benchmark import BANDWIDTH_TARGET
from scripts.gpu_check.context import Context, require
from scripts.recipes import DTYPES, SETTINGS

_FORMATS = {"ours-bf16": "bf16", "ours-uint8": "uint8"}


def moments(context: Context) -> None:
    """A missed share of bandwidth is reported, but does not fail the stage: it calls for tuning."""
    size = 1100 if context.rehearsal else 1_000_003
    for weights, dtype in product(["bf16"] if context.rehearsal else DTYPES, _FORMATS.values()):
        with context.attempt(f"{weights} weights with {dtype} moments"):
            found, expected = (_steps(device, DTYPES[weights], dtype, size) for device in ("cuda", "cpu"))
            require(all(map(torch.equal, found, expected)), "the weights or the state differ from the CPU's")
            context.note(f"{weights} weights with {dtype} moments have the CPU's bits")
    rounds = {"rounds": 1, "warmup": 0, "copy_bytes": 1 << 16} if context.rehearsal else {"rounds": 15}
    for name, dtype in _FORMATS.items():
        result = compare(context.model, "bf16", [name], "cuda", say=context.note, **rounds)
        assert result is not None
        share = result.shares[name]
        verdict = "met" if share >= BANDWIDTH_TARGET else "MISSED"
        context.note(
            f"{verdict}: {share:.1%} of copy bandwidth with {dtype} moments (target {BANDWIDTH_TARGET:.0%})"
        )


def _steps(device: str, weights: torch.dtype, dtype: str, size: int) -> list[Tensor]:
    """With no clipping, the update does not depend on the order of the norm's sum."""
    generator = torch.Generator().manual_seed(0)
    param = torch.randn(size, generator=generator).to(device, weights).requires_grad_()
    optimizer = MegatronFusedAdam([param], **SETTINGS, dtype=dtype)
    for _ in range(3):
        param.grad = (torch.randn(size, generator=generator) ** 3).to(device, weights)
        optimizer.step()
    return [tensor.detach().cpu() for tensor in (param, *optimizer.state[param].values())]
