"""The scale's sequence, and both scalers with our optimizers."""

import copy
import random
import warnings

import pytest
import torch

from nemo_optim import GradScaler, MixedPrecisionOptimizer
from tests.support.oracle import close
from tests.support.targets import CPU, Target, assert_same, fill_grads

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop", "ignore:Gradients overflowed")
OPTIMIZERS = {
    "fused": lambda params, **options: CPU.adam(params, **options),
    "wrapped": lambda params, **options: MixedPrecisionOptimizer(torch.optim.AdamW(params), **options),
}
every_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
every_scaler = pytest.mark.parametrize("kind", [GradScaler, torch.amp.GradScaler], ids=["ours", "torch"])


def scales(scaler, pattern, build=CPU.adam, device="cpu"):
    """The scale after each step. In the pattern, x overflows and . does not."""
    (param,) = Target("auto", device).params(2)
    optimizer, result = build([param]), []
    for event in pattern:
        optimizer.zero_grad()
        scaler.scale(param.sum() * (torch.inf if event == "x" else 1e-3)).backward()
        scaler.step(optimizer)
        scaler.update()
        result.append(scaler.get_scale())
    return result


@pytest.mark.parametrize(
    ("options", "pattern", "expected"),
    [
        ({"hysteresis": 2}, "x.x.x", [16, 16, 8, 8, 4]),
        ({"hysteresis": 2, "consecutive_hysteresis": True}, "x.x.xxx", [16, 16, 16, 16, 16, 8, 4]),
        ({"hysteresis": 2, "growth_interval": 2}, "xx..xx", [16, 8, 8, 16, 16, 8]),
        ({"min_scale": 5}, "xxx", [8, 5, 5]),
        ({"max_scale": 40, "growth_interval": 1}, "...x", [32, 40, 40, 20]),
        ({"growth_factor": 1, "backoff_factor": 1, "growth_interval": 1}, ".x.", [16, 16, 16]),
        ({"growth_factor": 2.0**120, "growth_interval": 1}, "..", [2.0**124] * 2),
    ],
)
def test_sequences(options, pattern, expected, device):
    assert scales(GradScaler(device, 16, **options), pattern, device=device) == expected


@pytest.mark.parametrize("build", [CPU.adam, torch.optim.SGD, lambda p: torch.optim.AdamW(p, fused=True)])
def test_hysteresis_one_is_torchs_scaler(build):
    pattern = random.Random(0).choices("x...", k=50)
    ours, theirs = (kind("cpu", 2.0**20, growth_interval=3) for kind in (GradScaler, torch.amp.GradScaler))
    assert scales(ours, pattern, build) == scales(theirs, pattern, torch.optim.SGD)


@every_optimizer
def test_torchs_scaler_hears_of_overflows(build):
    assert scales(torch.amp.GradScaler("cpu", 16.0, growth_interval=2), "x..", build) == [8, 8, 16]


