"""Where each element of each parameter lies: in which bucket, and in which rank's slice of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_optim.kernels.checks import TensorError, check_weight
from nemo_optim.parallel.data import DataParallelism, Sharding
from nemo_optim.parallel.gradients import is_sequence_parallel

ALIGNMENT = 8
"""Parameters and slices start at multiples of this many elements, which keeps 16-byte accesses possible."""


class Segment(NamedTuple):
    """The part of one parameter, counted in row-major order, that lies in one slice."""

    param: Tensor
    offset: int
    """Of its first element, in the parameter."""
    start: int
    """Of its first element, in the slice."""
    size: int

    def of_param(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.size]

    def of_slice(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.size]


@dataclass(eq=False)
class Bucket:
    sharding: Sharding
    dtype: torch.dtype
    late: bool
    """Whether its gradients wait for the step, instead of being reduced during backward."""
    width: int
    """Elements in each slice, with padding."""
    slices: list[list[Segment]]

    @property
    def own(self) -> list[Segment]:
        return self.slices[self.sharding.rank]

    @cached_property
    def params(self) -> list[Tensor]:
        return list(dict.fromkeys(segment.param for segments in self.slices for segment in segments))

    @cached_property
    def slots(self) -> int:
        """Room for one number a segment, in any slice."""
        return _round_up(max(map(len, self.slices)), ALIGNMENT)


def keeps_whole_gradient(param: Tensor) -> bool:
    """Whether the caller may still work on this gradient between the last backward pass and the step."""
    return is_sequence_parallel(param) or _is_tied(param) or getattr(param, "main_grad", None) is not None


def _is_tied(param: Tensor) -> bool:
    return getattr(param, "shared", False) or getattr(param, "shared_embedding", False)


class BucketLayout:
    """Grows as parameters need places. It depends on nothing that may differ between ranks."""

    def __init__(self, data: DataParallelism, capacity: int, device: torch.device) -> None:
        self.data, self.capacity, self.device = data, capacity, device
        self.params: list[Tensor] = []
        """All of the optimizer's, with a place or not."""
        self.buckets: list[Bucket] = []
        self.history: list[list[Tensor]] = []
        """What each call placed. Repeating the calls repeats the layout."""
        self._placed: dict[Tensor, tuple[torch.Size, torch.dtype]] = {}

    def __contains__(self, param: Tensor) -> bool:
        return param in self._placed

    def copy(self) -> "BucketLayout":
        twin = BucketLayout(self.data, self.capacity, self.device)
        twin.params, twin.buckets, twin.history = list(self.params), list(self.buckets), list(self.history)
        twin._placed = dict(self._placed)
        return twin

    def place_trainable(self) -> None:
        """Later layers come first, as their gradients do."""
        self.place(
            [param for param in reversed(self.params) if param.requires_grad or param.grad is not None]
        )

    def place(self, params: list[Tensor]) -> None:
        """Give new buckets to those that have none."""
        new = [param for param in dict.fromkeys(params) if param not in self._placed and param.numel()]
        if not new:
            return
        device, kinds = self.device if self._placed else new[0].device, defaultdict(list)
        for param in new:
            check_weight(param)
            if param.device != device:
                raise TensorError(
                    param, f"it is on {param.device} but others are on {device}. Use one device"
                )
            # Rounding in a collective depends on the position, so the copies of a tied weight are cut alike.
            apart = id(param) if _is_tied(param) else None
            kinds[self.data.sharding(param), param.dtype, keeps_whole_gradient(param), apart].append(param)
        for (sharding, dtype, late, _), members in kinds.items():
            for width, slices in _cut(members, sharding.size, self.capacity):
                self.buckets.append(Bucket(sharding, dtype, late, width, slices))
        self.device = device
        self.history.append(new)
        self._placed.update((param, (param.shape, param.dtype)) for param in new)

    def check_unchanged(self) -> None:
        for param, (shape, dtype) in self._placed.items():
            if (param.shape, param.dtype, param.device) != (shape, dtype, self.device):
                raise TensorError(
                    param,
                    f"it was {dtype} of shape {tuple(shape)} on {self.device} when its state was laid out. "
                    "Save the state dict, and load it into a new optimizer",
                )


def _cut(params: list[Tensor], ranks: int, capacity: int) -> Iterator[tuple[int, list[list[Segment]]]]:
    """Lay parameters end to end, and cut the line into buckets. Only the last is not full."""
    left = sum(_round_up(param.numel(), ALIGNMENT) for param in params)
    index = offset = 0
    while left > 0:
        width = min(
            max(capacity // ranks // ALIGNMENT, 1) * ALIGNMENT, _round_up(-(-left // ranks), ALIGNMENT)
        )
        slices: list[list[Segment]] = [[] for _ in range(ranks)]
        for segments in slices:
            start = 0
            while start < width and index < len(params):
                size = min(params[index].numel() - offset, width - start)
                segments.append(Segment(params[index], offset, start, size))
                start, offset = start + _round_up(size, ALIGNMENT), offset + size
                if offset == params[index].numel():
                    index, offset = index + 1, 0
        left -= width * ranks
        yield width, slices


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
