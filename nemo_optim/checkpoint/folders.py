"""Writes and removes a checkpoint folder: another trainer's pickled main file, and our DCP chunks.

The main file names the subfolder of its chunks, so replacing that file switches to new chunks atomically.
"""

import shutil
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from nemo_optim.checkpoint.atomic import commit_folder, hidden_sibling, remove_folder, replacing, sync
from nemo_optim.checkpoint.dcp import Chunk, check_files, write_chunks
from nemo_optim.checkpoint.versions import check_format_version

FORMAT_VERSION = 2
"""Format 2 adds 8-bit moments and Muon. A checkpoint with neither keeps format 1, for older releases."""
CHUNKS_KEY, _CHUNKS = "nemo_optim_shards", "optimizers-"


def save(main: Path, checkpoint: dict[str, Any], chunks: list[Chunk], version: int) -> None:
    """Write a checkpoint. Collective: a failure on any rank raises on all, and keeps the old one intact."""
    assert dist.group.WORLD is not None
    folder = main.parent
    target = _on_first_rank(folder, lambda: _make_room(main))
    try:
        write_chunks(target, chunks, dist.group.WORLD)
    except CheckpointException as error:
        if dist.get_rank() == 0:
            _discard(folder, target)
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"{folder} was not saved, because of rank {rank}: {cause}") from cause
    checkpoint = checkpoint | {CHUNKS_KEY: {"format_version": version, "folder": target.name}}
    _on_first_rank(folder, lambda: _commit(main, target, checkpoint))


def remove(folder: Path) -> None:
    try:
        remove_folder(folder, aside=hidden_sibling(folder, "pruned"))
    except OSError as error:  # NFS refuses while a reader has a file open, which need not stop training
        warnings.warn(f"{folder} could not be removed: {error}", stacklevel=1)


def replace_with_file(folder: Path, checkpoint: dict[str, Any]) -> None:
    save_file(file := hidden_sibling(folder, "partial-file"), checkpoint)
    remove(folder)
    file.rename(folder)


def find_chunks(checkpoint: dict[str, Any], file: Path) -> Path | None:
    """Return the folder of chunks of a checkpoint that was read from `file`, or None if it is not sharded."""
    if (note := checkpoint.get(CHUNKS_KEY)) is None:
        return None
    check_format_version(file, note["format_version"], FORMAT_VERSION)
    return file.resolve().parent / Path(note["folder"]).name


def _on_first_rank(folder: Path, work: Callable[[], Any]) -> Any:
    outcome: list[Any] = [None, None]
    cause = None
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            cause, outcome[1] = error, f"{type(error).__name__}: {error}"
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise OSError(f"{folder} was not saved, because of rank 0: {outcome[1]}") from cause
    return outcome[0]


def _make_room(main: Path) -> Path:
    folder, parent = main.parent, hidden_sibling(main.parent, "partial")
    shutil.rmtree(parent, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        if main.is_file():
            parent = folder
        elif any(folder.iterdir()):
            raise FileExistsError("it is a folder that holds other things. Choose another path")
    target = parent / f"{_CHUNKS}{uuid.uuid4().hex[:8]}"
    target.mkdir(parents=True)
    return target


def _discard(folder: Path, chunks: Path) -> None:
    """Delete a partial checkpoint. Errors are ignored, since the disk may be full."""
    shutil.rmtree(chunks if chunks.parent == folder else chunks.parent, ignore_errors=True)


def _commit(main: Path, chunks: Path, checkpoint: dict[str, Any]) -> None:
    folder, parent = main.parent, chunks.parent
    try:
        check_files(chunks)
        sync(chunks)
        save_file(parent / main.name, checkpoint)
    except Exception:
        _discard(folder, chunks)
        raise
    sync(parent)
    if parent != folder:
        if folder.is_symlink() or folder.is_file():
            folder.unlink()
        commit_folder(parent, folder)
    for old in folder.glob(f"{_CHUNKS}*"):
        if old.name != chunks.name:
            shutil.rmtree(old, ignore_errors=True)


def save_file(file: Path, checkpoint: dict[str, Any]) -> None:
    with replacing(file) as draft, draft.open("wb") as stream:
        torch.save(checkpoint, stream)
