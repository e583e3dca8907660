"""The trainer's command line: compose the config with Hydra, resolve it, and launch the ranks.

Nothing here loads torch, NeMo or megatron-core until the settings and the data have passed their checks.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from nemo_optim.training import data
from nemo_optim.training.checkpoints.run_folder import RunFolder, check_run_folder, warn_if_not_resuming
from nemo_optim.training.checkpoints.store import peek, starting_points
from nemo_optim.training.config.hydra_glue import CONF, explain_error, set_up_hydra, to_config
from nemo_optim.training.config.resolve import resolve_config, resolve_devices, resolve_job
from nemo_optim.training.config.schema import Config
from nemo_optim.training.config.typed_paths import quote_paths
from nemo_optim.training.config.user_config import load_user_config
from nemo_optim.training.config.validation import max_seconds
from nemo_optim.training.errors import ConfigError, require_packages, user_message
from nemo_optim.training.launch.console import discard_output, fail, first_to_print
from nemo_optim.training.launch.environment import cuda_variables
from nemo_optim.training.launch.log_filters import import_quietly, plain_warnings
from nemo_optim.training.launch.signals import StopRequest, exit_with_parent
from nemo_optim.training.launch.stall import warning_of_stalls
from nemo_optim.training.launch.submitit import in_submitit_job, pass_on, run_task
from nemo_optim.training.launch.worker import run_rank
from nemo_optim.training.launch.world import World, is_first_rank, read_world
from nemo_optim.training.reporting.sweep import Sweep
from nemo_optim.training.reporting.wandb_log import check_wandb

_Action = Callable[[Config, set[str]], int]
"""What to do with a job's settings. It returns the signal that stopped it early, or 0."""


