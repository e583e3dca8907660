"""Maps a position in the run to a sample's tokens, through megatron-core's datasets.

megatron-core lays out a whole run at once, in an order that changes with the run's length. So each epoch is a
`GPTDataset` of its own here, and a `BlendedDataset` of a fixed length repeats. Their indices stay in memory.
"""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split

from nemo_optim.training.data.indexed_dataset import Stream
from nemo_optim.training.data.sources import IndexedFiles
from nemo_optim.training.data.splits import Samples, count_val_windows, count_windows, read_val_sample
from nemo_optim.training.errors import TrainingError, file_errors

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
        self._val_starts = [0, *accumulate(count_val_windows(len(s.span), seq_length) for s in streams[:-1])]

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        found = map(self._locate, positions)
        return np.stack([self._sources[number].train_sample(seed, place) for number, place in found])

    def val_samples(self, count: int | None, positions: Sequence[int]) -> Samples:
        if count is None:  # all of one source, then all of the next
            numbers = [(bisect_right(self._val_starts, p) - 1, p) for p in positions]
            return np.stack([self._sources[n].val_sample(None, p - self._val_starts[n]) for n, p in numbers])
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
        self._datasets = [_open(shard.pair) for shard in stream.shards]
        self._starts = [0, *accumulate(shard.tokens for shard in stream.shards)]
        self._windows, self._offsets = count_windows(len(stream.span), seq_length)
        self._epoch: tuple[tuple[int, int], tuple[int, Any]] | None = None

    def __len__(self) -> int:
        return _BLEND_PERIOD

    def train_sample(self, seed: int, position: int) -> Samples:
        epoch, index = divmod(position, self._windows)
        cached = self._epoch  # read once, as another thread may replace it
        if cached is None or cached[0] != (seed, epoch):
            cached = self._epoch = None  # frees its indices before the next are built
            cached = self._epoch = (seed, epoch), self._shuffle(seed, epoch)
        offset, order = cached[1]
        start = offset + int(order[index]) * self._seq_length
        return self._read(start, start + self._seq_length + 1)

    def val_sample(self, count: int | None, position: int) -> Samples:
        return read_val_sample(self._read, self._stream.span, self._seq_length, count, position)

    def _read(self, start: int, stop: int) -> Samples:
        parts = [np.zeros(0, np.int64)]
        while start < stop:
            shard = bisect_right(self._starts, start) - 1
            length = min(stop, self._starts[shard + 1]) - start
            # A checked pair's sequences lie end to end, so any token is at an offset from the first.
            parts.append(self._datasets[shard].get(0, offset=start - self._starts[shard], length=length))
            start += length
        return np.concatenate(parts, dtype=np.int64)

    def _shuffle(self, seed: int, epoch: int) -> tuple[int, Any]:
        """Cut an epoch into windows from a random offset. Returns that offset, and the windows' order.

        Only the order is kept: `GPTDataset` would build masks for each sample, and hold up the main thread.
        """
        offset, order = map(int, np.random.SeedSequence([seed, self._number, epoch]).generate_state(2))
        tokens = self._windows * self._seq_length + 1
        lengths = np.diff([*range(0, tokens, _LONGEST_SEQUENCE), tokens]).astype(np.int32)
        sequences = np.arange(len(lengths), dtype=np.int32)
        settings = _settings(order, self._seq_length, self._vocab_size)
        dataset = GPTDataset(
            SimpleNamespace(sequence_lengths=lengths), None, sequences, None, Split.train, settings
        )
        return offset % self._offsets, dataset.shuffle_index


def _open(pair: IndexedFiles) -> Any:
    message = (
        "cannot read the tokens in {file}: {reason}. They were there when the job started. Start it again."
    )
    with file_errors(message, pair.bin, TrainingError):
        for path in (pair.idx, pair.bin):
            path.stat()  # megatron-core would only assert that they exist
        return IndexedDataset(str(pair.prefix))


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
