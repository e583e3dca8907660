"""Finds each parameter's gradient, and all-reduces unsharded gradients across ranks before a step."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_optim.kernels.checks import TensorError, check_gradient
from nemo_optim.parallel.model import (
    check_group,
    default_data_group,
    expert_data_group,
    group_size,
    is_expert,
    megatron_state,
)
from nemo_optim.torch_internals import is_lazy_zero_or_negation

BUCKET_CAP_MB = 25


def gradients_of(params: Iterable[Tensor]) -> list[Tensor | None]:
    """Return each parameter's `main_grad` if it has one, as under Megatron's DDP, and else its `.grad`."""
    return [plain_grad(p) if (main := getattr(p, "main_grad", None)) is None else main for p in params]


def plain_grad(param: Tensor) -> Tensor | None:
    """Return `.grad`, first materializing it if autograd left it as a zero tensor or a lazy negation."""
    if (grad := param.grad) is not None and is_lazy_zero_or_negation(grad):
        grad = param.grad = torch.empty(grad.shape, dtype=grad.dtype, device=grad.device).copy_(grad)
    return grad


def attach_main_grad(param: Any, dtype: torch.dtype) -> None:
    """Give a parameter a `main_grad`, into which each of its gradients is moved as it arrives."""

    def move(param: Any) -> None:
        param.main_grad.add_(param.grad)
        param.grad = None

    param.main_grad = torch.zeros_like(param, dtype=dtype)
    param.register_post_accumulate_grad_hook(move)


def is_sequence_parallel(param: Tensor) -> bool:
    return getattr(param, "sequence_parallel", False) or getattr(param, "sequence_parallel_enabled", False)


def bucket_bytes(bucket_cap_mb: float) -> int:
    if not isinstance(bucket_cap_mb, Real) or not 0 < float(bucket_cap_mb) < math.inf:
        raise ValueError(f"bucket_cap_mb must be a finite number above 0, not {bucket_cap_mb!r}")
    return int(float(bucket_cap_mb) * 2**20)


def sum_sequence_parallel_grads(params: Iterable[Tensor], group: ProcessGroup | None = None) -> None:
    """Sum the partial gradients of parameters with `sequence_parallel` set, in fp32 and in one all-reduce.

    Call it once for each real step, after the last backward pass, with any optimizer.

    Args:
        params: All of this rank's parameters. Those without that attribute are left alone.
        group: The tensor-parallel ranks. By default megatron-core's.
    """
    check_group("group", group)
    sequence_parallel = [param for param in _trainable(params) if is_sequence_parallel(param)]
    if sequence_parallel and group is None:
        if (state := megatron_state()) is not None:
            group = state.get_tensor_model_parallel_group()
        elif group_size(default_data_group()) > 1:
            raise ValueError("Pass the tensor-parallel group, or initialize megatron-core's groups first")
    if sequence_parallel and group_size(group) > 1:
        _Reduction(sequence_parallel, group, 1.0).finish()


def reduce_data_parallel_grads(
    params: Iterable[Tensor], group: ProcessGroup | None = None, *, bucket_cap_mb: float = BUCKET_CAP_MB
) -> None:
    """Average gradients over the data-parallel ranks, in fp32 and in buckets.

    Call it once for each real step, unless the optimizer is a `DistributedFusedAdam` or the model is wrapped
    in DDP. A parameter that only some ranks used gets a gradient on all. One that none used keeps `None`.

    Args:
        params: The same parameters in the same order on every rank.
        group: The data-parallel ranks. By default megatron-core's if it is initialized, and else all ranks.
        bucket_cap_mb: The size of one all-reduce. A larger parameter gets its own.
    """
    BucketedAverage(params, group, bucket_cap_mb).finish()


class BucketedAverage:
    """The all-reduces that average one step's gradients, in the order of the parameters."""

    def __init__(self, params: Iterable[Tensor], group: ProcessGroup | None, bucket_cap_mb: float) -> None:
        check_group("group", group)
        capacity = bucket_bytes(bucket_cap_mb) // 4
        group, params = default_data_group() if group is None else group, list(params)
        # An expert gets tokens from every data-parallel rank, so its sum is divided by the same number.
        self._factor = 1 / group_size(group)
        by_group = defaultdict(list)
        for param in _trainable(params) if group_size(group) > 1 or any(map(is_expert, params)) else ():
            by_group[expert_data_group() if is_expert(param) else group].append(param)
        self._queue = deque(
            (bucket, among)
            for among, members in by_group.items()
            if max(group_size(among), group_size(group)) > 1
            for bucket in _fill_buckets(members, capacity)
        )
        self._in_flight: _Reduction | None = None

    def start_ready(self, complete: Container[Tensor]) -> None:
        """Start the next buckets, up to the first whose parameters are not all among these."""
        while self._queue and all(param in complete for param in reversed(self._queue[0][0])):
            self._start_next()

    def finish(self) -> None:
        while self._queue:
            self._start_next()
        self._replace_in_flight(None)

    def _start_next(self) -> None:
        self._replace_in_flight(_Reduction(*self._queue.popleft(), self._factor))

    def _replace_in_flight(self, reduction: "_Reduction | None") -> None:
        previous, self._in_flight = self._in_flight, reduction
        if previous is not None:
            previous.finish()


def _trainable(params: Iterable[Tensor]) -> list[Tensor]:
    chosen = [param for param in dict.fromkeys(params) if param.requires_grad]
    for param, grad in zip(chosen, gradients_of(chosen), strict=True):
        try:
            if grad is not None:
                check_gradient(param, grad)
        except TensorError as error:
            raise ValueError(f"Cannot reduce a parameter of shape {tuple(param.shape)}: {error}") from None
    return chosen


def _fill_buckets(params: list[Tensor], capacity: int) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    filled = 0
    for param in params:
        if bucket and filled + param.numel() > capacity:
            yield bucket
            bucket, filled = [], 0
        bucket.append(param)
        filled += param.numel()
    yield bucket


class _Reduction:
    """An all-reduce in flight. Its buffer ends in one flag per parameter: whether any rank had a gradient."""

    @torch.no_grad()
    def __init__(self, params: list[Tensor], group: ProcessGroup | None, factor: float) -> None:
        self._params, self._factor, self._grads = params, factor, gradients_of(params)
        sizes = [param.numel() for param in params]
        self._flat = params[0].new_empty(sum(sizes) + len(params), dtype=torch.float32)
        *parts, self._flags = self._flat.split([*sizes, len(params)])
        self._views = [part.view(param.shape) for part, param in zip(parts, params, strict=True)]
        self._flags.fill_(1)
        for index, (view, grad) in enumerate(zip(self._views, self._grads, strict=True)):
            if grad is None:
                view.zero_()
                self._flags[index].zero_()
            else:
                view.copy_(grad)
        self._work = dist.all_reduce(self._flat, group=group, async_op=True)

    @torch.no_grad()
    def finish(self) -> None:
        self._work.wait()
        missing = any(grad is None for grad in self._grads)
        used = self._flags.tolist() if missing else [1] * len(self._params)
        for param, grad, view, wanted in zip(self._params, self._grads, self._views, used, strict=True):
            if wanted:
                if grad is None:
                    grad = param.grad = torch.empty_like(param)
                torch.mul(view, self._factor, out=grad)
