"""Recomputes activations in the backward pass instead of keeping them, with the same dropout masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Any], forks_rng: bool = True) -> Callable[..., Any]:
    """Wrap a function so that autograd keeps only its arguments.

    torch replays the device's own generator.

    Args:
        forks_rng: Whether the function draws from megatron-core's RNG tracker. Those generators are then
            replayed here, which `torch.compile` cannot trace.
    """

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _with_rng_states(get_cuda_rng_tracker().get_states())

    options: dict[str, Any] = {"context_fn": contexts} if forks_rng else {}

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        # torch finds the device among the positional arguments, and megatron-core passes keywords.
        tensors = [value for value in kwargs.values() if isinstance(value, torch.Tensor)]
        return checkpoint(
            lambda *_: function(*args, **kwargs), *args, *tensors, use_reentrant=False, **options
        )

    return run


@contextmanager
def _with_rng_states(states: dict[str, Any]) -> Iterator[None]:
    tracker = get_cuda_rng_tracker()
    latest = tracker.get_states()
    tracker.set_states(states)
    try:
        yield
    finally:
        tracker.set_states(latest)
