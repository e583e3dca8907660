"""Sharded state through torch's state dict helpers and DCP."""

import copy
import io
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from tests.support.meshes import FULL, OPTIMIZERS, SETTINGS, Run, cases, local
from tests.support.targets import assert_same

pytestmark = pytest.mark.slow
KINDS = ["fused", "wrapped"]
BF16 = torch.bfloat16


def save(run, folder, **options):
    weights, state = get_state_dict(run.model, run.optimizer, options=StateDictOptions(**options))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(run, folder, **options):
    weights, state = get_state_dict(run.model, run.optimizer, options=StateDictOptions(**options))
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    restore(run, weights, state, **options)
    return run


def restore(run, weights, state, **options):
    options = StateDictOptions(**options)
    set_state_dict(
        run.model, run.optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )


def resume(folder, layout, kind, flatten, options):
    """`options` go to `Run`, and may name the device."""
    first = Run(layout, kind, BF16, **options).train(range(2))
    save(first, folder, flatten_optimizer_state_dict=flatten)
    second = load(Run(layout, kind, BF16, seed=1, **options), folder, flatten_optimizer_state_dict=flatten)
    assert_same(second.train([2, 3]).snapshot(), first.train([2, 3]).snapshot())


@pytest.mark.parametrize(
    ("layout", "size", "kind", "flatten", "option"),
    cases(
        [("fsdp2", 2, "fused", False, "capturable"), ("fsdp2", 2, "wrapped", True, None)],
        [
            *product(["fsdp2", "fsdp2+tp"], [2, 4], KINDS, [False, True], [None]),
            ("fsdp2", 2, "fused", True, "masters"),
        ],
    ),
)
def test_a_dcp_resume_is_exact_in_bf16(ranks, tmp_path, layout, size, kind, flatten, option):
    options = {None: {}, "capturable": {"capturable": True}, "masters": {"store_param_remainders": False}}
    ranks.run(size, resume, tmp_path, layout, kind, flatten, options[option])


def train_and_save(folder, kind):
    save(run := Run("fsdp2", kind, BF16).train(range(2)), folder)
    return run.snapshot()


def load_and_gather(folder, layout, kind):
    return load(Run(layout, kind, BF16, seed=1), folder).snapshot()


@pytest.mark.parametrize("kind", cases(["fused"], KINDS))
def test_state_saved_on_three_ranks_is_identical_on_two_and_on_one(ranks, tmp_path, kind):
    saved = ranks.run(3, train_and_save, tmp_path, kind)[0]
    assert all(entry.get("remainder", entry.get("master")).any() for entry in saved[1].values())
    for size, layout in cases([(2, "fsdp2"), (1, "plain")], [(2, "tp"), (1, "fsdp2")]):
        assert_same(ranks.run(size, load_and_gather, tmp_path, layout, kind), [saved] * size)


def resume_from_full_state(layout, kind, device="cpu"):
    settings = {"store_param_remainders": False} if (layout, kind) == ("plain", "fused") else {}
    first = Run(layout, kind, BF16, device, **settings).train(range(2))
    options = StateDictOptions(full_state_dict=True)
    saved = copy.deepcopy(get_state_dict(first.model, first.optimizer, options=options))
    expected = first.train([2]).snapshot()
    for broadcast in (False, True):
        second = Run(layout, kind, BF16, device, seed=1, **settings)
        weights, state = copy.deepcopy(saved)
        if broadcast and dist.get_rank() and "fsdp1" not in layout:
            state = {}
        restore(second, weights, state, full_state_dict=True, broadcast_from_rank0=broadcast)
        assert_same(second.train([2]).snapshot(), expected)


@pytest.mark.parametrize(
    ("layout", "kind"),
    cases(
        [("fsdp2", "fused"), ("fsdp1 orig", "fused")],
        product(["fsdp2", "plain", "fsdp1 flat", "fsdp1 orig"], KINDS),
    ),
)
def test_a_full_state_dict_loads_with_or_without_a_broadcast(ranks, layout, kind):
    ranks.run(2, resume_from_full_state, layout, kind)


