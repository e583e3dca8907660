"""Names the run folder and the files in it."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterable

METRICS, RESUMES = "metrics.jsonl", "resumes.jsonl"
EVENTS, PLOT, WANDB_ID = "tensorboard", "report.png", "wandb_id"
SETTINGS, TOKENIZER = "config.yaml", "tokenizer"


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def digest(arguments: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(arguments).encode(errors="surrogateescape")).hexdigest()[:8]


def experiment_folder(exp_dir: str | None, name: str | None) -> str | None:
    """Join `exp_manager.exp_dir` and `exp_manager.name` as NeMo does. None if neither is set."""
    if not exp_dir and not name:
        return None
    return os.path.join(os.path.expanduser(exp_dir or "nemo_experiments"), name or "default")


def default_folder(command: str, resume: bool, experiment: str | None) -> str:
    """Name a run folder after a command's hash and any SLURM job, so that the same command finds it again.

    As in NeMo, a run that resumes takes the `experiment` folder itself, and any other a new folder in it.
    """
    if experiment and resume:
        return experiment
    parent = experiment or "runs"
    if job := os.environ.get("SLURM_JOB_ID"):
        name = f"{parent}/job{job}_{command}"
        if resume or is_requeued() or not os.path.lexists(name):
            return name
    elif resume:
        return f"{parent}/run_{command}"
    stamp = f"{parent}/{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    names = (f"{stamp}_{number}" if number else stamp for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))
