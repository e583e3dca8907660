"""The wrapper and its accelerator in one process."""

import copy
import math

import pytest
import torch
from accelerate import Accelerator

from nemo_optim import AccumulatingGradScaler, GradScaler
from nemo_optim.integrations.accelerate import AcceleratedOptimizer
from tests.integrations.accelerate_jobs import KINDS, Job, Plain, build, launched
from tests.support.oracle import close
from tests.support.targets import assert_same, snapshot

GRADIENT = torch.tensor([3.0, 4.0])
SCALERS = [GradScaler, torch.amp.GradScaler]
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _launched():
    with launched():
        yield


class Tiny:
    """One weight, whose gradient has norm 5."""

    def __init__(self, kind="fused", accelerator=None, scaler=None, **options):
        self.accelerator = accelerator or Accelerator(cpu=True)
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.inner = build(kind, [self.weight], **options)
        self.optimizer = AcceleratedOptimizer(self.inner, self.accelerator, scaler=scaler)

    def backward(self, factor=1.0):
        self.accelerator.backward(self.weight @ GRADIENT * factor)

    def step(self):
        """Returns the norm of the gradient that Adam was given."""
        before = self._moment()
        self.optimizer.step()
        self.weight.grad = None  # as the model's zero_grad does
        return pytest.approx(float((self._moment() - 0.9 * before).norm()) * 10, rel=1e-5)

    def _moment(self):
        return self.optimizer.state_dict()["state"].get(0, {}).get("exp_avg", torch.zeros(2)).clone()


@every_kind
@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_plain_loop(kind):
    job = Job(kind, scaler=torch.amp.GradScaler("cpu", 1024.0)).epoch(overflows=[0]).epoch()
    job.check(Plain(1, epochs=2, overflows=[0]))


@every_kind
def test_nothing_happens_on_an_accumulation_step(kind):
    tiny = Tiny(kind, Accelerator(cpu=True, gradient_accumulation_steps=2), GradScaler("cpu", 8.0))
    before = snapshot(tiny.optimizer)
    with tiny.accelerator.accumulate():
        tiny.backward()
        tiny.accelerator.unscale_gradients()
        assert tiny.accelerator.clip_grad_norm_(tiny.weight, 2.0) == 0
        tiny.optimizer.step(lambda: pytest.fail("the closure ran"))
        tiny.optimizer.zero_grad()
    assert_same(snapshot(tiny.optimizer)["weights"], before["weights"])
    with tiny.accelerator.accumulate():
        tiny.backward()
        assert tiny.step() == 2
    assert tiny.optimizer.grad_norm == 5


@every_kind
def test_the_tightest_clip_is_applied_once_and_forgotten(kind):
    tiny = Tiny(kind)
    for limit in (3.0, 2.0, 4.0, math.inf):
        tiny.optimizer.prepare_clip_grad_norm(iter([tiny.weight]), limit)
    tiny.backward()
    assert tiny.step() == 2
    tiny.backward()
    assert tiny.step() == 5
    tiny.backward(math.inf)
    tiny.accelerator.clip_grad_norm_([tiny.weight], 1.0)
    tiny.step()
    assert tiny.optimizer.step_was_skipped
    tiny.backward()
    assert tiny.step() == 5
    assert not tiny.optimizer.step_was_skipped


@every_kind
@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("unscales", [0, 1, 2])
def test_a_small_gradient_at_a_large_scale_is_not_clipped(kind, scaler, unscales):
    tiny = Tiny(kind, scaler=scaler("cpu", 65536.0))
    for _ in range(2):
        tiny.backward(0.1)
        for _ in range(unscales):
            tiny.accelerator.unscale_gradients()
        if unscales and kind != "distributed":
            close(tiny.weight.grad, GRADIENT * 0.1)
        assert float(tiny.accelerator.clip_grad_norm_([tiny.weight], 1.0)) == pytest.approx(0.5)
        assert tiny.step() == 0.5


@every_kind
def test_a_limit_in_two_places(kind):
    tiny = Tiny(kind, max_norm=2.0)
    tiny.backward()
    with pytest.raises(ValueError, match=r"limit of 1\.0.*max_norm=2\.0"):
        tiny.accelerator.clip_grad_norm_([tiny.weight], 1.0)
    assert tiny.accelerator.clip_grad_norm_([tiny.weight], math.inf) == 5
    assert tiny.accelerator.clip_grad_norm_([tiny.weight], 2.0) == 5
    assert tiny.step() == 2


