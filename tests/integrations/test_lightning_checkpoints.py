"""Zero2Strategy's checkpoints, on real ranks."""

import os
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint

from nemo_optim.integrations.lightning import consolidate_checkpoint
from nemo_optim.optimizers.moments import widened
from tests.integrations.lightning_support import (
    OPTIMIZERS,
    Model,
    loader,
    outcome,
    plugin,
    same,
    tidy,
    trainer,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1-lightning"


def fit(epochs, ckpt_path=None, precision="bf16-true", model=None, strategy="zero2", **options):
    scaling = plugin(precision, hysteresis=2, growth_interval=5)
    fitted = trainer(scaling, strategy, max_epochs=epochs, gradient_clip_val=1.0, **options)
    validation = loader(1) if "callbacks" in options else None
    fitted.fit(model or Model("sharded"), loader(3, overflow=1), validation, ckpt_path=ckpt_path)
    return fitted


@tidy()
def resume(path, precision, strategy, options, kind="sharded"):
    def run(*args):
        return fit(*args, precision=precision, model=Model(kind, **options), strategy=strategy)

    half = run(1)
    half.save_checkpoint(path)
    same(outcome(run(2, path)), outcome(run(2)))
    return outcome(half)


@tidy()
def load(path, precision, kind, strategy="zero2", options=None):
    """The run is over as soon as it has loaded."""
    return outcome(fit(1, path, precision, Model(kind, **options or {}), strategy))


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("bf16-true", {"overlap_param_sync": True}),
        ("16-true", {"offload_fraction": 0.5}),
        ("16-mixed", {"disable_distributed_parameters": True}),
    ],
)
def test_a_folder_resumes_exactly_and_loads_at_any_size(ranks, tmp_path, precision, options):
    path, file = tmp_path / "half.ckpt", tmp_path / "whole.ckpt"
    half, _ = ranks.run(2, resume, path, precision, "zero2", options)
    sizes = [part.stat().st_size for part in path.glob("*/*.distcp")]
    assert sum(size > 0 for size in sizes) == (1 if "disable_distributed_parameters" in options else 2)
    for kind in ("sharded", "fused"):
        same(ranks.run(1, load, path, precision, kind), [half])
    consolidate_checkpoint(path, file)
    same(load(file, precision, "fused", None), half)


def test_single_files_go_both_ways(ranks, tmp_path):
    half, _ = ranks.run(2, resume, tmp_path / "ours.ckpt", "16-true", {"sharded_checkpoints": False}, {})
    same(load(tmp_path / "ours.ckpt", "16-true", "fused", None), half)
    with tidy():
        alone = fit(1, model=Model("torch"), precision="16-true", strategy=None)
        alone.save_checkpoint(tmp_path / "plain.ckpt")
    same(ranks.run(2, load, tmp_path / "plain.ckpt", "16-true", "sharded"), [outcome(alone)] * 2)


class Thawing(Model):
    """Its first layer is frozen at the start of a run, and trains only in the third batch of an epoch."""

    def __init__(self):
        super().__init__("sharded")
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, batch, index):
        super().on_train_batch_start(batch, index)
        self.net[0].requires_grad_(index == 2)


@tidy()
def frozen_and_mismatched(path):
    fit(1, model=Thawing()).save_checkpoint(path)
    same(outcome(fit(2, path, model=Thawing())), outcome(fit(2, model=Thawing())))

    whole = outcome(fit(1, path, model=Model("sharded", store_param_remainders=False)))
    assert all("remainder" in state for state in whole["state"][0].values())
    with pytest.warns(UserWarning, match="master weights are dropped"):
        fit(1, path, model=Model("sharded", store_params=False))

    other = Model("sharded")
    other.parameters = lambda recurse=True: reversed(list(other.net.parameters()))
    with pytest.raises(ValueError, match=r"does not fit parameter 0 .* shape \(30, 12\)"):
        fit(2, path, model=other)


def test_frozen_layers_other_masters_and_other_shapes(ranks, tmp_path):
    ranks.run(2, frozen_and_mismatched, tmp_path / "half.ckpt")


class Unfreeze(BaseFinetuning):
    """When it resumes, it assigns its groups to the optimizer, and does not add them."""

    def freeze_before_training(self, model):
        self.freeze(model.net[0])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.net[0], optimizer)

    def on_train_start(self, trainer, model):
        if trainer.current_epoch > 1:  # Lightning itself would leave it frozen
            self.make_trainable(model.net[0])


