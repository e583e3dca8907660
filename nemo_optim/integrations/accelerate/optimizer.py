"""The wrapper that completes, clips and applies the gradients when an accumulation window closes."""

import math
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, NoReturn

import accelerate.optimizer
import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.integrations.accelerate import accelerator as takeover
from nemo_optim.integrations.accelerate.checkpoints import ELSEWHERE
from nemo_optim.integrations.accelerate.grid import Grid
from nemo_optim.integrations.clipping import agree_on_limit, limited
from nemo_optim.integrations.scalers import check_scaler
from nemo_optim.optimizers.base import (
    ClippingOptimizer,
    LastStep,
    check_max_norm,
    check_norm_type,
    run_closure,
    stepping,
)
from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.parallel.buffers import broadcast_buffers
from nemo_optim.parallel.gradients import gradients_of
from nemo_optim.scaling import grad_scaler
from nemo_optim.scaling.handshake import is_unscaled, read_scale, report_verdict, unscale_for

_SOURCE = "The clip requested through Accelerate (max_grad_norm in Transformers)"
_OWN_THE_STEP = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)


class AcceleratedOptimizer(accelerate.optimizer.AcceleratedOptimizer):
    """Accelerate's optimizer wrapper, for fused, sharded and model-parallel training.

    Nothing happens on accumulation steps. A real step sums the sequence-parallel gradients, averages over
    the data-parallel ranks unless the optimizer or DDP does, applies a requested clip, and steps.

    Build it before `accelerator.prepare`, and pass it there. From then on that accelerator prepares, clips
    and saves as this optimizer needs. docs/accelerate.md has the details.

    Args:
        optimizer: One of ours, or any that `MixedPrecisionOptimizer` takes. Its model-parallel groups, or
            else megatron-core's, say how the model is split.
        accelerator: The one that runs the loop.
        scaler: Replaces the accelerator's loss scaler. On a CPU it has none of its own.
        data_parallel_group: By default the optimizer's, megatron-core's, or all ranks if the model is whole.
        bucket_cap_mb: The size of one all-reduce of gradients.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        accelerator: Accelerator,
        *,
        scaler: GradScaler | None = None,
        data_parallel_group: ProcessGroup | None = None,
        bucket_cap_mb: float = 25,
    ) -> None:
        _check_arguments(optimizer, accelerator, scaler)
        ours = optimizer if isinstance(optimizer, ClippingOptimizer) else MixedPrecisionOptimizer(optimizer)
        self.optimizer: ClippingOptimizer = ours
        self._grid = Grid(ours, data_parallel_group, bucket_cap_mb, accelerator.num_processes)
        takeover.check_fit(accelerator, self)
        self._accelerator = accelerator
        # Its placement of the state is a save and a load, which sharded state has no use for.
        super().__init__(ours, device_placement=False, scaler=scaler or accelerator.scaler)
        self._limit: float | None = None
        self._norm_shown: Tensor | None = None
        """What the loop has been told of a window that is not yet stepped."""
        self._stand_in: dict[str, Any] | None = None
        """What Accelerate writes and reads in place of the state dict, while it saves or loads."""
        takeover.install(accelerator, self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this, which is all that we see of another accelerator, such as a Trainer's."""
        asking = sys._getframe(1).f_locals.get("self")
        if isinstance(asking, Accelerator) and asking is not self._accelerator:
            raise ValueError(
                "This optimizer was wrapped for another accelerator, so this one would clip and scale behind "
                "its back. Wrap it for the one that runs the loop: in Transformers, trainer.accelerator"
            )
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """It always is."""

    @property
    def scaler(self) -> GradScaler | None:
        """The accelerator's, as its `backward` scales the loss."""
        return self._accelerator.scaler

    @scaler.setter
    def scaler(self, value: GradScaler | None) -> None:
        self._accelerator.scaler = value

    @property
    def last_step(self) -> LastStep:
        return self.optimizer.last_step

    @property
    def max_norm(self) -> float:
        return self.optimizer.max_norm

    @max_norm.setter
    def max_norm(self, value: float | None) -> None:
        self.optimizer.max_norm = value

    @property
    def grad_norm(self) -> Tensor:
        """The whole model's norm at the latest real step: unscaled, before clipping, and 0 at first."""
        return self.last_step.grad_norm

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest real step overflowed on any rank, with a scaler or without."""
        if self.last_step.skipped.device.type == "xla":
            import_module("torch_xla").sync()  # or the read would run the step's graph an extra time
        return bool(self.last_step.skipped)

    def prepare_clip_grad_norm(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> None:
        """Have the next real step clip, once. Of several limits, the tightest holds."""
        check_norm_type(norm_type)
        given = {parameters} if isinstance(parameters, Tensor) else set(parameters)
        for param in self.optimizer._params():
            if param.requires_grad and param not in given:
                raise ValueError(
                    f"The clip leaves out {self.optimizer._name(param)}, but there is one norm over all of "
                    "an optimizer's parameters. Pass them all"
                )
        agree_on_limit(self.optimizer, max_norm, _SOURCE)
        if limit := check_max_norm(max_norm):
            self._limit = min(limit, self._limit or limit)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """On a real step, which is collective, returns the closure's result."""
        if not self.gradient_state.sync_gradients:
            return None
        loss = run_closure(closure)
        limit, self._limit, self._norm_shown = self._limit, None, None
        self._grid.complete()
        with limited(self.optimizer, limit, _SOURCE):
            self._step_with_scaler()
        for model in self._grid.with_buffers:
            broadcast_buffers(model, self._grid.data)
        if self._grid.sharded:
            self.optimizer.zero_grad()  # many loops call only the model's, which cannot reach the slices
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self._drop_window()
            self._grid.forget()
            self.optimizer.zero_grad(*(() if set_to_none is None else (set_to_none,)))

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's. That of a `DistributedFusedAdam` is collective."""
        return self.optimizer.state_dict() if self._stand_in is None else self._stand_in

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._stand_in is not None:
            return
        if isinstance(state_dict, dict) and state_dict.keys() == ELSEWHERE.keys():
            raise ValueError("This state is in one file for each model-parallel rank. Use load_state")
        self.optimizer.load_state_dict(state_dict)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "This optimizer is tied to its accelerator and cannot be copied. Save its state_dict()"
        )

    def _step_with_scaler(self) -> None:
        if (scaler := self.scaler) is None or not scaler.is_enabled():
            self.optimizer.step()
            return
        if takeover.has_stepped(scaler, self.optimizer):
            self._accelerator._update_scale()
        if isinstance(scaler, grad_scaler.GradScaler):
            scaler.step(self.optimizer)
        else:  # torch's would do just this, with a FutureWarning
            self.optimizer.step(grad_scaler=scaler)
            scaler._per_optimizer_states[id(self.optimizer)]["stage"] = OptState.STEPPED
        # Another optimizer may hold gradients at this scale. If it does not step, the next backward updates.
        if all(takeover.has_stepped(scaler, other.optimizer) for other in self._accelerator._optimizers):
            scaler.update()

    def _drop_window(self) -> None:
        """A loop that leaves out the step on seeing an overflow still needs the scale to back off."""
        scaler = self.scaler
        norm = self._measure() if is_unscaled(self.optimizer, scaler) else self._norm_shown
        self._norm_shown = None
        if norm is not None and scaler is not None and scaler.is_enabled():
            report_verdict(self.optimizer, scaler, ~norm.isfinite())
            scaler._per_optimizer_states[id(self.optimizer)]["stage"] = OptState.STEPPED

    def _reopen_window(self) -> None:
        """Undo an unscale, as scaled gradients are about to be added."""
        if self.scaler is not None and is_unscaled(self.optimizer, self.scaler):
            one = torch.ones((), dtype=torch.float32, device=self.optimizer._device)
            self.optimizer._unscale(self.scaler.scale(one))
            del self.scaler._per_optimizer_states[id(self.optimizer)]

    def _norm_now(self) -> Tensor:
        self._norm_shown = self._measure()
        return self._norm_shown.clone()

    def _measure(self) -> Tensor:
        """What the coming step will find. It changes no gradient's scale."""
        optimizer = self.optimizer
        with self._grid.completed_early(), stepping():
            if isinstance(optimizer, DistributedFusedAdam):
                optimizer.grad_sync()
                return optimizer._norm(read_scale(optimizer, self.scaler, (), optimizer._device), None)
            return optimizer._whole_norm(optimizer._read_scale(self.scaler))

    def _unscale_now(self, clamped: Iterable[Tensor] = (), bound: float = math.inf) -> None:
        with self._grid.completed_early():
            if self.scaler is not None and not is_unscaled(self.optimizer, self.scaler):
                unscale_for(self.optimizer, self.scaler, self.optimizer._device)
            for grad in gradients_of(clamped):
                if grad is not None:  # an infinity would be clamped, and its step taken; a NaN stays
                    grad.detach().nan_to_num_(math.nan, math.nan, math.nan).clamp_(-bound, bound)


