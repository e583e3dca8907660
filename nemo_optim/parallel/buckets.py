"""Assigns every element of every parameter to a bucket, and to one rank's slice of that bucket."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nemo_optim.kernels.checks import TensorError, check_weight
from nemo_optim.parallel.balance import balance
from nemo_optim.parallel.data import DataParallelism, Sharding
from nemo_optim.parallel.gradients import is_sequence_parallel

ALIGNMENT = 8
"""Parameters and slices start at multiples of this many elements, which keeps 16-byte accesses possible."""

Listed = Callable[[], list[Tensor]]
"""Returns the parameters that are in the optimizer's groups now."""
Unsliced = Callable[[], dict[Tensor, int]]
"""Returns the parameters that one rank must own whole, each with the cost of its update."""


class Fragment(NamedTuple):
    """A range of one parameter's elements, in row-major order, within a bucket or within one slice of it."""

    param: Tensor
    offset: int
    """The index of its first element in the parameter."""
    start: int
    """The index of its first element in the bucket or slice."""
    size: int

    def of_param(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.size]

    def of_buffer(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.size]


@dataclass(eq=False)
class Bucket:
    """Parameters laid end to end and cut into one equal slice for each rank, or else one unsliced parameter.

    Only the fragments are stored, so nothing here grows with the number of ranks.
    """

    sharding: Sharding
    dtype: torch.dtype
    late: bool
    """Whether its gradients wait for the step, instead of being reduced during backward."""
    width: int
    """Elements in this rank's slice, with padding."""
    fragments: list[Fragment]
    """At most one for each parameter."""
    owner: int | None = None
    """The rank whose slice is all of an unsliced parameter. The other ranks' slices are then empty."""
    cost: int = 0
    """The work that it gives its owner."""

    @cached_property
    def size(self) -> int:
        return self.width * self.sharding.size if self.owner is None else self.fragments[0].size

    @cached_property
    def params(self) -> list[Tensor]:
        return [fragment.param for fragment in self.fragments]

    @cached_property
    def own(self) -> list[Fragment]:
        return self.fragments_of(self.sharding.rank)

    @cached_property
    def padding(self) -> list[slice]:
        ends = [fragment.start + fragment.size for fragment in self.fragments]
        starts = [*(fragment.start for fragment in self.fragments[1:]), self.size]
        return [slice(end, start) for end, start in zip(ends, starts, strict=True) if end < start]

    def split(self, own_slice: Tensor) -> list[Tensor]:
        """Return a view of this rank's slice for each of its fragments."""
        return [fragment.of_buffer(own_slice) for fragment in self.own]

    def fragments_of(self, rank: int) -> list[Fragment]:
        """Return the parts of the fragments that are in one rank's slice."""
        if self.owner is not None:
            return self.fragments if rank == self.owner else []
        low, high, found = rank * self.width, (rank + 1) * self.width, []
        for param, offset, start, size in self.fragments:
            first, end = max(start, low), min(start + size, high)
            if first < end:
                found.append(Fragment(param, offset + first - start, first - low, end - first))
        return found

    def first_rank_of(self, fragment: Fragment) -> int:
        """Return the rank in whose slice one of the bucket's fragments begins."""
        return fragment.start // self.width if self.owner is None else self.owner


def keeps_full_gradient(param: Tensor) -> bool:
    """Whether the caller may still work on this gradient between the last backward pass and the step."""
    return is_sequence_parallel(param) or is_tied(param) or getattr(param, "main_grad", None) is not None


def is_tied(param: Tensor) -> bool:
    return getattr(param, "shared", False) or getattr(param, "shared_embedding", False)


