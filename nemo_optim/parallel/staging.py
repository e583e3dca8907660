"""Collects one bucket's full gradients on this rank, until the bucket is reduced."""

import torch
from torch import Tensor

from nemo_optim.parallel.buckets import Bucket, Fragment


class StagedBucket:
    """Copies gradients into a contiguous buffer as they arrive, so that autograd's own can be freed.

    The reducer decides when the bucket gets a buffer. Until then, the gradients themselves are kept.
    """

    def __init__(self, bucket: Bucket, dtype: torch.dtype, factor: float) -> None:
        self._bucket, self._dtype, self._factor = bucket, dtype, factor
        self.buffer: Tensor | None = None
        self.kept: dict[Tensor, tuple[Fragment, Tensor]] = {}
        self._written: set[Tensor] = set()

    def add(self, fragment: Fragment, flat_grad: Tensor) -> None:
        """Add this bucket's part of a parameter's gradient."""
        part = fragment.of_param(flat_grad)
        if self.buffer is not None:
            self._write(fragment, part, self.buffer)
        elif fragment.param in self.kept:
            earlier = self.kept[fragment.param][1]
            wide = earlier.to(torch.promote_types(earlier.dtype, self._dtype))
            self.kept[fragment.param] = fragment, wide.add_(part)
        else:
            self.kept[fragment.param] = fragment, part

    def open(self, buffer: Tensor) -> None:
        """Move what has been kept into an uninitialized buffer, and write later gradients there too."""
        self.buffer = buffer
        while self.kept:
            self._write(*self.kept.popitem()[1], buffer)

    def close(self) -> Tensor:
        """Detach and return the buffer, with zeros for the missing gradients and the padding."""
        buffer, self.buffer = self.buffer, None
        assert buffer is not None
        # NCCL can be told to check for NaN, in padding too.
        blank = [buffer[span] for span in self._bucket.padding]
        blank += [f.of_buffer(buffer) for f in self._bucket.fragments if f.param not in self._written]
        if blank:
            torch._foreach_zero_(blank)
        return buffer

    def _write(self, fragment: Fragment, part: Tensor, buffer: Tensor) -> None:
        target = fragment.of_buffer(buffer)
        if fragment.param in self._written:
            target.add_(part, alpha=self._factor)
        elif self._factor == 1:
            target.copy_(part)
        else:
            torch.mul(part, self._factor, out=target)
        self._written.add(fragment.param)
