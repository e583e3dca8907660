"""Windows of local steps, without hivemind."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from nemo_optim import AccumulatingGradScaler, DistributedFusedAdam, GradScaler, MixedPrecisionOptimizer
from nemo_optim.parallel.gradients import reduce_data_parallel_grads
from tests.support.oracle import Oracle, close
from tests.support.targets import CPU, FLOATS, Target, assert_same, snapshot

PATIENCE = 60
OPTIMIZERS = {
    "fused": CPU.adam,
    "sharded": DistributedFusedAdam,
    "wrapped": lambda params: MixedPrecisionOptimizer(torch.optim.AdamW(params)),
    "torch": torch.optim.AdamW,
    "torch-fused": lambda params: torch.optim.AdamW(params, fused=True),
}
every_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)


def backward(scaler, param, value):
    scaler.scale(param.float().sum() * value).backward()


def play(scaler, optimizer, pattern, value=1.0, explicit=False):
    """The scale after each step. `.` is a local step and `G` a global one; `x` and `X` overflow."""
    (param,), scales = optimizer.param_groups[0]["params"], []
    for event in pattern:
        backward(scaler, param, torch.inf if event in "xX" else value)
        with scaler.running_global_step() if event in "GX" else nullcontext():
            if explicit:
                assert scaler.unscale_(optimizer) is scaler.unscale_(optimizer) is (event in "GX")
            assert scaler.step(optimizer) is (event in "GX")
        assert scaler.update() is (event != ".")
        if event in "GX":
            optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales


def assert_stepped_once_on(optimizer, gradient):
    (state,) = optimizer.state_dict()["state"].values()
    assert float(state["step"]) == 1
    close(state["exp_avg"], torch.full(state["exp_avg"].shape, 0.1 * gradient))
    close(state["exp_avg_sq"], torch.full(state["exp_avg"].shape, 0.001 * gradient**2))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("max_norm", [0.0, 1.0])
def test_windows_follow_the_oracle(dtype, max_norm, device):
    params = Target("auto", device).params((5, 3), 7, dtype=dtype)
    optimizer = CPU.adam(params, lr=0.01, weight_decay=0.1, max_norm=max_norm)
    scaler, oracle = AccumulatingGradScaler(device, 256, growth_interval=1), Oracle(optimizer, max_norm)
    sums = {param: torch.zeros_like(param) for param in params}
    for event in "..G.x..G.X.G":
        # Eighths add up exactly in every dtype, so the oracle needs neither `.grad` nor the scale.
        grads = {param: torch.randint(-8, 9, param.shape).to(param) / 8 for param in params}
        if event in "xX":
            grads[params[1]][3] = torch.nan
        scaler.scale(sum((param * grad).float().sum() for param, grad in grads.items())).backward()
        sums = {param: sums[param] + grads[param] for param in params}
        with scaler.running_global_step() if event in "GX" else nullcontext():
            scaler.step(optimizer)
        scaler.update()
        if event in "GX":
            oracle.step(gradient=sums.get)
            oracle.check()
            optimizer.zero_grad()
        if event != ".":
            sums = {param: torch.zeros_like(param) for param in params}
    assert scaler.get_scale() == 512


@every_optimizer
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(("pattern", "count"), [("G", 1), ("...G", 4), ("..x.G", 2), ("..X..G", 3)])
def test_one_unscale_of_what_follows_the_last_overflow(build, explicit, pattern, count):
    optimizer = build(CPU.params(3))
    play(AccumulatingGradScaler("cpu", 1024), optimizer, pattern, 0.25, explicit)
    assert_stepped_once_on(optimizer, 0.25 * count)


@pytest.mark.parametrize("build", [CPU.adam, torch.optim.AdamW])
def test_local_steps_change_nothing(build):
    (param,) = params = CPU.params(3)
    optimizer, scaler = build(params), AccumulatingGradScaler("cpu", 16, growth_interval=1)
    before = snapshot(optimizer), scaler.state_dict()
    play(scaler, optimizer, "...", explicit=True)
    assert param.grad.tolist() == [48] * 3
    assert_same((snapshot(optimizer), scaler.state_dict()), before)


@pytest.mark.parametrize("build", [CPU.adam, torch.optim.AdamW])
def test_a_clip_asked_for_on_every_local_step_happens_once(build):
    (param,) = params = CPU.params(4)
    optimizer, scaler = build(params), AccumulatingGradScaler("cpu", 1024)
    for last in (False, False, True):
        backward(scaler, param, 1.0)
        with scaler.running_global_step() if last else nullcontext():
            if scaler.unscale_(optimizer):
                assert torch.nn.utils.clip_grad_norm_(params, 1.0) == 6
            scaler.step(optimizer)
        scaler.update()
    assert_stepped_once_on(optimizer, 0.5)


@pytest.mark.parametrize("build", [CPU.adam, torch.optim.SGD])
@pytest.mark.parametrize(
    ("options", "pattern", "expected"),
    [
        ({"growth_interval": 1}, "..G..G", [16, 16, 32, 32, 32, 64]),
        ({"growth_interval": 2}, "..G..G", [16, 16, 16, 16, 16, 32]),
        ({"growth_interval": 2}, "G.x.G.G", [16, 16, 8, 8, 8, 8, 16]),
        ({}, "xX.x", [8, 4, 4, 2]),
        ({"hysteresis": 2}, "x.Gx", [16, 16, 16, 8]),
        ({"hysteresis": 2, "consecutive_hysteresis": True}, "x.Gx", [16, 16, 16, 16]),
        # A sum that always overflows at the third local step must not be forgiven for ever.
        ({"hysteresis": 2, "consecutive_hysteresis": True}, "..x..x", [16, 16, 16, 16, 16, 8]),
        ({"max_scale": 20, "growth_interval": 1}, ".G", [16, 20]),
    ],
)
def test_sequences(build, options, pattern, expected):
    assert play(AccumulatingGradScaler("cpu", 16, **options), build(CPU.params(2)), pattern) == expected


def test_an_overflow_that_hysteresis_forgives_still_discards():
    optimizer, scaler = CPU.adam(CPU.params(2)), AccumulatingGradScaler("cpu", 16, hysteresis=2)
    assert play(scaler, optimizer, "..x.G") == [16] * 5
    assert_stepped_once_on(optimizer, 2.0)


def test_the_floor_warns():
    with pytest.warns(RuntimeWarning, match="at its floor"):
        assert play(AccumulatingGradScaler("cpu", 2), CPU.adam(CPU.params(2)), "x.x") == [1, 1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["fused", "wrapped"])
def test_fp16_gradients_too_small_to_unscale_in_place(name):
    optimizer = OPTIMIZERS[name](CPU.params(3, dtype=torch.float16))
    play(AccumulatingGradScaler("cpu", 2.0**24), optimizer, "..G", 2.0**-30)
    assert_stepped_once_on(optimizer, 3 * 2.0**-30)


def test_fp16_with_torchs_optimizer_and_a_sum_that_overflows():
    param = torch.zeros(2, dtype=torch.float16, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([param], lr=1.0), AccumulatingGradScaler("cpu", 2.0**15)
    for finite in (True, False):
        backward(scaler, param, 1.0)
        assert scaler.are_grads_finite(optimizer) is finite
        assert scaler.update() is not finite
    assert play(scaler, optimizer, "..G") == [2.0**14] * 3
    assert param.tolist() == [-3, -3]


@every_optimizer
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_are_grads_finite(build, value):
    params = CPU.params(70, 0, 2)
    optimizer, scaler = build(params), AccumulatingGradScaler("cpu", 16)
    assert scaler.are_grads_finite(optimizer)
    backward(scaler, params[1], 1.0)
    backward(scaler, params[2], 1.0)
    assert scaler.are_grads_finite(optimizer)
    backward(scaler, params[0][33], value)
    assert not scaler.are_grads_finite(optimizer)
    assert not scaler.are_grads_finite(optimizer)
    assert (scaler.update(), scaler.get_scale(), scaler.are_grads_finite(optimizer)) == (True, 8, True)


def test_update_checks_by_itself():
    (param,) = params = CPU.params(2)
    optimizer, scaler = CPU.adam(params), AccumulatingGradScaler("cpu", 16)
    play(scaler, optimizer, ".")
    backward(scaler, param, torch.inf)
    assert (scaler.update(), scaler.get_scale(), param.grad) == (True, 8, None)


def test_a_global_step_that_the_caller_leaves_out_after_an_overflow():
    (param,) = params = CPU.params(2)
    optimizer, scaler = CPU.adam(params), AccumulatingGradScaler("cpu", 16)
    backward(scaler, param, torch.inf)
    with scaler.running_global_step():
        assert not scaler.are_grads_finite(optimizer)
        assert (scaler.update(), scaler.get_scale(), param.grad) == (True, 8, None)


def test_main_grad_is_checked_and_discarded():
    (param,) = params = CPU.params(2, dtype=torch.bfloat16)
    optimizer, scaler = CPU.adam(params), AccumulatingGradScaler("cpu", 16)
    param.main_grad = torch.tensor([1.0, torch.inf])
    scaler.step(optimizer)
    assert (scaler.update(), scaler.get_scale(), param.main_grad.tolist()) == (True, 8, [0, 0])


def test_sparse_gradients_with_torchs_optimizer():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer, scaler = torch.optim.SGD(table.parameters(), lr=1.0), AccumulatingGradScaler("cpu", 16)
    for last, factor in [(False, torch.inf), (False, 1), (True, 1)]:
        scaler.scale(table(torch.tensor([1, 1, 2])).sum() * factor).backward()
        with scaler.running_global_step() if last else nullcontext():
            scaler.step(optimizer)
        scaler.update()
    assert table.weight.flatten().tolist() == [0, -4, -2]


@every_optimizer
def test_disabled_it_keeps_the_windows(build):
    optimizer = build(CPU.params(2))
    assert play(AccumulatingGradScaler("cpu", enabled=False), optimizer, ".x..G", explicit=True) == [1] * 5
    assert_stepped_once_on(optimizer, 3.0)


def test_two_optimizers_share_one_scale():
    params = CPU.params(2, 2)
    fast, slow = (CPU.adam([param]) for param in params)
    scaler, scales = AccumulatingGradScaler("cpu", 16, growth_interval=1), []
    for values, ending in [((torch.inf, 1), []), ((1, 1), [fast]), ((1, 1), [fast]), ((1, 1), [fast, slow])]:
        for optimizer, param, value in zip((fast, slow), params, values, strict=True):
            backward(scaler, param, value)
            with scaler.running_global_step() if optimizer in ending else nullcontext():
                scaler.step(optimizer)
        scaler.update()
        for optimizer in ending:
            optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [8, 8, 8, 16]
    assert_stepped_once_on(slow, 3.0)


@pytest.mark.parametrize("stop", range(1, 9))
@pytest.mark.parametrize("route", ["state_dict", "copy"])
def test_a_scaler_saved_in_the_middle_of_a_window(stop, route):
    def make():
        return AccumulatingGradScaler("cpu", 64, growth_interval=2, hysteresis=2), CPU.adam(CPU.params(2))

    pattern = ".x.G.x.G.G.x.G"
    (scaler, optimizer), (resumed, twin) = make(), make()
    play(scaler, optimizer, pattern[:stop])
    (param,), (other,) = optimizer.param_groups[0]["params"], twin.param_groups[0]["params"]
    other.data, other.grad = param.detach().clone(), copy.deepcopy(param.grad)
    twin.load_state_dict(optimizer.state_dict())
    if route == "copy":
        resumed = copy.deepcopy(scaler)
    else:
        torch.save(scaler.state_dict(), file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert play(resumed, twin, pattern[stop:]) == play(scaler, optimizer, pattern[stop:])
    assert_same(snapshot(twin), snapshot(optimizer))


@pytest.mark.parametrize(
    "set_scale",
    [
        AccumulatingGradScaler.update,
        lambda s, scale: s.load_state_dict(GradScaler("cpu", scale).state_dict()),
    ],
    ids=["update", "load"],
)
@pytest.mark.parametrize(("before", "scale", "count"), [("..", 4, 2), ("..", 16, 4), (".x", 4, 2)])
@pytest.mark.filterwarnings("error")
def test_setting_the_scale_never_mixes_two(set_scale, before, scale, count):
    optimizer, scaler = CPU.adam(CPU.params(2)), AccumulatingGradScaler("cpu", 16)
    play(scaler, optimizer, before)
    with pytest.warns(UserWarning, match="discarded") if (before, scale) == ("..", 4) else nullcontext():
        set_scale(scaler, scale)
    assert play(scaler, optimizer, ".G") == [scale] * 2
    assert_stepped_once_on(optimizer, count)


def test_an_unscale_that_no_step_followed_is_forgotten():
    (param,) = params = CPU.params(2)
    optimizer, scaler = CPU.adam(params), AccumulatingGradScaler("cpu", 16)
    backward(scaler, param, 1.0)
    with scaler.running_global_step():
        scaler.unscale_(optimizer)
    scaler.update()
    optimizer.zero_grad()
    play(scaler, optimizer, ".G")
    assert_stepped_once_on(optimizer, 2.0)


def test_mistakes_are_refused_and_change_nothing():
    (param,) = params = CPU.params(2)
    optimizer, scaler = CPU.adam(params), AccumulatingGradScaler("cpu", 16, growth_interval=1)
    with pytest.raises(ValueError, match="process_group must be"):
        AccumulatingGradScaler("cpu", process_group=[0])
    backward(scaler, param, 1.0)
    with pytest.raises(ValueError, match="closure"):
        scaler.step(optimizer, lambda: None)
    with pytest.raises(ValueError, match="new_scale must be"):
        scaler.update(-1.0)
    with scaler.running_global_step():
        scaler.step(optimizer)
        for call in (scaler.step, scaler.unscale_):
            with pytest.raises(RuntimeError, match="update"):
                call(optimizer)
    with pytest.raises(RuntimeError, match="update"):
        scaler.step(optimizer)
    assert (scaler.update(), scaler.get_scale()) == (True, 32)
    assert_stepped_once_on(optimizer, 1.0)


class Offloader(torch.optim.Optimizer):
    """Hands every second local step's window to an optimizer with weights of its own."""

    def __init__(self, param, inner, submit):
        super().__init__([param], {})
        self.param, self.opt, self.submit, self.count = param, inner, submit, 0

    def step(self, grad_scaler):
        self.count = self.count + 1 if grad_scaler.are_grads_finite(self) else 0
        if self.count == 2:
            with grad_scaler.running_global_step():
                grad_scaler.unscale_(self)
            self.opt.param_groups[0]["params"][0].grad = self.param.grad.clone()
            self.param.grad, self.count = None, 0
            self.submit()


