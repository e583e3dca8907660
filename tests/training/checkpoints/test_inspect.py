"""`nemo-optim inspect`, and a run of no steps, whose checkpoint it reads."""

import json
import math
import shutil
from pathlib import Path

import pytest

from nemo_optim.cli import main

RELEASED = Path(__file__).parents[2] / "fixtures/format1/run"


@pytest.fixture
def inspect(capsys):
    def run(path, code=0):
        assert main(["inspect", str(path)]) == code
        out, err = capsys.readouterr()
        return {line[:11].strip(): line[12:] for line in out.splitlines()} if out else err

    return run


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "run") / "checkpoints/step_00000003"


def test_a_released_checkpoint_by_any_path(inspect, checkpoint, tmp_path):
    shown = inspect(checkpoint)
    assert shown["step"] == "3 of 8 (0 skipped), after 192 tokens"
    assert shown["layout"] == "2 ranks on cpu: tensor 2 x pipeline 1 x data 1"
    assert shown["parameters"] == f"{(256 + 16) * 8 + 12 * 8 * 8 + 13 * 8 + 2 * 8:,}"
    assert shown["tensors"].split() == ["weight", "6.0", "KiB", "bfloat16"]
    assert (
        shown["on disk"] == f"{sum(f.stat().st_size for f in checkpoint.iterdir()) / 1024:.1f} KiB in 5 files"
    )
    assert shown["integrity"].startswith("intact")
    assert inspect(checkpoint.parent) == inspect(checkpoint.parents[1]) == shown
    best = checkpoint.rename(tmp_path / "best")
    assert inspect(best) == shown | {"checkpoint": str(best)}


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "checkpoint.json", "SHA256SUMS"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_damage_gives_status_1_and_changes_nothing(inspect, checkpoint, name, harm):
    harm(checkpoint / name)
    before = sorted(checkpoint.parent.rglob("*"))
    for path in (checkpoint, checkpoint.parents[1]):
        verdict = inspect(path, code=1)["integrity"]
        assert verdict.startswith("DAMAGED: ")
        assert name in verdict or name == "SHA256SUMS"
    assert sorted(checkpoint.parent.rglob("*")) == before


def test_what_it_cannot_read_gets_one_line(inspect, checkpoint, tmp_path):
    assert "does not exist" in inspect(tmp_path / "nowhere", code=1)
    assert "has no checkpoint" in inspect(tmp_path, code=1)
    (checkpoint / "checkpoint.json").write_text(json.dumps({"format_version": 99}))
    assert "Upgrade nemo-optim" in inspect(checkpoint, code=1)


def test_a_run_folder_gives_its_newest(train, inspect):
    run = train("checkpoint.every_n_steps=4", "optim=sgd", "trainer.precision=16", "scaler.init_scale=8")
    shown = inspect(run.folder)
    assert (shown["step"][:6], shown["older"]) == ("8 of 8", "step_00000004 (not checked)")
    assert shown["precision"] == "float16, loss scale 8"
    assert f"{shown['parameters']} parameters" in run.out


def test_no_steps_validates_saves_and_can_go_on(train, inspect):
    settings = ("optim=distributed_fused_adam", "trainer.precision=bf16", "model.hidden_dropout=0.1")
    run = train(*settings, "trainer.max_steps=0")
    (row,) = run.metrics
    assert (row["step"], row["loss"], row["val_loss"]) == (0, None, pytest.approx(math.log(256), abs=0.2))
    assert f"validation  {row['val_loss']:.4f} at step 0" in run.out
    assert ("nan" not in run.out, run.err) == (True, "")
    assert inspect(run.folder)["step"].startswith("0 of 0")
    train(*settings, "trainer.max_steps=3", f"exp_manager.explicit_log_dir='{run.folder}'")
    assert run.column("loss") == [None, *train(*settings, "trainer.max_steps=3").column("loss")]


def test_no_steps_and_no_validation_still_saves(train, inspect):
    run = train("trainer.max_steps=0", "trainer.limit_val_batches=0", "trainer.precision=16")
    assert (run.column("step"), run.err) == ([0], "")
    assert inspect(run.folder)["integrity"].startswith("intact")
