"""Accelerate on several processes, against a plain loop on one."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import get_grad_scaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from nemo_optim import GradScaler, MegatronFusedAdam
from nemo_optim.integrations.accelerate import AcceleratedOptimizer
from nemo_optim.parallel import collectives
from tests.integrations.accelerate_jobs import KINDS, Block, Job, Plain, build, launched, make_groups, samples
from tests.support.oracle import close
from tests.support.replicas import assert_replicas_equal


@launched()
def follow_a_plain_loop(kind, tensor_size=1, megatron=False):
    scaler = GradScaler("cpu", init_scale=1024.0) if tensor_size > 1 else None
    job = Job(kind, make_groups(tensor_size, megatron), scaler).epoch(overflows=[1]).epoch()
    assert job.model is job.block
    job.check(Plain(job.replicas, epochs=2, overflows=[1]))
    assert_replicas_equal([p for p in job.block.parameters() if not hasattr(p, "tensor_model_parallel")])
    assert scaler is None or scaler.get_scale() == 512


@pytest.mark.parametrize("kind", KINDS)
def test_data_parallel(ranks, kind):
    ranks.run(2, follow_a_plain_loop, kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 4])
def test_tensor_and_sequence_parallel(ranks, kind, size):
    ranks.run(size, follow_a_plain_loop, kind, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_megatrons_groups_need_not_be_passed(ranks, kind):
    ranks.run(4, follow_a_plain_loop, kind, 2, True)


@launched()
def in_mixed_precision(kind, precision):
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    job = Job(kind, mixed_precision=precision)
    if precision == "fp16":  # Accelerate turns these on for every device but a CPU
        job.accelerator.scaler = get_grad_scaler(init_scale=1024.0, growth_interval=3)
        job.block.forward = torch.autocast("cpu", dtype)(job.block.forward)
    job.epoch(overflows=[1]).epoch(overflows=[5])
    job.check(Plain(2, epochs=2, overflows=[1, 5], autocast=dtype), 4 * torch.finfo(dtype).eps)
    assert precision == "bf16" or job.accelerator.scaler.get_scale() == 512


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision(ranks, kind, precision):
    ranks.run(2, in_mixed_precision, kind, precision)


@launched()
def count_reductions(kind, asks_for_ddp):
    """Accumulation steps send nothing, and a real step sends each gradient once."""
    job = Job(kind, kwargs_handlers=[DistributedDataParallelKwargs()] * asks_for_ddp)
    assert isinstance(job.model, DistributedDataParallel) == asks_for_ddp
    sent = []

    def watching(collective, place):
        def call(*args, **kwargs):
            assert job.accelerator.sync_gradients
            sent.append(args[place].numel())
            return collective(*args, **kwargs)

        return call

    with (
        patch.object(dist, "all_reduce", watching(dist.all_reduce, 0)),
        patch("nemo_optim.parallel.slices.start_reduce", watching(collectives.start_reduce, 1)),
    ):
        job.epoch()
    job.check(Plain(2, epochs=1))
    return sum(sent) / 3 / sum(param.numel() for param in job.block.parameters())


@pytest.mark.parametrize(
    ("kind", "asks_for_ddp", "share"), [("fused", False, 1), ("torch", True, 0), ("distributed", False, 0.5)]
)
def test_one_reduction(ranks, kind, asks_for_ddp, share):
    assert (
        ranks.run(2, count_reductions, kind, asks_for_ddp) == [pytest.approx(share, abs=0.15)] * 2
    )  # padding


@launched()
def prepare_the_model_first(by_hand):
    accelerator, block = Accelerator(cpu=True), Block()
    block.bias.requires_grad = False
    model = accelerator.prepare(DistributedDataParallel(block) if by_hand else block)
    with pytest.raises(ValueError, match="DDP, which would reduce its gradients a second time"):
        AcceleratedOptimizer(build("distributed", block.parameters()), accelerator)
    with pytest.raises(ValueError, match="DDP, which would mix different shards"):
        AcceleratedOptimizer(
            build("fused", block.parameters(), model_parallel_group=dist.group.WORLD), accelerator
        )
    optimizer = AcceleratedOptimizer(build("fused", block.parameters()), accelerator)
    block.bias.requires_grad = True  # too late for DDP
    accelerator.backward(model(*samples(2)[dist.get_rank() :: 2]))
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer.step()
    assert [call.args[0].numel() for call in all_reduce.call_args_list] == [block.bias.numel() + 1]
    assert_replicas_equal(block.parameters())


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_model_that_has_ddp_already(ranks, by_hand):
    ranks.run(2, prepare_the_model_first, by_hand)


@launched()
def evaluate_first():
    """As Transformers' Trainer does in `evaluate`. Accelerate then never adds DDP."""
    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs()])
    block = accelerator.prepare_model(Block(seed=dist.get_rank()), evaluation_mode=True)
    optimizer = AcceleratedOptimizer(build("fused", block.parameters()), accelerator)
    assert accelerator.prepare(block) is block
    accelerator.backward(block(*samples(2)[dist.get_rank() :: 2]))
    optimizer.step()
    assert_replicas_equal(block.parameters())


