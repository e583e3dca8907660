"""The shared suite: every backend against torch's Adam in float64."""

import random

import pytest
import torch

from nemo_optim import GradScaler
from tests.support.layouts import LAYOUTS
from tests.support.oracle import Oracle, master_of, step_both
from tests.support.targets import FLOATS, assert_same, fill_grads, snapshot

SHAPES = [(), (1,), (0,), (3, 0), (7,), (64,), (33, 5), (2, 3, 4, 5), (2049,), (70, 61)]


def random_param(rng, device):
    values = torch.randn(rng.choice(SHAPES)).to(device, rng.choice(FLOATS))
    return torch.nn.Parameter(rng.choice(LAYOUTS)(values))


def random_settings(rng):
    return {
        "lr": rng.choice([0.0, 1e-4, 1e-2]),
        "betas": rng.choice([(0.9, 0.999), (0.0, 0.5), (0.95, 0.9999)]),
        "eps": rng.choice([1e-8, 1e-3]),
        "weight_decay": rng.choice([0.0, 0.1]),
    }


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_strides_dtypes_and_options(target, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups = [
        {"params": [random_param(rng, target.device) for _ in range(count)], **random_settings(rng)}
        for count in (3, rng.randrange(4))
    ]
    max_norm, scale = rng.choice([0.0, 0.5, 1e3]), rng.choice([1.0, 128.0, 1000.0])
    optimizer = target.adam(
        groups,
        max_norm=max_norm,
        adam_w_mode=rng.random() < 0.7,
        capturable=rng.random() < 0.5,
        store_param_remainders=rng.random() < 0.7,
    )
    oracle, scaler = Oracle(optimizer, max_norm), GradScaler(target.device, scale, 1.0, 1.0)
    for _ in range(4):
        for param in oracle.copies:
            values = torch.randn(param.shape, device=target.device) * scale
            param.grad = param.main_grad = None
            if (draw := rng.random()) < 0.5:
                param.grad = rng.choice(LAYOUTS)(values.to(param.dtype))
            elif draw < 0.85:
                param.main_grad = rng.choice(LAYOUTS)(values.to(rng.choice([param.dtype, torch.float32])))
        optimizer.param_groups[0]["lr"] = rng.choice([1e-3, 3e-3])
        oracle.step(scale)
        scaler.step(optimizer)
        scaler.update()
        oracle.check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_tensors_of_several_chunks(target, dtype):
    params = target.params(65536 + 2048 + 5, 9, dtype=dtype)
    optimizer = target.adam(params, weight_decay=0.1, max_norm=1.0)
    oracle = Oracle(optimizer, 1.0)
    for _ in range(2):
        fill_grads(params)
        step_both(optimizer, oracle)


def test_bias_correction_can_be_turned_off(target):
    (param,) = target.params(50)
    start = param.detach().double()
    fill_grads([param])
    target.adam([param], lr=0.1, bias_correction=False).step()
    g = param.grad.double()
    expected = start - 0.1 * (0.1 * g) / ((0.001 * g * g).sqrt() + 1e-8)
    torch.testing.assert_close(param.double(), expected, rtol=1e-6, atol=1e-7)


def test_one_norm_over_all_groups(target):
    large, small = target.params(1, 1)
    large.grad, small.grad = torch.full_like(large, 4), torch.full_like(small, 3)
    optimizer = target.adam([{"params": [large]}, {"params": [small]}], max_norm=1.0)
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == 5
    moments = [float(optimizer.state[p]["exp_avg"]) for p in (large, small)]
    assert moments == pytest.approx([0.08, 0.06], rel=1e-5)


@pytest.mark.parametrize("remainders", [True, False])
def test_small_updates_add_up_in_the_master(target, remainders):
    param = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16, device=target.device))
    param.grad = torch.ones_like(param)
    optimizer = target.adam([param], lr=1e-4, store_param_remainders=remainders)
    for _ in range(100):
        optimizer.step()
    assert master_of(param, optimizer.state[param]).tolist() == pytest.approx([0.99] * 4, abs=1e-5)
    assert (param < 1).all()


def test_without_masters_the_weight_is_rounded_each_step(target):
    params = target.params(300, dtype=torch.bfloat16) + target.params(300, dtype=torch.float16)
    wide = [torch.nn.Parameter(p.detach().float()) for p in params]
    optimizers = target.adam(params, lr=0.01, master_weights=False), target.adam(wide, lr=0.01)
    for _ in range(3):
        fill_grads(params)
        for param, copy in zip(params, wide, strict=True):
            copy.data, copy.grad = param.detach().float(), param.grad.float()
        for optimizer in optimizers:
            optimizer.step()
        assert_same(params, [copy.to(param.dtype) for param, copy in zip(params, wide, strict=True)])
    assert all(set(state) == {"step", "exp_avg", "exp_avg_sq"} for state in optimizers[0].state.values())


