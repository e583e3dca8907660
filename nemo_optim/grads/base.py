"""Measures, unscales and clips an optimizer's gradients, wherever they are kept."""

import math
import threading
import weakref
from collections.abc import Collection
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.diagnostics import DeferredWarning, WarnOnce, naming_errors
from nemo_optim.kernels.interface import StepDecision, widest_float

_PATIENCE, _PATIENCE_WITH_SCALER = 10, 100
"""Skipped steps in a row before a warning. A scaler skips several while it finds a scale that works."""
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class LastStep(NamedTuple):
    """The outcome of the latest step, the same on every rank. Both fields are 0-dim device tensors."""

    grad_norm: Tensor
    """The L2 norm of the whole model's gradient: unscaled, and before clipping."""
    skipped: Tensor
    """Whether the gradient overflowed, so that nothing was changed."""


class LossScale(NamedTuple):
    """The loss scale and the overflow flag that a scaler passes to a step."""

    inv_scale: Tensor | None = None
    """The fp32 factor that unscales the gradients, or None if they are not scaled."""
    found_inf: Tensor | None = None
    """Above zero if the scaler has already seen an overflow."""


NO_SCALE = LossScale()


class GradList(NamedTuple):
    """The gradients that this rank holds, as parallel lists. A sharded parameter may appear several times."""

    params: list[Tensor]
    tensors: list[Tensor]
    groups: list[int]


class Grads:
    """The gradients of one optimizer. Scalers and trainers use this, not its private members.

    Some methods act at once: `norm`, `unscale`, `rescale`, `clamp` and `clear`. The others make requests,
    which the next step folds into the one factor that it multiplies the gradients by. A trainer makes its
    requests, calls the optimizer's `step` if `prepare` allows it, and ends with `reset_requests`.

    A subclass says where the gradients are, with `collect`, and how to measure them, with `_measure`.
    """

    sharded = False
    """Whether each rank holds only a slice of the summed gradients. If so, reading them is collective."""

    _limit: float
    _bound: float
    _has_scaler: bool

    def __init__(self, optimizer: Optimizer, max_norm: float | None = 0.0) -> None:
        self._optimizer = weakref.ref(optimizer)  # A cycle would keep a deleted optimizer's state in memory.
        self.max_norm = check_max_norm(max_norm)
        self.lock = threading.RLock()
        """Held while the kernels run, as their tables of addresses serve one thread at a time."""
        self.warn_once = WarnOnce()
        self._skip_warning = DeferredWarning()
        self.reset_requests()

    @cached_property
    def last_step(self) -> LastStep:
        """The latest step's outcome. Its default is made lazily, as the device is unknown in `__init__`."""
        return self._no_step(skipped=False)

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def device(self) -> torch.device:
        """The first parameter's device, on which the norm and the other scalars are kept."""
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                return param.device
        return torch.device("cpu")

    def _may_read(self, scalar: Tensor) -> bool:
        """Whether a step may read a scalar. Arithmetic on numbers is much faster than on 0-dim tensors."""
        return False

    def collect(self) -> GradList:
        raise NotImplementedError

    def _measure(self, found: GradList, inv_scale: Tensor, found_inf: Tensor | None, local: bool) -> Tensor:
        """Return the fp32 norm of the gradients times `inv_scale`. It is not finite after any overflow."""
        raise NotImplementedError

    @torch.no_grad()
    def norm(self, scale: LossScale = NO_SCALE, *, local: bool = False) -> Tensor:
        """Return the norm that a step would find. With `local`, unsharded gradients need no all-reduce."""
        with self.lock, naming_errors(self.optimizer):
            return self._measure(self.collect(), self._inv_scale(scale), scale.found_inf, local)

    def unscale(self, inv_scale: Tensor) -> Tensor:
        """Multiply the gradients by `inv_scale`, and return whether any has overflowed."""
        found_inf = ~self.norm(LossScale(inv_scale.to(self.device)), local=True).isfinite()
        self.rescale(inv_scale)
        return found_inf

    def rescale(self, factor: Tensor) -> None:
        """Multiply the stored gradients by a factor, as when the loss scale moves while they accumulate."""
        multiply(self.collect().tensors, factor)

    def clamp(self, bound: float, params: Collection[Tensor]) -> None:
        """Clip these parameters' unscaled gradients by value."""
        found = self.collect()
        chosen = [grad for param, grad in zip(found.params, found.tensors, strict=True) if param in params]
        _clamp(chosen, bound / self._inv_scale(NO_SCALE))

    def clear(self) -> None:
        """Zero the gradients that are kept outside `.grad`."""

    def set_loss_scale(self, scale: Tensor | None) -> None:
        """Tell the next step that the gradients are multiplied by this scale."""
        self._inv_loss_scale = None if scale is None else reciprocal(scale).to(self.device)
        self._has_scaler |= scale is not None

    def remove_loss_scale(self) -> bool:
        """Unscale now, for a hook to read the gradients. Returns False, and does nothing, if any is fp16."""
        if self._inv_loss_scale is not None:
            if self.sharded:
                self.unscale(self._inv_loss_scale)
            elif any(grad.dtype == torch.float16 for grad in self.collect().tensors):
                return False
            else:
                self.rescale(self._inv_loss_scale)
            self._inv_loss_scale = None
        return True

    def request_clip(self, limit: float | None, source: str) -> None:
        """Have the next step clip the norm. The smallest limit applies. None or 0 requests no clip."""
        asked = check_max_norm(limit) or math.inf
        if asked < math.inf and self.max_norm not in (0.0, asked):
            raise ValueError(
                f"{source} asks for a limit of {limit}, but the optimizer has max_norm={self.max_norm}, and "
                "gradients are clipped once. Set the limit in one place"
            )
        self._limit = min(self._limit, asked)

    def request_clamp(self, bound: float, source: str) -> None:
        """Have the next step clip each value. The smallest requested bound applies."""
        if self.max_norm:
            raise ValueError(
                f"{source} asks to clip each value at {bound}, but the optimizer has "
                f"max_norm={self.max_norm}, and gradients are clipped once. Choose one of them"
            )
        self._bound = min(self._bound, bound)

    def mark_overflow(self) -> None:
        """Have the next step skip."""
        self._overflowed = True

    def reset_requests(self) -> None:
        self._inv_loss_scale = None
        self._limit = self._bound = math.inf
        self._overflowed = self._has_scaler = False

    def prepare(self) -> bool:
        """Apply the requests that the optimizer's own `step` cannot. Returns whether to call `step`."""
        return True

    def decide(self, found: GradList, scale: LossScale) -> tuple[Tensor, StepDecision]:
        """Measure the norm, then fold the unscale and the clip into one factor, or decide to skip."""
        scale = self._with_requests(scale)
        inv_scale = self._inv_scale(scale)
        norm = clipped_norm = self._measure(found, inv_scale, scale.found_inf, local=False)
        limit = min(self.max_norm or math.inf, self._limit)
        if self._bound < math.inf:
            _clamp(found.tensors, self._bound / inv_scale)
            if limit < math.inf:
                clipped_norm = self._measure(found, inv_scale, None, local=False)
        if self._may_read(norm):
            value = norm.item()
            clipped = value if clipped_norm is norm else clipped_norm.item()
            return norm, _decide_on_host(
                value, clipped, 1.0 if inv_scale is _ONE else inv_scale.item(), limit
            )
        factor = inv_scale * clip_factor(clipped_norm, limit) if limit < math.inf else inv_scale
        return norm, StepDecision(factor, ~norm.isfinite())

    def record_step(self, norm: Tensor, skipped: Tensor, scale: LossScale) -> None:
        """Set `last_step`, and warn if steps keep being skipped."""
        self.last_step = LastStep(norm, skipped)
        has_scaler = self._has_scaler or scale.inv_scale is not None or scale.found_inf is not None
        patience = _PATIENCE_WITH_SCALER if has_scaler else _PATIENCE
        self._skip_warning.watch(
            bool(skipped) if self._may_read(skipped) else skipped,
            patience,
            f"{patience} steps in a row were skipped because the gradients were not finite. "
            "Look for a NaN in the loss, or lower the learning rate.",
        )

    def record_no_gradients(self) -> None:
        """Set `last_step` for a step that a trainer leaves out, because no backward pass came before it."""
        self.last_step = self._no_step(skipped=True)

    def _no_step(self, skipped: bool) -> LastStep:
        norm = torch.zeros((), dtype=torch.float32, device=self.device)
        return LastStep(norm, torch.full_like(norm, skipped, dtype=torch.bool))

    def _with_requests(self, scale: LossScale) -> LossScale:
        inv_scale, requested = scale.inv_scale, self._inv_loss_scale
        if requested is not None:
            inv_scale = requested if inv_scale is None else inv_scale * requested
        return LossScale(
            inv_scale, torch.ones((), device=self.device) if self._overflowed else scale.found_inf
        )

    def _inv_scale(self, scale: LossScale) -> Tensor:
        """Return the factor from the stored gradients to the true ones."""
        if scale.inv_scale is None:
            device = self.device
            return _ONE if device.type == "cpu" else torch.ones((), dtype=torch.float32, device=device)
        return scale.inv_scale


