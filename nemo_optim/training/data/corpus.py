"""What the trainer asks of its data, and which part of it is held out."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_optim.training.config.schema import Config
from nemo_optim.training.errors import ConfigError

Samples = NDArray[np.int64]


class Corpus(Protocol):
    """Training and validation tokens. A sample is `seq_length + 1` of them: inputs, and labels one on."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def validates(self) -> bool: ...

    @property
    def summary(self) -> str: ...

    @property
    def fingerprint(self) -> dict[str, Any]:
        """JSON that is equal for two corpora only if the same settings draw the same samples from both."""

    def train_samples(self, seed: int, positions: Sequence[int]) -> Samples:
        """The samples at these positions of an endless shuffled stream, which depends on the seed alone."""

    def val_samples(self, count: int, positions: Sequence[int]) -> Samples:
        """Some of `count` samples spread evenly over the held-out tokens, the same in every run."""


class UnfitText(ConfigError):
    """A fault of a text that does not keep its bytes from being trained on."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix


def hold_out(name: str, tokens: int, config: Config) -> tuple[range, range]:
    """The tokens to train on, and those after them to validate on, of which there are none if that is off."""
    fraction, seq_length = config.data.val_fraction, config.model.seq_length
    validating = fraction > 0 and config.trainer.limit_val_batches > 0
    split = tokens - int(tokens * fraction)
    train, val = range(split), range(split, tokens if validating else split)
    for use, part in [("training", train), ("validation", val)][: 1 + validating]:
        if len(part) <= seq_length:
            raise UnfitText(
                f"{name} in data.path is too short: of its {tokens:,} tokens, data.val_fraction={fraction} "
                f"leaves {len(part):,} for {use}, and one sample of model.seq_length={seq_length} takes "
                f"{seq_length + 1}",
                "Use more text or shorter samples.",
            )
    return train, val


def count_windows(tokens: int, seq_length: int) -> tuple[int, int]:
    """The samples in an epoch, and the number of offsets from which that many fit."""
    windows = max(1, (tokens - 1) // seq_length - 1)
    return windows, min(seq_length, tokens - windows * seq_length)


def spread(tokens: int, seq_length: int, count: int, position: int) -> int:
    """Where one of `count` evenly spread samples starts."""
    return position * (tokens - seq_length - 1) // max(1, count - 1)
