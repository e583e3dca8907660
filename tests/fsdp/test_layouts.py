"""Every way of sharding a model gives one process's norms, moments and masters."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.support.meshes import LAYOUTS, Reference, Run, cases
from tests.support.targets import assert_same

pytestmark = pytest.mark.slow
SETUPS = {
    "fp32": ("fused", torch.float32),
    "bf16": ("fused", torch.bfloat16),
    "wrapped fp32": ("wrapped", torch.float32),
    "wrapped bf16": ("wrapped", torch.bfloat16),
}
SHARDED = [layout for layout in LAYOUTS if layout not in ("plain", "fsdp1 offload")]  # which needs a GPU
CASES = cases(
    [
        ("fsdp2", 2, "fp32"),
        ("fsdp2", 3, "wrapped bf16"),
        ("hsdp", 4, "fp32"),
        ("tp", 3, "fp32"),
        ("fsdp2+tp", 4, "bf16"),
        ("crossing", 4, "fp32"),
        ("two meshes", 4, "fp32"),
        ("plain among", 2, "wrapped fp32"),
        ("fsdp1 flat", 3, "bf16"),
        ("fsdp1 orig", 2, "fp32"),
        ("fsdp1 hybrid", 4, "fp32"),
        ("fsdp1 no shard", 2, "fp32"),
        ("fsdp1 ignored", 2, "fp32"),
    ],
    ((layout, size, setup) for size, layout, setup in product((2, 3, 4), SHARDED, SETUPS)),
)


def follow_one_process(layout, kind, dtype, device="cpu"):
    """Two clipped steps, and between them one with an inf on the last rank and one with it on the first."""
    run = Run(layout, kind, dtype, device)
    reference, exact = Reference(run), dtype == torch.float32 and "bf16" not in layout
    for seed, poisoned in enumerate([None, -1, 0, None]):
        run.loss(seed).backward()
        if poisoned is None:
            reference.step(seed, grads=None if exact else run.gradients())
        else:
            run.poison(poisoned)
        run.optimizer.step()
        run.optimizer.zero_grad()
        assert bool(run.optimizer.last_step.skipped) == (poisoned is not None)
    reference.check()
    norms = [None] * dist.get_world_size()
    dist.all_gather_object(norms, run.optimizer.last_step.grad_norm.cpu())
    assert_same(norms, norms[:1] * len(norms))
    for param, state in run.optimizer.state.items():
        for key in state.keys() & {"exp_avg", "exp_avg_sq", "remainder"}:
            assert (state[key].shape, state[key].device) == (param.shape, param.device)
            assert isinstance(state[key], DTensor) == isinstance(param, DTensor)
            assert getattr(state[key], "placements", None) == getattr(param, "placements", None)
    return run.optimizer.backend


@pytest.mark.parametrize(("layout", "size", "setup"), CASES)
def test_a_layout_follows_one_process(ranks, layout, size, setup):
    ranks.run(size, follow_one_process, layout, *SETUPS[setup])
