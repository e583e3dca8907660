"""Gives this rank its micro-batches on its device, each read shortly before it is needed."""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_optim.training.config.schema import Config
from nemo_optim.training.data.loading import Corpus
from nemo_optim.training.data.read_ahead import ReadAhead, Request
from nemo_optim.training.data.splits import Samples


class Batches:
    """A global batch is a range of positions in the data. Each data-parallel rank takes one part of it."""

    def __init__(self, config: Config, corpus: Corpus, device: torch.device) -> None:
        self._config, self._corpus, self._device, self._reader = config, corpus, device, ReadAhead()
        self._rank = parallel_state.get_data_parallel_rank()
        self._ranks = parallel_state.get_data_parallel_world_size()
        self._size, self._micro_size = config.model.global_batch_size, config.model.micro_batch_size
        self.per_step = self._size // (self._ranks * self._micro_size)
        """How many micro-batches this rank runs in a step."""

    def train(self, position: int) -> tuple[Iterator[Tensor], Tensor | None]:
        """Return the micro-batches of the step at `position`, and with `eod_mask_loss` a token's weight.

        With that weight, the mean of the micro-batches' sums is the mean over the global batch's unmasked
        tokens, however they are spread over micro-batches and ranks. Collective.
        """
        results, weight = self._reader.results(self._train_requests(position)), None
        if self._config.data.eod_mask_loss:
            count = self._upload(torch.tensor([next(results)], device="cpu"))
            dist.all_reduce(count, group=parallel_state.get_data_parallel_group())
            weight = self.per_step * self._ranks / count[0].clamp(min=1)
        return (self._upload(torch.from_numpy(samples)) for samples in results), weight

    def validation(self) -> Iterator[tuple[Iterator[Tensor], int]]:
        """Return the micro-batches of each global batch of a validation, and how many there are."""
        limit, windows = self._config.trainer.limit_val_batches, self._corpus.val_windows
        if isinstance(limit, float) and limit == 1:
            count, total = None, windows
        else:  # As in NeMo, a fraction is rounded down to whole global batches, and is at least one.
            batches = limit if isinstance(limit, int) else max(1, int(limit * windows / self._size))
            count = total = batches * self._size

        def micro_batches(first: int) -> int:  # The last batch of a full pass may be short.
            return min(self.per_step, math.ceil((total - first) / (self._ranks * self._micro_size)))

        firsts = range(0, total, self._size)
        results = self._reader.results(
            (self._corpus.val_samples, count, positions)
            for first in firsts
            for positions in self._positions(first, micro_batches(first))
        )
        samples = (self._upload(torch.from_numpy(samples)) for samples in results)
        return ((samples, micro_batches(first)) for first in firsts)

    def close(self) -> None:
        self._reader.close()

    def _positions(self, first: int, micro_batches: int) -> Iterator[range]:
        size = self._micro_size
        start = first + self._rank * micro_batches * size
        return (range(start + number * size, start + (number + 1) * size) for number in range(micro_batches))

    def _train_requests(self, position: int) -> Iterator[Request]:
        for first in itertools.count(position, self._size):
            if self._config.data.eod_mask_loss:
                yield self._count_unmasked, first
            yield from ((self._read, positions) for positions in self._positions(first, self.per_step))

    def _read(self, positions: range) -> Samples:
        return self._corpus.train_samples(self._config.model.seed, positions)

    def _count_unmasked(self, first: int) -> int:
        """Count this rank's tokens that have a loss. Reading them twice is cheaper than holding them all."""
        batches = map(self._read, self._positions(first, self.per_step))
        return sum(int((samples[:, :-1] != self._corpus.end).sum()) for samples in batches)

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._device.type == "cuda":  # From pinned memory, the copy does not wait for the device.
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)
