"""Turns a `DistributedFusedAdam`'s state into DCP chunks, and a placeholder for the main checkpoint file.

A chunk's key is `<optimizer>/<parameter>/<role>`, with both numbered as in the trainer's state
dicts. All but `step` are flat, in row-major order. An 8-bit moment's scales count blocks.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torch.optim import Optimizer

from nemo_optim.checkpoint.dcp import Chunk, read_chunks, read_metadata
from nemo_optim.diagnostics import name_of
from nemo_optim.kernels.blocks import BLOCK
from nemo_optim.kernels.formats import Moment, length_of, shape_of
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers import state_dicts
from nemo_optim.optimizers.adam_base import AdamBase
from nemo_optim.optimizers.base import StateShard
from nemo_optim.optimizers.masters import MASTER_KEYS
from nemo_optim.optimizers.moments import CONVERTED, copy_moment, moments_in, reads_directly
from nemo_optim.parallel.model import group_rank

Placeholder = dict[str, Any]
SHARDED = "sharded"
"""The key that identifies a placeholder. It has no `state`, so no optimizer takes it for a state dict."""


def placeholder(optimizer: AdamBase, number: int) -> Placeholder:
    shapes = [list(param.shape) for param in params_of(optimizer)]
    return {"param_groups": optimizer.save_groups(), SHARDED: {"optimizer": number, "shapes": shapes}}


def format_version(optimizer: AdamBase) -> int:
    """Return the oldest format of folder that can hold an optimizer's chunks."""
    return 2 if optimizer.state_format.is_quantized or optimizer.has_muon else 1


def own_chunks(optimizer: AdamBase, number: int) -> list[Chunk]:
    """Return the chunks that this rank saves, on the CPU. Only the first replica of a slice saves it."""
    shards = [] if group_rank(optimizer.state_replicas) else optimizer.state_shards()
    return [
        chunk._replace(data=chunk.data.cpu())
        for shard, chunk in _chunks(optimizer, number, shards)
        if shard.offset == 0 or chunk.data is not shard.step
    ]


def load(optimizer: Optimizer, saved: Placeholder, folder: Path) -> None:
    """Load sharded state. Each rank of a sharded optimizer reads only its own slices."""
    if not (isinstance(optimizer, AdamBase) and optimizer.grads.sharded):
        optimizer.load_state_dict(read_full(saved, folder))
        return
    number, metadata = saved[SHARDED]["optimizer"], read_metadata(folder)
    keys, forms = metadata.state_dict_metadata, {}
    for param, index, _ in state_dicts.pair_up(optimizer.param_groups, saved["param_groups"]):
        state_dicts.check_shape(param, "weight", saved[SHARDED]["shapes"][index], partial(name_of, optimizer))
        if f"{number}/{index}/step" in keys:
            forms[param] = next((form for form in MASTER_KEYS if f"{number}/{index}/{form}" in keys), None)
    settings = state_dicts.read_settings(optimizer.param_groups, saved["param_groups"], optimizer.has_muon)
    shards = optimizer.state_shards_to_load(forms)
    if any(forms[shard.param] not in (None, *shard.tensors) for shard in shards):
        optimizer.grads.warn_once(
            "The checkpoint's master weights are dropped, as this optimizer keeps none."
        )
    indices = {param: index for index, param in enumerate(params_of(optimizer))}
    direct, converted = [], False
    for shard in shards:
        prefix, tensors = f"{number}/{indices[shard.param]}", dict(shard.tensors)
        for moment in moments_in(shard.tensors):
            if not reads_directly(keys.get(f"{prefix}/{moment.name}"), tensors.get(moment.name)):
                converted |= _load_moment(folder, metadata, prefix, shard, moment)
                tensors = {role: flat for role, flat in tensors.items() if role not in moment.all_keys}
        direct.append(shard._replace(tensors=tensors))
    chunks = [chunk for _, chunk in _chunks(optimizer, number, direct)]
    # A checkpoint may have no masters, which then start from the weights.
    read_chunks(
        folder, metadata, [c for c in chunks if c.key in keys or not c.key.endswith(tuple(MASTER_KEYS))]
    )
    optimizer.load_groups(settings)
    if converted:
        optimizer.grads.warn_once(CONVERTED)


def _load_moment(folder: Path, metadata: Metadata, prefix: str, shard: StateShard, moment: Moment) -> bool:
    """Read the saved blocks that cover a shard, and convert them. Returns whether to tell the user."""
    entries: dict[str, Any] = metadata.state_dict_metadata
    skipped, saved = shard.offset % BLOCK, {}
    for role in (moment.codes, moment.scales) if f"{prefix}/{moment.codes}" in entries else (moment.name,):
        dtype = entries[f"{prefix}/{role}"].properties.dtype
        saved[role] = torch.empty(length_of(role, skipped + shard.size), dtype=dtype, device="cpu")
    chunks = [_chunk(prefix, role, shard.param, shard.offset - skipped, flat) for role, flat in saved.items()]
    read_chunks(folder, metadata, chunks)
    return copy_moment(moment, shard.tensors, saved, skipped)


def read_full(saved: Placeholder, folder: Path) -> dict[str, Any]:
    """Return the state dict that the optimizer itself would have given."""
    metadata = read_metadata(folder)
    state: dict[int, dict[str, Any]] = {}
    chunks = []
    entry: Any
    for key, entry in metadata.state_dict_metadata.items():
        number, index, role = key.split("/")
        if int(number) == saved[SHARDED]["optimizer"]:
            data = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            chunks.append(Chunk.of_tensor(key, data))
            shape = () if role == "step" else shape_of(role, saved[SHARDED]["shapes"][int(index)])
            state.setdefault(int(index), {})[role] = data.view(shape)
    read_chunks(folder, metadata, chunks)
    return {
        "state": {index: state[index] for index in sorted(state) if state[index]["step"] > 0},
        "param_groups": saved["param_groups"],
        "format_version": state_dicts.format_version(state),
    }


def _chunks(
    optimizer: Optimizer, number: int, shards: list[StateShard]
) -> Iterator[tuple[StateShard, Chunk]]:
    indices = {param: index for index, param in enumerate(params_of(optimizer))}
    for shard in shards:
        prefix = f"{number}/{indices[shard.param]}"
        yield shard, Chunk.of_tensor(f"{prefix}/step", shard.step)  # type: ignore[arg-type]
        for role, flat in shard.tensors.items():
            yield shard, _chunk(prefix, role, shard.param, shard.offset, flat)


def _chunk(prefix: str, role: str, param: Tensor, offset: int, flat: Tensor) -> Chunk:
    return Chunk(f"{prefix}/{role}", [length_of(role, param.numel())], [length_of(role, offset)], flat)
