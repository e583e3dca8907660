"""Finds the folder of a sharded Lightning checkpoint, and turns it into one ordinary file."""

import os
from pathlib import Path

import torch
from fsspec.utils import get_protocol

from nemo_optim.checkpoint import folders
from nemo_optim.checkpoint.dcp import check_files
from nemo_optim.optimizers.sharded.chunks import SHARDED, read_full

MAIN = "lightning.pt"
"""Lightning's own checkpoint, in which each sharded optimizer has only a placeholder."""


def local_path(filepath: str | Path) -> Path | None:
    """Return the path on this machine, or None for a URL of remote storage."""
    if get_protocol(str(filepath)) != "file":
        return None
    return Path(str(filepath).removeprefix("file://")).expanduser().absolute()


def nemo_name(path: Path) -> Path:
    """Drop the suffix, since NeMo looks for a folder under the checkpoint's name without it."""
    return path.with_name(path.name.removesuffix(".ckpt"))


def find_folder(filepath: str | Path) -> Path | None:
    if (path := local_path(filepath)) is None or path.is_dir():
        return path
    return nemo_name(path) if not path.exists() and (nemo_name(path) / MAIN).is_file() else None


def main_file(folder: Path) -> Path:
    if not (folder / MAIN).is_file():
        raise FileNotFoundError(f"{folder} is not a checkpoint of Zero2Strategy: it has no {MAIN}")
    return folder / MAIN


def consolidate_checkpoint(folder: str | os.PathLike, file: str | os.PathLike) -> None:
    """Write a checkpoint of `Zero2Strategy` as one ordinary file, which any strategy can resume.

    It needs no process group, and holds all the state in memory. As in Lightning, the checkpoint is
    unpickled, so it must be one that you trust.
    """
    source, file = main_file(Path(folder)), Path(file)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder. Give the name of the file to write")
    checkpoint = torch.load(source, map_location="cpu", weights_only=False)
    if (chunks := folders.find_chunks(checkpoint, source)) is not None:
        check_files(chunks)
        del checkpoint[folders.CHUNKS_KEY]
        checkpoint["optimizer_states"] = [
            read_full(state, chunks) if SHARDED in state else state
            for state in checkpoint["optimizer_states"]
        ]
    file.parent.mkdir(parents=True, exist_ok=True)
    folders.save_file(file, checkpoint)
