"""Loads a Hugging Face model's weights into a new run. Each rank reads only its own slices of the files."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_optim.parallel.agreement import all_gather
from nemo_optim.training.config.families import family_of
from nemo_optim.training.config.families.family import Family
from nemo_optim.training.config.pretrained import fetch_pretrained, loading_pretrained
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.gpt import LanguageModel
from nemo_optim.training.models.hf_conversion import Conversion, conversion
from nemo_optim.training.models.sharding import ShardSpec, shard_specs
from nemo_optim.training.optim import SteppingOptimizer

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HEAD = "lm_head.weight"
_NOT_WEIGHTS = (".masked_bias", ".attn.bias", ".inv_freq")
"""Constants that older releases of Transformers saved."""


@torch.no_grad()
def load_pretrained(name: str, model: LanguageModel, optimizer: SteppingOptimizer) -> None:
    """Fill this rank's weights, and the fp32 master weights too, so that a 16-bit run loses no precision."""
    specs, family = shard_specs(model), family_of(model.architecture)
    plans = {
        spec: conversion(spec.name, spec.global_shape, model.architecture, family) for spec in specs.values()
    }
    needed = {
        theirs: shape[::-1] if plan.transposed else shape
        for spec, plan in plans.items()
        for theirs, shape in plan.their_shapes(spec.global_shape).items()
    }
    needed = {theirs: shape for stage in all_gather(needed) for theirs, shape in stage.items()}
    masters: dict[Tensor, list[tuple[int, Tensor]]] = {param: [] for param in specs}
    for shard in optimizer.state_shards_to_load(dict.fromkeys(specs, "master")):
        if "master" in shard.tensors:
            masters[shard.param].append((shard.offset, shard.tensors["master"]))
    with ExitStack() as files:
        with loading_pretrained(name):
            stored = {key: tensor for file in _find_files(name) for key, tensor in _open(file, files)}
        stored = _match_names(name, stored, needed, family)
        for param, spec in specs.items():
            part = _read_shard(stored, spec, plans[spec])
            param.copy_(part.view(param.shape))
            for offset, master in masters[param]:
                master.copy_(part.view(-1)[offset : offset + len(master)])


def _find_files(name: str) -> list[Path]:
    for single in _WEIGHT_FILES:
        folder = fetch_pretrained(name, single, f"{single}.index.json")
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [fetch_pretrained(name, *parts) / part for part in parts]
    raise ConfigError(
        f"model.init_from={name} has no {' or '.join(_WEIGHT_FILES)}. Save or download it again."
    )


def _open(file: Path, files: ExitStack) -> Iterator[tuple[str, Tensor]]:
    """Map a file's tensors into memory. The system reads a page only when it is used."""
    from safetensors import safe_open
    from transformers.modeling_utils import load_state_dict

    if file.suffix == ".safetensors":
        opened: Any = files.enter_context(safe_open(file, "pt"))
        yield from ((key, opened.get_tensor(key)) for key in opened.keys())  # noqa: SIM118
    else:
        yield from load_state_dict(file).items()


def _match_names(
    name: str, stored: dict[str, Tensor], needed: dict[str, tuple[int, ...]], family: Family
) -> dict[str, Tensor]:
    """Give the tensors their full names. Refuses a missing one, which Transformers would draw at random."""
    stored = {family.prefix + key if family.prefix + key in needed else key: t for key, t in stored.items()}
    if _HEAD in stored and _HEAD not in needed:  # A file may hold a tied weight under either name, or both.
        embedding = stored.setdefault(f"{family.modules['embedding.word_embeddings']}.weight", stored[_HEAD])
        if not torch.equal(embedding, stored.pop(_HEAD).to(embedding.dtype)):
            raise ConfigError(
                f"model.init_from={name} ties {_HEAD} to the embedding, but its files hold two different "
                "tensors. Set tie_word_embeddings to false in its config.json, to use both."
            )
    if absent := sorted(
        key for key, shape in needed.items() if key not in stored or stored[key].shape != shape
    ):
        raise ConfigError(
            f"model.init_from={name} has no {absent[0]} of the shape in its config.json"
            f"{f', and lacks {len(absent) - 1} more' if absent[1:] else ''}. Save or download it again."
        )
    if unused := sorted(key for key in stored.keys() - needed.keys() if not key.endswith(_NOT_WEIGHTS)):
        warn(f"model.init_from={name} has {len(unused)} weights that are not used, such as {unused[0]}.")
    return stored


def _read_shard(stored: dict[str, Tensor], spec: ShardSpec, plan: Conversion) -> Tensor:
    """Read this rank's shard in fp32. The vocabulary's padding is zero."""
    part = torch.zeros(spec.local_shape, device="cpu")
    for run in plan.runs:
        *half, first = run.our_index
        top, *left = spec.global_offset[len(half) :]
        rows = part[tuple(half)]
        start, stop = max(first, top), min(first + run.length, top + len(rows))
        if start < stop:
            source = stored[run.theirs].t() if plan.transposed else stored[run.theirs]
            source = source.narrow(0, run.their_first + start - first, stop - start)
            rows[start - top : stop - top] = source.narrow(1, left[0], rows.size(1)) if left else source
    return part
