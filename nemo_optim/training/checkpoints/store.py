"""The folder of a run's checkpoints. Only a rename ever makes one appear or disappear under its own name."""

import errno
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.atomic import commit_folder, remove_folder, replace_text, sync
from nemo_optim.checkpoint.versions import check_format_version
from nemo_optim.training.launch.console import warn

FORMAT_VERSION = 2
MANIFEST, SUMS = "checkpoint.json", "SHA256SUMS"
_METADATA = ".metadata"  # torch's, named here too as this module is read before torch is imported
_PARTIAL, _PRUNED = ".partial", ".pruned"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Store:
    """Every rank may read. Only the first, which holds the run folder's lock, changes anything."""

    def __init__(self, run_folder: Path) -> None:
        self.root = run_folder / "checkpoints"

    def complete(self) -> list[Path]:
        """Newest first."""
        found = [path for path in self.root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")), reverse=True)

    def partial(self, step: int) -> Path:
        return self.root / f"step_{step:08d}{_PARTIAL}"

    def clear_leftovers(self) -> None:
        """Remove what a killed job was writing or pruning."""
        for suffix in (_PARTIAL, _PRUNED):
            for path in self.root.glob(f"step_*{suffix}"):
                _remove(path)

    def set_aside(self, damaged: Path) -> Path:
        """Free its name, as that step will be saved again."""
        count = len(list(self.root.glob(f"{damaged.name}.damaged*")))
        return damaged.rename(damaged.with_suffix(".damaged" + "+" * count))

    def commit(self, partial: Path, manifest: dict[str, Any], sums: dict[str, str], keep: int) -> None:
        """Takes the checksums of files that are on disk by now."""
        if missing := [name for name in sums if not (partial / name).exists()]:
            raise OSError(f"rank 0 cannot see {missing[0]}. The run folder must be shared by all nodes")
        replace_text(partial / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1))
        sums = sums | {MANIFEST: checksum(partial / MANIFEST)}
        replace_text(partial / SUMS, "".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items())))
        commit_folder(partial, partial.with_suffix(""))
        sync(self.root.parent)
        for old in self.complete()[keep:]:
            _remove(old)


def _remove(folder: Path) -> None:
    """NFS refuses while a reader has a file open, which is no reason to stop training."""
    try:
        remove_folder(folder, aside=folder if folder.suffix else folder.with_suffix(_PRUNED))
    except OSError as error:
        warn(f"{folder} could not be removed ({error.strerror}). The next start tries again.")


def find_damage(folder: Path, rank: int, ranks: int) -> str | None:
    """Check this rank's share of a checkpoint's files."""
    try:
        _check_version(folder)
        lines = (folder / SUMS).read_text(errors="replace").splitlines()
        sums = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        present = {MANIFEST, _METADATA, *(name for name in os.listdir(folder) if name.endswith(".distcp"))}
        if odd := sorted(present ^ sums.keys()):
            return f"{odd[0]} is missing from {SUMS}" if odd[0] in present else f"{odd[0]!r} is missing"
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
    """Before the checksums, which a newer format may keep another way."""
    try:
        version = read_manifest(folder)["format_version"]
    except (ValueError, KeyError, TypeError):
        return  # the checksums will name the damage
    if isinstance(version, int):
        check_format_version(folder, version, FORMAT_VERSION)
