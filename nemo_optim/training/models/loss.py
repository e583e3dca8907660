"""Computes the output projection and the cross-entropy together, a chunk of tokens at a time.

A chunk's gradients are taken as soon as its loss is known, so its logits are neither kept nor computed twice.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_optim.kernels.cpu.huge_pages import with_huge_pages
from nemo_optim.training.models.compat import matmul_dtype

_CHUNK_BYTES = {"cpu": 2**27, "cuda": 2**29}
"""The size of a chunk's logits. Smaller chunks are slower, as each adds to the whole weight's gradient."""
_PIECE_LOGITS = {"cpu": 2**20, "cuda": 2**28}
"""The softmax takes this many of a chunk's logits at a time, in fp32. On a CPU they stay in the cache."""
_CONVERTED_ROWS = 2048
"""How many rows of the weight, or of its gradient, a CPU converts to fp32 at a time."""


class Targets(NamedTuple):
    labels: Tensor
    """[batch, sequence]"""
    weights: Tensor
    """Each token's factor in the loss, in fp32 and in the same shape."""
    loss_grad: Tensor | float = 1.0
    """The gradient that the loss is expected to get. Any other works too, but in fp16 it must be close:
    this brings the loss scale in before small gradients are rounded away."""


class ChunkedLoss:
    """The weighted sum of the tokens' losses, with the vocabulary split over the tensor-parallel ranks.

    Args:
        vocab_size: The rows of the output weight from here on are padding, which is never predicted.
        compiled: Whether `torch.compile` fuses the elementwise work.
    """

    def __init__(self, vocab_size: int, sequence_parallel: bool, compiled: bool) -> None:
        self._vocab_size, self._sequence_parallel = vocab_size, sequence_parallel
        self._log_sum_exp: Callable[..., Any] = torch.compile(_log_sum_exp) if compiled else _log_sum_exp
        self._differentiate: Callable[..., Any] = (
            torch.compile(_differentiate) if compiled else _differentiate
        )

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Targets) -> Tensor:
        """`hidden` is the last layer's output, as [sequence, batch, width]."""
        if self._sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        if torch.is_grad_enabled():
            return _WithKnownGrads.apply(hidden.flatten(0, 1), weight, targets, self)
        return self.compute(hidden.flatten(0, 1), weight, targets, with_grads=False)[0]

    def compute(
        self, hidden: Tensor, weight: Tensor, targets: Targets, *, with_grads: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the loss, and if asked, `loss_grad` times its gradients for `hidden` and `weight`."""
        dtype = matmul_dtype(hidden.dtype, hidden.device)
        first = parallel_state.get_tensor_model_parallel_rank() * len(weight)
        hidden, rows = hidden.to(dtype), max(0, self._vocab_size - first)
        labels, weights = targets.labels.t().flatten() - first, targets.weights.t().flatten()
        count = math.ceil(len(hidden) * len(weight) * dtype.itemsize / _CHUNK_BYTES[hidden.device.type])
        losses, hidden_grads, weight_grad = [], [], None
        for part, label, factor in _split(math.ceil(len(hidden) / count), hidden, labels, weights):
            logits = _project(part, weight)
            if rows < len(weight):
                logits[:, rows:] = -math.inf
            is_local, column = (label >= 0) & (label < len(weight)), label.clamp(0, len(weight) - 1)[:, None]
            chosen = torch.where(is_local, logits.gather(1, column)[:, 0].float(), 0)
            peak, log_sum = torch.cat([self._log_sum_exp(piece) for (piece,) in _pieces(logits)], dim=1)
            log_sum, chosen = _over_tensor_ranks(log_sum, chosen)
            losses.append(log_sum - chosen)
            if with_grads:
                scale = factor * targets.loss_grad
                self._to_gradient(logits, peak, scale * (peak - log_sum).exp(), column, scale * is_local)
                hidden_grads.append(_project_back(logits, weight))
                weight_grad = _add_product(weight_grad, logits.t(), part)
            del logits  # before the next chunk's are allocated
        loss = torch.where(weights == 0, 0, torch.cat(losses) * weights).sum()
        return loss, [] if weight_grad is None else [torch.cat(hidden_grads), weight_grad]

    def _to_gradient(self, logits: Tensor, *per_token: Tensor) -> None:
        """Overwrite a chunk's logits. The pieces are views, so none may outlive this call."""
        for piece in _pieces(logits, *per_token):
            self._differentiate(*piece)


def loss_bytes(tokens: int, rows: float, width: int, dtype: torch.dtype, device: torch.device) -> float:
    """Estimate the loss's memory on a rank whose part of the output weight has the shape [rows, width].

    It holds one chunk of logits, an fp32 copy of one piece of that chunk, and the weight's gradient in fp32.
    """
    chunk = min(tokens * rows * matmul_dtype(dtype, device).itemsize, _CHUNK_BYTES[device.type])
    return chunk + 4 * min(tokens * rows, _PIECE_LOGITS[device.type]) + 4 * rows * width


def _pieces(logits: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return _split(math.ceil(_PIECE_LOGITS[logits.device.type] / logits.size(1)), logits, *per_token)


def _split(rows: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _project(hidden: Tensor, weight: Tensor) -> Tensor:
    logits = with_huge_pages(hidden.new_empty(len(hidden), len(weight)))
    for rows, block in _blocks(weight, hidden.dtype):
        torch.mm(hidden, block.t(), out=logits[:, rows])
    return logits


def _project_back(logits_grad: Tensor, weight: Tensor) -> Tensor:
    blocks = _blocks(weight, logits_grad.dtype)
    return reduce(Tensor.add_, (logits_grad[:, rows] @ block for rows, block in blocks))


def _blocks(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield the weight in `dtype`: whole if it has that one, and else in parts, to spare a whole copy."""
    size = len(weight) if weight.dtype == dtype else _CONVERTED_ROWS
    for start in range(0, len(weight), size):
        yield slice(start, start + size), weight[start : start + size].to(dtype)


def _log_sum_exp(logits: Tensor) -> Tensor:
    """Return each token's highest logit and its log-sum-exp, stacked, in fp32."""
    wide = logits.to(torch.float32, copy=True)
    peak = wide.amax(1).clamp(min=torch.finfo(torch.float32).min)  # A rank may hold only padding.
    return torch.stack([peak, peak + wide.sub_(peak[:, None]).exp_().sum(1).log()])


def _differentiate(logits: Tensor, peak: Tensor, scale: Tensor, column: Tensor, label_scale: Tensor) -> None:
    """Overwrite the logits with their gradient, which is the softmax less one at the label."""
    softmax = logits.float().sub_(peak[:, None]).exp_().mul_(scale[:, None])
    if torch.compiler.is_compiling():  # One pass, where the scatter would write the softmax in fp32 first.
        is_label = torch.arange(logits.size(1), device=logits.device) == column
        logits.copy_(softmax - is_label * label_scale[:, None])
    else:
        logits.copy_(softmax.scatter_add_(1, column, -label_scale[:, None]))


def _over_tensor_ranks(log_sum: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Combine the ranks' log-sum-exps, and their logits at the label, in one collective."""
    group = parallel_state.get_tensor_model_parallel_group()
    if group.size() == 1:
        return log_sum, chosen
    gathered = log_sum.new_zeros(group.size(), 2, len(log_sum))
    gathered[group.rank()] = torch.stack([log_sum, chosen])
    dist.all_reduce(gathered, group=group)
    return gathered[:, 0].logsumexp(0), gathered[:, 1].sum(0)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add a matrix product to a sum, which is in fp32 from its second term on."""
    if total is None:
        return torch.mm(left, right, out=with_huge_pages(left.new_empty(len(left), right.size(1))))
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    total = total.float()
    for sums, rows in _split(_CONVERTED_ROWS if total.is_cpu else len(total), total, left):
        sums.add_(rows @ right)
    return total


class _WithKnownGrads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets, loss: ChunkedLoss) -> Tensor:
        total, ctx.grads = loss.compute(hidden, weight, targets, with_grads=True)
        ctx.expected, ctx.dtype = targets.loss_grad, hidden.dtype
        return total

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ratio = ctx.grads, loss_grad / ctx.expected
        del ctx.grads  # Autograd copies a gradient that something else still refers to.
        return *(grad.mul_(ratio).to(ctx.dtype) for grad in grads), None, None
