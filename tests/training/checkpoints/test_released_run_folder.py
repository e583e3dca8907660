"""A run folder that release 0.1.0 wrote is found by the same command, and resumes."""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from nemo_optim import cli
from nemo_optim.training import main
from nemo_optim.training.checkpoints.run_folder import check_run_folder
from nemo_optim.training.checkpoints.store import read_manifest
from tests.training.checkpoints.jobs import metrics, newest

FIXTURES = Path(__file__).parents[2] / "fixtures"
RELEASED = FIXTURES / "run-folder/run_2dccff92"
COMMAND = (
    "data.path=sonnets.txt model.num_layers=1 model.hidden_size=8 model.num_attention_heads=2 "
    "model.seq_length=16 optim.lr=0.03 optim.sched.warmup_steps=2 trainer.precision=16 "
    "scaler.init_scale=1073741824 scaler.backoff_factor=1e-6 scaler.hysteresis=1 trainer.max_steps=6 "
    "trainer.log_every_n_steps=1 checkpoint.every_n_steps=3"
)


@pytest.fixture
def run(tmp_path, monkeypatch, machine):
    """Runs exactly this command line, since the default folder's name depends on every argument."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["train.py", *command.split()])
        with mock.patch.dict(os.environ):
            main.main()

    return run


@pytest.mark.parametrize("command", [COMMAND, f"runs/{RELEASED.name}/config.yaml"], ids=["command", "config"])
def test_it_resumes_with_the_released_losses(run, capsys, command):
    shutil.copy(FIXTURES / "sonnets.txt", ".")
    folder = shutil.copytree(RELEASED, Path("runs", RELEASED.name))
    run(command)
    out = capsys.readouterr().out
    assert "resumed     after step 3" in out
    assert "changed" not in out
    assert os.listdir("runs") == [folder.name]
    assert [path.name for path in folder.glob("config*")] == ["config.yaml"]
    assert "exp_dir" in (folder / "config.yaml").read_text()
    assert metrics(folder)[:3] == metrics(RELEASED)[:3]
    for row, expected in zip(metrics(folder)[3:], metrics(RELEASED)[3:], strict=True):
        assert row.pop("consumed_tokens") == row["step"] * 12 * 16
        assert row == pytest.approx(expected, rel=5e-3)  # fp16, on any device
    assert read_manifest(newest(folder))["progress"] == {"step": 6, "samples": 72, "taken": 5, "futile": 0}
    events = [e for path in sorted(folder.glob("tensorboard/*")) for e in EventFileLoader(str(path)).Load()]
    assert [event.step for event in events if event.HasField("summary")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("name", ["format1/run", "format1/adamw/run", "format2/adamw/run", RELEASED])
def test_every_released_folder_passes_its_checks_and_is_reported(tmp_path, capsys, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    check_run_folder(folder, "gpt2")
    assert cli.main(["report", str(folder)]) == cli.main(["inspect", str(folder)]) == 0
    out, err = capsys.readouterr()
    assert f"loss        {metrics(folder)[-1]['loss']:.4f} at step {len(metrics(folder))}" in out
    assert (err, (folder / "report.png").exists()) == ("", True)


@pytest.mark.parametrize(
    ("command", "slurm_job", "expected"),
    [
        ("", None, ["run_e3b0c442"]),
        ("optim.lr=0.01 trainer.max_steps=2", None, ["run_9ac886c7"]),
        ("my.yaml trainer.max_steps=2", None, ["run_e6f2060d"]),
        ("-m optim.lr=0.01,0.02", None, ["run_f97912a6/0_285e52c6", "run_f97912a6/1_654cbbf3"]),
        ("data.cache_dir=1.10", None, ["run_17aacc91"]),
        ("optim.lr=0.01", "7", ["job7_285e52c6"]),
    ],
)
def test_the_default_folder_has_the_released_name(run, monkeypatch, command, slurm_job, expected):
    folders = []
    monkeypatch.setattr(
        main, "_launch", lambda config, *_: folders.append(config.exp_manager.explicit_log_dir)
    )
    if slurm_job:
        monkeypatch.setenv("SLURM_JOB_ID", slurm_job)
    Path("my.yaml").write_text("optim.lr: 0.01\n")
    run(command)
    assert [Path(folder).resolve() for folder in folders] == [Path("runs", n).resolve() for n in expected]