class LastLayer(Model):
    def configure_optimizers(self):
        return OPTIMIZERS["sharded"](self.net[2].parameters())


@tidy()
def fine_tune(path, strategy):
    def run(epochs, ckpt_path=None):
        fitted = trainer("bf16-true", strategy, max_epochs=epochs, callbacks=[Unfreeze()])
        fitted.fit(LastLayer(), loader(2), ckpt_path=ckpt_path)
        return fitted

    run(2).save_checkpoint(path)
    resumed = outcome(run(3, path))
    assert [float(state["step"]) for state in resumed["state"][0].values()] == [6, 6, 4, 4]
    same(resumed, outcome(run(3)))


@pytest.mark.parametrize("sharded", [True, False])
def test_fine_tuning_resumes_with_the_group_that_it_added(ranks, tmp_path, sharded):
    ranks.run(2, fine_tune, tmp_path / "half.ckpt", {"sharded_checkpoints": sharded})


@tidy()
def with_model_checkpoint(root):
    def callbacks():
        return [
            ModelCheckpoint(root / "best", "{epoch}", "val_loss", save_top_k=2, save_last=True),
            ModelCheckpoint(root / "linked", "{epoch}", save_last="link"),
            ModelCheckpoint(root / "weights", "{epoch}", every_n_train_steps=3, save_weights_only=True),
        ]

    fit(2, callbacks=callbacks())
    fitted = fit(4, "last", callbacks=callbacks())
    assert len(fitted.lightning_module.norms) == 6
    final = outcome(fitted)
    best = fitted.checkpoint_callback
    for path in ("best", root / "linked" / "last.ckpt", root / "weights" / "epoch=3.ckpt"):
        for evaluate in (fitted.validate, fitted.test):
            (metrics,) = evaluate(Model("sharded"), loader(1), path, verbose=False)
            assert metrics["val_loss"] == float(best.best_model_score)
    return final


