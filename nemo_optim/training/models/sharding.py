"""Locates each of this rank's parameters in the full model, before tensor and pipeline parallelism."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_optim.checkpoint.dcp import Chunk, split_into_chunks

_VOCAB_PARALLEL = ("embedding.word_embeddings.weight", "output_layer.weight")


class ShardSpec(NamedTuple):
    name: str
    local_shape: tuple[int, ...]
    global_shape: tuple[int, ...]
    """Without the rows that pad the vocabulary, whose number depends on the layout."""
    global_offset: tuple[int, ...]

    def chunks(self, role: str, flat: Tensor, start: int = 0) -> Iterator[Chunk]:
        """Cut flat data, from element `start` of this shard, into checkpoint chunks named `role/name`."""
        for within, data in split_into_chunks(self.local_shape, start, flat):
            global_offset = [outer + inner for outer, inner in zip(self.global_offset, within, strict=True)]
            if (rows := self.global_shape[0] - global_offset[0]) > 0:
                yield Chunk(f"{role}/{self.name}", self.global_shape, global_offset, data[:rows])

    def shard_of(self, full: Tensor) -> Tensor:
        """Copy this rank's shard out of a full tensor, padding it with zeros."""
        bounds = zip(self.global_offset, self.local_shape, strict=True)
        inside = full[tuple(slice(start, start + size) for start, size in bounds)]
        part = full.new_zeros(self.local_shape)
        part[: len(inside)] = inside
        return part


def shard_specs(model: GPTModel) -> dict[Tensor, ShardSpec]:
    shards = {
        s.data.data_ptr(): s for s in model.sharded_state_dict().values() if isinstance(s, ShardedTensor)
    }
    specs = {}
    for name, param in model.named_parameters():
        shard = shards[param.data_ptr()]
        stacked = shard.prepend_axis_num  # megatron-core stacks the layers along a first axis
        if stacked:
            name = re.sub(r"(?<=layers\.)\d+", str(int(shard.global_offset[0])), name, count=1)
        elif getattr(param, "shared", False):
            name = shard.key  # a tied weight takes the name of its first copy
        global_shape, global_offset = (
            tuple(map(int, axes[stacked:])) for axes in (shard.global_shape, shard.global_offset)
        )
        if name in _VOCAB_PARALLEL:
            global_shape = (model.architecture.vocab_size, *global_shape[1:])
        specs[param] = ShardSpec(name, tuple(param.shape), global_shape, global_offset)
    return specs
