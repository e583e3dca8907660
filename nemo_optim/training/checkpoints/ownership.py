"""Tells the trainer's files from the user's, so that none of the user's is ever replaced or deleted."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nemo_optim.training.checkpoints.store import CHECKSUMS, MANIFEST, CheckpointStore
from nemo_optim.training.config.paths import METRICS, PLOT
from nemo_optim.training.errors import ConfigError

PLOT_MARK = "nemo-optim report"
"""In the metadata of our PNG files."""
_KEY = "exp_manager.explicit_log_dir"
_HEAD_BYTES = 4096


def check_outside_checkpoints(folder: Path) -> None:
    real = folder.resolve()
    for path in (real, *real.parents):
        if all(os.path.exists(path / name) for name in (MANIFEST, CHECKSUMS)):
            raise ConfigError(
                f"the run folder {folder} {'is' if path == real else 'is inside'} a checkpoint. To go back "
                f"to that step, set exp_manager.resume_from_checkpoint={path}, and {_KEY} to a new folder."
            )
        if path.name == "checkpoints" and holds_run(path.parent):
            raise ConfigError(
                f"the run folder {folder} is among the checkpoints of a run, which prunes them. To continue "
                f"that run, set {_KEY}={path.parent}. To go back to an earlier step, give a new folder, and "
                "that step's as exp_manager.resume_from_checkpoint."
            )


def free_version(path: Path, is_ours: Callable[[Path], bool]) -> Path:
    """Choose where to write a file: over our latest version of it, or else under the next unused name."""
    number = _latest_number(path)
    latest = _version(path, number)
    return latest if not os.path.lexists(latest) or is_ours(latest) else _version(path, number + 1)


def latest_version(path: Path) -> Path:
    return _version(path, _latest_number(path))


def plot_file(folder: Path) -> Path:
    """Choose where a folder's plot goes. That is `report.png`, unless the user has another image there."""

    def is_ours(path: Path) -> bool:
        head = b"" if path.is_symlink() else read_head(path)
        # Release 0.1.0 left no mark, but its plots all have this width.
        released = b"Matplotlib" in head and int.from_bytes(head[16:20]) == 1200 and holds_run(folder)
        return PLOT_MARK.encode() in head or released

    return free_version(folder / PLOT, is_ours)


def read_head(path: Path) -> bytes:
    """Read the start of a file, which is enough to tell what wrote it. Empty if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def holds_run(folder: Path) -> bool:
    if any(os.path.exists(path / MANIFEST) for path in CheckpointStore(folder).complete()):
        return True
    head = read_head(folder / METRICS)  # It is empty until the first step.
    return (
        b'"tokens_per_second"' in head and b'"loss_scale"' in head if head else (folder / METRICS).is_file()
    )


def _version(path: Path, number: int) -> Path:
    return path.with_suffix(f".nemo-optim.{number}{path.suffix}") if number else path


def _latest_number(path: Path) -> int:
    numbers = (
        other.name.split(".")[-2] for other in path.parent.glob(f"{path.stem}.nemo-optim.*{path.suffix}")
    )
    return max((int(number) for number in numbers if re.fullmatch(r"[1-9][0-9]*", number)), default=0)
