"""Blocks of named tensors, to and from torch.distributed.checkpoint's files."""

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


class Block(NamedTuple):
    """A box within the whole tensor of some name."""

    key: str
    whole: Sequence[int]
    corner: Sequence[int]
    data: Tensor

    @classmethod
    def entire(cls, key: str, data: Tensor) -> "Block":
        return cls(key, data.shape, [0] * data.dim(), data)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(Size(self.corner), self.data.shape)


def boxes(shape: Sequence[int], start: int, flat: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    """Cut a run of a tensor's elements, in row-major order from `start`, into boxes with their corners."""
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
                ([index, *corner], box[None]) for corner, box in boxes(shape[1:], within, flat[:size])
            )
        start, flat = start + size, flat[size:]


def write_blocks(folder: Path, blocks: list[Block], group: ProcessGroup) -> list[Path]:
    """Collective. Takes CPU tensors, syncs them to disk, and returns the files that this rank wrote."""
    dcp.save(
        {},
        storage_writer=_Writer(folder, per_thread_copy_ahead=0),
        planner=_Saving(blocks),
        process_group=group,
    )
    return [*folder.glob(f"__{group.rank()}_*"), *([folder / METADATA] if group.rank() == 0 else [])]


def read_metadata(folder: Path) -> Metadata:
    with (folder / METADATA).open("rb") as file:
        try:
            metadata = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise ConfigError(f"{folder / METADATA} was not opened: {error}.") from None
    return metadata


def read_blocks(folder: Path, metadata: Metadata, blocks: list[Block]) -> None:
    """Fill each block from the saved ones that it overlaps. torch reads those with `weights_only=True`."""
    requests = []
    for number, block in enumerate(blocks):
        saved: Any = metadata.state_dict_metadata.get(block.key)
        found = create_read_items_for_chunk_list(block.key, saved, [block.chunk]) if saved else []
        if (
            not found
            or saved.size != tuple(block.whole)
            or sum(r.lengths.numel() for r in found) != block.data.numel()
        ):
            raise ConfigError(f"{folder} holds no whole {block.key} of shape {tuple(block.whole)}.")
        requests += [replace(request, dest_index=MetadataIndex(block.key, index=number)) for request in found]
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    reader.read_data(dcp.LoadPlan(requests), _Loading(blocks)).wait()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint never needs")
        return super().find_class(module, name)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would record the folder's path."""


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, blocks: list[Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks = {MetadataIndex(block.key, block.corner): block for block in blocks}

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: MetadataIndex, block: Block) -> WriteItem:
            data = TensorWriteData(block.chunk, TensorProperties(block.data.dtype), Size(block.whole))
            return WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        self.plan = dcp.SavePlan([item(*entry) for entry in self._blocks.items()])
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._blocks[write_item.index].data


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, blocks: list[Block]) -> None:
        super().__init__()
        self._blocks = blocks

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._blocks[index.index].data
