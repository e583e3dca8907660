"""MegatronFusedAdam as a complete torch optimizer."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from torch.optim import lr_scheduler

from nemo_optim import MegatronFusedAdam
from tests.support.oracle import Oracle, master_of, step_both
from tests.support.targets import CPU, assert_same, clones, fill_grads, run, snapshot

both_modes = pytest.mark.parametrize("capturable", [False, True])


def test_positional_arguments_are_in_apex_order():
    parameters = inspect.signature(MegatronFusedAdam).parameters.values()
    assert " ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD) == (
        "params lr bias_correction betas eps adam_w_mode weight_decay amsgrad set_grad_none capturable "
        "master_weights"
    )


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 14), (torch.float16, 16), (torch.float32, 16)])
def test_bytes_a_parameter(dtype, size):
    (param,) = CPU.params(1000, dtype=dtype)
    optimizer = CPU.adam([param])
    run(optimizer, [param], [0])
    assert sum(t.nbytes for t in (param, param.grad, *optimizer.state[param].values())) == size * 1000 + 4


def test_closure_and_hooks():
    (param,) = CPU.params(3)
    optimizer, calls = CPU.adam([param]), []
    for event in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{event}_{when}_hook")(
                lambda *_, n=f"{when} {event}": calls.append(n)
            )

    def closure():
        calls.append("closure")
        param.sum().backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    optimizer.load_state_dict(optimizer.state_dict())
    assert float(optimizer.last_step.grad_norm) == pytest.approx(3**0.5)
    assert ", ".join(calls) == (
        "pre step, closure, post step, pre state_dict, post state_dict, "
        "pre load_state_dict, post load_state_dict"
    )


@both_modes
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_its_own_way(duplicate, capturable):
    params = CPU.params(20, dtype=torch.bfloat16)
    optimizer = CPU.adam(params, max_norm=0.5, capturable=capturable)
    lr_scheduler.StepLR(optimizer, 1)
    run(optimizer, params, [0])
    twin, before = duplicate(optimizer), snapshot(optimizer)
    twin.param_groups[0]["lr"] = 0.1
    run(twin, twin.param_groups[0]["params"], [1])
    assert_same(snapshot(optimizer), before)
    optimizer.param_groups[0]["lr"] = 0.1
    run(optimizer, params, [1])
    assert_same(snapshot(optimizer), snapshot(twin))


@both_modes
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]),
    ],
)
def test_torch_schedulers(schedule, capturable):
    params = CPU.params(20)
    copies = clones(params)
    ours, theirs = CPU.adam(params, lr=0.1, capturable=capturable), torch.optim.Adam(copies, lr=0.1)
    for optimizer, weights in ((ours, params), (theirs, copies)):
        scheduler = schedule(optimizer)
        for seed in range(5):
            run(optimizer, weights, [seed])
            scheduler.step()
    torch.testing.assert_close(params, copies)


def test_a_learning_rate_that_was_read_keeps_its_value():
    group = CPU.adam(CPU.params(2), lr=0.5, capturable=True).param_groups[0]
    base = group["lr"]
    for factor in (0.5, 0.25, 1.0):
        group["lr"] = base * factor
        assert float(group["lr"]) == 0.5 * factor
    group["lr"] = 2.0
    group["lr"] *= 2
    assert (float(base), float(group["lr"])) == (0.5, 4.0)


@both_modes
def test_the_callers_learning_rate_tensor_is_read_at_each_step(capturable):
    params, lr = CPU.params(5), torch.tensor(0.1)
    optimizer = CPU.adam(params, lr=lr, capturable=capturable)
    oracle = Oracle(optimizer)
    for value in (0.5, 0.25):
        lr.fill_(value)
        assert optimizer.param_groups[0]["lr"] == value
        fill_grads(params)
        step_both(optimizer, oracle)


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_zero_grad(set_grad_none):
    plain, wrapped = CPU.params(2, 2)
    plain.grad, wrapped.main_grad = torch.ones(2), torch.ones(2)
    CPU.adam([plain, wrapped], set_grad_none=set_grad_none).zero_grad()
    assert plain.grad is None if set_grad_none else plain.grad.count_nonzero() == 0
    assert wrapped.main_grad.count_nonzero() == 0


@pytest.mark.parametrize("first", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("second", [torch.float32, torch.float16, torch.bfloat16])
def test_the_model_is_cast_between_steps(first, second):
    layer = torch.nn.Linear(8, 8, bias=False).to(first)
    optimizer = CPU.adam(layer.parameters())
    run(optimizer, [layer.weight], [0])
    cast = layer.to(second).weight.detach().clone()
    optimizer.param_groups[0]["lr"] = 0.0
    run(optimizer, [layer.weight], [1])
    state = optimizer.state[layer.weight]
    assert_same(layer.weight.detach(), cast)
    assert (len(state), float(state["step"])) == (3 if second == torch.float32 else 4, 2)
    torch.testing.assert_close(master_of(layer.weight, state).to(second), cast)


def test_cleared_state_starts_afresh():
    params = CPU.params(4)
    optimizer = CPU.adam(params)
    run(optimizer, params, range(3))
    optimizer.state.clear()
    step_both(optimizer, Oracle(optimizer))


def test_last_step_is_not_overwritten_by_the_next():
    params = CPU.params(4)
    optimizer = CPU.adam(params)
    kept = []
    for value in (1.0, torch.inf):
        params[0].grad = torch.full((4,), value)
        optimizer.step()
        kept.append(optimizer.last_step)
    assert [(float(norm), bool(skipped)) for norm, skipped in kept] == [(2, False), (torch.inf, True)]
    assert [(t.shape, t.dtype) for t in kept[0]] == [((), torch.float32), ((), torch.bool)]


def test_endless_skipping_warns_once():
    (param,) = CPU.params(2)
    param.grad = torch.full((2,), torch.nan)
    optimizer = CPU.adam([param])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(30):
            optimizer.step()
    assert ["in a row were skipped" in str(warning.message) for warning in caught] == [True]


def test_a_default_dtype_does_not_leak_in():
    params = CPU.params(9, dtype=torch.bfloat16)
    optimizer = CPU.adam(params, max_norm=1.0)
    oracle = Oracle(optimizer, 1.0)
    fill_grads(params)
    oracle.step()
    torch.set_default_dtype(torch.bfloat16)
    try:
        optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    oracle.check()


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1.0},
        {"lr": "1e-3"},
        {"lr": float("nan")},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": -1.0},
        {"weight_decay": -1.0},
        {"amsgrad": True},
        {"max_norm": -1.0},
        {"norm_type": 1},
        {"backend": "cuda"},
        {"model_parallel_group": "tp"},
        {"store_param_remainders": True, "master_weights": False},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MegatronFusedAdam(CPU.params(2), **options)


@pytest.mark.parametrize("extra", [{"lr": -1}, {"max_norm": 2.0}, {"maximize": True}], ids=str)
def test_a_bad_group_is_not_added(extra):
    optimizer = CPU.adam(CPU.params(2), max_norm=1.0)
    with pytest.raises(ValueError, match=next(iter(extra))):
        optimizer.add_param_group({"params": CPU.params(2), **extra})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    "weight",
    [torch.ones(2, dtype=torch.float64), torch.ones(2, dtype=torch.complex64), torch.ones(1).expand(3)],
)
def test_a_weight_that_cannot_be_stepped_is_refused_by_name(weight):
    with pytest.raises(ValueError, match=r"parameter 'head\.weight'"):
        CPU.adam([("head.weight", torch.nn.Parameter(weight))])


@pytest.mark.parametrize("fault", ["sparse", "complex64"])
def test_a_gradient_that_cannot_be_used_is_refused_by_name(target, fault):
    good, bad = target.params(4, 4)
    optimizer = target.adam([("good", good), ("bad", bad)])
    run(optimizer, [good, bad], [0])
    before = snapshot(optimizer)
    bad.main_grad = bad.grad.to_sparse() if fault == "sparse" else bad.grad.to(torch.complex64)
    with pytest.raises(ValueError, match=f"'bad'.*{fault}"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