def _check_arguments(optimizer: Optimizer, accelerator: Accelerator, scaler: GradScaler | None) -> None:
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"accelerator must be an Accelerator, not a {type(accelerator).__name__}")
    check_scaler(scaler)
    config = accelerator.parallelism_config
    if accelerator.distributed_type in _OWN_THE_STEP or (config and config.non_data_parallel_size > 1):
        raise ValueError(
            "DeepSpeed, FSDP, the Megatron-LM plugin and a parallelism_config split the model in their own "
            "ways, which this wrapper does not follow. Leave them out, or use Accelerate's own wrapper"
        )
    prepared = any(optimizer in takeover.layers(other) for other in accelerator._optimizers)
    if prepared or isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
        raise ValueError("This optimizer is wrapped already. Wrap it once, before accelerator.prepare")
    if scaler is not None and accelerator._optimizers and scaler is not accelerator.scaler:
        raise ValueError("All of an accelerator's optimizers share one scaler. Pass it with the first")
    if isinstance(optimizer, DistributedFusedAdam) and accelerator.device_placement:
        here, there = optimizer._device, accelerator.device
        if there.type not in (here.type, "cuda"):  # a move to a GPU keeps the same parameters
            raise ValueError(
                f"The optimizer keeps its slices on {here}, but the model will move to {there}. Call "
                "model.to(accelerator.device) before building a DistributedFusedAdam"
            )
