"""Locates each of this rank's parameters in the full model, before tensor and pipeline parallelism."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor

from nemo_optim.checkpoint.dcp import Chunk, split_into_chunks
from nemo_optim.training.models.gpt import LanguageModel

_VOCAB_PARALLEL = ("embedding.word_embeddings.weight", "output_layer.weight")


class ShardSpec(NamedTuple):
    """Where a parameter lies in its full tensor.

    A gated MLP's first layer holds this rank's part of the gate, then its part of the up projection. Its
    shapes here have a first axis of 2 for those, which makes the shard one rectangle like any other.
    """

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


def shard_specs(model: LanguageModel) -> dict[Tensor, ShardSpec]:
    entries = model.sharded_state_dict().values()
    by_address = {
        s.data.data_ptr(): s for s in entries if isinstance(s, ShardedTensor | ShardedTensorFactory)
    }
    specs = {}
    for name, param in model.named_parameters():
        entry = by_address[param.data_ptr()]
        is_gated = isinstance(entry, ShardedTensorFactory)
        shard = entry.build()[0] if is_gated else entry  # The first of its two shards is the gate's.
        stacked = shard.prepend_axis_num  # megatron-core stacks the layers along a first axis
        if stacked:
            name = re.sub(r"(?<=layers\.)\d+", str(int(shard.global_offset[0])), name, count=1)
        elif getattr(param, "shared", False):
            name = shard.key  # a tied weight takes the name of its first copy
        local_shape, (rows, *rest), global_offset = (
            tuple(map(int, axes))
            for axes in (shard.local_shape, shard.global_shape[stacked:], shard.global_offset[stacked:])
        )
        if is_gated:
            specs[param] = ShardSpec(name, (2, *local_shape), (2, rows // 2, *rest), (0, *global_offset))
        else:
            rows = model.architecture.vocab_size if name in _VOCAB_PARALLEL else rows
            specs[param] = ShardSpec(name, local_shape, (rows, *rest), global_offset)
    return specs
