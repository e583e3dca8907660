"""Writes and removes files and folders so that neither a kill nor a power cut leaves half of one."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hidden_sibling(path: Path, kind: str) -> Path:
    """Name a temporary neighbor of a path. It omits the path's name, in which NeMo would look for "last"."""
    return path.with_name(f".{kind}-{zlib.crc32(os.fsencode(path.name)):08x}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file's name. Once it is written, it takes the place of `path` in one rename."""
    draft = hidden_sibling(path, "partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def commit_folder(draft: Path, folder: Path) -> None:
    """Give a finished folder its real name. The files in it must have been synced."""
    sync(draft)
    draft.rename(folder)
    sync(folder.parent)


def remove_folder(folder: Path, aside: Path) -> None:
    """Rename a folder to `aside`, then delete it. Of a link, only the link is removed."""
    if folder.is_symlink():
        folder.unlink()
        return
    if folder != aside:
        shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(folder.rename(aside))
