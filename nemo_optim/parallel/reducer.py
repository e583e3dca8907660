"""Turns whole gradients into this rank's slices of their sum, during backward where it can.

Buckets are reduced in rounds. A round takes every bucket of a lane, in an order that all ranks share, whether
or not this rank has gradients for it. The early lane has a round in each backward pass. The late lane, and
whatever was held back, has one when the gradients are asked for.
"""

import gc
import math
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_optim.kernels.checks import TensorError, check_gradient
from nemo_optim.kernels.interface import is_capturing
from nemo_optim.kernels.pages import with_huge_pages
from nemo_optim.parallel.backward import after_backward, is_listening, listen
from nemo_optim.parallel.buckets import Bucket, BucketLayout, keeps_whole_gradient
from nemo_optim.parallel.collectives import Contribution, Finish, Scratch, start_reduce
from nemo_optim.parallel.gradients import gradients_of, plain_grad
from nemo_optim.parallel.model import group_size, is_expert, megatron_state

_EARLY, _LATE = False, True
_IN_FLIGHT = 2
_overlapping: "WeakSet[GradientReducer]" = WeakSet()


class _Round:
    def __init__(self, buckets: list[Bucket], in_backward: bool) -> None:
        self.in_backward = in_backward
        self.queue = deque(buckets)
        self.flight: deque[Finish] = deque()
        self.uses = Counter(param for bucket in buckets for param in bucket.params)
        """How many buckets have yet to read each parameter's gradient."""
        self.grads: dict[Tensor, Tensor | None] = {}
        """Flat, and settled when the first of those buckets starts."""
        self.arrived: set[Tensor] = set()
        self.repeats = False
        """Whether a gradient came twice. The second may have missed its bucket, on this rank or another."""
        self._awaited = {bucket: [p for p in bucket.params if p.requires_grad] for bucket in buckets}

    def next_is_ready(self) -> bool:
        awaited = self._awaited[self.queue[0]]
        while awaited and awaited[-1] in self.arrived:
            awaited.pop()
        return not awaited


