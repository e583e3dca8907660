"""Reducing and gathering one bucket, by the route that suits the group.

NCCL has its own reduce-scatter and all-gather. gloo's are several times slower than an all-to-all with a
local sum, and broadcasts.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_optim.kernels.pages import with_huge_pages
from nemo_optim.parallel.buckets import Bucket
from nemo_optim.parallel.data import Sharding
from nemo_optim.parallel.model import group_size

Finish = Callable[[], object]
"""Waits for a collective, and puts its result in place. On NCCL only the current stream waits."""

_SMALL = 1 << 15
"""A piece of fewer elements than this is not worth a broadcast of its own."""
# torch 2.13 renamed these two.
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or getattr(
    dist, "reduce_scatter_tensor", None
)
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)


def uses_gloo(group: ProcessGroup | None, device: torch.device) -> bool:
    return f"{device.type}:gloo" in dist.get_backend_config(group)


class Scratch:
    """Lends out buffers. On a CPU it keeps them, because new pages cost more than the copy into them."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, rows: int, like: Tensor) -> Tensor:
        """Rows that are each like a flat tensor."""
        if not like.is_cpu:
            return like.new_empty(rows, len(like))
        self._free.sort(key=Tensor.numel)
        index = next((i for i, buffer in enumerate(self._free) if len(buffer) >= rows * like.nbytes), None)
        if index is None:
            del self._free[-1:]  # so that no more are kept than were ever in use at once
            return with_huge_pages(like.new_empty(rows, len(like)))
        return self._free.pop(index)[: rows * like.nbytes].view(like.dtype).view(rows, -1)

    def give_back(self, buffer: Tensor) -> None:
        if buffer.is_cpu:
            self._free.append(buffer.new_empty(0, dtype=torch.uint8).set_(buffer.untyped_storage()))


def start_reduce(
    sharding: Sharding, fill: Callable[[int, Tensor], None], total: Tensor, add: bool, scratch: Scratch
) -> Finish:
    """Sum every rank's contribution to this rank's slice, and write it or add it to `total`.

    `fill(rank, row)` writes this rank's contribution to that rank's slice.
    """
    size, group, borrowed = sharding.size, sharding.group, []

    def borrow(rows: int) -> Tensor:
        borrowed.append(scratch.take(rows, total))
        return borrowed[-1]

    result, work, parts = borrow(1)[0] if add else total, None, None
    if size == 1:
        fill(0, result)
    elif uses_gloo(group, total.device):
        sent, parts = borrow(size - 1), borrow(size)
        others = [rank for rank in range(size) if rank != sharding.rank]
        for rank, row in zip(others, sent, strict=True):
            fill(rank, row)
        counts = [int(rank != sharding.rank) for rank in range(size)]
        work = dist.all_to_all_single(parts[:-1], sent, counts, counts, group, async_op=True)
        fill(sharding.rank, parts[-1])
    else:
        sent = borrow(size)
        for rank, row in enumerate(sent):
            fill(rank, row)
        work = _reduce_scatter(result, sent.view(-1), group=group, async_op=True)

    def finish() -> None:
        if work is not None:
            work.wait()
        if parts is not None:  # both add 16-bit numbers in fp32, and round once
            torch.add(*parts, out=result) if size == 2 else torch.sum(parts, 0, out=result)
        if group_size(sharding.replicas) > 1:
            dist.all_reduce(result, group=sharding.replicas)
        if add:
            total.add_(result)
        for buffer in borrowed:
            scratch.give_back(buffer)

    return finish


def start_gather(bucket: Bucket, weights: Mapping[Tensor, Tensor]) -> Finish:
    """Send this rank's slice of some flat weights to the others, and fill in theirs."""
    sharding, like = bucket.sharding, weights[bucket.params[0]]
    pieces = [[segment.of_param(weights[segment.param]) for segment in part] for part in bucket.slices]
    works = []
    copies: list[tuple[Tensor, Tensor]] = []
    if uses_gloo(sharding.group, like.device):
        for rank, part in enumerate(pieces):
            messages = [piece for piece in part if len(piece) >= _SMALL]
            if small := [piece for piece in part if len(piece) < _SMALL]:
                messages.append(torch.cat(small))
                if rank != sharding.rank:
                    copies += zip(small, messages[-1].split(list(map(len, small))), strict=True)
            works += [
                dist.broadcast(m, group=sharding.group, group_src=rank, async_op=True) for m in messages
            ]
    else:
        rows = like.new_empty(sharding.size, bucket.width)
        for rank, (row, segments) in enumerate(zip(rows, bucket.slices, strict=True)):
            for piece, segment in zip(pieces[rank], segments, strict=True):
                if rank == sharding.rank:
                    segment.of_slice(row).copy_(piece)
                else:
                    copies.append((piece, segment.of_slice(row)))
        works.append(_all_gather(rows.view(-1), rows[sharding.rank], group=sharding.group, async_op=True))

    def finish() -> None:
        for work in works:
            work.wait()
        if copies:
            torch._foreach_copy_([place for place, _ in copies], [values for _, values in copies])

    return finish


def gather_rows(row: Tensor, sharding: Sharding, device: torch.device) -> Tensor:
    """Each rank's flat tensor as a row, on the CPU."""
    if sharding.size == 1:
        return row.cpu().unsqueeze(0)
    rows = row.new_empty(sharding.size, len(row), device=device)
    # As bytes, because neither NCCL nor gloo has int16.
    _all_gather(rows.view(torch.uint8).view(-1), row.to(device).view(torch.uint8), group=sharding.group)
    return rows.cpu()
