"""A sharded checkpoint's folder. One rename makes it appear, replaces what it holds, or takes it away.

`lightning.pt` is Lightning's own checkpoint, with outlines for the sharded optimizers. It names the subfolder
that has their blocks, so replacing that one file switches from old blocks to new.
"""

import os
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
from nemo_optim.integrations.lightning import shards

FORMAT_VERSION = 1
MAIN, _KEY, _BLOCKS = "lightning.pt", "nemo_optim_shards", "optimizers-"


def save(folder: Path, checkpoint: dict[str, Any], blocks: list[Chunk]) -> None:
    """Collective. If it fails anywhere it raises everywhere, and what was there before is whole."""
    assert dist.group.WORLD is not None
    target = _on_first_rank(folder, lambda: _make_room(folder))
    try:
        write_chunks(target, blocks, dist.group.WORLD)
    except CheckpointException as error:
        if dist.get_rank() == 0:
            _discard(folder, target)
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"{folder} was not saved, because of rank {rank}: {cause}") from cause
    _on_first_rank(folder, lambda: _commit(folder, target, checkpoint))


def remove(folder: Path) -> None:
    try:
        remove_folder(folder, aside=hidden_sibling(folder, "pruned"))
    except OSError as error:  # NFS refuses while a reader has a file open, which need not stop training
        warnings.warn(f"{folder} could not be removed: {error}", stacklevel=1)


def replace_with_file(folder: Path, checkpoint: dict[str, Any]) -> None:
    _replace(file := hidden_sibling(folder, "partial-file"), checkpoint)
    remove(folder)
    file.rename(folder)


def main_file(folder: Path) -> Path:
    if not (folder / MAIN).is_file():
        raise FileNotFoundError(f"{folder} is not a checkpoint of Zero2Strategy: it has no {MAIN}")
    return folder / MAIN


def find_blocks(checkpoint: dict[str, Any], file: Path) -> Path | None:
    """The blocks of the checkpoint that was read from this file, if it is sharded."""
    if (note := checkpoint.get(_KEY)) is None:
        return None
    check_format_version(file, note["format_version"], FORMAT_VERSION)
    return file.resolve().parent / Path(note["folder"]).name


def consolidate_checkpoint(folder: str | os.PathLike, file: str | os.PathLike) -> None:
    """Write a checkpoint of `Zero2Strategy` as one ordinary file, which any strategy can resume.

    It needs no process group, and holds all the state in memory. As in Lightning, the checkpoint is
    unpickled, so it must be one that you trust.
    """
    source, file = main_file(Path(folder)), Path(file)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder. Give the name of the file to write")
    checkpoint = torch.load(source, map_location="cpu", weights_only=False)
    if (blocks := find_blocks(checkpoint, source)) is not None:
        check_files(blocks)
        del checkpoint[_KEY]
        checkpoint["optimizer_states"] = [
            shards.read_whole(state, blocks) if shards.SHARDED in state else state
            for state in checkpoint["optimizer_states"]
        ]
    file.parent.mkdir(parents=True, exist_ok=True)
    _replace(file, checkpoint)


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


def _make_room(folder: Path) -> Path:
    home = hidden_sibling(folder, "partial")
    shutil.rmtree(home, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        if (folder / MAIN).is_file():
            home = folder
        elif any(folder.iterdir()):
            raise FileExistsError("it is a folder that holds other things. Choose another path")
    target = home / f"{_BLOCKS}{uuid.uuid4().hex[:8]}"
    target.mkdir(parents=True)
    return target


def _discard(folder: Path, blocks: Path) -> None:
    """Delete a partial checkpoint. Errors are ignored, since the disk may be full."""
    shutil.rmtree(blocks if blocks.parent == folder else blocks.parent, ignore_errors=True)


def _commit(folder: Path, blocks: Path, checkpoint: dict[str, Any]) -> None:
    home = blocks.parent
    try:
        check_files(blocks)
        sync(blocks)
        _replace(home / MAIN, checkpoint | {_KEY: {"format_version": FORMAT_VERSION, "folder": blocks.name}})
    except Exception:
        _discard(folder, blocks)
        raise
    sync(home)
    if home != folder:
        if folder.is_symlink() or folder.is_file():
            folder.unlink()
        commit_folder(home, folder)
    for old in folder.glob(f"{_BLOCKS}*"):
        if old.name != blocks.name:
            shutil.rmtree(old, ignore_errors=True)


def _replace(file: Path, checkpoint: dict[str, Any]) -> None:
    with replacing(file) as draft, draft.open("wb") as stream:
        torch.save(checkpoint, stream)
