"""The wrapper, against the wrapped optimizer on fp32 copies."""

import copy

import pytest
import torch

from nemo_optim import GradScaler, MixedPrecisionOptimizer
from tests.support.oracle import Oracle, master_of, step_both
from tests.support.targets import CPU, FLOATS, Target, assert_same, clones, fill_grads, run, snapshot

INNER = {
    "adamw": lambda params: torch.optim.AdamW(params, lr=0.01),
    "fused adamw": lambda params: torch.optim.AdamW(params, lr=0.01, fused=True),
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    "adagrad": lambda params: torch.optim.Adagrad(params, lr=0.1),
    "adafactor": lambda params: torch.optim.Adafactor(params),
}
every_inner = pytest.mark.parametrize("inner", INNER.values(), ids=INNER)


def mixed(device="cpu"):
    return [p for dtype in FLOATS for p in Target("auto", device).params((6, 5), dtype=dtype)]


@every_inner
def test_it_steps_fp32_masters_on_unscaled_clipped_gradients(inner, device):
    params = mixed(device)
    wide = [torch.nn.Parameter(p.detach().float().clone()) for p in params]
    wrapper, plain, scaler = (
        MixedPrecisionOptimizer(inner(params), 0.5),
        inner(wide),
        GradScaler(device, 64.0),
    )
    for _ in range(4):
        fill_grads(params, 64)
        grads = [param.grad.clone() for param in params]
        for grad, master in zip(grads, wide, strict=True):
            master.grad = grad.float() / 64
        norm = torch.nn.utils.clip_grad_norm_(wide, 0.5)
        plain.step()
        scaler.step(wrapper)
        scaler.update()
        torch.testing.assert_close(wrapper.last_step.grad_norm, norm)
        assert_same([param.grad for param in params], grads)
    saved = wrapper.state_dict()["state"]
    for index, (param, master) in enumerate(zip(params, wide, strict=True)):
        torch.testing.assert_close(master_of(param, saved[index]), master.detach())
        assert_same(param.detach(), master_of(param, saved[index]).to(param.dtype))
        own = {} if param.dtype == torch.float32 else {"master": torch.empty(0)}
        torch.testing.assert_close(wrapper.state[param], plain.state[master] | own)


@every_inner
def test_resuming_is_exact(inner):
    params = mixed()
    straight = MixedPrecisionOptimizer(inner(params), 1.0)
    run(straight, params, range(3))
    copies = clones(params)
    resumed, twin = MixedPrecisionOptimizer(inner(copies), 1.0), copy.deepcopy(straight)
    resumed.load_state_dict(straight.state_dict())
    for optimizer in (straight, resumed, twin):
        run(optimizer, optimizer.param_groups[0]["params"], range(3, 6))
    assert_same([snapshot(resumed), snapshot(twin)], [snapshot(straight)] * 2)


@every_inner
def test_other_shapes_are_refused_by_name(inner):
    params = CPU.params((4, 5))
    source = MixedPrecisionOptimizer(inner(params))
    run(source, params, [0])
    other = MixedPrecisionOptimizer(inner([("head", *CPU.params((5, 4)))]))
    before = snapshot(other)
    with pytest.raises(ValueError, match="'head'"):
        other.load_state_dict(source.state_dict())
    assert_same(snapshot(other), before)


def test_skip_edit_added_group_main_grad_and_scheduler():
    params = mixed()
    wrapper = MixedPrecisionOptimizer(torch.optim.AdamW(params[:2], lr=0.1), 1.0)
    scheduler, oracle = torch.optim.lr_scheduler.ExponentialLR(wrapper, 0.5), Oracle(wrapper, 1.0)
    fill_grads(params)
    step_both(wrapper, oracle)
    scheduler.step()
    assert wrapper.optimizer.param_groups[0]["lr"] == 0.05
    params[0].grad[0, 0] = torch.inf
    step_both(wrapper, oracle)
    params[1].data.fill_(9)
    oracle.adopt_weights(params[1:2])
    wrapper.add_param_group({"params": params[2:]})
    wrapper.zero_grad()
    for param in params:
        param.main_grad = torch.randn(param.shape)
    step_both(wrapper, oracle)


def test_a_failing_inner_step_leaves_the_models_parameters_in_place():
    params = mixed()
    wrapper = MixedPrecisionOptimizer(torch.optim.SparseAdam(params))
    with pytest.raises(RuntimeError, match="dense gradients"):
        run(wrapper, params, [0])
    assert list(map(id, wrapper.param_groups[0]["params"])) == list(map(id, params))


@pytest.mark.parametrize("inner", [CPU.adam, torch.optim.LBFGS])
def test_what_cannot_be_wrapped_is_refused(inner):
    with pytest.raises(ValueError, match="unwrapped"):
        MixedPrecisionOptimizer(inner(CPU.params(2)))
