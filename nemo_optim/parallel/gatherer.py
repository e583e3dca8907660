"""Brings every rank's updated slices into the model's weights, at once or as the model reaches for them."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

from nemo_optim.kernels.interface import is_capturing
from nemo_optim.parallel.buckets import Bucket
from nemo_optim.parallel.collectives import Finish, start_gather

_HARMLESS = [getattr(Tensor, name) for name in ("grad", "requires_grad", "_post_accumulate_grad_hooks")]
"""Attributes that `zero_grad` touches. They need not wait for the weight."""


class FlatWeights(dict[Tensor, Tensor]):
    """Each weight in row-major order, for one step: a view, or a copy if it is laid out another way."""

    def __init__(self, params: list[Tensor]) -> None:
        super().__init__((param, param.detach().contiguous().view(-1)) for param in params)

    def write_back(self, param: Tensor) -> None:
        if not param.is_contiguous():
            param.detach().copy_(self[param].view(param.shape))


class WeightGatherer:
    """Weights never move into a shared buffer, so saving one layer saves only that layer.

    An overlapped gather starts all its collectives at once, so that the order in which a rank reads its
    weights cannot matter. Until a weight is there, its parameter has a subclass that waits on any use.
    Compiled extensions pass that by, so a module also waits for its own parameters before it runs.
    """

    def __init__(self) -> None:
        self._weights = FlatWeights([])
        self._running: dict[Bucket, Finish] = {}
        self._awaited: dict[Tensor, list[Bucket]] = {}
        self._guards: dict[type, type] = {}
        self._stream: torch.cuda.Stream | None = None
        self._unhook: Callable[[], object] = tuple

    def start(self, buckets: list[Bucket], weights: FlatWeights, device: torch.device, overlap: bool) -> None:
        torch.autograd.graph.increment_version(list(weights))
        buckets = [bucket for bucket in buckets if bucket.sharding.size > 1]
        if not overlap or is_capturing(device):
            _gather_in_turn(buckets, weights)
        elif device.type == "cuda":
            self._start_on_side_stream(buckets, weights, device)
        else:
            self._running = {bucket: start_gather(bucket, weights) for bucket in buckets}
        awaited = defaultdict(list)
        for bucket in self._running:
            for param in bucket.params:
                awaited[param].append(bucket)
        self._awaited = dict(awaited)
        if awaited:
            handle = register_module_forward_pre_hook(partial(_before_forward, weakref.ref(self)))
            self._unhook = weakref.finalize(self, handle.remove)
        for param in weights:
            if param in awaited:
                self._weights = weights
                param.__class__ = self._guard(type(param))
            else:
                weights.write_back(param)

    def finish(self) -> None:
        for param in list(self._awaited):
            self._wait_for(param)

    def _start_on_side_stream(
        self, buckets: list[Bucket], weights: FlatWeights, device: torch.device
    ) -> None:
        """There each bucket is unpacked in turn, so only one is staged at a time."""
        self._stream = self._stream or torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream):
            for bucket in buckets:
                start_gather(bucket, weights)()
                self._running[bucket] = partial(_wait_on, device, self._stream.record_event())

    def _wait_for(self, param: Tensor) -> None:
        if type(param) in self._guards.values():
            param.__class__ = type(param).__mro__[1]
        if param not in self._awaited:  # it has arrived, or is a copy of a guarded parameter
            return
        for bucket in self._awaited.pop(param):
            if bucket in self._running:
                self._running.pop(bucket)()
        self._weights.write_back(param)
        if not self._awaited:
            self._weights = FlatWeights([])
            self._unhook()

    def _guard(self, base: type) -> type:
        @torch._disable_dynamo
        def intercept(
            cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(getattr(func, "__self__", None) is attribute for attribute in _HARMLESS):
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args)
            guarded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            for param in guarded or list(self._awaited):  # they may sit in a container that torch alone opens
                self._wait_for(param)  # type: ignore[arg-type]
            return func(*args, **kwargs or {})

        if base not in self._guards:
            self._guards[base] = type(base.__name__, (base,), {"__torch_function__": classmethod(intercept)})
        return self._guards[base]


@torch._disable_dynamo
def _before_forward(reference: "weakref.ref[WeightGatherer]", module: torch.nn.Module, _: object) -> None:
    if (gatherer := reference()) is not None:
        for param in module.parameters(recurse=isinstance(module, torch.jit.ScriptModule)):
            gatherer._wait_for(param)


def _gather_in_turn(buckets: list[Bucket], weights: FlatWeights) -> None:
    previous: Finish = tuple
    for bucket in buckets:
        current = start_gather(bucket, weights)
        previous()
        previous = current
    previous()


def _wait_on(device: torch.device, event: Any) -> None:
    torch.cuda.current_stream(device).wait_event(event)
