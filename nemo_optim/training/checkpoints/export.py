"""Implements `nemo-optim export`, which writes a checkpoint as a Transformers folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from nemo_optim.checkpoint.atomic import creating_folder
from nemo_optim.training.checkpoints.transformers_model import SavedModel
from nemo_optim.training.config.pretrained import GENERATION_CONFIG
from nemo_optim.training.errors import ConfigError, file_errors, memory_errors
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.log_filters import quiet_transformers

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_SAMPLE = "It's 2024, (DON'T) go:\n\n    na\u00efve e\u0301 \u4e2d\u6587 1000000.\n"
"""Spaces, digits, contractions and accents, which tokenizers split or normalize in different ways."""


def export(run: Path, out: Path, dtype: str = "fp32") -> str:
    """Export a run's newest intact checkpoint, or the one given. `out` appears complete or not at all."""
    out = out.expanduser()
    with file_errors("cannot read {file}: {reason}.", out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ConfigError(f"{out} already exists. Give a new or an empty folder.")
    saved = SavedModel(run)
    with (
        memory_errors(
            f"cannot export {run}", f"It takes over {_DTYPES[dtype].itemsize} bytes per parameter."
        ),
        file_errors("cannot export to {path}: {reason}. Fix that, or give another folder.", out),
        creating_folder(out.resolve()) as draft,
        quiet_transformers(),
    ):
        saved.tokenizer.save_pretrained(draft)
        model = saved.load(_DTYPES[dtype])
        model.save_pretrained(draft)
        (draft / GENERATION_CONFIG).write_text(json.dumps(saved.generation_settings, indent=2) + "\n")
        _add_older_rope_keys(draft / "config.json")
        _check_tokenizer(saved.tokenizer, draft, out)
        for file in draft.glob("*.safetensors"):  # safetensors makes them private, whatever the umask
            shutil.copymode(draft / "config.json", file)
    return f"exported step {saved.step}, {model.num_parameters():,} parameters in {dtype}: {out}"


def _add_older_rope_keys(file: Path) -> None:
    """Repeat the rotary settings for Transformers 4, which would otherwise use its defaults in silence."""
    config = json.loads(file.read_bytes())
    if rope := dict(config.get("rope_parameters", {})):
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _check_tokenizer(trained: Any, draft: Path, out: Path) -> None:
    """Warn if the folder gives other tokens. For Qwen2, Transformers ignores the saved tokenizer's class."""
    loaded = AutoTokenizer.from_pretrained(draft, trust_remote_code=False)
    if loaded.encode(_SAMPLE) != trained.encode(_SAMPLE):
        warn(
            f"AutoTokenizer loads {out} as a {type(loaded).__name__}, which gives other tokens than this "
            "run's tokenizer. Load it with PreTrainedTokenizerFast.from_pretrained."
        )