def test_a_model_that_was_prepared_for_evaluation(ranks):
    ranks.run(2, evaluate_first)


@launched()
def keep_running_means(kind):
    accelerator, rank = Accelerator(cpu=True), dist.get_rank()
    model = torch.nn.BatchNorm1d(1)
    model._ddp_params_and_buffers_to_ignore = ["running_var"]
    optimizer = AcceleratedOptimizer(build(kind, model.parameters()), accelerator)
    model = accelerator.prepare(model)
    accelerator.backward(model(torch.tensor([[1.0], [3.0 + 2 * rank]])).sum())
    optimizer.step()
    return model.running_mean.item(), model.running_var.item()


@pytest.mark.parametrize("kind", ["fused", "distributed"])
def test_buffers_follow_the_first_rank_as_under_ddp(ranks, kind):
    assert ranks.run(2, keep_running_means, kind) == [pytest.approx((0.2, 1.1)), pytest.approx((0.2, 1.7))]


@launched()
def clip_between_backward_passes(kind):
    """Without `accumulate`, every micro-batch looks like a window's last."""
    group, told, data = make_groups(2)
    accelerator, block, whole = Accelerator(cpu=True), Block(group), Block().double()
    optimizer = AcceleratedOptimizer(
        build(kind, block.parameters(), data, **told), accelerator, data_parallel_group=data
    )
    for start in (0, 2, 4):
        accelerator.backward(block(*samples(2)[start + data.rank() :]))
        for replica in range(2):
            (whole(*samples(2)[start + replica :]) / 2).backward()
        norm = torch.nn.utils.get_total_norm([param.grad for param in whole.parameters()])
        if start < 4:
            close(accelerator.clip_grad_norm_(block.parameters(), 0.1), norm)
    optimizer.step()
    close(optimizer.grad_norm, norm)
    close(optimizer.state_dict()["state"][0]["exp_avg"], 0.1 * whole.bias.grad * 0.1 / (norm + 1e-6))


@pytest.mark.parametrize("kind", KINDS)
def test_backward_passes_after_a_clip(ranks, kind):
    ranks.run(4, clip_between_backward_passes, kind)


@launched()
def differ_between_ranks(kind):
    accelerator, rank = Accelerator(cpu=True), dist.get_rank()
    heads = torch.nn.ParameterList(torch.ones(3) for _ in range(3))
    heads, optimizer = accelerator.prepare(heads, AcceleratedOptimizer(build(kind, heads), accelerator))
    accelerator.backward(heads[rank].sum())
    optimizer.step()
    close(optimizer.grad_norm, torch.tensor(6 * 0.5**2).sqrt())
    assert [bool((head == 1).all()) for head in heads] == [False, False, True]
    if kind != "distributed":  # an edit by one rank, after the clip has reduced the gradients
        accelerator.clip_grad_norm_(heads.parameters(), 1.0)
        if rank == 1:
            heads[0].grad[0] = math.inf
        optimizer.step()
        assert optimizer.step_was_skipped


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_use_different_heads(ranks, kind):
    ranks.run(2, differ_between_ranks, kind)


@launched()
def clip_values():
    accelerator, weight = Accelerator(cpu=True), torch.nn.Parameter(torch.ones(2))
    optimizer = AcceleratedOptimizer(build("fused", [weight]), accelerator, scaler=GradScaler("cpu", 64.0))
    accelerator.backward(weight @ torch.tensor([[4.0, 8.0], [-3.0, 0.0]])[dist.get_rank()])
    accelerator.clip_grad_value_([weight], 1.0)
    optimizer.step()
    close(optimizer.state[weight]["exp_avg"], torch.tensor([0.05, 0.1]))