class BucketLayout:
    """Assigns parameters to buckets, and adds buckets as parameters are added or unfrozen.

    It uses nothing that may differ between ranks, so all ranks get the same layout.
    """

    def __init__(
        self,
        data: DataParallelism,
        capacity: int,
        device: torch.device,
        listed: Listed,
        unsliced: Unsliced,
        block: int,
    ) -> None:
        self._unsliced = unsliced
        self.alignment = math.lcm(ALIGNMENT, block)
        """No slice cuts a block of quantized state, so that state is the same at any number of ranks."""
        self.data, self.capacity, self.device, self.listed = data, capacity, device, listed
        self.params: list[Tensor] = []
        """The parameters that `adopt_new_params` has seen, whether or not they are in a bucket yet."""
        self.retired: set[Tensor] = set()
        """The parameters that are in a bucket but have left the optimizer. Their slices are unused."""
        self.buckets: list[Bucket] = []
        self.history: list[list[Tensor]] = []
        """The parameters of each call to `place`. Repeating the calls rebuilds the layout."""
        self.places: dict[Tensor, list[tuple[Bucket, Fragment]]] = {}
        """Each parameter's fragments, with their buckets."""
        self._placed: dict[Tensor, tuple[torch.Size, torch.dtype]] = {}

    def __contains__(self, param: Tensor) -> bool:
        return param in self._placed and param not in self.retired

    def copy(self) -> "BucketLayout":
        clone = BucketLayout(
            self.data, self.capacity, self.device, self.listed, self._unsliced, self.alignment
        )
        clone.params, clone.buckets, clone.history = list(self.params), list(self.buckets), list(self.history)
        clone.places, clone._placed = dict(self.places), dict(self._placed)
        return clone

    def adopt_new_params(self) -> bool:
        """Pick up new parameters from the optimizer, and broadcast their weights from rank 0. Collective.

        A lazy parameter, or one on the meta device, is adopted once it has storage. Returns whether any were.
        """
        listed, known = self.listed(), set(self.params)
        if new := [p for p in listed if p not in known and not is_lazy(p) and not p.is_meta]:
            costs = self._unsliced()
            signature = [
                (tuple(p.shape), p.dtype, p.requires_grad, keeps_full_gradient(p), costs.get(p)) for p in new
            ]
            self.data.check_same_on_all_ranks(signature, new[0].device)
            self.data.broadcast(new)
        self._keep(listed, known.union(new))
        return bool(new)

    def _keep(self, listed: list[Tensor], adopted: set[Tensor]) -> None:
        self.params = [param for param in listed if param in adopted]
        self.retired = self._placed.keys() - set(self.params)

    def place_trainable(self) -> None:
        """Put every trainable parameter in a bucket. Later layers come first, as their gradients do."""
        self._keep(self.listed(), set(self.params))
        self.place(
            [param for param in reversed(self.params) if param.requires_grad or param.grad is not None]
        )

    def place(self, params: list[Tensor]) -> None:
        """Put the parameters that are in no bucket yet into new buckets."""
        new = [param for param in dict.fromkeys(params) if param not in self._placed and param.numel()]
        if not new:
            return
        device, kinds = self.device if self._placed else new[0].device, defaultdict(list)
        self.data.check_device(device)
        costs = self._unsliced()
        for param in new:
            check_weight(param)
            if param.device != device:
                raise TensorError(
                    param, f"it is on {param.device} but others are on {device}. Use one device"
                )
            if param in costs:
                continue
            # A collective's rounding depends on position, so each copy of a tied weight gets its own buckets.
            apart = id(param) if is_tied(param) else None
            kinds[self.data.sharding(param), param.dtype, keeps_full_gradient(param), apart].append(param)
        for (sharding, dtype, late, _), members in kinds.items():
            for width, fragments in _cut(members, sharding.size, self.capacity, self.alignment):
                self._add(Bucket(sharding, dtype, late, width, fragments))
        self._place_unsliced({param: costs[param] for param in new if param in costs})
        self.device = device
        self.history.append(new)
        self._placed.update((param, (param.shape, param.dtype)) for param in new)

    def _place_unsliced(self, costs: dict[Tensor, int]) -> None:
        """Give each parameter a bucket of its own, and an owner.

        Equal slices would have to be padded to the largest parameter on every rank, whether it owns one or
        not. This way the buffers and the number of collectives are the same at any number of ranks.
        """
        by_sharding: dict[Sharding, dict[Tensor, int]] = defaultdict(dict)
        for param, cost in costs.items():
            by_sharding[self.data.sharding(param)][param] = cost
        for sharding, members in by_sharding.items():
            loads = [0] * sharding.size
            for bucket in self.buckets:
                if bucket.owner is not None and bucket.sharding == sharding:
                    loads[bucket.owner] += bucket.cost
            owners = balance(members, loads)
            for param, cost in members.items():
                whole, owner = Fragment(param, 0, 0, param.numel()), owners[param]
                width = whole.size if owner == sharding.rank else 0
                self._add(
                    Bucket(sharding, param.dtype, keeps_full_gradient(param), width, [whole], owner, cost)
                )

    def _add(self, bucket: Bucket) -> None:
        self.buckets.append(bucket)
        for fragment in bucket.fragments:
            self.places.setdefault(fragment.param, []).append((bucket, fragment))

    def check_unchanged(self) -> None:
        for param, (shape, dtype) in self._placed.items():
            if param in self and (param.shape, param.dtype, param.device) != (shape, dtype, self.device):
                raise TensorError(
                    param,
                    f"it was {dtype} of shape {tuple(shape)} on {self.device} when its state was laid out. "
                    "Save the state dict, and load it into a new optimizer",
                )


def _cut(
    params: list[Tensor], ranks: int, capacity: int, alignment: int
) -> Iterator[tuple[int, list[Fragment]]]:
    """Lay parameters end to end, and cut them into buckets. Every bucket but the last is full.

    Saved shards depend on this layout, so it must stay the same in every release.
    """
    left = sum(_round_up(param.numel(), alignment) for param in params)
    index = offset = 0
    while left > 0:
        width = min(
            max(capacity // ranks // alignment, 1) * alignment, _round_up(-(-left // ranks), alignment)
        )
        fragments, start = [], 0
        while start < width * ranks and index < len(params):
            size = min(params[index].numel() - offset, width * ranks - start)
            fragments.append(Fragment(params[index], offset, start, size))
            start, offset = start + _round_up(size, alignment), offset + size
            if offset == params[index].numel():
                index, offset = index + 1, 0
        left -= width * ranks
        yield width, fragments


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
