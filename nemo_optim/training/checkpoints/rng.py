"""The random streams behind dropout."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch.distributed.checkpoint.metadata import Metadata

from nemo_optim.checkpoint.dcp import Chunk, read_chunks
from nemo_optim.training.trainer import Trainer

_LAYOUT = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "sequence_parallel")


def blocks(device: torch.device) -> list[Chunk]:
    """Copies of the states of the device's generator, then of megatron-core's named streams."""
    default = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    states = {"default": default, **tensor_parallel.get_cuda_rng_tracker().get_states()}
    return [
        Chunk.of_tensor(f"random/{dist.get_rank()}/{name}", state.clone()) for name, state in states.items()
    ]


def restore(trainer: Trainer, folder: Path, metadata: Metadata, manifest: dict[str, Any]) -> None:
    """Go on with the saved streams. At another layout none fits, so start some that no step has used."""
    model, device = trainer.config.model, trainer.device
    alike = all(manifest["config"]["model"][key] == getattr(model, key) for key in _LAYOUT)
    if not alike or (manifest["ranks"], manifest["device"]) != (dist.get_world_size(), device.type):
        place = parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_data_parallel_rank()
        seed = np.random.SeedSequence([model.seed, *place, trainer.progress.step]).generate_state(1)[0]
        tensor_parallel.model_parallel_cuda_manual_seed(int(seed), force_reset_rng=True)
        return
    found = blocks(device)
    read_chunks(folder, metadata, found)
    states = {block.key.split("/", 2)[2]: block.data for block in found}
    (torch.cuda.set_rng_state if device.type == "cuda" else torch.set_rng_state)(states.pop("default"))
    tensor_parallel.get_cuda_rng_tracker().set_states(states)
