"""Schedules the reduction of full gradients into this rank's slices, during backward where possible.

A "round" reduces a list of buckets in an order that all ranks share, whether or not this rank has gradients
for them. Each backward pass outside `no_sync` runs a round over the early buckets. A final round runs when
the gradients are read: it takes the late buckets (see `Bucket.late`) and any that were held back.
"""

import gc
import math
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_optim.kernels.checks import TensorError, check_gradient
from nemo_optim.kernels.interface import is_capturing
from nemo_optim.parallel.backward import after_backward, is_listening, listen
from nemo_optim.parallel.buckets import Bucket, BucketLayout, keeps_full_gradient
from nemo_optim.parallel.gradients import gradients_of, plain_grad
from nemo_optim.parallel.model import group_size, is_expert, megatron_state
from nemo_optim.parallel.slices import GradientSlices, is_local

_overlapping: "WeakSet[GradientReducer]" = WeakSet()


class _Round:
    def __init__(self, buckets: list[Bucket], layout: BucketLayout, final: bool) -> None:
        self.buckets, self.queue = buckets, deque(buckets)
        self.final = final
        """Whether it also takes gradients that the caller may edit until the step, such as `main_grad`."""
        self.params = {param for bucket in buckets for param in bucket.params if param in layout}
        self.taken: set[Tensor] = set()
        self.arrived: set[Tensor] = set()
        self.repeats = False
        """Whether a gradient came twice. The second may have missed its bucket, on this rank or another."""
        self._awaited = {b: [p for p in b.params if p in self.params and p.requires_grad] for b in buckets}

    def next_is_ready(self) -> bool:
        awaited = self._awaited[self.queue[0]]
        while awaited and awaited[-1] in self.arrived:
            awaited.pop()
        return not awaited


