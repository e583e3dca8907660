"""Which device a group's collectives take, however its backend was named."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_optim import AccumulatingGradScaler
from nemo_optim.parallel.model import backend_for, collective_device


def backends_of_the_world_and_a_subgroup():
    groups = dist.group.WORLD, dist.new_group([0])
    return dist.get_backend(), [[backend_for(group, kind) for kind in ("cpu", "cuda")] for group in groups]


@pytest.mark.skipif(dist.is_nccl_available(), reason="a plain init_process_group() would pick NCCL")
def test_a_group_that_torch_calls_undefined_has_a_backend(ranks):
    [(name, found)] = ranks.run(1, backends_of_the_world_and_a_subgroup, backend=None)
    assert name == "undefined"
    assert found == [["gloo", None]] * 2


@pytest.mark.parametrize(
    ("backend", "expected"), [("cuda:fake", [None, "fake"]), ("cpu:fake,cuda:fake", ["fake", "fake"])]
)
def test_each_type_of_device_has_its_own_backend(backend, expected):
    dist.init_process_group(backend, store=FakeStore(), rank=0, world_size=2)
    try:
        assert backends_of_the_world_and_a_subgroup()[1] == [expected] * 2
    finally:
        dist.destroy_process_group()


def test_a_lone_rank_has_no_backend():
    assert backend_for(None, "cpu") is None


@pytest.fixture
def plain_group_on_a_gpu_machine(monkeypatch):
    """What `init_process_group()` makes there: a group called "undefined" that refuses CPU tensors."""
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setitem(dist.Backend.default_device_backend_map, "cuda", "fake")
    dist.init_process_group(store=FakeStore(), rank=0, world_size=2)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_host_numbers_go_to_a_device_that_the_group_takes(plain_group_on_a_gpu_machine):
    cpu, second = torch.device("cpu"), torch.device("cuda", 1)
    assert dist.get_backend() == "undefined"
    assert collective_device(plain_group_on_a_gpu_machine) == torch.device("cuda")
    assert collective_device(plain_group_on_a_gpu_machine, [cpu, second]) == second
    assert collective_device(dist.new_group(backend="cpu:fake,cuda:fake"), [second]) == cpu


def overflow_on_the_last_rank():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1.0), AccumulatingGradScaler("cuda", init_scale=8.0)
    scaler.scale(weight.sum() * (math.inf if dist.get_rank() else 1.0)).backward()
    scaler.step(optimizer)
    return dist.get_backend(), scaler.update(), weight.grad is None


@pytest.mark.simulated
def test_the_accumulating_scaler_shares_an_overflow_over_a_plain_group_of_gpus(ranks):
    found = ranks.run_on_simulated_cuda(2, overflow_on_the_last_rank, backend=None)
    assert found == [("undefined", True, True)] * 2
