"""What an `Accelerator` does differently once it serves one of our wrappers.

Accelerate has no hooks for clipping or for DDP, so that one instance is given a subclass.
"""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn import Module
from torch.optim import Optimizer

from nemo_optim.integrations.accelerate import checkpoints, ddp
from nemo_optim.integrations.accelerate.data import DataParallelBatches
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.parallel.model import group_size

Params = Tensor | Iterable[Tensor]


def layers(optimizer: Any) -> list[Optimizer]:
    """An optimizer and those that it wraps."""
    inner = getattr(optimizer, "optimizer", None)
    return [optimizer, *(layers(inner) if isinstance(inner, Optimizer) else [])]


def has_stepped(scaler: GradScaler, optimizer: Optimizer) -> bool:
    return scaler._per_optimizer_states.get(id(optimizer), {}).get("stage") is OptState.STEPPED


def check_fit(accelerator: Accelerator, wrapper: Any) -> None:
    """Take account of what was prepared before the wrapper existed."""
    if wrapper._grid.splits_model and accelerator._dataloaders and not isinstance(accelerator, _Accelerator):
        raise ValueError(
            "A data loader was prepared before this wrapper, so ranks that share a model would get different "
            "batches. Build AcceleratedOptimizer before accelerator.prepare"
        )
    ddp.follow_earlier_models(accelerator, wrapper)
    ddp.check_others_are_reduced(accelerator, [*accelerator._optimizers, wrapper])


def install(accelerator: Accelerator, wrapper: Any) -> None:
    if not isinstance(accelerator, _Accelerator):
        own = type(accelerator)
        accelerator.__class__ = (
            _Accelerator if own is Accelerator else type(own.__name__, (own, _Accelerator), {})
        )
    accelerator._optimizers.append(wrapper)