def main() -> None:
    """Run one job, or each job of a sweep. Exits with 1 if any of them failed."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun
        exit_with_parent(os.getppid())
    _for_each_job(sys.argv[1:], _train)


def prepare(arguments: list[str]) -> None:
    """Fill the token cache for the job, or the sweep, that these arguments would start."""
    _for_each_job(arguments, _prepare)


def _for_each_job(arguments: list[str], action: _Action) -> None:
    """Call `action` with each job's checked settings, and the keys that the user has set."""
    set_up_hydra()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them.

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def job(settings: DictConfig) -> None:
        _run_job(settings, in_file, action)

    try:
        arguments, in_file = load_user_config(arguments)
        with Sweep().running(arguments, ranks_jobs=action is _train), ExitStack() as stack:
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = [sys.argv[0], *quote_paths(arguments)]
            job()
    except BrokenPipeError:  # as after `| head`
        discard_output()
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        with first_to_print("interrupted") as first:
            if first:
                print("interrupted", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        fail(message)
        sys.exit(1)
    if Sweep().failed:
        sys.exit(1)


def _explain(error: Exception) -> str | None:
    """Explain an error from outside the jobs. None if it is not one that the user can fix."""
    if isinstance(error, HydraException | OmegaConfBaseException):
        return explain_error(error)
    if str(error).startswith("Config group override"):  # Hydra has no class for this one
        return "optim=, model= and data= each take the name of a choice. --help lists them."
    if type(error).__module__.startswith("submitit."):
        return f"submitit has given up on the sweep, and leaves any other jobs running. {str(error).strip()}"
    return user_message(error)


def _run_job(settings: DictConfig, in_file: set[str], action: _Action) -> None:
    """Run one job, and record how it ended. A launcher may call this in another process."""
    command = HydraConfig.get()
    requeued = Sweep().start_job(command)
    try:
        overridden = {override.lstrip("+").partition("=")[0] for override in command.overrides.task}
        config, explicit = to_config(settings, in_file, overridden), in_file | overridden
        resolve_config(config, explicit)
        config.exp_manager.resume_if_exists |= requeued
        stopped_by = action(config, explicit)
        Sweep().end_job(command)
        if stopped_by and not (in_submitit_job() and pass_on(stopped_by)):
            sys.exit(128 + stopped_by)
    except Exception as error:
        message = user_message(error)
        if message is None and (command.mode != RunMode.MULTIRUN or isinstance(error, BrokenPipeError)):
            raise
        _fail_job(message or traceback.format_exc().rstrip())
        # One bad job does not end a sweep, unless other ranks may be waiting for this one.
        if "LOCAL_WORLD_SIZE" in os.environ and not in_submitit_job():
            sys.exit(1)


def _fail_job(message: str) -> None:
    fail(message)
    Sweep().end_job(HydraConfig.get(), message)


def _fail_sweep(message: str) -> None:
    _fail_job(message)
    Sweep().finish()


def _prepare(config: Config, explicit: set[str]) -> int:
    print(data.prepare(config, _saved_fingerprint(config)), flush=True)
    return 0


def _train(config: Config, explicit: set[str]) -> int:
    command, world = HydraConfig.get(), read_world()
    sweep = command.mode == RunMode.MULTIRUN
    if sweep and is_first_rank():
        print(f"sweep job {command.job.num}: {' '.join(command.overrides.task)}", flush=True)
    resolve_devices(config.trainer, world, _count_gpus)
    resolve_job(config, explicit, world, command.runtime.output_dir if sweep else None, Sweep().command)
    # Every rank that knows the folder checks it, so that none is left waiting for rank 0.
    if folder := command.runtime.output_dir if sweep else config.exp_manager.explicit_log_dir:
        check_run_folder(Path(folder).expanduser(), config.data.tokenizer)
        if config.exp_manager.resume_if_exists and not config.exp_manager.resume_from_checkpoint:
            warn_if_not_resuming(Path(folder).expanduser())
    require_packages("torch", "nemo", "megatron")  # They would be imported only after tokenizing.
    with cuda_variables(
        # Libraries open a context on any GPU that they see. A sweep's next job may need the GPUs, though.
        hide_gpus=config.trainer.accelerator == "cpu" and not sweep,
        tensor_parallel=config.model.tensor_model_parallel_size > 1,
        spawns=world is None and config.trainer.devices != 1,
    ):
        # Load before the ranks connect, so that none times out while another is tokenizing.
        corpus = data.load_corpus(config, _saved_fingerprint(config))
        return _launch(config, world, corpus)


def _count_gpus() -> int:
    from nemo_optim.kernels.gpu.detection import count_gpus

    return count_gpus()


def _launch(config: Config, world: World | None, corpus: data.Corpus) -> int:
    """Train in this process or in new ones. Returns the signal that stopped the run early, or 0."""
    from nemo_optim.training.launch.device import require_gpus
    from nemo_optim.training.launch.spawn import spawn

    devices, timeout = config.trainer.devices or 1, config.trainer.distributed_timeout_minutes
    train = partial(_train_rank, config, corpus)
    if world is not None and world.size > 1:  # These ranks check their GPUs together, so that all stop.
        if in_submitit_job():
            return run_task(train, world, timeout)
        return run_rank(train, world, timeout, _fail_sweep)
    require_gpus(config.trainer.accelerator, devices)
    return spawn(train, devices, timeout) if devices > 1 else train(World())


def _train_rank(config: Config, corpus: data.Corpus, world: World) -> int:
    """Take a device, lock the run folder, join the process group and train."""
    from nemo_optim.kernels.gpu.setup import use_local_cache
    from nemo_optim.training.launch.device import pick_device
    from nemo_optim.training.launch.process_groups import process_group

    accelerator, timeout = config.trainer.accelerator, config.trainer.distributed_timeout_minutes
    stop, device = StopRequest(max_seconds(config.trainer)), pick_device(world, accelerator)
    if device.type == "cuda":
        use_local_cache()  # before importing megatron-core and Transformer Engine, which use Triton too
    with closing(RunFolder(Path(config.exp_manager.explicit_log_dir or "").expanduser())) as folder:
        if world.rank == 0:
            folder.lock_if_present()
            check_wandb(config.exp_manager)
        import_quietly()
        with plain_warnings(), ExitStack() as watchdog, process_group(world, device, accelerator, timeout):
            from nemo_optim.training.trainer import run

            if device.type == "cuda" and world.size > 1:
                watchdog.enter_context(warning_of_stalls(timeout))
            return run(config, corpus, device, folder, stop)


def _saved_fingerprint(config: Config) -> dict[str, Any] | None:
    """Read the data's fingerprint from the checkpoint to resume from, if this rank knows of one."""
    settings = config.exp_manager
    try:
        return peek(starting_points(settings.explicit_log_dir, settings.resume_from_checkpoint), "data")
    except ConfigError:
        if is_first_rank():  # The others may not know that the run has checkpoints of its own.
            raise
        return None
