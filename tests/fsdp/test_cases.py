"""What users do to weights, groups and gradients, with DTensor parameters."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from nemo_optim import MixedPrecisionOptimizer
from tests.support.meshes import (
    FULL,
    LAYOUTS,
    MAX_NORM,
    OPTIMIZERS,
    SETTINGS,
    Reference,
    Run,
    cases,
    full,
    grid,
    line,
    local,
    net,
    shard,
    shards,
    within_1e5,
)
from tests.support.oracle import master_of
from tests.support.targets import assert_same

pytestmark = pytest.mark.slow
every_kind = pytest.mark.parametrize("kind", OPTIMIZERS)
BF16 = torch.bfloat16


def like(param, whole):
    whole = whole.to(param.dtype)
    if not isinstance(param, DTensor):
        return whole
    return distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)


def state_of(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    saved = optimizer.state_dict()["state"]
    return {p: {k: full(v) for k, v in saved[i].items()} for i, p in enumerate(params) if i in saved}


class Follower:
    """Steps float64 copies of some parameters with torch's clip and AdamW, and compares."""

    def __init__(self, optimizer):
        self.optimizer, self.copies, self.adam = (
            optimizer,
            {},
            torch.optim.AdamW([{"params": []}], **SETTINGS),
        )

    def step(self, params):
        self.optimizer.zero_grad(), self.adam.zero_grad()
        for param in params:
            if param not in self.copies:
                self.copies[param] = full(param).to(torch.float64, copy=True)
                self.adam.param_groups[0]["params"].append(self.copies[param])
            grad = torch.randn(param.shape).to(param.dtype)
            param.grad, self.copies[param].grad = like(param, grad), grad.double()
        norm = torch.nn.utils.clip_grad_norm_(self.copies.values(), self.optimizer.max_norm)
        self.optimizer.step(), self.adam.step()
        within_1e5(self.optimizer.last_step.grad_norm, norm)
        for param, state in state_of(self.optimizer).items():
            for key, expected in self.adam.state[self.copies[param]].items():
                within_1e5(state[key], expected)
            within_1e5(master_of(full(param), state), self.copies[param])


def change_what_trains(kind):
    first, tiny, unused, late, added, new = shards((5, 3), 1, 4, 7, (2, 2), (5, 3), dtype=BF16)
    late.requires_grad_(False)
    plain, scalar = nn.Parameter(torch.randn(3)), torch.tensor(2.0)
    scalar = nn.Parameter(distribute_tensor(scalar, line(), [Replicate()]))
    columns = nn.Parameter(distribute_tensor(torch.randn(4, 2), line(), [Shard(1)]))
    groups = [{"params": [first, plain, unused, late]}, {"params": []}, {"params": [tiny, scalar, columns]}]
    follower, before = Follower(optimizer := OPTIMIZERS[kind](groups, max_norm=1.0)), full(unused)
    follower.step([])
    follower.step([first, plain, tiny, scalar, columns])
    optimizer.add_param_group({"params": [added]})
    follower.step([first, added, late.requires_grad_()])
    optimizer.param_groups[0]["params"][0] = new
    del optimizer.state[first]
    follower.step([new, plain, tiny, added])
    assert unused not in state_of(optimizer)
    assert_same(full(unused), before)


@every_kind
def test_groups_and_parameters_come_and_go(ranks, kind):
    ranks.run(3, change_what_trains, kind)


def wrap_a_multi_tensor_optimizer(option):
    params = [nn.Parameter(torch.randn(3)), *shards(5, dtype=BF16), nn.Parameter(torch.randn(2).to(BF16))]
    inner = torch.optim.AdamW(params, **SETTINGS, **{option: True})
    follower = Follower(MixedPrecisionOptimizer(inner, 1.0))
    follower.step(params), follower.step(params)
    assert [isinstance(inner.state[param]["exp_avg"], DTensor) for param in params] == [False, True, False]


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_a_wrapped_optimizer_may_step_plain_tensors_and_dtensors_in_one_call(ranks, option):
    ranks.run(2, wrap_a_multi_tensor_optimizer, option)


