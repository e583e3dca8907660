"""Loss scaling and exact 16-bit gradients for `hivemind.Optimizer`."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.grads import is_ours
from nemo_optim.grads.base import multiply, reciprocal
from nemo_optim.grads.plain import total_norm
from nemo_optim.optimizer_utils import params_of
from nemo_optim.scaling import accumulating
from nemo_optim.scaling.grad_scaler import GradScaler

try:
    import hivemind
    from hivemind.optim.grad_averager import GradientAverager
except ModuleNotFoundError as error:
    if error.name != "hivemind":
        raise
    raise ModuleNotFoundError(
        'Install hivemind: pip install "nemo-optim[hivemind]"', name="hivemind"
    ) from None

__all__ = ["AccumulatingGradScaler", "fp32_grad_averager"]

_LOAD = "load_accumulators_into_averager_"
_AVERAGERS: WeakKeyDictionary[Optimizer, GradientAverager] = WeakKeyDictionary()
"""The averager that holds each inner optimizer's unscaled gradients."""
_FP16_WARNING = (
    "hivemind averages these gradients in fp16, which loses the small values that scaling protects. "
    "Pass grad_averager_factory=nemo_optim.integrations.hivemind.fp32_grad_averager."
)


def fp32_grad_averager(parameters: Iterable[Tensor], **options: Any) -> GradientAverager:
    """Average in fp32, whatever the dtype of the model. Pass this function as `grad_averager_factory`.

    hivemind's default averages in the model's dtype. In fp16 that loses the small values that scaling
    protects, and an offloaded optimizer, whose weights are fp32, cannot take 16-bit gradients at all.
    """
    params = tuple(parameters)
    buffers = [torch.zeros(param.shape, dtype=torch.float32, device="cpu") for param in params]
    return GradientAverager(params, averaged_grads=buffers, **options)


class AccumulatingGradScaler(accumulating.AccumulatingGradScaler, hivemind.GradScaler, GradScaler):
    """`nemo_optim.AccumulatingGradScaler`, in the form that `hivemind.Optimizer` accepts.

    It takes the arguments of `GradScaler`. Every peer has a scale of its own.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "process_group" in kwargs:
            raise TypeError("Each hivemind peer has its own scale. Leave process_group out")
        super().__init__(*args, **kwargs)
        self._warned = False

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Pass a local step, with its `batch_size` if any, to the `hivemind.Optimizer`."""
        if not (self.in_global_step() and optimizer in _AVERAGERS):
            return super().step(optimizer, *args, **kwargs)
        averager = _AVERAGERS[optimizer]
        try:
            with averager.get_tensors() as grads, _with_averaged_grads(optimizer, grads):
                accumulating.take_step(optimizer, scale=None, overflowed=False)
        finally:
            vars(averager).pop(_LOAD, None)
        return True

    def check_outer(self, optimizer: Any) -> None:
        if isinstance(optimizer, hivemind.Optimizer) and optimizer.use_local_updates:
            raise ValueError(
                "With use_local_updates=True no gradients accumulate. Use nemo_optim.GradScaler, or leave "
                "use_local_updates out"
            )

    def agree_across_ranks(self, *flags: bool) -> list[bool]:
        return list(flags)

    def unscale_window(self, optimizer: Any, window: accumulating.ClosedWindow) -> None:
        """Move the window to the averager's buffers and unscale it there. The inner step reads only those."""
        if not isinstance(optimizer, hivemind.Optimizer):
            return super().unscale_window(optimizer, window)
        self.check_outer(optimizer)
        if self.accumulation.waiting.pop(optimizer.opt, None) is None:
            return
        averager = optimizer.grad_averager
        getattr(type(averager), _LOAD)(averager)
        # hivemind loads again when a round of averaging fails. By then `.grad` is zero, or, in a delayed
        # step, holds the next window, scaled and perhaps overflowed.
        setattr(averager, _LOAD, lambda: None)
        _AVERAGERS[optimizer.opt] = averager
        with averager.get_tensors() as grads:
            if window.scale is not None:
                if not self._warned and any(grad.dtype == torch.float16 for grad in grads):
                    self._warned = True
                    warnings.warn(_FP16_WARNING, stacklevel=2)
                multiply(list(grads), reciprocal(window.scale))
            # Without reuse_grad_buffers, hivemind's own sum can overflow where no `.grad` did.
            self.accumulation.overflowed |= not math.isfinite(total_norm(grads))

    def discard_window(self, optimizer: Any) -> None:
        super().discard_window(optimizer)
        if isinstance(optimizer, hivemind.Optimizer) and optimizer.grad_averager.local_times_accumulated:
            optimizer.grad_averager.reset_accumulated_grads_()
            optimizer.tracker.report_local_progress(optimizer.local_epoch, samples_accumulated=0)


@contextmanager
def _with_averaged_grads(optimizer: Optimizer, grads: Sequence[Tensor]) -> Iterator[None]:
    """Give an optimizer the averaged gradients: as `main_grad` where `.grad` would round them."""
    attached: list[Any] = []
    for param, grad in zip(params_of(optimizer), grads, strict=True):
        if grad.dtype != param.dtype and is_ours(optimizer):
            attached.append(param)
            attached[-1].main_grad = grad.to(param.device)
        elif param.grad is not None and param.grad is not grad:  # if offloaded, `.grad` is the buffer
            param.grad.copy_(grad)
    try:
        yield
    finally:
        for param in attached:
            del param.main_grad
