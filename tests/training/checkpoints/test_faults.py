"""Kills, damage and changed settings, through the command line."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from nemo_optim.training.checkpoints.store import CHECKSUMS, MANIFEST, checksum
from tests.training.checkpoints.jobs import metrics, newest, write_text

DATA = "__0_0.distcp"


def names(job):
    return sorted(path.name for path in (job.folder / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def reseal(checkpoint):
    files = sorted(path for path in checkpoint.iterdir() if path.name != CHECKSUMS)
    (checkpoint / CHECKSUMS).write_text("".join(f"{checksum(path)}  {path.name}\n" for path in files))


def test_a_kill_at_any_point_of_a_save_loses_nothing(job, tmp_path, monkeypatch):
    """The folder is copied before each sync, rename and deletion, which is what a kill there would leave."""
    job("checkpoint.keep=1", "checkpoint.every_n_steps=3")
    expected = metrics(job.folder)
    shutil.rmtree(job.folder)
    copies = {}

    def copying(real):
        def call(*args, **kwargs):
            if (job.folder / "checkpoints/step_00000006.partial").exists() or copies:
                listing = tuple(sorted(map(str, (job.folder / "checkpoints").rglob("*"))))
                if listing not in copies:
                    copies[listing] = shutil.copytree(job.folder, tmp_path / f"killed{len(copies)}")
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        job("checkpoint.keep=1", "checkpoint.every_n_steps=3")
    outcomes = set()
    for folder in copies.values():
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 1, "lo' if "step_00000006" not in os.listdir(folder / "checkpoints") else "")
        result = job("checkpoint.keep=1", f"exp_manager.explicit_log_dir={folder.name}")
        outcomes.add("finished" if "already finished" in result.out else result.out.count("after step 3"))
        assert (result.err, metrics(folder), newest(folder).name) == ("", expected, "step_00000006")
    assert len(copies) >= 8
    assert outcomes == {1, "finished"}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        (DATA, flip_a_bit),
        (DATA, lambda path: os.truncate(path, 1000)),
        (DATA, Path.unlink),
        (".metadata", flip_a_bit),
        (MANIFEST, lambda path: os.truncate(path, 10)),
        (CHECKSUMS, lambda path: os.truncate(path, 0)),
        (CHECKSUMS, Path.unlink),
        (
            MANIFEST,
            lambda path: shutil.copytree(path.parents[1] / "step_00000004", path.parent, dirs_exist_ok=True),
        ),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, name, harm):
    job()
    expected = metrics(job.folder)
    harm(newest(job.folder) / name)
    result = job()
    assert "step_00000006 is damaged" in result.err
    assert name in result.err
    assert "after step 4" in result.out
    assert metrics(job.folder) == expected
    assert names(job) == ["step_00000004", "step_00000006", "step_00000006.damaged"]


def test_with_all_damaged_nothing_restarts(job):
    job()
    for name in names(job):
        flip_a_bit(job.folder / "checkpoints" / name / DATA)
    before = contents(job.folder)
    for _ in range(2):
        assert "every checkpoint in run/checkpoints is damaged" in job(code=1).err
    assert contents(job.folder) == before


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_loading_runs_no_code(job):
    job()
    (newest(job.folder) / ".metadata").write_bytes(pickle.dumps(Payload()))
    reseal(newest(job.folder))
    assert "mkdir, which a checkpoint never needs" in job("trainer.max_steps=7", code=1).err
    assert not os.path.exists("ran")


def test_what_cannot_change_is_refused_with_what_differs(job, tmp_path):
    job()
    before = contents(job.folder)
    write_text(tmp_path / "other.txt", 401)
    for change, message in {
        "model.hidden_size=64": "model.hidden_size was 32 and is now 64",
        "model.seed=1": "model.seed was 1234 and is now 1",
        "trainer.precision=bf16": "trainer.precision was 32 and is now bf16",
        "optim=adamw": "optim.name was megatron_fused_adam and is now adamw",
        "data.path=other.txt": "was 402 tokens (362 to train on), sha256",
        "exp_manager.resume_if_exists=false": "already holds a run",
    }.items():
        assert message in job(change, "trainer.max_steps=8", code=1).err
    assert contents(job.folder) == before
    manifest = newest(job.folder) / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    assert "has format 4, and this release reads up to 3" in job(code=1).err


@pytest.mark.parametrize("optim", ["megatron_fused_adam", "adamw"])
def test_the_command_line_wins_and_the_change_is_logged(job, optim):
    common = (f"optim={optim}", "optim.sched=null")
    job(*common, "trainer.precision=16", "scaler.init_scale=1024")
    changes = (
        "optim.lr=0.5",
        "trainer.gradient_clip_val=0.125",
        "scaler.max_scale=1024",
        "trainer.max_steps=7",
    )
    out = job(*common, *changes, "trainer.precision=auto", "scaler.init_scale=1024").out
    assert "changed     optim.lr from 0.001 to 0.5" in out
    assert "changed     trainer.gradient_clip_val from 1.0 to 0.125" in out
    assert "clipped at 0.125" in out
    assert "precision   fp16" in out
    assert [row["lr"] for row in metrics(job.folder)] == [0.001] * 6 + [0.5]
    if optim == "adamw":
        assert "optim.amsgrad was None" in job(*common, "+optim.amsgrad=true", code=1).err


def test_dropping_the_masters_warns_once(job):
    job("trainer.precision=bf16")
    err = job("trainer.precision=bf16", "optim.master_weights=false", "trainer.max_steps=7").err
    assert err.count("master weights are dropped") == 1


def test_a_new_batch_size_goes_on_from_the_same_sample(job):
    job()
    job("model.global_batch_size=8", "trainer.max_steps=7")
    assert json.loads((newest(job.folder) / MANIFEST).read_text())["progress"]["samples"] == 6 * 4 + 8
