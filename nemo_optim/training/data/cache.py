"""Caches tokens and file metadata. An entry appears by one rename, so a kill or a race never leaves half.

Locks only save other processes from repeating the work. Correctness does not depend on them.
"""

import errno
import hashlib
import json
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.atomic import creating_folder, replacing
from nemo_optim.training.data.splits import UNREADABLE
from nemo_optim.training.errors import file_errors
from nemo_optim.training.launch.locks import lock_file

Metadata = dict[str, Any]

_VERSION = 1
"""Increase this whenever the same files would give different tokens or metadata."""
_METADATA = "facts.json"
_TIMESTAMP_SECONDS = 2.0
"""The coarsest timestamps' resolution. A file changed this recently could change again unnoticed."""
_ABANDONED_SECONDS = 3600
_QUIET_WAIT_SECONDS = 30
_UNWRITABLE = "cannot write tokens to {path}: {reason}. Set data.cache_dir to another folder."


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *parts]).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, setting: str | None) -> None:
        self.warnings: list[str] = []
        chosen = setting or os.environ.get("NEMO_OPTIM_CACHE")
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo-optim")
        self.root = Path(os.path.expanduser(chosen or default))
        if not chosen and not _is_writable(self.root):  # as in a container that runs as another user
            fallback = Path(tempfile.gettempdir(), f"nemo-optim-cache-{os.getuid()}")
            with suppress(OSError):
                fallback.mkdir(mode=0o700, exist_ok=True)
                if fallback.lstat().st_uid == os.getuid():
                    self.warnings.append(
                        f"{self.root} is not writable: using {fallback}. Set data.cache_dir."
                    )
                    self.root = fallback
        self.root = self.root.resolve()

    def get_or_compute(self, key: str, work: Callable[[], tuple[Metadata, bool]]) -> Metadata:
        """Return the metadata under a key. On a miss, `work` computes it, and says whether to cache it."""
        path = self.root / "facts" / f"{key}.json"
        if (metadata := _read(path)) is not None:
            return metadata
        with _locked(path):
            if (metadata := _read(path)) is not None:
                return metadata
            metadata, keep = work()
            if keep:
                with suppress(OSError), replacing(path, concurrent=True) as draft:  # it may be read-only
                    draft.write_text(json.dumps(metadata))
            return metadata

    def get_or_compute_for_files(
        self, files: Sequence[Path], options: Any, work: Callable[[], Metadata]
    ) -> Metadata:
        """Return metadata about files' contents, and compute it again only if one of the files has changed.

        No program can set a file's change time back, as `cp -p` and `rsync` do its modification time.
        """
        before = _file_stats(files)

        def stamped() -> tuple[Metadata, bool]:
            stable = time.time() - max(stamp[-1] for stamp in before) / 1e9 > _TIMESTAMP_SECONDS
            return work(), stable and _file_stats(files) == before

        return self.get_or_compute(cache_key(before, options), stamped)

    def entry(
        self,
        key: str,
        fill: Callable[[Path], Metadata],
        verify: Callable[[Path, Metadata], bool] = lambda *_: True,
    ) -> tuple[Path, Metadata]:
        """Return the folder under a key, and its metadata. On a miss, `fill` writes its files.

        An entry is also a miss if a file has the wrong size, or if `verify` rejects it.
        """
        folder = self.root / "tokens" / key

        def read_intact() -> Metadata | None:
            metadata = _read_if_complete(folder)
            return metadata if metadata is not None and verify(folder, metadata) else None

        if (metadata := read_intact()) is not None:
            return folder, metadata
        with file_errors(_UNWRITABLE, self.root), _locked(folder) as locked:
            if (metadata := read_intact()) is None:
                if folder.exists():
                    self.warnings.append(
                        f"the cached tokens in {folder} were damaged, and have been rebuilt."
                    )
                _clear_drafts(folder, locked)
                metadata = _build(folder, fill, read_intact) or read_intact()
            if metadata is None:
                raise OSError(errno.EIO, f"{folder.name} is damaged and could not be replaced")
        return folder, metadata


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return folder.is_absolute() and nearest.is_dir() and os.access(nearest, os.W_OK)


def _file_stats(files: Sequence[Path]) -> list[tuple[str, int, int, int, int]]:
    with file_errors(UNREADABLE):
        stats = [(str(path.absolute()), path.stat()) for path in files]
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]


def _read(path: Path) -> Metadata | None:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _read_if_complete(folder: Path) -> Metadata | None:
    metadata = _read(folder / _METADATA)
    with suppress(OSError, KeyError):
        if metadata and all(
            (folder / name).stat().st_size == size for name, size in metadata["sizes"].items()
        ):
            return metadata
    return None


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Lock out this node's other processes if the file system allows it, and yield whether it does."""
    lock, notice = path.with_suffix(".lock"), "waiting for another process to prepare the data:"
    timer = threading.Timer(_QUIET_WAIT_SECONDS, print, [notice, lock], {"file": sys.stderr})
    if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        timer.start()
    try:
        file = lock_file(lock)
    except OSError:
        file = None
    finally:
        timer.cancel()
    with file or nullcontext():
        yield file is not None


def _draft_name(folder: Path) -> str:
    return f"{folder.name}.{socket.gethostname()}.{uuid.uuid4().hex}.partial"


def _clear_drafts(folder: Path, locked: bool) -> None:
    """Delete killed writers' folders. Locks may be local to a node, so another node's must be long idle."""
    ours = _draft_name(folder).rsplit(".", 2)[0]
    for draft in folder.parent.glob("*.partial"):
        with suppress(OSError):
            idle = time.time() - max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
            if idle > _ABANDONED_SECONDS or (locked and draft.name.rsplit(".", 2)[0] == ours):
                shutil.rmtree(draft)


def _build(
    folder: Path, fill: Callable[[Path], Metadata], read_intact: Callable[[], Metadata | None]
) -> Metadata | None:
    """Write an entry and return its metadata, or None if another node's entry has taken its place."""
    try:
        with creating_folder(folder, folder.with_name(_draft_name(folder))) as draft:
            metadata = fill(draft)
            metadata = metadata | {"sizes": {path.name: path.stat().st_size for path in draft.iterdir()}}
            (draft / _METADATA).write_text(json.dumps(metadata, indent=1))
            if folder.exists() and read_intact() is None:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return None
    return metadata
