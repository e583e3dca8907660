"""The parts of a layer that are torch's own, in place of those that need apex or Transformer Engine."""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from nemo_optim.training.config.architecture import Architecture
from nemo_optim.training.models.compat import matmul_dtype
from nemo_optim.training.models.rotary import Rotary


class _Norm(torch.nn.Module):
    """Gives one of torch's norms the arguments that megatron-core passes."""

    def __init__(
        self, config: TransformerConfig, hidden_size: int, eps: float, per_head: bool = False
    ) -> None:
        super().__init__(hidden_size, eps=eps)
        # A tensor-parallel rank may see only some tokens or heads. The gradients then need summing.
        is_partial = config.sequence_parallel or (per_head and config.tensor_model_parallel_size > 1)
        for param in self.parameters():
            vars(param)["sequence_parallel"] = is_partial


class LayerNorm(_Norm, torch.nn.LayerNorm):
    pass


class RMSNorm(_Norm, torch.nn.RMSNorm):
    pass


class CausalAttention(torch.nn.Module):
    """torch's fused attention. megatron-core's local one keeps every score for the backward pass."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        architecture: Architecture,
        rotary: Rotary | None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.rotary, self.dropout = rotary, config.attention_dropout
        self.heads_per_group = config.num_attention_heads // config.num_query_groups
        self.scale = 1 / math.sqrt(config.kv_channels) if architecture.normalize_attention_scores else 1.0
        if architecture.scale_attn_by_inverse_layer_idx:
            self.scale /= layer_number
        # Each tensor-parallel rank needs its own masks. Sequence parallelism forks around all the layers.
        self.forks_rng = self.dropout > 0 and not config.sequence_parallel

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **_: Any) -> Tensor:
        """Attend causally, or as `mask` says. That is added to the scores, and must itself be causal."""
        if self.rotary is not None:
            query, key = self.rotary.rotate(query), self.rotary.rotate(key)
        if self.heads_per_group > 1:  # Not `enable_gqa`: with a mask or in fp32, CUDA would keep every score.
            key, value = (tensor.repeat_interleave(self.heads_per_group, dim=2) for tensor in (key, value))
        dtype, wide = query.dtype, matmul_dtype(query.dtype, query.device)
        # megatron-core's layout is [sequence, batch, head, width]; torch's is [batch, head, sequence, width].
        query, key, value = (tensor.permute(1, 2, 0, 3).to(wide) for tensor in (query, key, value))
        mask, dropout = mask if mask is None else mask.to(wide), self.dropout if self.training else 0.0
        with tensor_parallel.get_cuda_rng_tracker().fork() if self.forks_rng else nullcontext():
            context = F.scaled_dot_product_attention(
                query, key, value, mask, dropout_p=dropout, is_causal=mask is None, scale=self.scale
            )
        return context.permute(2, 0, 1, 3).flatten(2).to(dtype)
