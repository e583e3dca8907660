"""Reads the metadata of many tensors quickly: addresses, devices, dtypes, sizes and strides.

With ten thousand small tensors, most of a step's time goes into cache misses on their Python objects. So each
tensor is read once per step, and the result is shared.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTYPE, _NBYTES = attrgetter("dtype"), attrgetter("nbytes")
_FEW = 256
"""This many tensors stay in the cache, so it is cheaper to walk them once for each attribute."""


class TensorLayout(NamedTuple):
    """Everything that a kernel assumes about some tensors, except for their addresses."""

    devices: list[int]
    dtypes: list[torch.dtype]
    sizes: list[int]
    contiguous: list[bool]
    noncontiguous_strides: list[tuple[torch.Size, tuple[int, ...]]]


class TensorMetadata(NamedTuple):
    addresses: list[int]
    layout: TensorLayout


class TensorList(list[Tensor]):
    """A list of tensors that caches their metadata. Make a new one for each step."""

    metadata: TensorMetadata | None = None


def metadata_of(tensors: Sequence[Tensor]) -> TensorMetadata:
    if not isinstance(tensors, TensorList):
        return _read_metadata(tensors)
    if tensors.metadata is None:
        tensors.metadata = _read_metadata(tensors)
    return tensors.metadata


def extents(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Return only the addresses and the sizes in bytes, which is cheaper than all the metadata."""
    return _read(tensors, Tensor.data_ptr, _NBYTES)


def _read_metadata(tensors: Sequence[Tensor]) -> TensorMetadata:
    readers = (Tensor.get_device, _DTYPE, Tensor.numel)
    try:
        addresses, contiguous, *rest = _read(tensors, Tensor.data_ptr, Tensor.is_contiguous, *readers)
    except RuntimeError:
        # Sparse and lazy tensors have no address. An empty list differs from any layout seen before, so
        # a backend that needs addresses runs its checks, which refuse them by name.
        addresses, contiguous, rest = [], [], _read(tensors, *readers)
    strides = [] if all(contiguous) else [(t.shape, t.stride()) for t in tensors if not t.is_contiguous()]
    return TensorMetadata(addresses, TensorLayout(rest[0], rest[1], rest[2], contiguous, strides))


def _read(tensors: Sequence[Tensor], *readers: Callable[[Tensor], Any]) -> list[list[Any]]:
    if len(tensors) <= _FEW:
        return [list(map(reader, tensors)) for reader in readers]
    flat = list(chain.from_iterable(zip(*(map(reader, tensors) for reader in readers), strict=True)))
    return [flat[place :: len(readers)] for place in range(len(readers))]
