"""A `DistributedFusedAdam`'s state as blocks, and the outline that stands in for it in a checkpoint.

A block's key is `<optimizer>/<parameter>/<role>`, with both numbered as in Lightning's and torch's state
dicts. All but `step` are flat, in row-major order.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from nemo_optim.checkpoint.dcp import Chunk, read_chunks, read_metadata
from nemo_optim.optimizers import state_format
from nemo_optim.optimizers.adam_base import Piece
from nemo_optim.optimizers.base import stepping
from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.optimizers.masters import MASTER_KEYS
from nemo_optim.parallel.model import group_rank

Outline = dict[str, Any]
SHARDED = "sharded"
"""The key that marks an outline. It has no `state`, so no optimizer takes it for a state dict."""


def outline(optimizer: DistributedFusedAdam, number: int) -> Outline:
    shapes = [list(param.shape) for param in optimizer.parameters()]
    return {"param_groups": optimizer._saved_groups(), SHARDED: {"optimizer": number, "shapes": shapes}}


def outlines(checkpoint: dict[str, Any]) -> list[Outline]:
    return [state for state in checkpoint.get("optimizer_states", ()) if SHARDED in state]


def own_blocks(optimizer: DistributedFusedAdam, number: int) -> list[Chunk]:
    """On the CPU. Of ranks that hold the same slices, the first saves them."""
    pieces = [] if group_rank(optimizer._replicas()) else optimizer._pieces()
    return [
        block._replace(data=block.data.cpu())
        for piece, block in _blocks(optimizer, number, pieces)
        if piece.offset == 0 or block.data is not piece.step
    ]


def load(optimizer: Optimizer, saved: Outline, folder: Path) -> None:
    """Each rank reads only its slices, unless the state has to be converted."""
    if not isinstance(optimizer, DistributedFusedAdam):
        optimizer.load_state_dict(read_whole(saved, folder))
        return
    number, metadata = saved[SHARDED]["optimizer"], read_metadata(folder)
    keys, stored = metadata.state_dict_metadata, []
    converts = False
    for param, index, _ in state_format.pair_up(optimizer.param_groups, saved["param_groups"]):
        state_format.check_shape(param, "weight", saved[SHARDED]["shapes"][index], optimizer._name)
        if f"{number}/{index}/step" in keys:
            form = next((form for form in MASTER_KEYS if f"{number}/{index}/{form}" in keys), None)
            converts |= form != optimizer._sharded.masters.key(param.dtype)
            stored.append(param)
    if converts:
        optimizer.load_state_dict(read_whole(saved, folder))
        return
    settings = state_format.read_settings(optimizer.param_groups, saved["param_groups"])
    optimizer.param_sync()
    optimizer._follow_groups()
    with stepping():
        wanted = set(stored)  # some may be frozen for now
        optimizer._layout.place([p for p in optimizer._layout.params[::-1] if p in wanted or p.requires_grad])
        pieces = [piece for piece in optimizer._blank_pieces(None) if piece.param in wanted]
        read_chunks(folder, metadata, [block for _, block in _blocks(optimizer, number, pieces)])
        optimizer._load_settings(settings)


def read_whole(saved: Outline, folder: Path) -> dict[str, Any]:
    """The state dict that the optimizer itself would have given."""
    metadata = read_metadata(folder)
    state: dict[int, dict[str, Any]] = {}
    blocks = []
    entry: Any
    for key, entry in metadata.state_dict_metadata.items():
        number, index, role = key.split("/")
        if int(number) == saved[SHARDED]["optimizer"]:
            data = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            blocks.append(Chunk.of_tensor(key, data))
            shape = () if role == "step" else saved[SHARDED]["shapes"][int(index)]
            state.setdefault(int(index), {})[role] = data.view(shape)
    read_chunks(folder, metadata, blocks)
    return {
        "state": {index: state[index] for index in sorted(state) if state[index]["step"] > 0},
        "param_groups": saved["param_groups"],
        "format_version": state_format.FORMAT_VERSION,
    }


def _blocks(
    optimizer: DistributedFusedAdam, number: int, pieces: list[Piece]
) -> Iterator[tuple[Piece, Chunk]]:
    indices = {param: index for index, param in enumerate(optimizer.parameters())}
    for piece in pieces:
        prefix = f"{number}/{indices[piece.param]}"
        yield piece, Chunk.of_tensor(f"{prefix}/step", piece.step)
        for role, flat in piece.state.items():
            yield piece, Chunk(f"{prefix}/{role}", [piece.param.numel()], [piece.offset], flat)
