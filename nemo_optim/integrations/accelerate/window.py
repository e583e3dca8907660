"""Reduces an accumulation window's gradients across ranks: at the step, or earlier if the loop reads them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from nemo_optim.integrations.accelerate.groups import ProcessGroups
from nemo_optim.optimizer_utils import params_of
from nemo_optim.parallel import reduce_data_parallel_grads, sum_sequence_parallel_grads
from nemo_optim.parallel.agreement import all_reduce_max
from nemo_optim.parallel.dtensors import is_dtensor
from nemo_optim.parallel.gradients import gradients_of, is_sequence_parallel
from nemo_optim.parallel.model import group_rank, group_size
from nemo_optim.scaling import amp
from nemo_optim.torch_internals import version_of


class Window:
    def __init__(self, groups: ProcessGroups, bucket_cap_mb: float) -> None:
        self._groups, self._optimizer, self._bucket_cap_mb = groups, groups.optimizer, bucket_cap_mb
        self._reduced: list[tuple[Tensor | None, int]] | None = None
        """The gradients and their versions, if they were reduced ahead of the step."""
        self.norm_shown: Tensor | None = None
        """The norm that `clip_grad_norm_` returned. Kept until the window is stepped or dropped."""

    def complete(self) -> None:
        """Sum the sequence-parallel gradients, then average those that nobody else averages."""
        groups, grads, params = self._groups, self._optimizer.grads, params_of(self._optimizer)
        if grads.parallelism.group() is not groups.model:
            raise RuntimeError("megatron-core's groups have changed. Set them up before AcceleratedOptimizer")
        candidates = [] if grads.sharded or group_size(groups.data) == 1 else params
        pending = [param for param in candidates if param not in groups.under_ddp and not is_dtensor(param)]
        if pending and self._still_reduced():
            pending = []
        self._reduced = None
        if group_size(groups.tensor) > 1:
            sum_sequence_parallel_grads(params, groups.tensor)
        if pending:
            reduce_data_parallel_grads(pending, groups.data, bucket_cap_mb=self._bucket_cap_mb)

    def norm(self, scaler: GradScaler | None) -> Tensor:
        """Return the norm that the coming step will find. It changes no gradient's scale."""
        with self._completed_early():
            self.norm_shown = self._optimizer.grads.norm(amp.read_scale(self._optimizer, scaler))
        return self.norm_shown.clone()

    def unscale(
        self, scaler: GradScaler | None, clamped: Collection[Tensor] = (), bound: float = 0.0
    ) -> None:
        with self._completed_early():
            if not amp.is_unscaled(self._optimizer, scaler):
                amp.unscale(self._optimizer, scaler)
            if clamped:
                self._optimizer.grads.clamp(bound, clamped)

    def drop(self, scaler: GradScaler | None) -> None:
        """Discard the window. If it overflowed and the loop left out the step, the scale still backs off."""
        norm = self.norm(scaler) if amp.is_unscaled(self._optimizer, scaler) else self.norm_shown
        if norm is not None:
            amp.report_found_inf(self._optimizer, scaler, ~norm.isfinite())
            amp.mark_stepped(self._optimizer, scaler)
        self.norm_shown = self._reduced = None

    @contextmanager
    def _completed_early(self) -> Iterator[None]:
        """Reduce the gradients for this block, in a way that allows more backward passes before the step."""
        self.complete()
        try:
            yield
        finally:
            if group_rank(self._groups.tensor):  # one rank keeps the sum, so summing again changes nothing
                for grad in gradients_of(filter(is_sequence_parallel, params_of(self._optimizer))):
                    if grad is not None:
                        grad.detach().zero_()
            self._reduced = self._versions()

    def _versions(self) -> list[tuple[Tensor | None, int]]:
        return [(g, 0 if g is None else version_of(g)) for g in gradients_of(params_of(self._optimizer))]

    def _still_reduced(self) -> bool:
        """Whether no rank has changed a gradient since the early reduction. Collective."""
        if self._reduced is None:
            return False
        now, before = ([(id(g), number) for g, number in seen] for seen in (self._versions(), self._reduced))
        (changed,) = all_reduce_max([now != before], self._optimizer.grads.device, self._groups.data)
        if changed and self._groups.spreads_experts:
            raise RuntimeError(
                "The gradients changed after they were reduced for the accelerator's clip or unscale, and "
                "an expert's cannot be reduced twice. Use prepare_clip_grad_norm, which waits for the step"
            )
        return not changed
