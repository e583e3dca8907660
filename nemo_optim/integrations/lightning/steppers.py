"""Takes one step of any kind of optimizer for Lightning, through the interface to its gradients."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.optim import Optimizer

from nemo_optim.grads import grads_of
from nemo_optim.grads.sharded import ShardedGrads
from nemo_optim.optimizer_utils import layers_of, params_of
from nemo_optim.optimizers.base import ClippingOptimizer
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer

CLIP_SOURCE = "Lightning's gradient_clip_val"


def unwrap(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer


def find_ours(optimizer: Optimizer) -> ClippingOptimizer | None:
    """Find this package's optimizer, perhaps inside a wrapper such as that of NeMo's EMA callback."""
    return next((each for each in layers_of(optimizer) if isinstance(each, ClippingOptimizer)), None)


class _Skip(Exception):
    """Raised inside a closure to abort the optimizer's step."""


class Stepper:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self._ours = optimizer, find_ours(optimizer)
        self.with_masters: MixedPrecisionOptimizer | None = None
        """Wraps another library's optimizer if its weights are 16-bit. Callbacks never see it."""
        if self._ours is not None and set(params_of(self._ours)) != set(params_of(optimizer)):
            raise ValueError(
                f"{type(optimizer).__name__} steps more than the {type(self._ours).__name__} inside it. "
                "Return each optimizer from configure_optimizers, and use manual optimization"
            )
        if self._ours is None and any(
            p.dtype in (torch.float16, torch.bfloat16) for p in params_of(optimizer)
        ):
            if len(layers_of(optimizer)) > 1 or isinstance(optimizer, torch.optim.LBFGS):
                raise ValueError(
                    f"{type(optimizer).__name__} cannot be given the fp32 masters that 16-bit weights need. "
                    "Use a mixed precision, or put MixedPrecisionOptimizer around the innermost optimizer"
                )
            self._ours = self.with_masters = MixedPrecisionOptimizer(optimizer)
        self.grads = grads_of(self._ours or optimizer)
        if not hasattr(optimizer, "last_step"):
            optimizer.last_step = self.grads.last_step  # type: ignore[attr-defined]

    def step(self, evaluate: Callable[[], tuple[Any, bool]], **kwargs: Any) -> Any:
        """Call `evaluate`, which returns the closure's result and whether it made gradients, and step."""
        result = None

        def closure() -> Any:
            nonlocal result
            result, any_gradients = evaluate()
            if not any_gradients:
                self.grads.record_no_gradients()
            if not any_gradients or not self.grads.prepare():
                raise _Skip
            return result

        try:
            with suppress(_Skip):
                if self._ours is None:  # It gets the closure, as LBFGS calls that many times.
                    return self.optimizer.step(closure=closure, **kwargs)
                closure()
                if isinstance(self.grads, ShardedGrads):
                    self.grads.check_one_clip(CLIP_SOURCE)
                (self.with_masters or self.optimizer).step(**kwargs)
            if self._ours is not None and self.grads.sharded and self.optimizer is not self._ours:
                self._ours.zero_grad()  # a wrapper's zero_grad may clear only `.grad`
            return result
        finally:
            self.grads.reset_requests()
            self.optimizer.last_step = self.grads.last_step  # type: ignore[attr-defined]
