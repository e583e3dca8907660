"""Two real ranks: Zero2Strategy, and Lightning's own DDP."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import DoublePrecision

from nemo_optim.integrations.lightning import FusedPrecision, Zero2Strategy
from tests.integrations.lightning_support import (
    OPTIMIZERS,
    PRECISIONS,
    Model,
    PlainLoop,
    loader,
    loss_of,
    outcome,
    same,
    tidy,
    trainer,
)


@tidy()
def against_a_plain_loop(kind, strategy, precisions, options):
    for precision in precisions:
        fitted = trainer(precision, strategy, accumulate_grad_batches=3, gradient_clip_val=3.0)
        fitted.fit(Model(kind, **options), loader(11, overflow=4))
        plain = PlainLoop(precision, 11, 4, window=3, clip=3.0, sharded=kind == "sharded")
        assert plain.norms[0] > 3 > plain.norms[3]
        assert plain.norms[1] is None
        plain.check(fitted)


@pytest.mark.parametrize(
    ("kind", "strategy", "precisions", "options"),
    [
        ("sharded", "zero2", PRECISIONS, {}),
        ("fused", "ddp", PRECISIONS, {}),
        ("sharded", "zero2", ["16-true"], {"overlap_param_sync": True, "offload_fraction": 0.5}),
        ("sharded", "zero2", ["16-mixed"], {"overlap_grad_sync": False}),
        ("torch", "zero2", ["16-mixed", "bf16-true"], {}),
    ],
)
def test_each_precision_with_an_inf_on_one_rank(ranks, kind, strategy, precisions, options):
    ranks.run(2, against_a_plain_loop, kind, strategy, precisions, options)


@tidy()
def by_value_and_with_lightnings_precision_flag():
    fitted = trainer("16-mixed", "zero2", gradient_clip_val=0.125, gradient_clip_algorithm="value")
    fitted.fit(Model("sharded"), loader(3, overflow=1))
    PlainLoop("16-mixed", 3, 1, value=0.125).check(fitted)

    fitted = trainer(None, "zero2", gradient_clip_val=0.5)
    fitted.fit(Model("sharded"), loader(3, overflow=1))
    assert isinstance(fitted.precision_plugin, FusedPrecision)
    PlainLoop("32-true", 3, 1, clip=0.5).check(fitted)


def test_clipping_by_value_and_with_no_plugin_given(ranks):
    ranks.run(2, by_value_and_with_lightnings_precision_flag)


@tidy()
def under_stock_ddp(folder):
    with pytest.raises(ValueError, match=r"DDP would reduce them again.*Zero2Strategy"):
        trainer("32-true", "ddp").fit(Model("sharded"), loader(2))

    fitted = trainer(None, "ddp")
    fitted.fit(Model("sharded"), loader(2))
    PlainLoop("32-true", 2).check(fitted)
    fitted.save_checkpoint(folder / "stock.ckpt")
    saved = torch.load(folder / "stock.ckpt")["optimizer_states"][0]["state"]
    same(saved, outcome(fitted)["state"][0])


def test_the_sharded_optimizer_under_stock_ddp(ranks, tmp_path):
    ranks.run(2, under_stock_ddp, tmp_path)


class Uneven(Model):
    """Each rank starts with other values, and has a head of its own. No rank uses the third."""

    def __init__(self, kind):
        super().__init__(kind)
        torch.manual_seed(dist.get_rank())
        self.norm = torch.nn.BatchNorm1d(3)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(3))
        self.frozen = torch.nn.Parameter(torch.randn(3), requires_grad=False)
        self.register_buffer("offset", torch.randn(3))

    def training_step(self, batch, index):
        head = self.heads[dist.get_rank()]
        return loss_of(lambda x: head(self.norm(self.net(x))) * self.frozen + self.offset, batch)

    def validation_step(self, batch, index):
        self.validated_with = self.norm.running_mean.clone()


@tidy()
def uneven():
    first, ours, theirs = Uneven("fused"), Uneven("sharded"), Uneven("fused")
    trainer("32-true", "zero2").fit(ours, loader(3), loader(1))
    stock = trainer("32-true", "ddp")
    stock.strategy._ddp_kwargs["find_unused_parameters"] = True
    stock.fit(theirs, loader(3), loader(1))
    # Adam would magnify the rounding noise that is the only gradient of a bias before a batch norm.
    compared = [name for name in ours.state_dict() if name not in ("net.2.bias", "norm.running_mean")]
    torch.testing.assert_close(*({name: m.state_dict()[name] for name in compared} for m in (ours, theirs)))
    return first.state_dict(), ours.state_dict(), ours.validated_with


def test_buffers_frozen_weights_and_unused_heads_end_as_under_ddp(ranks):
    (start, end, validated), (_, other_end, other_validated) = ranks.run(2, uneven)
    same((end, validated), (other_end, other_validated))
    moved = [not torch.equal(start[f"heads.{n}.weight"], end[f"heads.{n}.weight"]) for n in range(3)]
    assert moved == [True, True, False]


class Adversaries(Model):
    def __init__(self, kinds):
        super().__init__()
        self.kinds, self.automatic_optimization = kinds, False

    def configure_optimizers(self):
        return [
            OPTIMIZERS[kind](self.net[n].parameters()) for kind, n in zip(self.kinds, (0, 2), strict=True)
        ]

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                self.manual_backward(loss_of(self.net, batch))
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()
                optimizer.zero_grad()


@tidy()
def two_optimizers(folder):
    def run(kinds, strategy, epochs, ckpt_path=None):
        fitted = trainer("16-mixed", strategy, max_epochs=epochs)
        if strategy == "ddp":
            fitted.strategy._ddp_kwargs["find_unused_parameters"] = True
        fitted.fit(Adversaries(kinds), loader(3, overflow=1), ckpt_path=ckpt_path)
        return fitted

    wanted = outcome(run(("torch", "torch"), "ddp", 2))
    for kinds in (("sharded", "sharded"), ("torch", "sharded")):
        run(kinds, "zero2", 1).save_checkpoint(folder / "half.ckpt")
        torch.testing.assert_close(outcome(run(kinds, "zero2", 2, folder / "half.ckpt")), wanted)


def test_two_optimizers_train_and_resume(ranks, tmp_path):
    ranks.run(2, two_optimizers, tmp_path)


@tidy()
def with_other_groups():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    with pytest.raises(ValueError, match="reduces over 1 of the 2 ranks"):
        trainer("32-true", "zero2").fit(Model("sharded", process_group=alone), loader(1))
    with pytest.raises(ValueError, match="cannot be model-parallel"):
        trainer("32-true", "zero2").fit(Model(model_parallel_group=dist.group.WORLD), loader(1))


def test_mistakes(ranks):
    with pytest.raises(TypeError, match="takes no find_unused_parameters"):
        Zero2Strategy(find_unused_parameters=True)
    with pytest.raises(TypeError, match="takes no ddp_comm_hook"):
        Zero2Strategy(ddp_comm_hook=print)
    with pytest.raises(ValueError, match="cannot work with DoublePrecision"):
        Zero2Strategy(precision_plugin=DoublePrecision())
    ranks.run(2, with_other_groups)
