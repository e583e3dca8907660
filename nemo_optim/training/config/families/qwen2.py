"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from collections.abc import Iterator
from typing import Any, ClassVar

from nemo_optim.training.config.families.llama import Llama


class Qwen2(Llama):
    model_type, title = "qwen2", "Qwen2"
    layer_options: ClassVar = {"bias": False, "qkv_bias": True, "qk_layernorm": False}
    bias_keys = ()

    def unsupported(self, config: Any) -> Iterator[str]:
        yield from super().unsupported(config)
        if set(config.layer_types) != {"full_attention"}:
            yield "sliding-window attention (use_sliding_window)"
