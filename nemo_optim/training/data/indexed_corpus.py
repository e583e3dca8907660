"""A corpus of token streams in megatron-core's indexed format."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from nemo_optim.training.data.corpus import Samples
from nemo_optim.training.data.indexed_dataset import Shard
from nemo_optim.training.launch.log_filters import import_quietly

if TYPE_CHECKING:
    from nemo_optim.training.data.sampling import Sampler


class Stream(NamedTuple):
    """The tokens of one source."""

    name: str
    share: float
    shards: list[Shard]
    train: range
    val: range

    @property
    def sizes(self) -> str:
        return f"{len(self.train):,} tokens to train on, {len(self.val):,} to validate"


@dataclass(frozen=True)
class IndexedCorpus:
    streams: list[Stream]
    seq_length: int
    vocab_size: int

    @property
    def validates(self) -> bool:
        return len(self.streams[0].val) > 0

    @property
    def summary(self) -> str:
        if len(self.streams) == 1:
            return f"{self.streams[0].name}: {self.streams[0].sizes}"
        train, val = sum(len(s.train) for s in self.streams), sum(len(s.val) for s in self.streams)
        return f"a blend of {len(self.streams)} sources: {train:,} tokens to train on, {val:,} to validate"

    @property
    def fingerprint(self) -> dict[str, Any]:
        contents = [[stream.share, [shard.sha256 for shard in stream.shards]] for stream in self.streams]
        return {
            "tokens": sum(shard.tokens for stream in self.streams for shard in stream.shards),
            "sha256": hashlib.sha256(json.dumps(contents).encode()).hexdigest(),
            "shares": [stream.share for stream in self.streams],
            "vocab_size": self.vocab_size,
        }

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        return self._sampler.train_samples(seed, positions)

    def val_samples(self, count: int, positions: Sequence[int]) -> Samples:
        return self._sampler.val_samples(count, positions)

    @cached_property
    def _sampler(self) -> "Sampler":
        import_quietly(["megatron.core.datasets.gpt_dataset"])
        from nemo_optim.training.data.sampling import Sampler

        return Sampler(self.streams, self.seq_length, self.vocab_size)
