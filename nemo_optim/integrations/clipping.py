"""A trainer's limit on the gradient norm, applied by the optimizer's own step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_optim.optimizers.base import ClippingOptimizer, check_max_norm


def agree_on_limit(optimizer: ClippingOptimizer, limit: float | None, source: str) -> float:
    """The one limit that a step clips at, or 0. None, 0 and infinity ask for no limit of the trainer's."""
    asked = check_max_norm(limit)
    if asked in (0.0, math.inf):
        return optimizer.max_norm
    if optimizer.max_norm not in (0.0, asked):
        raise ValueError(
            f"{source} asks for a limit of {limit}, but the optimizer has max_norm={optimizer.max_norm}, and "
            "gradients are clipped once. Set the limit in one place"
        )
    return asked


@contextmanager
def limited(optimizer: ClippingOptimizer, limit: float | None, source: str) -> Iterator[None]:
    """Steps in here clip at the agreed limit."""
    own, optimizer.max_norm = optimizer.max_norm, agree_on_limit(optimizer, limit, source)
    try:
        yield
    finally:
        optimizer.max_norm = own
