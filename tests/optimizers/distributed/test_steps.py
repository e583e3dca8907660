"""The distributed Adam against the oracle, on real ranks and on both routes of collectives."""

import math
import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from nemo_optim import GradScaler, MegatronFusedAdam
from nemo_optim.parallel import collectives, slices
from tests.support.layouts import LAYOUTS
from tests.support.replicas import Job, assert_replicas_equal, backward, sharded, world
from tests.support.targets import CPU, FLOATS, Target, assert_same, clones, snapshot


def route(name):
    """NCCL's route also runs over gloo."""
    return patch.object(collectives, "uses_messages", lambda *_: False) if name == "nccl" else nullcontext()


def random_job(seed, target=CPU):
    pick, size = random.Random(seed), world()[1]
    shapes = [(), (0,), (1,), (3, 5), (64,), (7, 3, 5), (33, 9)]
    params = [
        torch.nn.Parameter(pick.choice(LAYOUTS)(torch.randn(shape).to(target.device, pick.choice(FLOATS))))
        for shape in pick.choices(shapes, k=7)
    ]
    params[pick.randrange(7)].requires_grad_(False)
    params[pick.randrange(7)].sequence_parallel = True
    groups = [{"params": params[:3], "lr": 0.05}, {"params": []}, {"params": params[3:], "weight_decay": 0.1}]
    choices = {
        "max_norm": [0.0, 1.0],
        "adam_w_mode": [True, False],
        "grad_sync_dtype": ["fp32", "bf16", *["fp16"] * (size != 3)],  # a third is not exact
        "overlap_grad_sync": [True, False],
        "overlap_param_sync": [True, False],
        "bucket_cap_mb": [1e-4, 1e-3, 100],
        "store_param_remainders": [None, False],
        "offload_fraction": [0, 0, 0.5, 1],
        "distributed_size": [None, None, 1, *[2] * (size == 4)],
        "param_sync_lookahead": [None, 1, 2],
    }
    options = {name: pick.choice(values) for name, values in choices.items()}
    with route(pick.choice(["gloo", "nccl"])):
        job = Job(params, groups, backend=target.backend, **options)
        job.run([0]).run([1], uses=lambda rank, index: (rank + index) % 3 and index != 2).run([2])


@pytest.mark.parametrize("seed", range(4))
def test_random_jobs_with_no_process_group(target, seed):
    random_job(seed, target)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("seed", range(6))
def test_random_jobs(ranks, size, seed):
    ranks.run(size, random_job, seed * 10 + size)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("seed", range(12))
def test_random_jobs_over_nccl(ranks, seed):
    ranks.run(2, random_job, seed, Target("auto", "cuda"), backend="nccl")


def large_fragments(name, grad_sync_dtype):
    params = CPU.params(5, (500, 400), 3, 7, 70_001, 40_000, dtype=torch.bfloat16)
    with route(name):
        job = Job(params, bucket_cap_mb=0.5, grad_sync_dtype=grad_sync_dtype, overlap_param_sync=True).run(
            [0]
        )
        first, second = backward(params, 1), backward(params, 2, uses=lambda rank, index: index != 4 or rank)
        job.step({param: first[param] + second[param] for param in params})


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("name", "grad_sync_dtype"), [("gloo", "bf16"), ("gloo", "fp32"), ("nccl", "bf16")])
def test_fragments_large_enough_to_travel_alone(ranks, size, name, grad_sync_dtype):
    ranks.run(size, large_fragments, name, grad_sync_dtype)


def sum_in_fp32():
    (param,) = CPU.params(64, dtype=torch.bfloat16)
    optimizer = sharded([param], grad_sync_dtype="bf16", average_grad_sync=False)
    param.grad = torch.full_like(param, 256 if dist.get_rank() == 0 else 1)  # in bf16, 256 + 1 is 256
    return float(optimizer.grad_norm())


def test_bf16_gradients_are_summed_in_fp32(ranks):
    assert ranks.run(3, sum_in_fp32) == [258 * 8] * 3


