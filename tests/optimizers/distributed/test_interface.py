"""apex's and NeMo's methods and options, overlap, and refusals."""

import copy
import inspect
import pickle
import weakref
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam
from nemo_optim.optimizers.sharded.bucket_state import HostBucketState
from nemo_optim.parallel import collectives
from tests.support.replicas import Job, assert_replicas_equal, backward, sharded
from tests.support.tape import capture
from tests.support.targets import CPU, assert_same, clones, snapshot


def test_the_first_arguments_are_the_fused_adams():
    ours, fused = (
        list(inspect.signature(cls).parameters) for cls in (DistributedFusedAdam, MegatronFusedAdam)
    )
    assert ours[:9] == [*fused[:8], "dtype"]


def two_optimizers():
    first, second = CPU.params(8, 8), CPU.params(8, 8)
    optimizers = [sharded(first)]
    with pytest.warns(UserWarning, match="Another DistributedFusedAdam"):
        optimizers.append(sharded(second))
    later = sum(100 * param.sum() for param in second)
    (later + sum(param.sum() for param in first[: 2 - dist.get_rank()])).backward()
    return [float(optimizer.grad_norm()) for optimizer in optimizers]


def test_two_optimizers_in_one_backward_pass_keep_their_own_gradients(ranks):
    assert ranks.run(2, two_optimizers) == [pytest.approx([10**0.5, 400])] * 2


def set_by_hand():
    (param,) = CPU.params(4)
    optimizer = sharded([param])
    param.sum().backward()
    param.grad = torch.ones(4)
    with pytest.warns(UserWarning, match="Every rank must set one"):
        return float(optimizer.grad_norm())


def test_a_gradient_set_after_its_reduction_counts_and_warns(ranks):
    assert ranks.run(2, set_by_hand) == [4, 4]


def test_gradients_last_until_zero_grad_and_that_is_said():
    params = CPU.params(4)
    optimizer = sharded(params)
    params[0].sum().backward()
    optimizer.step()
    params[0].sum().backward()
    with pytest.warns(UserWarning, match="zero_grad"):
        optimizer.step()
    assert float(optimizer.last_step.grad_norm) == 4


def free_during_backward():
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(8)))
    grads, alive = [], []

    def note(param):
        alive.append(sum(grad() is not None for grad in grads))
        grads.append(weakref.ref(param.grad.untyped_storage()))

    for layer in layers:
        layer.weight.register_post_accumulate_grad_hook(note)
    groups = [{"params": [getattr(layer, name) for layer in layers]} for name in ("weight", "bias")]
    optimizer = sharded(groups, bucket_cap_mb=512 / 2**20)  # the first bucket is the biases, complete last
    peaks = []
    for _ in range(2):
        alive.clear()
        layers(torch.randn(16)).sum().backward()
        assert all(grad() is None for grad in grads)
        peaks.append(max(alive))
        optimizer.step()
        optimizer.zero_grad()
    return peaks


def test_full_gradients_are_freed_during_backward_once_their_order_is_known(ranks):
    assert ranks.run(2, free_during_backward) == [[6, 0]] * 2


