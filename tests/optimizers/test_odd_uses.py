"""Unusual things that honest programs do to gradients, settings and state."""

import io

import numpy as np
import pytest
import torch

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam, MixedPrecisionOptimizer
from tests.support.oracle import master_of
from tests.support.targets import CPU, assert_same, fill_grads, run, snapshot


def wrapped(params, backend="auto", capturable=False, **options):
    return MixedPrecisionOptimizer(torch.optim.AdamW(params, weight_decay=0, **options), backend=backend)


every_optimizer = pytest.mark.parametrize("build", [MegatronFusedAdam, DistributedFusedAdam, wrapped])
both_modes = pytest.mark.parametrize("capturable", [False, True])


@every_optimizer
def test_gradients_that_autograd_left_lazy(target, build):
    real, negated, flat = (torch.ones(1, device=target.device, requires_grad=True) for _ in range(3))
    optimizer = build([real, negated, flat], lr=0.25, backend=target.backend)
    weight = torch.tensor([3 + 4j], device=target.device)
    ((torch.complex(real, negated).conj() * weight).real + torch.sgn(flat)).sum().backward()
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == 5
    assert torch.cat([real, negated, flat]).tolist() == pytest.approx([0.75, 0.75, 1])


def test_a_lazy_main_grad_is_refused(compiled):
    (param,) = compiled.params(4)
    param.main_grad = torch.ones_like(param)._neg_view()
    with pytest.raises(ValueError, match=r"parameter 0 of group 0.*lazy"):
        compiled.adam([param]).step()


@every_optimizer
def test_a_first_step_in_inference_mode(build):
    params = CPU.params(4, dtype=torch.bfloat16)
    optimizer = build(params, capturable=True, backend="torch")
    for inference in (True, False):
        optimizer.zero_grad()
        fill_grads(params)
        with torch.inference_mode(inference):
            optimizer.step()
    assert float(optimizer.state_dict()["state"][0]["step"]) == 2


@both_modes
def test_groups_never_come_to_share_a_learning_rate(capturable):
    optimizer = CPU.adam(CPU.params(1), lr=0.1, capturable=capturable)
    optimizer.add_param_group({"params": CPU.params(1), "lr": optimizer.param_groups[0]["lr"]})
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda _: 0.5])
    for group in optimizer.param_groups:
        group["lr"] = optimizer.param_groups[0]["initial_lr"]
    optimizer.step()
    schedule.step()
    lrs = [(float(group["lr"]), float(group["initial_lr"])) for group in optimizer.param_groups]
    assert lrs == [(0.1, 0.1), (0.05, 0.1)]


@both_modes
def test_the_callers_learning_rate_tensor_survives_a_load(capturable):
    lr, groups = torch.tensor(1.0), [{"params": CPU.params(1)} for _ in range(2)]
    optimizer = CPU.adam(groups, lr=lr, capturable=capturable)
    saved = CPU.adam([{"params": CPU.params(1)} for _ in range(2)], lr=0.5).state_dict()
    optimizer.load_state_dict(saved)
    assert float(lr) == 0.5
    assert all(group["lr"] is lr for group in optimizer.param_groups)
    saved["param_groups"][1]["lr"] = 0.25
    optimizer.load_state_dict(saved)
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 0.25]


@both_modes
@pytest.mark.parametrize("setting", [{"betas": (1.0, 0.9)}, {"maximize": True}, {"eps": -1}], ids=str)
def test_a_bad_setting_assigned_later_is_refused(capturable, setting):
    params = CPU.params(4)
    optimizer = CPU.adam(params, capturable=capturable)
    run(optimizer, params, [0])
    before = snapshot(optimizer)

    def assign_and_step():
        optimizer.param_groups[0].update(setting)
        optimizer.step()

    with pytest.raises(ValueError, match=next(iter(setting))):
        assign_and_step()
    assert_same(snapshot(optimizer), before)


def test_numpy_settings_load_safely():
    file, lr = io.BytesIO(), np.float64(0.1)
    optimizer = CPU.adam(CPU.params(1), lr=lr, betas=np.array([0.5, 0.75]), eps=np.float32(1))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["param_groups"][0]["betas"] == (0.5, 0.75)


def test_state_that_is_reset_by_hand_gets_its_master_back():
    param = torch.nn.Parameter(torch.ones(4, dtype=torch.float16))
    param.grad, optimizer = torch.ones_like(param), CPU.adam([param], lr=1e-4)
    optimizer.step()
    optimizer.state[param] = {"step": 0, "exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros(4)}
    for _ in range(100):
        optimizer.step()
    torch.testing.assert_close(master_of(param, optimizer.state[param]), torch.full((4,), 0.99))
    optimizer.state[param]["step"] = 0
    optimizer.step()
    assert float(optimizer.state[param]["step"]) == 1


@every_optimizer
@pytest.mark.parametrize("other", [torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adagrad])
def test_another_optimizers_state_is_refused_and_changes_nothing(build, other):
    params, theirs = CPU.params(4, dtype=torch.bfloat16), CPU.params(4)
    optimizer, source = build(params), other(theirs, lr=9.0)
    run(optimizer, params, [0])
    run(source, theirs, [0])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="not from"):
        optimizer.load_state_dict(source.state_dict())
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3
    assert optimizer.param_groups[0]["params"][0] is params[0]