def large_fp16():
    (param,) = CPU.params(4, dtype=torch.float16)
    optimizer = sharded([param], grad_sync_dtype="fp16")
    param.grad = torch.full_like(param, 60000)
    return float(optimizer.grad_norm())


def test_an_fp16_mean_does_not_overflow_on_the_way(ranks):
    assert ranks.run(2, large_fp16) == [120000] * 2


def heads(overlap):
    params = CPU.params(150, 90, 90, 90, dtype=torch.bfloat16)
    job = Job(params, weight_decay=0.1, overlap_grad_sync=overlap)
    unused = params[3].detach().clone()
    job.run(range(2), uses=lambda rank, index: index in (0, rank + 1))
    job.run([2], uses=lambda rank, index: rank == 0 and index == 1)  # rank 1 has no backward pass at all
    job.run([3], uses=lambda rank, index: False)
    assert_same(params[3].detach(), unused)


@pytest.mark.parametrize("overlap", [True, False])
def test_ranks_use_different_heads(ranks, overlap):
    ranks.run(2, heads, overlap)


def accumulate(mode):
    job = Job(
        CPU.params(150, 40, 3, dtype=torch.bfloat16), max_norm=1.0, overlap_grad_sync=mode != "at the step"
    )
    job.params[2].shared_embedding = True
    for step in range(2):
        passes = []
        for micro in range(4):
            paused = mode in ("no_sync", "greedy") and micro < 3
            with job.optimizer.no_sync(mode == "greedy") if paused else nullcontext():
                passes.append(
                    backward(job.params, step * 4 + micro, uses=lambda _, i, m=micro: (i, m) != (1, 3))
                )
            assert (job.params[0].grad is not None) == (paused and mode == "no_sync")
            if mode == "grad_sync":
                job.optimizer.grad_sync()
        job.step({param: sum(grads.get(param, 0) for grads in passes) for param in job.params})


@pytest.mark.parametrize("mode", ["each pass", "no_sync", "greedy", "grad_sync", "at the step"])
def test_four_backward_passes_are_one_large_batch(ranks, mode):
    ranks.run(2, accumulate, mode)


def random_accumulation(seed):
    """The number of passes changes from step to step, and so does the way in which each is taken."""
    pick, size = random.Random(seed), world()[1]
    params = [CPU.params(shape, dtype=pick.choice(FLOATS))[0] for shape in (150, 40, 3, (9, 31), 17)]
    params[2].shared_embedding = True
    choices = {
        "grad_sync_dtype": ["fp32", "bf16", "fp16"],
        "overlap_grad_sync": [True, True, False],
        "distributed_size": [None, 1, *[2, 2] * (size == 4)],
    }
    with route(pick.choice(["gloo", "nccl"])):
        job = Job(params, max_norm=1.0, **{name: pick.choice(values) for name, values in choices.items()})
        for _ in range(6):
            passes = []
            for _ in range(pick.randint(1, 3)):
                mode, unused = pick.choice(["sync", "sync", "no_sync", "greedy"]), pick.randrange(8)
                with nullcontext() if mode == "sync" else job.optimizer.no_sync(mode == "greedy"):
                    uses = lambda rank, index, unused=unused: (rank % 2, index) != (0, unused)  # noqa: E731
                    passes.append(backward(params, pick.randrange(999), uses=uses))
                if (then := pick.randrange(5)) == 0:
                    job.optimizer.grad_norm()
                elif then == 1:
                    job.optimizer.try_grad_sync(pick.sample(params, 2))
            job.step({p: sum(grads.get(p, 0) for grads in passes) for p in set().union(*passes)})


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("seed", range(8))
def test_random_accumulation(ranks, size, seed):
    ranks.run(size, random_accumulation, seed * 10 + size)


def sum_fp32_for_a_narrow_reduction():
    (param,) = CPU.params(1)
    optimizer = sharded([param], grad_sync_dtype="bf16", overlap_grad_sync=False)
    for value in (256, 1, 1):
        (param * value).sum().backward()
    return float(optimizer.grad_norm())