def split_for_strided_shards():
    whole, sharded = Run("plain", dtype=BF16).train([0]), Run("fsdp2+tp", dtype=BF16)
    sharded.optimizer.load_state_dict(whole.optimizer.state_dict())
    assert_same(sharded.state(), whole.state())
    other = Run("fsdp2", dtype=BF16).train([1])
    saved = get_state_dict(other.model, other.optimizer, options=StateDictOptions(full_state_dict=True))
    restore(sharded, *saved, full_state_dict=True)
    assert_same(sharded.snapshot(), other.snapshot())


def test_full_state_is_split_over_a_2d_mesh(ranks):
    ranks.run(4, split_for_strided_shards)


def resume_from_own_file(layout, kind):
    """As verl does: each rank pickles its own `state_dict()`."""
    first, second, file = Run(layout, kind, BF16).train([0]), Run(layout, kind, BF16), io.BytesIO()
    torch.save(first.optimizer.state_dict(), file)
    second.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    for source, target in zip(first.model.parameters(), second.model.parameters(), strict=True):
        local(target).detach().copy_(local(source))
    assert_same(second.train([1]).snapshot(), first.train([1]).snapshot())


@pytest.mark.parametrize(
    ("layout", "kind"), cases([("fsdp2", "fused")], product(["fsdp2", "fsdp1 orig"], KINDS))
)
def test_each_rank_may_save_its_own_state_dict(ranks, layout, kind):
    ranks.run(2, resume_from_own_file, layout, kind)


def load_unsharded_state(kind):
    whole = Run("plain", kind, BF16).train(range(2))
    sharded = Run("fsdp2", kind, BF16)
    sharded.optimizer.load_state_dict(whole.optimizer.state_dict())
    assert_same(sharded.state(), before := whole.state())
    for other in (whole, Run("hsdp", kind, BF16)):
        with pytest.raises(
            ValueError, match=r"parameter 0 .*saved \w+ is placed as \[Shard.*Nothing was loaded"
        ):
            other.optimizer.load_state_dict(sharded.optimizer.state_dict())
    assert_same(whole.state(), before)


@pytest.mark.parametrize("kind", KINDS)
def test_unsharded_state_is_split_and_another_layouts_is_refused(ranks, kind):
    ranks.run(2, load_unsharded_state, kind)


def continue_from_adamw():
    theirs, ours = Run("fsdp2", max_norm=0), Run("fsdp2", max_norm=0)
    theirs.optimizer = torch.optim.AdamW(theirs.model.parameters(), **SETTINGS)
    theirs.train(range(2))
    restore(ours, *get_state_dict(theirs.model, theirs.optimizer))
    torch.testing.assert_close(ours.train([2]).snapshot(), theirs.train([2]).snapshot())


def test_training_goes_on_from_the_state_of_torchs_adamw(ranks):
    ranks.run(2, continue_from_adamw)


def ask_a_new_optimizer(layout, kind):
    asked, loaded, untouched = (Run(layout, kind, BF16) for _ in range(3))
    weights, state = get_state_dict(
        asked.model, asked.optimizer, options=StateDictOptions(full_state_dict=True)
    )
    assert {float(entry["step"]) for entry in state["state"].values()} == {0}
    restore(loaded, *copy.deepcopy((weights, state)), full_state_dict=True)
    expected = untouched.train([0]).snapshot()
    assert_same([asked.train([0]).snapshot(), loaded.train([0]).snapshot()], [expected] * 2)


@pytest.mark.parametrize(
    ("layout", "kind"), cases([("fsdp2", "fused")], product(["fsdp2", "fsdp1 orig"], KINDS))
)
def test_asking_a_new_optimizer_for_its_state_does_not_change_the_first_update(ranks, layout, kind):
    ranks.run(2, ask_a_new_optimizer, layout, kind)


