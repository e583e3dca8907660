"""Writes and removes files and folders atomically, so that a kill or a power cut leaves no partial one."""

import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hidden_sibling(path: Path, kind: str) -> Path:
    """Return a temporary path beside `path`. It omits the name, which NeMo would search for "last"."""
    return path.with_name(f".{kind}-{zlib.crc32(os.fsencode(path.name)):08x}")


@contextmanager
def replacing(path: Path, *, concurrent: bool = False) -> Iterator[Path]:
    """Yield a temporary file's name. Once it is written, it takes the place of `path` in one rename.

    The name is the same each time, so a killed writer's file is overwritten by the next. Pass `concurrent`
    if other processes may write `path` at the same moment, to give each a name of its own.
    """
    draft = hidden_sibling(path, f"partial-{uuid.uuid4().hex}" if concurrent else "partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def creating_folder(folder: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield an empty temporary folder. Once it is filled, it becomes `folder` in one rename.

    By then `folder` must be absent or empty. `draft` names the temporary folder, for a caller that cleans up
    after killed writers.
    """
    draft = draft or hidden_sibling(folder, f"partial-{uuid.uuid4().hex}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            sync(path)
        commit_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def commit_folder(draft: Path, folder: Path) -> None:
    """Rename a finished folder to its final name. The files in it must have been synced."""
    sync(draft)
    draft.rename(folder)
    sync(folder.parent)


def remove_folder(folder: Path, aside: Path) -> None:
    """Rename a folder to `aside`, then delete it. If it is a symlink, only the link is removed."""
    if folder.is_symlink():
        folder.unlink()
        return
    if folder != aside:
        shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(folder.rename(aside))