@pytest.mark.parametrize("size", [1, 2])
def test_fp32_gradients_that_wait_are_rounded_only_when_they_leave(ranks, size):
    assert ranks.run(size, sum_fp32_for_a_narrow_reduction) == [258] * size


def paced_gathers_with_different_heads(name):
    """One rank's forward pass needs the last bucket, and the other's only the first."""
    with route(name):
        job = Job(CPU.params(*[96] * 6), overlap_param_sync=True, param_sync_lookahead=1)
        for seed in range(3):
            grads = backward(job.params, seed, uses=lambda rank, index: index == 5 * rank)
            job.oracle.step(gradient=grads.get)
            job.optimizer.step()
            job.optimizer.zero_grad()
        job.oracle.check()
        assert_replicas_equal(job.params)


@pytest.mark.parametrize("name", ["gloo", "nccl"])
def test_paced_gathers_stay_in_step_when_ranks_use_different_weights(ranks, name):
    ranks.run(2, paced_gathers_with_different_heads, name)


def paced_gathers_under_autocast():
    job = Job(CPU.params(*[96] * 4, dtype=torch.float16), overlap_param_sync=True, param_sync_lookahead=1)
    job.oracle.step(gradient=backward(job.params, 0).get)
    job.optimizer.step()
    with torch.autocast("cpu", torch.bfloat16):
        job.optimizer.param_sync()
    job.oracle.check()


def test_a_gather_may_start_under_autocast(ranks):
    ranks.run(2, paced_gathers_under_autocast)


@pytest.mark.parametrize("grad_sync_dtype", ["fp32", "fp16"])
def test_greedy_accumulation_is_in_fp32(grad_sync_dtype):
    (param,) = CPU.params(1, dtype=torch.bfloat16)
    optimizer = sharded([param], grad_sync_dtype=grad_sync_dtype)
    with optimizer.no_sync(greedy_grad_copy=True):
        for value in (256, 1, 1):
            (param * value).sum().backward()
    assert float(optimizer.grad_norm()) == 258


def overflow_on_one_rank(options):
    job, scaler = Job(CPU.params(150, 9, dtype=torch.float16), **options), GradScaler("cpu", 16.0)
    for seed in range(3):
        grads = backward(job.params, seed, scaler.get_scale())
        if seed == 1:
            (job.params[1][0] * (math.inf if dist.get_rank() == 3 else 0)).backward()
            grads[job.params[1]][0] = math.inf
        job.step(grads, lambda: (scaler.step(job.optimizer), scaler.update()))
    return scaler.get_scale()


@pytest.mark.parametrize("options", [{}, {"distributed_size": 2, "offload_fraction": 0.5}], ids=str)
def test_an_overflow_on_one_rank_stops_all(ranks, options):
    assert ranks.run(4, overflow_on_one_rank, options) == [8] * 4


def late_parameters(when):
    params = CPU.params(50, 60, 70, dtype=torch.bfloat16)
    params[1].requires_grad_(False)
    job = Job(params, [{"params": params[:2]}], max_norm=1.0)
    job.run(range(when), uses=lambda _, index: index < 2)
    params[1].requires_grad_()
    params[2].detach().add_(dist.get_rank())
    job.optimizer.add_param_group({"params": params[2:], "lr": 0.1})
    job.run(range(2))
    params[0].requires_grad_(False)
    job.run([2])


@pytest.mark.parametrize("when", [0, 3])
def test_parameters_are_added_unfrozen_and_frozen(ranks, when):
    ranks.run(2, late_parameters, when)


def edit_weights(offload):
    options = {"store_param_remainders": False, "offload_fraction": offload, "overlap_param_sync": True}
    job = Job([CPU.params(150, dtype=dtype)[0] for dtype in FLOATS], **options).run([0])
    for param in job.params:
        param.data = torch.randn(150).to(param) + 8
    job.oracle.adopt_weights(job.params)
    job.run([1])


