"""Lightning's ModelParallelStrategy with FSDP2 and tensor parallelism, against one process."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from nemo_optim import DistributedFusedAdam
from nemo_optim.integrations.lightning import Zero2Strategy
from tests.integrations.lightning_support import SCALE, tidy, trainer
from tests.support.meshes import MAX_NORM, OPTIMIZERS, SETTINGS, Reference, Run, fsdp2, net, split_block
from tests.support.targets import assert_same

KINDS = OPTIMIZERS | {
    "torch": lambda params: torch.optim.AdamW(params, **SETTINGS),
    "distributed": DistributedFusedAdam,
}


class Sharded(pl.LightningModule):
    """Batch N is `tokens(N)`. `run` shows the model and the optimizer to the reference."""

    def __init__(self, kind, seed=0, **options):
        super().__init__()
        self.net, self.kind, self.options, self.run = net(seed=seed), kind, options, Run.__new__(Run)

    def configure_model(self):
        if self.device_mesh["tensor_parallel"].size() > 1:
            split_block(self.net, self.device_mesh["tensor_parallel"])
        data = self.device_mesh["data_parallel"]
        for module in (self.net.block, self.net) if data.size() > 1 else ():
            fully_shard(module, mesh=data)
        self.run.data_group = data.get_group()

    def configure_optimizers(self):
        self.run.model, self.run.device = self.net, self.trainer.strategy.root_device
        self.run.optimizer = KINDS[self.kind](self.parameters(), **self.options)
        return self.run.optimizer

    def training_step(self, batch, index):
        return self.run.loss(int(batch))


class Checked(Sharded):
    """Compares each step with the reference. In the second of three, one shard overflows."""

    def on_train_start(self):
        self.reference, self.window, self.checked = Reference(self.run), [], 0

    def on_train_batch_start(self, batch, index):
        self.window.append(index)

    def on_after_backward(self):
        if len(self.window) < self.trainer.accumulate_grad_batches:
            return
        if self.global_step == 1:
            self.before = self.run.snapshot()
            self.run.poison()
        elif self.trainer.precision == "32-true":
            self.reference.step(*self.window)
        else:
            scale = self.trainer.scaler.get_scale() if self.trainer.scaler else 1.0
            self.reference.step(grads=self.run.gradients(), scale=scale)

    def on_train_batch_end(self, outputs, batch, index):
        if self.global_step > self.checked:
            if self.global_step == 2:
                assert self.run.optimizer.last_step.skipped
                assert_same(self.run.snapshot(), self.before)
            else:
                self.reference.check()
            self.window, self.checked = [], self.global_step


def fit(model, precision, shape=(2, 1), window=1, sharded=True, start=None, **options):
    """With `max_norm` in the optimizer, Lightning's own precision plugin is used."""
    strategy = options.pop("strategy", None) or ModelParallelStrategy(*shape, sharded)
    if "max_norm" in model.options:
        precision = None if precision == "32-true" else HalfPrecision(precision)
    else:
        options["gradient_clip_val"] = MAX_NORM
    fitted = trainer(precision, strategy, accumulate_grad_batches=window, **options)
    fitted.fit(model, DataLoader(range(3 * window), batch_size=None), ckpt_path=start)
    return fitted


@tidy()
def follow_one_process(kind, precision, shape, bare, accelerator="cpu"):
    model = Checked(kind, **{"max_norm": MAX_NORM} if bare else {})
    fitted = fit(model, precision, shape, window=2, accelerator=accelerator)
    assert model.checked == 3
    if precision.startswith("16"):
        assert fitted.scaler.get_scale() == SCALE / 2


@pytest.mark.parametrize(
    ("kind", "precision", "shape", "bare"),
    [
        ("fused", "32-true", (2, 2), False),
        ("fused", "16-true", (2, 1), False),
        ("torch", "32-true", (1, 2), False),
        ("torch", "16-mixed", (2, 1), False),
        ("wrapped", "bf16-true", (2, 1), False),
        ("fused", "bf16-true", (2, 1), True),
    ],
)
def test_the_strategy_follows_one_process(ranks, kind, precision, shape, bare):
    ranks.run(shape[0] * shape[1], follow_one_process, kind, precision, shape, bare)


@tidy()
def save_and_resume(kind, precision, sharded, folder):
    straight, resumed = Sharded(kind), Sharded(kind, seed=1)
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    fit(straight, precision, sharded=sharded, max_epochs=2, callbacks=[saver])
    fit(resumed, precision, sharded=sharded, max_epochs=2, start=folder / "epoch=0.ckpt")
    assert_same(resumed.run.snapshot(), straight.run.snapshot())
    assert resumed.run.state()["embed.weight"]["step"] == 6
    assert resumed.trainer.precision_plugin.state_dict() == straight.trainer.precision_plugin.state_dict()


@pytest.mark.parametrize(
    ("kind", "precision", "sharded"),
    [("fused", "bf16-true", True), ("fused", "bf16-true", False), ("wrapped", "16-true", True)],
)
def test_16_bit_weights_resume_exactly(ranks, tmp_path, kind, precision, sharded):
    ranks.run(2, save_and_resume, kind, precision, sharded, tmp_path)


class ShardedByHand(Sharded):
    def configure_model(self):
        fsdp2(self.net, "cpu")


@tidy()
def refuse():
    with pytest.raises(ValueError, match="would lose the fp32 masters"):
        fit(Sharded("torch"), "bf16-true")
    with pytest.raises(ValueError, match="DistributedFusedAdam"):
        fit(Sharded("distributed"), "32-true")
    with pytest.raises(ValueError, match="Zero2Strategy gives every rank the whole model"):
        fit(ShardedByHand("fused"), "32-true", strategy=Zero2Strategy())


def test_what_cannot_work_is_refused(ranks):
    ranks.run(2, refuse)