class GradientReducer:
    def __init__(
        self,
        layout: BucketLayout,
        dtype: torch.dtype,
        average: bool,
        overlap: bool,
        before_reducing: Callable[[], None],
    ) -> None:
        self.layout, self._dtype, self._overlap = layout, dtype, overlap and _may_overlap(layout)
        if self._overlap:
            _overlapping.add(self)
        mean = 1 / group_size(layout.data.process_group) if average else 1.0
        # Dividing after the sum is free, as the kernels scale anyway. fp16 is divided first, or it overflows.
        before, self.factor = (mean, 1.0) if dtype == torch.float16 else (1.0, mean)
        self.slices = GradientSlices(layout, dtype, before)
        self.version = 0
        """Goes up whenever the slices change."""
        self._before_reducing = before_reducing
        self._order: list[Bucket] = []
        self._arrivals: dict[Tensor, int] | None = None
        """The order in which gradients arrived. Kept only until `_learn_order` has run."""
        self._syncing = self._greedy = True
        self.clear()

    def clear(self) -> None:
        self.slices.clear()
        self._round: _Round | None = None
        self._in_pass = self._interrupted = False
        self.contributed: set[Tensor] = set()
        """The parameters that have had a gradient on this rank."""
        self._reduced: set[Bucket] = set()
        """The buckets that have had no new gradients since their last reduction."""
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

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If this block raises, as on running out of memory, refuse every step until `clear`."""
        try:
            yield
        except BaseException:
            self._interrupted = True
            raise

    @property
    def order(self) -> list[Bucket]:
        """All buckets, in the order in which their gradients are complete."""
        if new := self.layout.buckets[len(self._order) :]:
            self._order += new
            self._reduced, self._arrivals = set(), {}
        return sorted(self._order, key=lambda bucket: bucket.late)

    @torch.no_grad()
    def arrived(self, param: Tensor) -> None:
        if not self._in_pass:
            self._begin_pass()
        if self._arrivals is not None:
            self._arrivals.setdefault(param, len(self._arrivals))
        with self.all_or_nothing():
            if self._greedy and param in self.layout:
                self._take_early(param)
            if (current := self._round) is not None and param in current.params:
                current.repeats |= param in current.arrived
                current.arrived.add(param)
                while current.queue and current.next_is_ready():
                    self._reduce_next(current)
                self._open_for(param, current)

    @torch.no_grad()
    def sync(self, early_only: bool = False) -> None:
        """Reduce all that is outstanding, or only what a backward pass would have. Collective."""
        self._prepare_sync()
        for late in (False,) if early_only else (False, True):
            buckets = self._buckets(late)
            reduced = (param for bucket in buckets if bucket in self._reduced for param in bucket.params)
            set_manually = any(param.grad is not None and param in self.layout for param in reduced)
            if set_manually and group_size(self.layout.data.process_group) > 1:
                # Checking with the other ranks would add a host synchronization to every step.
                warnings.warn(
                    "A .grad was set after its bucket had been reduced, so all are reduced again. Every rank "
                    "must set one, or this rank hangs. overlap_grad_sync=False avoids that.",
                    stacklevel=1,
                )
            if pending := [bucket for bucket in buckets if set_manually or bucket not in self._reduced]:
                self._finish(self._begin_round(pending, final=not early_only))
        if not early_only:
            self.slices.sum_over_replicas()

    def find_used(self) -> set[Tensor]:
        """Return the parameters of this rank's slices that have a gradient on any rank. Collective.

        One all-reduce carries a flag for each parameter. A rank reads the flags, and so waits for the device,
        only if it lacks a gradient in its own slices.
        """
        used, device = set(self.contributed), self.layout.device
        by_group = defaultdict(list)
        for bucket in self.layout.buckets:
            by_group[self.layout.data.all_ranks_of(bucket.sharding)].append(bucket)
        for group, buckets in by_group.items():
            if group_size(group) == 1:
                continue
            params = list(dict.fromkeys(param for bucket in buckets for param in bucket.params))
            own = (fragment.param for bucket in buckets for fragment in bucket.own)
            lacking = [param for param in own if param not in self.contributed and param in self.layout]
            if lacking and is_capturing(device):
                raise TensorError(lacking[0], "it has no gradient here, so this step cannot be captured")
            flags = torch.ones(len(params), dtype=torch.int32, device=device)
            for index, param in enumerate(params):
                if param not in self.contributed:
                    flags[index].zero_()
            dist.all_reduce(flags, group=group)
            if lacking:
                used.update(param for param, flag in zip(params, flags.tolist(), strict=True) if flag)
        return used - self.layout.retired

    def _prepare_sync(self) -> None:
        if self._interrupted:
            raise RuntimeError(
                "An error interrupted the reduction or the step, so only a part of these gradients is left. "
                "Call the optimizer's zero_grad() on every rank, and run the backward pass again"
            )
        self._end_pass()
        self.layout.place_trainable()
        self.layout.check_unchanged()
        params = [param for param in self.layout.params if param in self.layout]
        for param, grad in zip(params, gradients_of(params), strict=True):
            if grad is not None:
                check_gradient(param, grad)

    def _begin_pass(self) -> None:
        self.layout.place_trainable()
        early = self._buckets(late=False)
        self._in_pass, self._reduced = True, set()
        after_backward(self._end_pass)
        if early and self._overlap and self._syncing:
            self._round = self._begin_round(early, final=False)

    @torch.no_grad()
    def _end_pass(self) -> None:
        current, self._round, self._in_pass = self._round, None, False
        if current is not None:
            self._finish(current)

    def _buckets(self, late: bool) -> list[Bucket]:
        return [bucket for bucket in self.order if bucket.late == late]

    def _take_early(self, param: Tensor) -> None:
        if not keeps_full_gradient(param):
            with suppress(TensorError):  # it stays in `.grad`, where `sync` refuses it by name
                self._take_grad(param)

    def _take_final(self, param: Tensor) -> None:
        if (main := getattr(param, "main_grad", None)) is None:
            self._take_grad(param)
        else:
            param.grad = None
            self._stage(param, main.clone())
            main.zero_()  # or the next round would count it again

    def _take_grad(self, param: Tensor) -> None:
        if (grad := plain_grad(param)) is not None:
            check_gradient(param, grad)
            param.grad = None
            self._stage(param, grad.detach())

    def _stage(self, param: Tensor, grad: Tensor) -> None:
        flat = grad.reshape(-1)
        for bucket, fragment in self.layout.places[param]:
            if self._opens_at_once(bucket, param):
                self.slices.open(bucket)
            self.slices.add(bucket, fragment, flat)
        self.contributed.add(param)

    def _opens_at_once(self, bucket: Bucket, param: Tensor) -> bool:
        """Whether a gradient goes into its bucket's buffer now, however many other buckets are open."""
        reducing = self._round is not None or not self._in_pass
        if not reducing and torch.promote_types(bucket.dtype, self._dtype) != self._dtype:
            return False  # Later passes add to it, and its own dtype rounds less than the buffer's.
        if is_local(bucket) or self.slices.keeps(bucket, param):
            return True
        # A lone 16-bit gradient is half the size of an fp32 buffer, so it is kept, except in no_sync.
        return not reducing and (not self._syncing or bucket.dtype == self._dtype)

    def _open_for(self, param: Tensor, current: _Round) -> None:
        """Copy a new gradient into its bucket's buffer to free it, unless that opens a third bucket.

        One open bucket is the next to be reduced. The other is one that fills slowly, such as the biases'.
        """
        if not current.queue:
            return
        upcoming, already = current.queue[0], self.slices.open_buckets
        for bucket, _ in self.layout.places[param]:
            if self.slices.keeps(bucket, param) and (bucket is upcoming or already <= {upcoming}):
                self.slices.open(bucket)

    def _begin_round(self, buckets: list[Bucket], final: bool) -> _Round:
        self._before_reducing()
        return _Round(buckets, self.layout, final)

    def _reduce_next(self, current: _Round) -> None:
        bucket = current.queue.popleft()
        self.slices.open(bucket)
        for param in bucket.params:
            if param in current.params and param not in current.taken:
                current.taken.add(param)
                (self._take_final if current.final else self._take_early)(param)
        self.slices.reduce(bucket)
        self.version += 1

    def _finish(self, current: _Round) -> None:
        with self.all_or_nothing():
            while current.queue:
                self._reduce_next(current)
            self.slices.wait()
        # A parameter can be given an attribute or a `main_grad` after it was placed.
        if current.final or not (current.repeats or any(map(keeps_full_gradient, current.params))):
            self._reduced.update(current.buckets)
        if self._arrivals is not None and self._overlap and not is_capturing(self.layout.device):
            self._learn_order(self._arrivals)

    def _learn_order(self, arrivals: dict[Tensor, int]) -> None:
        """Sort the buckets by when the first rank's backward pass completed them, not by parameter group."""
        buckets, groups = self.layout.buckets, [self.layout.data.process_group]
        if (state := megatron_state()) and any(map(is_expert, self.layout.params)):
            groups.append(state.get_tensor_model_parallel_group())  # an expert's replicas may span it
        complete = [max(arrivals.get(param, math.inf) for param in bucket.params) for bucket in buckets]
        order = torch.tensor(sorted(range(len(buckets)), key=complete.__getitem__), device=self.layout.device)
        for group in groups:
            if group_size(group) > 1:
                dist.broadcast(order, group=group, group_src=0)
        self._order, self._arrivals = [buckets[index] for index in order.tolist()], None


def _may_overlap(layout: BucketLayout) -> bool:
    """Whether to reduce during backward. Two reducers may not, as their order could differ between ranks."""
    group = layout.data.process_group

    def has_other_reducer() -> bool:
        others = (other for other in _overlapping if other.layout.data.process_group is group)
        return any(is_listening(other.layout.params, other) for other in others)

    if group_size(group) == 1:
        return True
    if has_other_reducer():
        gc.collect()  # the other optimizer may be garbage by now
    if not layout.data.all_reduce_max([has_other_reducer()], layout.device)[0]:
        return True
    warnings.warn(
        "Another DistributedFusedAdam or DistributedMuon reduces over these ranks during backward, so this "
        "one holds full gradients until its step, as with overlap_grad_sync=False. Prefer one optimizer with "
        "two groups.",
        stacklevel=4,
    )
    return False
