"""Estimates whether a rank has room for unsharded gradients beside its shard of the optimizer's state.

The estimate uses only the settings and the size of the device, never the memory that happens to be free. A
resumed run therefore decides as the first run did, and adds up its gradients in the same order.
"""

import os
import re

import psutil
import torch
import torch.distributed as dist

from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.parallel.agreement import all_reduce_max
from nemo_optim.training.config.architecture import Architecture
from nemo_optim.training.config.schema import Config, ModelConfig
from nemo_optim.training.errors import SPREAD_MODEL, ConfigError
from nemo_optim.training.models.gpt import LanguageModel
from nemo_optim.training.models.loss import loss_bytes

_USABLE = 0.75
"""The rest is left for communication buffers, the allocator's waste and the error of the estimate."""
_STATE_BYTES = 12
"""Per parameter, at most: two moments and a master."""
_PLAIN = (None, 0, "fp32", "float32")


def unsharded_gradients_fit(config: Config, model: LanguageModel, optimizer: DistributedFusedAdam) -> bool:
    """Decide whether unsharded gradients fit on every rank. Collective."""
    weight, count = next(model.parameters()), sum(param.numel() for param in model.parameters())
    grad = optimizer.grad_sync_dtype.itemsize
    unsharded, sharded = max(grad, weight.itemsize), (grad + _STATE_BYTES) / optimizer.distributed_size
    per_parameter = weight.itemsize + unsharded + sharded
    needed = count * per_parameter + activation_bytes(config.model, model.architecture, weight)
    usable = _USABLE * device_bytes(weight.device, config.trainer.devices or 1)
    return not all_reduce_max([needed > usable], weight.device)[0]


def require_memory(config: Config, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
    """Raise `ConfigError` if a rank's weights, gradients and moments cannot fit, even with nothing else.

    Linux grants memory that it does not have, and kills the process without a message when it is used.
    """
    shape, optim, ranks = config.model, config.optim, config.trainer.devices or 1
    splits, width = shape.tensor_model_parallel_size * shape.pipeline_model_parallel_size, shape.hidden_size
    embeddings = 1 if model.share_embeddings_and_output_weights else 2
    count = model.num_layers * model.layer_weights + embeddings * model.vocab_size * width
    # Options may narrow or offload an Adam's two moments, and other optimizers may have none.
    changed = any(re.search("dtype$|offload", key) and value not in _PLAIN for key, value in optim.items())
    is_muon = optim["name"] == "muon"  # Muon keeps at least one fp32 moment per parameter.
    state = dtype.itemsize + (4 if is_muon else 8 if "adam" in optim["name"] and not changed else 0)
    shards = dist.get_world_size() // splits if is_muon or optim["name"].startswith("distributed") else 1
    needed = count / splits * (dtype.itemsize + (state / shards if config.trainer.max_steps else 0))
    available = device_bytes(device, ranks) + (
        psutil.swap_memory().total // ranks if device.type == "cpu" else 0
    )
    if needed > available:
        raise ConfigError(
            f"model.num_layers={shape.num_layers} and model.hidden_size={width} make {count:,} parameters, "
            f"which need at least {needed / 2**30:,.1f} GiB of memory on each rank. A rank here has "
            f"{available / 2**30:,.1f} GiB. Lower them, or {SPREAD_MODEL}."
        )


def activation_bytes(settings: ModelConfig, model: Architecture, weight: torch.Tensor) -> float:
    """Estimate one rank's activation memory, following Korthikanti et al. (arXiv:2205.05198).

    For each token, a layer keeps 5 vectors of the model's width, which only sequence parallelism splits.
    Tensor parallelism splits the rest: 4 of attention's width, and 2 of the MLP's, or 4 with a gate. A
    pipeline's first stage holds as many micro-batches as there are stages, which comes to all the layers.
    """
    ranks, tokens = settings.tensor_model_parallel_size, settings.micro_batch_size * settings.seq_length
    width = model.hidden_size / (ranks if settings.sequence_parallel else 1)
    split = (
        4 * model.num_attention_heads * model.kv_channels
        + (4 if model.is_gated else 2) * model.ffn_hidden_size
    )
    layer = 5 * width + split / ranks
    recomputes = settings.activations_checkpoint_granularity == "full"
    layers = layer + model.num_layers * width if recomputes else model.num_layers * layer
    loss = loss_bytes(tokens, model.vocab_size / ranks, model.hidden_size, weight.dtype, weight.device)
    return tokens * layers * weight.itemsize + loss


def device_bytes(device: torch.device, local_ranks: int) -> int:
    """Return a GPU's memory, or one rank's share of the machine's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // local_ranks
