"""Writes and reads chunks of named tensors, in the files of torch.distributed.checkpoint (DCP)."""

import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nemo_optim.errors import ConfigError

METADATA = ".metadata"
_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class Chunk(NamedTuple):
    """A rectangular part of the global tensor that is saved under `key`."""

    key: str
    global_shape: Sequence[int]
    global_offset: Sequence[int]
    data: Tensor

    @classmethod
    def of_tensor(cls, key: str, data: Tensor) -> "Chunk":
        return cls(key, data.shape, [0] * data.dim(), data)

    @property
    def metadata(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(Size(self.global_offset), self.data.shape)


def split_into_chunks(shape: Sequence[int], start: int, flat: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    """Cut a tensor's flat elements from `start` on into rectangular chunks, each with its global offset."""
    if not shape:
        yield [], flat.view(())
        return
    row = math.prod(shape[1:])
    while len(flat):
        index, within = divmod(start, row)
        if within == 0 and len(flat) >= row:
            size = len(flat) // row * row
            yield [index] + [0] * len(shape[1:]), flat[:size].view(-1, *shape[1:])
        else:
            size = min(len(flat), row - within)
            yield from (
                ([index, *offset], part[None])
                for offset, part in split_into_chunks(shape[1:], within, flat[:size])
            )
        start, flat = start + size, flat[size:]


def write_chunks(folder: Path, chunks: list[Chunk], group: ProcessGroup) -> None:
    """Write CPU tensors and sync them to disk. Collective. The first rank may then rename the folder."""
    dcp.save(
        {},
        storage_writer=_Writer(folder, per_thread_copy_ahead=0),
        planner=_Saving(chunks),
        process_group=group,
    )


def own_files(folder: Path, group: ProcessGroup) -> list[Path]:
    """List the files that this rank wrote in `write_chunks`."""
    return [*folder.glob(f"__{group.rank()}_*"), *([folder / METADATA] if group.rank() == 0 else [])]


def read_metadata(folder: Path) -> Metadata:
    with (folder / METADATA).open("rb") as file:
        try:
            metadata = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise ConfigError(f"{folder / METADATA} was not opened: {error}.") from None
    return metadata


def read_chunks(folder: Path, metadata: Metadata, chunks: list[Chunk]) -> None:
    """Fill each chunk from the saved ones that it overlaps. torch reads those with `weights_only=True`."""
    requests = []
    for number, chunk in enumerate(chunks):
        saved: Any = metadata.state_dict_metadata.get(chunk.key)
        found = create_read_items_for_chunk_list(chunk.key, saved, [chunk.metadata]) if saved else []
        if (
            not found
            or saved.size != tuple(chunk.global_shape)
            or sum(r.lengths.numel() for r in found) != chunk.data.numel()
        ):
            raise ConfigError(f"{folder} has no complete {chunk.key} of shape {tuple(chunk.global_shape)}.")
        requests += [replace(request, dest_index=MetadataIndex(chunk.key, index=number)) for request in found]
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    reader.read_data(dcp.LoadPlan(requests), _Loading(chunks)).wait()


def check_files(folder: Path) -> None:
    """Raise if any rank's file is missing or too short, whether or not this rank needs it."""
    for info in read_metadata(folder).storage_data.values():
        file = folder / info.relative_path
        if not file.is_file() or file.stat().st_size < info.offset + info.length:
            raise OSError(f"{file} is missing or cut short. All ranks must see one file system")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint never needs")
        return super().find_class(module, name)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leave out the folder's path, which torch would record."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Raise a failed write's own error, which `torch.save` hides behind a failed assertion."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._chunks = {MetadataIndex(chunk.key, chunk.global_offset): chunk for chunk in chunks}

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: MetadataIndex, chunk: Chunk) -> WriteItem:
            data = TensorWriteData(
                chunk.metadata, TensorProperties(chunk.data.dtype), Size(chunk.global_shape)
            )
            return WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        self.plan = dcp.SavePlan([item(*entry) for entry in self._chunks.items()])
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._chunks[write_item.index].data


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__()
        self._chunks = chunks

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._chunks[index.index].data
