"""Extends an `Accelerator` that serves one of our wrappers.

This is the one file that patches Accelerate. Accelerate has no hooks for clipping or for DDP, and the user
has already built the accelerator, so that one instance is given a subclass. Accelerate has no public list of
what it has prepared either, so this file reads its private ones.
"""

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from accelerate import Accelerator
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from nemo_optim.diagnostics import name_of
from nemo_optim.integrations.accelerate import checkpoints, ddp, fsdp
from nemo_optim.integrations.accelerate.data import DataParallelBatches
from nemo_optim.optimizer_utils import Params, as_list, layers_of, params_of
from nemo_optim.parallel.dtensors import is_dtensor
from nemo_optim.parallel.model import group_size
from nemo_optim.scaling import amp

WRAPPED_ALREADY = "This optimizer is wrapped already. Wrap it once, before accelerator.prepare"


class _OtherAccelerator:
    def __bool__(self) -> NoReturn:
        raise ValueError(
            "This optimizer was wrapped for another accelerator, and this one would clip and scale it "
            "wrongly. Wrap it for the one that runs the loop: in Transformers, trainer.accelerator"
        )


class PreparedByOneAccelerator:
    """Makes another accelerator's `prepare` raise. Our own accelerator never reads this attribute."""

    _is_accelerate_prepared = property(lambda _: _OtherAccelerator(), lambda _, value: None)


def install(accelerator: Accelerator, wrapper: Any, scaler: object) -> None:
    """Check a new wrapper against what the accelerator has already prepared, then register it there."""
    others = accelerator._optimizers
    if any({*layers_of(wrapper)} & {*layers_of(other)} for other in others):
        raise ValueError(WRAPPED_ALREADY)
    fsdp.check_optimizer(accelerator, wrapper.groups)
    if scaler is not None and others and scaler is not accelerator.scaler:
        raise ValueError("All of an accelerator's optimizers share one scaler. Pass it with the first")
    if wrapper.groups.splits_model and accelerator._dataloaders and not isinstance(accelerator, _Accelerator):
        raise ValueError(
            "A data loader was prepared before this wrapper, so ranks that share a model would get different "
            "batches. Build AcceleratedOptimizer before accelerator.prepare"
        )
    if not accelerator.is_fsdp2:
        ddp.follow_earlier_models(accelerator, accelerator._models, wrapper)
    ddp.check_others_are_reduced(accelerator._models, [*others, wrapper])
    if not isinstance(accelerator, _Accelerator):
        own = type(accelerator)
        accelerator.__class__ = (
            _Accelerator if own is Accelerator else type(own.__name__, (own, _Accelerator), {})
        )
    others.append(wrapper)


