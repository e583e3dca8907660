"""A file's bytes as they are, in the order of checkpoint format 1. Runs that began on it rely on both."""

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
from nemo_optim.training.data.corpus import Corpus, Samples, count_windows, hold_out, spread
from nemo_optim.training.data.reading import BUILT_IN, SNIFFED, built_in_text
from nemo_optim.training.data.tokenizer import BYTES


@dataclass(frozen=True)
class RawCorpus:
    name: str
    text: NDArray[np.uint8]
    train: range
    val: range
    seq_length: int
    vocab_size: int = 256

    @property
    def validates(self) -> bool:
        return len(self.val) > 0

    @property
    def summary(self) -> str:
        return f"{self.name}: {len(self.train):,} raw bytes to train on, {len(self.val):,} to validate"

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return {"bytes": len(self.text), "sha256": hashlib.sha256(self.text.data).hexdigest()}

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        windows, slack = count_windows(len(self.train), self.seq_length)
        starts = []
        for position in positions:
            epoch, index = divmod(position, windows)
            offset, order = _shuffle(seed, epoch, windows, slack)
            starts.append(offset + int(order[index]) * self.seq_length)
        return self._cut(starts)

    def val_samples(self, count: int, positions: Sequence[int]) -> Samples:
        return self._cut([self.val[spread(len(self.val), self.seq_length, count, p)] for p in positions])

    def _cut(self, starts: list[int]) -> Samples:
        return self.text[np.add.outer(starts, np.arange(self.seq_length + 1))].astype(np.int64)


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, windows: int, slack: int) -> tuple[int, NDArray[np.int64]]:
    generator = np.random.default_rng([seed, epoch])
    return int(generator.integers(slack)), generator.permutation(windows)


def is_raw(fingerprint: dict[str, Any]) -> bool:
    return "bytes" in fingerprint


def open_raw(config: Config) -> RawCorpus | None:
    """None unless the settings name the built-in text or one plain file, as bytes."""
    path = config.data.path
    if config.data.tokenizer != BYTES or isinstance(path, list | dict):
        return None
    name = BUILT_IN if path is None else str(path)
    text = np.frombuffer(built_in_text(), dtype=np.uint8) if path is None else _map(Path(name).expanduser())
    if text is None or not text[:SNIFFED].all():
        return None
    return RawCorpus(name, text, *hold_out(name, len(text), config), config.model.seq_length)


def _map(path: Path) -> NDArray[np.uint8] | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size:
            return np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
    return None


def corpus_for(saved: dict[str, Any], config: Config, corpus: Corpus) -> Corpus:
    """The corpus that goes on from a checkpoint with this fingerprint, if the data is the same."""
    if is_raw(saved) and not isinstance(corpus, RawCorpus):
        return open_raw(config) or corpus
    return corpus