def test_model_checkpoint(ranks, tmp_path):
    final, _ = ranks.run(2, with_model_checkpoint, tmp_path)
    assert sorted(os.listdir(tmp_path / "best")) == ["epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert sorted(os.listdir(tmp_path / "linked")) == ["epoch=3.ckpt", "last.ckpt"]
    assert len(os.listdir(tmp_path / "best" / "last.ckpt")) == 2
    for file in (tmp_path / "best/last.ckpt/lightning.pt", tmp_path / "weights/epoch=3.ckpt"):
        same(dict(Model.load_from_checkpoint(file).bfloat16().state_dict()), final["weights"])


@contextmanager
def photographed(root, album):
    """Copy the folder before every change to it. Each copy is what a kill at that moment would leave."""
    changes = (os.mkdir, os.rename, os.replace, os.unlink, os.rmdir, os.fsync)

    def watch(frame, event, function):
        if event == "c_call" and function in changes:
            shutil.copytree(root, album / str(len(os.listdir(album))))

    album.mkdir(exist_ok=True)
    sys.setprofile(watch if dist.get_rank() == 0 else None)
    try:
        yield
    finally:
        sys.setprofile(None)


@tidy()
def save_overwrite_and_prune(root, album):
    old, new = fit(1), fit(2)
    old.save_checkpoint(root / "last.ckpt")
    old.save_checkpoint(root / "old.ckpt")
    with photographed(root, album):
        new.save_checkpoint(root / "new.ckpt")
        new.save_checkpoint(root / "last.ckpt")
        new.strategy.remove_checkpoint(root / "old.ckpt")
    dist.barrier()
    litter = next(shot for shot in sorted(album.iterdir()) if any(shot.glob(".partial*/*/*.distcp")))
    again = root.with_name("again")
    if dist.get_rank() == 0:
        shutil.copytree(litter, again)
    new.save_checkpoint(again / "new.ckpt")
    assert sorted(os.listdir(again)) == ["last.ckpt", "new.ckpt", "old.ckpt"]
    return outcome(old), outcome(new)


def test_a_kill_at_any_moment_leaves_only_whole_checkpoints(ranks, tmp_path):
    (old, new), _ = ranks.run(2, save_overwrite_and_prune, tmp_path / "run", tmp_path / "album")
    seen = set()
    for shot in (tmp_path / "album").iterdir():
        steps = {}
        for path in shot.glob("*.ckpt"):
            consolidate_checkpoint(path, tmp_path / "whole")
            found = torch.load(tmp_path / "whole")
            steps[path.stem] = found["global_step"]
            wanted = {3: old, 6: new}[found["global_step"]]
            same(dict(found["state_dict"]), wanted["weights"])
            same(found["optimizer_states"][0]["state"], wanted["state"][0])
        seen.add(tuple(map(steps.get, ("old", "new", "last"))))
    assert seen == {(3, None, 3), (3, 6, 3), (3, 6, 6), (None, 6, 6)}


@contextmanager
def disk_full_on(rank):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@tidy()
def faults(root):
    fitted = fit(1)
    for as_file in (False, True, False):
        fitted.save_checkpoint(root / "last.ckpt", weights_only=as_file)
        assert (root / "last.ckpt").is_file() == as_file
    before = sorted(root.rglob("*"))
    for name in ("last.ckpt", "new.ckpt"):
        with pytest.raises(OSError, match=f"{name} was not saved, because of rank 1"), disk_full_on(1):
            fitted.save_checkpoint(root / name)
    with pytest.raises(OSError, match="holds other things"):
        fitted.save_checkpoint(root)
    with pytest.raises(ValueError, match=r"needs a local path.*sharded_checkpoints=False"):
        fitted.save_checkpoint("memory://last.ckpt")
    with pytest.raises(ValueError, match="storage_options"):
        fitted.save_checkpoint(root / "new.ckpt", storage_options={})
    assert sorted(root.rglob("*")) == before
    with pytest.raises(FileNotFoundError, match=r"it has no lightning\.pt"):
        fit(2, root)

    dist.barrier()
    if dist.get_rank() == 0:
        os.truncate(next(root.glob("*/*/__1_0.distcp")), 10)
    dist.barrier()
    with pytest.raises(OSError, match=r"__1_0\.distcp is missing or cut short"):
        fit(2, root / "last.ckpt")


def test_faults_reach_every_rank_and_spare_the_last_checkpoint(ranks, tmp_path):
    ranks.run(2, faults, tmp_path)


def test_format_1_loads_and_a_later_one_is_refused(ranks, tmp_path):
    wanted = torch.load(FIXTURE / "state.pt")
    same(ranks.run(1, load, FIXTURE / "half.ckpt", "bf16-true", "sharded"), [wanted])

    later = shutil.copytree(FIXTURE / "half.ckpt", tmp_path / "later.ckpt")
    checkpoint = torch.load(later / "lightning.pt")
    checkpoint["nemo_optim_shards"]["format_version"] = 3
    torch.save(checkpoint, later / "lightning.pt")
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        consolidate_checkpoint(later, tmp_path / "whole.ckpt")


def widen(saved):
    return saved | {"state": [{i: widened(entry) for i, entry in state.items()} for state in saved["state"]]}


def load_as_fp32(path):
    with pytest.warns(UserWarning, match="at most one more rounding"):
        return load(path, "bf16-true", "sharded")


def test_8_bit_moments_resume_exactly(ranks, tmp_path):
    ranks.run(2, resume, tmp_path / "half.ckpt", "bf16-true", "zero2", {"dtype": "uint8"})
    assert torch.load(tmp_path / "half.ckpt/lightning.pt")["nemo_optim_shards"]["format_version"] == 2


def test_muon_resumes_exactly_and_loads_at_any_size(ranks, tmp_path):
    path, file = tmp_path / "half.ckpt", tmp_path / "whole.ckpt"
    half, _ = ranks.run(2, resume, path, "bf16-true", "zero2", {}, "muon")
    assert ["momentum_buffer" in entry for entry in half["state"][0].values()] == [True, True, False, False]
    assert torch.load(path / "lightning.pt")["nemo_optim_shards"]["format_version"] == 2
    same(ranks.run(1, load, path, "bf16-true", "muon"), [half])
    consolidate_checkpoint(path, file)
    same(load(file, "bf16-true", "muon", None), half)


def test_format_2_loads_at_any_size_and_dtype(ranks, tmp_path):
    fixture, options = FIXTURE.with_name("format2-lightning"), {"dtype": "uint8"}
    path, half = fixture / "half.ckpt", torch.load(fixture / "state.pt", weights_only=True)
    same(ranks.run(1, load, path, "bf16-true", "sharded", "zero2", options), [half])
    same(ranks.run(2, load_as_fp32, path), [widen(half)] * 2)
    consolidate_checkpoint(path, tmp_path / "whole.ckpt")
    same(load(tmp_path / "whole.ckpt", "bf16-true", "fused", None, options), half)
