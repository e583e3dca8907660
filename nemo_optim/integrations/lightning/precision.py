"""Lightning's precision plugin for optimizers that unscale, clip and skip by themselves."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nemo_optim.diagnostics import WarnOnce
from nemo_optim.integrations.lightning.steppers import CLIP_SOURCE, Stepper, unwrap
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.scaling import amp
from nemo_optim.scaling.grad_scaler import GradScaler

_PRECISIONS = ("16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true")
_ALIASES = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true"}
_NEVER = sys.maxsize
_STILL_SCALED = (
    "In on_before_optimizer_step and configure_gradient_clipping, fp16 gradients are still multiplied by "
    "trainer.scaler.get_scale(), as unscaling would lose their small values. self.clip_gradients and the "
    "optimizer's last_step.grad_norm account for that."
)


class FusedPrecision(Precision):
    """Unscales once, clips once and skips a step that overflowed, with our optimizers and with torch's.

    After each step the optimizer's `last_step` has the unscaled `grad_norm`, and whether it was `skipped`.

    Args:
        precision: "16-mixed", "bf16-mixed", "16-true", "bf16-true" or "32-true".
        scaler: Ours or torch's. By default the two fp16 precisions get a `nemo_optim.GradScaler`, and the
            others none.
    """

    def __init__(self, precision: str | int, scaler: torch.amp.GradScaler | None = None) -> None:
        name: Any = _ALIASES.get(str(precision), precision)
        if name not in _PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
        amp.check_scaler(scaler)
        self.precision, self.scaler = name, scaler
        self._casts = HalfPrecision(name) if name in ("16-true", "bf16-true") else Precision()
        self._trainer: Trainer | None = None
        self._steppers: dict[Optimizer, Stepper] = {}
        self._waiting: list[LRSchedulerConfig] = []
        self._had_backward, self._warn_once = False, WarnOnce()

    def connect(
        self, model: Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[Module, list[Optimizer], list[Any]]:
        self._trainer = next(m for m in model.modules() if isinstance(m, LightningModule)).trainer
        if self.scaler is None and self.precision.startswith("16"):
            self.scaler = GradScaler(self._device)
        self._steppers = {opt: stepper for opt, stepper in self._steppers.items() if opt in optimizers}
        self._had_backward = False
        for optimizer in optimizers:
            grads = self._stepper(optimizer).grads
            if grads.sharded and isinstance(model, DistributedDataParallel):
                raise ValueError(
                    f"{type(grads.optimizer).__name__} reduces the gradients itself, and DDP would reduce "
                    "them again. Pass Trainer(strategy=Zero2Strategy()), from "
                    "nemo_optim.integrations.lightning"
                )
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        self._release_schedulers()

    def convert_module(self, module: Module) -> Module:
        return self._casts.convert_module(module)

    def convert_input(self, data: Any) -> Any:
        return self._casts.convert_input(data)

    def tensor_init_context(self) -> AbstractContextManager:
        return self._casts.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager:
        return self._casts.module_init_context()

    def forward_context(self) -> AbstractContextManager:
        if not self.precision.endswith("mixed"):
            return self._casts.forward_context()
        return torch.autocast(
            self._device.type, torch.float16 if self.precision == "16-mixed" else torch.bfloat16
        )

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        self._had_backward = True
        return super().pre_backward(tensor if self.scaler is None else self.scaler.scale(tensor), module)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: int | float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        """Have the optimizer's next step clip, when its gradients are complete."""
        grads = self._stepper(optimizer).grads
        by_value = gradient_clip_algorithm == GradClipAlgorithmType.VALUE
        if clip_val > 0:
            (grads.request_clamp if by_value else grads.request_clip)(clip_val, CLIP_SOURCE)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self.clip_gradients(optimizer, clip_val, GradClipAlgorithmType.NORM)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self.clip_gradients(optimizer, clip_val, GradClipAlgorithmType.VALUE)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        stepper, any_gradients = self._stepper(optimizer), False

        def evaluate() -> tuple[Any, bool]:
            nonlocal any_gradients
            result = closure()
            # A window's last batch may have returned None after others that did not.
            any_gradients = self._had_backward or not model.automatic_optimization
            stepper.grads.set_loss_scale(
                amp.current_scale(self.scaler, self._device) if any_gradients else None
            )
            if _looks_at_gradients(model) and not stepper.grads.remove_loss_scale():
                self._warn_once(_STILL_SCALED)
            self._after_closure(model, optimizer)
            return result, any_gradients

        self._release_schedulers()
        result = stepper.step(evaluate, **kwargs)
        self._had_backward = False
        torch.clear_autocast_cache()  # in manual optimization, it would keep casts of the old weights
        skipped = stepper.grads.last_step.skipped
        if any_gradients and self.scaler is not None:
            amp.report_found_inf(stepper.optimizer, self.scaler, skipped)
            amp.update_scale(self.scaler, [s.grads for s in self._all_steppers() if s is not stepper])
        if model.automatic_optimization:
            self._hold_schedulers(model.trainer, skipped)
        return result

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None:
            self.scaler.load_state_dict(state_dict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for index, wrapper in self._with_masters():
            checkpoint["optimizer_states"][index] = wrapper.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if stock := checkpoint.get(MixedPrecision.__qualname__):
            self.load_state_dict(stock)
        if self._trainer is not None and self._trainer.state.fn == TrainerFn.FITTING:
            states = checkpoint.get("optimizer_states", [])
            for index, wrapper in self._with_masters():
                # Lightning is about to load this state itself, which rounds all of it to the weights' dtype.
                reload = partial(_load_once, wrapper, states[index : index + 1])
                wrapper.optimizer.register_load_state_dict_post_hook(reload)

    @property
    def _device(self) -> torch.device:
        if self._trainer is None:  # a forward pass before any run
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return self._trainer.strategy.root_device

    def _stepper(self, optimizer: Optimizer) -> Stepper:
        """Make a stepper on demand, as a callback may replace the optimizers."""
        if (optimizer := unwrap(optimizer)) not in self._steppers:
            stepper, strategy = Stepper(optimizer), self._trainer and self._trainer.strategy
            if stepper.with_masters and isinstance(strategy, ModelParallelStrategy):
                raise ValueError(
                    f"ModelParallelStrategy saves and loads {type(optimizer).__name__} directly, and would "
                    "lose the fp32 masters that 16-bit weights need. In configure_optimizers, put "
                    "MixedPrecisionOptimizer around it, or use MegatronFusedAdam"
                )
            self._steppers[optimizer] = stepper
        return self._steppers[optimizer]

    def _all_steppers(self) -> list[Stepper]:
        return [] if self._trainer is None else list(map(self._stepper, self._trainer.optimizers))

    def _with_masters(self) -> list[tuple[int, MixedPrecisionOptimizer]]:
        return [(index, s.with_masters) for index, s in enumerate(self._all_steppers()) if s.with_masters]

    def _hold_schedulers(self, trainer: Trainer, skipped: Tensor) -> None:
        """Pause the schedulers after a skip, by setting a `frequency` that Lightning never reaches."""
        due = [c for c in trainer.lr_scheduler_configs if c.interval == "step" and c.frequency == 1]
        if due and skipped:
            self._waiting = due
            for config in due:
                config.frequency = _NEVER

    def _release_schedulers(self) -> None:
        while self._waiting:
            self._waiting.pop().frequency = 1


def _load_once(wrapper: Optimizer, waiting: list[dict[str, Any]], _: Optimizer) -> None:
    if waiting:
        wrapper.load_state_dict(waiting.pop())


def _looks_at_gradients(model: LightningModule) -> bool:
    """Whether a hook reads the gradients. If none does, the fused step unscales them at no cost."""
    hook, callbacks = "on_before_optimizer_step", model.trainer.callbacks  # type: ignore[attr-defined]
    return (
        is_overridden(hook, model, LightningModule)
        or is_overridden("configure_gradient_clipping", model, LightningModule)
        or any(is_overridden(hook, callback, Callback) for callback in callbacks)
    )
