"""A trainer's state as blocks of named tensors and a manifest, and back."""

import io
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import Metadata

from nemo_optim.checkpoint.dcp import Chunk, read_chunks, read_metadata
from nemo_optim.optimizers.masters import MASTER_KEYS, master_form
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.parallel.model import ModelParallelism, group_rank, group_size
from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.architecture import Architecture
from nemo_optim.training.checkpoints import rng
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.sharding import find_places
from nemo_optim.training.trainer import Progress, Trainer

_T = TypeVar("_T")


def describe(trainer: Trainer) -> dict[str, Any]:
    """All of a checkpoint but its tensors."""
    weight = next(trainer.model.parameters())
    return {
        "progress": asdict(trainer.progress),
        "dtype": str(weight.dtype).removeprefix("torch."),
        "ranks": dist.get_world_size(),
        "device": weight.device.type,
        "architecture": asdict(trainer.model.architecture),
        "data": trainer.corpus.fingerprint if dist.get_rank() == 0 else None,
        "scaler": None if trainer.scaler is None else trainer.scaler.state_dict(),
        "config": asdict(trainer.config),
    }


@torch.no_grad()
def own_blocks(trainer: Trainer) -> Iterator[Chunk]:
    """What this rank saves, as views of the live state. Ranks that hold the same tensors share them out."""
    trainer.finish()
    places, optimizer = find_places(trainer.model), trainer.optimizer
    unique = {p for p, counts in zip(places, ModelParallelism().unique(list(places)), strict=True) if counts}
    replicas = parallel_state.get_data_parallel_group()
    for param in _share({p: p.numel() for p in places if p in unique}, replicas):
        yield from places[param].blocks("weight", param.detach().view(-1))
    if not (everything := optimizer.state_shards()):  # there is none before step 1
        everything = optimizer.state_shards_to_load(dict.fromkeys(places))
    shards = [shard for shard in everything if shard.param in unique]
    sizes = {index: sum(map(len, shard.tensors.values())) for index, shard in enumerate(shards)}
    for shard in (shards[index] for index in _share(sizes, optimizer.state_replicas)):
        place = places[shard.param]
        for role, flat in shard.tensors.items():
            yield from place.blocks(role, flat, shard.offset)
        if shard.step is not None and shard.offset == 0 and not any(place.corner):
            yield Chunk.of_tensor(f"step/{place.name}", shard.step)
    if isinstance(optimizer, MixedPrecisionOptimizer) and replicas.rank() == 0:
        yield _foreign_block(optimizer.state_dict())
    yield from rng.blocks(trainer.device)


@torch.no_grad()
def restore(trainer: Trainer, folder: Path, manifest: dict[str, Any]) -> None:
    """Load a checked checkpoint into a new trainer. Its settings stay those of this run."""
    _check_architecture(trainer, folder, manifest)
    metadata, places, optimizer = read_metadata(folder), find_places(trainer.model), trainer.optimizer
    roles = {key.partition("/")[0] for key in metadata.state_dict_metadata}
    blocks = [block for p, place in places.items() for block in place.blocks("weight", p.detach().view(-1))]
    if isinstance(optimizer, MixedPrecisionOptimizer):
        _restore_foreign(trainer, folder, metadata)  # in format 1 this has the masters too
    shards = optimizer.state_shards_to_load(dict.fromkeys(places, form := master_form(roles)))
    if form and any(form not in shard.tensors for shard in shards):
        warn("the checkpoint's master weights are dropped, because this run keeps none.")
    for shard in shards:
        place = places[shard.param]
        if shard.step is not None:
            blocks.append(Chunk.of_tensor(f"step/{place.name}", shard.step))
        for role in shard.tensors.keys() & roles:
            blocks += place.blocks(role, shard.tensors[role], shard.offset)
    read_chunks(folder, metadata, blocks)
    if trainer.scaler is not None:
        restarted = manifest["config"]["scaler"]["init_scale"] != trainer.config.scaler.init_scale
        _restore_scaler(trainer.scaler, {} if restarted else manifest["scaler"])
    trainer.continue_from(Progress(**manifest["progress"]))
    rng.restore(trainer, folder, metadata, manifest)


def _check_architecture(trainer: Trainer, folder: Path, manifest: dict[str, Any]) -> None:
    old, new = asdict(Architecture.from_manifest(manifest)), asdict(trainer.model.architecture)
    if changes := [f"{key} was {old[key]} and is now {new[key]}" for key in old if old[key] != new[key]]:
        raise ConfigError(
            f"cannot resume from {folder}: the model's {'; '.join(changes)}. Use "
            f"model.init_from={manifest['config']['model'].get('init_from') or 'null'} as it was, or start a "
            "new run with another exp_manager.explicit_log_dir."
        )


def _share(sizes: dict[_T, int], group: ProcessGroup | None) -> list[_T]:
    """This rank's items, when each in turn goes to the rank with the least so far."""
    loads, own = [0] * group_size(group), []
    for item in sorted(sizes, key=lambda item: -sizes[item]):
        rank = loads.index(min(loads))
        loads[rank] += sizes[item]
        if rank == group_rank(group):
            own.append(item)
    return own


def _foreign_key() -> str:
    """Another library's state has no known shape, so it is kept for each part of the model as it is."""
    return f"optimizer/{parallel_state.get_model_parallel_group().rank()}"


def _foreign_block(state_dict: dict[str, Any]) -> Chunk:
    """Without the masters, which are saved by name so that an export can find them."""
    state = {
        key: {role: value for role, value in entry.items() if role not in MASTER_KEYS}
        for key, entry in state_dict["state"].items()
    }
    torch.save(state_dict | {"state": state}, file := io.BytesIO())
    return Chunk.of_tensor(_foreign_key(), torch.frombuffer(file.getbuffer(), dtype=torch.uint8))


def _restore_foreign(trainer: Trainer, folder: Path, metadata: Metadata) -> None:
    entry: Any = metadata.state_dict_metadata[_foreign_key()]
    data: Tensor = torch.empty(entry.size, dtype=torch.uint8)
    read_chunks(folder, metadata, [Chunk.of_tensor(_foreign_key(), data)])
    saved = torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)
    for theirs, ours in zip(saved["param_groups"], trainer.optimizer.param_groups, strict=True):
        theirs.update({key: value for key, value in ours.items() if key not in ("params", "step")})
    trainer.optimizer.load_state_dict(saved)


def _restore_scaler(scaler: GradScaler, saved: dict[str, Any]) -> None:
    """Its position, within this run's limits."""
    state = scaler.state_dict()
    state |= {key: saved[key] for key in ("scale", "_growth_tracker", "_hysteresis_tracker") if key in saved}
    state["scale"] = min(max(state["scale"], state["min_scale"]), state["max_scale"] or math.inf)
    state["_hysteresis_tracker"] = min(state["_hysteresis_tracker"], state["hysteresis"])
    scaler.load_state_dict(state)
