"""The gradients that parameters hold, whole or as FSDP's shards, which the fused kernels measure."""

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.grads.base import GradList, Grads
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.metadata import TensorList
from nemo_optim.optimizer_utils import params_of
from nemo_optim.parallel.dtensors import local_gradients
from nemo_optim.parallel.fsdp import ShardPlan, is_empty_fsdp1_shard, shard_plan
from nemo_optim.parallel.gradients import gradients_of
from nemo_optim.parallel.model import ModelParallelism, NormScope
from nemo_optim.torch_internals import enclosing_zero_group


class LocalGrads(Grads):
    def __init__(
        self, optimizer: Optimizer, max_norm: float | None, kernels: Kernels, parallelism: ModelParallelism
    ) -> None:
        super().__init__(optimizer, max_norm)
        self.kernels, self.parallelism = kernels, parallelism
        self._zero_group = enclosing_zero_group()
        """The ranks among which a `ZeroRedundancyOptimizer` has divided the parameters."""
        self._plan: ShardPlan | None = None

    def collect(self) -> GradList:
        self._plan = shard_plan(self.optimizer, self.parallelism)
        found = GradList(TensorList(), TensorList(), [])
        for index, group in enumerate(self.optimizer.param_groups):
            grads = self._gradients(group["params"])
            params = [p for p, grad in zip(group["params"], grads, strict=True) if grad is not None]
            found.params.extend(params)
            found.tensors.extend([grad for grad in grads if grad is not None])
            found.groups.extend([index] * len(params))
        return found

    def _gradients(self, params: list[Tensor]) -> list[Tensor | None]:
        grads = gradients_of(params)
        if getattr(self.optimizer, "use_decoupled_grad", False):
            decoupled = (getattr(param, "decoupled_grad", None) for param in params)
            grads = [usual if own is None else own for own, usual in zip(decoupled, grads, strict=True)]
        if self._plan is None:
            return grads
        if self._plan.has_fsdp1:
            # FSDP1 gives an empty shard no gradient. If that left one rank without state, torch's
            # `get_state_dict` would take a step on that rank alone, which would wait for the others forever.
            grads = [
                param.detach()
                if grad is None and param.requires_grad and is_empty_fsdp1_shard(param)
                else grad
                for param, grad in zip(params, grads, strict=True)
            ]
        return local_gradients(params, grads)

    def unscale(self, inv_scale: Tensor) -> Tensor:
        found_inf = super().unscale(inv_scale)
        if any(grad.dtype == torch.float16 for grad in self.collect().tensors):
            self.warn_once(
                "unscale_() on fp16 gradients loses the small values that scaling protects. Leave the "
                "call out: step() unscales in fp32, and max_norm clips."
            )
        return found_inf

    def clear(self) -> None:
        """Zero each `main_grad` in place, as it belongs to a shared buffer."""
        params = params_of(self.optimizer)
        if main := [grad for param in params if (grad := getattr(param, "main_grad", None)) is not None]:
            torch._foreach_zero_(main)

    def _may_read(self, scalar: Tensor) -> bool:
        return self.kernels.runs_on_host(scalar.device)

    def _measure(self, found: GradList, inv_scale: Tensor, found_inf: Tensor | None, local: bool) -> Tensor:
        scope = self._scope(found.params, local)
        total = self.kernels.measure(found.tensors, scope.counted, inv_scale)
        if found_inf is not None:
            total = total.masked_fill(found_inf > 0, math.inf)
        scope.all_reduce(total)
        # Backends sum in different precisions. Casting to fp32 makes them agree on what overflows.
        return total.float().sqrt_()

    def _scope(self, params: list[Tensor], local: bool) -> NormScope:
        if local:
            return NormScope([True] * len(params), [])
        scope = self._plan.scope(params) if self._plan else self.parallelism.replicated_scope(params)
        return NormScope(scope.counted, [*scope.groups, self._zero_group])
