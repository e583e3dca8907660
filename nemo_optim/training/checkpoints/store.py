"""Manages a run's `checkpoints/` folder. A checkpoint appears and disappears only by a rename."""

import errno
import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.atomic import commit_folder, remove_folder, replace_text, sync
from nemo_optim.checkpoint.versions import check_format_version
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn

FORMAT_VERSION = 3
MANIFEST, CHECKSUMS = "checkpoint.json", "SHA256SUMS"
_METADATA = ".metadata"  # torch's, named here too as this module is read before torch is imported
_PARTIAL, _PRUNED = ".partial", ".pruned"
_OUR_FOLDER = re.compile(r"step_(\d{8}|[1-9]\d{8,})(\.partial|\.pruned)?")
# With the temporary names of torch and of `replace_text`, and what NFS and file browsers leave.
_OUR_FILE = re.compile(
    r"checkpoint\.json|SHA256SUMS|\.metadata(\.tmp)?|__\d+_\d+\.distcp|\.partial-\w{8}|\.nfs\w+|\.DS_Store"
)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class CheckpointStore:
    """A run's checkpoints. Every rank may read them, but only rank 0, which holds the lock, changes them."""

    def __init__(self, run_folder: Path) -> None:
        self.root = run_folder / "checkpoints"
        self._spared: set[Path] = set()

    def complete(self) -> list[Path]:
        """List the committed checkpoints, newest first."""
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")), reverse=True)

    def peek(self, key: str) -> Any:
        return peek(self.complete(), key)

    def partial(self, step: int) -> Path:
        return self.root / f"step_{step:08d}{_PARTIAL}"

    def clear_leftovers(self) -> None:
        """Remove what a killed job was writing or pruning."""
        for suffix in (_PARTIAL, _PRUNED):
            for path in self.root.glob(f"step_*{suffix}"):
                if self._is_ours(path):
                    _remove(path)

    def set_aside(self, damaged: Path) -> Path:
        """Rename a damaged checkpoint, since its step will be saved again."""
        count = len(list(self.root.glob(f"{damaged.name}.damaged*")))
        return damaged.rename(damaged.with_suffix(".damaged" + "+" * count))

    def commit(self, partial: Path, manifest: dict[str, Any], sums: dict[str, str], keep: int) -> None:
        """Write the manifest and checksums, rename the folder, and prune. The tensors must be on disk."""
        if missing := [name for name in sums if not (partial / name).exists()]:
            raise OSError(f"rank 0 cannot see {missing[0]}. The run folder must be shared by all nodes")
        replace_text(partial / MANIFEST, json.dumps(manifest, indent=1))
        sums = sums | {MANIFEST: checksum(partial / MANIFEST)}
        replace_text(
            partial / CHECKSUMS, "".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items()))
        )
        commit_folder(partial, partial.with_suffix(""))
        sync(self.root.parent)
        for old in [path for path in self.complete() if _OUR_FOLDER.fullmatch(path.name)][keep:]:
            if self._is_ours(old):
                _remove(old)

    def _is_ours(self, folder: Path) -> bool:
        """Whether the trainer wrote a folder and all that is in it. Warns once if a user added to it."""
        if not _OUR_FOLDER.fullmatch(folder.name) or folder.is_symlink() or not folder.is_dir():
            return False
        added = sorted(name for name in os.listdir(folder) if not _OUR_FILE.fullmatch(name))
        if added and folder not in self._spared:
            self._spared.add(folder)
            warn(f"{folder} is not deleted, because it holds {added[0]}, which the trainer did not write.")
        return not added


def checkpoints_at(path: Path, label: str = "") -> list[Path]:
    """List the checkpoint at `path`, or a run's if that is a run folder, newest first.

    Raises `ConfigError` if there is none. `label` goes before the path in its message.
    """
    advice = "Give a run folder, or one of its checkpoints/step_N."
    if not path.is_dir():
        raise ConfigError(f"{label}{path} {'is a file' if path.exists() else 'does not exist'}. {advice}")
    if found := CheckpointStore(path).complete() or (
        path.name == "checkpoints" and CheckpointStore(path.parent).complete()
    ):
        return found
    if re.match(r"step_\d", path.name) or any(
        (path / name).exists() for name in (MANIFEST, _METADATA, CHECKSUMS)
    ):
        return [path]
    raise ConfigError(f"{label}{path} has no checkpoint. {advice}")


def peek(checkpoints: list[Path], key: str) -> Any:
    """Read an entry of the first readable manifest, without verifying checksums, or return None."""
    for folder in checkpoints:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return read_manifest(folder)[key]
    return None


def starting_points(folder: str | None, source: str | None) -> list[Path]:
    """List the checkpoints that a run may start from: its own, or else those of `resume_from_checkpoint`."""
    own = CheckpointStore(Path(folder).expanduser()).complete() if folder else []
    if own or not source:
        return own
    return checkpoints_at(Path(source).expanduser(), "exp_manager.resume_from_checkpoint=")


def _remove(folder: Path) -> None:
    """Remove a checkpoint, or warn. NFS refuses while a reader has a file open, and training can continue."""
    try:
        remove_folder(folder, aside=folder if folder.suffix else folder.with_suffix(_PRUNED))
    except OSError as error:
        warn(f"{folder} could not be removed ({error.strerror}). The next start tries again.")


def find_damage(folder: Path, rank: int, ranks: int) -> str | None:
    """Verify this rank's share of a checkpoint's files. Returns what is wrong, or None."""
    try:
        _check_version(folder)
        lines = (folder / CHECKSUMS).read_text(errors="replace").splitlines()
        sums = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        present = {MANIFEST, _METADATA, *(name for name in os.listdir(folder) if name.endswith(".distcp"))}
        if unmatched := sorted(present ^ sums.keys()):
            return (
                f"{unmatched[0]} is missing from {CHECKSUMS}"
                if unmatched[0] in present
                else f"{unmatched[0]!r} is missing"
            )
        wrong = [name for name in sorted(sums)[rank::ranks] if checksum(folder / name) != sums[name]]
        if wrong or checksum(folder / MANIFEST) != sums[MANIFEST]:
            return f"{[*wrong, MANIFEST][0]} does not match its checksum"
        step = read_manifest(folder)["progress"]["step"]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return f"it cannot be read ({error.strerror})"
    named = re.fullmatch(r"step_(\d+)", folder.name)  # a copy may have any name
    return f"{MANIFEST} is of step {step}" if named and step != int(named[1]) else None


def read_manifest(folder: Path) -> dict[str, Any]:
    return json.loads((folder / MANIFEST).read_bytes())


def _check_version(folder: Path) -> None:
    """Refuse a newer format. This comes before the checksums, which that format may store differently."""
    try:
        version = read_manifest(folder)["format_version"]
    except (ValueError, KeyError, TypeError):
        return  # the checksums will name the damage
    if isinstance(version, int):
        check_format_version(folder, version, FORMAT_VERSION)
