"""Muon on ranks whose group takes no host tensors."""

import math

import pytest
import torch
import torch.distributed as dist

from tests.support.muon import Job, by_shape, muon
from tests.support.replicas import backward
from tests.support.simulated_cuda import current
from tests.support.targets import Target, assert_same, snapshot

pytestmark = pytest.mark.simulated
CUDA = Target("auto", "cuda")


def follow_float64():
    params = CUDA.params((6, 20), (9, 4), 7, dtype=torch.bfloat16)
    job = Job(params, max_norm=1.0, overlap_param_sync=True).run([0])
    before = snapshot(job.optimizer)
    backward(params, 1, scale=math.inf if dist.get_rank() else 1)
    job.step({params[2]: torch.full((7,), math.inf)})
    assert_same(snapshot(job.optimizer), before)
    job.optimizer.load_state_dict(job.optimizer.state_dict())
    return job.run([2]).optimizer.backend


def test_two_ranks_follow_float64_through_a_skip_and_a_load(ranks):
    assert ranks.run_on_simulated_cuda(2, follow_float64) == ["triton"] * 2


def observe_a_step(tensor_parallel):
    params, groups = CUDA.params((4, 6), (4, 6), 5, dtype=torch.bfloat16), {}
    if tensor_parallel:
        groups = {"process_group": dist.new_subgroups(1)[0], "tensor_parallel_group": dist.group.WORLD}
        for param in params[:2]:
            param.tensor_model_parallel, param.partition_dim = True, 1
    optimizer, cuda = muon(by_shape(params), max_norm=1.0, ns_dtype=None, **groups), current()
    for _ in range(2):
        cuda.collectives.clear()
        with cuda.count_syncs() as syncs:
            optimizer.zero_grad()
            sum(param.sum() for param in params).backward()
            optimizer.step()
    counts = [cuda.collectives[name] for name in ("reduce_", "broadcast_", "alltoall_base_")]
    return sorted(syncs.elements()), optimizer.ns_dtype, counts


@pytest.mark.parametrize(("tensor_parallel", "collectives"), [(False, [2, 2, 0]), (True, [0, 0, 2])])
def test_a_step_iterates_in_bf16_and_never_waits_for_the_device(ranks, tensor_parallel, collectives):
    expected = [], torch.bfloat16, collectives
    assert ranks.run_on_simulated_cuda(2, observe_a_step, tensor_parallel) == [expected] * 2
