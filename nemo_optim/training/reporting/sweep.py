"""Follows a sweep from its start to its table of results, under any of Hydra's launchers.

A launcher such as submitit runs the jobs in other processes, and Hydra does not hand back what they return.
So each job writes how it ended to a file in the sweep's folder.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.singleton import Singleton
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from nemo_optim.checkpoint.atomic import replace_text
from nemo_optim.training.checkpoints.ownership import check_outside_checkpoints, read_head
from nemo_optim.training.config.paths import default_folder, digest, experiment_folder
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.console import fail, tolerating_closed_output
from nemo_optim.training.launch.world import is_first_rank, own_rank
from nemo_optim.training.reporting.ranking import JobResult, rank_jobs

_KEY = "exp_manager.explicit_log_dir"


class Sweep(Callback, metaclass=Singleton):
    """The state of one command, which may be a sweep. Launchers copy Hydra's singletons to their jobs."""

    def __init__(self) -> None:
        self._reset("", ranks_jobs=False)

    def _reset(self, command: str, ranks_jobs: bool) -> None:
        self.command = command
        """The hash of the command line, which names the default folder."""
        self.failed = False
        self._ranks_jobs = ranks_jobs
        self._folders: dict[tuple[bool, str | None], str] = {}
        self._scratch: str | None = None
        self._results: Path | None = None

    @contextmanager
    def running(self, arguments: list[str], ranks_jobs: bool) -> Iterator[None]:
        """Run a command. If it is a sweep, print its table at the end, even after an error or a signal."""
        self._reset(digest(arguments), ranks_jobs)
        OmegaConf.register_new_resolver("sweep_folder", _sweep_folder, replace=True)
        OmegaConf.register_new_resolver("digest", digest, replace=True)
        with ExitStack() as stack:
            if not is_first_rank():
                self._scratch = stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(self.finish)
            yield

    def folder(self, explicit: str | None, resume: bool, experiment: str | None) -> str:
        """Name the sweep's folder. Hydra creates it on every rank, so all but rank 0 get a temporary one."""
        if chosen := self._scratch or explicit:
            return os.path.expanduser(chosen)
        if (resume, experiment) not in self._folders:  # The name may depend on the time.
            self._folders[resume, experiment] = default_folder(self.command, resume, experiment)
        return self._folders[resume, experiment]

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        launcher = config.hydra.launcher
        try:
            _check_launcher(launcher)
            self._results = _prepare_folder(Path(config.hydra.sweep.dir))
        except ConfigError as error:  # Hydra would reduce it to a warning, and carry on.
            fail(str(error))
            sys.exit(1)
        if "submitit_folder" in launcher:
            self._ranks_jobs = True  # Only the table shows the jobs' errors here.
            logs = launcher.submitit_folder.removesuffix("%j")
            print(f"sweep: waiting for the jobs, whose logs are in {logs}", flush=True)

    def start_job(self, hydra: HydraConf) -> bool:
        """Record that a job is running. Returns whether it has run before in this sweep, and was requeued."""
        requeued = self._results is not None and self._result_file(hydra).exists()
        self._record(hydra, ended=False, error=None)
        return requeued

    def end_job(self, hydra: HydraConf, error: str | None = None) -> None:
        self.failed |= error is not None
        self._record(hydra, ended=True, error=error)

    def finish(self) -> None:
        """Print the table, if this is a sweep that has not printed it yet."""
        if (folder := self._results) is None:
            return
        self._results, jobs = None, dict[int, JobResult]()
        for file in sorted(folder.glob("*.json"), key=os.path.getmtime):
            result = JobResult(**json.loads(file.read_bytes()))
            # The first rank that failed has the cause. The others then lose their connection to it.
            if (earlier := jobs.get(result.number)) is None or not earlier.error:
                jobs[result.number] = result
        shutil.rmtree(folder, ignore_errors=True)
        self.failed |= any(job.error or not job.ended for job in jobs.values())
        if jobs and self._ranks_jobs and is_first_rank():
            with tolerating_closed_output():
                print(rank_jobs(list(jobs.values())), flush=True)

    def _result_file(self, hydra: HydraConf) -> Path:
        assert self._results is not None
        return self._results / f"{hydra.job.num}-{own_rank()}.json"

    def _record(self, hydra: HydraConf, ended: bool, error: str | None) -> None:
        if self._results is None:
            return
        result = JobResult(hydra.job.num, list(hydra.overrides.task), hydra.runtime.output_dir, ended, error)
        with suppress(OSError):  # Jobs on a cluster outlive a command that was interrupted.
            replace_text(self._result_file(hydra), json.dumps(asdict(result)))


def _sweep_folder(
    explicit: str | None, resume: bool, exp_dir: str | None = None, name: str | None = None
) -> str:
    return Sweep().folder(explicit, resume, experiment_folder(exp_dir, name))


def _check_launcher(launcher: DictConfig) -> None:
    if launcher.get("_target_", "").endswith(".LocalLauncher") and (tasks := launcher.tasks_per_node) > 1:
        raise ConfigError(
            f"hydra.launcher.tasks_per_node={tasks} gives a job several ranks only on SLURM. With "
            f"submitit_local, use trainer.devices={tasks} instead."
        )


def _prepare_folder(folder: Path) -> Path:
    """Create a sweep's folder, and in it a temporary one for the jobs' results."""
    with file_errors(
        f"cannot write in {{path}}: {{reason}}. Fix that, or set {_KEY} to another folder.", folder
    ):
        check_outside_checkpoints(folder)
        head = read_head(file := folder / "multirun.yaml")
        if head and (file.is_symlink() or not head.startswith(b"hydra:\n  run:\n    dir: ")):
            raise ConfigError(
                f"Hydra would overwrite {file}, which it did not write. Rename that, or set {_KEY} to "
                "another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".results-", dir=folder)).absolute()
