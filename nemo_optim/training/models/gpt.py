"""Builds megatron-core's `GPTModel` as a GPT-2, with initial weights that depend only on the seed."""

import hashlib
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from nemo_optim.parallel.agreement import all_reduce_max
from nemo_optim.training.config.pretrained import Architecture
from nemo_optim.training.config.schema import PRECISIONS, ModelConfig
from nemo_optim.training.launch.environment import set_env
from nemo_optim.training.models.compat import GPTWithoutEmbeddingSync, has_native_bf16
from nemo_optim.training.models.sharding import shard_specs

DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
_VOCAB_UNIT = 128
"""The vocabulary is padded to a multiple of this, which suits a GPU's matrix products."""
_TE_ATTENTION_SWITCHES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")


class _PaddedGPT(GPTWithoutEmbeddingSync):
    """A GPT with a padded vocabulary. The padding is never predicted, so it changes no loss and stays 0."""

    def __init__(self, config: TransformerConfig, architecture: Architecture, **options: Any) -> None:
        unit = math.lcm(_VOCAB_UNIT, config.tensor_model_parallel_size)
        # megatron-core insists on its own values for these, although our attention is torch's.
        with set_env(dict.fromkeys(_TE_ATTENTION_SWITCHES)):
            super().__init__(
                config,
                vocab_size=math.ceil(architecture.vocab_size / unit) * unit,
                max_sequence_length=architecture.n_positions,
                share_embeddings_and_output_weights=architecture.tie_word_embeddings,
                **options,
            )
        self.architecture = architecture

    def compute_language_model_loss(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        first = parallel_state.get_tensor_model_parallel_rank() * logits.size(-1)
        # Bypass autograd, which would copy the logits' gradient. At minus infinity that gradient is 0 anyway.
        logits.data[..., max(0, self.architecture.vocab_size - first) :] = -math.inf
        return super().compute_language_model_loss(labels, logits)


class _LayerNorm(torch.nn.LayerNorm):
    """torch's norm in place of apex's, which megatron-core would pick even for a CPU run."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps)
        for param in self.parameters():  # With sequence parallelism, their gradients need summing.
            vars(param)["sequence_parallel"] = config.sequence_parallel


class _CausalAttention(torch.nn.Module):
    """torch's fused attention. megatron-core's local one keeps every score for the backward pass."""

    def __init__(
        self, config: TransformerConfig, layer_number: int, architecture: Architecture, **_: Any
    ) -> None:
        super().__init__()
        self.dropout = config.attention_dropout
        self.scale = 1 / math.sqrt(config.kv_channels) if architecture.scale_attn_weights else 1.0
        if architecture.scale_attn_by_inverse_layer_idx:
            self.scale /= layer_number

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **_: Any
    ) -> torch.Tensor:
        """Attend causally, or as `mask` says. That is added to the scores, and must itself be causal."""
        # megatron-core's layout is [sequence, batch, head, width]; torch's is [batch, head, sequence, width].
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        with tensor_parallel.get_cuda_rng_tracker().fork():
            context = F.scaled_dot_product_attention(
                query, key, value, mask, dropout_p=dropout, is_causal=mask is None, scale=self.scale
            )
        return context.permute(2, 0, 1, 3).flatten(2)


def _gelu(hidden: torch.Tensor) -> torch.Tensor:
    return F.gelu(hidden, approximate="tanh")


def _activation(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if name == "gelu_new":
        return _gelu  # in one kernel, and without importing Transformers
    from transformers.activations import get_activation

    return get_activation(name).forward


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Choose the weights' dtype. `auto` is bf16 if every rank's device supports it natively, else fp32."""
    if precision != "auto":
        return DTYPES[PRECISIONS[precision]]
    (emulated,) = all_reduce_max([not has_native_bf16(device)], device)
    return torch.float32 if emulated else torch.bfloat16


def build_model(
    shape: ModelConfig, architecture: Architecture, dtype: torch.dtype, device: torch.device
) -> GPTModel:
    """Build this rank's part of the model. Its weights are random, or zero if they are to be loaded."""
    config = TransformerConfig(
        num_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        num_attention_heads=shape.num_attention_heads,
        hidden_dropout=shape.hidden_dropout,
        attention_dropout=shape.attention_dropout,
        ffn_hidden_size=architecture.n_inner,
        layernorm_epsilon=architecture.layer_norm_epsilon,
        activation_func=_activation(architecture.activation_function),
        tensor_model_parallel_size=shape.tensor_model_parallel_size,
        pipeline_model_parallel_size=shape.pipeline_model_parallel_size,
        sequence_parallel=shape.sequence_parallel,
        batch_p2p_sync=False,  # It waits for the GPU after each pipeline transfer, for the sake of old torch.
        params_dtype=dtype,
        pipeline_dtype=dtype,
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=True,
        init_method=torch.nn.init.zeros_,  # `_initialize` draws the matrices.
        output_layer_init_method=torch.nn.init.zeros_,
        embedding_init_method=torch.nn.init.zeros_,
    )
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _LayerNorm
    attention = partial(_CausalAttention, architecture=architecture)
    layer.submodules.self_attention.submodules.core_attention = attention
    layers = TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), layer_norm=_LayerNorm)
    model = _PaddedGPT(
        config,
        architecture,
        transformer_layer_spec=layers,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    if shape.init_from is None:
        _initialize(model, shape)
    return model.to(device=device, dtype=dtype)


@torch.no_grad()
def _initialize(model: GPTModel, shape: ModelConfig) -> None:
    """Draw each full matrix from a generator seeded by its name, and keep this rank's shard.

    Neither the order of construction nor the parallel layout can then change a weight.
    """
    for param, spec in shard_specs(model).items():
        if param.dim() < 2:
            continue
        layer = [int(number) for number in re.findall(r"\.(\d+)\.", spec.name)]
        stream = " ".join([str(shape.seed), re.sub(r"\.\d+\.", ".", spec.name), str(layer)])
        seed = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:8])
        full = torch.randn(spec.global_shape, generator=torch.Generator().manual_seed(seed))
        # As in GPT-2, the two projections of each layer that add to the residual stream start smaller.
        residual = spec.name.endswith(("linear_proj.weight", "linear_fc2.weight"))
        divisor = math.sqrt(2 * shape.num_layers) if residual and shape.use_scaled_init_method else 1
        param.copy_(spec.shard_of(full) * (shape.init_method_std / divisor))
