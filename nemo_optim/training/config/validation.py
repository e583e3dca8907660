"""Checks the values in a config, as far as that needs neither torch nor NeMo."""

import math
import re
from collections.abc import Collection
from typing import Any

from nemo_optim.training.config.architecture import LLAMA3_KEYS, Architecture
from nemo_optim.training.config.schema import (
    ACTIVATIONS,
    NORMALIZATIONS,
    POSITION_EMBEDDINGS,
    PRECISIONS,
    Config,
    ModelConfig,
    TrainerConfig,
)
from nemo_optim.training.errors import ConfigError

ACCELERATORS = ("auto", "gpu", "cpu")
REDUCE_GRADS = ("auto", "per_step", "per_micro_batch")
_CHOICES: dict[str, Collection[str]] = {
    "activation": ACTIVATIONS,
    "normalization": NORMALIZATIONS,
    "position_embedding_type": POSITION_EMBEDDINGS,
    "activations_checkpoint_granularity": ("selective", "full"),
}
_POSITIVE = (
    *("ffn_hidden_size", "layernorm_epsilon", "init_method_std", "num_query_groups", "kv_channels"),
    *("rotary_base", "rotary_percentage", "seq_len_interpolation_factor", *LLAMA3_KEYS),
)
# gloo and NCCL count whole milliseconds, take 0 for no limit, and in places hold the count in 32 bits.
_TIMEOUT_MINUTES = (0.001, 30000)
# Far above any real run's. They catch a typo that would otherwise keep a job silent for days.
_MAX_BATCH_TOKENS, _MAX_VALIDATION_TOKENS = 2**30, 2**36


def validate(config: Config) -> None:
    """Raise `ConfigError` for the first setting that cannot work."""
    _check_trainer(config.trainer)
    _check_model(config.model)
    _check_optim(config.optim)
    _check_data(config)
    _require_at_least(
        "checkpoint.every_n_steps", config.checkpoint.every_n_steps, 0, " (0 saves only at a stop)"
    )
    _require_at_least("checkpoint.keep", config.checkpoint.keep, 1)
    max_seconds(config.trainer)


def max_seconds(trainer: TrainerConfig) -> float | None:
    if trainer.max_time is None:
        return None
    if not re.fullmatch(r"(\d+:\d+:\d+:)?\d+(\.\d+)?", trainer.max_time):
        raise ConfigError(
            f"trainer.max_time={trainer.max_time} must be seconds, or days:hours:minutes:seconds as in "
            "00:03:55:00."
        )
    parts = reversed(trainer.max_time.split(":"))
    return sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _check_trainer(trainer: TrainerConfig) -> None:
    _require_at_least("trainer.max_steps", trainer.max_steps, 0)
    for key in ("log_every_n_steps", "val_check_interval"):
        _require_at_least(f"trainer.{key}", getattr(trainer, key), 1)
    _require_limit("trainer.gradient_clip_val", trainer.gradient_clip_val)
    if trainer.reduce_grads not in REDUCE_GRADS:
        raise ConfigError(
            f"trainer.reduce_grads={trainer.reduce_grads} is not known. Use {', '.join(REDUCE_GRADS)}."
        )
    if trainer.accelerator not in ACCELERATORS:
        raise ConfigError(f"trainer.accelerator={trainer.accelerator} is not known. Use auto, gpu or cpu.")
    if trainer.devices not in (None, -1):
        _require_at_least("trainer.devices", trainer.devices, 1, " (-1 is one rank for each GPU)")
    if not _TIMEOUT_MINUTES[0] <= trainer.distributed_timeout_minutes <= _TIMEOUT_MINUTES[1]:
        raise ConfigError(
            f"trainer.distributed_timeout_minutes={trainer.distributed_timeout_minutes} must be from "
            f"{_TIMEOUT_MINUTES[0]} to {_TIMEOUT_MINUTES[1]}."
        )
    if trainer.precision not in PRECISIONS:
        raise ConfigError(f"trainer.precision={trainer.precision} is not known. Use auto, 32, 16 or bf16.")


def _check_architecture(model: ModelConfig) -> None:
    for key in _POSITIVE:
        if (value := getattr(model, key)) is not None and not (_is_number(value) and value > 0):
            raise ConfigError(f"model.{key}={value} must be a number above 0.")
    if model.max_position_embeddings is not None and model.max_position_embeddings < model.seq_length:
        raise ConfigError(
            f"model.max_position_embeddings={model.max_position_embeddings} is below model.seq_length="
            f"{model.seq_length}. Use model.max_position_embeddings={model.seq_length}, or shorter samples."
        )
    for key, choices in _CHOICES.items():
        if (value := getattr(model, key)) not in (None, *choices):
            raise ConfigError(f"model.{key}={value} is not known. Use {', '.join(choices)} or null.")
    if model.init_from is None:
        if model.kv_channels is None:
            _require_multiple(model, "hidden_size", "num_attention_heads")
        if model.num_query_groups is not None:
            _require_multiple(model, "num_attention_heads", "num_query_groups")
        _check_rotary(Architecture.from_settings(model, 0))


