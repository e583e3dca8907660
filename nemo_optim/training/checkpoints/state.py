"""Converts a `TrainState` to a manifest and chunks of named tensors, and back."""

import io
import math
import warnings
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
from nemo_optim.kernels.formats import SCALE_KEYS
from nemo_optim.optimizers.masters import MASTER_KEYS, master_form
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.optimizers.moments import CONVERTED, moments_in, reads_directly
from nemo_optim.parallel.agreement import all_gather
from nemo_optim.parallel.balance import balance
from nemo_optim.parallel.model import ModelParallelism, group_rank, group_size
from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.checkpoints.moments import load_moment, scale_chunks
from nemo_optim.training.checkpoints.rng import restore_rng, rng_chunks
from nemo_optim.training.checkpoints.store import FORMAT_VERSION
from nemo_optim.training.config.pretrained import saved_architecture
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.sharding import shard_specs
from nemo_optim.training.train_state import TrainState

_T = TypeVar("_T")
_PROGRESS_KEYS = {"optimizer_steps": "taken", "consecutive_skips": "futile"}
"""The fields of `Progress` that have another name in a manifest."""


def build_manifest(state: TrainState) -> dict[str, Any]:
    """Collect everything that a checkpoint holds apart from its tensors."""
    return {
        "format_version": FORMAT_VERSION,
        "progress": {_PROGRESS_KEYS.get(name, name): count for name, count in asdict(state.progress).items()},
        "dtype": str(state.model.config.params_dtype).removeprefix("torch."),
        "ranks": dist.get_world_size(),
        "device": state.device.type,
        "architecture": asdict(state.model.architecture),
        "data": state.corpus.fingerprint if dist.get_rank() == 0 else None,
        "scaler": None if state.scaler is None else state.scaler.state_dict(),
        "config": asdict(state.config),
    }


@torch.no_grad()
def local_chunks(state: TrainState) -> Iterator[Chunk]:
    """Yield the chunks that this rank saves, as views. Ranks with the same tensors divide them up."""
    state.wait_for_params()
    specs, optimizer = shard_specs(state.model), state.optimizer
    unique = {p for p, counts in zip(specs, ModelParallelism().unique(list(specs)), strict=True) if counts}
    replicas = parallel_state.get_data_parallel_group()
    for param in _assign_to_rank({p: p.numel() for p in specs if p in unique}, replicas):
        yield from specs[param].chunks("weight", param.detach().view(-1))
    # Before the first step there is no state, so save what that step would start from.
    everything = optimizer.state_shards() or optimizer.state_shards_to_load(dict.fromkeys(specs))
    shards = [shard for shard in everything if shard.param in unique]
    sizes = {index: sum(map(len, shard.tensors.values())) for index, shard in enumerate(shards)}
    for shard in (shards[index] for index in _assign_to_rank(sizes, optimizer.state_replicas)):
        spec = specs[shard.param]
        for role, flat in shard.tensors.items():
            if role in SCALE_KEYS:
                yield from scale_chunks(spec, shard, role)
            else:
                yield from spec.chunks(role, flat, shard.offset)
        if shard.step is not None and shard.offset == 0 and not any(spec.global_offset):
            yield Chunk.of_tensor(f"step/{spec.name}", shard.step)
    if isinstance(optimizer, MixedPrecisionOptimizer) and replicas.rank() == 0:
        yield _third_party_chunk(optimizer.state_dict())
    yield from rng_chunks(state.device)


