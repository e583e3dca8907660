"""Decides the architecture to build: that of the settings, or of the model that `model.init_from` names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from nemo_optim.training.config.architecture import SHAPE_KEYS, Architecture
from nemo_optim.training.config.families import FAMILIES
from nemo_optim.training.config.lfs import refuse_lfs_stubs
from nemo_optim.training.config.schema import ModelConfig
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.log_filters import quiet_transformers, turn_telemetry_off

GENERATION_CONFIG = "generation_config.json"


def resolve_architecture(model: ModelConfig, tokens: int = 0) -> Architecture:
    """Return the architecture of `model.init_from`, or else the settings' with a vocabulary of `tokens`."""
    if model.init_from is None:
        return Architecture.from_settings(model, tokens)
    source = read_architecture(model.init_from)
    if tokens > source.vocab_size:
        raise ConfigError(
            f"data.tokenizer has {tokens:,} tokens, and model.init_from={model.init_from} embeds only "
            f"{source.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    return source


def saved_architecture(manifest: dict[str, Any]) -> Architecture:
    """Read a checkpoint's architecture. Formats 1 and 2 hold only GPT-2, and 2 uses Transformers' names."""
    if manifest["format_version"] >= 3:
        return Architecture(**manifest["architecture"])
    model = manifest["config"]["model"]
    saved = manifest.get("architecture", {"vocab_size": 256, "n_positions": model["seq_length"]})
    values = {ours: saved.get(theirs) for ours, theirs in FAMILIES["gpt2"].keys.items()}
    return Architecture.create(**values | {key: model[key] for key in SHAPE_KEYS})


def read_architecture(name: str) -> Architecture:
    """Read a pretrained model's config. Raises `ConfigError` for a feature that the trainer lacks."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    with loading_pretrained(name):
        folder = fetch_pretrained(name, "config.json", GENERATION_CONFIG)
        values, _ = PreTrainedConfig.get_config_dict(folder)
        if (family := FAMILIES.get(kind := values.get("model_type", ""))) is None:
            problem = f"is a model of type {kind}" if kind else "has no config.json that gives a model_type"
            raise ConfigError(f"model.init_from={name} {problem}. The trainer has {', '.join(FAMILIES)}.")
        config = CONFIG_MAPPING[kind].from_dict(values)
        quantized = ["quantized weights (quantization_config)"] if values.get("quantization_config") else []
        if lacking := [*family.unsupported(config), *quantized]:
            raise ConfigError(
                f"model.init_from={name} has {', and '.join(lacking)}, which the trainer lacks. Give a model "
                "without that."
            )
        source = {
            "model_type": kind,
            "generation_config": _read_generation_config(folder / GENERATION_CONFIG, values),
        }
        return Architecture.create(**family.read(config), source=source)


def _read_generation_config(file: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Read the file as it is. Transformers' class refuses to save some published models' settings.

    If the file is missing or damaged, the model's config gives the end tokens, as in Transformers.
    """
    if (settings := _read_json_object(file)) is not None:
        return settings
    return {} if (ends := config.get("eos_token_id")) is None else {"eos_token_id": ends}


def has_damaged_generation_config(name: str) -> bool:
    file = fetch_pretrained(name, "config.json", GENERATION_CONFIG) / GENERATION_CONFIG
    return file.exists() and _read_json_object(file) is None


def _read_json_object(file: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(values := json.loads(file.read_bytes()), dict):
            return values
    return None


def fetch_pretrained(name: str, *patterns: str) -> Path:
    """Return a model's folder. For a Hugging Face name, first download the files that match."""
    return folder if (folder := Path(locate_pretrained(name))).is_dir() else _download(name, patterns)


@cache
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    turn_telemetry_off()
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))


def locate_pretrained(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "checkpoints").is_dir() or (path / "checkpoint.json").exists():
        raise ConfigError(f"model.init_from={name} is a run of this trainer. Use nemo-optim export first.")
    if path.is_file():
        raise ConfigError(f"model.init_from={name} is a file. Give the folder that holds config.json.")
    if not path.exists() and (not name or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ConfigError(f"model.init_from={name} does not exist. Give a folder or a Hugging Face name.")
    return str(path) if path.exists() else name


@contextmanager
def loading_pretrained(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except ConfigError:
        raise
    except Exception as error:  # the hub, JSON, safetensors and Transformers each have their own classes
        files = sorted(Path(name).expanduser().glob("*"))
        refuse_lfs_stubs(
            "model.init_from", [f for f in files if f.suffix in (".safetensors", ".bin", ".json")]
        )
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        what = "" if Path(name).expanduser().is_dir() else " is not a folder, and"
        raise ConfigError(f"model.init_from={name}{what} cannot be loaded: {cause}.") from None
