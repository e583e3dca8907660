"""FSDP over NCCL, on one GPU and on two. `gpu_check` runs this file as its `fsdp` stage."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from nemo_optim import MegatronFusedAdam
from nemo_optim.parallel.network import loopback
from tests.fsdp import test_checkpoints as checkpoints
from tests.fsdp.test_layouts import follow_one_process
from tests.support.meshes import local, shard, shards
from tests.support.simulated_cuda import current
from tests.support.tape import capture
from tests.support.targets import FLOATS, assert_same

BF16 = torch.bfloat16
CHECKS = {
    "fsdp2": (follow_one_process, "fsdp2", "fused", BF16, "cuda"),
    "offload": (follow_one_process, "offload", "fused", BF16, "cuda"),
    "fsdp1": (follow_one_process, "fsdp1 orig", "wrapped", BF16, "cuda"),
    "moved state": (
        checkpoints.offload_between_steps,
        "fsdp2",
        "fused",
        checkpoints.move_by_assignment,
        "cuda",
    ),
}


@pytest.fixture
def one_rank(monkeypatch):
    def start(device):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            monkeypatch.setenv(name, loopback())
        backend, timeout = {"cpu": "gloo", "cuda": "nccl"}[device], timedelta(minutes=1)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_on_one_gpu(one_rank, name):
    one_rank("cuda")
    check, *arguments = CHECKS[name]
    check(*arguments)


@pytest.mark.gpu
def test_a_dcp_resume_on_one_gpu(one_rank, tmp_path):
    one_rank("cuda")
    checkpoints.resume(tmp_path, "fsdp2", "fused", True, {"device": "cuda"})


@pytest.mark.gpu
def test_on_two_gpus(request):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    more = [
        (follow_one_process, "tp", "fused", BF16, "cuda"),
        (checkpoints.resume_from_full_state, "fsdp2", "fused", "cuda"),
    ]
    for check in [*CHECKS.values(), *more]:
        request.getfixturevalue("ranks").run(2, *check, backend="nccl")


def test_a_step_on_dtensors_is_captured(one_rank, triton):
    if current():
        pytest.skip("the simulated device does not capture graphs")
    one_rank(triton.device)
    sides = []
    for capturable in (False, True):
        torch.manual_seed(0)
        params = [param for dtype in FLOATS for param in shards((5, 3), dtype=dtype, device=triton.device)]
        optimizer = MegatronFusedAdam(params, max_norm=1.0, capturable=capturable, backend=triton.backend)
        for param in params:
            param.grad = shard(torch.randn(param.shape).to(param.dtype), triton.device)
        optimizer.step()
        step = capture(optimizer.step, triton.device) if capturable else optimizer.step() or optimizer.step
        for factor in (0.5, torch.inf):
            optimizer.param_groups[0]["lr"] = 0.1
            local(params[0].grad).mul_(factor)
            step()
        state = [{key: local(value) for key, value in optimizer.state[p].items()} for p in params]
        assert [float(entry["step"]) for entry in state] == [3] * 3
        sides.append(([local(param) for param in params], state))
    assert_same(*sides)
