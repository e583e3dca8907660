"""The gradients of another library's optimizer, which are unscaled and clipped in place before its step."""

import math
from collections.abc import Iterable
from itertools import compress

import torch
from torch import Tensor

from nemo_optim.grads.base import NO_SCALE, GradList, Grads, multiply
from nemo_optim.kernels.interface import widest_float
from nemo_optim.parallel.dtensors import local_gradients
from nemo_optim.parallel.fsdp import shard_plan
from nemo_optim.parallel.model import ModelParallelism


class PlainGrads(Grads):
    def collect(self) -> GradList:
        found = GradList([], [], [])
        for index, group in enumerate(self.optimizer.param_groups):
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if grad.is_sparse:
                    param.grad = grad.coalesce()
                    grad = param.grad.values()
                found.params.append(param)
                found.tensors.append(grad)
                found.groups.append(index)
        found.tensors[:] = local_gradients(found.params, found.tensors)
        return found

    @torch.no_grad()
    def prepare(self) -> bool:
        found = self.collect()
        norm, decision = self.decide(found, NO_SCALE)
        self.record_step(norm, decision.found_inf, NO_SCALE)
        if decision.found_inf:
            return False
        if self._inv_loss_scale is not None or self._limit < math.inf:
            multiply(found.tensors, decision.grad_scale)
        return True

    def _measure(self, found: GradList, inv_scale: Tensor, found_inf: Tensor | None, local: bool) -> Tensor:
        norm = self._norm_of(found.tensors, inv_scale)
        if found_inf is not None:
            norm = norm.masked_fill(found_inf > 0, math.inf)
        if local or (plan := shard_plan(self.optimizer, ModelParallelism())) is None:
            return norm
        scope = plan.scope(found.params)
        own = norm if all(scope.counted) else self._norm_of(compress(found.tensors, scope.counted), inv_scale)
        total = own.to(widest_float(self.device)).square() + 0 * norm
        scope.all_reduce(total)
        return total.sqrt().float()

    def _norm_of(self, grads: Iterable[Tensor], inv_scale: Tensor) -> Tensor:
        return total_norm(grads).to(self.device, torch.float32) * inv_scale


@torch.no_grad()
def total_norm(grads: Iterable[Tensor]) -> Tensor:
    """Return the L2 norm of some tensors. It is computed in fp32 for 16-bit ones, which could overflow."""
    wide = [g if g.itemsize >= 4 else torch.linalg.vector_norm(g, dtype=torch.float32) for g in grads]
    return torch.nn.utils.get_total_norm(wide)
