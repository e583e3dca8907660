"""Draws a new model's weights, which depend only on the seed."""

import hashlib
import math
import re

import torch

from nemo_optim.training.config.schema import ModelConfig
from nemo_optim.training.models.gpt import LanguageModel
from nemo_optim.training.models.sharding import shard_specs


@torch.no_grad()
def initialize(model: LanguageModel, settings: ModelConfig) -> None:
    """Draw each full matrix from a generator seeded by its name, and keep this rank's shard.

    Neither the order of construction nor the parallel layout can then change a weight.
    """
    for param, spec in shard_specs(model).items():
        if param.dim() < 2:
            continue
        layer = [int(number) for number in re.findall(r"\.(\d+)\.", spec.name)]
        stream = " ".join([str(settings.seed), re.sub(r"\.\d+\.", ".", spec.name), str(layer)])
        seed = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:8])
        full = torch.randn(spec.global_shape, generator=torch.Generator().manual_seed(seed))
        # As in GPT-2, the two projections of each layer that add to the residual stream start smaller.
        residual = spec.name.endswith(("linear_proj.weight", "linear_fc2.weight"))
        divisor = math.sqrt(2 * settings.num_layers) if residual and settings.use_scaled_init_method else 1
        param.copy_(spec.shard_of(full).view(param.shape) * (settings.init_method_std / divisor))