def free_on_arrival(mode):
    """One bucket holds the whole model, so no reduction can be what frees a gradient."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4))).bfloat16()
    grads, alive = [], []
    for param in layers.parameters():
        param.register_post_accumulate_grad_hook(
            lambda p: grads.append(weakref.ref(p.grad.untyped_storage()))
        )
    optimizer = sharded(layers.parameters(), bucket_cap_mb=1)
    for param in layers.parameters():
        param.register_post_accumulate_grad_hook(lambda _: alive.append(sum(g() is not None for g in grads)))
    with optimizer.no_sync(greedy_grad_copy=True) if mode == "greedy" else nullcontext():
        layers(torch.randn(16).bfloat16()).sum().backward()
    return len(alive), max(alive)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", ["reducing", "greedy"])
def test_each_gradient_is_freed_as_it_arrives(ranks, size, mode):
    assert ranks.run(size, free_on_arrival, mode) == [(8, 0)] * size


def buffers_over_three_steps():
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(12)))
    groups = [{"params": [getattr(layer, name) for layer in layers]} for name in ("weight", "bias")]
    optimizer, made = sharded(groups, bucket_cap_mb=1536 / 2**20), []
    for _ in range(3):
        with patch.object(collectives, "with_huge_pages", wraps=collectives.with_huge_pages) as allocate:
            layers(torch.randn(16)).sum().backward()
            optimizer.step()
        optimizer.zero_grad()
        made.append(allocate.call_count)
    return sum(made), made[-1]


def test_three_bucket_buffers_serve_every_step(ranks):
    for made, in_the_last_step in ranks.run(2, buffers_over_three_steps):
        assert 0 < made <= 3
        assert in_the_last_step == 0


def overlap_the_gather():
    models = [torch.nn.Sequential(torch.nn.Linear(20, 20), torch.nn.Linear(20, 20))]
    models.append(copy.deepcopy(models[0]))
    optimizers = [sharded(m.parameters(), overlap_param_sync=m is models[1]) for m in models]
    traced = {model: torch.jit.trace(model, torch.ones(20)) for model in models}
    uses = [
        lambda model: model(torch.ones(20)),
        lambda model: model.state_dict(),
        lambda model: traced[model](torch.ones(20)),
        lambda model: copy.deepcopy(model).state_dict(),
        lambda model: pickle.loads(pickle.dumps(model)).state_dict(),
        lambda model: torch.cat([model[0].weight, model[1].weight]),
    ]
    for seed, use in enumerate(uses):
        for model, optimizer in zip(models, optimizers, strict=True):
            backward(list(model.parameters()), seed)
            optimizer.step()
            optimizer.zero_grad()
        assert all(type(param) is not torch.nn.Parameter for param in models[1].parameters())
        if dist.get_rank() == 0:  # one rank alone may look
            assert_same(use(models[1]), use(models[0]))
        dist.barrier()
    optimizers[1].param_sync()
    assert not torch.nn.modules.module._global_forward_pre_hooks
    assert all(type(param) is torch.nn.Parameter for param in models[1].parameters())


def test_any_use_of_a_weight_waits_for_an_overlapped_gather(ranks):
    ranks.run(2, overlap_the_gather)


def start_from_the_first_rank():
    torch.manual_seed(dist.get_rank())
    params = [*CPU.params(5), torch.nn.Parameter(torch.randn(3, 4).t(), requires_grad=False)]
    before = clones(params)
    sharded(params)
    assert_replicas_equal(params)
    with pytest.raises(ValueError, match="different parameters"):
        sharded(CPU.params(5 + dist.get_rank()))
    with pytest.raises(ValueError, match="or options"):
        sharded(params, grad_sync_dtype=["fp32", "bf16"][dist.get_rank()])
    with pytest.raises(ValueError, match="model-parallel group"):
        sharded(params, model_parallel_group=dist.group.WORLD)
    return torch.equal(params[0], before[0])


def test_construction_broadcasts_and_checks(ranks):
    assert ranks.run(2, start_from_the_first_rank) == [True, False]


def owned_share(how):
    if how == "groups":
        rows, columns = (
            [dist.new_group(pair) for pair in grid] for grid in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
        )
        options = {"distributed_process_group": rows[dist.get_rank() // 2]}
        with pytest.raises(ValueError, match="a row and a column"):
            sharded(CPU.params(5), **options)
        options["redundant_process_group"] = columns[dist.get_rank() % 2]
    else:
        options = {how: 2 if how == "distributed_size" else True}
    with patch("socket.gethostname", return_value=f"node{dist.get_rank() % 2}"):
        job = Job(CPU.params(64), max_norm=1.0, **options).run(range(2))
    return job.optimizer.state_dict(False)["shard"]["ranges"][0]


@pytest.mark.parametrize(
    ("how", "starts", "size"),
    [
        ("groups", [0, 32, 0, 32], 32),
        ("distributed_size", [0, 32, 0, 32], 32),
        ("distribute_within_nodes", [0, 0, 32, 32], 32),
        ("disable_distributed_parameters", [0] * 4, 64),
    ],
)
def test_sharding_within_a_subgroup(ranks, how, starts, size):
    assert ranks.run(4, owned_share, how) == [[[start, size]] for start in starts]


@pytest.mark.parametrize("fraction", [0, 0.3, 1])
def test_init_params_allocates_all_state_and_offloads_its_share(device, fraction):
    params = CPU._replace(device=device).params(960, dtype=torch.bfloat16)
    job = Job(params, offload_fraction=fraction)
    job.optimizer.init_params()
    shards = list(job.optimizer._sharded.buckets.values())
    assert sum(tensor.nbytes for shard in shards for tensor in shard.tensors().values()) == 960 * 10
    on_host = [shard for shard in shards if isinstance(shard, HostBucketState)]
    assert len(on_host) == 10 * fraction
    assert all(
        t.is_cpu and t.is_pinned() == (device == "cuda") for s in on_host for t in s.tensors().values()
    )
    job.run(range(2))
    assert list(job.optimizer._sharded.buckets.values()) == shards


def test_init_params_bucket_keeps_its_parameters_apart():
    job = Job(CPU.params(8, 8, 8))
    job.optimizer.init_params_bucket(job.params[1])
    job.run([0])
    assert job.optimizer.state_dict(gather_on_root=False)["shard"]["placed"] == [[1], [2, 0]]


def test_a_step_replays(triton):
    def build():
        torch.manual_seed(0)
        params = triton.params(150, 9, dtype=torch.bfloat16)
        optimizer = sharded(params, max_norm=1.0, capturable=True, backend="triton", bucket_cap_mb=1)

        def step():
            optimizer.zero_grad()
            sum((param * param * factor).float().sum() for param in params).backward()
            optimizer.step()

        step()
        return optimizer, step

    factor = torch.ones((), device=triton.device)
    (eager, step), (graphed, captured) = build(), build()
    step()
    replay = capture(captured, triton.device)
    for value in (-3.0, float("inf"), 0.5):
        factor.fill_(value)
        eager.param_groups[0]["lr"] = graphed.param_groups[0]["lr"] = 0.25
        step()
        replay()
        assert_same(snapshot(graphed), snapshot(eager))


def test_a_newer_optimizer_gets_the_gradients():
    params = CPU.params(4)
    old = sharded(params)
    for build in (sharded, MegatronFusedAdam):
        new = build(params)
        params[0].sum().backward()
        new.step()
        assert float(new.last_step.grad_norm) == 2
        old.zero_grad()
    reference = weakref.ref(old.grads.reducer)
    del old
    params[0].sum().backward()
    assert reference() is None
    assert params[0].grad is not None


def test_a_backward_pass_that_raises_is_forgotten_by_zero_grad():
    job = Job(CPU.params(150, 150))
    inner = job.params[0] * 2
    inner.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (inner.sum() + job.params[1].sum()).backward()
    job.optimizer.zero_grad()
    job.run([0])


@pytest.mark.parametrize("fault", ["sparse", "cast"])
def test_what_cannot_be_stepped_is_refused_by_name(fault):
    table = torch.nn.Embedding(4, 4, sparse=fault == "sparse")
    optimizer = sharded(table.named_parameters())
    table(torch.tensor([1])).sum().backward()
    if fault == "cast":
        table.half()
    with pytest.raises(ValueError, match=r"'weight': (its gradient is sparse|it was torch.float32)"):
        optimizer.step()


@pytest.mark.parametrize("spelling", ["bf16", "BFloat16", "torch.bfloat16", "fp16", "half", "fp32", "Float"])
def test_dtypes_as_nemo_spells_them(spelling):
    tuning = {"pipeline_size": 4, "contiguous_grad_buffer": True, "nccl_ub": False, "lock_timeout": None}
    Job(CPU.params(9), grad_sync_dtype=spelling, param_sync_dtype=torch.uint8, **tuning).run([0])


@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"param_sync_dtype": "bf16"}], ids=str)
def test_an_option_that_is_not_followed_says_so(options):
    with pytest.warns(UserWarning, match=f"^{next(iter(options))}="):
        sharded(CPU.params(9), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"grad_sync_dtype": "fp12"},
        {"bucket_cap_mb": 0},
        {"offload_fraction": 1.5},
        {"offload_fraction": 1, "capturable": True},
        {"distributed_size": 2},
        {"distributed_size": 1, "distribute_within_nodes": True},
        {"process_group": "world"},
        {"device": "cuda"},
        {"amsgrad": True},
        {"overlap_param_sync": "false"},
        {"param_sync_lookahead": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sharded(CPU.params(9), **options)
