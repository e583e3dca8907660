"""Saving, loading, and taking over from other optimizers."""

import io

import pytest
import torch

from tests.support.oracle import master_of
from tests.support.targets import CPU, FLOATS, assert_same, clones, run, snapshot


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("weights_first", [False, True])
def test_resuming_is_exact(target, capturable, weights_first):
    def build(**options):
        params = [p for dtype in FLOATS for p in target.params(100, dtype=dtype)]
        return params, target.adam(params, max_norm=1.0, capturable=capturable, **options)

    params, straight = build(lr=0.01, weight_decay=0.1)
    run(straight, params, range(5))
    weights, saved = clones(params), through_a_file(straight.state_dict())
    run(straight, params, range(5, 10))

    fresh, resumed = build()
    loads = [
        lambda: resumed.load_state_dict(saved),
        lambda: torch._foreach_copy_([p.data for p in fresh], weights),
    ]
    for load in reversed(loads) if weights_first else loads:
        with torch.no_grad():
            load()
    run(resumed, fresh, range(5, 10))
    assert_same(snapshot(resumed), snapshot(straight))
    assert saved["format_version"] == 1
    assert {state["exp_avg"].dtype for state in resumed.state.values()} == {torch.float32}


@pytest.mark.parametrize("remainders", [False, True])
def test_masters_move_between_their_two_forms_exactly(remainders):
    params = CPU.params(400_000, dtype=torch.bfloat16)  # enough for some masters to lie on a tie
    source = CPU.adam(params, store_param_remainders=remainders)
    run(source, params, range(2))
    copies = clones(params)
    other = CPU.adam(copies, store_param_remainders=not remainders)
    other.load_state_dict(source.state_dict())
    run(source, params, [2])
    run(other, copies, [2])
    assert source.state[params[0]].keys() != other.state[copies[0]].keys()
    assert_same(master_of(copies[0], other.state[copies[0]]), master_of(params[0], source.state[params[0]]))


def trained_torch(kind=torch.optim.AdamW, **options):
    params = CPU.params((4, 5), 7)
    optimizer = kind(params, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, **options)
    run(optimizer, params, range(3))
    return params, optimizer


def as_apex_fused(saved):
    group = {k: saved["param_groups"][0][k] for k in ("lr", "betas", "eps", "weight_decay", "params")}
    state = {i: {k: entry[k] for k in ("exp_avg", "exp_avg_sq")} for i, entry in saved["state"].items()}
    return {"state": state, "param_groups": [group | {"bias_correction": True, "step": 3}]}


def as_apex_distributed(saved, params):
    saved = as_apex_fused(saved)
    state = {i: entry | {"param": params[i].detach().clone()} for i, entry in saved["state"].items()}
    return saved | {"format": 2, "state": state | {"step": saved["param_groups"][0].pop("step")}}


@pytest.mark.parametrize("source", ["AdamW", "Adam", "fused AdamW", "apex", "apex distributed"])
def test_training_goes_on_as_it_would_have_there(source):
    kind = torch.optim.Adam if source == "Adam" else torch.optim.AdamW
    params, theirs = trained_torch(kind, fused=source == "fused AdamW")
    saved = theirs.state_dict()
    if source.startswith("apex"):
        saved = as_apex_fused(saved) if source == "apex" else as_apex_distributed(saved, params)
    copies = clones(params)
    ours = CPU.adam(copies)
    ours.load_state_dict(saved)
    run(ours, copies, range(3, 6))
    run(theirs, params, range(3, 6))
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))


def test_the_masters_of_apexs_distributed_adam_are_kept():
    params, theirs = trained_torch()
    halves = [torch.nn.Parameter(p.detach().bfloat16()) for p in params]
    ours = CPU.adam(halves)
    ours.load_state_dict(as_apex_distributed(theirs.state_dict(), params))
    ours.param_groups[0]["lr"] = 0.0
    run(ours, halves, [0])
    assert_same([master_of(p, ours.state[p]) for p in halves], [p.detach() for p in params])


def test_torch_loads_ours():
    params = CPU.params(6)
    ours = CPU.adam(params, weight_decay=0.1, capturable=True)
    run(ours, params, range(3))
    copies = clones(params)
    theirs = torch.optim.AdamW(copies)
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    run(ours, params, [3])
    run(theirs, copies, [3])
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][1].update(exp_avg_sq=torch.zeros(8)), r"'b'.*exp_avg_sq has shape \(8,\)"),
        (
            lambda s: s["state"][1].update(remainder=torch.zeros(7).bfloat16()),
            r"remainder of parameter 'b'.*cast",
        ),
        (lambda s: s["state"][1].pop("exp_avg_sq"), r"'b'.*not from an Adam"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"\[1\] parameters.*\[2\]"),
        (lambda s: s["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda s: s.update(format_version=3), "Upgrade"),
        (lambda s: s.pop("state"), "not an optimizer's state dict"),
    ],
)
@pytest.mark.parametrize("capturable", [False, True])
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message, capturable):
    saved = trained_torch()[1].state_dict()
    params = CPU.params((4, 5), 7)
    optimizer = CPU.adam(list(zip("ab", params, strict=True)), capturable=capturable)
    run(optimizer, params, [9])
    before = snapshot(optimizer)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize("capturable", [False, True])
def test_loading_the_state_from_before_the_first_step(capturable):
    params = CPU.params(30, dtype=torch.bfloat16)
    optimizer = CPU.adam(params, capturable=capturable)
    saved = optimizer.state_dict()
    run(optimizer, params, range(2))
    optimizer.load_state_dict(saved)
    copies = clones(params)
    fresh = CPU.adam(copies)
    run(optimizer, params, [2])
    run(fresh, copies, [2])
    assert_same(snapshot(optimizer), snapshot(fresh))


def test_dropping_loaded_masters_is_said():
    params = CPU.params(3, dtype=torch.float16)
    source = CPU.adam(params)
    run(source, params, [0])
    with pytest.warns(UserWarning, match="master weights are dropped"):
        CPU.adam(params, master_weights=False).load_state_dict(source.state_dict())
