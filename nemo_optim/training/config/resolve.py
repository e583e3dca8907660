"""Resolves a composed config: fills in the settings that depend on others or on the launcher.

Nothing else changes a config. Throughout, `explicit` holds the keys that the user has set.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from nemo_optim.training.config.architecture import OPTION_KEYS, ROTARY_KEYS, SHAPE_KEYS, Architecture
from nemo_optim.training.config.families import why_not_exportable
from nemo_optim.training.config.hydra_glue import CONF, read_yaml
from nemo_optim.training.config.layout import resolve_layout
from nemo_optim.training.config.paths import METRICS, default_folder, experiment_folder, is_requeued
from nemo_optim.training.config.pretrained import (
    GENERATION_CONFIG,
    has_damaged_generation_config,
    read_architecture,
    resolve_architecture,
)
from nemo_optim.training.config.schema import (
    ACTIVATIONS,
    Config,
    ExpManagerConfig,
    ModelConfig,
    TrainerConfig,
)
from nemo_optim.training.config.validation import validate
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.world import World


def resolve_config(config: Config, explicit: Collection[str]) -> None:
    """Resolve and validate what both training and `nemo-optim prepare` need."""
    resolve_pretrained(config, explicit, read_yaml(CONF / "model/tiny.yaml")[0])
    scoring = config.data.val_path is not None and config.trainer.max_steps == 0
    if scoring and "trainer.limit_val_batches" not in explicit:
        config.trainer.limit_val_batches = 1.0
    validate(config)
    _warn_of_idle_options(config)


def _warn_of_idle_options(config: Config) -> None:
    model, data = config.model, config.data
    architecture = resolve_architecture(model)
    for key in (*ROTARY_KEYS, "qkv_bias"):
        if getattr(model, key) not in (None, getattr(architecture, key)):
            needs = (
                "scale_positional_embedding=true"
                if architecture.is_rotary
                else "position_embedding_type=rope"
            )
            warn(f"model.{key} has no effect without model.{'bias=false' if key == 'qkv_bias' else needs}.")
    if architecture.is_rotary and data.reset_position_ids and not data.reset_attention_mask:
        warn("data.reset_position_ids has no effect on rotary positions. Add data.reset_attention_mask=true.")
    if why := why_not_exportable(architecture):
        warn(f"this model trains, but cannot be exported. {why}.")


def resolve_devices(trainer: TrainerConfig, world: World | None, count_gpus: Callable[[], int]) -> None:
    """Replace `trainer.devices=-1` with one rank for each GPU. A launcher has already made that choice."""
    if trainer.devices == -1:
        trainer.devices = None if world or trainer.accelerator == "cpu" else count_gpus() or 1


def resolve_job(
    config: Config, explicit: Collection[str], world: World | None, sweep_folder: str | None, command: str
) -> None:
    """Resolve the rest for training. Only rank 0 names the run folder, and it tells the others later.

    `command` is the hash of the command line.
    """
    resolve_clip(config, trainer_overridden="trainer.gradient_clip_val" in explicit)
    if world is None or world.rank == 0:
        _resolve_run_folder(config.exp_manager, sweep_folder, command)
    config.exp_manager.resume_if_exists |= is_requeued()  # false is meant for the job's first start
    resolve_layout(config, world, micro_overridden="model.micro_batch_size" in explicit)


def _resolve_run_folder(settings: ExpManagerConfig, sweep_folder: str | None, command: str) -> None:
    resume, key = settings.resume_if_exists, "exp_manager.explicit_log_dir"
    experiment = experiment_folder(settings.exp_dir, settings.name)
    chosen = sweep_folder or settings.explicit_log_dir or default_folder(command, resume, experiment)
    settings.explicit_log_dir, folder = chosen, Path(chosen).expanduser()
    if experiment and not folder.resolve().is_relative_to(Path(experiment).resolve()):
        warn(f"exp_manager.exp_dir and exp_manager.name have no effect, as {key} names the run folder.")
    if folder.is_file():
        raise ConfigError(f"{key}={folder} is a file. Choose a folder.")
    if not (resume or is_requeued()) and any((folder / name).exists() for name in (METRICS, "checkpoints")):
        raise ConfigError(
            f"{key}={folder} already holds a run, and exp_manager.resume_if_exists=false. Choose another "
            "folder, or delete that one."
        )


def resolve_clip(config: Config, *, trainer_overridden: bool) -> None:
    """Give `trainer.gradient_clip_val` and `optim.max_norm` the same value: there is only one clip.

    A limit set on the optimizer replaces the trainer's default. Two different limits are refused.
    """
    trainer, optim = config.trainer.gradient_clip_val, config.optim.get("max_norm")
    if optim is not None and not trainer_overridden and trainer == TrainerConfig.gradient_clip_val:
        trainer = None
    if trainer and optim and trainer != optim:
        raise ConfigError(
            f"trainer.gradient_clip_val={trainer} and optim.max_norm={optim} set different limits, and "
            "gradients are clipped once. Set only one of them."
        )
    config.trainer.gradient_clip_val = config.optim["max_norm"] = float(trainer or optim or 0.0)


def resolve_pretrained(config: Config, explicit: Collection[str], default: dict[str, Any]) -> None:
    """Take the layers, width, heads and tokenizer from `model.init_from`.

    `default` is the default model's shape, which is replaced without a warning.
    """
    model, name = config.model, config.model.init_from
    if name is None:
        return
    source = read_architecture(name)
    _refuse_differences(model, source, explicit)
    if has_damaged_generation_config(name):
        warn(
            f"the {GENERATION_CONFIG} of model.init_from={name} is not a JSON object, so an export keeps "
            "only the end tokens in its config.json. Save or download it again to keep its other settings."
        )
    before = [getattr(model, key) for key in SHAPE_KEYS]
    for key in SHAPE_KEYS:
        setattr(model, key, getattr(source, key))
    if before not in ([getattr(model, key) for key in SHAPE_KEYS], [default[key] for key in SHAPE_KEYS]):
        warn(f"the layers, width and heads of model.init_from={name} replace this config's {before}.")
    if model.seq_length > (positions := source.max_position_embeddings):
        excess = f"model.init_from={name} has only {positions} positions"
        if "model.seq_length" in explicit:
            raise ConfigError(f"model.seq_length={model.seq_length}, but {excess}. Lower it.")
        warn(f"using model.seq_length={positions} instead of {model.seq_length}, as {excess}.")
        model.seq_length = positions
    if config.data.tokenizer == "bytes" and "data.tokenizer" not in explicit:
        config.data.tokenizer = name
    for key in ("init_method_std", "use_scaled_init_method"):
        if getattr(model, key) != getattr(ModelConfig, key):
            warn(f"model.{key} has no effect: the weights come from model.init_from={name}.")


def _refuse_differences(model: ModelConfig, source: Architecture, explicit: Collection[str]) -> None:
    """Refuse all the settings that ask for another model than `source`, which `model.init_from` holds."""
    shape = {key: getattr(source, key) for key in SHAPE_KEYS if f"model.{key}" in explicit}
    actual = shape | {key: value for key, value in source.settings().items() if key in OPTION_KEYS}
    if ACTIVATIONS.get(model.activation or "") == source.activation:
        del actual["activation"]  # It may be another name for the same function.
    keys = [key for key, value in actual.items() if getattr(model, key) not in (None, value)]
    if keys:
        asked = ", ".join(f"model.{key}={getattr(model, key)}" for key in keys)
        found = ", ".join(str(actual[key]) for key in keys)
        fixes = " ".join(f"model.{key}={shape.get(key, 'null')}" for key in keys)
        raise ConfigError(
            f"{asked}, but model.init_from={model.init_from} has {found}. Leave "
            f"{'them' if keys[1:] else 'it'} out, or add {fixes}."
        )
