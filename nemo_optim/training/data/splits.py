"""Splits a source into training and validation tokens, and places samples in them.

A sample is `seq_length + 1` tokens: the inputs, and the labels shifted by one.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from nemo_optim.training.config.schema import Config
from nemo_optim.training.errors import ConfigError

Samples = NDArray[np.int64]
PADDING = -1
"""Fills a validation sample after the last token. It is not predicted."""
UNREADABLE = "{file} in data.path cannot be read: {reason}."


class MalformedTextError(ConfigError):
    """A text cannot be tokenized as it is, but training on its raw bytes may still work."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix


def split_train_val(
    name: str, tokens: int, config: Config, *, holds_out: bool = True, validates: bool = True
) -> tuple[range, range]:
    """Return the ranges of training and validation tokens. The second is empty if it is not validated on."""
    fraction, seq_length = config.data.val_fraction if holds_out else 0, config.model.seq_length
    validates = validates and fraction > 0 and config.trainer.limit_val_batches > 0
    end = tokens - int(tokens * config.data.test_fraction)
    split = end - int(tokens * fraction)
    train, val = range(split), range(split, end if validates else split)
    for use, part in [("training", train), ("validation", val)][: 1 + validates]:
        if len(part) <= seq_length:
            left = f"data.val_fraction={fraction} leaves {len(part):,}" if holds_out else f"{len(part):,} are"
            raise MalformedTextError(
                f"{name} in data.path is too short: of its {tokens:,} tokens, {left} for {use}, and one "
                f"sample of model.seq_length={seq_length} takes {seq_length + 1}",
                "Use more text or shorter samples.",
            )
    return train, val


def count_windows(tokens: int, seq_length: int) -> tuple[int, int]:
    """Count the samples in an epoch, and the starting offsets from which that many fit."""
    windows = max(1, (tokens - 1) // seq_length - 1)
    return windows, min(seq_length, tokens - windows * seq_length)


def count_val_windows(tokens: int, seq_length: int) -> int:
    """Count the samples that it takes to predict each token but the first once."""
    return -(-(tokens - 1) // seq_length)


def read_val_sample(
    read: Callable[[int, int], Samples], span: range, seq_length: int, count: int | None, position: int
) -> Samples:
    """Read one of `count` evenly spaced samples, or of consecutive ones if that is None. Pads a short one."""
    if count is None:
        start = position * seq_length
    else:
        start = position * max(0, len(span) - seq_length - 1) // max(1, count - 1)
    window, sample = span[start : start + seq_length + 1], np.full(seq_length + 1, PADDING, np.int64)
    sample[: len(window)] = read(window.start, window.stop)
    return sample
