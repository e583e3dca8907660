"""Where a parameter's gradient is kept."""

from collections.abc import Iterable

from torch import Tensor


def gradients_of(params: Iterable[Tensor]) -> list[Tensor | None]:
    """`main_grad` where Megatron's DDP wrapper has set it, and `.grad` otherwise."""
    return [p.grad if (main := getattr(p, "main_grad", None)) is None else main for p in params]
