"""Reducing and gathering one bucket, by the route that suits the group.

NCCL has its own reduce-scatter and all-gather. gloo's are several times slower than plain messages between
each pair of ranks, with a local sum. Those also let a large piece travel from and to where it lies.
"""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_optim.kernels.pages import with_huge_pages
from nemo_optim.parallel.buckets import Bucket, Segment
from nemo_optim.parallel.data import Sharding
from nemo_optim.parallel.model import group_size

Finish = Callable[[], object]
"""Waits for a collective, and puts its result in place. On NCCL only the current stream waits."""

_LARGE = 1 << 15
"""Elements that make a piece worth a message of its own."""
_TAG = 0x4E4F
"""Keeps our messages apart from the caller's."""
# torch 2.13 renamed these two.
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or getattr(
    dist, "reduce_scatter_tensor", None
)
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)


def uses_messages(group: ProcessGroup | None, device: torch.device) -> bool:
    return device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(group)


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


class Contribution(NamedTuple):
    """Our gradients for a bucket. A rank's row is its slice, then a 1 for each segment that we have."""

    bucket: Bucket
    grads: Mapping[Tensor, Tensor | None]
    """Flat."""
    factor: float

    def pack(self, rank: int, row: Tensor, leave_large: bool = False) -> dict[int, Tensor]:
        """Write a row. Returns the pieces that were left where they lie, by their start."""
        flags, left = row[self.bucket.width :].fill_(1), {}
        places, pieces = [], []
        for index, segment in enumerate(self.bucket.slices[rank]):
            if (grad := self.grads[segment.param]) is None:
                segment.of_slice(row).zero_()
                flags[index].zero_()
            elif leave_large and _is_large(segment) and grad.dtype == row.dtype and self.factor == 1:
                left[segment.start] = segment.of_param(grad)
            else:
                places.append(segment.of_slice(row))
                pieces.append(segment.of_param(grad))
        if places:
            torch._foreach_copy_(
                places, pieces if self.factor == 1 else torch._foreach_mul(pieces, self.factor)
            )
        return left

    def spans(self, rank: int) -> list[slice]:
        """How a row is cut into messages: each large segment, each run of small ones, and the flags."""
        spans = [slice(self.bucket.width, None)]
        for large, members in groupby(self.bucket.slices[rank], _is_large):
            for run in [[segment] for segment in members] if large else [list(members)]:
                spans.append(slice(run[0].start, run[-1].start + run[-1].size))
        return spans

    def messages(self, rank: int, spare_row: Tensor) -> list[Tensor]:
        left = self.pack(rank, spare_row, leave_large=True)
        return [left.get(span.start, spare_row[span]) for span in self.spans(rank)]


def start_reduce(contribution: Contribution, total: Tensor, add: bool, scratch: Scratch) -> Finish:
    """Sum all ranks' rows for this rank, and write the result to `total` or add it."""
    sharding, borrowed = contribution.bucket.sharding, []

    def borrow(rows: int) -> Tensor:
        borrowed.append(scratch.take(rows, total))
        return borrowed[-1]

    result = borrow(1)[0] if add else total
    complete: Finish = tuple
    if sharding.size == 1:
        contribution.pack(0, result)
    elif uses_messages(sharding.group, total.device):
        complete = _exchange(contribution, result, borrow)
    else:
        rows = borrow(sharding.size).zero_()  # NCCL can be told to check for NaN, in padding too
        for rank, row in enumerate(rows):
            contribution.pack(rank, row)
        complete = _reduce_scatter(result, rows.view(-1), group=sharding.group, async_op=True).wait

    def finish() -> None:
        complete()
        if group_size(sharding.replicas) > 1:
            dist.all_reduce(result, group=sharding.replicas)
        if add:
            total.add_(result)
        for buffer in borrowed:
            scratch.give_back(buffer)

    return finish


