"""The step in plain torch: the definition that the other backends follow. It runs on any device."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from nemo_optim.kernels import bits, blocks
from nemo_optim.kernels.checks import check_batch, check_tensor
from nemo_optim.kernels.formats import MOMENTS, Moment
from nemo_optim.kernels.interface import Batch, Coefficients, StepDecision, Update, widest_float

_FP32 = torch.finfo(torch.float32)
_CHUNK_SIZE = {"cpu": 1 << 16, "cuda": 1 << 24}
"""Elements handled at a time, which bounds the temporaries. Devices that trace a graph get full tensors."""


class TorchBackend:
    on_host = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def measure(self, grads: list[Tensor], counted: list[bool], inv_scale: Tensor) -> Tensor:
        total = torch.zeros((), dtype=widest_float(self._device), device=self._device)
        for grad, is_counted in zip(grads, counted, strict=True):
            check_tensor(grad, "gradient")
            for _, (chunk,) in _chunks([grad]):
                total += (chunk.float() * inv_scale).square_().sum(dtype=total.dtype) * is_counted
        return total

    def prepare(self, batch: Batch) -> Update:
        check_batch(batch)
        return partial(_update, batch)


def _update(batch: Batch, hyperparams: Tensor, decision: StepDecision) -> None:
    for row, tensors in enumerate(zip(*batch.columns(), strict=True)):
        step = batch.steps[row].add_(~decision.found_inf)
        coefficients = _decide(hyperparams[batch.groups[row]], step)
        for start, chunk in _chunks(list(tensors)):
            own = slice(start // blocks.BLOCK, blocks.count_blocks(start + chunk[0].numel()))
            scales = [column[row][own] if column else None for _, column in batch.moments()]
            _update_chunk(chunk, scales, batch.offsets[row] + start, coefficients, decision)


def _decide(hyperparams: Tensor, step: Tensor) -> Coefficients:
    lr, one_minus_beta1, one_minus_beta2, log_beta1, log_beta2, eps, l2, decay = hyperparams.unbind()
    step_size = lr / -torch.expm1(step * log_beta1)
    rsqrt_correction2 = 1 / torch.sqrt(-torch.expm1(step * log_beta2))
    values = one_minus_beta1, one_minus_beta2, eps, l2, lr * decay, step_size, rsqrt_correction2, step
    return Coefficients(*(value.float() for value in values))


def _update_chunk(
    tensors: list[Tensor], scales: list[Tensor | None], start: int, c: Coefficients, decision: StepDecision
) -> None:
    weight, grad, *moments, master = tensors

    def store(target: Tensor, value: Tensor) -> None:
        target.copy_(torch.where(decision.found_inf, target, value.to(target.dtype)))

    p, (m, v) = bits.read_master(weight, master), map(_read_moment, MOMENTS, moments, scales)
    finite = torch.where(p.isfinite(), p, 0.0)  # weight decay must not turn an infinite weight into NaN
    g = grad.float() * decision.grad_scale + c.l2 * finite
    m = (m - c.one_minus_beta1 * m) + c.one_minus_beta1 * g
    v = (v - c.one_minus_beta2 * v) + c.one_minus_beta2 * g * g
    p = p - (c.decay * finite + c.step_size * m / (bits.exact_sqrt(v) * c.rsqrt_correction2 + c.eps))

    for which, value in enumerate((m, v)):
        for target, rounded in _round_moment(which, value, moments[which], scales[which], start, c.step):
            store(target, rounded)
    if master.dtype == torch.int16:
        p, remainder = bits.split_master(p)
        store(master, remainder)
    elif master.dtype != weight.dtype:
        store(master, p)
    store(weight, p)


def _read_moment(moment: Moment, stored: Tensor, scales: Tensor | None) -> Tensor:
    return stored.float() if scales is None else blocks.dequantize(moment.code, stored, scales)


def _round_moment(
    which: int, value: Tensor, stored: Tensor, scales: Tensor | None, start: int, step: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Return each tensor of the first or second moment, with its new value. Each takes half of the noise."""
    if stored.dtype == torch.float32:
        return [(stored, _flush_subnormal(value))]
    index = torch.arange(start, start + value.numel(), device=value.device)
    noise = (bits.rounding_noise(index, step) >> 16 * which) & 0xFFFF
    if scales is None:
        return [(stored, _flush_subnormal(bits.round_stochastically(value, noise.view(value.shape))))]
    return list(zip((stored, scales), blocks.quantize(MOMENTS[which].code, value, noise), strict=True))


def _flush_subnormal(moment: Tensor) -> Tensor:
    """Flush subnormal numbers to zero. A decaying moment would stay subnormal, which slows a CPU down.

    An 8-bit moment is flushed a block at a time, as it is quantized.
    """
    return torch.where(moment.abs() < _FP32.tiny, 0.0, moment)


def _chunks(tensors: list[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
    """Yield matching chunks of tensors of one shape, each with the index of its first element."""
    size, limit = tensors[0].numel(), _CHUNK_SIZE.get(tensors[0].device.type)
    if limit is None or size <= limit or not all(tensor.is_contiguous() for tensor in tensors):
        yield 0, tensors
        return
    for start in range(0, size, limit):
        yield start, [tensor.view(-1)[start : start + limit] for tensor in tensors]
