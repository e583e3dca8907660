"""The trainer as a process: from the checkout, and from a wheel."""

import os
import pty
import shutil
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("argument", "code", "expected"),
    [
        ("--help", 0, "megatron_fused_adam, muon, novograd"),
        ("--cfg=job", 0, "name: megatron_fused_adam"),
        ("optim.lrr=1", 1, "optim.lr?"),
        ("trainer.gradient_clip_val=-1", 1, "0 or more"),
        ("model.global_batch_size=7", 1, "not a multiple"),
        ("trainer.devices=5", 1, "5 data-parallel ranks"),
        ("data.path=missing.txt", 1, "does not exist"),
    ],
)
def test_answers_before_the_slow_imports(tmp_path, argument, code, expected):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", argument]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "nemo", "megatron"}
    assert done.returncode == code
    assert expected in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_installed_wheel_trains_on_two_ranks_with_a_progress_bar_and_no_noise(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("nemo_optim", "conf"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, source)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True, timeout=300)
    shutil.rmtree(source)

    def configs(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.yaml")}

    assert configs(site / "nemo_optim/conf") == configs(ROOT / "conf")

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 160))
    command = [site / "bin/nemo-optim-train", "trainer.max_steps=5", "trainer.precision=32"]
    command += ["trainer.accelerator=cpu", "trainer.devices=2", "model.pipeline_model_parallel_size=2"]
    environment = {**os.environ, "PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=terminal, stderr=terminal) as run:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as stream, suppress(OSError):  # A closed terminal raises EIO.
            while chunk := stream.read(4096):
                shown += chunk
    text = shown.decode()
    assert run.returncode == 0, text
    assert "5/5 |" in text
    lines = [line for line in text.splitlines() if line.strip() and "/5 |" not in line]
    labels = ["optimizer", "state", "backend", "layout", "precision", "model", "data", "run", "step", "step"]
    labels += ["loss", "validation", "gradients", "speed", "plot", "finished"]
    assert [line.split()[0] for line in lines] == labels, text
    assert len(list(tmp_path.glob("runs/*/metrics.jsonl"))) == 1
