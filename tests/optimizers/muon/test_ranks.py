"""Muon on several data-parallel and tensor-parallel ranks."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from nemo_optim import DistributedMuon
from nemo_optim.optimizers.muon import rule
from nemo_optim.parallel import collectives
from scripts.benchmark_scaling import build_step, count_operations, fake_world
from tests.support.muon import TOLERANCE, Job, by_shape, mixed_params, muon
from tests.support.oracle import close
from tests.support.replicas import backward, draw, world
from tests.support.targets import CPU, FLOATS, assert_same, snapshot


def follow_float64(messages, options):
    params = [param for dtype in FLOATS for param in mixed_params(dtype)]
    with patch.object(collectives, "uses_messages", lambda *_: messages):
        job = Job(params, max_norm=1.0, **options).run([0])
        first, second = backward(params, 1), backward(params, 2)
        job.step({param: first[param] + second[param] for param in params})
        # Each rank uses other matrices, and none uses the first.
        job.run([3], uses=lambda rank, index: index and index % world()[1] == rank)
        for guilty in range(world()[1]):
            before = snapshot(job.optimizer)
            backward(params, 4, scale=math.inf if guilty == world()[0] else 1)
            job.step(dict.fromkeys(params[:1], torch.full((6, 20), math.inf)))
            assert_same(snapshot(job.optimizer), before)
        job.run([5])


@pytest.mark.parametrize(
    ("size", "messages", "options"),
    [
        (2, True, {"overlap_param_sync": True, "param_sync_lookahead": 1}),
        (3, True, {"overlap_grad_sync": False}),
        (3, False, {"overlap_param_sync": True}),
    ],
    ids=["two", "three", "three, with NCCL's collectives"],
)
def test_data_parallel_ranks_follow_float64(ranks, size, messages, options):
    ranks.run(size, follow_float64, messages, options)


def place_matrices_late():
    params = CPU.params(*[(6, 20)] * 4, 9)
    params[0].requires_grad_(False)
    params[1].shared_embedding = True  # which, as a main_grad does, holds a gradient back until the step
    job = Job(params, max_norm=1.0)
    job.optimizer.grad_buffer_view(params[2])
    job.run([0])
    params[0].requires_grad_()
    first, second = (backward(params, seed, uses=lambda rank, index: rank == index) for seed in (1, 2))
    job.step({param: first[param] + second[param] for param in first} | {params[2]: torch.zeros(6, 20)})
    return sum(shard.param.dim() == 2 for shard in job.optimizer.state_shards())


def test_held_back_gradients_and_a_matrix_that_is_unfrozen_for_one_rank(ranks):
    assert ranks.run(2, place_matrices_late) == [2, 2]


def orthogonalized_here(shapes):
    job = Job(CPU.params(*shapes))
    with patch.object(rule, "orthogonalize", wraps=rule.orthogonalize) as spy:
        job.run([0])
    own = [shard.param.shape for shard in job.optimizer.state_shards()]
    assert sorted(own) == sorted(matrix.shape for call in spy.call_args_list for matrix in call.args[0])
    return sorted(map(tuple, own))


def test_each_matrix_has_one_owner_and_costs_are_balanced_not_sizes(ranks):
    """The square one costs 12,288 multiplications. The long ones are larger, but cost 3,136 each."""
    assert ranks.run(2, orthogonalized_here, [(4, 96)] * 4 + [(16, 16)]) == [[(16, 16)], [(4, 96)] * 4]
    assert ranks.run(3, orthogonalized_here, [(4, 4)]) == [[(4, 4)], [], []]


def test_host_work_does_not_grow_with_the_number_of_ranks():
    counts = {}
    for size in (8, 1024):
        with fake_world(size):
            counts[size] = count_operations(build_step(muon=True, layers=4))
    assert counts[1024].total <= counts[8].total
    for name in ("reduce", "broadcast"):
        assert counts[1024].collectives[name] == counts[8].collectives[name] == 4 * 7


SHARDED = [
    ((24, 6), 0, {"split_sizes": (2, 1, 1)}),  # whole query groups on each rank
    ((12, 6), 0, {"split_sizes": (8, 2, 2)}),  # one query group over all ranks
    *[((6, 18), 1, {})] * 4,
    ((6, 12), 1, {"split_sizes": (3, 3)}),
    ((5, 7), None, {}),
]


def groups_of(params):
    alike = {}
    for param, (*_, options) in zip(params, SHARDED, strict=True):
        alike.setdefault(str(options), {"params": [], "use_muon": True, **options})["params"].append(param)
    return list(alike.values())


def shard_of(whole, dim, group):
    return whole if dim is None else whole.chunk(group.size(), dim)[group.rank()]


def tensor_parallel(tensor_size):
    grid = torch.arange(dist.get_world_size()).view(-1, tensor_size)
    tensor, data = (dist.new_subgroups_by_enumeration(lines.tolist())[0] for lines in (grid, grid.T))
    alone = dist.new_subgroups(1)[0]
    wholes, dims = CPU.params(*(shape for shape, *_ in SHARDED)), [dim for _, dim, _ in SHARDED]
    shards = [
        shard_of(w.detach(), dim, tensor).clone().requires_grad_()
        for w, dim in zip(wholes, dims, strict=True)
    ]
    for shard, dim in zip(shards, dims, strict=True):
        shard.tensor_model_parallel, shard.partition_dim = dim is not None, -1 if dim is None else dim
    options = {"max_norm": 1.0, "adjust_lr_fn": "original"}
    job = Job(wholes, groups_of(wholes), process_group=alone, **options)
    ours = muon(groups_of(shards), process_group=data, tensor_parallel_group=tensor, **options)
    for seed in range(3):
        for index, (whole, shard, dim) in enumerate(zip(wholes, shards, dims, strict=True)):
            whole.grad = draw(whole, seed, index)
            shard.grad = shard_of(whole.grad, dim, tensor).clone()
        job.step_on_grads()
        with patch.object(rule, "orthogonalize", wraps=rule.orthogonalize) as spy:
            ours.step(), ours.zero_grad()
        close(ours.last_step.grad_norm, job.oracle.norm)
    for whole, shard, dim in zip(wholes, shards, dims, strict=True):
        atol = TOLERANCE * float(job.oracle.moved[whole].abs().max())
        expected = shard_of(job.oracle.copies[whole], dim, tensor)
        torch.testing.assert_close(shard.detach().double(), expected, rtol=0, atol=atol)
    return sum(len(call.args[0]) for call in spy.call_args_list)


@pytest.mark.parametrize(("size", "tensor_size"), [(3, 3), (4, 2)])
def test_tensor_ranks_orthogonalize_each_whole_matrix_once(ranks, size, tensor_size):
    """There are 12 sharded matrices, and one of which every tensor rank has a copy."""
    assert sum(ranks.run(size, tensor_parallel, tensor_size)) == 12 + tensor_size


def refuse():
    alone, rank = dist.new_subgroups(1)[0], dist.get_rank()
    (shard,) = CPU.params((4 + rank, 4))
    shard.tensor_model_parallel = True
    with pytest.raises(ValueError, match="Pass tensor_parallel_group"):
        muon(by_shape([shard]), process_group=alone)
    groups = {"process_group": alone, "tensor_parallel_group": dist.group.WORLD}
    with pytest.raises(ValueError, match="Set its partition_dim"):
        muon(by_shape([shard]), **groups)
    shard.partition_dim = 0
    with pytest.raises(ValueError, match="tensor-parallel ranks passed different matrices"):
        muon(by_shape([shard]), **groups).step()
    shard.data = torch.ones(4, 4)
    with pytest.raises(ValueError, match="so must ns_dtype"):
        DistributedMuon(by_shape([shard]), ns_dtype=("fp32", "bf16")[rank], **groups).step()
    for group in ({"use_muon": bool(rank)}, {"use_muon": True, "split_sizes": [2, 2] if rank else None}):
        with pytest.raises(ValueError, match="data-parallel ranks passed different"):
            muon([{"params": CPU.params((4, 4))} | group])
    dtensor = distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(ValueError, match=r"DistributedMuon .* DTensors"):
        DistributedMuon([torch.nn.Parameter(dtensor)])


def test_layouts_that_cannot_work_are_refused_on_every_rank(ranks):
    ranks.run(2, refuse)
