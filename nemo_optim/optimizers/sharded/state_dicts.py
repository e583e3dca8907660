"""Converts sharded state to and from state dicts.

The full state is as `optimizers/state_dicts.py` describes it. One rank's shard has the same keys,
but each tensor is flat and holds only that rank's fragments, end to end. A top-level `shard` says which.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_optim.kernels.bits import read_master
from nemo_optim.kernels.formats import range_of, shape_of
from nemo_optim.optimizers.masters import MASTER_KEYS, master_form
from nemo_optim.optimizers.moments import copy_moments
from nemo_optim.optimizers.sharded.state import ShardedState
from nemo_optim.optimizers.state_dicts import SavedState, check_shape, check_version, pair_up, read_state_dict
from nemo_optim.parallel.buckets import BucketLayout
from nemo_optim.parallel.collectives import gather_flat, gather_slices
from nemo_optim.parallel.model import group_rank, group_size

Entries = dict[Tensor, dict[str, Any]]


def save_full(state: ShardedState, keep: bool) -> Entries:
    """Gather each parameter's entry to the CPU. Collective. A parameter that was never stepped has none."""
    entries: Entries = defaultdict(dict)
    for shard in state.buckets.values():
        bucket = shard.bucket
        steps = gather_flat(shard.steps, bucket.sharding, state.layout.device).view(bucket.sharding.size, -1)
        for name, flat in shard.tensors().items():
            full = gather_slices(flat, bucket, state.layout.device)
            for index, fragment in enumerate(bucket.fragments):
                step = steps[bucket.first_rank_of(fragment), index]
                if keep and step > 0:
                    entry = entries[fragment.param]
                    if name not in entry:
                        entry.update(
                            {"step": step.clone(), name: full.new_empty(shape_of(name, fragment.param.shape))}
                        )
                    part = full[range_of(name, fragment.start, fragment.size)]
                    entry[name].view(-1)[range_of(name, fragment.offset, fragment.size)].copy_(part)
    for param, entry in entries.items():
        if "master" in entry and (blank := entry["master"].isnan()).any():
            entry["master"] = torch.where(blank, param.detach().to("cpu", torch.float32), entry["master"])
    return entries


def save_shard(state: ShardedState) -> Entries:
    """Return this rank's shard. All parameters have entries, even empty ones, so the ranks' keys agree."""
    shards_by_key: dict[Tensor, dict[str, list[Tensor]]] = defaultdict(dict)
    step_counts: dict[Tensor, Tensor] = {}
    for shard in state.buckets.values():
        steps = dict(zip(shard.bucket.params, shard.steps.cpu(), strict=True))
        step_counts.update((fragment.param, steps[fragment.param]) for fragment in shard.bucket.own)
        for name, flat in shard.tensors().items():
            for param in shard.bucket.params:
                shards_by_key[param].setdefault(name, [flat[:0]])
            for fragment in shard.bucket.own:
                shards_by_key[fragment.param][name].append(
                    flat[range_of(name, fragment.start, fragment.size)]
                )
    return {
        param: {"step": step_counts.get(param, torch.zeros((), dtype=torch.float32, device="cpu")).clone()}
        | {name: torch.cat(parts).cpu() for name, parts in named.items()}
        for param, named in shards_by_key.items()
    }


def describe_shard(layout: BucketLayout) -> dict[str, Any]:
    _check_regular(layout)
    index = {param: number for number, param in enumerate(layout.params)}
    return _position(layout) | {
        "shapes": [list(param.shape) for param in layout.params],
        "placed": [[index[param] for param in params] for params in layout.history],
        "ranges": {index[param]: ranges for param, ranges in _own_ranges(layout).items()},
    }