def test_endless_overflow_stops_at_the_floor_and_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert scales(GradScaler("cpu", 4), "x" * 20) == [2] + [1] * 19
    assert ["at its floor" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("cut", range(1, 8))
def test_saved_in_the_middle_of_overflows(cut):
    pattern = "xxxx..xx.xxx"
    options = {"hysteresis": 3, "growth_interval": 2, "min_scale": 3, "max_scale": 20}
    first, fresh, used = GradScaler("cpu", 16, **options), GradScaler("cpu"), GradScaler("cpu")
    scales(first, pattern[:cut])
    scales(used, "x")
    for scaler in (fresh, used):
        scaler.load_state_dict(first.state_dict())
    rest = scales(GradScaler("cpu", 16, **options), pattern)[cut:]
    assert [scales(scaler, pattern[cut:]) for scaler in (fresh, used, copy.deepcopy(first))] == [rest] * 3


def test_state_moves_to_and_from_torchs_scaler():
    ours, theirs = GradScaler("cpu", hysteresis=2), torch.amp.GradScaler("cpu", 32.0, growth_interval=7)
    ours.load_state_dict(theirs.state_dict())
    assert (scales(ours, "xx"), ours.get_growth_interval()) == ([32, 16], 7)
    theirs.load_state_dict(ours.state_dict())
    assert theirs.get_scale() == 16


@pytest.mark.parametrize("damage", [{"scale": -1.0}, {"hysteresis": 0}, {"format_version": 2}], ids=str)
def test_bad_state_changes_nothing(damage):
    scaler = GradScaler("cpu", 8)
    before = scaler.state_dict()
    with pytest.raises(ValueError, match=r"scale must|hysteresis must|Upgrade"):
        scaler.load_state_dict(GradScaler("cpu", 64, hysteresis=3).state_dict() | damage)
    assert scaler.state_dict() == before


@every_scaler
@every_optimizer
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("scale", [1024.0, 65536.0])
def test_gradients_are_unscaled_once_and_before_the_clip(kind, build, explicit, scale):
    params = CPU.params(2, dtype=torch.bfloat16) + CPU.params(2)
    optimizer, scaler = build(params, max_norm=1.0), kind("cpu", scale)
    for _ in range(4):  # micro-batches
        scaler.scale(sum(param.float().sum() for param in params) / 16).backward()
    if explicit:
        scaler.unscale_(optimizer)
        assert params[0].grad.tolist() == [0.25, 0.25]
    scaler.step(optimizer)
    assert float(optimizer.last_step.grad_norm) == 0.5
    for param in params:
        close(optimizer.state[param]["exp_avg"], torch.full((2,), 0.025))


@every_scaler
def test_an_overflow_seen_by_unscale_counts_even_if_a_clip_hides_it(kind):
    (param,) = CPU.params(2)
    optimizer, scaler = CPU.adam([param]), kind("cpu", 8.0)
    scaler.scale(param.sum() * torch.inf).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_value_([param], 1.0)
    scaler.step(optimizer)
    scaler.update()
    assert (bool(optimizer.last_step.skipped), scaler.get_scale()) == (True, 4)


@every_scaler
def test_explicit_unscaling_of_main_grad_works_or_is_refused(kind):
    (param,) = CPU.params(1)
    optimizer, scaler = CPU.adam([param]), kind("cpu", 8.0)
    param.main_grad = scaler.scale(torch.ones(1))
    scaler.unscale_(optimizer)
    if kind is GradScaler:
        scaler.step(optimizer)
        assert float(optimizer.last_step.grad_norm) == 1
    else:
        with pytest.raises(RuntimeError, match="main_grad"):
            scaler.step(optimizer)


def test_explicit_unscaling_of_fp16_warns():
    (param,) = CPU.params(1, dtype=torch.float16)
    param.grad = torch.full_like(param, 2.0**15)
    with pytest.warns(UserWarning, match="loses the small values"):
        GradScaler("cpu", 2.0**30).unscale_(CPU.adam([param]))
    assert float(param.grad) == 2.0**-15


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_the_attributes_that_torchs_scaler_may_set(found_inf):
    (param,) = CPU.params(1)
    optimizer = CPU.adam([param])
    param.grad, optimizer.grad_scale, optimizer.found_inf = (
        torch.ones(1),
        torch.tensor(4.0),
        torch.tensor(found_inf),
    )
    optimizer.step()
    assert float(optimizer.state[param]["exp_avg"]) == pytest.approx(0 if found_inf else 0.025)


def test_two_optimizers_skip_apart_and_back_off_once():
    params = CPU.params(2, 2)
    optimizers, scaler = [CPU.adam([param]) for param in params], GradScaler("cpu", 8)
    fill_grads(params)
    params[1].grad[0] = torch.nan
    for optimizer in optimizers:
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizers[0])
    scaler.update()
    assert ([bool(o.last_step.skipped) for o in optimizers], scaler.get_scale()) == ([False, True], 4)


def test_disabled_it_passes_through():
    (param,) = CPU.params(1)
    optimizer, scaler = CPU.adam([param]), GradScaler("cpu", enabled=False)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_same(optimizer.last_step.grad_norm, torch.tensor(1.0))


@pytest.mark.parametrize(
    "options",
    [
        {"init_scale": 0},
        {"init_scale": 1e40},
        {"growth_factor": 0.5},
        {"backoff_factor": 2},
        {"growth_interval": 0},
        {"hysteresis": 1.5},
        {"min_scale": 1e9},
        {"max_scale": 2},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GradScaler("cpu", **options)
