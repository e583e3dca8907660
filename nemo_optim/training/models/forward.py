"""Runs one micro-batch through the model, with the masks that keep its documents apart."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_optim.training.config.schema import DataConfig
from nemo_optim.training.models.gpt import LanguageModel
from nemo_optim.training.models.loss import Targets

Reduction = Callable[[LanguageModel, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps the model, the labels, which of them count and the hidden states to a loss and a value to report."""


def forward_step(
    batches: Iterator[Tensor], model: LanguageModel, *, data: DataConfig, end: int | None, reduce: Reduction
) -> tuple[Tensor, Callable[..., Any]]:
    """Run the next micro-batch, as megatron-core's schedules ask. Negative tokens are padding.

    The masks are Megatron-LM's: the token `end` is the last of its document, and `eod_mask_loss` drops the
    prediction that is made at it. Each rank builds them from the tokens, so none crosses the pipeline.
    """
    samples = next(batches)
    padded = samples.clamp(min=0)
    tokens, labels, counted = padded[:, :-1], padded[:, 1:], samples[:, 1:] >= 0
    positions, mask = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens), None
    is_end = tokens == (-1 if end is None else end)
    if data.reset_attention_mask or data.reset_position_ids:
        starts = _document_starts(is_end, positions)
        if data.reset_attention_mask:
            mask = _attention_mask(starts, positions, model.config.params_dtype)
        if data.reset_position_ids:
            positions = positions - starts
    if data.eod_mask_loss:
        counted &= ~is_end
    return model(tokens, positions, mask), partial(reduce, model, labels, counted)


def _document_starts(is_end: Tensor, positions: Tensor) -> Tensor:
    """Find the position at which each token's document starts within its sample."""
    follows_end = is_end.roll(1, dims=1)  # What wraps around lands on position 0, which is a start anyway.
    return (positions * follows_end).cummax(dim=1).values


def _attention_mask(starts: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """Build the additive mask [batch, 1, query, key]. torch would convert a boolean one in each layer."""
    keys = positions[:, None, :]
    hidden = (keys < starts[:, :, None]) | (keys > positions[:, :, None])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)[:, None]


def training_loss(
    weight: Tensor | None,
    micro_batches: int,
    model: LanguageModel,
    labels: Tensor,
    counted: Tensor,
    hidden: Tensor,
) -> tuple[Tensor, Tensor]:
    """Average the tokens' losses, or sum those that count, each times `weight`.

    The schedule divides the loss by the number of micro-batches, in place, and then scales it.
    """
    loss_grad, scale = (
        hidden.new_full((), 1 / micro_batches, dtype=torch.float32),
        model.config.grad_scale_func,
    )
    weights = counted.float() * (1 / counted.numel() if weight is None else weight)
    loss = model.loss(hidden, Targets(labels, weights, scale(loss_grad) if scale else loss_grad))
    return loss.clone(), loss.detach()


def sum_and_count(
    model: LanguageModel, labels: Tensor, counted: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor]:
    """Report the sum of the losses that count, and their number, for a mean over many micro-batches."""
    total = model.loss(hidden, Targets(labels, counted.float()))
    return total, torch.stack([total.double(), counted.sum().double()])
