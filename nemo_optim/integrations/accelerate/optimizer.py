"""The optimizer wrapper that reduces, clips and applies the gradients when accumulation ends."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

import accelerate.optimizer
from accelerate import Accelerator
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.diagnostics import name_of
from nemo_optim.grads.base import LastStep, check_norm_type
from nemo_optim.integrations.accelerate import accelerator as extension
from nemo_optim.integrations.accelerate import fsdp
from nemo_optim.integrations.accelerate.checkpoints import PLACEHOLDER
from nemo_optim.integrations.accelerate.groups import find_groups
from nemo_optim.integrations.accelerate.window import Window
from nemo_optim.optimizer_utils import Params, as_list, params_of
from nemo_optim.optimizers.base import ClippingOptimizer, run_closure
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.parallel.buffers import broadcast_buffers
from nemo_optim.parallel.gradients import bucket_bytes
from nemo_optim.scaling import amp, grad_scaler

_SOURCE = "The clip requested through Accelerate (max_grad_norm in Transformers)"
_REPLACED = (
    "It was given parameters that the optimizer lacks, so the model's may have been replaced since the "
    "optimizer was built, as PEFT does when it loads adapters. Load those first, then build the optimizer"
)


class AcceleratedOptimizer(extension.PreparedByOneAccelerator, accelerate.optimizer.AcceleratedOptimizer):
    """Accelerate's optimizer wrapper, for fused, sharded and model-parallel training.

    Nothing happens on accumulation steps. A real step sums the sequence-parallel gradients, averages over
    the data-parallel ranks unless the optimizer, DDP or FSDP2 does, applies a requested clip, and steps.

    Build it before `accelerator.prepare`, and pass it there. From then on that accelerator prepares, clips
    and saves as this optimizer needs. docs/accelerate.md has the details.

    Args:
        optimizer: One of ours, or any that `MixedPrecisionOptimizer` takes. Its model-parallel groups, or
            else megatron-core's, say how the model is split.
        accelerator: The one that runs the loop.
        scaler: Replaces the accelerator's loss scaler. On a CPU it has none of its own.
        data_parallel_group: By default the optimizer's, else megatron-core's, else all ranks.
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
        bucket_bytes(bucket_cap_mb)
        ours = optimizer if isinstance(optimizer, ClippingOptimizer) else MixedPrecisionOptimizer(optimizer)
        self.optimizer: ClippingOptimizer = ours
        self.accelerator: Any = accelerator
        self.groups = find_groups(ours, data_parallel_group, accelerator.num_processes)
        self.window = Window(self.groups, bucket_cap_mb)
        self.placeholder: dict[str, Any] | None = None
        """What Accelerate writes and reads in place of the state dict, while it saves or loads."""
        extension.install(accelerator, self, scaler)
        # Accelerate's device placement saves and reloads the state, which sharded state does not need.
        super().__init__(ours, device_placement=False, scaler=scaler or accelerator.scaler)

    @property
    def scaler(self) -> GradScaler | None:
        """The accelerator's, as its `backward` scales the loss."""
        return self.accelerator.scaler

    @scaler.setter
    def scaler(self, value: GradScaler | None) -> None:
        self.accelerator.scaler = value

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

    def prepare_clip_grad_norm(self, parameters: Params, max_norm: float, norm_type: float = 2) -> None:
        """Have the next real step clip, once. If several limits are requested, the smallest applies."""
        check_norm_type(norm_type)
        given = set(as_list(parameters))
        own = [param for param in params_of(self) if param.requires_grad]
        if missing := [param for param in own if param not in given]:
            replaced = any(param.requires_grad for param in given - set(own))
            raise ValueError(
                f"The clip leaves out {name_of(self, missing[0])}, but there is one norm over all of an "
                f"optimizer's parameters. {_REPLACED if replaced else 'Pass them all'}"
            )
        self.optimizer.grads.request_clip(max_norm, _SOURCE)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step if this is the window's last micro-batch. Collective. Returns the closure's result."""
        if not self.gradient_state.sync_gradients:
            return None
        loss = run_closure(closure)
        self.window.norm_shown = None
        self.window.complete()
        self._step_with_scaler()
        for model in self.groups.with_buffers:
            broadcast_buffers(model, self.groups.data)
        if self.optimizer.grads.sharded:
            self.optimizer.zero_grad()  # many loops call only the model's, which cannot reach the slices
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.window.drop(self.scaler)
            self.optimizer.zero_grad(*(() if set_to_none is None else (set_to_none,)))

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state dict. For a `DistributedFusedAdam` this is collective."""
        return self.optimizer.state_dict() if self.placeholder is None else self.placeholder

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.placeholder is not None:
            return
        if isinstance(state_dict, dict) and state_dict.keys() == PLACEHOLDER.keys():
            raise ValueError("This state is in one file for each model-parallel rank. Use load_state")
        self.optimizer.load_state_dict(state_dict)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "This optimizer is tied to its accelerator and cannot be copied. Save its state_dict()"
        )

    def _step_with_scaler(self) -> None:
        if amp.has_stepped(self.optimizer, scaler := self.scaler):
            self.accelerator.update_scale()
        if isinstance(scaler, grad_scaler.GradScaler):
            scaler.step(self.optimizer)
        else:  # torch's would do just this, with a FutureWarning
            self.optimizer.step(grad_scaler=scaler)
            amp.mark_stepped(self.optimizer, scaler)
        self.accelerator.update_scale(only_if_all_stepped=True)


def _check_arguments(optimizer: Optimizer, accelerator: Accelerator, scaler: GradScaler | None) -> None:
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"accelerator must be an Accelerator, not a {type(accelerator).__name__}")
    amp.check_scaler(scaler)
    fsdp.check_mode(accelerator)
    if isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
        raise ValueError(extension.WRAPPED_ALREADY)
    if isinstance(optimizer, ClippingOptimizer) and optimizer.grads.sharded and accelerator.device_placement:
        here, there = optimizer.grads.device, accelerator.device
        if there.type not in (here.type, "cuda"):  # a move to a GPU keeps the same parameters
            raise ValueError(
                f"The optimizer keeps its slices on {here}, but the model will move to {there}. Call "
                f"model.to(accelerator.device) before building a {type(optimizer).__name__}"
            )
