"""Exports a checkpoint as a Transformers folder, in one process."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from nemo_optim.checkpoint.atomic import creating_folder
from nemo_optim.checkpoint.dcp import Chunk, read_chunks, read_metadata
from nemo_optim.kernels.bits import read_master
from nemo_optim.optimizers.masters import MASTER_KEYS
from nemo_optim.training.checkpoints.store import MANIFEST, CheckpointStore, find_damage, read_manifest
from nemo_optim.training.config.pretrained import HF_SHAPE_KEYS, Architecture
from nemo_optim.training.data.tokenizer import BYTES, save_tokenizer
from nemo_optim.training.errors import ConfigError, file_errors, out_of_memory
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.log_filters import quiet_transformers
from nemo_optim.training.models.hf_conversion import to_transformers, transformers_name


def export(run: Path, out: Path) -> str:
    """Export a run's newest intact checkpoint, or the one given. `out` appears complete or not at all."""
    run, out = run.expanduser(), out.expanduser()
    with file_errors("cannot read {file}: {reason}.", run):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ConfigError(f"{out} already exists. Give a new or an empty folder.")
        checkpoint = _choose(run)
        manifest = read_manifest(checkpoint)
    try:
        with (
            file_errors("cannot export to {path}: {reason}. Fix that, or give another folder.", out),
            creating_folder(out.resolve()) as draft,
            quiet_transformers(),
        ):
            count = _write(checkpoint, manifest, draft)
    except (MemoryError, RuntimeError) as error:
        if (reason := out_of_memory(error)) is None:
            raise
        raise ConfigError(f"cannot export {run}: {reason}. It takes over 4 bytes per parameter.") from None
    return f"exported step {manifest['progress']['step']}, {count:,} parameters in fp32: {out}"


def _choose(run: Path) -> Path:
    candidates = [run.resolve()] if (run / MANIFEST).exists() else CheckpointStore(run).complete()
    if not candidates:
        raise ConfigError(f"{run} has no checkpoint. Give a run folder, or one of its checkpoints/step_N.")
    damaged: list[str] = []
    for folder in candidates:
        if (damage := find_damage(folder, 0, 1)) is None:
            for note in damaged:
                warn(f"{note}. Going back to {folder.name}.")
            return folder
        damaged.append(f"{folder} is damaged: {damage}")
    raise ConfigError(f"{'; '.join(damaged)}.")


def _write(checkpoint: Path, manifest: dict[str, Any], folder: Path) -> int:
    settings, architecture = manifest["config"]["model"], Architecture.from_manifest(manifest)
    _write_tokenizer(manifest["config"]["data"].get("tokenizer", "bytes"), checkpoint, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    size = max(tokenizer.get_vocab().values()) + 1
    if size != (trained := manifest["data"].get("vocab_size", 256)):
        raise ConfigError(
            f"{checkpoint} was trained with a tokenizer of {trained:,} tokens, and the one found has "
            f"{size:,}. Export it from its run folder, which keeps the right one."
        )
    config = GPT2Config(
        **asdict(architecture),
        **{theirs: settings[ours] for ours, theirs in HF_SHAPE_KEYS.items()},
        resid_pdrop=settings["hidden_dropout"],
        embd_pdrop=settings["hidden_dropout"],
        attn_pdrop=settings["attention_dropout"],
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    weights = {
        transformers_name(name): to_transformers(name, tensor, config.n_head)
        for name, tensor in _read_masters(checkpoint, manifest)
    }
    if manifest["progress"]["futile"] or not all(tensor.isfinite().all() for tensor in weights.values()):
        warn(f"the last step of {checkpoint} overflowed, so the model may have diverged. Check its loss.")
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    model.load_state_dict({"lm_head.weight": weights["transformer.wte.weight"]} | weights, assign=True)
    model.tie_weights()
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # safetensors makes them private, whatever the umask
        shutil.copymode(folder / "config.json", file)
    return sum(tensor.numel() for tensor in weights.values())


def _read_masters(checkpoint: Path, manifest: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    metadata = read_metadata(checkpoint)
    keys = metadata.state_dict_metadata
    form = next((form for form in MASTER_KEYS if any(key.startswith(f"{form}/") for key in keys)), None)
    if form is None and manifest["dtype"] != "float32" and manifest["progress"]["taken"]:
        warn(f"{checkpoint} has no fp32 masters to export, so its {manifest['dtype']} weights are upcast.")
    for name in (key.removeprefix("weight/") for key in keys if key.startswith("weight/")):
        weight = _read(checkpoint, metadata, f"weight/{name}")
        stored = weight if form is None else _read(checkpoint, metadata, f"{form}/{name}")
        yield name, read_master(weight, stored)


def _read(checkpoint: Path, metadata: Metadata, key: str) -> Tensor:
    entry: Any = metadata.state_dict_metadata[key]
    tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
    read_chunks(checkpoint, metadata, [Chunk.of_tensor(key, tensor)])
    return tensor


def _write_tokenizer(name: str, checkpoint: Path, folder: Path) -> None:
    """Write the tokenizer, from the run folder's copy if the checkpoint is still beside one."""
    copy = checkpoint.parent.parent / "tokenizer"
    if name != BYTES and checkpoint.parent.name == "checkpoints" and copy.is_dir():
        name = str(copy)
    elif name != BYTES:
        warn(f"the run's own tokenizer/ is not beside {checkpoint}, so data.tokenizer={name} is read again.")
    save_tokenizer(name, folder)
