"""The run folder among a user's own files, and what a user may do to it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from nemo_optim.cli import main as command
from nemo_optim.training.checkpoints.saver import AsyncSaver
from nemo_optim.training.reporting import plot
from nemo_optim.training.reporting.history import read_history
from nemo_optim.training.reporting.plot import draw
from nemo_optim.training.reporting.reporter import Reporter
from tests.training.checkpoints.jobs import metrics, newest

pytestmark = pytest.mark.usefixtures("no_plot")
MINE = "# my notes\noptim:\n  max_norm: 0.25\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return files


def assert_unchanged(files):
    assert {name: Path(name).read_text() for name in files} == files


def at_step(monkeypatch, step, action):
    """Call `action` once a step has been logged, and before it is saved."""
    add = Reporter.add

    def add_then_act(reporter, record):
        add(reporter, record)
        if record.step == step:
            action()

    monkeypatch.setattr(Reporter, "add", add_then_act)


def test_a_users_files_outlast_a_start_a_resume_a_restart_and_a_report(job, monkeypatch):
    monkeypatch.setattr(plot, "draw", draw)
    names = ("report.png", ".lock", "tensorboard.txt", "checkpoints/model.pt", "checkpoints/step_a.partial/x")
    mine = write({"run/config.yaml": MINE} | {f"run/{name}": "mine" for name in names})
    out = job("run/config.yaml", "trainer.max_steps=2").out
    assert "settings    run/config.nemo-optim.1.yaml, as config.yaml there may hold your edits" in out
    assert "plot        run/report.nemo-optim.1.png" in out
    job("run/config.yaml", "trainer.max_steps=3", "optim.max_norm=0.5")
    assert [limit for _, limit in read_history(job.folder, "run").limits] == [0.25, 0.5]
    for checkpoint in job.folder.glob("checkpoints/step_0*"):
        shutil.rmtree(checkpoint)
    assert "attempt_1" in job("run/config.yaml", "trainer.max_steps=1").out
    assert command(["report", "run"]) == 0
    assert_unchanged(mine)
    assert sorted(path.name for path in job.folder.glob("*nemo-optim*")) == [
        "config.nemo-optim.1.yaml",
        "report.nemo-optim.1.png",
    ]


def test_a_runs_settings_are_replaced_until_the_user_edits_or_copies_them(job):
    job("trainer.max_steps=1")
    job("trainer.max_steps=2")
    text = Path("run/config.yaml").read_text()
    assert "max_steps: 2" in text
    mine = write({"run/config.yaml": text.replace("lr: 0.001", "lr: 0.002"), "copy/config.yaml": text})
    for folder, steps in (("run", 3), ("copy", 1), ("copy", 2)):
        job(f"{folder}/config.yaml", f"exp_manager.explicit_log_dir={folder}", f"trainer.max_steps={steps}")
    assert_unchanged(mine)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("metrics.jsonl", ()),
        ("resumes.jsonl", ()),
        ("wandb_id", ()),
        ("tokenizer/vocab.json", ("data.tokenizer=other",)),
        ("multirun.yaml", ("-m",)),
    ],
)
def test_a_folder_is_refused_if_a_name_that_cannot_change_is_taken(job, name, arguments):
    mine = write({f"run/{name}": '{"step": 1, "text": "mine"}\n'})
    err = job(*arguments, code=1).err
    assert name.partition("/")[0] in err
    assert "did not write" in err
    assert os.listdir("run") == [name.partition("/")[0]]
    assert_unchanged(mine)


def test_a_start_from_step_0_is_announced_if_a_resume_may_be_expected(job):
    write({"0.001/checkpoints/gpt--step=900-last.ckpt": "NeMo's"})
    for folder, warning in (
        ("0.001", "gpt--step=900-last.ckpt is not resumed"),
        ("0.001", None),
        ("1e-3", "To continue the run in 0.001, set exp_manager.explicit_log_dir=0.001."),
    ):
        err = job(f"exp_manager.explicit_log_dir={folder}", "trainer.max_steps=1").err
        assert warning in err if warning else not err


def test_pruning_spares_what_the_user_has_added(job):
    job("trainer.max_steps=2")
    shutil.copytree("run/checkpoints/step_00000002", "run/checkpoints/step_2")
    write(
        {"run/checkpoints/step_00000002/export/notes.txt": "mine", "run/checkpoints/step_00000001/a.pt": ""}
    )
    err = job("checkpoint.keep=1", "checkpoint.every_n_steps=1").err
    assert sorted(os.listdir("run/checkpoints")) == [
        "step_00000001",
        "step_00000002",
        "step_00000006",
        "step_2",
    ]
    assert err.count("step_00000002 is not deleted, because it holds export") == 1


def test_a_run_folder_inside_a_checkpoint_is_refused_with_the_way_back(job):
    job("trainer.max_steps=2")
    Path("link").symlink_to(newest(job.folder))
    before = sorted(job.folder.rglob("*"))
    for folder, *mode in (
        ["run/checkpoints/step_00000002"],
        ["link/deeper", "-m"],
        ["run/checkpoints/step_4"],
    ):
        err = job(*mode, f"exp_manager.explicit_log_dir={folder}", code=1).err
        assert "exp_manager.resume_from_checkpoint" in err
    assert sorted(job.folder.rglob("*")) == before


@pytest.mark.parametrize(("step", "replaced"), [(3, True), (6, False)])
def test_a_renamed_folder_stops_the_run_and_resumes_under_its_new_name(job, monkeypatch, step, replaced):
    def rename():
        job.folder.rename("moved")
        if replaced:
            job.folder.mkdir()

    start = AsyncSaver.start
    with monkeypatch.context() as patch:
        patch.setattr(AsyncSaver, "start", lambda saver: (start(saver), saver.join()))
        at_step(patch, step, rename)
        assert "run was renamed, moved or deleted during training" in job(code=1).err
    assert not list(job.folder.rglob("*"))
    assert f"after step {(step - 1) // 2 * 2}" in job("exp_manager.explicit_log_dir=moved").out
    assert [row["step"] for row in metrics(Path("moved"))] == [1, 2, 3, 4, 5, 6]


def test_a_folder_that_is_renamed_as_a_save_begins_gets_no_checkpoint_under_its_old_name(job, monkeypatch):
    start = AsyncSaver.start
    monkeypatch.setattr(AsyncSaver, "start", lambda saver: (job.folder.rename("moved"), start(saver)))
    assert "was renamed" in job("trainer.max_steps=1", code=1).err
    assert not list(job.folder.glob("checkpoints/*"))


def rewritten(path, end="\n", start="", **options):
    rows = [json.dumps(json.loads(line), **options) for line in path.read_text().splitlines()]
    return (start + end.join(rows)).encode()


@pytest.mark.parametrize(
    "style",
    [
        {"separators": (",", ":")},  # jq -c
        {"indent": 2, "sort_keys": True},  # jq -S
        {"end": "\r\n\r\n# a note\r\n", "start": "\ufeff"},
    ],
    ids=["compact", "indented", "windows"],
)
def test_rewritten_metrics_are_kept_up_to_the_checkpoint(job, style):
    job("trainer.max_steps=3")
    shutil.rmtree(newest(job.folder))
    file = job.folder / "metrics.jsonl"
    file.write_bytes(before := rewritten(file, **style))
    job("trainer.max_steps=4")
    assert file.read_bytes().startswith(before[: before.rindex(b"{")] + b'{"step": 3')
    assert file.read_text().count('"step"') == 4
    assert list(read_history(job.folder, "run").step) == [1, 2, 3, 4]


def test_metrics_that_are_replaced_during_the_run_get_the_later_steps(job, monkeypatch):
    file = job.folder / "metrics.jsonl"
    at_step(monkeypatch, 2, lambda: shutil.copy(file, Path("new")).replace(file))
    job()
    assert [row["step"] for row in metrics(job.folder)] == [1, 2, 3, 4, 5, 6]
