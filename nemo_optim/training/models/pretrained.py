"""Loads the weights of a Hugging Face GPT-2 into a new run."""

import torch
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_optim.training.config.pretrained import loading_pretrained, locate_pretrained
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.hf_conversion import from_transformers, transformers_name
from nemo_optim.training.models.sharding import shard_specs
from nemo_optim.training.optim import SteppingOptimizer


@torch.no_grad()
def load_pretrained(name: str, model: GPTModel, optimizer: SteppingOptimizer) -> None:
    """Fill this rank's weights, and the fp32 master weights too, so that a 16-bit run loses no precision."""
    weights, specs = _read_weights(name), shard_specs(model)
    masters: dict[Tensor, list[tuple[int, Tensor]]] = {param: [] for param in specs}
    for shard in optimizer.state_shards_to_load(dict.fromkeys(specs, "master")):
        if "master" in shard.tensors:
            masters[shard.param].append((shard.offset, shard.tensors["master"]))
    heads = model.config.num_attention_heads
    for param, spec in specs.items():
        part = spec.shard_of(from_transformers(spec.name, weights[transformers_name(spec.name)], heads))
        param.copy_(part)
        for offset, master in masters[param]:
            master.copy_(part.view(-1)[offset : offset + len(master)])


def _read_weights(name: str) -> dict[str, Tensor]:
    """Read all weights in fp32, under Transformers' names."""
    from transformers import GPT2LMHeadModel

    with loading_pretrained(name):
        model, report = GPT2LMHeadModel.from_pretrained(
            locate_pretrained(name),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # Transformers would initialize these at random and continue.
    if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ConfigError(
            f"model.init_from={name} has no {absent[0]} of the shape in its config.json"
            f"{f', and lacks {len(absent) - 1} more' if absent[1:] else ''}. Save or download it again."
        )
    if unused := sorted(key for key in report["unexpected_keys"] if not key.endswith(".masked_bias")):
        warn(f"model.init_from={name} has {len(unused)} weights that are not used, such as {unused[0]}.")
    return model.state_dict()
