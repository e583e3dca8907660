"""Checks, locks and watches the run folder, and prepares it for a new or a resumed run."""

import itertools
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from nemo_optim.checkpoint.atomic import creating_folder
from nemo_optim.training.checkpoints.ownership import (
    check_outside_checkpoints,
    holds_run,
    latest_version,
    plot_file,
    read_head,
)
from nemo_optim.training.checkpoints.settings_file import is_stamped, settings_file, write_settings
from nemo_optim.training.checkpoints.store import CheckpointStore
from nemo_optim.training.config.paths import EVENTS, METRICS, RESUMES, SETTINGS, TOKENIZER, WANDB_ID
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data.tokenizer import BYTES, save_tokenizer
from nemo_optim.training.errors import ConfigError, TrainingError, file_errors
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.locks import lock_file

_KEY = "exp_manager.explicit_log_dir"
_UNWRITABLE = "cannot write {file}: {reason}. Fix that, or set " + _KEY + " to another folder."
_ATTEMPT_FILES = (RESUMES, EVENTS, WANDB_ID, METRICS)
_NEMO_CHECKPOINTS = ("*.ckpt", "*.nemo", "*-last")


def check_run_folder(folder: Path, tokenizer: str) -> None:
    """Raise `ConfigError` if a run here would be pruned with a checkpoint, or replace a user's file."""
    with file_errors(f"cannot use {{file}}: {{reason}}. Set {_KEY} to another folder.", folder):
        check_outside_checkpoints(folder)
        if holds_run(folder) or is_stamped(latest_version(folder / SETTINGS)):
            return
    names = [METRICS, RESUMES, WANDB_ID, *[TOKENIZER] * _copies_tokenizer(folder, tokenizer)]
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise ConfigError(
            f"{folder} holds {' and '.join(taken)}, which the trainer did not write and would replace. Move "
            f"that away, or set {_KEY} to another folder."
        )


def warn_if_not_resuming(folder: Path) -> None:
    """Warn if a run starts from step 0 although its user may expect it to continue another."""
    store = CheckpointStore(folder)
    if store.complete():
        return
    if foreign := sorted(path for pattern in _NEMO_CHECKPOINTS for path in store.root.glob(pattern)):
        warn(
            f"{foreign[-1]} is not resumed, as the trainer cannot read NeMo's or Lightning's checkpoints. "
            "This run starts from step 0."
        )
    with suppress(ValueError):  # Release 0.1.0 let Hydra read the name 1e-3 as the number 0.001.
        name = str(folder)
        number = str(int(name) if name.replace("_", "").isdigit() else float(name))
        if CheckpointStore(Path(number)).complete():
            warn(f"{name} is a new run. To continue the run in {number}, set {_KEY}={number}.")


def _copies_tokenizer(folder: Path, name: str) -> bool:
    return name != BYTES and Path(name).expanduser().resolve() != (folder / TOKENIZER).resolve()


class RunFolder:
    """Rank 0's exclusive access to the run folder. The system releases the lock if the process is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: TextIO | None = None
        self._claimed = False
        """Whether the folder is ours, with a lock or on a file system that has none."""

    def lock_if_present(self) -> None:
        if self.path.is_dir():
            self._acquire()

    def prepare(self, config: Config, resuming: bool, damaged: list[Path]) -> list[tuple[str, str]]:
        """Create the folder, and write the config and tokenizer. Returns banner rows for what was moved."""
        store, rows = CheckpointStore(self.path), []
        with file_errors(_UNWRITABLE, self.path):
            if not self._claimed:
                self.path.mkdir(parents=True, exist_ok=True)
                self._acquire()
                if (self.path / METRICS).exists():
                    raise ConfigError(f"another job has just run in {self.path}. Start again, or set {_KEY}.")
            settings = settings_file(self.path)
            if not resuming and (self.path / METRICS).exists():
                (earlier := self._unused_name("attempt_")).mkdir()
                files = [settings, plot_file(self.path), *(self.path / name for name in _ATTEMPT_FILES)]
                for file in filter(Path.exists, files):
                    file.rename(earlier / file.name)
                rows.append(("restarted", f"there is no checkpoint; the earlier metrics are in {earlier}"))
            write_settings(settings, config)
            if settings.name != SETTINGS:
                rows.append(("settings", f"{settings}, as {SETTINGS} there may hold your edits"))
            self._copy_tokenizer(config.data.tokenizer, resuming)
        store.clear_leftovers()
        return rows + [("set aside", str(store.set_aside(path))) for path in damaged]

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _acquire(self) -> None:
        path = self.path / ".lock"
        with file_errors(_UNWRITABLE, path):
            path.open("a").close()
        self._claimed = True
        try:
            self._lock = lock_file(path, wait=False)
        except BlockingIOError:
            holder = read_head(path).decode(errors="replace").strip() or "starting"
            raise ConfigError(
                f"{self.path} is in use by a live job ({holder}). Stop that one, or set {_KEY}."
            ) from None
        except OSError as error:
            warn(f"{self.path} cannot be locked ({error.strerror}). Make sure that no other job uses it.")
            return
        if re.fullmatch(rb"(process \d+ on .*\n)?", read_head(path)):  # Else it is another program's.
            with file_errors(_UNWRITABLE, path):
                os.ftruncate(self._lock.fileno(), 0)
                os.write(self._lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def _copy_tokenizer(self, name: str, resuming: bool) -> None:
        """Copy the tokenizer for a later export, by when the original may have moved or changed."""
        copy = self.path / TOKENIZER
        if not _copies_tokenizer(self.path, name) or (resuming and copy.is_dir()):
            return
        with creating_folder(copy, self.path / ".tokenizer.new") as draft:
            save_tokenizer(name, draft)
            if copy.is_dir():
                copy.rename(self._unused_name("tokenizer.old"))

    def _unused_name(self, prefix: str) -> Path:
        return next(path for n in itertools.count(1) if not (path := self.path / f"{prefix}{n}").exists())


class FolderWatch:
    """Notices that the run folder has been moved. Its checkpoints and its metrics would then part ways."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self._path = folder.absolute() if ranks > 1 else folder  # The other ranks use the absolute path.
        self._identity = self._path.stat() if self._path.exists() else None

    def check(self) -> None:
        try:
            if self._identity is None or os.path.samestat(self._path.stat(), self._identity):
                return
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:  # A network file system may recover. If not, the next write reports it.
            return
        raise TrainingError(
            f"the run folder {self._path} was renamed, moved or deleted during training. To resume from its "
            f"last checkpoint, move it back, or give its new path as {_KEY}."
        )
