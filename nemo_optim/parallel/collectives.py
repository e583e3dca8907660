"""Reduce-scatters and all-gathers one bucket, in the fastest way for the group's backend.

NCCL has its own reduce-scatter and all-gather, which take the whole bucket in one call. gloo's are several
times slower than plain messages between each pair of ranks, with a local sum. For a bucket that one rank
owns, the two collectives are a reduce and a broadcast.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_optim.kernels.cpu.huge_pages import with_huge_pages
from nemo_optim.parallel.buckets import Bucket
from nemo_optim.parallel.data import Sharding
from nemo_optim.parallel.model import backend_for

Finish = Callable[[], object]
"""Waits for a collective, and puts its result in place. On NCCL only the current stream waits."""

_LARGE = 1 << 15
"""A fragment with at least this many elements is sent as a message of its own."""
_TAG = 0x4E4F
"""Keeps our messages apart from the caller's."""
# torch 2.13 renamed these two.
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or getattr(
    dist, "reduce_scatter_tensor", None
)
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)


def uses_messages(group: ProcessGroup | None, device: torch.device) -> bool:
    return device.type == "cpu" and backend_for(group, "cpu") == "gloo"


class BufferPool:
    """Lends out flat buffers. It reuses CPU buffers, since page faults cost more than the copy into them."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, size: int, like: Tensor) -> Tensor:
        if not like.is_cpu:
            return like.new_empty(size)
        self._free.sort(key=Tensor.numel)
        nbytes = size * like.itemsize
        index = next((i for i, buffer in enumerate(self._free) if len(buffer) >= nbytes), None)
        if index is None:
            del self._free[-1:]  # so that no more are kept than were ever in use at once
            return with_huge_pages(like.new_empty(size))
        return self._free.pop(index)[:nbytes].view(like.dtype)

    def give_back(self, buffer: Tensor) -> None:
        if buffer.is_cpu:
            self._free.append(buffer.new_empty(0, dtype=torch.uint8).set_(buffer.untyped_storage()))


def start_reduce(full: Tensor, total: Tensor, add: bool, bucket: Bucket, pool: BufferPool) -> Finish:
    """Start a reduce-scatter of the buffer `full`. This rank's slice is written or added to `total`."""
    sharding = bucket.sharding
    if bucket.owner not in (None, sharding.rank):
        if uses_messages(sharding.group, total.device):
            return _send(full, bucket.owner, sharding).wait
        return _reduce(full, bucket).wait
    result = pool.take(len(total), total) if add else total
    complete: Finish = tuple
    if sharding.size == 1:
        result.copy_(full)
    elif uses_messages(sharding.group, total.device):
        complete = _exchange(full, result, bucket, pool)
    elif bucket.owner is None:
        complete = _reduce_scatter(result, full, group=sharding.group, async_op=True).wait
    else:
        complete = _reduce(result.copy_(full), bucket).wait

    def finish() -> None:
        complete()
        if add:
            total.add_(result)
            pool.give_back(result)

    return finish


def _reduce(full: Tensor, bucket: Bucket) -> Any:
    return dist.reduce(full, group=bucket.sharding.group, async_op=True, group_dst=bucket.owner)


def _exchange(full: Tensor, result: Tensor, bucket: Bucket, pool: BufferPool) -> Finish:
    """Reduce-scatter by an all-to-all and a local sum. torch sums in fp32, so it rounds only once."""
    sharding, others = bucket.sharding, _others(bucket.sharding)
    slices = full.view(-1, bucket.width)
    own = slices[sharding.rank] if bucket.owner is None else full
    inbox = None if len(others) == 1 else pool.take(sharding.size * len(own), own).view(sharding.size, -1)
    works = [_receive(result if inbox is None else inbox[rank], rank, sharding) for rank in others]
    if bucket.owner is None:
        works += [_send(slices[rank], rank, sharding) for rank in others]

    def finish() -> None:
        for work in works:
            work.wait()
        if inbox is None:
            result.add_(own)
        else:
            inbox[sharding.rank].copy_(own)
            torch.sum(inbox, 0, out=result)
            pool.give_back(inbox)

    return finish


