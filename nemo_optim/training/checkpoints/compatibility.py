"""Decides which settings may differ from a checkpoint's on a resume."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from nemo_optim.training.config.architecture import OPTION_KEYS
from nemo_optim.training.config.keys import flatten
from nemo_optim.training.config.pretrained import resolve_architecture, saved_architecture
from nemo_optim.training.config.schema import PRECISIONS, Config
from nemo_optim.training.data.raw_corpus import is_raw
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn

_SAME_STATE = ({"megatron_fused_adam", "distributed_fused_adam"}, {"muon"})
"""The sets of optimizers that can resume from each other's checkpoints, at any layout."""
_FIXED = (
    *("model.num_layers", "model.hidden_size", "model.num_attention_heads", "model.seq_length"),
    *("model.init_method_std", "model.use_scaled_init_method"),
    *("model.seed", "data.val_fraction", "data.test_fraction"),  # each would change which samples come next
)
_FIXED_FOR_OTHERS = ("model.tensor_model_parallel_size", "model.pipeline_model_parallel_size")
_FREE_FOR_OTHERS = ("lr", "betas", "eps", "weight_decay", "max_norm", "norm_type", "backend", "sched")
"""Options of another library's optimizer that may change. Any other may alter what state it keeps."""
_PRECISIONS = {"float32": "32", "float16": "16", "bfloat16": "bf16"}


def saved_precision(manifest: dict[str, Any]) -> str:
    return _PRECISIONS[manifest["dtype"]]


def check_compatible(
    folder: Path, manifest: dict[str, Any], config: Config, fingerprint: dict[str, Any]
) -> list[str]:
    """Raise `ConfigError` if this run cannot resume from a checkpoint. Else list the changed settings."""
    old, new = flatten(manifest["config"]), flatten(asdict(config))
    old = flatten(asdict(Config())) | old  # a setting that is newer than the checkpoint
    ours = any({old["optim.name"], new["optim.name"]} <= family for family in _SAME_STATE)
    if ours:  # Release 0.1.0's fused Adam had no such key.
        old, new = ({"optim.dtype": "fp32"} | settings for settings in (old, new))
    fixed = list(_FIXED)
    if not ours and old["optim.name"] != new["optim.name"]:
        fixed.append("optim.name")
    elif not ours:
        options = [key for key in old | new if key.startswith("optim.")]
        fixed += [*_FIXED_FOR_OTHERS, *(key for key in options if key.split(".")[1] not in _FREE_FOR_OTHERS)]
    problems = [
        f"{key} was {old.get(key)} and is now {new.get(key)}" for key in fixed if old.get(key) != new.get(key)
    ]
    problems += _architecture_changes(manifest, config)
    if PRECISIONS[config.trainer.precision] not in ("auto", precision := saved_precision(manifest)):
        problems.append(f"trainer.precision was {precision} and is now {config.trainer.precision}")
    if manifest["data"] != fingerprint:
        before, now = _describe(manifest["data"]), _describe(fingerprint)
        source = "the text at data.path" if config.data.path else "the text that comes with this Python"
        problems.append(f"{source} was {before} and is now {now}")
        causes = [key for key in ("data.tokenizer", "data.text_key", "data.val_path") if old[key] != new[key]]
        problems += [f"{key} was {old[key]} and is now {new[key]}" for key in causes]
    if problems:
        raise ConfigError(
            f"cannot resume from {folder}: {'; '.join(problems)}. Change that back, or start a new run with "
            "another exp_manager.explicit_log_dir."
        )
    if (source := new.pop("model.init_from")) not in (None, old.pop("model.init_from")):
        warn(f"the weights of model.init_from={source} are not loaded, as this run resumes from {folder}.")
    # Two optimizers' own options are not worth listing one by one.
    keys = [key for key in new | old if old["optim.name"] == new["optim.name"] or (key in old and key in new)]
    keys = [key for key in keys if not key.startswith("exp_manager.") and old.get(key) != new.get(key)]
    return [f"{key} from {old.get(key)} to {new.get(key)}" for key in keys]


def _architecture_changes(manifest: dict[str, Any], config: Config) -> list[str]:
    """List the changed options of a model trained from scratch. Null equals the value it stands for."""
    saved, model = manifest["config"]["model"], config.model
    if saved.get("init_from") or model.init_from:
        return []  # The pretrained model decides these, and `restore` compares the two architectures.
    old, new = saved_architecture(manifest).settings(), resolve_architecture(model).settings()
    changed = [key for key in OPTION_KEYS if old[key] != new[key] and saved.get(key) != getattr(model, key)]
    return [f"model.{key} was {old[key]} and is now {new[key]}" for key in changed]


def _describe(data: dict[str, Any]) -> str:
    size = f"{data['bytes']:,} bytes" if is_raw(data) else f"{data['tokens']:,} tokens"
    blend = f" blended as {data['shares']}" if len(data.get("shares", ())) > 1 else ""
    vocabulary = "" if is_raw(data) else f", of a vocabulary of {data['vocab_size']:,}"
    trained = f" ({sum(data['train_tokens']):,} to train on)" if "train_tokens" in data else ""
    return f"{size}{trained}{blend}, sha256 {data['sha256'][:12]}{vocabulary}"
