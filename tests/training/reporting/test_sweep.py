"""The table that ends a sweep, under Hydra's own launcher and submitit's, and a step's progress."""

import itertools
import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

from nemo_optim.training import main
from nemo_optim.training.reporting import reporter

ROOT = Path(__file__).parents[3]
SWEEP = ("-m", "exp_manager.explicit_log_dir=sweep", "trainer.max_steps=4")
SUBMITIT = (*SWEEP, "hydra/launcher=submitit_local")


def table(out):
    """Returns each row as its cells, and the lines under the table."""
    lines = out[out.rindex("\njob  val loss") :].splitlines()[2:]
    rows = [re.split(r"  +", line) for line in lines if line[0].isdigit()]
    return rows, lines[len(rows) :]


def val_loss(job):
    (file,) = Path("sweep").glob(f"{job}_*/metrics.jsonl")
    return f"{json.loads(file.read_text().splitlines()[-1])['val_loss']:.4f}"


def test_a_sweep_ends_with_its_jobs_ranked_and_does_so_again_once_finished(train):
    command = (*SWEEP, "optim.lr=-1,1e-4,1e30,1e-2")
    rows, notes = table(train(*command, code=1).out)
    assert [(job, loss, status, own) for job, loss, status, _, own in rows] == [
        ("3", val_loss(3), "finished", "optim.lr=0.01"),
        ("1", val_loss(1), "finished", "optim.lr=0.0001"),
        ("2", "not finite", "finished", "optim.lr=1e+30"),
        ("0", "-", "failed", "optim.lr=-1"),
    ]
    assert notes == ["job 0 failed: optim.lr=-1 must be a number, 0 or more."]
    assert sorted(os.listdir("sweep")) == sorted([*(Path(row[3]).name for row in rows), "multirun.yaml"])
    assert table(train(*command, code=1).out) == (rows, notes)


def test_a_bug_fails_one_job_and_a_signal_ends_the_sweep_with_its_table(train, monkeypatch):
    launch, add = main._launch, reporter.Reporter.add
    monkeypatch.setattr(main, "_launch", lambda c, *rest: launch(c, *rest) if c.model.seed else 1 / 0)
    monkeypatch.setattr(reporter.Reporter, "add", lambda *a: (add(*a), signal.raise_signal(signal.SIGTERM)))
    run = train(*SWEEP, "model.seed=0,1,2", code=128 + signal.SIGTERM)
    rows, notes = table(run.out)
    assert [row[:3] for row in rows] == [["1", "-", "stopped at step 1"], ["0", "-", "failed"]]
    assert notes == ["job 0 failed: ZeroDivisionError: division by zero"]
    assert "Traceback" in run.err


def test_submitit_runs_the_jobs_of_a_file_in_other_processes(train, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{os.environ['PYTHONPATH']}")
    Path("my.yaml").write_text("model.seed: 010\n")
    run = train(*SUBMITIT, "my.yaml", "optim.lr=-1,1e-2", "trainer.accelerator=cpu", code=1)
    assert "logs are in sweep/.submitit" in run.out
    rows, notes = table(run.out)
    assert [row[:3] for row in rows] == [["1", val_loss(1), "finished"], ["0", "-", "failed"]]
    assert notes == ["job 0 failed: optim.lr=-1 must be a number, 0 or more."]
    here = train("trainer.max_steps=4", "model.seed=10", "optim.lr=1e-2", "trainer.accelerator=cpu")
    assert f"{here.metrics[-1]['val_loss']:.4f}" == val_loss(1)


def test_several_local_tasks_are_refused_with_the_way_to_get_ranks(train):
    assert "use trainer.devices=2" in train(*SUBMITIT, "hydra.launcher.tasks_per_node=2", code=1).err
    assert not os.listdir()


def test_steps_give_the_tokens_so_far_and_the_time_left(train, monkeypatch, tmp_path):
    monkeypatch.setattr(reporter, "time", SimpleNamespace(monotonic=itertools.count(0, 1000).__next__))
    train("exp_manager.explicit_log_dir=run", "trainer.max_steps=2")
    run = train("exp_manager.explicit_log_dir=run", "trainer.max_steps=8", "model.global_batch_size=16")
    run.folder = tmp_path / "run"
    assert run.column("consumed_tokens") == [64, 128, *(128 + 256 * step for step in range(1, 7))]
    ends = [line.partition("GiB  ")[2] for line in run.out.splitlines() if line.startswith("step")]
    assert ends[:3] == ["384 tokens", "640 tokens  1:06:40 left", "896 tokens  50:00 left"]
    assert ends[-1].startswith("1.66k tokens  val loss")