def read_and_place(
    state_dict: dict[str, Any],
    groups: list[dict[str, Any]],
    layout: BucketLayout,
    name: Callable[[Tensor], str],
    has_muon: bool,
) -> SavedState:
    """Check a state dict, and assign its parameters to buckets. If it does not fit, nothing changes."""
    sizes, trial = None, layout.copy()
    if "shard" in state_dict:
        check_version(state_dict, shard=True)
        _check_regular(layout)
        list(pair_up(groups, state_dict["param_groups"]))
        sizes = _place_as_saved(trial, state_dict["shard"], name)
    saved = read_state_dict(state_dict, groups, name, sizes, has_muon)
    if waiting := saved.state.keys() - set(layout.params):
        raise ValueError(f"{name(waiting.pop())} has no storage yet. Load the model's weights first")
    trial.place([p for p in reversed(layout.params) if p in saved.state or p.requires_grad])
    for params in trial.history:
        layout.place(params)
    return saved


def _place_as_saved(
    layout: BucketLayout, saved: dict[str, Any], name: Callable[[Tensor], str]
) -> dict[Tensor, int]:
    """Rebuild a saved shard's layout, or refuse it. Returns this rank's element count for each parameter."""
    fix = "Only the full state, from state_dict(), loads into another layout"
    for key, value in _position(layout).items():
        if saved[key] != value:
            raise ValueError(f"This shard was saved with {key} {saved[key]}, and here that is {value}. {fix}")
    for param, shape in zip(layout.params, saved["shapes"], strict=True):
        check_shape(param, "weight", shape, name)
    for indices in saved["placed"]:
        layout.place([layout.params[index] for index in indices])
    own = _own_ranges(layout)
    for index in (index for indices in saved["placed"] for index in indices):
        if saved["ranges"].get(index) != own.get(param := layout.params[index]):
            raise ValueError(
                f"This shard holds another part of {name(param)} than this rank owns, as after a change of "
                f"bucket_cap_mb, or to or from 8-bit moments. {fix}"
            )
    return {param: sum(size for _, size in own.get(param, [])) for param in layout.params}


def load(state: ShardedState, saved: SavedState, full: bool) -> bool:
    """Replace all state with checked entries, full or this rank's. Returns whether moments were converted."""
    entries = saved.state
    state.reset_for_load({param: master_form(entry) for param, entry in entries.items()})
    state.extras, state.other = saved.extras, saved.other
    read: dict[Tensor, int] = defaultdict(int)
    converted = False
    for shard in state.shards():
        param, offset, step, tensors = shard
        if (entry := entries.get(param)) is None:
            continue
        start, size = offset if full else read[param], shard.size
        read[param] += size
        step.fill_(entry["step"])  # type: ignore[union-attr]
        converted |= copy_moments(tensors, entry, start)
        for name in tensors.keys() & MASTER_KEYS:
            flat = tensors[name]
            if name in entry:
                flat.copy_(entry[name].reshape(-1)[start : start + size])
            elif "remainder" in entry and param.dtype == torch.bfloat16:
                weight = param.detach().reshape(-1)[offset : offset + size]
                remainder = entry["remainder"].reshape(-1)[start : start + size]
                flat.copy_(read_master(weight, remainder.to(weight.device)))
    return converted


def _check_regular(layout: BucketLayout) -> None:
    if layout.retired or len(layout.params) != len(layout.listed()):
        raise ValueError(
            "A shard cannot describe an optimizer whose parameters have been removed or have no storage yet. "
            "Use the full state, from state_dict()"
        )


def _position(layout: BucketLayout) -> dict[str, int]:
    return {
        "data-parallel size": group_size(layout.data.process_group),
        "data-parallel rank": group_rank(layout.data.process_group),
        "sharding size": layout.data.dense.size,
        "bucket size": layout.capacity,
    }


def _own_ranges(layout: BucketLayout) -> dict[Tensor, list[list[int]]]:
    """Return the offset and size of each of this rank's fragments."""
    ranges = defaultdict(list)
    for bucket in layout.buckets:
        for fragment in bucket.own:
            ranges[fragment.param].append([fragment.offset, fragment.size])
    return dict(ranges)