def edit_the_weights(kind):
    options = {"store_param_remainders": False} if kind == "fused" else {}
    params = shards((5, 3), 4, dtype=BF16) + shards(3)
    follower = Follower(OPTIMIZERS[kind](params, max_norm=1.0, **options))
    follower.step(params)
    with torch.no_grad():
        params[0].mul_(2)
        params[1]._local_tensor = local(params[1]) + 8  # as FSDP2 does at the first forward pass
        torch.utils.swap_tensors(params[2], shards(3)[0])
    for param in params:
        follower.copies[param].copy_(full(param))
    follower.step(params)


@every_kind
def test_the_next_step_starts_from_edited_weights(ranks, kind):
    ranks.run(2, edit_the_weights, kind)


def add_up_small_updates(kind):
    param = nn.Parameter(shard(torch.ones(3, dtype=BF16)))
    optimizer, param.grad = OPTIMIZERS[kind]([param]), torch.ones_like(param)
    optimizer.param_groups[0].update(lr=1e-4, weight_decay=0.0, eps=0.0)
    for _ in range(100):
        optimizer.step()
    within_1e5(master_of(full(param), state_of(optimizer)[param]), torch.full((3,), 0.99))
    assert (full(param) < 1).all()


@every_kind
def test_small_updates_add_up_in_the_master(ranks, kind):
    ranks.run(2, add_up_small_updates, kind)


def use_different_heads(kind):
    heads = shards(4, 4, 4)
    optimizer, before = OPTIMIZERS[kind](heads, max_norm=1.0), full(heads[2])
    if dist.get_rank() < 2:  # The third rank has no gradient at all.
        heads[dist.get_rank()].grad = shard(torch.full((4,), 3.0))
    optimizer.step()
    assert_same(full(heads[2]), before)
    return float(optimizer.last_step.grad_norm)


@every_kind
def test_ranks_may_have_gradients_for_different_parameters(ranks, kind):
    assert ranks.run(3, use_different_heads, kind) == [6.0] * 3


def accumulate(layout):
    reference = Reference(run := Run(layout))
    for seed in range(4):
        (run.loss(seed) / 4).backward()
        run.optimizer.grads.norm()  # Partial gradients are now summed, and more are added to them.
    run.optimizer.step()
    reference.step(*range(4))
    reference.check()


@pytest.mark.parametrize("layout", cases(["tp"], ["fsdp2", "fsdp1 orig"]))
def test_four_backward_passes_equal_one_large_batch(ranks, layout):
    ranks.run(2, accumulate, layout)


def give_a_sharded_weight_a_partial_main_grad(kind):
    (param,), ones = shards((5, 2), dtype=BF16), torch.ones(5, 2)
    param.main_grad = DTensor.from_local(ones * (1 + dist.get_rank()), line(), [Partial()])
    optimizer = OPTIMIZERS[kind]([param])
    optimizer.step()
    within_1e5(state_of(optimizer)[param]["exp_avg"], ones * 0.3)
    optimizer.zero_grad()
    assert not full(param.main_grad).any()


@every_kind
def test_a_gradient_with_other_placements_is_redistributed(ranks, kind):
    ranks.run(2, give_a_sharded_weight_a_partial_main_grad, kind)


def clip_with_torch(layout):
    reference = Reference(run := Run(layout, max_norm=0))
    for seed in range(3):
        run.loss(seed).backward()
        if seed == 1:
            run.poison()
        else:
            reference.step(seed)
        if "fsdp1" in layout:
            run.model.clip_grad_norm_(MAX_NORM)
        else:
            torch.nn.utils.clip_grad_norm_(run.model.parameters(), MAX_NORM)
        run.optimizer.step()
        run.optimizer.zero_grad()
        assert bool(run.optimizer.last_step.skipped) == (seed == 1)
    reference.norm = torch.tensor(MAX_NORM)
    reference.check()


@pytest.mark.parametrize("layout", cases(["fsdp2"], ["fsdp1 flat"]))
def test_the_host_may_clip_with_torch(ranks, layout):
    ranks.run(2, clip_with_torch, layout)


