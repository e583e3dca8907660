"""Prints warnings and errors once per node, and survives an output that closes."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.locks import lock_file
from nemo_optim.training.launch.world import srun_step


def warn(message: str) -> None:
    """Print a warning without breaking a progress bar, from only one of a node's ranks."""
    _print_once(f"warning: {message}", topic=message)


def fail(message: str) -> None:
    """Print an error, unless another of this node's ranks has failed first."""
    _print_once(f"error: {message}", topic="error")


def _print_once(line: str, topic: str) -> None:
    with first_to_print(topic) as first:
        if first:
            tqdm.write(line, file=sys.stderr)
            sys.stderr.flush()


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<11} {text}" for label, text in rows)


@contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Ignore a closed stdout. Ctrl-C on `train.py | tee` ends `tee` first, and the run must still save."""
    try:
        yield
    except OSError:
        discard_output()


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def first_to_print(topic: str) -> Iterator[bool]:
    """Yield True on the first of this node's ranks to get here with a topic. The others wait for it.

    Leaving it to rank 0 would lose what only another rank knows, and a launcher may kill rank 0 before it has
    printed an error that all ranks share. So the ranks use marker files, which need no process group.
    """
    if (folder := _marker_folder()) is None:
        yield True
        return
    marker = folder / hashlib.sha256(topic.encode(errors="replace")).hexdigest()
    with lock_file(marker.with_suffix(".lock")):
        yield not marker.exists()
        marker.touch()


def _marker_folder() -> Path | None:
    """Find a folder that a node's ranks share. torch's launchers make one; under `srun` we make our own."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # <attempt>/<local rank>/error.json
    if error_file.parent.name == os.environ.get("LOCAL_RANK") and error_file.parent.is_dir():
        return error_file.parents[1]
    with suppress(ConfigError, OSError):  # Printing twice is better than not printing.
        if (step := srun_step()) and step.tasks[step.node] > 1:
            folder = Path(tempfile.gettempdir(), f"nemo-optim-said-{step.name}-{step.node}")
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid == os.getuid():
                return folder
    return None


def progress_bar(action: str, files: Iterable[Path]) -> tqdm:
    """Make a progress bar over files' bytes. It hides for quick work, and updates a log twice a minute."""
    delay, interval = (1, 0.2) if sys.stderr.isatty() else (5, 30)
    return tqdm(
        desc=action,
        total=sum(path.stat().st_size for path in files),
        unit="B",
        unit_scale=True,
        delay=delay,
        mininterval=interval,
        maxinterval=max(10, interval),
    )
