"""The folder that holds a run: its name, its lock and its settings."""

import errno
import fcntl
import hashlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from omegaconf import OmegaConf

from nemo_optim.checkpoint.atomic import replace_text
from nemo_optim.training.config.schema import Config, ExpManagerConfig
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.reporting.metrics import EVENTS, METRICS, PICTURE, RESUMES, WANDB_ID

_KEY = "exp_manager.explicit_log_dir"
_OF_AN_ATTEMPT = ("config.yaml", RESUMES, EVENTS, PICTURE, WANDB_ID, METRICS)


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def digest(arguments: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(arguments).encode(errors="surrogateescape")).hexdigest()[:8]


def default_folder(resume: bool) -> str:
    """Named after the command line, so that the same command finds it again, and after any SLURM job."""
    if job := os.environ.get("SLURM_JOB_ID"):
        name = f"runs/job{job}_{digest(sys.argv[1:])}"
        if resume or is_requeued() or not os.path.lexists(name):
            return name
    elif resume:
        return f"runs/run_{digest(sys.argv[1:])}"
    stamp = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    names = (f"{stamp}_{number}" if number else stamp for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))


def check_folder(settings: ExpManagerConfig) -> None:
    folder = Path(settings.explicit_log_dir or "").expanduser()
    if folder.is_file():
        raise ConfigError(f"{_KEY}={folder} is a file. Choose a folder.")
    if not settings.resume_if_exists and any((folder / name).exists() for name in (METRICS, "checkpoints")):
        raise ConfigError(
            f"{_KEY}={folder} already holds a run, and exp_manager.resume_if_exists=false. Choose another "
            "folder, or delete that one."
        )


class RunFolder:
    """The first rank's hold on the folder. The system lets go of the lock when the process ends, however."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: IO[str] | None = None

    def lock_if_present(self) -> None:
        if self.path.is_dir():
            self._take_lock()

    def claim(self, config: Config, resuming: bool) -> Path | None:
        """Make the folder if need be, and write the resolved settings into it.

        Metrics that no checkpoint goes with are moved, with their settings and reports. Returns where to.
        """
        earlier = None
        try:
            if self._lock is None:
                self.path.mkdir(parents=True, exist_ok=True)
                self._take_lock()
                if (self.path / METRICS).exists():
                    raise ConfigError(f"another job has just run in {self.path}. Start again, or set {_KEY}.")
            if not resuming and (self.path / METRICS).exists():
                names = (self.path / f"attempt_{number}" for number in itertools.count(1))
                earlier = next(name for name in names if not name.exists())
                earlier.mkdir()
                for file in filter(Path.exists, (self.path / name for name in _OF_AN_ATTEMPT)):
                    file.rename(earlier / file.name)
            replace_text(self.path / "config.yaml", OmegaConf.to_yaml(OmegaConf.structured(config)))
        except OSError as error:
            raise _unwritable(error) from None
        return earlier

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _take_lock(self) -> None:
        try:
            self._lock = (self.path / ".lock").open("a+")
        except OSError as error:
            raise _unwritable(error) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                warn(f"{self.path} cannot be locked ({error.strerror}). Make sure that no other job uses it.")
                return
            self._lock.seek(0)
            holder = self._lock.read().strip() or "starting"
            raise ConfigError(
                f"{self.path} is in use by a live job ({holder}). Stop that one, or set {_KEY}."
            ) from None
        self._lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=self._lock, flush=True)


def _unwritable(error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot write {error.filename}: {error.strerror}. Set {_KEY} to a folder that you can write to."
    )