class GradientReducer:
    def __init__(self, layout: BucketLayout, dtype: torch.dtype, average: bool, overlap: bool) -> None:
        self.layout, self._dtype, self._overlap = layout, dtype, overlap and _may_overlap(layout)
        if self._overlap:
            _overlapping.add(self)
        mean = 1 / group_size(layout.data.everyone) if average else 1.0
        # Dividing afterwards is free, as the kernels scale anyway. Only fp16 lacks the range for the sum.
        self._before, self.factor = (mean, 1.0) if dtype == torch.float16 else (1.0, mean)
        self.version = 0
        """Goes up whenever the slices change."""
        self._slices: dict[Bucket, Tensor] = {}
        """Each ends in one number a segment, which is above zero if any rank had that gradient."""
        self._scratch = Scratch()
        self._order: list[Bucket] = []
        self._arrivals: dict[Tensor, int] | None = None
        """Kept only until the order is learnt."""
        self._syncing = self._greedy = True
        self._round: _Round | None = None
        self.clear()

    def clear(self) -> None:
        while self._round is not None and self._round.flight:  # left by a backward pass that raised
            self._round.flight.popleft()()
        self._round, self._in_pass = None, False
        self._held: dict[Tensor, Tensor] = {}
        self._contributed: set[Tensor] = set()
        self._filled: set[Bucket] = set()
        self._owed = {_EARLY, _LATE}
        self.version += 1

    def listen(self) -> bool:
        return listen(self.layout.params, self)

    @contextmanager
    def paused(self, greedy: bool) -> Iterator[None]:
        before = self._syncing, self._greedy
        self._syncing, self._greedy = False, greedy
        try:
            yield
        finally:
            self._syncing, self._greedy = before

    @property
    def order(self) -> list[Bucket]:
        """All buckets, in the order in which their gradients are complete."""
        self._take_in_new_buckets()
        return sorted(self._order, key=lambda bucket: bucket.late)

    def slice_of(self, bucket: Bucket) -> Tensor:
        if bucket not in self._slices:
            fresh = torch.empty(bucket.width + bucket.slots, dtype=self._dtype, device=self.layout.device)
            self._slices[bucket] = with_huge_pages(fresh).zero_()
        return self._slices[bucket]

    def used(self, bucket: Bucket) -> list[bool]:
        """Which of this rank's segments have a gradient. Asks the device only if this rank lacked one."""
        missing = [segment.param for segment in bucket.own if segment.param not in self._contributed]
        if not missing:
            return [True] * len(bucket.own)
        if is_capturing(self.layout.device):
            raise TensorError(missing[0], "it has no gradient here, so this step cannot be captured")
        return [flag > 0 for flag in self.slice_of(bucket)[bucket.width :][: len(bucket.own)].tolist()]

    @torch.no_grad()
    def arrived(self, param: Tensor) -> None:
        if not self._in_pass:
            self._begin_pass()
        if self._arrivals is not None:
            self._arrivals.setdefault(param, len(self._arrivals))
        if self._greedy and param in self.layout:
            self._hold_early(param)
        if (current := self._round) is not None:
            current.repeats |= param in current.arrived and param in current.uses
            current.arrived.add(param)
            while current.queue and current.next_is_ready():
                self._start_next(current)

    @torch.no_grad()
    def sync(self) -> None:
        """Reduce all that is outstanding. Every rank calls this at the same point."""
        self._end_pass()
        self.layout.place_trainable()
        self.layout.check_unchanged()
        params = [param for param in self.layout.params if param in self.layout]
        for param, grad in zip(params, gradients_of(params), strict=True):
            if grad is not None:
                check_gradient(param, grad)
        for lane in (_EARLY, _LATE):
            buckets = self._lane(lane)
            by_hand = lane not in self._owed and any(p.grad is not None for b in buckets for p in b.params)
            if by_hand and group_size(self.layout.data.everyone) > 1:
                # Asking the others would make every step wait for the device.
                warnings.warn(
                    "A .grad was set after its bucket had been reduced, so all are reduced again. Every rank "
                    "must set one, or this rank waits in vain. overlap_grad_sync=False avoids that.",
                    stacklevel=1,
                )
            if by_hand or lane in self._owed:
                self._finish(_Round(buckets, in_backward=False))
        self._owed.clear()

    def _begin_pass(self) -> None:
        self.layout.place_trainable()
        self._take_in_new_buckets()
        self._in_pass, self._owed = True, {_EARLY, _LATE}
        after_backward(self._end_pass)
        if self._overlap and self._syncing:
            self._round = _Round(self._lane(_EARLY), in_backward=True)

    @torch.no_grad()
    def _end_pass(self) -> None:
        current, self._round, self._in_pass = self._round, None, False
        if current is not None:
            self._finish(current)
            # A parameter can be given a mark or a `main_grad` after it was placed.
            if not current.repeats and not any(map(keeps_whole_gradient, current.uses)):
                self._owed.discard(_EARLY)

    def _lane(self, late: bool) -> list[Bucket]:
        return [bucket for bucket in self.order if bucket.late == late]

    def _take_in_new_buckets(self) -> None:
        if new := self.layout.buckets[len(self._order) :]:
            self._order += new
            self._owed, self._arrivals = {_EARLY, _LATE}, {}

    def _hold_early(self, param: Tensor) -> None:
        if not keeps_whole_gradient(param):
            with suppress(TensorError):  # it stays in `.grad`, where `sync` refuses it by name
                self._hold(param)

    def _hold(self, param: Tensor) -> None:
        """Move a gradient out of `.grad`."""
        if (grad := plain_grad(param)) is None:
            return
        check_gradient(param, grad)
        if (held := self._held.get(param)) is not None:
            grad = held.to(torch.promote_types(held.dtype, self._dtype)).add_(grad)
        self._held[param], param.grad = grad.detach(), None

    def _settle(self, param: Tensor, in_backward: bool) -> Tensor | None:
        if in_backward:
            self._hold_early(param)
        elif (main := getattr(param, "main_grad", None)) is not None:
            held, param.grad = self._held.get(param), None
            self._held[param] = main.clone() if held is None else main + held
            main.zero_()  # or the next round would count it again
        else:
            self._hold(param)
        grad = self._held.pop(param, None)
        return None if grad is None else grad.reshape(-1)

    def _start_next(self, current: _Round) -> None:
        bucket = current.queue.popleft()
        if len(current.flight) == _IN_FLIGHT:
            current.flight.popleft()()
        for param in bucket.params:
            if param not in current.grads:
                current.grads[param] = self._settle(param, current.in_backward)
                if current.grads[param] is not None:
                    self._contributed.add(param)
        ours, add = Contribution(bucket, current.grads, self._before), bucket in self._filled
        current.flight.append(start_reduce(ours, self.slice_of(bucket), add, self._scratch))
        self._filled.add(bucket)
        self.version += 1
        for param in bucket.params:
            current.uses[param] -= 1
            if not current.uses[param]:
                del current.grads[param]

    def _finish(self, current: _Round) -> None:
        while current.queue:
            self._start_next(current)
        while current.flight:
            current.flight.popleft()()
        if self._arrivals is not None and self._overlap and not is_capturing(self.layout.device):
            self._learn_order(self._arrivals)

    def _learn_order(self, arrivals: dict[Tensor, int]) -> None:
        """Follow the first rank's backward pass. Parameter groups do not list parameters in that order."""
        buckets, groups = self.layout.buckets, [self.layout.data.everyone]
        if (state := megatron_state()) and any(map(is_expert, self.layout.params)):
            groups.append(state.get_tensor_model_parallel_group())  # an expert's replicas may lie across it
        complete = [max(arrivals.get(param, math.inf) for param in bucket.params) for bucket in buckets]
        order = torch.tensor(sorted(range(len(buckets)), key=complete.__getitem__), device=self.layout.device)
        for group in groups:
            if group_size(group) > 1:
                dist.broadcast(order, group=group, group_src=0)
        self._order, self._arrivals = [buckets[index] for index in order.tolist()], None


def _may_overlap(layout: BucketLayout) -> bool:
    """Two reducers in one backward pass could start their buckets in another order on each rank."""
    group = layout.data.everyone

    def has_rival() -> bool:
        return any(r.layout.data.everyone is group and is_listening(r.layout.params, r) for r in _overlapping)

    if group_size(group) == 1:
        return True
    if has_rival():
        gc.collect()  # it may only be waiting for this
    if not layout.data.highest([has_rival()], layout.device)[0]:
        return True
    warnings.warn(
        "Another DistributedFusedAdam reduces over these ranks during backward, so this one holds whole "
        "gradients until its step, as with overlap_grad_sync=False. Prefer one optimizer with two groups.",
        stacklevel=4,
    )
    return False
