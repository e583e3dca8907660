"""Text as byte tokens, and which samples make up each batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_optim.training.config import Config
from nemo_optim.training.errors import ConfigError

Tokens = NDArray[np.uint8]
Samples = NDArray[np.int64]


@dataclass(frozen=True)
class Corpus:
    """Training and validation tokens. A sample is `seq_length + 1` of them: inputs, and labels one on."""

    name: str
    text: Tokens
    train: Tokens
    val: Tokens
    seq_length: int
    vocab_size: int = 256

    @property
    def validates(self) -> bool:
        return len(self.val) > 0

    @property
    def summary(self) -> str:
        return f"{self.name}: {len(self.train):,} bytes to train on, {len(self.val):,} to validate"

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return {"bytes": len(self.text), "sha256": hashlib.sha256(self.text.data).hexdigest()}

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        """The samples at these positions of an endless shuffled stream, which depends on the seed alone.

        Each step takes the next `global_batch_size` positions. An epoch cuts the text into windows
        from a random offset and visits each once.
        """
        span = len(self.train) - 1
        windows = max(1, span // self.seq_length - 1)
        slack = min(self.seq_length, span - windows * self.seq_length + 1)
        starts = []
        for position in positions:
            epoch, index = divmod(position, windows)
            offset, order = _shuffle(seed, epoch, windows, slack)
            starts.append(offset + int(order[index]) * self.seq_length)
        return self._cut(self.train, starts)

    def val_samples(self, count: int, positions: Sequence[int]) -> Samples:
        """Some of `count` samples spread evenly over the validation text, the same in every run."""
        last = len(self.val) - self.seq_length - 1
        return self._cut(self.val, [position * last // max(1, count - 1) for position in positions])

    def _cut(self, tokens: Tokens, starts: list[int]) -> Samples:
        return tokens[np.add.outer(starts, np.arange(self.seq_length + 1))].astype(np.int64)


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, windows: int, slack: int) -> tuple[int, NDArray[np.int64]]:
    generator = np.random.default_rng([seed, epoch])
    return int(generator.integers(slack)), generator.permutation(windows)


def load_corpus(config: Config) -> Corpus:
    """Open `data.path` and hold out its end for validation, unless validation is off."""
    path, fraction, seq_length = config.data.path, config.data.val_fraction, config.model.seq_length
    tokens = _python_topics() if path is None else _map_file(path)
    validating = fraction > 0 and config.trainer.limit_val_batches > 0
    split = len(tokens) - int(len(tokens) * fraction)
    train, val = tokens[:split], tokens[split:] if validating else tokens[:0]
    for use, part in [("training", train), ("validation", val)][: 1 + validating]:
        if len(part) <= seq_length:
            raise ConfigError(
                f"data.path={path or 'null'} is too short: of its {len(tokens):,} bytes, "
                f"data.val_fraction={fraction} leaves {len(part):,} for {use}, and one sample of "
                f"model.seq_length={seq_length} takes {seq_length + 1}. Use a longer file or shorter samples."
            )
    return Corpus(path or "Python's built-in help topics", tokens, train, val, seq_length)


def _python_topics() -> Tokens:
    from pydoc_data.topics import topics

    # Several topics share one text, which would put training text in the validation split.
    texts = dict.fromkeys(topics[name] for name in sorted(topics))
    return np.frombuffer("\n".join(texts).encode(), dtype=np.uint8)


def _map_file(name: str) -> Tokens:
    path = Path(name).expanduser()
    fix = "Give the path of a text file, or leave data.path out to use the built-in text."
    try:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise ConfigError(f"data.path={name} {problem}. {fix}")
        if path.stat().st_size == 0:
            raise ConfigError(f"data.path={name} is empty. {fix}")
        tokens = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
    except OSError as error:
        raise ConfigError(f"data.path={name} cannot be read: {error.strerror}. {fix}") from None
    if not tokens[: 2**16].all():
        raise ConfigError(
            f"data.path={name} holds zero bytes, as compressed, binary and UTF-16 files do. "
            "Save it as plain UTF-8 text."
        )
    return tokens
