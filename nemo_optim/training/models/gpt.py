"""megatron-core's `GPTModel` in GPT-2's architecture, with initial weights that depend on the seed alone."""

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

from nemo_optim.training.architecture import Architecture
from nemo_optim.training.config.schema import ModelConfig
from nemo_optim.training.launch.environment import changed
from nemo_optim.training.models.sharding import find_places

INIT_STD = 0.02
_VOCAB_UNIT = 128
"""The vocabulary is padded to a multiple of this, which suits a GPU's matrix products."""
_TE_ATTENTION_SWITCHES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")


class _PaddedGPT(GPTModel):
    """The rows that pad the vocabulary are never predicted, so they change no loss and stay at zero."""

    def __init__(self, config: TransformerConfig, architecture: Architecture, **options: Any) -> None:
        unit = math.lcm(_VOCAB_UNIT, config.tensor_model_parallel_size)
        # megatron-core insists on its own values for these, although our attention is torch's.
        with changed(dict.fromkeys(_TE_ATTENTION_SWITCHES)):
            super().__init__(
                config,
                vocab_size=math.ceil(architecture.vocab_size / unit) * unit,
                max_sequence_length=architecture.n_positions,
                share_embeddings_and_output_weights=architecture.tie_word_embeddings,
                **options,
            )
        self.architecture = architecture

    def _is_in_embd_group(self) -> bool:
        """Both stages fill the tied embedding, so megatron-core need not copy it across, on a GPU."""
        return False

    def compute_language_model_loss(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        first = parallel_state.get_tensor_model_parallel_rank() * logits.size(-1)
        # Autograd need not know, and would copy all the logits' gradient: at minus infinity it is 0 anyway.
        logits.data[..., max(0, self.architecture.vocab_size - first) :] = -math.inf
        return super().compute_language_model_loss(labels, logits)


class _LayerNorm(torch.nn.LayerNorm):
    """torch's norm in place of apex's, which megatron-core would pick even for a CPU run."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps)
        for param in self.parameters():  # Each rank then sees only its part of the sequence.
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
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        # megatron-core's layout is [sequence, batch, head, width]; torch's is [batch, head, sequence, width].
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        with tensor_parallel.get_cuda_rng_tracker().fork():
            context = F.scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, is_causal=True, scale=self.scale
            )
        return context.permute(2, 0, 1, 3).flatten(2)


def _gelu(hidden: torch.Tensor) -> torch.Tensor:
    return F.gelu(hidden, approximate="tanh")


def _activation(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if name == "gelu_new":
        return _gelu  # in one kernel, and without importing Transformers
    from transformers.activations import get_activation

    return get_activation(name).forward


def build_model(
    shape: ModelConfig, architecture: Architecture, dtype: torch.dtype, device: torch.device
) -> GPTModel:
    """This rank's part of the model, on the device. Its weights are drawn unless they are to be loaded."""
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
        init_method=torch.nn.init.zeros_,  # `_initialise` draws the matrices.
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
        _initialise(model, shape)
    return model.to(device=device, dtype=dtype)


@torch.no_grad()
def _initialise(model: GPTModel, shape: ModelConfig) -> None:
    """Draw each matrix whole, from a stream named after it, and keep this rank's slice.

    Neither the order of construction nor the parallel layout can then change a weight.
    """
    for param, place in find_places(model).items():
        if param.dim() < 2:
            continue
        layer = [int(number) for number in re.findall(r"\.(\d+)\.", place.name)]
        stream = " ".join([str(shape.seed), re.sub(r"\.\d+\.", ".", place.name), str(layer)])
        seed = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:8])
        whole = torch.randn(place.whole, generator=torch.Generator().manual_seed(seed))
        # As in GPT-2, the two projections of each layer that add to the residual stream start smaller.
        residual = place.name.endswith(("linear_proj.weight", "linear_fc2.weight"))
        std = INIT_STD / math.sqrt(2 * shape.num_layers) if residual else INIT_STD
        param.copy_(place.part_of(whole) * std)