def initialize_on_meta(kind):
    run = Run("fsdp2", kind, BF16)
    with torch.device("meta"):
        model, _ = LAYOUTS["fsdp2"](net(BF16), "cpu")
    late = copy.copy(run)
    late.model, late.optimizer = model, OPTIMIZERS[kind](model.parameters(), max_norm=MAX_NORM)
    with pytest.raises(ValueError, match="meta device"):
        late.optimizer.step()
    model.to_empty(device="cpu").load_state_dict(run.model.state_dict())
    assert_same(late.train(range(2)).snapshot(), run.train(range(2)).snapshot())


@pytest.mark.parametrize("kind", cases(["fused"], OPTIMIZERS))
def test_the_optimizer_may_be_built_on_the_meta_device(ranks, kind):
    ranks.run(2, initialize_on_meta, kind)


def build_before_fsdp1():
    run, model = Run("plain"), net()
    run.optimizer = OPTIMIZERS["fused"](model.parameters(), max_norm=MAX_NORM)
    run.model, run.data_group = LAYOUTS["fsdp1 orig"](model, "cpu")
    reference = Reference(run)
    run.train([0])
    reference.step(0)
    reference.check()


def test_the_optimizer_may_be_built_before_fsdp1_wraps_the_model(ranks):
    ranks.run(2, build_before_fsdp1)


def train_on_one_rank_only(kind):
    """Only the first rank holds a part of the one weight that trains, so only it gets gradients."""
    model = net().requires_grad_(False)
    model.embed.weight.requires_grad_()
    run = Run("plain")
    run.model, run.data_group = LAYOUTS["fsdp1 orig"](model, "cpu")
    run.optimizer = OPTIMIZERS[kind](run.model.parameters(), max_norm=MAX_NORM)
    assert float(run.train(range(2)).state()["embed.weight"]["step"]) == 2
    saved = get_optimizer_state_dict(run.model, run.optimizer, options=FULL)
    run.optimizer = OPTIMIZERS[kind](run.model.parameters(), max_norm=MAX_NORM)
    set_optimizer_state_dict(run.model, run.optimizer, saved, options=FULL)
    assert run.optimizer.state, "or the next save would take a dummy step on this rank alone"
    assert float(run.state()["embed.weight"]["step"]) == 2
    return run.model.embed.weight.numel()


@every_kind
def test_a_rank_with_only_empty_fsdp1_shards_does_not_hang_a_save(ranks, kind):
    assert ranks.run(2, train_on_one_rank_only, kind) == [35, 0]


def save_often_with_extras(kind):
    saving, plain = Run("fsdp2", kind, BF16), Run("fsdp2", kind, BF16)
    for seed in range(3):
        get_state_dict(saving.train([seed]).model, saving.optimizer)
    assert_same(saving.snapshot(), plain.train(range(3)).snapshot())
    first, second = (run.model.block.up.weight for run in (saving, plain))
    saving.optimizer.state["tokens"], saving.optimizer.state[first]["average"] = 7, first.detach().float()
    plain.optimizer.load_state_dict(saving.optimizer.state_dict())
    assert plain.optimizer.state["tokens"] == 7
    assert_same(full(plain.optimizer.state[second]["average"]), full(first).float())


@pytest.mark.parametrize("kind", cases(["fused"], OPTIMIZERS))
def test_saving_changes_nothing_and_keeps_extra_keys(ranks, kind):
    ranks.run(2, save_often_with_extras, kind)


def copy_and_release(kind):
    params = shards(5, 3, dtype=BF16)
    Follower(optimizer := OPTIMIZERS[kind](params, max_norm=1.0)).step(params)
    twin = copy.deepcopy(optimizer)
    optimizer.step(), twin.step()
    assert_same(*(list(state_of(each).values()) for each in (twin, optimizer)))
    stale = (params[0] * params[0]).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    old = weakref.ref(local(params[1]))
    params[1]._local_tensor = local(params[1]).clone()  # as when a host offloads the model
    alive = weakref.ref(twin)
    del twin
    gc.collect()
    assert (old(), alive()) == (None, None)


@every_kind
def test_the_optimizer_can_be_copied_and_holds_no_shard(ranks, kind):
    ranks.run(2, copy_and_release, kind)


