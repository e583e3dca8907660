"""Turns a batch of tensor-parallel shards into whole matrices, each on one rank, and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


@contextmanager
def as_whole_matrices(shards: Tensor, dim: int, group: ProcessGroup | None) -> Iterator[Tensor]:
    """Yield this rank's share of the batch as whole matrices. Edits to them return to `shards`. Collective.

    The share is empty on some ranks if there are fewer matrices than ranks.

    Args:
        shards: This rank's shard of each matrix, stacked along a first axis.
        dim: The matrices' axis along which the ranks' shards follow each other.
    """
    if group is None or (ranks := group.size()) == 1:
        yield shards
        return
    shares = [len(range(rank, len(shards), ranks)) for rank in range(ranks)]
    own, axis = shares[group.rank()], dim + 1
    by_rank = shards.new_empty(ranks, own, *shards.shape[1:])
    dist.all_to_all_single(by_rank.flatten(0, 1), shards, [own] * ranks, shares, group)
    whole = by_rank.movedim(0, axis).flatten(axis, axis + 1).contiguous()
    yield whole
    by_rank = whole.unflatten(axis, (ranks, -1)).movedim(axis, 0).contiguous()
    dist.all_to_all_single(shards, by_rank.flatten(0, 1), shares, [own] * ranks, group)
