"""The cache folder. An entry appears by one rename, so a killed or racing process never leaves half of one.

Locks only spare the other processes the same work. Nothing relies on them.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.atomic import replace_text, sync
from nemo_optim.training.errors import ConfigError

Facts = dict[str, Any]

_VERSION = 1
"""Raise it when the same files would give other tokens or other facts."""
_FACTS = "facts.json"
_SETTLED_SECONDS = 2.0
"""The coarsest file systems give two writes this far apart the same time."""
_ABANDONED_SECONDS = 3600
_PATIENCE_SECONDS = 30


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *parts]).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, setting: str | None) -> None:
        self.warnings: list[str] = []
        chosen = setting or os.environ.get("NEMO_OPTIM_CACHE")
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo-optim")
        self.root = Path(os.path.expanduser(chosen or usual))
        if not chosen and not _is_writable(self.root):  # as in a container that runs as another user
            spare = Path(tempfile.gettempdir(), f"nemo-optim-cache-{os.getuid()}")
            with suppress(OSError):
                spare.mkdir(mode=0o700, exist_ok=True)
                if spare.lstat().st_uid == os.getuid():
                    self.warnings.append(f"{self.root} is not writable: using {spare}. Set data.cache_dir.")
                    self.root = spare
        self.root = self.root.resolve()

    def recall(self, key: str, work: Callable[[], tuple[Facts, bool]]) -> Facts:
        """The facts under a key. If there are none, `work` gives them, and says whether they may be kept."""
        path = self.root / "facts" / f"{key}.json"
        if (facts := _read(path)) is not None:
            return facts
        with _locked(path):
            if (facts := _read(path)) is not None:
                return facts
            facts, keep = work()
            if keep:
                with suppress(OSError):  # a read-only cache still serves its tokens
                    draft = path.with_suffix(f".{uuid.uuid4().hex}")
                    replace_text(draft, json.dumps(facts))
                    draft.replace(path)
            return facts

    def recall_files(self, files: Sequence[Path], options: Any, work: Callable[[], Facts]) -> Facts:
        """Facts about files' contents, found again only if a file has been touched.

        No program can set a file's change time back, as `cp -p` and `rsync` do its modification time.
        """
        before = _stamps(files)

        def stamped() -> tuple[Facts, bool]:
            settled = time.time() - max(stamp[-1] for stamp in before) / 1e9 > _SETTLED_SECONDS
            return work(), settled and _stamps(files) == before

        return self.recall(key_of(before, options), stamped)

    def entry(self, key: str, fill: Callable[[Path], Facts]) -> tuple[Path, Facts]:
        """The folder under a key. If there is none, `fill` writes its files."""
        folder = self.root / "tokens" / key
        if (facts := _whole(folder)) is not None:
            return folder, facts
        try:
            with _locked(folder) as alone:
                if _whole(folder) is None:
                    _clear_drafts(folder, alone)
                    _build(folder, fill)
            if (facts := _whole(folder)) is None:
                raise OSError(errno.EIO, f"{folder.name} is damaged and could not be replaced")
        except OSError as error:
            raise ConfigError(
                f"cannot write tokens to {self.root}: {error.strerror}. Set data.cache_dir to another folder."
            ) from None
        return folder, facts


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return folder.is_absolute() and nearest.is_dir() and os.access(nearest, os.W_OK)


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int, int, int]]:
    try:
        stats = [(str(path.absolute()), path.stat()) for path in files]
    except OSError as error:
        raise ConfigError(f"{error.filename} in data.path cannot be read: {error.strerror}.") from None
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]


def _read(path: Path) -> Facts | None:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _whole(folder: Path) -> Facts | None:
    facts = _read(folder / _FACTS)
    with suppress(OSError):
        if facts and all((folder / name).stat().st_size == size for name, size in facts["sizes"].items()):
            return facts
    return None


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Yields whether this node's other processes are kept out. The lock ends with its process."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _acquire(stack.enter_context(path.with_suffix(".lock").open("a")))
            alone = True
        except OSError:
            alone = False
        yield alone


def _acquire(file: Any) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        print(f"waiting for another process to prepare the data: {file.name}", file=sys.stderr, flush=True)
    return fcntl.flock(file, fcntl.LOCK_EX)


def _draft_name(folder: Path) -> str:
    return f"{folder.name}.{socket.gethostname()}.{uuid.uuid4().hex}.partial"


def _clear_drafts(folder: Path, alone: bool) -> None:
    """Locks may be local to a node, so another node's draft goes only when it has long been still."""
    ours = _draft_name(folder).rsplit(".", 2)[0]
    for draft in folder.parent.glob("*.partial"):
        with suppress(OSError):
            still = time.time() - max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
            if still > _ABANDONED_SECONDS or (alone and draft.name.rsplit(".", 2)[0] == ours):
                shutil.rmtree(draft)


def _build(folder: Path, fill: Callable[[Path], Facts]) -> None:
    draft = folder.with_name(_draft_name(folder))
    draft.mkdir(parents=True)
    try:
        facts = fill(draft)
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        replace_text(draft / _FACTS, json.dumps(facts | {"sizes": sizes}, indent=1))
        for path in (*draft.iterdir(), draft):
            sync(path)
        if folder.exists() and _whole(folder) is None:
            shutil.rmtree(folder, ignore_errors=True)
        try:
            draft.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another node was first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