def test_values_are_clipped_after_the_average(ranks):
    ranks.run(2, clip_values)


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(24))


@launched()
def read_batches():
    group, told, data = make_groups(2)
    accelerator = Accelerator(cpu=True)
    AcceleratedOptimizer(
        build("fused", Block(group).parameters(), **told), accelerator, data_parallel_group=data
    )
    torch.manual_seed(dist.get_rank())
    loaders = accelerator.prepare(DataLoader(range(24), 2, shuffle=True), DataLoader(Counting(), 2))
    return [torch.cat(list(loader)).tolist() for loader in (*loaders, loaders[0])]


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_share_a_model_share_its_batches(ranks, size):
    seen = ranks.run(size, read_batches)
    assert seen[::2] == seen[1::2]
    assert seen[0][0] != seen[0][2]
    for parts in zip(*seen[::2], strict=True):
        assert sorted(index for part in parts for index in part) == list(range(24))


@launched()
def make_mistakes():
    group, told, _ = make_groups(2)

    def refused(message, optimizer, accelerator=None, **options):
        with pytest.raises(ValueError, match=message):
            AcceleratedOptimizer(optimizer, accelerator or Accelerator(cpu=True), **options)

    refused("different shards would be averaged", build("torch", Block(group).parameters()))
    split = build("fused", Block(group).parameters(), **told)
    refused("a row and a column", split, data_parallel_group=dist.group.WORLD)
    early = Accelerator(cpu=True)
    early.prepare(DataLoader(range(4)))
    refused("data loader was prepared before", split, early)

    accelerator, block = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs()]), Block()
    AcceleratedOptimizer(build("distributed", block.up.parameters()), accelerator)
    with pytest.warns(UserWarning, match="DistributedDataParallelKwargs has no effect"):
        assert accelerator.prepare(block) is block
    with pytest.raises(ValueError, match="Wrap every optimizer"):
        accelerator.prepare(torch.optim.SGD(block.down.parameters()))

    accelerator, block = Accelerator(cpu=True), Block()
    AcceleratedOptimizer(MegatronFusedAdam(block.up.parameters()), accelerator)
    model, _ = accelerator.prepare(block, torch.optim.SGD(block.down.parameters()))
    assert isinstance(model, DistributedDataParallel)


def test_setups_that_would_go_wrong(ranks):
    ranks.run(2, make_mistakes)


@launched()
def train_experts(folder):
    from megatron.core import parallel_state

    early = AcceleratedOptimizer(MegatronFusedAdam(Block().parameters()), Accelerator(cpu=True))
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2, create_gloo_process_groups=False)
    with pytest.raises(RuntimeError, match="groups have changed"):
        early.step()

    accelerator, rank = Accelerator(cpu=True), dist.get_rank()
    model = torch.nn.ParameterList(torch.full((1,), float(rank)) for _ in range(2))
    dense, expert = model
    expert.allreduce = False
    model, optimizer = accelerator.prepare(model, AcceleratedOptimizer(build("fused", model), accelerator))
    assert (dense.item(), expert.item()) == (0, rank)
    accelerator.backward(dense * (2 + 4 * rank) + expert * (6 + 18 * rank))
    assert accelerator.clip_grad_norm_(model.parameters(), 1.0) == 13  # of 4, 3 and 12
    optimizer.step()
    assert optimizer.grad_norm == 13
    with pytest.raises(ValueError, match="other ranks' experts"):
        accelerator.save_state(folder)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    accelerator.backward(expert.sum())
    with pytest.raises(RuntimeError, match="cannot be reduced twice"):
        optimizer.step()


def test_experts(ranks, tmp_path):
    ranks.run(2, train_experts, tmp_path)


@launched()
def forget_the_launcher():
    with (
        patch.dict("os.environ", LOCAL_RANK="-1", WORLD_SIZE="1"),
        pytest.raises(ValueError, match="counts 1"),
    ):
        AcceleratedOptimizer(MegatronFusedAdam(Block().parameters()), Accelerator(cpu=True))


def test_an_accelerator_that_does_not_see_the_other_ranks(ranks):
    ranks.run(2, forget_the_launcher)
