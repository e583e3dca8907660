"""Qwen3: a Qwen2 with norms on its queries and keys, in place of the biases."""

from collections.abc import Iterator
from typing import Any, ClassVar

from nemo_optim.training.config.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    model_type, title = "qwen3", "Qwen3"
    layer_options: ClassVar = {"bias": False, "qkv_bias": False, "qk_layernorm": True}
    layer_modules: ClassVar = Qwen2.layer_modules | {
        "self_attention.q_layernorm": "self_attn.q_norm",
        "self_attention.k_layernorm": "self_attn.k_norm",
    }

    def unsupported(self, config: Any) -> Iterator[str]:
        yield from super().unsupported(config)
        if config.attention_bias:
            yield "attention_bias"
