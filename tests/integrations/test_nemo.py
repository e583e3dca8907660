"""A real `ModelPT`, with the checkpoint callback of NeMo's `exp_manager`.

Only the ranks import NeMo, which spares this process ten seconds.
"""

import math
import os
import shutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from nemo_optim import register
from tests.integrations.lightning_support import (
    Model,
    PlainLoop,
    loader,
    network,
    outcome,
    run_example,
    same,
    tidy,
    trainer,
)

HALVING = {"name": "StepLR", "step_size": 1, "gamma": 0.5}
SCHEDULE = {"name": "WarmupAnnealing", "warmup_steps": 2, "min_lr": 1e-5}


def nemo_callbacks():
    # This package loads the callbacks, and then fails on speech libraries that they do not use.
    with suppress(ModuleNotFoundError):
        import_module("nemo.collections.common")
    return import_module("nemo.utils.callbacks")


def model_pt(fitted, name, **block):
    from nemo.core import ModelPT
    from omegaconf import OmegaConf

    class Regression(ModelPT):
        training_step, validation_step = Model.training_step, Model.validation_step
        on_train_batch_start, on_train_batch_end = Model.on_train_batch_start, Model.on_train_batch_end
        list_available_models = setup_training_data = setup_validation_data = None

    register()
    optim = {"name": name, "lr": 0.01, "weight_decay": 0.1, "betas": [0.9, 0.999], **block}
    model = Regression(OmegaConf.create({"optim": optim}), fitted)
    model.net, model.norms = network(), []
    return model


@tidy()
def against_a_plain_loop(name, strategy):
    fitted = trainer("16-true", strategy, gradient_clip_val=0.5, max_steps=4)
    fitted.fit(model_pt(fitted, name, sched=HALVING), loader(4, overflow=1))
    PlainLoop("16-true", 4, 1, clip=0.5, sharded=strategy == "zero2").check(fitted)
    return type(fitted.optimizers[0]).__name__


@pytest.mark.parametrize(
    ("name", "strategy", "built"),
    [
        ("megatron_fused_adam", "ddp", "MegatronFusedAdam"),
        ("distributed_fused_adam", "zero2", "DistributedFusedAdam"),
    ],
)
def test_either_optimizer_comes_from_the_optim_block(ranks, name, strategy, built):
    assert ranks.run(2, against_a_plain_loop, name, strategy) == [built] * 2


class KeepCopy(pl.Callback):
    """Of what a kill in the second epoch would leave."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 4 and trainer.is_global_zero and trainer.ckpt_path is None:
            folder = Path(trainer.checkpoint_callback.dirpath)
            shutil.copytree(folder, folder.with_name("killed"))


@tidy()
def managed(folder):
    name = "run--{val_loss:.4f}-{epoch}"
    saver = nemo_callbacks().NeMoModelCheckpoint(
        dirpath=folder / "checkpoints",
        filename=name,
        monitor="val_loss",
        save_top_k=1,
        save_last=True,
        save_nemo_on_train_end=False,
    )
    saver.CHECKPOINT_NAME_LAST = f"{name}-last"
    fitted = trainer(
        "32-true", "zero2", gradient_clip_val=0.5, max_steps=9, max_epochs=3, callbacks=[saver, KeepCopy()]
    )
    fitted.ckpt_path = next(map(str, folder.glob("checkpoints/*last")), None)  # as exp_manager finds it
    model = model_pt(
        fitted, "distributed_fused_adam", sched=SCHEDULE, bucket_cap_mb=0.001, overlap_param_sync=True
    )
    fitted.fit(model, loader(3, overflow=1), loader(1))
    return outcome(fitted), model.norms


def test_a_run_on_two_ranks_resumes_on_one(ranks, tmp_path):
    (straight, norms), _ = ranks.run(2, managed, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "killed").rename(tmp_path / "checkpoints")
    ((resumed, later_norms),) = ranks.run(1, managed, tmp_path)
    assert [norm is None for norm in later_norms] == [False, True, False] * 2
    assert list(filter(None, later_norms)) == pytest.approx(list(filter(None, norms[3:])), rel=1e-5)
    torch.testing.assert_close(resumed, straight, rtol=1e-5, atol=1e-7)
    kept = sorted(name.partition("-epoch=")[2] for name in os.listdir(tmp_path / "checkpoints"))
    assert [name.endswith("-last") for name in kept] == [False, True]


@tidy()
def with_ema(path):
    ema = nemo_callbacks().nemo_model_checkpoint.EMA

    def run(epochs, ckpt_path=None):
        options = {"max_steps": 4, "max_epochs": epochs, "limit_val_batches": 0, "callbacks": [ema(0.5)]}
        fitted = trainer("16-true", "zero2", gradient_clip_val=0.5, **options)
        model = model_pt(fitted, "distributed_fused_adam", sched=HALVING)
        fitted.fit(model, loader(3, overflow=1), ckpt_path=ckpt_path)
        return fitted

    half = run(1)
    plain = PlainLoop("16-true", 3, 1, clip=0.5, sharded=True)
    assert half.lightning_module.norms[::2] == pytest.approx(plain.norms[::2], rel=1e-5)
    half.save_checkpoint(path)
    ours, straight = (fitted.optimizers[0].state_dict() for fitted in (run(2, path), run(2)))
    same((ours["ema"], ours["opt"]["state"]), (straight["ema"], straight["opt"]["state"]))


def test_nemos_ema_callback_may_wrap_the_optimizer(ranks, tmp_path):
    ranks.run(2, with_ema, tmp_path / "half.ckpt")


def test_the_example_in_the_manual(ranks, tmp_path):
    (name, steps, norm), _ = ranks.run(2, run_example, "NeMo", tmp_path)
    assert (name, steps) == ("DistributedFusedAdam", 4)
    assert 0 < norm < math.inf
