"""Starts two CPU ranks, and checks AutoModel's recipe on them."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing import assert_close

from nemo_optim import MegatronFusedAdam
from nemo_optim.parallel.network import loopback
from scripts.check_automodel.recipe import redirect_cuda_calls, run_recipe

RANKS, STEPS, MAX_NORM = 2, 8, 0.1
OURS = {"optimizer._target_": "nemo_optim.MegatronFusedAdam"}
ENGINE_KEYWORDS = {
    "optimizer.adam_w_mode": True,
    "optimizer.bias_correction": True,
    "optimizer.master_weights": True,
    "optimizer.store_param_remainders": True,
    "optimizer.master_weight_dtype": "torch.float32",
    "optimizer.exp_avg_dtype": "torch.float32",
    "optimizer.exp_avg_sq_dtype": "torch.float32",
}
"""What a config for Transformer Engine's FusedAdam passes. These values are our defaults."""


def check_stepped(run):
    optimizer = run.optimizer
    assert type(optimizer) is MegatronFusedAdam
    assert {float(state["step"]) for state in optimizer.state.values()} == {STEPS}
    for param in optimizer.param_groups[0]["params"]:
        assert optimizer.state[param]["exp_avg"].to_local().numel() < param.numel(), "nothing was sharded"
    # AutoModel clips before the step, so our global norm must find its limit.
    assert min(run.column("grad_norm")) > MAX_NORM
    assert_close(float(optimizer.last_step.grad_norm), MAX_NORM, rtol=1e-2, atol=0)


def follows_adamw(folder):
    # By default FSDP2 would compute in bf16, where a weight's last bit can change how it is rounded.
    policy = {f"distributed.mp_policy.{name}_dtype": "float32" for name in ("param", "reduce", "output")}
    fp32 = {"model.torch_dtype": "float32"} | policy
    stock, ours = run_recipe(folder / "adamw", fp32), run_recipe(folder / "fp32", fp32 | OURS)
    check_stepped(ours)
    assert type(stock.optimizer) is torch.optim.AdamW
    for name in ("loss", "grad_norm", "lr"):
        assert_close(ours.column(name), stock.column(name), rtol=1e-5, atol=0)
    errors = {
        key: float((ours.shards(key) - stock.shards(key)).norm() / stock.shards(key).norm())
        for key in ("weight", "exp_avg", "exp_avg_sq")
    }
    assert max(errors.values()) < 1e-5, errors
    return f"fp32 weights and moments are within {max(errors.values()):.0e} of those of torch's AdamW"


def resumes_exactly(folder):
    straight = run_recipe(folder / "bf16", OURS)
    saved = {"checkpoint.restore_from": folder / "bf16" / "epoch_0_step_3"}
    resumed = run_recipe(folder / "resumed", OURS | ENGINE_KEYWORDS | saved)
    for run in (straight, resumed):
        check_stepped(run)
    for name in ("step", "loss", "grad_norm", "lr"):
        assert resumed.column(name) == straight.column(name)[STEPS // 2 :], name
    for key in ("weight", "remainder", "exp_avg", "exp_avg_sq"):
        assert straight.shards(key).any(), key
        assert torch.equal(resumed.shards(key), straight.shards(key)), key
    return f"bf16 weights resume bit for bit, with the losses {resumed.column('loss')}"


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=10))
    redirect_cuda_calls()
    reports = [check(folder) for check in (follows_adamw, resumes_exactly)]
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        print(*(f"passed: {report}" for report in reports), sep="\n")


if __name__ == "__main__":
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME=loopback(), HF_HUB_OFFLINE="1")
    os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")  # Compiling would take most of the time.
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder),), RANKS)
