"""Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

from collections.abc import Iterator
from typing import Any, ClassVar

from nemo_optim.training.config.architecture import Architecture
from nemo_optim.training.config.families.family import Family

_ALWAYS = {
    "normalization": "rmsnorm",
    "position_embedding_type": "rope",
    "rotary_percentage": 1.0,
    "activation": "swiglu",
    "normalize_attention_scores": True,
}
_ROPE_KEYS = {
    "default": {},
    "linear": {"seq_len_interpolation_factor": "factor"},
    "llama3": {
        "scale_factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "old_context_len": "original_max_position_embeddings",
    },
}
"""For each `rope_type`, our names for its parameters."""


class Llama(Family):
    model_type, title = "llama", "Llama"
    keys: ClassVar = {
        "vocab_size": "vocab_size",
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "ffn_hidden_size": "intermediate_size",
        "max_position_embeddings": "max_position_embeddings",
        "layernorm_epsilon": "rms_norm_eps",
        "share_embeddings_and_output_weights": "tie_word_embeddings",
    }
    prefix, layers = "model.", "model.layers"
    modules: ClassVar = {
        "embedding.word_embeddings": "model.embed_tokens",
        "decoder.final_layernorm": "model.norm",
        "output_layer": "lm_head",
    }
    layer_modules: ClassVar = {
        "input_layernorm": "input_layernorm",
        "self_attention.linear_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_attention.linear_proj": "self_attn.o_proj",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "mlp.linear_fc1": "mlp.gate_proj mlp.up_proj",
        "mlp.linear_fc2": "mlp.down_proj",
    }
    layer_options: ClassVar[dict[str, Any]] = {"qk_layernorm": False}
    """What sets this family's layers apart from those of its relatives."""
    bias_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")
    """The keys that are true together if all linear layers have biases."""

    def requires(self, architecture: Architecture) -> dict[str, Any]:
        needed = _ALWAYS | {"qkv_bias": architecture.bias} | self.layer_options
        if architecture.scale_positional_embedding:
            needed["seq_len_interpolation_factor"] = 1.0
        if self.bias_keys:  # Transformers checks this for Llama, even if the heads have their own width.
            heads = architecture.num_attention_heads
            needed["hidden_size"] = -(-architecture.hidden_size // heads) * heads
        return needed

    def unsupported(self, config: Any) -> Iterator[str]:
        rope = config.rope_parameters
        if rope["rope_type"] not in _ROPE_KEYS:
            yield f"the rope_type {rope['rope_type']}"
        if (part := rope.get("partial_rotary_factor", 1.0)) != 1:
            yield f"a partial_rotary_factor of {part}"
        if config.hidden_act not in ("silu", "swish"):
            yield f"the hidden_act {config.hidden_act}"
        if not getattr(config, "is_causal", True):
            yield "attention in both directions (is_causal)"
        if len({getattr(config, key) for key in self.bias_keys}) > 1:
            yield "only one of attention_bias and mlp_bias"

    def read(self, config: Any) -> dict[str, Any]:
        rope = config.rope_parameters
        values = super().read(config) | _ALWAYS
        values |= {ours: rope[theirs] for ours, theirs in _ROPE_KEYS[rope["rope_type"]].items()}
        values |= {
            "rotary_base": rope["rope_theta"],
            "scale_positional_embedding": rope["rope_type"] == "llama3",
        }
        return values | {"bias": any(getattr(config, key) for key in self.bias_keys)} | self.layer_options

    def write(self, architecture: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
        kind = "default" if architecture.seq_len_interpolation_factor == 1 else "linear"
        kind = "llama3" if architecture.scale_positional_embedding else kind
        rope = {theirs: getattr(architecture, ours) for ours, theirs in _ROPE_KEYS[kind].items()}
        return super().write(architecture, settings) | {
            "rope_parameters": {"rope_type": kind, "rope_theta": architecture.rotary_base, **rope},
            "attention_dropout": settings["attention_dropout"],
            **dict.fromkeys(self.bias_keys, architecture.bias),
        }
