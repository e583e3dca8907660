"""GPT-2: LayerNorm, learned positions, biases, and an MLP without a gate."""

from collections.abc import Iterator
from typing import Any, ClassVar

from nemo_optim.training.config.architecture import Architecture
from nemo_optim.training.config.families.family import Family


class GPT2(Family):
    model_type, title = "gpt2", "GPT-2"
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "ffn_hidden_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "activation": "activation_function",
        "layernorm_epsilon": "layer_norm_epsilon",
        "normalize_attention_scores": "scale_attn_weights",
        "scale_attn_by_inverse_layer_idx": "scale_attn_by_inverse_layer_idx",
        "share_embeddings_and_output_weights": "tie_word_embeddings",
    }
    prefix, layers, transposed = "transformer.", "transformer.h", True
    modules: ClassVar = {
        "embedding.word_embeddings": "transformer.wte",
        "embedding.position_embeddings": "transformer.wpe",
        "decoder.final_layernorm": "transformer.ln_f",
        "output_layer": "lm_head",
    }
    layer_modules: ClassVar = {
        "input_layernorm": "ln_1",
        "self_attention.linear_qkv": "attn.c_attn",
        "self_attention.linear_proj": "attn.c_proj",
        "pre_mlp_layernorm": "ln_2",
        "mlp.linear_fc1": "mlp.c_fc",
        "mlp.linear_fc2": "mlp.c_proj",
    }

    def requires(self, architecture: Architecture) -> dict[str, Any]:
        heads = architecture.num_attention_heads
        return {
            "normalization": "layernorm",
            "position_embedding_type": "learned_absolute",
            "bias": True,
            "qk_layernorm": False,
            "num_query_groups": heads,
            "hidden_size": heads * architecture.kv_channels,
        } | ({"activation": "gelu"} if architecture.is_gated else {})

    def unsupported(self, config: Any) -> Iterator[str]:
        from transformers.activations import ACT2FN

        if config.add_cross_attention:
            yield "cross-attention (add_cross_attention)"
        if config.activation_function not in ACT2FN or ACT2FN[config.activation_function].state_dict():
            yield f"the activation {config.activation_function}"

    def write(self, architecture: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
        return super().write(architecture, settings) | {
            "resid_pdrop": settings["hidden_dropout"],
            "embd_pdrop": settings["hidden_dropout"],
            "attn_pdrop": settings["attention_dropout"],
        }
