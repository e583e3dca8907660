"""Loss scalers, ours and torch's, on sharded models: one overflow anywhere moves every rank's scale."""

import warnings
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from nemo_optim import AccumulatingGradScaler, GradScaler
from tests.support.meshes import OPTIMIZERS, SETTINGS, Reference, Run, cases, full, shard, shards, within_1e5

pytestmark = pytest.mark.slow
SCALERS = {"ours": GradScaler, "torch": torch.amp.GradScaler, "sharded": ShardedGradScaler}


def start(layout, kind, device="cpu"):
    """Returns a run and its reference. torch's optimizers do not clip."""
    if kind in OPTIMIZERS:
        return (run := Run(layout, kind, device=device)), Reference(run)
    run = Run(layout, device=device)
    run.optimizer = torch.optim.AdamW(run.model.parameters(), **SETTINGS, fused=kind == "fused adamw")
    return run, Reference(run, max_norm=torch.inf)


def overflow_on_one_rank(layout, kind, name, unscale, device="cpu"):
    warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself")
    (run, reference), scaler, scales = start(layout, kind, device), SCALERS[name](device, 1024.0), []
    for seed in range(3):
        scaler.scale(run.loss(seed)).backward()
        if seed == 1:
            run.poison()
        else:
            reference.step(seed)
        if unscale:
            scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [1024, 512, 512]
    reference.check()


def with_and_without_unscaling(layout, kind, name):
    for unscale in (False, True):
        overflow_on_one_rank(layout, kind, name, unscale)


@pytest.mark.parametrize(
    ("layout", "kind", "name"),
    cases(
        [("fsdp2", "fused", "torch"), ("fsdp1 orig", "wrapped", "sharded"), ("fsdp1 flat", "adamw", "ours")],
        [
            *product(["fsdp2", "fsdp1 orig", "fsdp1 flat"], OPTIMIZERS, SCALERS),
            ("tp", "fused", "ours"),
            ("fsdp2", "fused adamw", "ours"),
            ("plain among", "adamw", "ours"),
        ],
    ),
)
def test_all_ranks_skip_and_back_off(ranks, layout, kind, name):
    ranks.run(2, with_and_without_unscaling, layout, kind, name)


def accumulate_windows(layout, kind):
    (run, reference), scaler = start(layout, kind), AccumulatingGradScaler("cpu", 1024.0)
    for seed, is_global in enumerate([False, False, True, False, True]):
        scaler.scale(run.loss(seed) / 2).backward()
        if seed == 0:
            run.poison()
        with scaler.running_global_step() if is_global else nullcontext():
            if scaler.step(run.optimizer):
                run.optimizer.zero_grad()
                reference.step(seed - 1, seed)
        assert scaler.update() == (is_global or seed == 0)
    assert scaler.get_scale() == 512
    reference.check()


@pytest.mark.parametrize(
    ("layout", "kind"),
    cases([("fsdp2", "fused"), ("tp", "adamw")], product(["fsdp2", "tp", "fsdp1 flat"], ["fused", "adamw"])),
)
def test_an_overflow_on_one_rank_discards_every_ranks_window(ranks, layout, kind):
    ranks.run(2, accumulate_windows, layout, kind)


def step_on_odd_gradients(kind):
    (param,) = shards(4, dtype=torch.float16)
    optimizer = OPTIMIZERS[kind]([param], max_norm=1.0)
    for value, scale, norm in [(0.25, 65536.0, 0.5), (0.0, 1.0, 0.0), (300.0, 1.0, 600.0)]:
        param.grad, scaler = shard(torch.full((4,), value * scale).half()), GradScaler("cpu", scale)
        scaler.step(optimizer)
        assert float(optimizer.last_step.grad_norm) == norm
        if norm == 0.5:  # under the limit, however large the scale
            within_1e5(full(optimizer.state[param]["exp_avg"]), torch.full((4,), 0.025))
    assert full(param).isfinite().all()
    param.grad, scaler = shard(torch.tensor([0, 0, 0, torch.nan]).half()), GradScaler("cpu", 2.0)
    scaler.step(optimizer), scaler.update(), scaler.step(optimizer)
    with pytest.warns(RuntimeWarning, match="at its floor"):
        scaler.update()
    with pytest.raises(ValueError, match="unscale FP16"):  # as for unsharded ones
        scaler.step(torch.optim.SGD([param]))
    assert (scaler.get_scale(), float(optimizer.state[param]["step"])) == (1, 3)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_fp16_shards_with_zero_large_and_always_overflowing_gradients(ranks, kind):
    ranks.run(3, step_on_odd_gradients, kind)
