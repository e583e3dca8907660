"""megatron-core's `GPTModel` in GPT-2's architecture, with initial weights that depend on the seed alone."""

import hashlib
import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from nemo_optim.training.config import ModelConfig

INIT_STD = 0.02


class _LayerNorm(torch.nn.LayerNorm):
    """torch's norm in place of apex's, which megatron-core would pick even for a CPU run."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps)
        for param in self.parameters():  # Each rank then sees only its part of the sequence.
            vars(param)["sequence_parallel"] = config.sequence_parallel


class _CausalAttention(torch.nn.Module):
    """torch's fused attention. megatron-core's local one keeps every score for the backward pass."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.dropout = config.attention_dropout

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        # megatron-core's layout is [sequence, batch, head, width]; torch's is [batch, head, sequence, width].
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        with tensor_parallel.get_cuda_rng_tracker().fork():
            context = F.scaled_dot_product_attention(
                query, key, value, dropout_p=self.dropout if self.training else 0.0, is_causal=True
            )
        return context.permute(2, 0, 1, 3).flatten(2)


def _gelu(hidden: torch.Tensor) -> torch.Tensor:
    return F.gelu(hidden, approximate="tanh")


def build_model(shape: ModelConfig, vocab_size: int, dtype: torch.dtype, device: torch.device) -> GPTModel:
    """This rank's part of the model, initialised and on the device."""
    config = TransformerConfig(
        num_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        num_attention_heads=shape.num_attention_heads,
        hidden_dropout=shape.hidden_dropout,
        attention_dropout=shape.attention_dropout,
        activation_func=_gelu,
        tensor_model_parallel_size=shape.tensor_model_parallel_size,
        pipeline_model_parallel_size=shape.pipeline_model_parallel_size,
        sequence_parallel=shape.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=True,
        init_method=torch.nn.init.zeros_,  # `_initialise` draws the matrices.
        output_layer_init_method=torch.nn.init.zeros_,
        embedding_init_method=torch.nn.init.zeros_,
    )
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _LayerNorm
    layer.submodules.self_attention.submodules.core_attention = _CausalAttention
    # Both stages draw the tied embedding, so megatron-core need not copy it across, which it does on a GPU.
    groups = ProcessGroupCollection.use_mpu_process_groups()
    groups.embd = None
    model = GPTModel(
        config,
        TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), layer_norm=_LayerNorm),
        vocab_size=vocab_size,
        max_sequence_length=shape.seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
        pg_collection=groups,
    )
    _initialise(model, shape)
    return model.to(device=device, dtype=dtype)


@torch.no_grad()
def _initialise(model: GPTModel, shape: ModelConfig) -> None:
    """Draw each matrix whole, from a stream named after it, and keep this rank's slice.

    Neither the order of construction nor the parallel layout can then change a weight.
    """
    for shard in model.sharded_state_dict().values():
        if not isinstance(shard, ShardedTensor) or shard.data.dim() < 2:
            continue
        stacked = shard.prepend_axis_num  # Layers are stacked along leading axes of the global shape.
        stream = f"{shape.seed} {shard.key} {[int(index) for index in shard.global_offset[:stacked]]}"
        seed = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:8])
        whole = torch.randn(shard.global_shape[stacked:], generator=torch.Generator().manual_seed(seed))
        # As in GPT-2, the two projections of each layer that add to the residual stream start smaller.
        residual = shard.key.endswith(("linear_proj.weight", "linear_fc2.weight"))
        std = INIT_STD / math.sqrt(2 * shape.num_layers) if residual else INIT_STD
        shard.data.copy_(whole[shard.global_slice()[stacked:]] * std)
