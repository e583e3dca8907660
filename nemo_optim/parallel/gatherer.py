"""All-gathers the updated slices into the model's weights, right away or overlapped with the next forward."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from nemo_optim.kernels.interface import is_capturing
from nemo_optim.parallel.buckets import Bucket
from nemo_optim.parallel.collectives import Finish, start_gather
from nemo_optim.torch_internals import (
    GRAD_HOOKS_ATTRIBUTE,
    disable_dynamo,
    tree_leaves,
    without_subclass_overrides,
)

_GRAD_ATTRIBUTES = [Tensor.grad, Tensor.requires_grad, GRAD_HOOKS_ATTRIBUTE]
"""Attributes that `zero_grad` touches. They need not wait for the weight."""
_DOUBLE_BUFFERED = 2
"""Gathers in flight without overlap, so that one is sent while the other is unpacked."""


class FlatWeights(dict[Tensor, Tensor]):
    """Maps each parameter to its flat weight for one step: a view, or a copy if it is not contiguous."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__((param, param.detach().contiguous().view(-1)) for param in params)
        self._copied = {param for param in params if not param.is_contiguous()}

    def write_back(self, param: Tensor) -> None:
        if param in self._copied:
            param.detach().copy_(self[param].view(param.shape))


class WeightGatherer:
    """Gathers the buckets in the order of the forward pass, and copies each into its weights.

    Weights never move into a shared buffer, so saving one layer saves only that layer.

    With overlap, each parameter temporarily gets a subclass that makes any use of it wait for its gather.
    Compiled extensions bypass the subclass, so a module also waits for its parameters before it runs.

    Args:
        lookahead: How many gathers an overlap keeps running. Each use of a weight then starts later ones, so
            it is collective. None starts them all at once, and a rank may then read its weights alone.
    """

    def __init__(self, lookahead: int | None) -> None:
        self._lookahead = lookahead
        self._weights = FlatWeights([])
        self._queue: deque[Bucket] = deque()
        self._running: deque[Finish] = deque()
        self._finished = 0
        self._awaited: dict[Tensor, int] = {}
        """How many buckets must have finished before each parameter is complete."""
        self._guards: dict[type, type] = {}
        self._stream: torch.cuda.Stream | None = None
        self._unhook: Callable[[], object] = tuple

    def start(self, buckets: list[Bucket], weights: FlatWeights, device: torch.device, overlap: bool) -> None:
        torch.autograd.graph.increment_version(list(weights))
        buckets = [bucket for bucket in buckets if bucket.sharding.size > 1]
        self._weights, self._queue, self._finished = weights, deque(buckets), 0
        if not overlap or is_capturing(device):
            self._finish_first(len(buckets), _DOUBLE_BUFFERED)
        else:
            self._awaited = {p: count for count, bucket in enumerate(buckets, 1) for p in bucket.params}
            if self._lookahead is None and device.type == "cuda":
                self._start_on_side_stream(device)
            self._keep_running(self._lookahead or len(buckets))
        for param in weights:
            if param in self._awaited:
                param.__class__ = self._guard(type(param))
            else:
                weights.write_back(param)
        if self._awaited:
            handle = register_module_forward_pre_hook(partial(_before_forward, weakref.ref(self)))
            self._unhook = weakref.finalize(self, handle.remove)
        else:
            self._weights = FlatWeights([])

    def start_remaining(self) -> None:
        """Start all queued gathers. Call it before another collective, as some ranks may be behind."""
        self._keep_running(len(self._running) + len(self._queue))

    def finish(self) -> None:
        for param in list(self._awaited):
            self.wait_for(param)

    def _keep_running(self, count: int) -> None:
        while self._queue and len(self._running) < count:
            self._running.append(start_gather(self._queue.popleft(), self._weights))

    def _finish_first(self, count: int, lookahead: int) -> None:
        self._keep_running(lookahead)
        while self._finished < count:
            self._running.popleft()()
            self._finished += 1
            self._keep_running(lookahead)

    def _start_on_side_stream(self, device: torch.device) -> None:
        """Start every gather on a side stream. It unpacks each bucket in turn, so it needs one buffer."""
        self._stream = self._stream or torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            while self._queue:
                start_gather(self._queue.popleft(), self._weights)()
                self._running.append(partial(_wait_on, device, self._stream.record_event()))

    def wait_for(self, param: Tensor) -> None:
        if type(param) in self._guards.values():
            param.__class__ = type(param).__mro__[1]
        if param not in self._awaited:  # it has arrived, or is a copy of a guarded parameter
            return
        self._finish_first(self._awaited.pop(param), self._lookahead or 0)
        self._weights.write_back(param)
        if not self._awaited:
            self._weights = FlatWeights([])
            self._unhook()

    def _guard(self, base: type) -> type:
        @disable_dynamo
        def intercept(
            cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(getattr(func, "__self__", None) is attribute for attribute in _GRAD_ATTRIBUTES):
                with without_subclass_overrides():
                    return func(*args)
            guarded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            for param in guarded or list(self._awaited):  # if none is found, it is nested: wait for all
                self.wait_for(param)  # type: ignore[arg-type]
            return func(*args, **kwargs or {})

        if base not in self._guards:
            self._guards[base] = type(base.__name__, (base,), {"__torch_function__": classmethod(intercept)})
        return self._guards[base]


@disable_dynamo
def _before_forward(reference: "weakref.ref[WeightGatherer]", module: torch.nn.Module, _: object) -> None:
    if (gatherer := reference()) is not None:
        for param in module.parameters(recurse=isinstance(module, torch.jit.ScriptModule)):
            gatherer.wait_for(param)


def _wait_on(device: torch.device, event: Any) -> None:
    torch.cuda.current_stream(device).wait_event(event)
