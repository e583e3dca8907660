"""The optimizer that Megatron's loop calls. It steps all parts of the model under one norm and one skip."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer.optimizer import ChainedOptimizer
from torch import Tensor

from nemo_optim.grads.base import GradList, Grads, LastStep, LossScale, reciprocal
from nemo_optim.integrations.megatron.adam import PartAdam
from nemo_optim.integrations.megatron.options import refusal
from nemo_optim.integrations.megatron.parts import Part, refuse_half_step
from nemo_optim.kernels.interface import StepDecision
from nemo_optim.optimizers.base import ClippingOptimizer


class _JointGrads(Grads):
    """The gradients of all parts. Each part sums its squares over its own ranks."""

    def __init__(self, optimizer: ClippingOptimizer, adams: list[PartAdam]) -> None:
        super().__init__(optimizer)
        self._parts = [adam.grads for adam in adams]
        self.kernels = self._parts[0].kernels
        self.skip_threshold = math.inf

    @property
    def device(self) -> torch.device:
        return self._parts[0].device

    def collect(self) -> GradList:
        self.by_part = [grads.collect() for grads in self._parts]
        return GradList(*(list(chain(*columns)) for columns in zip(*self.by_part, strict=True)))

    def decide(self, found: GradList, scale: LossScale) -> tuple[Tensor, StepDecision]:
        norm, decision = super().decide(found, scale)
        self.too_large = norm > self.skip_threshold
        return norm, decision

    def _measure(self, found: GradList, inv_scale: Tensor, found_inf: Tensor | None, local: bool) -> Tensor:
        return reduce(torch.hypot, (grads.norm(LossScale(inv_scale, found_inf)) for grads in self._parts))


class _JointStep(ClippingOptimizer):
    """Our one step, over the Adams of all parts."""

    grads: _JointGrads  # type: ignore[assignment]

    def __init__(self, adams: list[PartAdam], gather_after: dict[PartAdam, Any]) -> None:
        self._adams, self._gather_after = adams, gather_after
        self.grads = _JointGrads(self, adams)
        super().__init__([{"params": []}], {})

    def apply_update(self, found: GradList, decision: StepDecision) -> None:
        decision = StepDecision(decision.grad_scale, decision.found_inf | self.grads.too_large)
        # Until a step has been taken, Megatron's loop keeps the hooks off that would wait for this gather.
        gather_after = {} if self._gather_after and decision.found_inf else self._gather_after
        for adam, grads in zip(self._adams, self.grads.by_part, strict=True):
            if grads.params:
                adam.apply_update(grads, decision)
            if chunk := gather_after.get(adam):
                chunk.start_param_sync(force_dispatch=True)


class FusedChainedOptimizer(ChainedOptimizer):
    """Megatron's chain of optimizers, with our step in place of its own."""

    prepare_grads = step_with_ready_grads = refuse_half_step

    def __init__(self, parts: list[Part], model_chunks: Sequence[Any]) -> None:
        super().__init__(parts)
        self._adams = [part.optimizer for part in parts]
        gather_after = {}
        if self.config.overlap_param_gather_with_optimizer_step:
            # The parts are the first chunk, the other chunks, and any experts, which all chunks may have.
            gather_after[self._adams[0 if len(parts) == 2 else -1]] = model_chunks[0]
        self._joint = _JointStep(self._adams, gather_after)
        groups = [part.data_parallel_group for part in parts if self.config.use_distributed_optimizer]
        sharded = any(group.size() > 1 for group in groups)
        self._gathered = [c for c in model_chunks if sharded and not c.ddp_config.overlap_param_gather]
        self._frozen = [p for chunk in model_chunks for p in chunk.parameters() if not p.requires_grad]

    @property
    def backend(self) -> str:
        return self._joint.backend

    @property
    def last_step(self) -> LastStep:
        return self._joint.last_step

    @torch.no_grad()
    def step(self) -> tuple[bool, float | None, int | None]:
        """Take one step, or skip it on all ranks. Returns whether it was taken, the norm and the zeros."""
        config, grads = self.config, self._joint.grads
        scalers = [part.grad_scaler for part in self.chained_optimizers if part.grad_scaler]
        if any(param.requires_grad for param in self._frozen):
            grads.warn_once(
                "A parameter was unfrozen after the optimizer was built, and is not trained. Build "
                "Megatron's DistributedDataParallel and the optimizer again."
            )
        grads.max_norm = max(config.clip_grad, 0.0)
        grads.skip_threshold = getattr(config, "grad_norm_skip_threshold", math.inf)
        grads.set_loss_scale(self.get_loss_scale() if scalers else None)
        with self._timer("optimizer-inner-step"):
            self._joint.step()
        # A skipped step gathers too, so that the gather is queued before the host waits for the norm.
        with self._timer("params-all-gather"):
            for chunk in self._gathered:
                chunk.start_param_sync()
        norm = self.last_step.grad_norm.item()
        for scaler in scalers:
            scaler.update(not math.isfinite(norm))
        if not math.isfinite(norm):
            return False, None, None
        taken = grads.skip_threshold == math.inf or not grads.too_large
        for group in self.param_groups:
            group["step"] += taken
        return taken, norm, self.count_zeros() if config.log_num_zeros_in_grad else None

    def get_grad_norm(self) -> float:
        """Return the norm of the unscaled gradients, as the next step would find it."""
        return self._joint.grads.norm(LossScale(reciprocal(self.get_loss_scale()))).item()

    def clip_grad_norm(self, clip_grad: float) -> float:
        """Return the norm, and have the next step clip it. `config.clip_grad` must be the same, or 0."""
        self._joint.max_norm = max(self.config.clip_grad, 0.0)
        self._joint.grads.request_clip(clip_grad, "clip_grad_norm")
        return self.get_grad_norm()

    def count_zeros(self) -> int:
        with self._timer("optimizer-count-zeros"):
            return int(sum(adam.grads.count_zeros() for adam in self._adams))

    def reload_model_params(self, state_dict: dict[str, Any] | None = None) -> None:
        """Reset the masters to the weights, or to a model's state dict that may be more precise."""
        if state_dict is not None and not self.config.use_distributed_optimizer:
            raise refusal("load_main_params_from_ckpt", True, "it needs --use-distributed-optimizer")
        super().reload_model_params(state_dict)

    def load_state_dict(self, state_dict: Any) -> None:
        parts = self.chained_optimizers
        if len(parts) == len(state_dict) > 1:  # The parent refuses another number of entries.
            for index, part in enumerate(parts):
                part.check_state_dict(state_dict[index])
        super().load_state_dict(state_dict)

    @contextmanager
    def _timer(self, name: str) -> Iterator[None]:
        timers = self.config.timers
        if timers is not None:
            timers(name, log_level=1).start(barrier=self.config.barrier_with_L1_time)
        yield
        if timers is not None:
            timers(name).stop()
