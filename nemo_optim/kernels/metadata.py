"""Reads the properties of many tensors quickly.

With ten thousand small tensors, a step's time goes into the cache misses of reaching each Python object.
So each is visited once a step, for everything that anyone will ask about it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTYPE, _NBYTES = attrgetter("dtype"), attrgetter("nbytes")


class TensorLayout(NamedTuple):
    """All that a kernel assumes about some tensors, their addresses aside."""

    devices: list[int]
    dtypes: list[torch.dtype]
    sizes: list[int]
    contiguous: list[bool]
    noncontiguous_strides: list[tuple[torch.Size, tuple[int, ...]]]


class TensorMetadata(NamedTuple):
    addresses: list[int]
    layout: TensorLayout


class TensorList(list[Tensor]):
    """A list that remembers its survey. Make a new one for each step."""

    @cached_property
    def metadata(self) -> TensorMetadata:
        return _read_metadata(self)


def metadata_of(tensors: Sequence[Tensor]) -> TensorMetadata:
    return tensors.metadata if isinstance(tensors, TensorList) else _read_metadata(tensors)


def extents(tensors: Sequence[Tensor]) -> list[list[int]]:
    """A cheaper look: the addresses, and the lengths in bytes."""
    return _read(tensors, Tensor.data_ptr, _NBYTES)


def _read_metadata(tensors: Sequence[Tensor]) -> TensorMetadata:
    readers = (Tensor.get_device, _DTYPE, Tensor.numel)
    try:
        addresses, contiguous, *rest = _read(tensors, Tensor.data_ptr, Tensor.is_contiguous, *readers)
    except RuntimeError:
        # Sparse and lazy tensors have no address. An empty list differs from any layout seen before, so
        # a back end that needs addresses runs its checks, which refuse them by name.
        addresses, contiguous, rest = [], [], _read(tensors, *readers)
    strides = [] if all(contiguous) else [(t.shape, t.stride()) for t in tensors if not t.is_contiguous()]
    return TensorMetadata(addresses, TensorLayout(rest[0], rest[1], rest[2], contiguous, strides))


def _read(tensors: Sequence[Tensor], *readers: Callable[[Tensor], Any]) -> list[list[Any]]:
    flat = list(chain.from_iterable(zip(*(map(reader, tensors) for reader in readers), strict=True)))
    return [flat[place :: len(readers)] for place in range(len(readers))]
