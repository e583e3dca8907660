"""Describes the function that a model computes, whatever its family, under NeMo's names."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from nemo_optim.training.config.schema import ACTIVATIONS, ModelConfig

SHAPE_KEYS = ("num_layers", "hidden_size", "num_attention_heads")
LLAMA3_KEYS = ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
ROTARY_KEYS = (
    *("rotary_base", "rotary_percentage", "seq_len_interpolation_factor", "scale_positional_embedding"),
    *LLAMA3_KEYS,
)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are GPT-2's. Build one with `create`, so that equal models compare equal."""

    vocab_size: int
    num_layers: int
    hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    ffn_hidden_size: int
    max_position_embeddings: int
    activation: str = "gelu_new"
    """`swiglu`, or Transformers' name for an activation without a gate."""
    normalization: str = "layernorm"
    layernorm_epsilon: float = 1e-5
    bias: bool = True
    qkv_bias: bool = True
    qk_layernorm: bool = False
    normalize_attention_scores: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    """No setting turns this on. Some pretrained GPT-2 models have it."""
    share_embeddings_and_output_weights: bool = True
    position_embedding_type: str = "learned_absolute"
    rotary_base: float = 10000.0
    rotary_percentage: float = 1.0
    seq_len_interpolation_factor: float = 1.0
    scale_positional_embedding: bool = False
    scale_factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    old_context_len: int = 8192
    source: dict[str, Any] = field(default_factory=dict, compare=False)
    """The `model_type` and `generation_config` of the pretrained model, if any, which an export keeps."""

    @classmethod
    def create(cls, **values: Any) -> Self:
        """Fill in the values that are None or absent, and reset those that have no effect."""
        values = {key: value for key, value in values.items() if value is not None}
        width, heads = values["hidden_size"], values["num_attention_heads"]
        derived = {"num_query_groups": heads, "kv_channels": width // heads, "ffn_hidden_size": 4 * width}
        values["qkv_bias"] = values.get("bias", True) or values.get("qkv_bias", False)
        given = cls(**derived | values)
        idle = () if given.scale_positional_embedding else LLAMA3_KEYS
        return replace(
            given, **{key: getattr(cls, key) for key in (idle if given.is_rotary else ROTARY_KEYS)}
        )

    @classmethod
    def from_settings(cls, model: ModelConfig, vocab_size: int) -> Self:
        values = {key: getattr(model, key) for key in (*SHAPE_KEYS, *OPTION_KEYS)}
        values["max_position_embeddings"] = model.max_position_embeddings or model.seq_length
        values["activation"] = ACTIVATIONS.get(values["activation"])
        return cls.create(vocab_size=vocab_size, **values)

    @property
    def is_rotary(self) -> bool:
        return self.position_embedding_type == "rope"

    @property
    def is_gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def rotary_channels(self) -> int:
        return int(self.kv_channels * self.rotary_percentage)

    @property
    def layer_weights(self) -> int:
        """The number of elements in one layer's matrices."""
        attention = 2 * self.kv_channels * (self.num_attention_heads + self.num_query_groups)
        return self.hidden_size * (attention + (3 if self.is_gated else 2) * self.ffn_hidden_size)

    def settings(self) -> dict[str, Any]:
        """Return the values, with the activation under the name that a user would set."""
        names = (ours for ours, theirs in ACTIVATIONS.items() if theirs == self.activation)
        values = {key: value for key, value in asdict(self).items() if key != "source"}
        return values | {"activation": next(names, self.activation)}


OPTION_KEYS = tuple(
    each.name
    for each in fields(Architecture)
    if hasattr(ModelConfig, each.name) and each.name not in SHAPE_KEYS
)
"""The settings that may be null, which stands for the value in `model.init_from`, or else for GPT-2's."""
