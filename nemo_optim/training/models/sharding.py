"""Where each of this rank's parameters lies in the model that no parallelism has split."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_optim.checkpoint.dcp import Chunk, split_into_chunks

_BY_TOKEN = ("embedding.word_embeddings.weight", "output_layer.weight")


class Place(NamedTuple):
    name: str
    shape: tuple[int, ...]
    whole: tuple[int, ...]
    """Without the rows that pad the vocabulary, whose number depends on the layout."""
    corner: tuple[int, ...]

    def blocks(self, role: str, flat: Tensor, start: int = 0) -> Iterator[Chunk]:
        """For a run of elements of this rank's part, or of state that is shaped like it."""
        for within, box in split_into_chunks(self.shape, start, flat):
            corner = [outer + inner for outer, inner in zip(self.corner, within, strict=True)]
            if (rows := self.whole[0] - corner[0]) > 0:
                yield Chunk(f"{role}/{self.name}", self.whole, corner, box[:rows])

    def part_of(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part of an unsplit tensor, padded with zeros."""
        inside = whole[tuple(slice(at, at + size) for at, size in zip(self.corner, self.shape, strict=True))]
        part = whole.new_zeros(self.shape)
        part[: len(inside)] = inside
        return part


def find_places(model: GPTModel) -> dict[Tensor, Place]:
    shards = {
        s.data.data_ptr(): s for s in model.sharded_state_dict().values() if isinstance(s, ShardedTensor)
    }
    places = {}
    for name, param in model.named_parameters():
        shard = shards[param.data_ptr()]
        stacked = shard.prepend_axis_num  # megatron-core stacks the layers along a first axis
        if stacked:
            name = re.sub(r"(?<=layers\.)\d+", str(int(shard.global_offset[0])), name, count=1)
        elif getattr(param, "shared", False):
            name = shard.key  # that of the first copy
        whole, corner = (
            tuple(map(int, axes[stacked:])) for axes in (shard.global_shape, shard.global_offset)
        )
        if name in _BY_TOKEN:
            whole = (model.architecture.vocab_size, *whole[1:])
        places[param] = Place(name, tuple(param.shape), whole, corner)
    return places
