"""Turns a checkpoint into a Transformers model and its tokenizer, in one process."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

from nemo_optim.checkpoint.dcp import Chunk, read_chunks, read_metadata
from nemo_optim.kernels.bits import read_master
from nemo_optim.optimizers.masters import MASTER_KEYS
from nemo_optim.training.checkpoints.store import MANIFEST, CheckpointStore, find_damage, read_manifest
from nemo_optim.training.config.families import family_of, why_not_exportable
from nemo_optim.training.config.pretrained import saved_architecture
from nemo_optim.training.data.tokenizer import BYTES, load_tokenizer
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.hf_conversion import conversion

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_NAME_TOKENS = ("_id", "_ids", "suppress_tokens")
"""The endings of the generation settings that name tokens."""


class SavedModel:
    """The model in a run's newest intact checkpoint, or in the checkpoint given."""

    def __init__(self, run: Path) -> None:
        with file_errors("cannot read {file}: {reason}.", run):
            self._folder = _choose(run.expanduser())
            self._manifest = read_manifest(self._folder)
        self.step: int = self._manifest["progress"]["step"]
        self.architecture = saved_architecture(self._manifest)
        if why := why_not_exportable(self.architecture):
            raise ConfigError(f"cannot convert {run}. {why}.")
        self.tokenizer = self._load_tokenizer()

    @property
    def generation_settings(self) -> dict[str, Any]:
        """The pretrained model's settings. Its special tokens are kept only if they suit the tokenizer."""
        settings = self.architecture.source.get("generation_config", {})
        ends = settings.get("eos_token_id")
        if self.tokenizer.eos_token_id in (ends if isinstance(ends, list) else [ends]):
            return self._token_ids | settings
        return {
            key: value for key, value in settings.items() if not key.endswith(_NAME_TOKENS)
        } | self._token_ids

    def load(self, dtype: torch.dtype) -> Any:
        """Build the model from the master weights, which are held in memory once."""
        family = family_of(self.architecture)
        values = family.write(self.architecture, self._manifest["config"]["model"])
        config = AutoConfig.for_model(family.model_type, **values, **self._token_ids)
        weights = dict(self._convert(dtype))
        if self._manifest["progress"]["futile"] or not all(t.isfinite().all() for t in weights.values()):
            warn(
                f"the last step of {self._folder} overflowed, so the model may have diverged. Check its loss."
            )
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, generation_config=GenerationConfig()
        )

    @property
    def _token_ids(self) -> dict[str, int | None]:
        return {key: getattr(self.tokenizer, key) for key in _TOKEN_IDS}

    def _convert(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, ours in _read_masters(self._folder, self._manifest):
            plan = conversion(name, ours.shape, self.architecture, family_of(self.architecture))
            tensors = {
                key: torch.empty(shape, dtype=dtype) for key, shape in plan.their_shapes(ours.shape).items()
            }
            for run in plan.runs:
                *half, first = run.our_index
                rows = ours[tuple(half)].narrow(0, first, run.length)
                tensors[run.theirs].narrow(0, run.their_first, run.length).copy_(rows)
            yield from ((key, t.t().contiguous() if plan.transposed else t) for key, t in tensors.items())

    def _load_tokenizer(self) -> Any:
        """Load the tokenizer, from the run folder's copy if the checkpoint is still beside one."""
        folder, name = self._folder, self._manifest["config"]["data"].get("tokenizer", BYTES)
        copy = folder.parent.parent / "tokenizer"
        if name != BYTES and folder.parent.name == "checkpoints" and copy.is_dir():
            name = str(copy)
        elif name != BYTES:
            warn(f"the run's own tokenizer/ is not beside {folder}, so data.tokenizer={name} is read again.")
        tokenizer = load_tokenizer(name)
        size = max(tokenizer.get_vocab().values()) + 1
        if size != (trained := self._manifest["data"].get("vocab_size", 256)):
            raise ConfigError(
                f"{folder} was trained with a tokenizer of {trained:,} tokens, and the one found has "
                f"{size:,}. Leave the checkpoint in its run folder, which keeps the right one."
            )
        return tokenizer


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