@every_kind
@pytest.mark.parametrize("scaler", SCALERS)
def test_a_backward_pass_after_an_unscale(kind, scaler):
    tiny = Tiny(kind, scaler=scaler("cpu", 1024.0))
    for _ in range(2):
        tiny.backward()
        tiny.accelerator.unscale_gradients()
    assert tiny.step() == 10


@every_kind
@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize(("factor", "scale"), [(1.0, 1024), (math.inf, 512)])
def test_a_loop_that_looks_at_a_window_and_drops_it(kind, scaler, unscales, factor, scale):
    tiny = Tiny(kind, scaler=scaler("cpu", 1024.0))
    tiny.backward(factor)
    if unscales:
        tiny.accelerator.unscale_gradients()
    else:
        tiny.accelerator.clip_grad_norm_([tiny.weight], math.inf)
    tiny.optimizer.zero_grad()
    tiny.backward()
    assert tiny.step() == 5
    assert tiny.accelerator.scaler.get_scale() == scale


@every_kind
@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_by_value_bounds_the_true_gradient(kind, scaled):
    tiny = Tiny(kind, scaler=GradScaler("cpu", 8.0, enabled=scaled))
    tiny.backward()
    tiny.accelerator.clip_grad_value_([tiny.weight], 3.5)
    assert tiny.step() == pytest.approx(math.hypot(3, 3.5), rel=1e-4)


@every_kind
@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_by_value_does_not_hide_an_overflow(kind, scaled):
    tiny = Tiny(kind, scaler=GradScaler("cpu", 8.0, enabled=scaled))
    for factor in (math.inf, 1.0):
        tiny.backward(factor)
        tiny.accelerator.clip_grad_value_([tiny.weight], 1.0)
    assert tiny.step() == 0
    assert tiny.optimizer.step_was_skipped


def test_clipping_by_value_reaches_main_grad_and_other_optimizers():
    tiny, other = Tiny(), torch.nn.Parameter(torch.ones(2))
    tiny.accelerator.prepare(torch.optim.SGD([other]))
    tiny.weight.main_grad, other.grad = GRADIENT.clone(), GRADIENT.clone()
    tiny.accelerator.clip_grad_value_([tiny.weight, other], 3.5)
    assert tiny.weight.main_grad.tolist() == other.grad.tolist() == [3, 3.5]


@every_kind
def test_a_limit_set_on_the_wrapper(kind):
    tiny = Tiny(kind)
    tiny.optimizer.max_norm = 2.0
    tiny.backward()
    assert tiny.step() == 2


@pytest.mark.parametrize("own", [1.0, 4.0])
def test_a_clip_asked_of_the_sharded_optimizer_too(own):
    tiny = Tiny("distributed")
    tiny.backward()
    tiny.inner.clip_grad_norm(own)
    tiny.accelerator.clip_grad_norm_([tiny.weight], 2.0)
    assert tiny.step() == min(own, 2)


@every_kind
def test_another_optimizer_steps_between_an_unscale_and_a_backward_pass(kind):
    first = Tiny(scaler=GradScaler("cpu", 1024.0))
    second = Tiny(kind, first.accelerator)
    first.backward(), second.backward()
    first.accelerator.unscale_gradients()
    assert first.step() == 5
    second.backward()
    assert second.step() == 10


@every_kind
def test_a_closure(kind):
    tiny = Tiny(kind)
    assert tiny.optimizer.step(lambda: tiny.backward() or "loss") == "loss"
    assert tiny.optimizer.grad_norm == 5


@pytest.mark.parametrize("scaler", SCALERS)
def test_two_optimizers_share_a_scale(scaler):
    first = Tiny(scaler=scaler("cpu", 8.0, growth_interval=1))
    second, accelerator = Tiny("torch", first.accelerator), first.accelerator
    schedule = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(second.inner, 0.5))
    accelerator.backward(first.weight.sum() * math.inf + second.weight @ GRADIENT)
    with pytest.raises(ValueError, match="belong to 2 optimizers"):
        accelerator.clip_grad_norm_([first.weight, second.weight], 1.0)
    first.step()
    assert second.step() == 5
    schedule.step()
    assert (accelerator.scaler.get_scale(), schedule.get_last_lr()) == (4, [0.005])
    for _ in range(2):  # the other now rests
        first.backward()
        assert first.step() == 5
    assert accelerator.scaler.get_scale() == 8


