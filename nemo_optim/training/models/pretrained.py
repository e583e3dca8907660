"""Starting a run from pretrained weights."""

import torch
from torch import Tensor

from nemo_optim.optimizers.adam_base import AdamBase
from nemo_optim.training.config.pretrained import read_weights
from nemo_optim.training.models.hf_conversion import from_transformers, transformers_name
from nemo_optim.training.models.sharding import find_places
from nemo_optim.training.trainer import Trainer


@torch.no_grad()
def start_from(trainer: Trainer, name: str) -> None:
    """Fill this rank's weights, and their masters too, so that a 16-bit run loses no bit of them."""
    weights, places, optimizer = read_weights(name), find_places(trainer.model), trainer.optimizer
    masters: dict[Tensor, list[tuple[int, Tensor]]] = {param: [] for param in places}
    for shard in optimizer.state_shards_to_load(dict.fromkeys(places, "master")):
        if "master" in shard.tensors:
            masters[shard.param].append((shard.offset, shard.tensors["master"]))
    heads = trainer.config.model.num_attention_heads
    for param, place in places.items():
        part = place.part_of(from_transformers(place.name, weights[transformers_name(place.name)], heads))
        param.copy_(part)
        for offset, master in masters[param]:
            master.copy_(part.view(-1)[offset : offset + len(master)])