@pytest.mark.parametrize("offload", [0, 1])
def test_edited_weights_are_what_the_next_step_starts_from(ranks, offload):
    ranks.run(2, edit_weights, offload)


def keep_main_grad(attached_first):
    job = Job(CPU.params(150, 40, dtype=torch.bfloat16))
    param = job.params[1]

    def move(_):
        param.main_grad.add_(param.grad)
        param.grad = None

    if not attached_first:
        job.optimizer.init_params()
    param.main_grad = torch.zeros(40)
    param.register_post_accumulate_grad_hook(move)
    for seed in range(2):
        first = backward(job.params, seed)
        job.optimizer.grad_sync()
        second = backward(job.params, seed + 2)
        job.step({param: first[param] + second[param] for param in first})


@pytest.mark.parametrize("attached_first", [True, False])
def test_main_grad_is_read_once(ranks, attached_first):
    ranks.run(2, keep_main_grad, attached_first)


def checkpointed(share):
    layers = [torch.nn.Linear(10, 10) for _ in range(3)]
    layers[0] = layers[2] if share else layers[0]
    params = list(torch.nn.ModuleList(layers).parameters())

    def loss(x, call):
        for layer in layers:
            x = call(layer, x)
        return x.square().sum()

    inputs = torch.randn(2, 4, 10, requires_grad=True)
    grads = torch.autograd.grad(loss(inputs, lambda layer, x: layer(x)) / 2, params)
    job = Job(params, bucket_cap_mb=100)
    with patch.object(slices, "start_reduce", wraps=slices.start_reduce) as exchange:
        loss(inputs[dist.get_rank()], lambda *args: checkpoint(*args, use_reentrant=True)).backward()
        job.step(dict(zip(params, grads, strict=True)))
    return exchange.call_count


@pytest.mark.parametrize(("share", "rounds"), [(False, 1), (True, 2)])
def test_reentrant_checkpointing_is_one_pass(ranks, share, rounds):
    assert ranks.run(2, checkpointed, share) == [rounds] * 2


def shared_layer_and_one_head():
    layer, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    optimizer, x = sharded([*head.parameters(), *layer.parameters()]), torch.ones(4, requires_grad=True)
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    (head(x) if dist.get_rank() == 0 else x).sum().backward()
    return float(optimizer.grad_norm())


def test_a_gradient_that_comes_twice_where_only_one_rank_had_sent_it(ranks):
    first, second = ranks.run(2, shared_layer_and_one_head)
    assert first == second > 0


def same_bits_as_the_fused_adam():
    params = [CPU.params((40, 9), dtype=dtype)[0] for dtype in FLOATS]
    copies, optimizer = clones(params), sharded(params, weight_decay=0.1)
    whole = MegatronFusedAdam(copies, lr=1e-2, weight_decay=0.1)
    for seed in range(3):
        grads = backward(params, seed)
        for param, copy in zip(params, copies, strict=True):
            copy.main_grad = grads[param].float()
        optimizer.step()
        optimizer.zero_grad()
        whole.step()
    assert_same(snapshot(optimizer), snapshot(whole))


def test_sharding_changes_no_bit(ranks):
    ranks.run(2, same_bits_as_the_fused_adam)


def narrow_moments(bucket_cap_mb):
    (param,) = CPU.params(4096, dtype=torch.bfloat16)
    optimizer = sharded([param], dtype="bf16", bucket_cap_mb=bucket_cap_mb)
    for step in range(101):
        param.grad = torch.full_like(param, step == 0)
        optimizer.step()
        optimizer.zero_grad()
    assert_replicas_equal([param])
    return snapshot(optimizer)


def test_bf16_moments_decay_and_do_not_depend_on_the_sharding(ranks):
    alone, (shared, _) = ranks.run(1, narrow_moments, 100)[0], ranks.run(2, narrow_moments, 0.01)
    assert_same(shared, alone)
    second = shared["state"][0]["exp_avg_sq"]
    assert second.dtype == torch.bfloat16
    assert float(second.double().mean()) == pytest.approx(0.001 * 0.999**100, rel=2e-3)
