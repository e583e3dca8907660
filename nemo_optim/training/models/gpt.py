"""Builds megatron-core's `GPTModel` for an `Architecture`. No other file names that class."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from nemo_optim.parallel.agreement import all_reduce_max
from nemo_optim.torch_internals import has_native_bf16
from nemo_optim.training.config.architecture import Architecture
from nemo_optim.training.config.schema import PRECISIONS, ModelConfig
from nemo_optim.training.launch.environment import set_env
from nemo_optim.training.models.activations import activation
from nemo_optim.training.models.compat import WithoutEmbeddingSync
from nemo_optim.training.models.layers import CausalAttention, LayerNorm, RMSNorm
from nemo_optim.training.models.linear import use_torch_linear
from nemo_optim.training.models.loss import ChunkedLoss, Targets
from nemo_optim.training.models.recompute import recomputed
from nemo_optim.training.models.rotary import Rotary

DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}
_VOCAB_UNIT = 128
"""The vocabulary is padded to a multiple of this, which suits a GPU's matrix products."""
_TE_ATTENTION_SWITCHES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")


class LanguageModel(WithoutEmbeddingSync, GPTModel):
    """This rank's part of the model. It returns hidden states, which `loss` takes on the last stage.

    The vocabulary's padding is never predicted, so it changes no loss and stays 0.
    """

    def __init__(
        self, config: TransformerConfig, architecture: Architecture, fuses_loss: bool, **options: Any
    ) -> None:
        unit = math.lcm(_VOCAB_UNIT, config.tensor_model_parallel_size)
        # megatron-core insists on its own values for these, although our attention is torch's.
        with set_env(dict.fromkeys(_TE_ATTENTION_SWITCHES)):
            super().__init__(
                config,
                vocab_size=math.ceil(architecture.vocab_size / unit) * unit,
                max_sequence_length=architecture.max_position_embeddings,
                share_embeddings_and_output_weights=architecture.share_embeddings_and_output_weights,
                # Our attention applies rotary positions itself.
                position_embedding_type="none" if architecture.is_rotary else "learned_absolute",
                pre_process=parallel_state.is_pipeline_first_stage(),
                post_process=parallel_state.is_pipeline_last_stage(),
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
                **options,
            )
        self.architecture = architecture
        self._loss = ChunkedLoss(architecture.vocab_size, config.sequence_parallel, fuses_loss)

    def forward(self, tokens: Tensor, positions: Tensor, attention_mask: Tensor | None) -> Tensor:
        hidden = self.embedding(input_ids=tokens, position_ids=positions) if self.pre_process else None
        return self.decoder(hidden_states=hidden, attention_mask=attention_mask)

    def loss(self, hidden: Tensor, targets: Targets) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self._loss(
            hidden, self.shared_embedding_or_output_weight() if tied else self.output_layer.weight, targets
        )


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Choose the weights' dtype. `auto` is bf16 if every rank's device supports it natively, else fp32."""
    if precision != "auto":
        return DTYPES[PRECISIONS[precision]]
    (emulated,) = all_reduce_max([not has_native_bf16(device)], device)
    return torch.float32 if emulated else torch.bfloat16


def build_model(
    settings: ModelConfig, architecture: Architecture, dtype: torch.dtype, device: torch.device
) -> LanguageModel:
    """Build this rank's part of the model on its device. The matrices are still to be drawn or loaded."""
    config = _transformer_config(settings, architecture, dtype, device)
    rotary = Rotary(architecture, settings.seq_length, dtype, device) if architecture.is_rotary else None
    layer, norm = get_gpt_layer_local_spec(), RMSNorm if config.normalization == "RMSNorm" else LayerNorm
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = partial(CausalAttention, architecture=architecture, rotary=rotary)
    if architecture.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = ModuleSpec(norm, params={"per_head": True})
    layers = TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), layer_norm=norm)
    fuses_loss = settings.cross_entropy_loss_fusion and device.type == "cuda"
    model = LanguageModel(config, architecture, fuses_loss, transformer_layer_spec=layers)
    for layer in model.decoder.layers:
        use_torch_linear(layer, settings, dtype, device)
        _compile_and_recompute(layer, settings)
    return model.to(device=device, dtype=dtype)


def _compile_and_recompute(layer: Any, settings: ModelConfig) -> None:
    attention, granularity = layer.self_attention.core_attention, settings.activations_checkpoint_granularity
    if granularity == "selective":
        attention.forward = recomputed(attention.forward, attention.forks_rng)
    if settings.compile:
        layer.forward = _without_number(layer, torch.compile(layer.forward, dynamic=False))
    if granularity == "full":
        layer.forward = recomputed(layer.forward)


def _without_number(layer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a layer's number from its compiled code, so that all layers share one graph.

    megatron-core 0.21 reads the number only to label a profiler's trace. torch would then compile a graph for
    each layer, and run the layers past its limit of recompilations uncompiled.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        with patch.object(layer, "layer_number", 0):
            return forward(*args, **kwargs)

    return run


def _transformer_config(
    settings: ModelConfig, model: Architecture, dtype: torch.dtype, device: torch.device
) -> TransformerConfig:
    fuses = device.type == "cuda" and not settings.compile  # A compiled layer fuses these by itself.
    has_kernel = model.is_gated or (model.activation == "gelu_new" and model.bias)
    fuses_activation = fuses and settings.bias_activation_fusion and has_kernel
    return TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_query_groups,
        kv_channels=model.kv_channels,
        ffn_hidden_size=model.ffn_hidden_size,
        gated_linear_unit=model.is_gated,
        activation_func=activation(model.activation, fuses_activation),
        normalization="RMSNorm" if model.normalization == "rmsnorm" else "LayerNorm",
        layernorm_epsilon=model.layernorm_epsilon,
        add_bias_linear=model.bias,
        add_qkv_bias=model.qkv_bias,
        qk_layernorm=model.qk_layernorm,
        hidden_dropout=settings.hidden_dropout,
        attention_dropout=settings.attention_dropout,
        bias_activation_fusion=fuses_activation,
        bias_dropout_fusion=fuses and settings.bias_dropout_add_fusion,
        tensor_model_parallel_size=settings.tensor_model_parallel_size,
        pipeline_model_parallel_size=settings.pipeline_model_parallel_size,
        sequence_parallel=settings.sequence_parallel,
        batch_p2p_sync=False,  # It waits for the GPU after each pipeline transfer, for the sake of old torch.
        params_dtype=dtype,
        pipeline_dtype=dtype,
        fp16=dtype == torch.float16,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=device.type == "cpu",
        init_method=torch.nn.init.zeros_,
        output_layer_init_method=torch.nn.init.zeros_,
        embedding_init_method=torch.nn.init.zeros_,
    )
