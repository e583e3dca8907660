"""The corpus of a run: one or more token streams in megatron-core's indexed format."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_optim.training.data.indexed_dataset import Stream
from nemo_optim.training.data.splits import Samples
from nemo_optim.training.launch.log_filters import import_quietly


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
        """JSON that is equal for two corpora only if the same settings draw the same samples from both."""
        contents = [[stream.share, [shard.sha256 for shard in stream.shards]] for stream in self.streams]
        return {
            "tokens": sum(shard.tokens for stream in self.streams for shard in stream.shards),
            "sha256": hashlib.sha256(json.dumps(contents).encode()).hexdigest(),
            "shares": [stream.share for stream in self.streams],
            "vocab_size": self.vocab_size,
        }

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        """Return samples of an endless shuffled sequence, whose order depends only on the seed."""
        return self._sampler.train_samples(seed, positions)

    def val_samples(self, count: int, positions: Sequence[int]) -> Samples:
        """Return some of `count` samples spread evenly over the validation tokens, the same in every run."""
        return self._sampler.val_samples(count, positions)

    @cached_property
    def _sampler(self) -> Any:
        import_quietly(["megatron.core.datasets.gpt_dataset"])
        from nemo_optim.training.data.sampling import Sampler

        return Sampler(self.streams, self.seq_length, self.vocab_size)
