"""The norm and the overflow check of a model that is spread over ranks, with every optimizer."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from nemo_optim import DistributedFusedAdam, GradScaler, MegatronFusedAdam, MixedPrecisionOptimizer
from nemo_optim.parallel import reduce_data_parallel_grads, sum_sequence_parallel_grads
from tests.support.oracle import close
from tests.support.replicas import TINY_BUCKETS, draw

KINDS = ["fused", "distributed", "wrapped"]


def megatron_groups(**sizes):
    from megatron.core import parallel_state as state

    state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    names = ("tensor_model_parallel", "pipeline_model_parallel", "data_parallel", "expert_model_parallel")
    return [getattr(state, f"get_{name}_rank")() for name in names], {}, None


def own_groups(tensor_model_parallel_size, pipeline_model_parallel_size):
    """The same grid of ranks, without megatron-core."""
    grid = torch.arange(dist.get_world_size()).view(
        pipeline_model_parallel_size, -1, tensor_model_parallel_size
    )
    stage, data, tensor = (grid == dist.get_rank()).nonzero()[0].tolist()
    lines = grid.flatten(0, 1), grid.transpose(0, 1).flatten(1), grid.transpose(1, 2).flatten(0, 1)
    tensor_group, model_group, data_group = (dist.new_subgroups_by_enumeration(x.tolist())[0] for x in lines)
    options = {"tensor_parallel_group": tensor_group, "model_parallel_group": model_group}
    return [tensor, stage, data, 0], options, data_group


def step_a_spread_model(kind, make_groups, sizes):
    """Gradients are named after their place in the whole model, so that any rank can work out its norm."""
    (tensor, stage, data, expert), options, data_group = make_groups(**sizes)
    tp, pp, ep = (sizes.get(f"{axis}_model_parallel_size", 1) for axis in ("tensor", "pipeline", "expert"))
    dp, like = dist.get_world_size() // tp // pp, torch.empty(130)

    def shards(tensor, stage, expert):
        """For each kind of parameter: its attributes, its name in the model, and the ranks that add to it."""
        everyone = [(0, d) for d in range(dp)]
        found = [
            ({"tensor_model_parallel": True}, (0, stage, tensor), everyone),
            ({}, (1, stage), everyone),
            ({"sequence_parallel": True}, (2, stage), [(t, d) for t in range(tp) for d in range(dp)]),
            ({"tensor_model_parallel": True, "shared": stage > 0}, (3, tensor), everyone),
        ]
        attributes = {"allreduce": False, "tensor_model_parallel": True}
        return found + [(attributes, (4, stage, tensor, expert), everyone[expert::ep])] * (ep > 1)

    places = [(t, s, e) for t in range(tp) for s in range(pp) for e in range(ep)]
    whole = {
        name: sum(draw(like, *name, *by) for by in among) / dp
        for p in places
        for _, name, among in shards(*p)
    }
    norm = torch.cat(list(whole.values())).double().norm()

    own = shards(tensor, stage, expert)
    params = [torch.nn.Parameter(torch.ones(130)) for _ in own]
    for param, (attributes, _, _) in zip(params, own, strict=True):
        vars(param).update(attributes)
    groups = [{"params": params[::2]}, {"params": params[1::2]}]
    options |= {"max_norm": 1.0}
    if kind == "distributed":
        optimizer = DistributedFusedAdam(
            groups, process_group=data_group, bucket_cap_mb=TINY_BUCKETS, **options
        )
    elif kind == "fused":
        optimizer = MegatronFusedAdam(groups, **options)
    else:
        optimizer = MixedPrecisionOptimizer(torch.optim.Adam(groups), **options)
    scaler = GradScaler("cpu", init_scale=64.0)

    def step(poisoned):
        optimizer.zero_grad()
        for _ in range(2):
            grads = [
                draw(like, *n, tensor * ("sequence_parallel" in attributes), data) / 2
                for attributes, n, _ in own
            ]
            if poisoned is not None and dist.get_rank() == dist.get_world_size() - 1:
                grads[poisoned][0] = math.inf
            scaler.scale(
                sum((param * grad).sum() for param, grad in zip(params, grads, strict=True))
            ).backward()
        sum_sequence_parallel_grads(params, options.get("tensor_parallel_group"))
        if kind != "distributed":
            reduce_data_parallel_grads(params, data_group)
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            scaler.step(optimizer)
        scaler.update()
        norms = [call for call in all_reduce.call_args_list if call.args[0].is_floating_point()]
        assert len(norms) == 1
        # The sharded optimizer also sums its used-flags, once for dense weights and once for experts.
        assert all_reduce.call_count - 1 <= (2 if kind == "distributed" else 0)
        return bool(optimizer.last_step.skipped)

    assert all(step(poisoned) for poisoned in range(len(params)))
    assert not step(None)
    assert scaler.get_scale() == 64 / 2 ** len(params)
    close(optimizer.last_step.grad_norm, norm)
    saved = optimizer.state_dict()["state"]
    for index, (_, name, _) in enumerate(own[::2] + own[1::2]):
        close(saved[index]["exp_avg"], 0.1 * whole[name] / norm)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tp", "pp"), [(2, 2), (2, 1), (1, 2)])
def test_with_groups_of_the_callers_own(ranks, kind, tp, pp):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    ranks.run(4, step_a_spread_model, kind, own_groups, sizes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tp", "pp", "ep"), [(2, 2, 1), (2, 1, 1), (1, 1, 2), (2, 1, 2), (1, 2, 2)])
def test_with_megatrons_groups(ranks, kind, tp, pp, ep):
    pytest.importorskip("megatron")
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    ranks.run(4, step_a_spread_model, kind, megatron_groups, sizes | {"expert_model_parallel_size": ep})


def experts_across_the_tensor_ranks(kind):
    """With no expert tensor parallelism, the two tensor ranks are replicas of each expert."""
    megatron_groups(tensor_model_parallel_size=2, expert_tensor_parallel_size=1)
    rank = dist.get_rank()
    experts = [torch.nn.Parameter(torch.full((96,), float(rank))) for _ in range(2)]
    for expert in experts:
        expert.allreduce = False
    if kind == "distributed":
        optimizer = DistributedFusedAdam(experts, betas=(0, 0), bucket_cap_mb=TINY_BUCKETS)
        assert not any(expert.any() for expert in experts)
    else:
        optimizer = MegatronFusedAdam(experts, betas=(0, 0))
    for used in ([rank], [0, 1]):  # each rank would learn another order from the first pass
        optimizer.zero_grad()
        sum(experts[index].sum() * 100**index * (rank + 1) for index in used).backward()
        if kind != "distributed":
            reduce_data_parallel_grads(experts)
        optimizer.step()
    close(optimizer.last_step.grad_norm, torch.tensor([3.0, 300.0]).norm() * 96**0.5)
    return [entry["exp_avg"].unique().tolist() for entry in optimizer.state_dict()["state"].values()]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_experts_with_replicas_where_the_dense_layers_have_none(ranks, kind):
    pytest.importorskip("megatron")
    assert ranks.run(2, experts_across_the_tensor_ranks, kind) == [[[3], [300]]] * 2
