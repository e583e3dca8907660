"""Ways in which a run ends, and what the next start finds."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nemo_optim.training.checkpoints.run_folder import RunFolder
from nemo_optim.training.checkpoints.store import CheckpointStore
from tests.training.checkpoints.jobs import metrics, newest


def test_a_closed_output_saves_and_stops(job, monkeypatch):
    """As when Ctrl-C ends `tee` first."""
    reading, writing = os.pipe()
    commit = CheckpointStore.commit

    def commit_and_hang_up(store, *args):
        commit(store, *args)
        if len(store.complete()) == 1:
            os.close(reading)

    monkeypatch.setattr(CheckpointStore, "commit", commit_and_hang_up)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        job("trainer.max_steps=1000", code=128 + signal.SIGPIPE)
    assert newest(job.folder).name == f"step_{metrics(job.folder)[-1]['step']:08d}"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_the_last_save_ends_a_sweep(job, monkeypatch, number):
    commit, before = (
        CheckpointStore.commit,
        signal.signal(number, signal.SIG_DFL),
    )  # `nohup` would have it ignored
    monkeypatch.setattr(
        CheckpointStore, "commit", lambda *args: (os.kill(os.getpid(), number), commit(*args))
    )
    out = job("-m", "optim.lr=0.1,0.2", "trainer.max_steps=1", code=128 + number).out
    signal.signal(number, before)
    assert "finished 1 steps" in out
    assert "sweep job 1" not in out


def test_a_sweeps_jobs_resume_only_themselves(job):
    job("-m", "optim.lr=0.1,0.2", "trainer.max_steps=1")
    out = job("-m", "optim.lr=0.1,0.3", "trainer.max_steps=1").out
    assert (out.count("already finished"), out.count("finished 1 steps")) == (1, 1)


def test_a_run_that_diverges_keeps_its_earlier_checkpoints(job):
    job()
    assert "delete its newest" in job("optim.lr=1e30", "trainer.max_steps=60", code=1).err
    assert newest(job.folder).name == "step_00000006"


def test_a_checkpoint_that_cannot_be_pruned_does_not_stop_the_run(job, monkeypatch):
    def busy(path, ignore_errors=False):
        if not ignore_errors:
            raise OSError(39, "Directory not empty")

    monkeypatch.setattr(shutil, "rmtree", busy)
    for steps in (6, 7):
        assert "could not be removed" in job(f"trainer.max_steps={steps}").err


def test_metrics_without_a_checkpoint_are_kept(job):
    job()
    before = metrics(job.folder)
    shutil.rmtree(job.folder / "checkpoints")
    assert "earlier metrics are in run/attempt_1" in job("model.seed=5").out
    assert metrics(job.folder / "attempt_1") == before != metrics(job.folder)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_metrics_that_cannot_be_written_give_the_cause(job, monkeypatch):
    real = Path.open

    def full(path, mode="r", *args, **options):
        return real(Path("/dev/full") if path.name == "metrics.jsonl" else path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", full)
    assert "cannot write run/metrics.jsonl: No space left on device" in job(code=1).err


def test_a_requeued_job_resumes_even_if_its_first_start_was_not_to(job, monkeypatch):
    command = (
        "exp_manager.explicit_log_dir=null",
        "exp_manager.resume_if_exists=false",
        "trainer.max_time=0",
    )
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert "To resume, drop exp_manager.resume_if_exists=false" in job(*command).out
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "resumed     after step 1" in job(*command).out
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert "stopped at step 1" in job(*command).out


def test_max_time_saves_and_the_same_command_goes_on_to_the_end(job, tmp_path):
    command = ("exp_manager.explicit_log_dir=null", "trainer.max_time=00:00:00:00", "trainer.max_steps=2")
    assert "stopped at step 1 by trainer.max_time" in job(*command).out
    assert "finished 2 steps" in job(*command).out
    assert "already finished its 2 steps" in job(*command).out
    (folder,) = (tmp_path / "runs").iterdir()
    assert [row["step"] for row in metrics(folder)] == [1, 2]
    job(*command, "optim.lr=0.1")
    for _ in range(2):
        job(*command, "exp_manager.resume_if_exists=false")
    assert len(os.listdir("runs")) == 4


def test_two_live_jobs_cannot_share_a_folder(job):
    job.folder.mkdir()
    holder = RunFolder(job.folder)
    holder.lock_if_present()
    assert f"in use by a live job (process {os.getpid()} on" in job(code=1).err
    holder.close()
    job()


def test_a_run_that_never_took_a_step_does_not_count_as_finished(job):
    for _ in range(2):
        assert "not finite" in job("trainer.precision=16", "scaler.init_scale=1e30", code=1).err


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
@pytest.mark.slow
def test_a_short_soak(tmp_path):
    """Real kills of the launcher and of a rank. No rank and no lock may be left behind."""
    command = [sys.executable, "-m", "scripts.soak", "--kills", "2", "--folder", tmp_path / "soak"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "killed the launcher" in done.stdout
    assert "equal the straight run's" in done.stdout


def test_a_file_system_without_locks_gets_a_warning_and_the_run_resumes(job, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert job().err.count("run cannot be locked") == 1
    assert "after step 6" in job("trainer.max_steps=7").out
