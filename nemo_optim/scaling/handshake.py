"""What passes between an optimizer that unscales by itself and any `torch.amp.GradScaler`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from nemo_optim.kernels.interface import widest_float


class UnscalingOptimizer(Optimizer):
    """An optimizer whose step unscales, checks for overflow and skips, all by itself."""

    _step_supports_amp_scaling = True
    last_step: Any

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: GradScaler | None = None) -> Any:
        raise NotImplementedError

    def _unscale(self, inv_scale: Tensor) -> Tensor:
        """Serve an explicit `GradScaler.unscale_`. Returns whether a gradient had overflowed."""
        raise NotImplementedError

    def _stored_norm(self) -> Tensor:
        """The norm of the whole gradients, still scaled, that this rank holds."""
        raise NotImplementedError


class LossScale(NamedTuple):
    inverse: Tensor
    """The fp32 factor that the gradients still need."""
    found_inf: Tensor | None
    """Above zero if the scaler has already seen an overflow."""
    active: bool


def reciprocal(scale: Tensor) -> Tensor:
    return scale.to(widest_float(scale.device)).reciprocal().float().reshape(())


def read_scale(
    optimizer: Optimizer, scaler: GradScaler | None, params: Iterable[Tensor], device: torch.device
) -> LossScale:
    """The scale of the gradients, from the scaler or from the attributes that torch's scaler may set."""
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if (record := _record(optimizer, scaler)) is not None:
        assert scaler is not None
        if record["stage"] is OptState.UNSCALED:
            _check_unscaled(scaler, params)
            flags = [flag.to(device).reshape(()) for flag in record["found_inf_per_device"].values()]
            found_inf = sum(flags, torch.zeros((), device=device))
        else:
            scale = _scale(scaler, device) if scale is None else _scale(scaler, device) * scale
    return LossScale(
        torch.ones((), dtype=torch.float32, device=device) if scale is None else reciprocal(scale).to(device),
        None if found_inf is None else found_inf.to(device).reshape(()),
        active=scale is not None or found_inf is not None,
    )


def is_unscaled(optimizer: Optimizer, scaler: GradScaler | None) -> bool:
    record = _record(optimizer, scaler)
    return record is not None and record["stage"] is OptState.UNSCALED


def unscale_for(
    optimizer: UnscalingOptimizer, scaler: GradScaler, device: torch.device
) -> dict[torch.device, Tensor]:
    """What `unscale_` does, for a scaler that cannot reach the gradients by itself."""
    if (record := _record(optimizer, scaler)) is None:
        return {}
    if record["stage"] is not OptState.READY:
        raise RuntimeError("These gradients have been unscaled or stepped since the scaler's last update()")
    record["found_inf_per_device"] = {device: optimizer._unscale(reciprocal(_scale(scaler, device))).float()}
    record["stage"] = OptState.UNSCALED
    return record["found_inf_per_device"]


def report_verdict(optimizer: Optimizer, scaler: GradScaler | None, skipped: Tensor) -> None:
    """Hand over the verdict that all ranks agreed on, so that their scales stay equal."""
    if (record := _record(optimizer, scaler)) is not None:
        record["found_inf_per_device"] = {skipped.device: skipped.float()}


def _scale(scaler: GradScaler, device: torch.device) -> Tensor:
    if scaler._scale is None:  # a pipeline stage that was handed a scaled gradient
        scaler._lazy_init_scale_growth_tracker(device)
    assert scaler._scale is not None
    return scaler._scale


def _record(optimizer: Optimizer, scaler: GradScaler | None) -> dict[str, Any] | None:
    if scaler is None or not scaler.is_enabled():
        return None
    return scaler._per_optimizer_states[id(optimizer)]


def _check_unscaled(scaler: GradScaler, params: Iterable[Tensor]) -> None:
    if getattr(scaler, "_unscales_all_gradients", False):
        return
    if any(getattr(param, "main_grad", None) is not None for param in params):
        raise RuntimeError(
            "torch's GradScaler.unscale_() does not see main_grad, which is therefore still scaled. "
            "Leave the call out, as step() unscales, or use nemo_optim.GradScaler"
        )
