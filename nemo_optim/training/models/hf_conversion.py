"""Converts GPT-2's tensors between megatron-core and Transformers. Every `name` is megatron-core's."""

import re

from torch import Tensor

_MODULES = {
    "embedding.word_embeddings": "transformer.wte",
    "embedding.position_embeddings": "transformer.wpe",
    "decoder.final_layernorm": "transformer.ln_f",
    "output_layer": "lm_head",
}
_IN_A_LAYER = {
    "input_layernorm": "ln_1",
    "self_attention.linear_qkv": "attn.c_attn",
    "self_attention.linear_proj": "attn.c_proj",
    "pre_mlp_layernorm": "ln_2",
    "mlp.linear_fc1": "mlp.c_fc",
    "mlp.linear_fc2": "mlp.c_proj",
}


def transformers_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", module):
        return f"transformer.h.{match[1]}.{_IN_A_LAYER[match[2]]}.{kind}"
    return f"{_MODULES[module]}.{kind}"


def from_transformers(name: str, tensor: Tensor, heads: int) -> Tensor:
    """Convert a full tensor from Transformers' layout to megatron-core's."""
    return _regroup(name, _transpose(name, tensor), 3, heads)


def to_transformers(name: str, tensor: Tensor, heads: int) -> Tensor:
    return _transpose(name, _regroup(name, tensor, heads, 3)).contiguous()


def _transpose(name: str, tensor: Tensor) -> Tensor:
    """Transpose a linear layer's weight, which Transformers' GPT-2 stores as [inputs, outputs]."""
    return tensor.t() if ".linear_" in name else tensor


def _regroup(name: str, tensor: Tensor, outer: int, inner: int) -> Tensor:
    """Reorder a QKV tensor. Transformers has all Q, all K, then all V; megatron-core interleaves by head."""
    if ".linear_qkv." not in name:
        return tensor
    return tensor.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
