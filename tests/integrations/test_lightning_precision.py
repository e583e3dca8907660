"""FusedPrecision on one process, against a plain loop."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import grad_norm

from nemo_optim import AccumulatingGradScaler, GradScaler, MixedPrecisionOptimizer
from nemo_optim.integrations.lightning import FusedPrecision
from tests.integrations.lightning_support import (
    OPTIMIZERS,
    PRECISIONS,
    SCALE,
    Model,
    PlainLoop,
    halving,
    loader,
    loss_of,
    outcome,
    plugin,
    same,
    tidy,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("error:This step.s gradients", "error:Detected call of")
every_kind = pytest.mark.parametrize("kind", OPTIMIZERS)


@pytest.fixture(autouse=True)
def _tidy():
    with tidy():
        yield


def fit(model, precision, count, overflow=None, ckpt_path=None, **options):
    fitted = trainer(precision, **options)
    fitted.fit(model, loader(count, overflow), ckpt_path=ckpt_path)
    return fitted


@every_kind
@pytest.mark.parametrize("precision", PRECISIONS)
def test_accumulation_a_short_last_window_a_clip_and_an_overflow(precision, kind):
    fitted = fit(Model(kind), precision, 11, 4, accumulate_grad_batches=3, gradient_clip_val=3.0)
    plain = PlainLoop(precision, 11, 4, window=3, clip=3.0, sharded=kind == "sharded")
    assert plain.norms[0] > 3 > plain.norms[3]
    assert plain.norms[1] is None
    plain.check(fitted)


@every_kind
@pytest.mark.parametrize("precision", ["bf16-true", "16-mixed", "16-true"])
def test_clipping_by_value_does_not_hide_an_overflow(precision, kind):
    class OneInf(Model):
        """No NaN, which would outlast a clamp."""

        def on_fit_start(self):
            self.net[2].bias.register_hook(lambda g: g + (math.inf if self.global_step == 1 else 0))

    fitted = fit(OneInf(kind), precision, 3, gradient_clip_val=0.125, gradient_clip_algorithm="value")
    PlainLoop(precision, 3, 1, value=0.125).check(fitted)


@pytest.mark.parametrize("kind", ["fused", "sharded"])
def test_a_limit_on_both_the_trainer_and_the_optimizer(kind):
    PlainLoop("16-mixed", 2, clip=0.5).check(
        fit(Model(kind, max_norm=0.5), "16-mixed", 2, gradient_clip_val=0.5)
    )
    for algorithm in ("norm", "value"):
        model = Model(kind, max_norm=0.5)
        with pytest.raises(ValueError, match=r"gradient_clip_val .* 2\.0.*max_norm=0\.5"):
            fit(model, "16-mixed", 2, gradient_clip_val=2.0, gradient_clip_algorithm=algorithm)
        same(model.state_dict(), Model().state_dict())


def test_a_limit_on_both_the_trainer_and_clip_grad_norm():
    class Clips(Model):
        def on_before_optimizer_step(self, optimizer):
            optimizer.clip_grad_norm(0.5)

    for limit in (0.5, None):
        PlainLoop("16-true", 2, clip=0.5).check(fit(Clips("sharded"), "16-true", 2, gradient_clip_val=limit))
    with pytest.raises(ValueError, match=r"limit of 2\.0.*clip_grad_norm asked for 0\.5"):
        fit(Clips("sharded"), "16-true", 2, gradient_clip_val=2.0)


@every_kind
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_training_step_that_returns_none(kind):
    omit = (1, 2, 3, 4)  # the end of a window, a whole window, and the start of one

    class Omits(Model):
        def training_step(self, batch, index):
            return None if index in omit else super().training_step(batch, index)

    fitted = fit(Omits(kind), "16-mixed", 6, accumulate_grad_batches=2)
    PlainLoop("16-mixed", 6, window=2, omit=omit).check(fitted)


@every_kind
def test_the_hook_before_the_step_sees_true_gradients(kind):
    seen = []

    class Watch(pl.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            whole = kind != "sharded"
            seen.append(float(grad_norm(model, 2)["grad_2.0_norm_total"] if whole else optimizer.grad_norm()))

    fitted = fit(Model(kind), "16-mixed", 3, 1, gradient_clip_val=0.5, callbacks=[Watch()])
    plain = PlainLoop("16-mixed", 3, 1, clip=0.5)
    plain.check(fitted)
    assert seen[::2] == pytest.approx(plain.norms[::2], rel=1e-5)


def test_fp16_gradients_stay_scaled_for_a_hook_and_it_is_told():
    class Looks(Model):
        def on_before_optimizer_step(self, optimizer):
            pass

    with pytest.warns(UserWarning, match="still multiplied") as caught:
        fitted = fit(Looks(), "16-true", 3)
    assert sum("still multiplied" in str(warning.message) for warning in caught) == 1
    PlainLoop("16-true", 3).check(fitted)


class Manual(Model):
    """Windows of four batches, with the clip asked for on each batch."""

    def __init__(self, kind):
        super().__init__(kind)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        self.manual_backward(loss_of(self.net, batch) / 4)
        self.clip_gradients(optimizer, 0.5)
        if index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
            if not optimizer.last_step.skipped:
                self.lr_schedulers().step()


@every_kind
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_manual_optimization(precision, kind):
    plain = PlainLoop(precision, 12, 5, window=4, clip=0.5, sharded=kind == "sharded")
    plain.check(fit(Manual(kind), precision, 12, 5))


def test_a_forward_pass_after_a_manual_step_has_the_new_weights():
    class Twice(Manual):
        def training_step(self, batch, index):
            before = loss_of(self.net, batch)
            self.manual_backward(before)
            self.optimizers().step()
            assert loss_of(self.net, batch) < before

    assert fit(Twice("fused"), "bf16-mixed", 1).global_step == 1


@every_kind
def test_the_scale_moves_between_the_steps_of_two_optimizers(kind):
    class Two(Manual):
        def configure_optimizers(self):
            return [OPTIMIZERS[kind](self.net[layer].parameters()) for layer in (0, 2)]

        def training_step(self, batch, index):
            first, second = self.optimizers()
            self.manual_backward(loss_of(self.net, batch))
            first.step()
            first.zero_grad()
            if index % 2:  # its window spans a change of scale too
                second.step()
                second.zero_grad()

    def run(scaler):
        return outcome(fit(Two(kind), FusedPrecision("32-true", scaler), 4))

    scaled, plain = run(GradScaler("cpu", init_scale=4, growth_interval=1)), run(None)
    assert scaled["scale"] == 4 * 2**6
    same(scaled["state"], plain["state"])


def test_epoch_and_plateau_schedulers():
    fitted = fit(Model(interval="epoch"), "bf16-true", 2, 1, max_epochs=2)  # each epoch ends on a skip
    assert outcome(fitted)["lr"] == [0.01 / 4]

    class Plateau(Model):
        def training_step(self, batch, index):
            self.log("flat", 1.0)
            return super().training_step(batch, index)

        def configure_optimizers(self):
            optimizer = OPTIMIZERS["fused"](self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "interval": "step", "monitor": "flat"}]

    fitted = fit(Plateau(), "bf16-true", 4, 3)
    assert outcome(fitted)["lr"] == [0.01 / 4]
    assert fitted.lr_scheduler_configs[0].frequency == 1


@every_kind
@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_resuming_is_exact(precision, kind, tmp_path):
    def run(epochs, ckpt_path=None):
        scaling = plugin(precision, hysteresis=2, growth_interval=5)
        return fit(Model(kind), scaling, 3, 1, ckpt_path, max_epochs=epochs)

    run(1).save_checkpoint(tmp_path / "half.ckpt")
    straight = outcome(run(2))
    assert all(state.keys() & {"master", "remainder"} for state in straight["state"][0].values())
    assert straight["scale"] == (SCALE / 2 if precision == "16-true" else 1)
    same(outcome(run(2, tmp_path / "half.ckpt")), straight)


def test_a_run_of_lightnings_own_plugin_resumes_with_its_scale(tmp_path):
    class Stock(Model):
        def on_train_batch_end(self, *_):
            pass

    stock = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
    fit(Stock("torch"), stock, 2).save_checkpoint(tmp_path / "stock.ckpt")
    found = outcome(fit(Model(), FusedPrecision(16), 2, None, tmp_path / "stock.ckpt", max_epochs=2))
    assert (found["scale"], float(found["state"][0][0]["step"])) == (8.0, 4)


def test_torchs_scaler_torchs_fused_adam_and_our_wrapper():
    class Wrapped(Model):
        def configure_optimizers(self):
            optimizer = MixedPrecisionOptimizer(OPTIMIZERS["torch"](self.parameters()))
            return [optimizer], [{"scheduler": halving(optimizer), "interval": "step"}]

    for model in (Model("sharded"), Model("torch", fused=True), Wrapped()):
        precision = FusedPrecision("16-mixed", torch.amp.GradScaler("cpu", init_scale=SCALE))
        PlainLoop("16-mixed", 3, 1, clip=0.5).check(fit(model, precision, 3, 1, gradient_clip_val=0.5))


@pytest.mark.parametrize("name", ["LBFGS", "SparseAdam"])
def test_unusual_optimizers_do_as_under_lightnings_own_plugin(name):
    class Lookup(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding.from_pretrained(torch.eye(4), False, sparse=name != "LBFGS")

        def training_step(self, batch, index):
            return (self.table(torch.tensor([0, 2, 2])) - batch[0][:3, :4]).square().sum()

        def configure_optimizers(self):
            return getattr(torch.optim, name)(self.parameters(), lr=0.1)

    ours = fit(Lookup(), FusedPrecision(32, GradScaler("cpu")), 2).lightning_module
    torch.testing.assert_close(ours.state_dict(), fit(Lookup(), None, 2).lightning_module.state_dict())
    assert not torch.equal(ours.table.weight, torch.eye(4))


def test_the_default_scaler_and_mistakes():
    scalers = [fit(Model(), FusedPrecision(precision), 1).scaler for precision in PRECISIONS]
    assert [type(scaler) is GradScaler and scaler.is_enabled() for scaler in scalers] == [0, 0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"one of 16-mixed.*'64-true'"):
        FusedPrecision("64-true")
    with pytest.raises(TypeError, match="scaler must be a GradScaler"):
        FusedPrecision("16-mixed", "cuda")
    with pytest.raises(TypeError, match=r"Use nemo_optim\.GradScaler"):
        FusedPrecision("16-mixed", AccumulatingGradScaler("cpu"))


@pytest.mark.parametrize("precision", ["32-true", None])
def test_the_sharded_optimizers_own_methods_work_through_lightnings_proxy(precision):
    class Direct(Manual):
        def training_step(self, batch, index):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss_of(self.net, batch) * 4)
            optimizer.unscale_grads(inv_scale=0.25)
            optimizer.clip_grad_norm(0.5)
            optimizer.step()
            self.lr_schedulers().step()

    PlainLoop("32-true", 3, clip=0.5).check(fit(Direct("sharded"), precision, 3))


def test_a_limit_set_through_lightnings_proxy():
    class Limited(Model):
        def on_train_start(self):
            self.optimizers().max_norm = 0.5

    PlainLoop("32-true", 3, clip=0.5).check(fit(Limited(), FusedPrecision("32-true"), 3))
