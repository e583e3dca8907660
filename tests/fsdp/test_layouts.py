"""Every way of sharding a model gives one process's norms, moments and masters."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.support.meshes import LAYOUTS, Reference, Run
from tests.support.targets import assert_same

pytestmark = pytest.mark.slow
ON_ANY_RANKS = ["fsdp2", "hsdp", "tp", "fsdp2+tp", "plain among", "offload", "fsdp1 flat", "fsdp1 orig"]
CASES = [(layout, size) for size in (2, 3) for layout in ON_ANY_RANKS]
CASES += [(layout, 4) for layout in LAYOUTS if layout not in ("plain", "fsdp1 offload")]


def follow_one_process(layout, kind, dtype, device="cpu"):
    """Two clipped steps, and between them one with an inf on the last rank and one with it on the first."""
    run = Run(layout, kind, dtype, device)
    reference, exact = Reference(run), dtype == torch.float32 and layout != "bf16 compute"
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


def follow_with_each_optimizer(layout):
    follow_one_process(layout, "fused", torch.float32)
    follow_one_process(layout, "fused", torch.bfloat16)
    if dist.get_world_size() != 2:
        follow_one_process(layout, "wrapped", torch.bfloat16)


@pytest.mark.parametrize(("layout", "size"), CASES)
def test_a_layout_follows_one_process(ranks, layout, size):
    ranks.run(size, follow_with_each_optimizer, layout)
