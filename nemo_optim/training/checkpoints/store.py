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
from nemo_optim.training.launch.console import warn

FORMAT_VERSION = 2
MANIFEST, CHECKSUMS = "checkpoint.json", "SHA256SUMS"
_METADATA = ".metadata"  # torch's, named here too as this module is read before torch is imported
_PARTIAL, _PRUNED = ".partial", ".pruned"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class CheckpointStore:
    """A run's checkpoints. Every rank may read them, but only rank 0, which holds the lock, changes them."""

    def __init__(self, run_folder: Path) -> None:
        self.root = run_folder / "checkpoints"

    def complete(self) -> list[Path]:
        """List the committed checkpoints, newest first."""
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")), reverse=True)

    def peek(self, key: str) -> Any:
        """Read an entry of the newest readable manifest, without verifying checksums, or return None."""
        for folder in self.complete():
            with suppress(OSError, ValueError, KeyError, TypeError):
                return read_manifest(folder)[key]
        return None

    def partial(self, step: int) -> Path:
        return self.root / f"step_{step:08d}{_PARTIAL}"

    def clear_leftovers(self) -> None:
        """Remove what a killed job was writing or pruning."""
        for suffix in (_PARTIAL, _PRUNED):
            for path in self.root.glob(f"step_*{suffix}"):
                _remove(path)

    def set_aside(self, damaged: Path) -> Path:
        """Rename a damaged checkpoint, since its step will be saved again."""
        count = len(list(self.root.glob(f"{damaged.name}.damaged*")))
        return damaged.rename(damaged.with_suffix(".damaged" + "+" * count))

    def commit(self, partial: Path, manifest: dict[str, Any], sums: dict[str, str], keep: int) -> None:
        """Write the manifest and checksums, rename the folder, and prune. The tensors must be on disk."""
        if missing := [name for name in sums if not (partial / name).exists()]:
            raise OSError(f"rank 0 cannot see {missing[0]}. The run folder must be shared by all nodes")
        replace_text(partial / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1))
        sums = sums | {MANIFEST: checksum(partial / MANIFEST)}
        replace_text(
            partial / CHECKSUMS, "".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items()))
        )
        commit_folder(partial, partial.with_suffix(""))
        sync(self.root.parent)
        for old in self.complete()[keep:]:
            _remove(old)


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