def _check_rotary(model: Architecture) -> None:
    channels = model.rotary_channels
    if model.is_rotary and (channels % 2 or not channels or model.rotary_percentage > 1):
        raise ConfigError(
            f"model.rotary_percentage={model.rotary_percentage} rotates {channels} of a head's "
            f"{model.kv_channels} channels. It must be a fraction up to 1 that gives an even number above 0. "
            "Change it, or model.kv_channels."
        )
    if model.low_freq_factor >= model.high_freq_factor:
        raise ConfigError(
            f"model.low_freq_factor={model.low_freq_factor} must be below model.high_freq_factor="
            f"{model.high_freq_factor}."
        )


def _check_model(model: ModelConfig) -> None:
    sizes = ("num_layers", "hidden_size", "num_attention_heads", "seq_length")
    layout = ("tensor_model_parallel_size", "pipeline_model_parallel_size")
    for key in (*sizes, *layout, "micro_batch_size", "global_batch_size"):
        _require_at_least(f"model.{key}", getattr(model, key), 1)
    for key in ("hidden_dropout", "attention_dropout"):
        _require_fraction(f"model.{key}", getattr(model, key))
    _check_architecture(model)
    if not 0 <= model.seed < 2**32:
        raise ConfigError(f"model.seed={model.seed} must be from 0 to {2**32 - 1}.")
    if (tokens := model.global_batch_size * model.seq_length) > _MAX_BATCH_TOKENS:
        raise ConfigError(
            f"model.global_batch_size={model.global_batch_size} and model.seq_length={model.seq_length} make "
            f"one step {tokens:,} tokens, and the limit is {_MAX_BATCH_TOKENS:,}. The batch size counts "
            "samples per step, not tokens."
        )
    _require_multiple(model, "global_batch_size", "micro_batch_size")


def _require_multiple(model: ModelConfig, total_key: str, part: str) -> None:
    total, size = getattr(model, total_key), getattr(model, part)
    if total % size:
        raise ConfigError(
            f"model.{total_key}={total} is not a multiple of model.{part}={size}. "
            f"Change one of them, for example model.{total_key}={-(-total // size) * size}."
        )


def _check_data(config: Config) -> None:
    data, model, limit = config.data, config.model, config.trainer.limit_val_batches
    _require_fraction("data.val_fraction", data.val_fraction)
    _require_fraction("data.test_fraction", data.test_fraction)
    if data.val_fraction + data.test_fraction >= 1:
        raise ConfigError(
            f"data.val_fraction={data.val_fraction} and data.test_fraction={data.test_fraction} leave "
            "nothing to train on. Lower one of them."
        )
    _require_at_least("trainer.limit_val_batches", limit, 0, " (0 turns validation off)")
    if isinstance(limit, float) and limit > 1:
        raise ConfigError(
            f"trainer.limit_val_batches={limit} must be a whole number of batches, written without a point, "
            "or a fraction of the validation set up to 1.0."
        )
    if (tokens := limit * model.global_batch_size * model.seq_length) > _MAX_VALIDATION_TOKENS:
        raise ConfigError(
            f"trainer.limit_val_batches={limit} makes one validation {tokens:,} tokens, and the "
            f"limit is {_MAX_VALIDATION_TOKENS:,}. For the whole validation set, give 1.0."
        )


def _check_optim(optim: dict[str, Any]) -> None:
    if not isinstance(optim.get("name"), str):
        raise ConfigError("optim.name must be a name in NeMo's registry, such as megatron_fused_adam.")
    _require_at_least("optim.lr", optim.get("lr"), 0)
    _require_at_least("optim.weight_decay", optim.get("weight_decay", 0), 0)
    _require_limit("optim.max_norm", optim.get("max_norm"))
    if "betas" in optim:
        if not isinstance(optim["betas"], list):
            raise ConfigError(f"optim.betas={optim['betas']} must be a list, as in 'optim.betas=[0.9,0.95]'.")
        for index, beta in enumerate(optim["betas"]):
            _require_fraction(f"optim.betas[{index}]", beta)
    sched = optim.get("sched")
    if sched is None:
        return
    if not isinstance(sched, dict) or not isinstance(sched.get("name"), str):
        raise ConfigError(
            "optim.sched needs a name, as in optim.sched.name=CosineAnnealing. "
            "For a constant learning rate use optim.sched=null."
        )
    for key, value in sched.items():
        if value is not None and (key == "min_lr" or key.endswith(("_steps", "_ratio"))):
            _require_at_least(f"optim.sched.{key}", value, 0)
    if (sched.get("min_lr") or 0) > optim["lr"]:
        raise ConfigError(
            f"optim.sched.min_lr={sched['min_lr']} is above optim.lr={optim['lr']}. Lower optim.sched.min_lr."
        )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _require_at_least(key: str, value: Any, least: int, note: str = "") -> None:
    if not _is_number(value) or value < least:
        raise ConfigError(f"{key}={value} must be a number, {least} or more{note}.")


def _require_limit(key: str, value: Any) -> None:
    if value is not None:
        _require_at_least(key, value, 0, " (0 turns clipping off)")


def _require_fraction(key: str, value: Any) -> None:
    if not _is_number(value) or not 0 <= value < 1:
        raise ConfigError(f"{key}={value} must be a number from 0 up to, but not including, 1.")