def start_gather(bucket: Bucket, weights: Mapping[Tensor, Tensor]) -> Finish:
    """Send this rank's slice of some flat weights to the others, and fill in theirs."""
    sharding, like = bucket.sharding, weights[bucket.params[0]]
    if uses_messages(sharding.group, like.device):
        return _gather_by_messages(bucket, weights)
    if bucket.owner is not None:
        return _broadcast(like, bucket).wait
    full = like.new_empty(bucket.size)
    # NCCL can be told to check its input for NaN, in padding too.
    own = full.view(sharding.size, -1)[sharding.rank].zero_()
    for fragment in bucket.own:
        fragment.of_buffer(own).copy_(fragment.of_param(weights[fragment.param]))
    work = _all_gather(full, own, group=sharding.group, async_op=True)
    allocated_on = torch.cuda.current_stream(full.device) if full.is_cuda else None

    def finish() -> None:
        work.wait()
        if full.is_cuda and (stream := torch.cuda.current_stream(full.device)) != allocated_on:
            full.record_stream(stream)
        torch._foreach_copy_(
            [fragment.of_param(weights[fragment.param]) for fragment in bucket.fragments],
            [fragment.of_buffer(full) for fragment in bucket.fragments],
        )

    return finish


def _broadcast(full: Tensor, bucket: Bucket) -> Any:
    return dist.broadcast(full, group=bucket.sharding.group, async_op=True, group_src=bucket.owner)


def _gather_by_messages(bucket: Bucket, weights: Mapping[Tensor, Tensor]) -> Finish:
    """All-gather by point-to-point messages. Large fragments are sent in place, and small ones packed."""
    sharding, others = bucket.sharding, _others(bucket.sharding)
    works: list[Any] = []
    targets: list[Tensor] = []
    received: list[Tensor] = []
    for rank in [*others, sharding.rank]:
        parts = [fragment.of_param(weights[fragment.param]) for fragment in bucket.fragments_of(rank)]
        messages = [part for part in parts if len(part) >= _LARGE]
        if small := [part for part in parts if len(part) < _LARGE]:
            with torch.autocast("cpu", enabled=False):  # A gather can start inside a forward pass.
                messages.append(torch.cat(small))
        if rank == sharding.rank:
            works += [_send(message, other, sharding) for other in others for message in messages]
        else:
            works += [_receive(message, rank, sharding) for message in messages]
            targets += small
            received += messages[-1].split(list(map(len, small))) if small else []

    def finish() -> None:
        for work in works:
            work.wait()
        if targets:
            torch._foreach_copy_(targets, received)

    return finish


def gather_flat(part: Tensor, sharding: Sharding, device: torch.device) -> Tensor:
    """All-gather a flat tensor, and return the concatenation on the CPU."""
    if sharding.size == 1:
        return part.cpu()
    full = part.new_empty(sharding.size * len(part), device=device)
    # As bytes, because neither NCCL nor gloo has int16.
    _all_gather(full.view(torch.uint8), part.to(device).view(torch.uint8), group=sharding.group)
    return full.cpu()


def gather_slices(own_slice: Tensor, bucket: Bucket, device: torch.device) -> Tensor:
    """Return all ranks' slices of one of a bucket's tensors, end to end, on the CPU."""
    if bucket.owner is None or bucket.sharding.size == 1:
        return gather_flat(own_slice, bucket.sharding, device)
    full = own_slice if bucket.own else own_slice.new_empty(bucket.size)
    _broadcast(full.view(torch.uint8), bucket).wait()
    return full.cpu()


def _others(sharding: Sharding) -> list[int]:
    """List the other ranks, starting after this one, so that they do not all send to the same rank first."""
    return [(sharding.rank + step) % sharding.size for step in range(1, sharding.size)]


def _send(message: Tensor, rank: int, sharding: Sharding) -> Any:
    return dist.isend(message, group=sharding.group, tag=_TAG, group_dst=rank)


def _receive(message: Tensor, rank: int, sharding: Sharding) -> Any:
    return dist.irecv(message, group=sharding.group, tag=_TAG, group_src=rank)
