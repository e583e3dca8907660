"""Muon's state dicts, and `optimizer.state`."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam
from tests.support.muon import Job, by_shape, mixed_params, muon
from tests.support.oracle import close
from tests.support.replicas import backward, world
from tests.support.targets import CPU, FLOATS, assert_same, clones, run, snapshot

FIXTURE = Path(__file__).parents[2] / "fixtures/format2/muon.pt"


def train(optimizer, params, seeds):
    for seed in seeds:
        backward(params, seed)
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resume():
    params = [param for dtype in FLOATS for param in mixed_params(dtype)]
    first = muon(by_shape(params), max_norm=1.0, momentum=0.8)
    half, weights = train(first, params, range(2)), clones(params)
    saved = [through_a_file(first.state_dict(gather_on_root)) for gather_on_root in (None, False)]
    straight = train(first, params, [2, 3])
    for state_dict in saved:
        second = muon(by_shape(copies := clones(weights)), max_norm=1.0)
        second.load_state_dict(state_dict)
        assert_same(train(second, copies, [2, 3]), straight)
    return weights, saved[0], half


def load(weights, state_dict):
    optimizer = muon(by_shape(weights))
    optimizer.load_state_dict(state_dict)
    return snapshot(optimizer)


def test_a_resume_is_exact_and_the_full_state_loads_at_any_size(ranks):
    weights, saved, half = ranks.run(2, resume)[0]
    assert saved["format_version"] == 2
    assert_same([load(weights, saved), *ranks.run(3, load, weights, saved)], [half] * 4)


def use_torchs_helpers(flatten):
    models = [torch.nn.ParameterList(mixed_params(torch.bfloat16)) for _ in range(2)]
    first, second = (muon(by_shape(model, split_sizes=(1, 1))) for model in models)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    before = train(first, list(models[0]), range(2))
    weights, state = copy.deepcopy(get_state_dict(models[0], first, options=options))
    assert_same(snapshot(first), before)
    set_state_dict(models[1], second, model_state_dict=weights, optim_state_dict=state, options=options)
    assert_same(train(second, list(models[1]), [2]), train(first, list(models[0]), [2]))


@pytest.mark.parametrize("flatten", [False, True])
def test_torchs_helpers_change_nothing_and_resume_exactly(ranks, flatten):
    ranks.run(2, use_torchs_helpers, flatten)


def edit_the_state():
    job = Job(mixed_params()).run([0])
    state, oracle, (assigned, halved, deleted, *_) = job.optimizer.state, job.oracle, job.params
    state[assigned]["momentum_buffer"] = oracle.momenta[assigned] = torch.ones(6, 20)
    state[halved]["momentum_buffer"].mul_(0.5), oracle.momenta[halved].mul_(0.5)
    del state[deleted], oracle.momenta[deleted], oracle.steps[deleted]
    job.run([1])
    state["tokens"], state[assigned]["note"] = 7, "kept"
    other = muon(by_shape(copies := clones(job.params)))
    other.load_state_dict(job.optimizer.state_dict())
    assert (other.state["tokens"], other.state[copies[0]]["note"]) == (7, "kept")


@pytest.mark.parametrize("size", [1, 2])
def test_the_state_can_be_edited_and_added_to(ranks, size):
    ranks.run(size, edit_the_state)


@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.AdamW])
def test_it_goes_on_from_the_state_of_torchs_optimizers(kind):
    theirs = kind(params := CPU.params((12, 20), (20, 12)), lr=0.03, weight_decay=0.2)
    run(theirs, params, range(3))
    ours = muon([{"params": (copies := clones(params)), "use_muon": kind is torch.optim.Muon}])
    ours.load_state_dict(theirs.state_dict())
    start = clones(params)
    run(theirs, params, [3]), run(ours, copies, [3])
    for index, (param, twin, first) in enumerate(zip(params, copies, start, strict=True)):
        for key in theirs.state[param]:
            close(ours.state_dict()["state"][index][key], theirs.state[param][key])
        assert (twin - param).norm() < (0.03 if kind is torch.optim.Muon else 1e-4) * (param - first).norm()


def test_state_of_another_rule_or_shape_changes_nothing():
    job = Job(mixed_params()).run([0])
    before, groups = (
        snapshot(job.optimizer),
        lambda: [{"params": g["params"]} for g in by_shape(mixed_params())],
    )
    for adam in (MegatronFusedAdam(groups()), DistributedFusedAdam(groups())):
        with pytest.raises(ValueError, match="Group 0 was saved by Muon, and here Adam"):
            adam.load_state_dict(job.optimizer.state_dict())
        with pytest.raises(ValueError, match="Group 0 was saved by another rule, and here Muon"):
            job.optimizer.load_state_dict(adam.state_dict())
    for entry, message in [
        ({"momentum_buffer": torch.ones(5, 24)}, r"parameter 2 of group 0.*shape \(5, 24\)"),
        ({"step": 1, "exp_avg": torch.ones(24, 5)}, "not from Muon"),
    ]:
        saved = job.optimizer.state_dict()
        saved["state"][2], saved["param_groups"][0]["lr"] = entry, 5.0
        with pytest.raises(ValueError, match=message):
            job.optimizer.load_state_dict(saved)
    assert_same(snapshot(job.optimizer), before)
    assert job.optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("kind", [MegatronFusedAdam, DistributedFusedAdam])
@pytest.mark.parametrize("filled_in", [False, True])
def test_an_adam_still_ignores_muons_keys_in_its_groups(kind, filled_in):
    groups = by_shape(params := mixed_params(), ns_steps=5)
    if filled_in:
        torch.optim.Muon(groups[:1])  # writes its defaults into the group
    adam = kind(groups)
    run(adam, params, [0])
    adam.load_state_dict(saved := copy.deepcopy(adam.state_dict()))
    assert saved["format_version"] == 1
    assert_same(adam.state_dict()["state"], saved["state"])


def test_a_use_muon_that_an_adam_ignored_is_not_loaded():
    adam = MegatronFusedAdam(by_shape(params := mixed_params()))
    run(adam, params, [0])
    ours = muon(by_shape(copies := clones(params), use_muon=False))
    ours.load_state_dict(adam.state_dict())
    run(adam, params, [1]), run(ours, copies, [1])
    torch.testing.assert_close(copies, params)


def load_the_fixture():
    saved = torch.load(FIXTURE, weights_only=True)
    for state_dict in (saved["full"], saved["shards"][world()[0]]):
        params = clones(saved["weights"])
        optimizer = muon(by_shape(params, split_sizes=(1, 1)), max_norm=1.0)
        optimizer.load_state_dict(state_dict)
        assert_same(optimizer.state_dict()["state"], saved["full"]["state"])
        torch.testing.assert_close(train(optimizer, params, [2])["weights"], saved["next_weights"])


def test_format_2_with_muon(ranks):
    ranks.run(2, load_the_fixture)
