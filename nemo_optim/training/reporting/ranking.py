"""Writes the table that ends a sweep: its jobs, ranked by their last validation loss."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nemo_optim.training.checkpoints.store import CheckpointStore
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.reporting.history import format_loss, read_history


@dataclass
class JobResult:
    number: int
    overrides: list[str]
    folder: str
    ended: bool
    """False for a job that is still running, or was killed."""
    error: str | None


def rank_jobs(jobs: list[JobResult]) -> str:
    """List the jobs with the overrides that set them apart, and then why any of them failed."""
    shared = set.intersection(*(set(job.overrides) for job in jobs))
    losses = {job.number: None if job.error else _val_loss(Path(job.folder)) for job in jobs}

    def order(job: JobResult) -> tuple[bool, float, int]:
        loss = losses[job.number]
        return job.error is not None, math.inf if loss is None or math.isnan(loss) else loss, job.number

    rows = [("job", "val loss", "status", "folder", "overrides")]
    for job in (ranked := sorted(jobs, key=order)):
        loss, own = losses[job.number], [override for override in job.overrides if override not in shared]
        shown = "-" if loss is None else format_loss(loss)
        rows.append((str(job.number), shown, _status(job), _shorten(job.folder), " ".join(own)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    causes = [f"job {job.number} failed: {_cause(job.error)}" for job in ranked if job.error]
    return "\n".join(["", *lines, *causes])


def _val_loss(folder: Path) -> float | None:
    with suppress(ConfigError):  # It has no metrics.
        run = read_history(folder, folder.name)
        if run.validated.any():
            return float(run.val_loss[run.validated][-1])
    return None


def _status(job: JobResult) -> str:
    if job.error or not job.ended:
        return "failed" if job.error else "killed or running"
    store = CheckpointStore(Path(job.folder))
    progress, config = store.peek("progress"), store.peek("config")
    if progress is None:
        return "not trained"
    finished = progress["step"] >= config["trainer"]["max_steps"]
    return "finished" if finished else f"stopped at step {progress['step']}"


def _shorten(folder: str) -> str:
    return min(folder, os.path.relpath(folder), key=len)


def _cause(error: str) -> str:
    """Reduce a traceback to its last line. The job's log has all of it."""
    return error.splitlines()[-1] if "Traceback (most recent call last)" in error else error
