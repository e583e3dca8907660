"""One step of any kind of optimizer: unscaled once, clipped once, and skipped on overflow."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.integrations.clipping import agree_on_limit, limited
from nemo_optim.optimizers.base import ClippingOptimizer, LastStep, clip_factor
from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.scaling.alarm import Alarm
from nemo_optim.scaling.handshake import LossScale, reciprocal
from nemo_optim.scaling.window import params_of

_SOURCE = "Lightning's gradient_clip_val"
_PATIENCE = 10


def bare(optimizer: Any) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer


def find_ours(optimizer: Optimizer | None) -> ClippingOptimizer | None:
    """This package's optimizer, perhaps inside a wrapper such as that of NeMo's EMA callback."""
    while optimizer is not None and not isinstance(optimizer, ClippingOptimizer):
        optimizer = _inside(optimizer)
    return optimizer


def _inside(optimizer: Optimizer) -> Optimizer | None:
    return next((value for value in vars(optimizer).values() if isinstance(value, Optimizer)), None)


def stepper_for(optimizer: Optimizer) -> "Stepper":
    if (ours := find_ours(optimizer)) is not None:
        if set(params_of(ours)) != set(params_of(optimizer)):
            raise ValueError(
                f"{type(optimizer).__name__} steps more than the {type(ours).__name__} inside it. Return "
                "each optimizer from configure_optimizers, and use manual optimization"
            )
        return (Sharded if isinstance(ours, DistributedFusedAdam) else Fused)(optimizer, ours)
    if not any(param.dtype in (torch.float16, torch.bfloat16) for param in params_of(optimizer)):
        return InPlace(optimizer)
    if _inside(optimizer) is not None or isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"{type(optimizer).__name__} cannot be given the fp32 masters that 16-bit weights need. Use a "
            "mixed precision, or put MixedPrecisionOptimizer around the innermost optimizer"
        )
    return WithMasters(optimizer)


class Stepper:
    """`step` calls `evaluate`, which makes the gradients and then says whether there are any."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.scale: Tensor | None = None
        """What the gradients of the step under way are still multiplied by."""
        self._limit = self._bound = math.inf

    @property
    def device(self) -> torch.device:
        return next((param.device for param in params_of(self.optimizer)), torch.device("cpu"))

    def ask_for_clip(self, value: float, by_value: bool) -> None:
        """For the next step. The tightest request holds."""
        if by_value:
            self._bound = min(self._bound, value)
        else:
            self._limit = min(self._limit, value)

    def step(self, evaluate: Callable[[], tuple[Any, bool]], **kwargs: Any) -> Any:
        """Returns the closure's result, and leaves the outcome in the optimizer's `last_step`."""
        try:
            return self._step(evaluate, kwargs)
        finally:
            self.scale, self._limit, self._bound = None, math.inf, math.inf

    def unscale(self) -> None:
        """Make the gradients true for someone to look at, unless that would cost precision."""
        if self.scale is not None and all(grad.dtype != torch.float16 for grad in self._gradients()):
            self.multiply(reciprocal(self.scale))
            self.scale = None

    def multiply(self, factor: Tensor) -> None:
        with torch.no_grad():
            for grad in self._gradients():
                grad.mul_(factor.to(grad.device))

    def publish(self, norm: Tensor, skipped: Tensor | bool) -> None:
        outcome = LastStep(norm, torch.as_tensor(skipped, device=norm.device))
        self.optimizer.last_step = outcome  # type: ignore[attr-defined]

    def publish_nothing(self, skipped: bool) -> None:
        self.publish(torch.zeros((), dtype=torch.float32, device=self.device), skipped)

    def _step(self, evaluate: Callable[[], tuple[Any, bool]], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _gradients(self) -> list[Tensor]:
        raise NotImplementedError

    def _clamp(self, stored_per_true: Tensor | float) -> None:
        bound = torch.as_tensor(self._bound * stored_per_true, dtype=torch.float32)
        with torch.no_grad():
            for grad in self._gradients():
                grad.clamp_(-bound.to(grad.device), bound.to(grad.device))


class _Skip(Exception):
    """Leaves an optimizer's step from inside its closure."""


class InPlace(Stepper):
    """Another library's optimizer on wide weights. It gets the closure, as LBFGS calls that many times."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._alarm = Alarm()

    def _step(self, evaluate: Callable[[], tuple[Any, bool]], kwargs: dict[str, Any]) -> Any:
        result = None

        def closure() -> Any:
            nonlocal result
            result, any_gradients = evaluate()
            if not any_gradients:
                self.publish_nothing(skipped=True)
            if not any_gradients or not self._prepare():
                raise _Skip
            return result

        with suppress(_Skip):
            return self.optimizer.step(closure=closure, **kwargs)
        return result

    def _prepare(self) -> bool:
        scaled = self.scale is not None
        self.unscale()
        norm = torch.nn.utils.get_total_norm(self._gradients()).to(self.device, torch.float32)
        skipped = ~norm.isfinite()
        self.publish(norm, skipped)
        if not scaled:
            message = f"{_PATIENCE} steps in a row were skipped because the gradients were not finite."
            self._alarm.watch(skipped, _PATIENCE, message)
        if skipped:
            return False
        if self._bound < math.inf:
            self._clamp(1.0)
        if self._limit < math.inf:
            self.multiply(clip_factor(norm, self._limit))
        return True

    def _gradients(self) -> list[Tensor]:
        grads = []
        for param in params_of(self.optimizer):
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()
                grads.append(param.grad.values())
            elif param.grad is not None:
                grads.append(param.grad)
        return grads


class Fused(Stepper):
    """One of ours, which is told the scale and the limit, and does the rest."""

    def __init__(self, optimizer: Optimizer, ours: ClippingOptimizer) -> None:
        super().__init__(optimizer)
        self.ours: Any = ours
        self._outermost = optimizer

    def ask_for_clip(self, value: float, by_value: bool) -> None:
        if not by_value:
            agree_on_limit(self.ours, value, _SOURCE)
        elif self.ours.max_norm:
            raise ValueError(
                f"{_SOURCE} asks to clip each value at {value}, but the optimizer has "
                f"max_norm={self.ours.max_norm}, and gradients are clipped once. Choose one of them"
            )
        super().ask_for_clip(value, by_value)

    def publish(self, norm: Tensor, skipped: Tensor | bool) -> None:
        super().publish(norm, skipped)
        self.ours.last_step = self.optimizer.last_step  # type: ignore[attr-defined]

    def multiply(self, factor: Tensor) -> None:
        self.ours._multiply(factor)

    def _step(self, evaluate: Callable[[], tuple[Any, bool]], kwargs: dict[str, Any]) -> Any:
        result, any_gradients = evaluate()
        if not any_gradients:
            self.publish_nothing(skipped=True)
            return result
        norm = self._clip_values() if self._bound < math.inf else None
        # As torch's scaler passes them, which reaches through any wrapper. A clamp hides an overflow.
        self.ours.grad_scale = self.scale
        self.ours.found_inf = None if norm is None else (~norm.isfinite()).float()
        try:
            with limited(self.ours, self._norm_limit(), _SOURCE):
                self._outermost.step(**kwargs)
        finally:
            del self.ours.grad_scale, self.ours.found_inf
        self.publish(self.ours.last_step.grad_norm if norm is None else norm, self.ours.last_step.skipped)
        return result

    def _norm_limit(self) -> float:
        return self._limit

    def _inverse(self) -> Tensor:
        one = torch.ones((), dtype=torch.float32, device=self.device)
        return one if self.scale is None else reciprocal(self.scale)

    @torch.no_grad()
    def _clip_values(self) -> Tensor:
        """Returns the norm from before."""
        inverse = self._inverse()
        norm = self.ours._whole_norm(LossScale(inverse, None, False))
        self._clamp(1 / inverse)
        return norm

    def _gradients(self) -> list[Tensor]:
        return self.ours._gradients().grads


class WithMasters(Fused):
    """Another library's optimizer on 16-bit weights. The model and its callbacks never see the wrapper."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, MixedPrecisionOptimizer(optimizer))
        self._outermost = self.ours

    def load_after_lightning(self, state: dict[str, Any]) -> None:
        """Lightning is about to load this state itself, which rounds all of it to the weights' dtype."""

        def load_exactly(_: Optimizer) -> None:
            if waiting:
                self.ours.load_state_dict(waiting.pop())

        waiting = [state]
        self.optimizer.register_load_state_dict_post_hook(load_exactly)


class Sharded(Fused):
    """A `DistributedFusedAdam`, whose gradients are slices of a sum over the ranks."""

    def unscale(self) -> None:
        if self.scale is not None:
            self.ours.unscale_grads(inv_scale=reciprocal(self.scale))
            self.scale = None

    def _step(self, evaluate: Callable[[], tuple[Any, bool]], kwargs: dict[str, Any]) -> Any:
        result = super()._step(evaluate, kwargs)
        if self.optimizer is not self.ours:  # a wrapper's zero_grad may clear only `.grad`
            self.ours.zero_grad()
        return result

    def _norm_limit(self) -> float:
        own = self.ours._deferred.take_limit(self._inverse()) if self._limit < math.inf else None
        if own is not None and not math.isclose(float(own), self._limit, rel_tol=1e-6):
            raise ValueError(
                f"{_SOURCE} asks for a limit of {self._limit}, but the optimizer's clip_grad_norm asked for "
                f"{float(own):g}, and gradients are clipped once. Set the limit in one place"
            )
        return self._limit

    def _clip_values(self) -> Tensor:
        self.unscale()
        norm = self.ours.grad_norm()
        self._clamp(1 / self.ours._in_full(LossScale(self._inverse(), None, False)).inverse)
        self.ours._deferred.known_norm = None
        return norm

    def _gradients(self) -> list[Tensor]:
        self.ours.grad_sync()
        return self.ours._sharded.gradients()[1]
