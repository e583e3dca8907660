"""Saves and restores the random number generators that dropout uses."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch.distributed.checkpoint.metadata import Metadata

from nemo_optim.checkpoint.dcp import Chunk, read_chunks
from nemo_optim.training.models.model_parallel import seed_dropout
from nemo_optim.training.train_state import TrainState

_LAYOUT = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "sequence_parallel")


def rng_chunks(device: torch.device) -> list[Chunk]:
    """Copy the states of the device's generator and of those in megatron-core's RNG tracker."""
    default = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    states = {"default": default, **tensor_parallel.get_cuda_rng_tracker().get_states()}
    return [
        Chunk.of_tensor(f"random/{dist.get_rank()}/{name}", data.clone()) for name, data in states.items()
    ]


def restore_rng(state: TrainState, folder: Path, metadata: Metadata, manifest: dict[str, Any]) -> None:
    """Restore the generators. At another layout the saved ones do not apply, so seed new ones by the step."""
    model, device = state.config.model, state.device
    alike = all(manifest["config"]["model"][key] == getattr(model, key) for key in _LAYOUT)
    if not alike or (manifest["ranks"], manifest["device"]) != (dist.get_world_size(), device.type):
        seed_dropout(model.seed, state.progress.step)
        return
    found = rng_chunks(device)
    read_chunks(folder, metadata, found)
    states = {chunk.key.split("/", 2)[2]: chunk.data for chunk in found}
    (torch.cuda.set_rng_state if device.type == "cuda" else torch.set_rng_state)(states.pop("default"))
    tensor_parallel.get_cuda_rng_tracker().set_states(states)
