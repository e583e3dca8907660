"""A loss scaler with hysteresis, a floor and a ceiling.

It subclasses torch's scaler, and so uses its private members. `amp.py` is the only other file that does.
"""

import warnings
from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState, _refresh_per_optimizer_state
from torch.optim import Optimizer

from nemo_optim.checkpoint.versions import check_format_version
from nemo_optim.diagnostics import DeferredWarning
from nemo_optim.grads import grads_of, is_ours
from nemo_optim.grads.base import LossScale
from nemo_optim.kernels.interface import is_capturing
from nemo_optim.optimizer_utils import params_of
from nemo_optim.parallel.fsdp import has_sharded_params

FORMAT_VERSION = 1
_FP32 = torch.finfo(torch.float32)
_RENAMED = {
    "_alarm": "_floor_warning",
    "_allowance": "_hysteresis_tracker",
    "_init_allowance": "_init_hysteresis",
}
"""The attributes that have another name in released pickles."""


@dataclass(frozen=True)
class _Settings:
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    hysteresis: int
    consecutive_hysteresis: bool
    min_scale: float
    max_scale: float | None

    def check(self, scale_name: str, scale: float) -> None:
        for name, value, low, high in (
            (scale_name, scale, _FP32.tiny, _FP32.max),
            ("growth_factor", self.growth_factor, 1, _FP32.max),
            ("backoff_factor", self.backoff_factor, _FP32.tiny, 1),
            ("min_scale", self.min_scale, _FP32.tiny, _FP32.max),
            ("max_scale", _FP32.max if self.max_scale is None else self.max_scale, _FP32.tiny, _FP32.max),
        ):
            if not isinstance(value, Real) or not low <= value <= high:
                lower = "above 0" if low == _FP32.tiny else f"at least {low}"
                upper = "finite in fp32" if high == _FP32.max else f"at most {high}"
                raise ValueError(f"{name} must be a number {lower} and {upper}, not {value!r}")
        for name, count in (("growth_interval", self.growth_interval), ("hysteresis", self.hysteresis)):
            if not isinstance(count, Integral) or not 1 <= count < 2**31:
                raise ValueError(f"{name} must be a whole number from 1 to 2**31 - 1, not {count!r}")
        if _in_fp32(scale) < _in_fp32(self.min_scale):
            raise ValueError(f"{scale_name} ({scale}) must not be below min_scale ({self.min_scale})")
        if self.max_scale is not None and _in_fp32(scale) > _in_fp32(self.max_scale):
            raise ValueError(f"{scale_name} ({scale}) must not be above max_scale ({self.max_scale})")


def _in_fp32(value: float) -> float:
    return float(np.float32(value))