class _Accelerator(DataParallelBatches):
    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        # free_memory() forgets the wrappers, and a model that comes first must know about them.
        for wrapper in ddp.wrappers(args):
            self.prepare_optimizer(wrapper)
            _check_caller(sys._getframe(1).f_globals.get("__name__"), wrapper)
        prepared = super().prepare(*args, **kwargs)
        for wrapper in self._wrappers:
            _move_state(wrapper.optimizer)
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        optimizer = self._wrapper_of(optimizer) or optimizer
        ddp.check_others_are_reduced(self, [*self._optimizers, optimizer])
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_model(
        self, model: Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Module:
        if evaluation_mode or self.num_processes == 1:
            return super().prepare_model(model, device_placement, evaluation_mode)
        return ddp.prepare(
            self, model, lambda bare: super(_Accelerator, self).prepare_model(model, device_placement, bare)
        )

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        # Accelerate looks only one wrapper deep, and else lets a skip by any optimizer hold it up.
        if wrapper := self._wrapper_of(getattr(scheduler, "optimizer", None)):
            prepared.optimizers = [wrapper]
        return prepared

    @contextmanager
    def no_sync(self, model: Module) -> Iterator[None]:
        with super().no_sync(model), ExitStack() as stack:
            for wrapper in self._wrappers:
                if wrapper._grid.sharded and ddp.trains(wrapper, model.parameters()):
                    stack.enter_context(wrapper.optimizer.no_sync())
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        for wrapper in self._wrappers:  # first, as an update forgets who has unscaled
            wrapper._reopen_window()
        self._update_scale()
        super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Params, max_norm: float, norm_type: float = 2) -> Tensor:
        """Request the clip and return the true norm. On an accumulation step, that of the last real step."""
        params = _listed(parameters)
        owners = [optimizer for optimizer in self._optimizers if ddp.trains(optimizer, params)]
        if not ddp.wrappers(owners):
            with self._without_wrappers():
                return super().clip_grad_norm_(params, max_norm, norm_type)
        if len(owners) > 1:
            raise ValueError(
                f"These parameters belong to {len(owners)} optimizers, and each has a norm of its own. Clip "
                "each optimizer's in turn, or use one optimizer with several groups"
            )
        owners[0].prepare_clip_grad_norm(params, max_norm, norm_type)
        return owners[0]._norm_now() if self.sync_gradients else owners[0].grad_norm

    def clip_grad_value_(self, parameters: Params, clip_value: float) -> None:
        params = _listed(parameters)
        owners = [wrapper for wrapper in self._wrappers if ddp.trains(wrapper, params)]
        if any(wrapper._grid.sharded for wrapper in owners):
            raise ValueError("clip_grad_value_ cannot reach sharded gradients. Use clip_grad_norm_")
        if owners and not self.sync_gradients:
            return
        for wrapper in owners:
            own = set(wrapper.optimizer._params())
            wrapper._unscale_now([param for param in params if param in own], float(clip_value))
            params = [param for param in params if param not in own]
        if any(param.grad is not None for param in params):
            with self._without_wrappers():
                super().clip_grad_value_(params, clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Ours are reduced too, as they would be under DDP. They wait for the end of the window."""
        chosen = self._optimizers if optimizer is None else optimizer
        for each in chosen if isinstance(chosen, tuple | list) else [chosen]:
            if (wrapper := self._wrapper_of(each)) is not None:
                if self.sync_gradients:
                    wrapper._unscale_now()
            elif self.scaler is not None:  # Accelerate would overlook one that it did not make
                self.scaler.unscale_(each.optimizer if each in self._optimizers else each)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        if not self.sync_gradients and self._wrappers:
            warnings.warn(
                "save_state() in the middle of an accumulation window leaves out the window's gradients. "
                "Save when accelerator.sync_gradients is true.",
                stacklevel=2,
            )
        self._update_scale()
        with checkpoints.saving(self, self._wrappers):
            return super().save_state(*args, **kwargs)

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self._update_scale()
        with checkpoints.loading(self, self._wrappers, kwargs.get("strict", True)):
            return super().load_state(input_dir, *args, **kwargs)

    def _wrapper_of(self, optimizer: object) -> Any:
        return next((wrapper for wrapper in self._wrappers if optimizer in layers(wrapper)), None)

    def _update_scale(self) -> None:
        """Catch up on an update that waited for a second optimizer, or whose window was dropped."""
        if self.scaler is None or not self.scaler.is_enabled():
            return
        waiting = [wrapper for wrapper in self._wrappers if not has_stepped(self.scaler, wrapper.optimizer)]
        if len(waiting) == len(self._wrappers):
            return
        for wrapper in waiting:
            wrapper._reopen_window()
        before = self.scaler.get_scale() if waiting else None
        self.scaler.update()
        # They may hold gradients from before, which their steps will divide by the new scale.
        if before is not None and (change := self.scaler.get_scale() / before) != 1:
            for wrapper in waiting:
                wrapper.optimizer._multiply(torch.tensor(change))

    @contextmanager
    def _without_wrappers(self) -> Iterator[None]:
        """Accelerate's own clips unscale every optimizer that it knows."""
        everyone, ours = self._optimizers, self._wrappers  # type: ignore[has-type]
        self._optimizers = [optimizer for optimizer in everyone if optimizer not in ours]
        try:
            yield
        finally:
            self._optimizers = everyone


def _listed(parameters: Params) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _check_caller(module: str | None, wrapper: Any) -> None:
    """Nothing else tells us of a Trainer, and the alternative is a hang at its first checkpoint."""
    grid = wrapper._grid
    if module == "transformers.trainer" and (
        grid.splits_model or (grid.sharded and group_size(grid.data) > 1)
    ):
        raise ValueError(
            "Transformers' Trainer saves from its first rank alone, which holds only a part of this state. "
            "Use MegatronFusedAdam on a whole model, or a loop of your own with accelerator.save_state"
        )


def _move_state(optimizer: Optimizer) -> None:
    """Our Adams follow their weights to another device. torch's optimizers do so only in a load."""
    if isinstance(optimizer, MixedPrecisionOptimizer) and any(
        torch.is_tensor(value) and value.dim() and value.device != param.device
        for param, state in optimizer.state.items()
        for value in state.values()
    ):
        optimizer.load_state_dict(optimizer.state_dict())