@torch.no_grad()
def restore(state: TrainState, folder: Path, manifest: dict[str, Any]) -> None:
    """Load a verified checkpoint into a new run's state. The settings stay those of the new run."""
    _check_architecture(state, folder, manifest)
    metadata, specs, optimizer = read_metadata(folder), shard_specs(state.model), state.optimizer
    roles = {key.partition("/")[0] for key in metadata.state_dict_metadata}
    chunks = [chunk for p, spec in specs.items() for chunk in spec.chunks("weight", p.detach().view(-1))]
    if isinstance(optimizer, MixedPrecisionOptimizer):
        _restore_third_party(state, folder, metadata)  # in format 1 this has the master weights too
    shards = optimizer.state_shards_to_load(dict.fromkeys(specs, form := master_form(roles)))
    if form and any(form not in shard.tensors for shard in shards):
        warn("the checkpoint's master weights are dropped, because this run keeps none.")
    converted = False
    for shard in shards:
        spec, direct = specs[shard.param], shard.tensors.keys() & roles & MASTER_KEYS.keys()
        if shard.step is not None:
            chunks.append(Chunk.of_tensor(f"step/{spec.name}", shard.step))
            for moment in moments_in(shard.tensors):
                if reads_directly(
                    metadata.state_dict_metadata.get(f"{moment.name}/{spec.name}"),
                    shard.tensors.get(moment.name),
                ):
                    direct.add(moment.name)
                else:
                    converted |= load_moment(folder, metadata, spec, shard, moment)
        for role in direct:
            chunks += spec.chunks(role, shard.tensors[role], shard.offset)
    read_chunks(folder, metadata, chunks)
    if any(all_gather(converted)):
        warn(CONVERTED[0].lower() + CONVERTED[1:])
    if state.scaler is not None:
        restarted = manifest["config"]["scaler"]["init_scale"] != state.config.scaler.init_scale
        _restore_scaler(state.scaler, {} if restarted else manifest["scaler"])
    _restore_progress(state, manifest["progress"])
    restore_rng(state, folder, metadata, manifest)


def _restore_progress(state: TrainState, saved: dict[str, int]) -> None:
    """Restore the counters, and replay the scheduler instead of loading it, so that new settings apply."""
    for name in asdict(state.progress):
        setattr(state.progress, name, saved[_PROGRESS_KEYS.get(name, name)])
    if state.scheduler is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of")  # the optimizer has not stepped yet
            for _ in range(state.progress.optimizer_steps):
                state.scheduler.step()


def _check_architecture(state: TrainState, folder: Path, manifest: dict[str, Any]) -> None:
    old, new = saved_architecture(manifest).settings(), state.model.architecture.settings()
    if changes := [f"{key} was {old[key]} and is now {new[key]}" for key in old if old[key] != new[key]]:
        raise ConfigError(
            f"cannot resume from {folder}: the model's {'; '.join(changes)}. Use "
            f"model.init_from={manifest['config']['model'].get('init_from') or 'null'} as it was, or start a "
            "new run with another exp_manager.explicit_log_dir."
        )


def _assign_to_rank(sizes: dict[_T, int], group: ProcessGroup | None) -> list[_T]:
    """Pick this rank's items, so that all ranks get about the same total size."""
    return [
        item for item, rank in balance(sizes, [0] * group_size(group)).items() if rank == group_rank(group)
    ]


def _third_party_key() -> str:
    """Name the state of another library's optimizer. It cannot be resharded, so it is saved per rank."""
    return f"optimizer/{parallel_state.get_model_parallel_group().rank()}"


def _third_party_chunk(state_dict: dict[str, Any]) -> Chunk:
    """Serialize a state dict, less the master weights, which are saved by name so that export finds them."""
    per_param = {
        key: {role: value for role, value in entry.items() if role not in MASTER_KEYS}
        for key, entry in state_dict["state"].items()
    }
    torch.save(state_dict | {"state": per_param}, file := io.BytesIO())
    return Chunk.of_tensor(_third_party_key(), torch.frombuffer(file.getbuffer(), dtype=torch.uint8))


def _restore_third_party(state: TrainState, folder: Path, metadata: Metadata) -> None:
    entry: Any = metadata.state_dict_metadata[_third_party_key()]
    data: Tensor = torch.empty(entry.size, dtype=torch.uint8)
    read_chunks(folder, metadata, [Chunk.of_tensor(_third_party_key(), data)])
    saved = torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)
    for theirs, ours in zip(saved["param_groups"], state.optimizer.param_groups, strict=True):
        theirs.update({key: value for key, value in ours.items() if key not in ("params", "step")})
    state.optimizer.load_state_dict(saved)


def _restore_scaler(scaler: GradScaler, saved: dict[str, Any]) -> None:
    """Restore the loss scale and its counters, clamped to this run's limits."""
    state = scaler.state_dict()
    state |= {key: saved[key] for key in ("scale", "_growth_tracker", "_hysteresis_tracker") if key in saved}
    state["scale"] = min(max(state["scale"], state["min_scale"]), state["max_scale"] or math.inf)
    state["_hysteresis_tracker"] = min(state["_hysteresis_tracker"], state["hysteresis"])
    scaler.load_state_dict(state)
