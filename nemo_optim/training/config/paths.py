"""Names the run folder and the files in it."""

import hashlib
import itertools
import os
import sys
import time
from collections.abc import Iterable

METRICS, RESUMES = "metrics.jsonl", "resumes.jsonl"
EVENTS, PLOT, WANDB_ID = "tensorboard", "report.png", "wandb_id"


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def digest(arguments: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(arguments).encode(errors="surrogateescape")).hexdigest()[:8]


def default_folder(resume: bool) -> str:
    """Name a run folder after the command line and any SLURM job, so that the same command finds it again."""
    if job := os.environ.get("SLURM_JOB_ID"):
        name = f"runs/job{job}_{digest(sys.argv[1:])}"
        if resume or is_requeued() or not os.path.lexists(name):
            return name
    elif resume:
        return f"runs/run_{digest(sys.argv[1:])}"
    stamp = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    names = (f"{stamp}_{number}" if number else stamp for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))
