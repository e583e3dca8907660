"""Unscaling and clipping that are asked for before the step, in the ways that apex's callers do."""

import pytest
import torch

from nemo_optim import GradScaler
from tests.support.replicas import Job, backward, sharded
from tests.support.targets import CPU

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")


def clip_and_scale(how):
    job = Job(CPU.params(150, 9, dtype=torch.float16), max_norm=1.0 if how == "limit in both places" else 0.0)
    optimizer, job.oracle.max_norm = job.optimizer, 1.0
    scaler = (torch.amp.GradScaler if how == "torch's scaler" else GradScaler)("cpu", init_scale=64.0)
    scaler.scale(torch.ones(()))
    for seed in range(2):
        passes = []
        for micro in range(2):
            passes.append(backward(job.params, seed * 2 + micro, scale=64))
            if how == "on every micro-batch":
                optimizer.unscale_grads(inv_scale=torch.tensor(1 / 64))
                norm = optimizer.clip_grad_norm(1.0)
        if how == "never unscaled":
            norm = optimizer.clip_grad_norm(64.0) / 64
        elif how == "clipped, then unscaled twice":
            norm = optimizer.clip_grad_norm(64.0, job.params) / 64
            optimizer.unscale_grads(inv_scale=1 / 8)
            optimizer.unscale_grads(inv_scale=1 / 8)
        elif how != "on every micro-batch":
            optimizer.unscale_grads(grad_scaler=scaler) if how == "torch's scaler" else scaler.unscale_(
                optimizer
            )
            norm = optimizer.clip_grad_norm(1.0)
        by_hand = how in ("on every micro-batch", "clipped, then unscaled twice")
        step = optimizer.step if by_hand else lambda: (scaler.step(optimizer), scaler.update())
        job.step({param: passes[0][param] + passes[1][param] for param in job.params}, step)
        assert float(norm) == pytest.approx(float(job.oracle.norm), rel=1e-6)
    job.oracle.max_norm = optimizer.max_norm  # a requested clip serves one step
    job.run([9])


@pytest.mark.parametrize(
    "how",
    [
        "our scaler",
        "torch's scaler",
        "never unscaled",
        "on every micro-batch",
        "clipped, then unscaled twice",
        "limit in both places",
    ],
)
def test_one_unscale_and_one_clip(ranks, how):
    ranks.run(2, clip_and_scale, how)


def test_the_norm_of_some_parameters_decides_a_clip_of_all():
    params = CPU.params(4, 9)
    optimizer = sharded(params, betas=(0.0, 0.0))
    for param in params:
        param.grad = torch.ones_like(param)
    assert float(optimizer.clip_grad_norm(1.0, params[0])) == 2
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == pytest.approx(13**0.5)
    torch.testing.assert_close(optimizer.state_dict()["state"][1]["exp_avg"], torch.full((9,), 0.5))


def test_the_tightest_of_several_requests_holds():
    params = CPU.params(4, 9)
    optimizer = sharded(params, betas=(0.0, 0.0))
    params[0].grad = torch.full((4,), 50.0)
    assert [float(optimizer.clip_grad_norm(limit)) for limit in (1.0, 3.0, float("inf"))] == [100] * 3
    with pytest.raises(ValueError, match="one clip for all"):
        optimizer.clip_grad_norm(1.0, params[1])
    optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["state"][0]["exp_avg"], torch.full((4,), 0.5))


def test_two_limits_and_torchs_unscale_are_refused():
    params = CPU.params(4)
    optimizer, scaler = sharded(params, max_norm=1.0), torch.amp.GradScaler("cpu")
    scaler.scale(params[0].sum()).backward()
    with pytest.raises(ValueError, match=r"given 0.5.*max_norm=1.0"):
        optimizer.clip_grad_norm(0.5)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="unscale_grads"):
        scaler.step(optimizer)