def add_a_pipeline(group_name):
    """Two stages of two ranks each. Every stage has a sharded weight and a plain one."""
    stage, mesh = dist.get_rank() // 2, grid()
    params = [nn.Parameter(distribute_tensor(torch.zeros(3), mesh["inner"], [Shard(0)])), torch.zeros(1)]
    group = {"none": None, "stages": mesh["outer"].get_group(), "all": dist.group.WORLD}[group_name]
    optimizer = OPTIMIZERS["fused"](params, model_parallel_group=group)
    for param in params:
        param.grad = torch.full_like(param, 3.0 + stage)
    optimizer.step()
    return float(optimizer.last_step.grad_norm)


def test_model_parallel_group_adds_the_other_pipeline_stages(ranks):
    assert ranks.run(4, add_a_pipeline, "none") == [6, 6, 8, 8]
    assert ranks.run(4, add_a_pipeline, "stages") == ranks.run(4, add_a_pipeline, "all") == [10] * 4


def shard_megatrons_layers():
    """FSDP over the rows, and over the columns tensor parallelism that only attributes describe."""
    mesh = grid()
    split, replica = (
        nn.Parameter(distribute_tensor(torch.zeros(3), mesh["inner"], [Shard(0)])) for _ in "ab"
    )
    split.tensor_model_parallel = True
    optimizer = OPTIMIZERS["fused"]([split, replica], model_parallel_group=mesh["outer"].get_group())
    split.grad, replica.grad = torch.ones_like(split), torch.ones_like(replica)
    optimizer.step()
    return float(optimizer.last_step.grad_norm)


def test_megatrons_attributes_count_beside_the_placements(ranks):
    assert ranks.run(4, shard_megatrons_layers) == [3] * 4


def refuse_bad_input(kind):
    build, (good, bad) = OPTIMIZERS[kind], shards(4, 6)
    before, optimizer = full(good), build([("good", good), ("bad", bad)])
    good.grad = torch.ones_like(good)
    elsewhere = distribute_tensor(torch.ones(6), grid(), [Replicate(), Shard(0)])
    for grad in (torch.ones(6), torch.ones(6).to_sparse(), elsewhere):
        bad.main_grad = grad
        with pytest.raises(ValueError, match=r"'bad': its gradient is not a DTensor on the same mesh"):
            optimizer.step()
    bad.main_grad = shard(torch.ones(6, dtype=torch.float64))
    with pytest.raises(ValueError, match=r"'bad': its gradient is torch.float64"):
        optimizer.step()
    assert_same(full(good), before)
    other = build(params := shards(4, 5))
    params[1].grad = torch.ones_like(params[1])
    other.step()
    with pytest.raises(ValueError, match=r"does not fit parameter 'bad'"):
        optimizer.load_state_dict(other.state_dict())
    assert not state_of(optimizer)
    with pytest.raises(ValueError, match="get_state_dict"):
        optimizer.state_shards()

    outside = DeviceMesh("cpu", [0]), DeviceMesh("cpu", [1])
    for weight, problem in [
        (DTensor.from_local(torch.ones(2), line(), [Partial()]), "its weight is Partial"),
        (DTensor.from_local(torch.ones(2), outside[1 - dist.get_rank()]), "this rank is not in its mesh"),
        (DTensor.from_local(torch.ones(2, dtype=torch.complex64), line()), "its weight is torch.complex64"),
    ]:
        with pytest.raises(ValueError, match=f"'w': {problem}"):
            build([("w", nn.Parameter(weight))])
    good.allreduce = False
    with pytest.raises(ValueError, match="marks an expert"):
        build([good]).step()


@every_kind
def test_bad_input_is_refused_by_name(ranks, kind):
    ranks.run(2, refuse_bad_input, kind)


def refuse_meshes_that_partly_overlap():
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=12, store=dist.HashStore())
    rows, columns = (init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")) for shape in [(3, 4), (6, 2)])
    meshes = rows["b"], columns["a"]
    optimizer = OPTIMIZERS["fused"]([nn.Parameter(DTensor.from_local(torch.ones(2), m)) for m in meshes])
    with pytest.raises(ValueError, match=r"ranks \[0, 1, 2, 3\] and .* partly overlap"):
        optimizer.step()
    dist.destroy_process_group()


def test_meshes_that_partly_overlap_are_refused(ranks):
    ranks.run(1, refuse_meshes_that_partly_overlap)
