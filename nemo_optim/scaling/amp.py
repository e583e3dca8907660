"""The AMP protocol: what passes between any `torch.amp.GradScaler` and an optimizer that unscales by itself.

torch offers no public way to read a scaler's scale on the device, or its record of each optimizer. This file
and our subclass of the scaler are the only ones that use those private members.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from nemo_optim.grads import grads_of
from nemo_optim.grads.base import Grads, LossScale, reciprocal
from nemo_optim.optimizer_utils import params_of


def check_scaler(scaler: object) -> None:
    """Raise unless a trainer that accumulates by itself can drive this scaler."""
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a GradScaler, ours or torch's, not {scaler!r}")
    if hasattr(scaler, "running_global_step"):
        raise TypeError(
            f"{type(scaler).__name__} acts only inside running_global_step(), which this trainer never "
            "enters, as it accumulates by itself. Use nemo_optim.GradScaler"
        )


def current_scale(scaler: GradScaler | None, device: torch.device) -> Tensor | None:
    """Return the live scale tensor, or None if there is no enabled scaler."""
    if scaler is None or not scaler.is_enabled():
        return None
    if scaler._scale is None:  # a pipeline stage that was handed a scaled gradient
        scaler._lazy_init_scale_growth_tracker(device)
    return scaler._scale


def read_scale(optimizer: Optimizer, scaler: GradScaler | None) -> LossScale:
    """Return the gradients' scale, from the scaler or from the attributes that torch's scaler may set."""
    grads = grads_of(optimizer)
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if is_unscaled(optimizer, scaler):
        _check_unscaled(optimizer, grads, scaler)
        flags = _record(optimizer, scaler)["found_inf_per_device"].values()
        found_inf = sum((f.to(grads.device).reshape(()) for f in flags), torch.zeros((), device=grads.device))
    elif (own := current_scale(scaler, grads.device)) is not None:
        scale = own if scale is None else own * scale
    return LossScale(
        None if scale is None else reciprocal(scale).to(grads.device),
        None if found_inf is None else found_inf.to(grads.device).reshape(()),
    )


def is_unscaled(optimizer: Optimizer, scaler: GradScaler | None) -> bool:
    return _record(optimizer, scaler).get("stage") is OptState.UNSCALED


def has_stepped(optimizer: Optimizer, scaler: GradScaler | None) -> bool:
    return _record(optimizer, scaler).get("stage") is OptState.STEPPED


def mark_stepped(optimizer: Optimizer, scaler: GradScaler | None) -> None:
    _record(optimizer, scaler)["stage"] = OptState.STEPPED


def report_found_inf(optimizer: Optimizer, scaler: GradScaler | None, skipped: Tensor) -> None:
    """Tell the scaler whether any rank overflowed, so that all ranks keep the same scale."""
    if record := _record(optimizer, scaler):
        record["found_inf_per_device"] = {skipped.device: skipped.float()}


def unscale(optimizer: Optimizer, scaler: GradScaler | None) -> dict[torch.device, Tensor]:
    """Do what `scaler.unscale_` does, also for gradients that torch's scaler cannot reach."""
    grads, record = grads_of(optimizer), _record(optimizer, scaler)
    if (scale := current_scale(scaler, grads.device)) is None:
        return {}
    if record["stage"] is not OptState.READY:
        raise RuntimeError("These gradients have been unscaled or stepped since the scaler's last update()")
    record["found_inf_per_device"] = {grads.device: grads.unscale(reciprocal(scale)).float()}
    record["stage"] = OptState.UNSCALED
    return record["found_inf_per_device"]


def undo_unscale(optimizer: Optimizer, scaler: GradScaler | None) -> None:
    """Put the scale back on unscaled gradients, before scaled ones are added to them."""
    grads = grads_of(optimizer)
    if is_unscaled(optimizer, scaler) and (scale := current_scale(scaler, grads.device)) is not None:
        grads.unscale(scale)
        _record(optimizer, scaler).update(stage=OptState.READY, found_inf_per_device={})


def update_scale(scaler: GradScaler, waiting: Iterable[Grads]) -> None:
    """Update the scale, and move the gradients that other optimizers still hold to the new one."""
    waiting = list(waiting)
    before = scaler.get_scale() if waiting else None
    scaler.update()
    if before is not None and (change := scaler.get_scale() / before) != 1:
        for grads in waiting:
            grads.rescale(torch.tensor(change))


def _record(optimizer: Optimizer, scaler: GradScaler | None) -> dict[str, Any]:
    """Return the scaler's state for an optimizer, or a throwaway dict if there is no enabled scaler."""
    return {} if scaler is None or not scaler.is_enabled() else scaler._per_optimizer_states[id(optimizer)]


def _check_unscaled(optimizer: Optimizer, grads: Any, scaler: GradScaler | None) -> None:
    if grads.sharded:
        if grads.unscaled_by is None:
            raise RuntimeError(
                "torch's GradScaler.unscale_() cannot reach sharded gradients. Call "
                "optimizer.unscale_grads(grad_scaler=scaler) in its place, or use nemo_optim.GradScaler"
            )
    elif not getattr(scaler, "unscales_main_grad", False):
        for name in ["main_grad", *["decoupled_grad"] * getattr(optimizer, "use_decoupled_grad", False)]:
            if any(getattr(param, name, None) is not None for param in params_of(optimizer)):
                raise RuntimeError(
                    f"torch's GradScaler.unscale_() does not see {name}, which is therefore still scaled. "
                    "Leave the call out, as step() unscales, or use nemo_optim.GradScaler"
                )
