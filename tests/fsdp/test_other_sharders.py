"""`ZeroRedundancyOptimizer`, and the combinations that are refused."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam, MixedPrecisionOptimizer
from tests.support.meshes import LAYOUTS, OPTIMIZERS, SETTINGS, grid, net, split_block, tokens, within_1e5
from tests.support.targets import CPU, Target, clones, fill_grads

pytestmark = pytest.mark.slow


def step_under_zero(kind, max_norm, device="cpu"):
    """The third rank gets no parameter."""
    params = Target("auto", device).params(5, 3)
    copies = clones(params)
    zero = ZeroRedundancyOptimizer(params, lambda groups: OPTIMIZERS[kind](groups, max_norm=max_norm))
    adam = torch.optim.AdamW(copies, **SETTINGS)
    for seed in range(3):
        fill_grads(params, seed=seed), fill_grads(copies, seed=seed)
        if seed == 1:
            params[1].grad.fill_(torch.inf)
        else:
            norm = torch.nn.utils.clip_grad_norm_(copies, max_norm or torch.inf)
            adam.step()
        zero.step()
        assert bool(zero.optim.last_step.skipped) == (seed == 1)
    within_1e5(zero.optim.last_step.grad_norm, norm.cpu())
    for param, copy in zip(params, copies, strict=True):
        within_1e5(param.detach(), copy.detach().cpu())
        if param in zero.optim.state:
            within_1e5(zero.optim.state[param]["exp_avg"], adam.state[copy]["exp_avg"].cpu())


@pytest.mark.parametrize("max_norm", [0.5, 0])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_zero_redundancy_optimizer_gets_the_global_norm_and_skip(ranks, kind, max_norm):
    ranks.run(3, step_under_zero, kind, max_norm)


def join_with_uneven_inputs():
    """A rank that has run out of data goes on stepping through ZeRO's join hook, so no all-reduce is left."""
    model = DistributedDataParallel(torch.nn.Linear(3, 2))
    zero = ZeroRedundancyOptimizer(model.parameters(), MegatronFusedAdam)
    with Join([model, zero]):
        for _ in range(1 + 2 * dist.get_rank()):
            zero.zero_grad()
            model(torch.ones(3)).sum().backward()
            zero.step()
    return [float(entry["step"]) for entry in zero.optim.state.values()]


def test_zero_redundancy_optimizer_with_uneven_inputs(ranks):
    assert ranks.run(2, join_with_uneven_inputs) == [[3], [3]]


def refuse_combinations():
    for layout in ("fsdp2", "tp", "fsdp1 flat", "fsdp1 orig"):
        model, _ = LAYOUTS[layout](net(), "cpu")
        with pytest.raises(ValueError, match=r"DistributedFusedAdam .* FSDP .* Use MegatronFusedAdam"):
            DistributedFusedAdam(model.parameters())
    with pytest.raises(ValueError, match="Leave ZeroRedundancyOptimizer out"):
        ZeroRedundancyOptimizer(CPU.params(3, 3), DistributedFusedAdam)
    with pytest.raises(ValueError, match="requires using a functional optimizer"):  # torch's own refusal
        ZeroRedundancyOptimizer(CPU.params(3, 3), MegatronFusedAdam, overlap_with_ddp=True)
    with pytest.raises(ValueError, match="optimizer_class that builds the wrapper"):
        MixedPrecisionOptimizer(ZeroRedundancyOptimizer(CPU.params(3, 3), torch.optim.AdamW))

    early = DistributedFusedAdam((model := net()).parameters())
    LAYOUTS["fsdp1 orig"](model, "cpu")[0](tokens(0)).backward()
    with pytest.raises(ValueError, match="Use MegatronFusedAdam"):
        early.step()

    first = OPTIMIZERS["fused"]((seen := LAYOUTS["fsdp1 flat"](net(), "cpu")[0]).block.parameters())
    hidden, _ = LAYOUTS["fsdp1 flat"](net(), "cpu")
    gc.freeze()
    first.add_param_group({"params": next(seen.parameters())})
    with pytest.raises(ValueError, match=r"before any call of gc\.freeze"):
        OPTIMIZERS["fused"](hidden.parameters())


def test_what_cannot_work_is_refused_by_name(ranks):
    ranks.run(2, refuse_combinations)


def flatten_dtensors():
    mesh = grid()
    model = FullyShardedDataParallel(
        split_block(net(), mesh["inner"]),
        device_mesh=mesh["outer"],
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    with pytest.raises(ValueError, match="Use fully_shard"):
        OPTIMIZERS["fused"](model.parameters())


def test_fsdp1_around_tensor_parallel_dtensors_is_refused(ranks):
    ranks.run(4, flatten_dtensors)
