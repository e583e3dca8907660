"""Finds the logical matrices in a weight, which may be fused with others and sharded over tensor ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_optim.kernels.checks import TensorError
from nemo_optim.parallel.model import ModelParallelism, group_size, is_distributed


class MatrixSpec(NamedTuple):
    """How a weight forms matrices. Weights with equal specs can be orthogonalized in one batch."""

    local_shape: tuple[int, ...]
    tensor_group: ProcessGroup | None
    """The ranks that each hold one shard, or None if the weight is whole."""
    partition_dim: int
    split_sizes: tuple[int, ...] | None
    split_dim: int

    @property
    def global_shape(self) -> list[int]:
        shape = list(self.local_shape)
        shape[self.partition_dim] *= group_size(self.tensor_group)
        return shape

    @property
    def cost(self) -> int:
        """The multiplications in one Newton-Schulz step of all its matrices."""
        length, width = self.global_shape[self.split_dim], self.global_shape[1 - self.split_dim]
        sizes = self.split_sizes or (1,)
        sides = (sorted((length // sum(sizes) * size, width)) for size in sizes)
        return sum(short * short * (2 * long + short) for short, long in sides)

    def split(self, whole: Tensor) -> Iterator[Tensor]:
        """Yield a view of each logical matrix in a stack of whole weights.

        The sizes repeat along `split_dim`, so each view has that axis as two: the repeats, and one size.
        """
        axis = self.split_dim + 1
        sizes = self.split_sizes or (whole.size(axis),)
        yield from whole.unflatten(axis, (-1, sum(sizes))).split(list(sizes), axis + 1)


def matrix_spec(
    param: Tensor, group: dict[str, Any], model: ModelParallelism, data_group: ProcessGroup | None
) -> MatrixSpec:
    """Describe a parameter of a Muon group, or raise if Muon cannot take it."""
    check_matrix(param)
    ranks, dim = None, 0
    if getattr(param, "tensor_model_parallel", False):
        ranks = model.tensor_ranks_of(param)
        if ranks is None and is_distributed() and group_size(data_group) < dist.get_world_size():
            raise TensorError(
                param,
                "it is a tensor-parallel shard, but the ranks with the other shards are unknown. Pass "
                "tensor_parallel_group, or initialize megatron-core's groups",
            )
        if group_size(ranks) == 1:
            ranks = None
        elif (dim := getattr(param, "partition_dim", -1)) not in (0, 1):
            raise TensorError(
                param,
                "it is a tensor-parallel shard, but does not say of which axis. Set its partition_dim "
                "attribute to 0 or 1, as Megatron's layers do",
            )
    sizes = group["split_sizes"]
    spec = MatrixSpec(tuple(param.shape), ranks, dim, sizes and tuple(sizes), group["split_dim"])
    if sizes and (length := spec.global_shape[spec.split_dim]) % sum(sizes):
        raise TensorError(
            param,
            f"split_sizes={list(sizes)} add up to {sum(sizes)}, which does not divide its {length} "
            f"{('rows', 'columns')[spec.split_dim]}. Give it a group with its own split_sizes",
        )
    return spec


def check_matrix(param: Tensor) -> None:
    if param.dim() != 2:
        raise TensorError(param, "Muon steps only matrices. Put it in a group with use_muon=False")
