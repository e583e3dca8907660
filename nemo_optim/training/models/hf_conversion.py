"""One GPT-2 tensor in megatron-core's form and in Transformers'."""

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
    """`name` is megatron-core's, here and below."""
    return _regroup(name, _transpose(name, tensor), 3, heads)


def to_transformers(name: str, tensor: Tensor, heads: int) -> Tensor:
    return _transpose(name, _regroup(name, tensor, heads, 3)).contiguous()


def _transpose(name: str, tensor: Tensor) -> Tensor:
    """Transformers' GPT-2 stores a layer's matrices with their inputs first."""
    return tensor.t() if ".linear_" in name else tensor


def _regroup(name: str, tensor: Tensor, outer: int, inner: int) -> Tensor:
    """Transformers has all queries, all keys, then all values. megatron-core has the three head by head."""
    if ".linear_qkv." not in name:
        return tensor
    return tensor.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
