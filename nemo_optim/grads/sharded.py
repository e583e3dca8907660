"""Sharded gradients: this rank's slices of their sum over the data-parallel ranks."""

import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.diagnostics import naming_errors
from nemo_optim.grads.base import NO_SCALE, GradList, LossScale, clip_factor
from nemo_optim.grads.local import LocalGrads
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.interface import StepDecision
from nemo_optim.kernels.metadata import TensorList
from nemo_optim.parallel.model import ModelParallelism, NormScope
from nemo_optim.parallel.reducer import GradientReducer


class ShardedGrads(LocalGrads):
    """The gradients of a `DistributedFusedAdam`. Unscaling and averaging are deferred to the step.

    It also stores the clip that apex's `clip_grad_norm` requests. That limit refers to the gradients at the
    time of the call, even if they are unscaled afterward.
    """

    sharded = True

    def __init__(
        self,
        optimizer: Optimizer,
        max_norm: float | None,
        kernels: Kernels,
        parallelism: ModelParallelism,
        reducer: GradientReducer,
    ) -> None:
        super().__init__(optimizer, max_norm, kernels, parallelism)
        self.reducer, self.data = reducer, reducer.layout.data
        self._counted: set[Tensor] | None = None
        """The parameters to count, while a norm is being measured over only some."""
        self._forget()

    def clear(self) -> None:
        super().clear()
        self.reducer.clear()
        self.reducer.listen()
        self._forget()

    def _forget(self) -> None:
        self.unscaled_by: Tensor | None = None
        self._unscaled_version = -1
        self._known_norm: tuple[int, Tensor] | None = None
        """The cached norm, after the `reducer.version` at which it was measured."""
        self._stored_limit: Tensor | None = None
        self._clipped_by: set[Tensor] | None = None
        """The parameters that `clip_grad_norm` was given, or None for all."""
        self._stepped = False

    def sync(self, early_only: bool = False) -> None:
        """Reduce the outstanding gradients. With `early_only`, leave those that stay full until the step."""
        self.data.check_disjoint(self.parallelism)
        with self.lock, torch.inference_mode(False), naming_errors(self.optimizer):
            if self.reducer.listen():
                self.warn_once(
                    "Another DistributedFusedAdam or DistributedMuon has been taking these parameters' "
                    "gradients."
                )
            self.reducer.sync(early_only)
            # Not earlier: a rank whose backward pass reached only new parameters first owes a round.
            if not early_only and self.reducer.layout.adopt_new_params():
                self.reducer.listen()
                self.reducer.sync()

    def collect(self) -> GradList:
        self.sync()
        layout, found = self.reducer.layout, GradList([], TensorList(), [])
        groups = {
            p: index for index, group in enumerate(self.optimizer.param_groups) for p in group["params"]
        }
        for bucket in layout.buckets:
            for fragment, grad in zip(bucket.own, self.reducer.slices.own_grads(bucket), strict=True):
                if fragment.param in groups:
                    found.params.append(fragment.param)
                    found.tensors.append(grad)
                    found.groups.append(groups[fragment.param])
        return found

    def norm_of(self, params: Collection[Tensor] | None, force: bool = False) -> Tensor:
        """Return the norm of some parameters' gradients. With None, return that of all, which is cached."""
        if params is not None:
            return self._norm_over(set(params), NO_SCALE)
        self.sync()
        if force or self._known_norm is None or self._known_norm[0] != self.reducer.version:
            self._known_norm = self.reducer.version, self.norm()
        return self._known_norm[1].clone()

    def unscale(self, inv_scale: Tensor) -> Tensor:
        """Record the factor for the step. It multiplies an earlier one, unless new gradients came since."""
        self.sync()
        factor = inv_scale.detach().to(self.device, torch.float32, copy=True).reshape(())
        repeated = self.unscaled_by is not None and self._unscaled_version == self.reducer.version
        self.unscaled_by = self._unscaled(factor) if repeated else factor
        self._unscaled_version = self.reducer.version
        return ~self.norm_of(None, force=True).isfinite()

    def rescale(self, factor: Tensor) -> None:
        super().rescale(factor)
        self._known_norm = None

    def clamp(self, bound: float, params: Collection[Tensor]) -> None:
        super().clamp(bound, params)
        self._known_norm = None

    def request_stored_clip(self, limit: float, params: Collection[Tensor] | None) -> None:
        """Have the next step clip by the norm of some parameters, or of all. The smallest limit applies."""
        chosen = None if params is None else set(params)
        if not 0 < limit < math.inf:
            return
        if self._stored_limit is not None and _ids(chosen) != _ids(self._clipped_by):
            raise ValueError(
                "This step is already clipped by the norm of other parameters, and there is one clip for all "
                "gradients. Call clip_grad_norm with the same parameters, or use grad_norm to only measure"
            )
        stored = torch.full((), limit, dtype=torch.float32, device=self.device)
        stored = stored if self.unscaled_by is None else stored / self.unscaled_by
        self._stored_limit = stored if self._stored_limit is None else stored.minimum(self._stored_limit)
        self._clipped_by = chosen

    def check_one_clip(self, source: str) -> None:
        """Raise if a trainer's request and `clip_grad_norm` have set different limits."""
        if self._limit < math.inf and self._stored_limit is not None:
            own = float(self._true_limit(self._stored_limit, self._with_requests(NO_SCALE)))
            if not math.isclose(own, self._limit, rel_tol=1e-6):
                raise ValueError(
                    f"{source} asks for a limit of {self._limit}, but the optimizer's clip_grad_norm asked "
                    f"for {own:g}, and gradients are clipped once. Set the limit in one place"
                )

    def decide(self, found: GradList, scale: LossScale) -> tuple[Tensor, StepDecision]:
        if self._stepped:
            self.warn_once(
                "This step's gradients include the last step's. Only the optimizer's zero_grad() clears "
                "them; the model's does not."
            )
        norm, decision = super().decide(found, scale)
        if self._stored_limit is None:
            return norm, decision
        scale = self._with_requests(scale)
        limit = self._true_limit(self._stored_limit, scale)
        deciding = norm if self._clipped_by is None else self._norm_over(self._clipped_by, scale)
        factor = self._inv_scale(scale) * clip_factor(deciding, limit)
        return norm, decision._replace(grad_scale=factor.minimum(decision.grad_scale))

    def record_step(self, norm: Tensor, skipped: Tensor, scale: LossScale) -> None:
        super().record_step(norm, skipped, scale)
        self.reducer.slices.end_step()
        self._stored_limit, self._known_norm, self._stepped = None, None, True

    def _unscaled(self, value: Tensor) -> Tensor:
        return value if self.unscaled_by is None else value * self.unscaled_by

    def _true_limit(self, stored: Tensor, scale: LossScale) -> Tensor:
        return stored * self._unscaled(super()._inv_scale(scale))

    def _inv_scale(self, scale: LossScale) -> Tensor:
        return self._unscaled(super()._inv_scale(scale)) * self.reducer.factor

    def _norm_over(self, params: set[Tensor], scale: LossScale) -> Tensor:
        with self.lock:
            self._counted = params
            try:
                return self.norm(scale)
            finally:
                self._counted = None

    def _scope(self, params: list[Tensor], local: bool) -> NormScope:
        scope = self.data.norm_scope(self.parallelism, params)
        if self._counted is None:
            return scope
        counted = [c and param in self._counted for c, param in zip(scope.counted, params, strict=True)]
        return NormScope(counted, scope.groups)


def _ids(params: set[Tensor] | None) -> set[int] | None:
    return None if params is None else set(map(id, params))