class GradScaler(torch.amp.GradScaler):
    """A `torch.amp.GradScaler` with Megatron's hysteresis and with limits on the scale.

    Every overflow skips its step. With this package's optimizers, nothing is read on the host.

    Args:
        device: The type of device that the loss is on.
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` clean steps in a row.
        backoff_factor: Multiplies the scale after an overflow. With both factors 1, it is constant.
        growth_interval: See `growth_factor`.
        enabled: If false, every method passes straight through.
        hysteresis: How many overflows it takes before the scale backs off. Each further one backs it off
            again, until the count is reset, which happens when the scale grows.
        consecutive_hysteresis: Reset that count on every clean step, as NeMo does.
        min_scale: The floor. By default 1, or `init_scale` if that is lower.
        max_scale: The ceiling. By default there is none.
    """

    unscales_main_grad = True

    def __init__(
        self,
        device: str | torch.device = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        hysteresis: int = 1,
        consecutive_hysteresis: bool = False,
        min_scale: float | None = None,
        max_scale: float | None = None,
    ) -> None:
        if min_scale is None:
            min_scale = init_scale if isinstance(init_scale, Real) and init_scale < 1 else 1.0
        settings = _Settings(
            growth_factor,
            backoff_factor,
            growth_interval,
            hysteresis,
            consecutive_hysteresis,
            min_scale,
            max_scale,
        )
        settings.check("init_scale", init_scale)
        super().__init__(torch.device(device).type, float(init_scale), enabled=enabled)
        self._apply(settings)
        self._init_hysteresis = hysteresis
        self._hysteresis_tracker: Tensor | None = None
        self._floor_warning = DeferredWarning()

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale, in place. Needed only to read or edit them before the step."""
        self._start(optimizer)
        super().unscale_(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Step the optimizer on unscaled gradients, unless they overflowed."""
        self._start(optimizer)
        if not self._enabled or not is_ours(optimizer):
            return super().step(optimizer, *args, **kwargs)
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        kwargs["grad_scaler"] = self
        result = optimizer.step(*args, **kwargs)
        record["stage"] = OptState.STEPPED
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the scale according to the steps since the last update, or set it, within its limits."""
        if not self._enabled:
            return
        scale, _ = self._check_scale_growth_tracker("update")
        if new_scale is not None:
            if not isinstance(new_scale, Tensor):
                self._settings().check("new_scale", new_scale)
            super().update(new_scale if isinstance(new_scale, Tensor) else float(new_scale))
            scale.clamp_(self._min_scale, self._max_scale)
            return
        flags = [
            flag.to(scale.device).reshape(())
            for record in self._per_optimizer_states.values()
            for flag in record["found_inf_per_device"].values()
        ]
        if not flags:
            raise RuntimeError("update() was called before step(), so there is no overflow check to act on")
        self._adjust(torch.stack(flags).sum() > 0)
        self._per_optimizer_states = defaultdict(_refresh_per_optimizer_state)

    def state_dict(self) -> dict[str, Any]:
        """Return torch's keys, plus the hysteresis and the limits."""
        if not self._enabled:
            return {}
        own = {"_hysteresis_tracker": self._get_hysteresis_tracker(), "format_version": FORMAT_VERSION}
        return super().state_dict() | asdict(self._settings()) | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or that of torch's scaler. The addresses of the tensors do not change."""
        if not self._enabled:
            return
        check_format_version("This scaler state", state_dict.get("format_version", 1), FORMAT_VERSION)
        if missing := {"scale", "_growth_tracker"} - state_dict.keys():
            raise ValueError(f"This is not the state of an enabled scaler: it lacks {sorted(missing)}")
        values = {name: state_dict.get(name, value) for name, value in asdict(self._settings()).items()}
        scale = state_dict["scale"]
        if "min_scale" not in state_dict:  # torch's scaler has no limits, and may be outside ours
            scale = min(max(scale, self._min_scale), self._max_scale or _FP32.max)
            if scale != state_dict["scale"]:
                message = (
                    f"The loaded scale {state_dict['scale']} is past min_scale or max_scale. Using {scale}."
                )
                warnings.warn(message, stacklevel=2)
        settings = _Settings(**values)
        settings.check("scale", scale)
        super().load_state_dict(state_dict | values | {"scale": scale})
        self._apply(settings)
        self._init_hysteresis = state_dict.get("_hysteresis_tracker", settings.hysteresis)
        if self._hysteresis_tracker is not None:
            self._hysteresis_tracker.fill_(self._init_hysteresis)

    def __getstate__(self) -> dict[str, Any]:
        tracker = {"_init_hysteresis": self._get_hysteresis_tracker(), "_hysteresis_tracker": None}
        return super().__getstate__() | tracker

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({_RENAMED.get(name, name): value for name, value in state.items()})

    def _adjust(self, overflow: Tensor) -> None:
        scale, clean_steps = self._check_scale_growth_tracker("update")
        overflows_left = self._hysteresis_tracker
        assert overflows_left is not None
        clean_steps.add_(1).mul_(~overflow)
        grow = clean_steps >= self._growth_interval
        clean_steps.mul_(~grow)
        overflows_left.sub_(overflow.int()).clamp_(min=0)
        back_off = overflow & (overflows_left == 0)
        overflows_left.masked_fill_(~overflow if self._consecutive_hysteresis else grow, self._hysteresis)

        lower = (scale * self._backoff_factor).clamp_(min=self._min_scale)
        higher = (scale * self._growth_factor).clamp_(self._min_scale, self._max_scale)
        stuck = back_off & (lower == scale)
        scale.copy_(torch.where(back_off, lower, torch.where(grow & higher.isfinite(), higher, scale)))
        self._floor_warning.watch(
            stuck,
            1,
            "Gradients overflowed with the loss scale at its floor, so it cannot back off and such steps "
            "stay skipped. Look for a NaN in the loss, lower the learning rate, or allow a lower scale.",
        )

    def _start(self, optimizer: Optimizer) -> None:
        """Create the scale tensors if `scale` has not. Only the last pipeline stage calls `scale`."""
        if self._enabled and self._scale is None:
            devices = (param.device for group in optimizer.param_groups for param in group["params"])
            self._lazy_init_scale_growth_tracker(next(devices, torch.device(self._device)))

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        if is_capturing(dev):
            raise RuntimeError(
                "The scaler's first use is inside a CUDA graph, so every replay would reset the scale. "
                "Run one step before the capture"
            )
        super()._lazy_init_scale_growth_tracker(dev)
        self._hysteresis_tracker = torch.full((), self._init_hysteresis, dtype=torch.int32, device=dev)

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        grads = grads_of(optimizer)
        if is_ours(optimizer):  # Its step makes the ranks agree.
            return {found_inf.device: grads.unscale(inv_scale).to(found_inf)}
        params = params_of(optimizer)
        fp16 = (param.grad is not None and param.grad.dtype == torch.float16 for param in params)
        if not has_sharded_params(params) or (not allow_fp16 and any(fp16)):  # which torch refuses
            return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        overflowed = ~grads.norm(LossScale(inv_scale.to(grads.device))).isfinite()  # in any rank's shard
        grads.rescale(inv_scale)
        return {found_inf.device: overflowed.to(found_inf)}

    def _get_hysteresis_tracker(self) -> int:
        return self._init_hysteresis if self._hysteresis_tracker is None else int(self._hysteresis_tracker)

    def _settings(self) -> _Settings:
        return _Settings(*(getattr(self, f"_{field.name}") for field in fields(_Settings)))

    def _apply(self, settings: _Settings) -> None:
        self._growth_factor = float(settings.growth_factor)
        self._backoff_factor = float(settings.backoff_factor)
        self._growth_interval = int(settings.growth_interval)
        self._hysteresis = int(settings.hysteresis)
        self._consecutive_hysteresis = bool(settings.consecutive_hysteresis)
        self._min_scale = float(settings.min_scale)
        self._max_scale = None if settings.max_scale is None else float(settings.max_scale)
