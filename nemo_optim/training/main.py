"""The command line: Hydra composes the settings, and a user's mistake becomes a short message.

Nothing here loads torch, NeMo or megatron-core until the settings and the data have passed their checks.
"""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_optim.training.config import Config, check, settle_clip
from nemo_optim.training.data import load_corpus
from nemo_optim.training.errors import ConfigError, TrainingError, suggest
from nemo_optim.training.layout import check_gpus, settle_layout
from nemo_optim.training.report import discard_output, fail
from nemo_optim.training.run_folder import check_folder, default_folder, digest, is_requeued
from nemo_optim.training.stopping import end_with_parent
from nemo_optim.training.world import World, first_to_say, is_first_rank, read_world

# In a checkout this is a link to conf/ at the top; a wheel holds the files themselves.
CONF = Path(__file__).resolve().parents[1] / "conf"


def main() -> None:
    """Run one job, or each job of a sweep. Exits with 1 if any of them failed."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun
        end_with_parent(os.getppid())
    ConfigStore.instance().store(name="schema", node=Config)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors to us instead of printing them.
    failed = False

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def job(settings: DictConfig) -> None:
        nonlocal failed
        try:
            _run(settings)
        except (ConfigError, TrainingError) as error:
            failed = True
            fail(str(error))
            # One bad job does not end a sweep, unless other ranks may be waiting for this one.
            if "LOCAL_WORLD_SIZE" in os.environ:
                sys.exit(1)

    try:
        with ExitStack() as stack:
            OmegaConf.register_new_resolver(
                "sweep_folder", cache(partial(_sweep_folder, stack)), replace=True
            )
            OmegaConf.register_new_resolver("digest", digest, replace=True)
            job()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        failed = True
        fail(_explain(error))
    except ValueError as error:
        if not str(error).startswith("Config group override"):  # Hydra has no class for this one
            raise
        failed = True
        fail("optim=, model= and data= each take the name of a choice. --help lists them.")
    except BrokenPipeError:  # as after `| head`
        discard_output()
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        with first_to_say("interrupted") as first:
            if first:
                print("interrupted", file=sys.stderr)
        sys.exit(130)
    if failed:
        sys.exit(1)


def _sweep_folder(stack: ExitStack, chosen: str | None, resume: bool) -> str:
    """Under torchrun, Hydra makes this folder on every rank. Keep only rank 0's."""
    if not is_first_rank():
        return stack.enter_context(tempfile.TemporaryDirectory())
    return chosen or default_folder(resume)


def _run(settings: DictConfig) -> None:
    command, world = HydraConfig.get(), read_world()
    config = _typed(settings)
    overridden = {override.lstrip("+").partition("=")[0] for override in command.overrides.task}
    check(config)
    config.exp_manager.resume_if_exists |= is_requeued()  # false is meant for the job's first start
    settle_clip(config, trainer_overridden="trainer.gradient_clip_val" in overridden)
    if is_first_rank():
        if command.mode == RunMode.MULTIRUN:
            print(f"sweep job {command.job.num}: {' '.join(command.overrides.task)}", flush=True)
            config.exp_manager.explicit_log_dir = command.runtime.output_dir
        elif not config.exp_manager.explicit_log_dir:
            config.exp_manager.explicit_log_dir = default_folder(config.exp_manager.resume_if_exists)
        check_folder(config.exp_manager)
    corpus = load_corpus(config)
    micro_overridden = "model.micro_batch_size" in overridden
    devices = settle_layout(config, world, corpus.vocab_size, micro_overridden=micro_overridden)

    from nemo_optim.training.groups import count_gpus
    from nemo_optim.training.launch import launch
    from nemo_optim.training.rank import run_rank
    from nemo_optim.training.run import run

    check_gpus(devices, count_gpus())
    if world is not None and world.size > 1:
        stopped_by = run_rank(config, world)
    elif devices > 1:
        stopped_by = launch(config, devices)
    else:
        stopped_by = run(config, corpus, World())
    if stopped_by:
        sys.exit(128 + stopped_by)


def _typed(settings: DictConfig) -> Config:
    """Check against the schema once more: `+key=value` and a user's own file get past Hydra's check."""
    try:
        plain = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
        return cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain)))
    except OmegaConfBaseException as error:
        raise ConfigError(_explain(error)) from None


def _explain(error: BaseException) -> str:
    """Hydra's or OmegaConf's error as a line or two that name the key and the fix."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        return f"{group}={choice} is not known. {suggest(choice, error.options)}"
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read '{error.override}'. Write key=value, and quote a value that has spaces or "
            "punctuation twice, as in \"data.path='my (1).txt'\"."
        )
    cause = error.__cause__ or error.__context__ if isinstance(error, HydraException) else error
    if not isinstance(cause, OmegaConfBaseException) or not cause.full_key:
        return str(error).strip()
    key, parent = str(cause.full_key), cause.parent_node
    if not isinstance(cause, AttributeError | KeyError) or not isinstance(parent, DictConfig):
        return f"{key}: {str(cause).splitlines()[0]}. --help lists each setting with its default."
    prefix = key[: key.rfind(".") + 1]
    siblings = [f"{prefix}{name!s}" for name in parent if name != "hydra"]
    if prefix.startswith("optim."):
        extra = f" To pass it to the optimizer or scheduler anyway, write +{key}=VALUE."
        return f"{key} is not a setting. {suggest(key, siblings)}{extra}"
    elsewhere = [name for name in _keys(parent._get_root()) if name.endswith(f".{cause.key}")]
    return f"{key} is not a setting. {suggest(key, elsewhere or siblings)}"


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    """The dotted name of every setting under `node`."""
    for name, child in node.items_ex(resolve=False):
        if not isinstance(child, DictConfig):
            yield f"{prefix}{name}"
        elif name != "hydra":
            yield from _keys(child, f"{prefix}{name}.")
