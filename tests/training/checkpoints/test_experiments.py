"""NeMo's `exp_dir`, `name` and `resume_from_checkpoint`."""

import os
import shutil
from pathlib import Path

import pytest

from nemo_optim.training import main
from tests.training.checkpoints.jobs import metrics, newest

pytestmark = pytest.mark.usefixtures("no_plot")
UNNAMED = "exp_manager.explicit_log_dir=null"
BRANCH = ("exp_manager.explicit_log_dir=branch", "model.hidden_dropout=0.1")
SOURCE = "exp_manager.resume_from_checkpoint="


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def folder_of(train, monkeypatch):
    """Gives the run folders that a command line would train in."""

    def folder_of(*arguments):
        folders = []
        monkeypatch.setattr(main, "_launch", lambda c, *_: folders.append(c.exp_manager.explicit_log_dir))
        return train(*arguments).err, [os.path.relpath(folder) for folder in folders]

    return folder_of


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("exp_manager.name=gpt", "nemo_experiments/gpt"),
        ("exp_manager.exp_dir=out", "out/default"),
        ("exp_manager.exp_dir=out exp_manager.name=gpt exp_manager.resume_if_exists=false", "out/gpt/20*-*"),
        ("-m exp_manager.exp_dir=out exp_manager.name=gpt", "out/gpt/0_*"),
    ],
)
def test_exp_dir_and_name_give_nemos_folder(folder_of, arguments, expected):
    err, (folder,) = folder_of(UNNAMED, *arguments.split())
    assert (err, Path("/", folder).match(f"/{expected}")) == ("", True), folder


def test_explicit_log_dir_wins_with_a_warning(folder_of):
    err, folders = folder_of("exp_manager.explicit_log_dir=mine", "exp_manager.exp_dir=out")
    assert folders == ["mine"]
    assert "exp_dir and exp_manager.name have no effect" in err


def test_a_requeued_job_finds_its_version_of_an_experiment(folder_of, monkeypatch):
    command = (UNNAMED, "exp_manager.name=gpt", "exp_manager.resume_if_exists=false")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    _, (first,) = folder_of(*command)
    Path(first, "checkpoints").mkdir(parents=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert folder_of(*command)[1] == [first]
    assert first.startswith("nemo_experiments/gpt/job7_")


def test_a_branch_continues_exactly_and_then_from_its_own_checkpoints(job):
    job("model.hidden_dropout=0.1", "checkpoint.keep=3")
    before, command = contents(job.folder), (*BRANCH, f"{SOURCE}run/checkpoints/step_00000002")
    assert (
        "resumed     after step 2 of run/checkpoints/step_00000002" in job(*command, "trainer.max_time=0").out
    )
    assert contents(job.folder) == before
    expected = metrics(job.folder)[2:]
    shutil.rmtree(job.folder)  # A requeued job no longer needs it.
    result = job(*command)
    assert "resumed     after step 3\n" in result.out
    assert (result.err, metrics(Path("branch"))) == ("", expected)


def test_a_source_that_cannot_be_used_is_refused_and_nothing_changes(job):
    job()
    (newest(job.folder) / "__0_0.distcp").write_bytes(b"")
    before = contents(job.folder)
    for arguments, message in {
        (f"{SOURCE}nowhere",): "resume_from_checkpoint=nowhere does not exist",
        (f"{SOURCE}text.txt",): "is a file",
        (f"{SOURCE}run/checkpoints/step_00000006",): "step_00000006 is damaged",
        (f"{SOURCE}run", "trainer.max_steps=4"): "is of step 4, and trainer.max_steps=4",
        (f"{SOURCE}run", "model.seed=1"): "model.seed was 1234",
    }.items():
        assert message in job(*BRANCH, *arguments, code=1).err
    assert not os.path.exists("branch")
    assert "Going back to step_00000004" in job(*BRANCH, f"{SOURCE}run", "trainer.max_steps=5").err
    assert contents(job.folder) == before


def test_a_run_never_passes_over_the_source_in_silence(job):
    job()
    shutil.copytree("run", "other")
    assert "To go back, give a new folder" in job(f"{SOURCE}run/checkpoints/step_00000004", code=1).err
    assert job(f"{SOURCE}run/checkpoints/step_00000006").err == ""
    assert "resume_from_checkpoint=other is not loaded" in job(f"{SOURCE}other").err
