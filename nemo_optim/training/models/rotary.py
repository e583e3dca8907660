"""Rotary positions. megatron-core's own lack most of Llama 3's settings, and take sines in every layer."""

import math

import torch
from torch import Tensor

from nemo_optim.training.config.architecture import Architecture


class Rotary:
    """Rotates channel i with channel i + half, by tables that all layers share."""

    def __init__(
        self, architecture: Architecture, length: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        positions = torch.arange(length, dtype=torch.float64, device="cpu")
        angles = torch.outer(
            positions / architecture.seq_len_interpolation_factor, _frequencies(architecture)
        )
        cos, sin = angles.cos()[:, None, None], angles.sin()[:, None, None]
        self._cos = torch.cat([cos, cos], dim=-1).to(device, dtype)
        self._signed_sin = torch.cat([-sin, sin], dim=-1).to(device, dtype)

    def rotate(self, heads: Tensor) -> Tensor:
        """Rotate [sequence, batch, head, width]. Channels beyond `rotary_percentage` stay as they are."""
        length, channels = len(heads), self._cos.size(-1)
        if channels < heads.size(-1):
            return torch.cat([self.rotate(heads[..., :channels]), heads[..., channels:]], dim=-1)
        partners = heads.roll(channels // 2, dims=-1)
        return torch.addcmul(heads * self._cos[:length], partners, self._signed_sin[:length])


def _frequencies(model: Architecture) -> Tensor:
    """Return each pair's angle per position.

    Llama 3's scaling goes by the turns that a pair makes within `old_context_len`. Up to `low_freq_factor`
    turns, it slows the pair by `scale_factor`. From `high_freq_factor` on it does nothing, and between the
    two it blends.
    """
    pairs = model.rotary_channels // 2
    frequencies = model.rotary_base ** -(torch.arange(pairs, dtype=torch.float64, device="cpu") / pairs)
    if not model.scale_positional_embedding:
        return frequencies
    turns = frequencies * model.old_context_len / (2 * math.pi)
    kept = (turns - model.low_freq_factor) / (model.high_freq_factor - model.low_freq_factor)
    return torch.lerp(frequencies / model.scale_factor, frequencies, kept.clamp(0, 1))