def load_into_a_new_optimizers_own_state_dict(folder):
    """As NeMo AutoModel does with PEFT on a quantized or expert-parallel model."""
    first, second = Run("fsdp2", dtype=BF16).train([0]), Run("fsdp2", dtype=BF16)
    dcp.save(first.optimizer.state_dict(), checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*new_optimizer_has_no_state"):
        dcp.load(second.optimizer.state_dict(), checkpoint_id=folder)
    get_optimizer_state_dict(nn.ParameterList(second.optimizer.param_groups[0]["params"]), second.optimizer)
    dcp.load(state := second.optimizer.state_dict(), checkpoint_id=folder)
    second.optimizer.load_state_dict(state)
    assert_same(second.state(), first.state())


def test_dcp_cannot_drop_the_moments_by_loading_into_a_new_optimizer(ranks, tmp_path):
    ranks.run(2, load_into_a_new_optimizers_own_state_dict, tmp_path)


class SkipsLayers(nn.Sequential):
    def forward(self, depth):
        return sum(layer(layer.weight.new_ones(4)).sum() for layer in list(self)[:depth])


def skip_fsdp1_units(kind):
    """Both ranks hold a part of each weight, and only the second holds the bias."""
    model = FullyShardedDataParallel(
        SkipsLayers(*(nn.Linear(4, 4) for _ in range(3))),
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    optimizer = OPTIMIZERS[kind](model.parameters())
    for depth in (2, 1, 2):
        model(depth).backward()
        optimizer.step()
        optimizer.zero_grad()
    state = get_state_dict(model, optimizer, options=FULL)[1]["state"]
    return {name: float(entry["step"]) for name, entry in state.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_fsdp1_saves_a_model_with_layers_that_sometimes_or_never_ran(ranks, kind):
    expected = {"0.weight": 3, "0.bias": 3, "1.weight": 2, "1.bias": 2}
    assert ranks.run(2, skip_fsdp1_units, kind) == [expected] * 2


def resume_fsdp1_shards(folder, kind):
    """No weight has fewer rows than there are ranks, as DCP cannot load an empty `ShardedTensor`."""

    def build(seed):
        torch.manual_seed(seed)
        layers = SkipsLayers(nn.Linear(4, 4), nn.Linear(4, 6))
        model = FullyShardedDataParallel(layers.to(BF16), device_id=torch.device("cpu"), use_orig_params=True)
        return SimpleNamespace(model=model, optimizer=OPTIMIZERS[kind](model.parameters()))

    def step(run):
        run.model(2).square().backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        return run

    save(first := step(build(0)), folder)
    runs = step(first), step(load(build(1), folder))
    ours, resumed = (get_state_dict(run.model, run.optimizer, options=FULL) for run in runs)
    assert_same((resumed[0], resumed[1]["state"]), (ours[0], ours[1]["state"]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_dcp_resume_of_fsdp1s_shards_is_exact(ranks, tmp_path, kind):
    ranks.run(2, resume_fsdp1_shards, tmp_path, kind)


def move_by_assignment(state, key, device):
    state[key] = state[key].to(device, copy=True)


def move_by_data(state, key, device):
    state[key].data = state[key].data.to(device, copy=True)


def offload_between_steps(layout, kind, move, device="cpu"):
    moved, still = (Run(layout, kind, BF16, device) for _ in range(2))
    for seed in range(2):
        moved.train([seed])
        for target in ("cpu", device):
            for state in moved.optimizer.state.values():
                for key in state:
                    move(state, key, target)
    assert_same(moved.snapshot(), still.train(range(2)).snapshot())


@pytest.mark.parametrize(
    ("layout", "kind"), cases([("fsdp1 flat", "wrapped")], product(["fsdp2", "fsdp1 flat"], KINDS))
)
@pytest.mark.parametrize("move", [move_by_assignment, move_by_data])
def test_a_host_may_replace_every_state_tensor_between_steps(ranks, layout, kind, move):
    ranks.run(2, offload_between_steps, layout, kind, move)