@every_kind
@pytest.mark.parametrize("unscaled", [False, True])
def test_gradients_that_wait_follow_the_scale_that_another_optimizer_moves(kind, unscaled):
    first = Tiny(scaler=GradScaler("cpu", 8.0, growth_interval=1))
    second = Tiny(kind, first.accelerator)
    second.backward()
    if unscaled:
        first.accelerator.unscale_gradients(second.optimizer)
    first.backward()
    assert first.step() == 5
    second.backward()
    assert first.accelerator.scaler.get_scale() == 16
    assert second.step() == 10


def test_other_optimizers_and_accelerators_are_left_alone():
    class Own(Accelerator):
        def clip_grad_norm_(self, *args):
            return -super().clip_grad_norm_(*args)

    tiny, weight = (
        Tiny(accelerator=Own(cpu=True), scaler=GradScaler("cpu", 8.0)),
        torch.ones(2).requires_grad_(),
    )
    tiny.accelerator.prepare(torch.optim.SGD([weight]))
    tiny.accelerator.backward((weight + tiny.weight) @ GRADIENT)
    assert tiny.accelerator.clip_grad_norm_([weight], 1.0) == -5
    close(weight.grad, GRADIENT / 5)
    assert_same(tiny.weight.grad, GRADIENT * 8)
    assert tiny.accelerator.clip_grad_norm_([tiny.weight], 1.0) == -5
    assert type(Accelerator(cpu=True)) is Accelerator


def test_prepare_returns_the_one_wrapper(tmp_path):
    tiny = Tiny("torch")
    assert tiny.accelerator.prepare(tiny.optimizer, tiny.inner) == (tiny.optimizer, tiny.optimizer)
    tiny.accelerator.free_memory()
    assert tiny.accelerator.prepare(tiny.optimizer) is tiny.optimizer
    tiny.accelerator.save_state(tmp_path)
    assert [path.name for path in tmp_path.glob("optimizer*")] == ["optimizer.bin"]


def test_a_save_inside_a_window_warns(tmp_path):
    tiny = Tiny(accelerator=Accelerator(cpu=True, gradient_accumulation_steps=2))
    with tiny.accelerator.accumulate(), pytest.warns(UserWarning, match="middle of an accumulation window"):
        tiny.accelerator.save_state(tmp_path)


def test_mistakes():
    tiny, fresh = Tiny("distributed"), build("torch", [torch.ones(2).requires_grad_()])
    accelerator, optimizer = tiny.accelerator, tiny.optimizer
    other, replaced = Accelerator(cpu=True), [torch.nn.Parameter(tiny.weight.detach().clone())]
    for error, message, mistake in [
        (TypeError, "must be an Accelerator", lambda: AcceleratedOptimizer(fresh, True)),
        (TypeError, "must be a torch optimizer", lambda: AcceleratedOptimizer([], accelerator)),
        (TypeError, "must be a GradScaler", lambda: AcceleratedOptimizer(fresh, accelerator, scaler=8)),
        (
            ValueError,
            "one scaler",
            lambda: AcceleratedOptimizer(fresh, accelerator, scaler=GradScaler("cpu")),
        ),
        (
            TypeError,
            "Use nemo_optim.GradScaler",
            lambda: AcceleratedOptimizer(fresh, other, scaler=AccumulatingGradScaler("cpu")),
        ),
        (ValueError, "bucket_cap_mb", lambda: AcceleratedOptimizer(fresh, accelerator, bucket_cap_mb=0)),
        (ValueError, "wrapped already", lambda: AcceleratedOptimizer(tiny.inner, accelerator)),
        (ValueError, "wrapped already", lambda: AcceleratedOptimizer(other.prepare(fresh), accelerator)),
        (ValueError, "another accelerator", lambda: other.prepare(optimizer)),
        (ValueError, "leaves out parameter 0", lambda: optimizer.prepare_clip_grad_norm([], 1.0)),
        (ValueError, "norm_type", lambda: accelerator.clip_grad_norm_([tiny.weight], 1.0, math.inf)),
        (ValueError, "max_norm", lambda: accelerator.clip_grad_norm_([tiny.weight], -1.0)),
        (ValueError, "may have been replaced", lambda: optimizer.prepare_clip_grad_norm(replaced, 1.0)),
        (TypeError, "cannot be copied", lambda: copy.deepcopy(optimizer)),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    tiny.backward()
    assert tiny.step() == 5
