"""The optimizers and scalers on a process group of one rank: NCCL on a GPU, and gloo on a CPU.

One GPU is enough for NCCL to refuse a host tensor, a dtype or an overlap of buffers. The package skips its
collectives on one rank, so these tests switch those shortcuts off.
"""

import math
import sys
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_optim import AccumulatingGradScaler, GradScaler, MegatronFusedAdam
from nemo_optim.parallel import collectives
from nemo_optim.parallel.model import group_size
from nemo_optim.parallel.network import loopback
from tests.support.oracle import Oracle, step_both
from tests.support.replicas import Job, backward, sharded
from tests.support.targets import FLOATS, Target, assert_same, clones, fill_grads


class NotAlone(int):
    """A group size that is 1 in arithmetic, but fails the checks `size == 1` and passes `size > 1`."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return other is self

    def __ne__(self, other):
        return other is not self

    def __gt__(self, other):
        return other <= 1


class Issued(TorchDispatchMode):
    """Counts the collectives that reach the backend."""

    KINDS = ("allreduce", "reduce_scatter", "allgather", "broadcast")

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.counts.update(kind for kind in self.KINDS if kind in func.__name__)
        return func(*args, **kwargs or {})


@pytest.fixture(params=["named backend", "plain init_process_group"])
def group(request, device, monkeypatch):
    if request.param != "named backend" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, the default backend is NCCL alone")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, loopback())
    one = NotAlone(1)
    for name, module in list(sys.modules.items()):
        if name.startswith("nemo_optim.") and vars(module).get("group_size") is group_size:
            monkeypatch.setattr(module, "group_size", lambda group: 1 if group is None else one)
    monkeypatch.setattr(collectives, "uses_messages", lambda *_: False)  # gloo takes NCCL's route
    backend = {"cpu": "gloo", "cuda": "nccl"}[device] if request.param == "named backend" else None
    dist.init_process_group(
        backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(minutes=1)
    )
    yield dist.group.WORLD
    dist.destroy_process_group()


def make_params(device, dtype):
    return Target("auto", device).params((33, 9), 5, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"overlap_grad_sync": False}),
        (torch.bfloat16, {"grad_sync_dtype": "bf16", "overlap_param_sync": True}),
        (torch.float16, {"grad_sync_dtype": "fp16", "offload_fraction": 0.5}),
    ],
    ids=["fp32", "bf16-overlapped", "fp16-offloaded"],
)
def test_the_distributed_adam_issues_its_collectives_and_matches_the_oracle(group, device, dtype, options):
    with Issued() as issued:
        job = Job(make_params(device, dtype), max_norm=1.0, bucket_cap_mb=1e-3, **options)
        job.run([0]).run([1], uses=lambda rank, index: index == 0)
    assert set(issued.counts) == set(Issued.KINDS)


def test_a_gathered_state_dict_loads(group, device):
    """Its int16 remainders travel as bytes, since NCCL has no int16."""
    job = Job(make_params(device, torch.bfloat16), bucket_cap_mb=1).run([0])
    with Issued() as issued:
        saved = job.optimizer.state_dict()
    assert issued.counts["allgather"]
    other = sharded(clones(job.params), overlap_grad_sync=False)
    other.load_state_dict(saved)
    assert_same(other.state_dict()["state"], saved["state"])


def test_the_fused_adam_reduces_its_norm(group, device):
    params = [param for dtype in FLOATS for param in make_params(device, dtype)]
    optimizer = MegatronFusedAdam(params, max_norm=1.0, model_parallel_group=group)
    fill_grads(params)
    with Issued() as issued:
        step_both(optimizer, Oracle(optimizer, 1.0))
    assert issued.counts == {"allreduce": 1}


@pytest.mark.parametrize("sharding", [False, True], ids=["fused", "distributed"])
@pytest.mark.parametrize("kind", [GradScaler, AccumulatingGradScaler])
def test_a_scaler_skips_an_overflow_and_then_steps(group, device, kind, sharding):
    params, scaler = make_params(device, torch.float16), kind(device, init_scale=8.0)
    optimizer = sharded(params, bucket_cap_mb=1) if sharding else MegatronFusedAdam(params, lr=1e-2)
    before = clones(params)

    def step(factor):
        optimizer.zero_grad()
        grads = backward(params, 0, scale=scaler.get_scale() * factor)
        with scaler.running_global_step() if kind is AccumulatingGradScaler else nullcontext():
            scaler.step(optimizer)
        scaler.update()
        return grads

    with Issued() as issued:
        step(math.inf)
    assert bool(issued.counts["allreduce"]) == (sharding or kind is AccumulatingGradScaler)
    assert scaler.get_scale() == 4
    assert_same(params, before)
    norm = math.hypot(*(float(grad.norm()) for grad in step(1).values()))
    assert float(optimizer.last_step.grad_norm) == pytest.approx(norm, rel=1e-6)
    assert not torch.equal(params[0], before[0])


def test_the_trainers_own_collectives(group, device):
    for dtype, operation in [(torch.int64, dist.ReduceOp.MAX), (torch.int64, dist.ReduceOp.MIN)]:
        flags = torch.tensor([3, 0], dtype=dtype, device=device)
        dist.all_reduce(flags, operation)
        assert flags.tolist() == [3, 0]
    dist.barrier(device_ids=[torch.cuda.current_device()] if device == "cuda" else None)
    box, gathered = [{"step": 3}], [None]
    dist.broadcast_object_list(box, src=0)
    for members in (group, dist.new_group(backend="gloo")):  # checkpoints are written over gloo
        dist.all_gather_object(gathered, box.copy(), members)
        assert gathered.pop() == [{"step": 3}]
        gathered.append(None)
