"""The stage that checks Muon's step on the GPU against the CPU's, and times it against torch's Muon."""

import math

import torch
from torch import Tensor

from nemo_optim import DistributedMuon
from scripts.benchmark_muon import show, time_one_rank
from scripts.gpu_check.context import Context, require
from scripts.recipes import DTYPES, MAX_NORM, MODELS

TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
"""Of the change of a matrix, for each dtype of the iteration. The CPU's is in fp32."""


def muon(context: Context) -> None:
    """A missed target of speed is reported, but does not fail the stage: it calls for tuning."""
    width = 8 if context.rehearsal else 512
    for weights in ["bf16"] if context.rehearsal else DTYPES:
        expected = _steps("cpu", DTYPES[weights], "fp32", width)
        for ns_dtype, tolerance in TOLERANCES.items():
            label = f"{weights} weights, iterating in {ns_dtype}"
            with context.attempt(label):
                found = _steps("cuda", DTYPES[weights], ns_dtype, width)
                errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
                context.note(f"{label}: within {max(errors):.1e} of the CPU, through a clip and a skip")
                require(all(error <= tolerance for error in errors), f"the limit is {tolerance:g}")
    shapes = [(width, width)] * 3 if context.rehearsal else MODELS[context.model]
    seconds = time_one_rank(shapes, ["torch"], "cuda", *((1, 0) if context.rehearsal else (15, 3)))
    show(seconds, context.note)
    speedup = seconds["torch"] / seconds["ours"]
    verdict = "met" if speedup >= 1 else "MISSED"
    context.note(f"{verdict}: {speedup:.2f} times as fast as torch's Muon with AdamW (target 1)")


def _steps(device: str, weights: torch.dtype, ns_dtype: str, width: int) -> list[Tensor]:
    """Return the masters and the first moments after three steps from zero, of which the second overflows."""
    generator, shapes = torch.Generator().manual_seed(0), [(3 * width, width), (width, 4 * width), (width,)]
    params = [torch.zeros(shape, dtype=weights, device=device, requires_grad=True) for shape in shapes]
    groups = [
        {"params": params[0], "use_muon": True, "split_sizes": [width] * 3},
        {"params": params[1], "use_muon": True},
        {"params": params[2], "use_muon": False},
    ]
    optimizer = DistributedMuon(groups, max_norm=MAX_NORM, ns_dtype=ns_dtype, store_param_remainders=False)
    for factor in (1, math.inf, 1):
        for param in params:
            param.grad = (torch.randn(param.shape, generator=generator) * factor).to(device, weights)
        optimizer.step()
        optimizer.zero_grad()
        require(bool(optimizer.last_step.skipped) == (factor != 1), "the wrong step was skipped")
    entries = [optimizer.state[param] for param in params]
    masters = [entry.get("master", param) for entry, param in zip(entries, params, strict=True)]
    moments = [entry.get("momentum_buffer", entry.get("exp_avg")) for entry in entries]
    return [tensor.detach().cpu() for tensor in (*masters, *moments)]
