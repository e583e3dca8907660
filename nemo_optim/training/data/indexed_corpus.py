"""The corpus of a run: one or more token streams in megatron-core's indexed format."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_optim.training.data.indexed_dataset import Stream
from nemo_optim.training.data.splits import Samples, count_val_windows
from nemo_optim.training.launch.log_filters import import_quietly

Fingerprint = dict[str, Any]


def is_legacy(saved: Fingerprint | None) -> bool:
    """Whether a checkpoint's run began before folders had splits and tokenizers' settings all counted.

    Such a run keeps its tokens: it reads every file of a folder, and never splits special tokens.
    """
    return saved is not None and "train_tokens" not in saved


@dataclass(frozen=True)
class IndexedCorpus:
    train: list[Stream]
    val: list[Stream]
    seq_length: int
    vocab_size: int
    end: int | None
    """The token that ends a document."""
    saved: Fingerprint | None = None
    """The fingerprint in the checkpoint that this corpus was loaded for."""

    @property
    def validates(self) -> bool:
        return bool(self.val)

    @property
    def val_windows(self) -> int:
        """How many samples cover the validation tokens once."""
        return sum(count_val_windows(len(stream.span), self.seq_length) for stream in self.val)

    @property
    def summary(self) -> str:
        name, val_name = _name(self.train), _name(self.val)
        train, val = (sum(len(stream.span) for stream in streams) for streams in (self.train, self.val))
        origin = f" from {val_name}" if self.val and val_name != name else ""
        return f"{name}: {train:,} tokens to train on, {val:,}{origin} to validate"

    @property
    def fingerprint(self) -> Fingerprint:
        """JSON that is equal for two corpora only if the same settings draw the same training samples."""
        lengths = {} if is_legacy(self.saved) else {"train_tokens": [len(s.span) for s in self.train]}
        return {
            "tokens": sum(shard.tokens for stream in self.train for shard in stream.shards),
            "sha256": _checksum(self.train),
            "shares": [stream.share for stream in self.train],
            "vocab_size": self.vocab_size,
            **lengths,
        }

    @property
    def val_checksum(self) -> str:
        return _checksum(self.val)

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        """Return samples of an endless shuffled sequence, whose order depends only on the seed."""
        return self._samplers[0].train_samples(seed, positions)

    def val_samples(self, count: int | None, positions: Sequence[int]) -> Samples:
        """Return some of `count` samples spread evenly over the validation tokens, the same in every run.

        With None for `count`, the samples follow one another through all the tokens, and then are padding.
        """
        return self._samplers[1].val_samples(count, positions)

    @cached_property
    def _samplers(self) -> list[Any]:
        import_quietly(["megatron.core.datasets.gpt_dataset"])
        from nemo_optim.training.data.sampling import Sampler

        return [Sampler(streams, self.seq_length, self.vocab_size) for streams in (self.train, self.val)]


def _name(streams: list[Stream]) -> str:
    return streams[0].name if len(streams) == 1 else f"a blend of {len(streams)} sources"


def _checksum(streams: list[Stream]) -> str:
    contents = [[stream.share, [shard.sha256 for shard in stream.shards]] for stream in streams]
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()
