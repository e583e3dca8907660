"""The command line: Hydra composes the settings, and a user's mistake becomes a short message.

Nothing here loads torch, NeMo or megatron-core until the settings and the data have passed their checks.
"""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_optim.training import data
from nemo_optim.training.checkpoints.run_folder import check_folder, default_folder, digest, is_requeued
from nemo_optim.training.config.hydra_glue import read_yaml, use_for_hydra
from nemo_optim.training.config.layout import settle_layout
from nemo_optim.training.config.pretrained import settle_pretrained
from nemo_optim.training.config.schema import Config, check, settle_clip
from nemo_optim.training.config.user_config import take_own_file
from nemo_optim.training.errors import ConfigError, TrainingError
from nemo_optim.training.launch.console import discard_output, fail
from nemo_optim.training.launch.environment import cuda_variables
from nemo_optim.training.launch.signals import end_with_parent
from nemo_optim.training.launch.world import World, first_to_say, is_first_rank, read_world
from nemo_optim.training.mistakes import explain, typed

# In a checkout this is a link to conf/ at the top; a wheel holds the files themselves.
CONF = Path(__file__).resolve().parents[1] / "conf"


def main() -> None:
    """Run one job, or each job of a sweep. Exits with 1 if any of them failed."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun
        end_with_parent(os.getppid())
    _for_each_job(sys.argv[1:], _train)


def prepare(arguments: list[str]) -> None:
    """Fill the cache of tokens for the job, or the sweep, that these arguments would start."""
    _for_each_job(arguments, lambda config, _: print(data.prepare(config), flush=True))


def _for_each_job(arguments: list[str], action: Callable[[Config, set[str]], None]) -> None:
    """Call `action` with each job's checked settings, and the keys that the user has set."""
    use_for_hydra()
    ConfigStore.instance().store(name="schema", node=Config)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors to us instead of printing them.
    failed = False

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def job(settings: DictConfig) -> None:
        nonlocal failed
        try:
            overrides = HydraConfig.get().overrides.task
            chosen = in_file | {override.lstrip("+").partition("=")[0] for override in overrides}
            config = typed(settings)
            settle_pretrained(config, chosen, read_yaml(CONF / "model/tiny.yaml")[0])
            check(config)
            action(config, chosen)
        except (ConfigError, TrainingError) as error:
            failed = True
            fail(str(error))
            # One bad job does not end a sweep, unless other ranks may be waiting for this one.
            if "LOCAL_WORLD_SIZE" in os.environ:
                sys.exit(1)

    try:
        arguments, in_file = take_own_file(arguments, CONF)
        with ExitStack() as stack:
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = [sys.argv[0], *arguments]
            OmegaConf.register_new_resolver(
                "sweep_folder", cache(partial(_sweep_folder, stack)), replace=True
            )
            OmegaConf.register_new_resolver("digest", digest, replace=True)
            job()
    except (ConfigError, HydraException, OmegaConfBaseException) as error:
        failed = True
        fail(explain(error))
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


def _train(config: Config, chosen: set[str]) -> None:
    command, world = HydraConfig.get(), read_world()
    config.exp_manager.resume_if_exists |= is_requeued()  # false is meant for the job's first start
    settle_clip(config, trainer_overridden="trainer.gradient_clip_val" in chosen)
    if is_first_rank():
        if command.mode == RunMode.MULTIRUN:
            print(f"sweep job {command.job.num}: {' '.join(command.overrides.task)}", flush=True)
            config.exp_manager.explicit_log_dir = command.runtime.output_dir
        elif not config.exp_manager.explicit_log_dir:
            config.exp_manager.explicit_log_dir = default_folder(config.exp_manager.resume_if_exists)
        check_folder(config.exp_manager)
    micro_overridden = "model.micro_batch_size" in chosen
    devices = settle_layout(config, world, micro_overridden=micro_overridden)
    sweep, launches_ranks = command.mode == RunMode.MULTIRUN, world is None and devices > 1
    with cuda_variables(config, sweep=sweep, launches_ranks=launches_ranks):
        data.prepare(config)  # before the ranks meet, so that none times out while another tokenises
        stopped_by = _start(config, world, devices)
    if stopped_by:
        sys.exit(128 + stopped_by)


def _start(config: Config, world: World | None, devices: int) -> int:
    """Train in this process or in new ones. Returns the signal that stopped the run early, or 0."""
    from nemo_optim.training.launch.device import require_gpus
    from nemo_optim.training.launch.spawn import launch
    from nemo_optim.training.launch.worker import run_rank
    from nemo_optim.training.run import run

    if world is not None and world.size > 1:
        return run_rank(config, world)  # These ranks check their GPUs together, so that all of them stop.
    require_gpus(config.trainer.accelerator, devices)
    return launch(config, devices) if devices > 1 else run(config, data.load_corpus(config), World())