class _Accelerator(DataParallelBatches):
    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        # free_memory() forgets the wrappers, and a model that comes first must know about them.
        for wrapper in ddp.wrappers(args):
            fsdp.check_optimizer(self, wrapper.groups)
            self.prepare_optimizer(wrapper)
            _check_trainer(self, wrapper)
        if not self.is_fsdp2:
            return super().prepare(*args, **kwargs)
        with fsdp.preparing(self._wrappers, args):
            prepared = super().prepare(*args, **kwargs)
        for wrapper in ddp.wrappers(args):
            _check_trainer_under_fsdp(self, wrapper)
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        optimizer = self._wrapper_of(optimizer) or optimizer
        ddp.check_others_are_reduced(self._models, [*self._optimizers, optimizer])
        if getattr(optimizer, "accelerator", None) is not self or not ddp.wrappers([optimizer]):
            return super().prepare_optimizer(optimizer, device_placement)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_model(
        self, model: Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Module:
        if evaluation_mode or self.num_processes == 1 or self.is_fsdp2:
            return super().prepare_model(model, device_placement, evaluation_mode)
        prepare = partial(super().prepare_model, model, device_placement)
        return ddp.prepare(self, self._models, self._optimizers, model, prepare)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        # Accelerate looks only one wrapper deep. If it finds no match, any optimizer's skip pauses this.
        if wrapper := self._wrapper_of(getattr(scheduler, "optimizer", None)):
            prepared.optimizers = [wrapper]
        return prepared

    @contextmanager
    def no_sync(self, model: Module) -> Iterator[None]:
        with super().no_sync(model), ExitStack() as stack:
            for wrapper in self._wrappers:
                if wrapper.optimizer.grads.sharded and ddp.trains(wrapper, model.parameters()):
                    stack.enter_context(wrapper.optimizer.no_sync())
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        for wrapper in self._wrappers:  # first, as updating the scale resets the unscaled flags
            amp.undo_unscale(wrapper.optimizer, self.scaler)
        self.update_scale()
        super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Params, max_norm: float, norm_type: float = 2) -> Tensor:
        """Request the clip, and return the unscaled norm. An accumulation step returns the last step's."""
        params = as_list(parameters)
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
        return owners[0].window.norm(self.scaler) if self.sync_gradients else owners[0].grad_norm

    def clip_grad_value_(self, parameters: Params, clip_value: float) -> None:
        params = as_list(parameters)
        owners = [wrapper for wrapper in self._wrappers if ddp.trains(wrapper, params)]
        if owners and not self.sync_gradients:
            return
        for wrapper in owners:
            own = set(params_of(wrapper))
            wrapper.window.unscale(self.scaler, own.intersection(params), float(clip_value))
            params = [param for param in params if param not in own]
        if any(param.grad is not None for param in params):
            with self._without_wrappers():
                super().clip_grad_value_(params, clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Unscale at the end of a window. Our gradients are reduced first, as under DDP."""
        chosen = self._optimizers if optimizer is None else optimizer
        for each in chosen if isinstance(chosen, tuple | list) else [chosen]:
            if (wrapper := self._wrapper_of(each)) is not None:
                if self.sync_gradients:
                    wrapper.window.unscale(self.scaler)
            elif self.scaler is not None:  # Accelerate would overlook one that it did not make
                self.scaler.unscale_(each.optimizer if each in self._optimizers else each)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        if not self.sync_gradients and self._wrappers:
            warnings.warn(
                "save_state() in the middle of an accumulation window leaves out the window's gradients. "
                "Save when accelerator.sync_gradients is true.",
                stacklevel=2,
            )
        self.update_scale()
        with checkpoints.saving(self, self._wrappers):
            return super().save_state(*args, **kwargs)

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self.update_scale()
        with checkpoints.loading(self, self._wrappers, kwargs.get("strict", True)):
            return super().load_state(input_dir, *args, **kwargs)

    def _wrapper_of(self, optimizer: object) -> Any:
        return next((wrapper for wrapper in self._wrappers if optimizer in layers_of(wrapper)), None)

    def update_scale(self, only_if_all_stepped: bool = False) -> None:
        """Update the loss scale if any of our optimizers has stepped since the last update.

        While another optimizer may still step on gradients at this scale, the update can wait for the next
        backward pass.
        """
        waiting = [each for each in self._optimizers if not amp.has_stepped(each.optimizer, self.scaler)]
        ours = ddp.wrappers(waiting)
        if len(ours) == len(self._wrappers) or (waiting and only_if_all_stepped):
            return
        for wrapper in ours:
            amp.undo_unscale(wrapper.optimizer, self.scaler)
        amp.update_scale(self.scaler, [wrapper.optimizer.grads for wrapper in ours])

    @contextmanager
    def _without_wrappers(self) -> Iterator[None]:
        """Hide our wrappers from Accelerate's own clips, which unscale every optimizer that it knows."""
        optimizers, ours = self._optimizers, self._wrappers  # type: ignore[has-type]
        self._optimizers = [optimizer for optimizer in optimizers if optimizer not in ours]
        try:
            yield
        finally:
            self._optimizers = optimizers


def _check_trainer(accelerator: Accelerator, wrapper: Any) -> None:
    """Refuse state that Transformers' Trainer would hang on, or lose, at its first checkpoint."""
    groups = wrapper.groups
    is_divided = groups.splits_model or (wrapper.optimizer.grads.sharded and group_size(groups.data) > 1)
    if is_divided and _is_in_trainer(accelerator):
        raise ValueError(
            "Transformers' Trainer saves from its first rank alone, which holds only a part of this state. "
            "Use MegatronFusedAdam on a whole model, or a loop of your own with accelerator.save_state"
        )


def _check_trainer_under_fsdp(accelerator: Accelerator, wrapper: Any) -> None:
    """Refuse unsharded parameters, since the Trainer then clips without calling the accelerator."""
    plain = [param for param in params_of(wrapper) if param.requires_grad and not is_dtensor(param)]
    if plain and _is_in_trainer(accelerator):
        raise ValueError(
            f"FSDP2 ignores {name_of(wrapper, plain[0])}, so Transformers' Trainer would clip the gradients "
            "before they are averaged and unscaled. Freeze the ignored_modules, or let FSDP2 shard them"
        )


def _is_in_trainer(accelerator: Accelerator) -> bool:
    """Whether Transformers' Trainer is training with this accelerator, which has no reference to it."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return False
    trainers = (each for each in gc.get_objects() if issubclass(type(each), module.Trainer))
    return any(vars(each).get("accelerator") is accelerator and each.is_in_train for each in trainers)
