"""Saves the scales of 8-bit moments, and loads moments whose dtype or blocks may differ from this run's.

Blocks are cut from a rank's own shard, so they move with the tensor-parallel size. A scale is therefore saved
for each run of `part` elements in a row, where `part` is the most that divides both a block and a shard's
row. That is usually the whole block. The scales then form a global tensor like any other.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata

from nemo_optim.checkpoint.dcp import Chunk, read_chunks
from nemo_optim.kernels.blocks import BLOCK, spread
from nemo_optim.kernels.formats import Moment
from nemo_optim.optimizers.base import StateShard
from nemo_optim.optimizers.moments import copy_moment
from nemo_optim.training.models.sharding import ShardSpec


def scale_chunks(spec: ShardSpec, shard: StateShard, role: str) -> Iterator[Chunk]:
    part = math.gcd(BLOCK, spec.local_shape[-1])
    repeated = spread(shard.tensors[role], shard.size // part, BLOCK // part)
    return _in_parts(spec, part).chunks(role, repeated, shard.offset // part)


def load_moment(folder: Path, metadata: Metadata, spec: ShardSpec, shard: StateShard, moment: Moment) -> bool:
    """Read a shard's moment as it was saved, and convert it. Returns whether to tell the user."""
    entries: dict[str, Any] = metadata.state_dict_metadata
    role = moment.codes if f"{moment.codes}/{spec.name}" in entries else moment.name
    dtype = entries[f"{role}/{spec.name}"].properties.dtype
    saved = {role: torch.zeros(shard.size, dtype=dtype, device="cpu")}  # A vocabulary's padding stays zero.
    read_chunks(folder, metadata, list(spec.chunks(role, saved[role], shard.offset)))
    if role == moment.codes:
        saved[moment.scales] = _read_scales(folder, metadata, spec, shard, moment.scales)
    return copy_moment(moment, shard.tensors, saved)


def _read_scales(folder: Path, metadata: Metadata, spec: ShardSpec, shard: StateShard, role: str) -> Tensor:
    """Return a shard's saved scales, repeated where the shard's edges cut the runs that they cover."""
    entry: Any = metadata.state_dict_metadata[f"{role}/{spec.name}"]
    saved_part, width = spec.global_shape[-1] // entry.size[-1], spec.local_shape[-1]
    covering = _in_parts(spec, saved_part)
    first_row, skipped = divmod(shard.offset, width)
    rows = torch.zeros(-(-(skipped + shard.size) // width), covering.local_shape[-1], device="cpu")
    read_chunks(folder, metadata, list(covering.chunks(role, rows.view(-1), first_row * rows.shape[1])))
    part = math.gcd(saved_part, width, shard.offset, shard.size)
    left = spec.global_offset[-1] % saved_part // part
    rows = rows.repeat_interleave(saved_part // part, dim=1)[:, left : left + width // part]
    return rows.reshape(-1)[skipped // part : (skipped + shard.size) // part]


def _in_parts(spec: ShardSpec, part: int) -> ShardSpec:
    """Describe the tensor with one element for each run of `part`, and the shard of it that covers ours."""
    first, end = spec.global_offset[-1] // part, -(-(spec.global_offset[-1] + spec.local_shape[-1]) // part)
    return ShardSpec(
        spec.name,
        (*spec.local_shape[:-1], end - first),
        (*spec.global_shape[:-1], spec.global_shape[-1] // part),
        (*spec.global_offset[:-1], first),
    )
