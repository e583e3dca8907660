"""Splits a source into training and validation tokens, and places samples in them.

A sample is `seq_length + 1` tokens: the inputs, and the labels shifted by one.
"""

import numpy as np
from numpy.typing import NDArray

from nemo_optim.training.config.schema import Config
from nemo_optim.training.errors import ConfigError

Samples = NDArray[np.int64]
UNREADABLE = "{file} in data.path cannot be read: {reason}."


class MalformedTextError(ConfigError):
    """A text cannot be tokenized as it is, but training on its raw bytes may still work."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix


def split_train_val(name: str, tokens: int, config: Config) -> tuple[range, range]:
    """Return the ranges of training and validation tokens. The second is empty if validation is off."""
    fraction, seq_length = config.data.val_fraction, config.model.seq_length
    validating = fraction > 0 and config.trainer.limit_val_batches > 0
    split = tokens - int(tokens * fraction)
    train, val = range(split), range(split, tokens if validating else split)
    for use, part in [("training", train), ("validation", val)][: 1 + validating]:
        if len(part) <= seq_length:
            raise MalformedTextError(
                f"{name} in data.path is too short: of its {tokens:,} tokens, data.val_fraction={fraction} "
                f"leaves {len(part):,} for {use}, and one sample of model.seq_length={seq_length} takes "
                f"{seq_length + 1}",
                "Use more text or shorter samples.",
            )
    return train, val


def count_windows(tokens: int, seq_length: int) -> tuple[int, int]:
    """Count the samples in an epoch, and the starting offsets from which that many fit."""
    windows = max(1, (tokens - 1) // seq_length - 1)
    return windows, min(seq_length, tokens - windows * seq_length)


def val_start(tokens: int, seq_length: int, count: int, position: int) -> int:
    """Find the start of one of `count` evenly spaced validation samples."""
    return position * (tokens - seq_length - 1) // max(1, count - 1)
