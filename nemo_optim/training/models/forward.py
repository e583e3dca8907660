"""Runs one micro-batch through the model, with the masks that keep its documents apart."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_optim.training.config.schema import DataConfig

Reduction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps which tokens count, and all their losses, to the loss to differentiate and a value to report."""


def forward_step(
    batches: Iterator[Tensor], model: GPTModel, *, data: DataConfig, end: int | None, reduce: Reduction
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
    return model(tokens, positions, attention_mask=mask, labels=labels), partial(reduce, counted)


def _document_starts(is_end: Tensor, positions: Tensor) -> Tensor:
    """Find the position at which each token's document starts within its sample."""
    follows_end = is_end.roll(1, dims=1)  # What wraps around lands on position 0, which is a start anyway.
    return (positions * follows_end).cummax(dim=1).values


def _attention_mask(starts: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """Build the additive mask [batch, 1, query, key]. torch would convert a boolean one in each layer."""
    keys = positions[:, None, :]
    hidden = (keys < starts[:, :, None]) | (keys > positions[:, :, None])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)[:, None]


def mean_loss(counted: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
    """Average a micro-batch in which every token counts."""
    loss = losses.mean()
    return loss, loss.detach().clone()  # The schedule divides the first of these in place.


def weighted_loss(weight: Tensor, counted: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the losses that count. `weight` is the same for all micro-batches of a step, on all ranks."""
    loss = losses.masked_fill(~counted, 0).sum() * weight
    return loss, loss.detach().clone()


def sum_and_count(counted: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
    """Report the sum of the losses that count, and their number, for a mean over many micro-batches."""
    total = losses.masked_fill(~counted, 0).sum()
    return total, torch.stack([total.double(), counted.sum().double()])