def global_step(scaler, optimizer):
    with scaler.running_global_step():
        scaler.step(optimizer)
        return scaler.update()


@pytest.mark.parametrize("build", [CPU.adam, torch.optim.AdamW])
@pytest.mark.parametrize("held", ["before", "during"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_overflow_does_not_disturb_a_step_on_another_thread(build, held, by_hand):
    param, twin = CPU.params(2, 2)
    inner, scaler = build([twin]), AccumulatingGradScaler("cpu", 16, growth_interval=1)
    arrived, go, futures = threading.Event(), threading.Event(), []

    def hold(*_):
        arrived.set()
        assert go.wait(PATIENCE)

    def delayed():
        with scaler.running_global_step():
            hold() if held == "before" else inner.register_step_pre_hook(hold)
            return global_step(scaler, inner)

    def local(value):
        backward(scaler, param, value)
        scaler.step(outer)
        scaler.update()
        return scaler.get_scale()

    with ThreadPoolExecutor(1) as pool:
        if by_hand:
            outer = torch.optim.SGD([param])
            local(1.0)
            backward(scaler, param, 1.0)
            twin.grad, param.grad = param.grad, None
            with scaler.running_global_step():
                scaler.unscale_(inner)
            scaler.update()
            futures.append(pool.submit(delayed))
        else:
            outer = Offloader(param, inner, lambda: futures.append(pool.submit(delayed)))
            local(1.0), local(1.0)
        assert arrived.wait(PATIENCE)
        try:
            assert [local(1.0), local(torch.inf), local(1.0)] == [32, 16, 16]
        finally:
            go.set()
        assert futures[0].result(PATIENCE) is False
    assert_stepped_once_on(inner, 2.0)
    # The step that has just ended must not grow the scale in the middle of this window.
    assert (scaler.update(), scaler.get_scale(), param.grad.tolist()) == (False, 16, [16, 16])


@pytest.mark.parametrize("build", [CPU.adam, torch.optim.AdamW])
def test_a_delayed_step_that_is_skipped_leaves_the_next_window_alone(build):
    param, twin = CPU.params(2, 2)
    inner, scaler = build([twin]), AccumulatingGradScaler("cpu", 16)
    outer, before = Offloader(param, inner, lambda: None), twin.tolist()
    for _ in range(3):
        backward(scaler, param, 1.0)
        scaler.step(outer)
        scaler.update()
    twin.grad[0] = torch.nan  # as from averaging with others
    with ThreadPoolExecutor(1) as pool:
        pool.submit(global_step, scaler, inner).result(PATIENCE)
    assert twin.tolist() == before
    assert (scaler.update(), scaler.get_scale(), param.grad.tolist()) == (False, 16, [16, 16])


def test_a_whole_global_step_on_another_thread():
    (param,) = params = CPU.params(2)
    optimizer, scaler = CPU.adam(params), AccumulatingGradScaler("cpu", 16, growth_interval=1)
    play(scaler, optimizer, "..")
    backward(scaler, param, 1.0)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(global_step, scaler, optimizer).result(PATIENCE)
    assert scaler.get_scale() == 32
    assert_stepped_once_on(optimizer, 3.0)


def test_a_thread_cannot_unscale_again_through_another_optimizer():
    params, scaler = CPU.params(2), AccumulatingGradScaler("cpu", 16)
    first, second = torch.optim.SGD(params), torch.optim.SGD(params)
    backward(scaler, params[0], 1.0)
    with scaler.running_global_step():
        scaler.unscale_(first)
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="unscaled twice"):
        pool.submit(global_step, scaler, second).result(PATIENCE)
    assert params[0].grad.tolist() == [1, 1]


def one_rank_overflows(name):
    optimizer, scaler = OPTIMIZERS[name](CPU.params(3)), AccumulatingGradScaler("cpu", 16, growth_interval=1)
    (param,), rank, scales = optimizer.param_groups[0]["params"], dist.get_rank(), []
    for event in ".x.X..G":
        backward(scaler, param, torch.inf if event in "xX" and rank == 1 else 1.0 + rank)
        if event == "G" and name != "sharded":
            reduce_data_parallel_grads([param])
        with scaler.running_global_step() if event in "GX" else nullcontext():
            scaler.step(optimizer)
        assert scaler.update() is (event != ".")
        scales.append(scaler.get_scale())
    assert scales == [16, 8, 8, 4, 4, 4, 8]
    assert_stepped_once_on(optimizer, 4.5)


def ranks_apart():
    scaler = AccumulatingGradScaler("cpu", 16, process_group=dist.new_subgroups(1)[0])
    return play(scaler, CPU.adam(CPU.params(2)), ["..G", "x"][dist.get_rank()])


@pytest.mark.parametrize("name", ["fused", "sharded", "torch"])
def test_an_overflow_on_one_rank_discards_the_window_on_all(ranks, name):
    ranks.run(2, one_rank_overflows, name)


def test_ranks_outside_the_group_go_their_own_way(ranks):
    assert ranks.run(2, ranks_apart) == [[16, 16, 16], [8]]
