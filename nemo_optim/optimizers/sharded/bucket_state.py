"""This rank's state for one bucket, on the device or on the host."""

import math

import torch
from torch import Tensor

from nemo_optim.kernels.cpu.huge_pages import with_huge_pages
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.formats import StateFormat, length_of, range_of
from nemo_optim.kernels.interface import Batch, StepDecision, Update
from nemo_optim.optimizers.base import StateShard
from nemo_optim.optimizers.masters import MASTER_KEYS, convert_master
from nemo_optim.optimizers.moments import MOMENTUM
from nemo_optim.parallel.buckets import Bucket, Fragment
from nemo_optim.parallel.gatherer import FlatWeights

INITIAL_VALUES = {"master": math.nan}
"""The initial values that are not zero. A master that is NaN is read from its weight instead."""


def views_of(fragment: Fragment, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a fragment's part of each flat tensor of a bucket's state."""
    return {key: flat[range_of(key, fragment.start, fragment.size)] for key, flat in state.items()}


class BucketState:
    """Holds this rank's slice of a bucket's state, as flat tensors whose addresses never change.

    A sliced bucket has Adam's moments. One with an owner is a matrix, and has Muon's momentum.
    """

    def __init__(self, bucket: Bucket, grads: Tensor, moments: StateFormat, master_key: str | None) -> None:
        self.bucket, self.master_key, self._device = bucket, master_key, grads.device
        self.grads = bucket.split(grads)
        self.steps = self._empty(len(bucket.fragments), torch.float32).zero_()
        """One step count for each parameter of the bucket. Only those of this rank's fragments advance."""
        rows = {param: row for row, param in enumerate(bucket.params)}
        self.own_steps = [self.steps[rows[fragment.param]] for fragment in bucket.own]
        self.own_rows = {fragment.param: row for row, fragment in enumerate(bucket.own)}
        self._format = moments
        dtypes = moments.dtypes() if bucket.owner is None else {MOMENTUM.name: torch.float32}
        dtypes |= {master_key: MASTER_KEYS[master_key]} if master_key else {}
        self._state = {name: self._blank(name, dtype) for name, dtype in dtypes.items()}
        self._views = [views_of(fragment, self._state) for fragment in bucket.own]
        self._other_form: dict[str, Tensor] = {}

    def tensors(self) -> dict[str, Tensor]:
        """Return the state as it would be saved."""
        own = {
            name: flat for name, flat in self._state.items() if not (self._other_form and name in MASTER_KEYS)
        }
        return own | self._other_form

    def shard_of(self, param: Tensor) -> StateShard:
        fragment = self.bucket.own[row := self.own_rows[param]]
        return StateShard(param, fragment.offset, self.own_steps[row], views_of(fragment, self.tensors()))

    def reset(self, master_form: str | None) -> dict[str, Tensor]:
        """Reset the state, and return the tensors to load into.

        If `master_form` is not ours, the master is loaded in that form and `adopt_masters` converts it. The
        conversion needs the weights, which may be loaded later.
        """
        self.steps.zero_()
        for name, flat in self._state.items():
            flat.fill_(INITIAL_VALUES.get(name, 0))
        self._other_form = {}
        if self.master_key and master_form not in (None, self.master_key):
            self._other_form[master_form] = self._blank(master_form, MASTER_KEYS[master_form])
        return self.tensors()

    def adopt_masters(self, weights: FlatWeights) -> None:
        for flat in self._other_form.values():
            assert self.master_key is not None
            for fragment, views in zip(self.bucket.own, self._views, strict=True):
                weight = fragment.of_param(weights[fragment.param])
                views[self.master_key].copy_(
                    convert_master(weight, fragment.of_buffer(flat), self.master_key)
                )
        self._other_form = {}

    def add_rows(self, batch: Batch, weights: FlatWeights, groups: dict[Tensor, int]) -> None:
        """Add the fragments of the parameters in `groups`, which gives each one's parameter group."""
        states = []
        for row, fragment in enumerate(self.bucket.own):
            if fragment.param in groups:
                states.append(self._views[row])
                weight, grad = self._operands(row, fragment.of_param(weights[fragment.param]))
                batch.weights.append(weight)
                batch.grads.append(grad)
                batch.masters.append(self._views[row][self.master_key] if self.master_key else weight)
                batch.steps.append(self.own_steps[row])
                batch.groups.append(groups[fragment.param])
                batch.offsets.append(fragment.offset)
        self._format.add_moments(batch, states)

    def _operands(self, row: int, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight, self.grads[row]

    def _blank(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._empty(length_of(name, self.bucket.width), dtype).fill_(INITIAL_VALUES.get(name, 0))

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return with_huge_pages(torch.empty(size, dtype=dtype, device=self._device))


class HostBucketState(BucketState):
    """Keeps the state in host memory. Each step fetches the gradients and weights, and returns the weights.

    The weights are copied too, since they hold half of a bf16 master, and the user may have edited them.
    """

    def __init__(
        self, bucket: Bucket, grads: Tensor, moments: StateFormat, master_key: str | None, backend: str
    ) -> None:
        super().__init__(bucket, grads, moments, master_key)
        self._kernels = Kernels("torch" if backend == "torch" else "auto")
        self._host_grads = bucket.split(self._empty(bucket.width, grads.dtype).zero_())
        self._host_weights = bucket.split(self._empty(bucket.width, bucket.dtype).zero_())

    def fetch(self, weights: FlatWeights, groups: dict[Tensor, int]) -> Update:
        """Start the copies to the host. Returns a function that steps them, and sends the weights back."""
        self.add_rows(batch := Batch.empty(), weights, groups)
        on_gpu = self._device.type == "cuda"
        arrival = torch.cuda.current_stream(self._device).record_event() if on_gpu else None

        def update(hyperparams: Tensor, decision: StepDecision) -> None:
            if arrival is not None:
                arrival.synchronize()
            self._kernels.update(batch, hyperparams, decision)
            for fragment, weight in zip(self.bucket.own, self._host_weights, strict=True):
                if fragment.param in groups:
                    fragment.of_param(weights[fragment.param]).copy_(weight, non_blocking=True)

        return update

    def _operands(self, row: int, weight: Tensor) -> tuple[Tensor, Tensor]:
        on_host = self._host_weights[row].copy_(weight, non_blocking=True)
        return on_host, self._host_grads[row].copy_(self.grads[row], non_blocking=True)

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        if self._device.type == "cuda":
            return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)
        return with_huge_pages(torch.empty(size, dtype=dtype, device="cpu"))
