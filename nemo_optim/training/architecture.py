"""What a model is, beyond the layers, width and heads in its settings. Needs no torch."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Architecture:
    """The options in which GPT-2 models differ, under the names of Transformers' `GPT2Config`."""

    vocab_size: int
    n_positions: int
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        if "architecture" in manifest:
            return cls(**manifest["architecture"])
        return cls(256, manifest["config"]["model"]["seq_length"])  # all that format 1 could hold