def _exchange(contribution: Contribution, result: Tensor, borrow: Callable[[int], Tensor]) -> Finish:
    """An all-to-all and a sum. torch adds 16-bit numbers in fp32, so either sum below rounds only once."""
    sharding, works = contribution.bucket.sharding, []
    me, spans = sharding.rank, contribution.spans(sharding.rank)
    others, rows = _others(sharding), borrow(sharding.size)
    inboxes = [result] if len(others) == 1 else [rows[rank] for rank in others]
    spares = [rows[others[0]]] if len(others) == 1 else list(borrow(len(others)))
    for rank, inbox in zip(others, inboxes, strict=True):
        works += [_receive(inbox[span], rank, sharding) for span in spans]
    for rank, spare in zip(others, spares, strict=True):
        works += [_send(message, rank, sharding) for message in contribution.messages(rank, spare)]
    if len(others) == 1:
        own = contribution.messages(me, rows[me])
    else:
        contribution.pack(me, rows[me])

    def finish() -> None:
        for work in works:
            work.wait()
        if len(others) == 1:
            torch._foreach_add_([result[span] for span in spans], own)
        else:
            torch.sum(rows, 0, out=result)

    return finish


def start_gather(bucket: Bucket, weights: Mapping[Tensor, Tensor]) -> Finish:
    """Send this rank's slice of some flat weights to the others, and fill in theirs."""
    sharding, like = bucket.sharding, weights[bucket.params[0]]
    pieces = [[segment.of_param(weights[segment.param]) for segment in part] for part in bucket.slices]
    works: list[Any] = []
    places: list[Tensor] = []
    staged: list[Tensor] = []
    if uses_messages(sharding.group, like.device):
        for rank in [*_others(sharding), sharding.rank]:
            messages = [piece for piece in pieces[rank] if len(piece) >= _LARGE]
            if small := [piece for piece in pieces[rank] if len(piece) < _LARGE]:
                messages.append(torch.cat(small))
            if rank == sharding.rank:
                works += [
                    _send(message, other, sharding) for other in _others(sharding) for message in messages
                ]
            else:
                works += [_receive(message, rank, sharding) for message in messages]
                places += small
                staged += messages[-1].split(list(map(len, small))) if small else []
    else:
        rows = like.new_zeros(sharding.size, bucket.width)
        for piece, segment in zip(pieces[sharding.rank], bucket.own, strict=True):
            segment.of_slice(rows[sharding.rank]).copy_(piece)
        for rank in _others(sharding):
            places += pieces[rank]
            staged += [segment.of_slice(rows[rank]) for segment in bucket.slices[rank]]
        works.append(_all_gather(rows.view(-1), rows[sharding.rank], group=sharding.group, async_op=True))

    def finish() -> None:
        for work in works:
            work.wait()
        if places:
            torch._foreach_copy_(places, staged)

    return finish


def gather_rows(row: Tensor, sharding: Sharding, device: torch.device) -> Tensor:
    """Each rank's flat tensor as a row, on the CPU."""
    if sharding.size == 1:
        return row.cpu().unsqueeze(0)
    rows = row.new_empty(sharding.size, len(row), device=device)
    # As bytes, because neither NCCL nor gloo has int16.
    _all_gather(rows.view(torch.uint8).view(-1), row.to(device).view(torch.uint8), group=sharding.group)
    return rows.cpu()


def _is_large(segment: Segment) -> bool:
    return segment.size >= _LARGE


def _others(sharding: Sharding) -> list[int]:
    """Starting after this rank, so that not everyone sends to the same rank first."""
    return [(sharding.rank + step) % sharding.size for step in range(1, sharding.size)]


def _send(message: Tensor, rank: int, sharding: Sharding) -> Any:
    return dist.isend(message, group=sharding.group, tag=_TAG, group_dst=rank)


def _receive(message: Tensor, rank: int, sharding: Sharding) -> Any:
    return dist.irecv(message, group=sharding.group, tag=_TAG, group_src=rank)
