"""Small collectives by which ranks agree on values from the host. The group defaults to all ranks."""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup


def all_gather(value: Any, group: ProcessGroup | None = None) -> list[Any]:
    """Return every rank's value, in order of rank."""
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def broadcast(value: Any) -> Any:
    """Return rank 0's value on every rank."""
    values = [value]
    dist.broadcast_object_list(values, src=0)
    return values[0]


def all_reduce_max(values: list[int], device: torch.device, group: ProcessGroup | None = None) -> list[int]:
    highest = torch.tensor(values, dtype=torch.int64, device=device)
    dist.all_reduce(highest, dist.ReduceOp.MAX, group)
    return highest.tolist()


def is_same_on_all_ranks(value: object, device: torch.device, group: ProcessGroup | None) -> bool:
    """Whether a value has one `repr` throughout a group. Here a group of None means this rank alone."""
    if group is None or group.size() == 1:
        return True
    digest = zlib.crc32(repr(value).encode())
    return not sum(all_reduce_max([digest, -digest], device, group))
