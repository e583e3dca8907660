"""Sorts a GPT's parameters into the optimizer's groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module

Groups = list[dict[str, Any]]


def decay_groups(params: Iterable[Tensor]) -> Groups:
    """Return a group for the matrices, and one without weight decay for the vectors."""
    params = list(params)
    return [
        {"params": [param for param in params if param.dim() > 1]},
        {"params": [param for param in params if param.dim() <= 1], "weight_decay": 0.0},
    ]


def muon_groups(model: Module) -> Groups:
    """Give the matrices inside the transformer's layers to Muon, and all else to Adam."""
    hidden, others = defaultdict(list), []
    for name, param in model.named_parameters():
        if name.startswith("decoder.layers.") and param.dim() == 2:
            hidden[_split_sizes(name, param, model.config)].append(param)
        else:
            others.append(param)
    return [
        *({"params": params, "use_muon": True, "split_sizes": sizes} for sizes, params in hidden.items()),
        *(group | {"use_muon": False} for group in decay_groups(others)),
    ]


def _split_sizes(name: str, param: Tensor, config: Any) -> tuple[int, ...] | None:
    """Return the pattern of rows in which megatron-core fuses several matrices into a weight, if it does."""
    if name.endswith("linear_qkv.weight"):  # each query group's queries, then its key and its value
        queries = config.num_attention_heads // config.num_query_groups
        return queries * config.kv_channels, config.kv_channels, config.kv_channels
    if name.endswith("linear_fc1.weight") and config.gated_linear_unit:  # on each rank, gate and then up
        return (len(param) // 2,) * 2
    return None
