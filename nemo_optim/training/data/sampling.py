"""Maps a position in the run to a sample's tokens, through megatron-core's datasets.

megatron-core lays out a whole run at once, in an order that changes with the run's length. So each epoch is a
`GPTDataset` of its own here, and a `BlendedDataset` of a fixed length repeats. Their indices stay in memory.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split

from nemo_optim.training.data.indexed_dataset import Stream
from nemo_optim.training.data.splits import Samples, count_windows, val_start

_LONGEST_SEQUENCE = 2**30
"""megatron-core holds a sequence's length in 32 bits."""
_BLEND_PERIOD = 10**6
"""Samples after which a blend's pattern of sources repeats."""

for _module in (GPTDataset.__module__, BlendedDataset.__module__):
    logging.getLogger(_module).addFilter(lambda record: "path_to_cache is None" not in record.getMessage())


class Sampler:
    def __init__(self, streams: list[Stream], seq_length: int, vocab_size: int) -> None:
        self._sources = [_Source(s, number, seq_length, vocab_size) for number, s in enumerate(streams)]
        self._source_index, self._sample_index = np.zeros(1, np.int16), np.zeros(1, np.int64)
        if len(streams) > 1:
            shares = [stream.share for stream in streams]
            blend = BlendedDataset(self._sources, shares, _BLEND_PERIOD, _settings(0, seq_length, vocab_size))
            self._source_index, self._sample_index = blend.dataset_index, blend.dataset_sample_index
        self._per_period = np.bincount(self._source_index, minlength=len(streams))

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        found = map(self._locate, positions)
        return np.stack([self._sources[number].train_sample(seed, place) for number, place in found])

    def val_samples(self, count: int, positions: Sequence[int]) -> Samples:
        periods, rest = divmod(count, len(self._source_index))
        counts = periods * self._per_period + np.bincount(
            self._source_index[:rest], minlength=len(self._sources)
        )
        found = map(self._locate, positions)
        return np.stack([self._sources[n].val_sample(int(counts[n]), place) for n, place in found])

    def _locate(self, position: int) -> tuple[int, int]:
        """Find the source that a position draws from, and how many samples that source has given before."""
        periods, index = divmod(position, len(self._source_index))
        number = int(self._source_index[index])
        return number, periods * int(self._per_period[number]) + int(self._sample_index[index])


class _Source:
    """One stream's endless samples. `BlendedDataset` needs its split, identifiers and length."""

    index_split = Split.train

    def __init__(self, stream: Stream, number: int, seq_length: int, vocab_size: int) -> None:
        self.unique_identifiers = {"number": number}
        self._stream, self._number = stream, number
        self._seq_length, self._vocab_size = seq_length, vocab_size
        self._datasets = [IndexedDataset(str(shard.pair.prefix)) for shard in stream.shards]
        self._starts = [0, *accumulate(shard.tokens for shard in stream.shards)]
        self._windows, self._offsets = count_windows(len(stream.train), seq_length)
        self._epoch: tuple[tuple[int, int], Any] | None = None

    def __len__(self) -> int:
        return _BLEND_PERIOD

    def train_sample(self, seed: int, position: int) -> Samples:
        epoch, index = divmod(position, self._windows)
        if self._epoch is None or self._epoch[0] != (seed, epoch):
            self._epoch = None  # frees its indices before the next are built
            self._epoch = (seed, epoch), self._shuffle(seed, epoch)
        sample = self._epoch[1][index]
        return np.append(sample["tokens"].numpy(), sample["labels"].numpy()[-1])

    def val_sample(self, count: int, position: int) -> Samples:
        val = self._stream.val
        start = val[val_start(len(val), self._seq_length, count, position)]
        return self._read(start, start + self._seq_length + 1)

    def _read(self, start: int, stop: int) -> Samples:
        parts = [np.zeros(0, np.int64)]
        while start < stop:
            shard = bisect_right(self._starts, start) - 1
            length = min(stop, self._starts[shard + 1]) - start
            # A checked pair's sequences lie end to end, so any token is at an offset from the first.
            parts.append(self._datasets[shard].get(0, offset=start - self._starts[shard], length=length))
            start += length
        return np.concatenate(parts, dtype=np.int64)

    def _shuffle(self, seed: int, epoch: int) -> Any:
        """Build an epoch: cut the training tokens into windows from a random offset, and shuffle them."""
        offset, order = map(int, np.random.SeedSequence([seed, self._number, epoch]).generate_state(2))
        start = offset % self._offsets
        span = _Span(self._read, start, start + self._windows * self._seq_length + 1)
        sequences = np.arange(len(span.sequence_lengths), dtype=np.int32)
        settings = _settings(order, self._seq_length, self._vocab_size)
        return GPTDataset(span, None, sequences, None, Split.train, settings)


class _Span:
    """Part of a stream, in the form of an `IndexedDataset`. megatron-core splits only between documents."""

    def __init__(self, read: Callable[[int, int], Samples], start: int, stop: int) -> None:
        self._read = read
        self._edges = [*range(start, stop, _LONGEST_SEQUENCE), stop]
        self.sequence_lengths = np.diff(self._edges).astype(np.int32)

    def get(self, index: int, offset: int = 0, length: int | None = None) -> Samples:
        start = self._edges[index] + offset
        stop = self._edges[index + 1] if length is None else start + int(length)
        return self._read(start, stop)


def _settings(seed: int, seq_length: int, vocab_size: int) -> Any:
    """Build megatron-core's dataset config. It has no paths, so it writes no index beside the data."""
    return GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_length,
        tokenizer=SimpleNamespace(vocab_size=vocab_size, eod=None, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
