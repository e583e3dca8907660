"""Samples a file's raw bytes, in the order of checkpoint format 1, which runs that began on it rely on."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_optim.training.config.schema import Config
from nemo_optim.training.data.reading import BUILT_IN, SNIFF_LENGTH, built_in_text
from nemo_optim.training.data.splits import (
    Samples,
    count_val_windows,
    count_windows,
    read_val_sample,
    split_train_val,
)
from nemo_optim.training.data.tokenizer import BYTES


@dataclass(frozen=True)
class RawCorpus:
    path: str | None
    train: range
    val: range
    seq_length: int
    vocab_size: int = 256
    end: int = 0

    @cached_property  # not a field, or pickling the corpus for spawned ranks would copy the file
    def text(self) -> NDArray[np.uint8]:
        return _map(self.path)

    @property
    def validates(self) -> bool:
        return len(self.val) > 0

    @property
    def val_windows(self) -> int:
        return count_val_windows(len(self.val), self.seq_length)

    @property
    def summary(self) -> str:
        name = self.path or BUILT_IN
        return f"{name}: {len(self.train):,} raw bytes to train on, {len(self.val):,} to validate"

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return {"bytes": len(self.text), "sha256": hashlib.sha256(self.text.data).hexdigest()}

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        windows, offsets = count_windows(len(self.train), self.seq_length)
        starts = []
        for position in positions:
            epoch, index = divmod(position, windows)
            offset, order = _shuffle(seed, epoch, windows, offsets)
            starts.append(offset + int(order[index]) * self.seq_length)
        return self.text[np.add.outer(starts, np.arange(self.seq_length + 1))].astype(np.int64)

    def val_samples(self, count: int | None, positions: Sequence[int]) -> Samples:
        return np.stack([read_val_sample(self._read, self.val, self.seq_length, count, p) for p in positions])

    def _read(self, start: int, stop: int) -> Samples:
        return self.text[start:stop].astype(np.int64)


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, windows: int, offsets: int) -> tuple[int, NDArray[np.int64]]:
    generator = np.random.default_rng([seed, epoch])
    return int(generator.integers(offsets)), generator.permutation(windows)


def is_raw(fingerprint: dict[str, Any]) -> bool:
    return "bytes" in fingerprint


def open_raw(config: Config) -> RawCorpus | None:
    """Open the data as raw bytes, if the tokenizer is `bytes` and the data one file or the built-in text."""
    if config.data.tokenizer != BYTES or isinstance(config.data.path, list | dict):
        return None
    if config.data.val_path is not None:  # Its documents would be tokenized, unlike these bytes.
        return None
    path = None if config.data.path is None else str(config.data.path)
    with suppress(OSError):
        if len(text := _map(path)) and text[:SNIFF_LENGTH].all():
            return RawCorpus(
                path, *split_train_val(path or BUILT_IN, len(text), config), config.model.seq_length
            )
    return None


def _map(path: str | None) -> NDArray[np.uint8]:
    if path is None:
        return np.frombuffer(built_in_text(), dtype=np.uint8)
    if (file := Path(path).expanduser()).is_file() and file.stat().st_size:
        return np.asarray(np.memmap(file, dtype=np.uint8, mode="r"))
    return np.zeros(0, np.uint8)