@torch.no_grad()
def multiply(grads: list[Tensor], factor: Tensor) -> None:
    """Multiply in place, through fp32: for a 16-bit gradient, some devices would round the factor first."""
    for grad in grads:
        if grad.itemsize >= 4:
            grad.mul_(factor.to(grad.device))
        else:
            grad.copy_(grad.float().mul_(factor.to(grad.device)))


@torch.no_grad()
def _clamp(grads: list[Tensor], bound: Tensor) -> None:
    """Clip by value. An infinity becomes NaN, so that the step still sees the overflow."""
    for grad in grads:
        grad.nan_to_num_(math.nan, math.nan, math.nan).clamp_(-bound.to(grad.device), bound.to(grad.device))


def reciprocal(scale: Tensor) -> Tensor:
    return scale.to(widest_float(scale.device)).reciprocal().float().reshape(())


def clip_factor(norm: Tensor, max_norm: float | Tensor) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp_(max=1.0)


def _decide_on_host(norm: float, clipped_norm: float, inv_scale: float, limit: float) -> StepDecision:
    """Do what `decide` does with tensors, with the same roundings. torch divides through a reciprocal."""
    factor, found_inf = np.float32(inv_scale), not math.isfinite(norm)
    if limit < 2 * clipped_norm + 1 and not found_inf:
        inverse = np.float32(1) / (np.float32(clipped_norm) + np.float32(1e-6))
        factor *= min(inverse * np.float32(limit), np.float32(1))
    return StepDecision(torch.from_numpy(np.asarray(factor)), torch.from_numpy(np.asarray(found_inf)))


def check_max_norm(value: float | None) -> float:
    if value is not None and not (isinstance(value, Real) and value >= 0):
        raise ValueError(f"max_norm must be a number, at least 0 (which means no clipping), not {value!r}")
    return float(value or 0.0)


def check_norm_type(norm_type: float) -> None:
    if norm_type != 2:
        raise ValueError(f"norm_type must be 2, the only norm that is fused, not {norm_type!r}")