@pytest.mark.parametrize(
    ("dtype", "remainders"),
    [(torch.float32, True), (torch.float16, True), (torch.bfloat16, True), (torch.bfloat16, False)],
)
@pytest.mark.parametrize("route", ["copy_", "data.copy_", "data="])
def test_edited_weights_are_what_the_next_step_starts_from(target, dtype, remainders, route):
    (param,) = target.params(500, dtype=dtype)
    optimizer = target.adam([param], lr=0.01, store_param_remainders=remainders)
    fill_grads([param])
    optimizer.step()
    before = master_of(param, optimizer.state[param]).clone()
    edited = param.detach().clone()
    edited[:300] = torch.randn(300).to(param) + 10
    edited[:100] = 0
    with torch.no_grad():
        if route == "data=":
            param.data = edited.clone()
        else:
            (param if route == "copy_" else param.data).copy_(edited)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert_same(param.detach(), edited)
    after = master_of(param, optimizer.state[param])
    assert_same(after[300:], before[300:])
    if "remainder" not in optimizer.state[param]:
        assert_same(after[:300], edited[:300].float())


@pytest.mark.parametrize("when", [0, 3])
@pytest.mark.parametrize("how", ["added", "unfrozen"])
def test_late_parameters_get_state_and_join_the_norm(target, when, how):
    early, late = target.params(40, (5, 6), dtype=torch.bfloat16)
    late.requires_grad_(how == "added")
    optimizer = target.adam([early] if how == "added" else [early, late], max_norm=1.0)
    oracle = Oracle(optimizer, 1.0)
    for step in range(5):
        if step == when and how == "added":
            optimizer.add_param_group({"params": [late], "lr": 0.02})
        fill_grads([early, late.requires_grad_()] if step >= when else [early])
        step_both(optimizer, oracle)
    assert float(optimizer.state[late]["step"]) == 5 - when


def test_no_gradients_and_empty_groups(target):
    optimizer = target.adam([{"params": []}, {"params": target.params(3), "note": "kept"}], max_norm=1.0)
    step_both(optimizer, Oracle(optimizer, 1.0))
    assert not optimizer.state
    assert optimizer.param_groups[1]["note"] == "kept"


@pytest.mark.parametrize("value", [0.0, 300.0, 60000.0])
def test_zero_and_large_fp16_gradients(target, value):
    (param,) = target.params(1000, dtype=torch.float16)
    param.grad = torch.full_like(param, value)
    optimizer = target.adam([param], max_norm=1.0)
    step_both(optimizer, Oracle(optimizer, 1.0))
    assert not optimizer.last_step.skipped


@pytest.mark.parametrize("bad", [float("inf"), float("-inf"), float("nan"), 1e30])
@pytest.mark.parametrize("max_norm", [0.0, 1.0])
def test_an_overflow_changes_nothing(target, bad, max_norm):
    params = target.params(100, 4100, dtype=torch.bfloat16)
    optimizer = target.adam(params, weight_decay=0.1, max_norm=max_norm)
    fill_grads(params)
    optimizer.step()
    before = snapshot(optimizer)
    params[1].grad[-1] = bad
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_same(snapshot(optimizer), before)


def test_gradients_are_left_alone(target):
    params = target.params(30, (4, 5))
    fill_grads(params, 100)
    before = [param.grad.clone() for param in params]
    GradScaler(target.device, 8.0).step(target.adam(params, max_norm=0.1))
    assert_same([param.grad for param in params], before)


@pytest.mark.parametrize("adam_w_mode", [True, False])
def test_an_infinite_weight_stays_infinite(target, adam_w_mode):
    mask = torch.nn.Parameter(torch.tensor([-torch.inf, 1], dtype=torch.bfloat16, device=target.device))
    mask.grad = torch.zeros_like(mask)
    target.adam([mask], weight_decay=0.1, adam_w_mode=adam_w_mode).step()
    assert mask[0] == -torch.inf


def test_an_idle_moment_reaches_zero(target):
    (param,) = target.params(3)
    optimizer = target.adam([param])
    param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.state[param]["exp_avg"].fill_(1.2e-38)
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].count_nonzero() == 0
