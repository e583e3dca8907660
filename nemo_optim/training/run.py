"""One run from start to finish: build its parts, and train."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from nemo_optim.kernels.triton_setup import use_local_cache
from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.checkpoints.compatibility import saved_precision
from nemo_optim.training.checkpoints.resume import find_checkpoint, from_first_rank
from nemo_optim.training.checkpoints.run_folder import RunFolder
from nemo_optim.training.checkpoints.store import Store
from nemo_optim.training.config.pretrained import find_architecture
from nemo_optim.training.config.schema import Config, ScalerConfig, max_seconds
from nemo_optim.training.data import Corpus
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import table, warn
from nemo_optim.training.launch.device import pick_device
from nemo_optim.training.launch.log_filters import import_quietly, plain_warnings
from nemo_optim.training.launch.process_groups import barrier, model_parallel, pick_dtype, process_group
from nemo_optim.training.launch.signals import StopRequest
from nemo_optim.training.launch.stall import note_progress, warning_of_stalls
from nemo_optim.training.launch.world import World
from nemo_optim.training.pretrained.kept_tokenizer import keep_tokenizer
from nemo_optim.training.reporting.banner import DTYPE_NAMES, describe, describe_resume, say_finished
from nemo_optim.training.reporting.wandb_log import check_wandb

if TYPE_CHECKING:
    from nemo_optim.training.trainer import Trainer


def run(config: Config, corpus: Corpus, world: World) -> int:
    """Train as one rank of `world`. Returns the signal that stopped the run early, or 0."""
    request = StopRequest(max_seconds(config.trainer))
    device = pick_device(world, config.trainer.accelerator)
    if device.type == "cuda":
        use_local_cache()  # now, as megatron-core and Transformer Engine use Triton too
    with closing(RunFolder(Path(config.exp_manager.explicit_log_dir or "").expanduser())) as folder:
        if world.rank == 0:
            folder.lock_if_present()
            check_wandb(config.exp_manager)
        import_quietly()
        with plain_warnings(), ExitStack() as watch, process_group(config, world, device):
            if device.type == "cuda" and world.size > 1:
                watch.enter_context(warning_of_stalls(config.trainer.distributed_timeout_minutes))
            return run_in_group(config, corpus, device, folder, request)


def run_in_group(
    config: Config, corpus: Corpus, device: torch.device, folder: RunFolder, request: StopRequest
) -> int:
    """Nothing in the run folder changes until every part has accepted its settings and its saved state."""
    from nemo_optim.training.checkpoints.state import restore
    from nemo_optim.training.drive import train
    from nemo_optim.training.models.pretrained import start_from

    first = dist.get_rank() == 0
    path = from_first_rank(folder.path.absolute())
    store = Store(folder.path if first else path)
    found = find_checkpoint(store, config, corpus)
    corpus = found.corpus if found else corpus
    if found and found.step >= config.trainer.max_steps:
        if first:
            say_finished(found, folder.path)
        return 0
    with open_trainer(config, corpus, device, found and saved_precision(found.manifest)) as trainer:
        if found:
            restore(trainer, found.folder, found.manifest)
        elif config.model.init_from is not None:
            start_from(trainer, config.model.init_from)
        lines = list(describe(trainer).items())  # Every rank takes part in counting the parameters.
        if first:
            earlier = folder.claim(config, resuming=found is not None)
            keep_tokenizer(config.data.tokenizer, folder.path, resuming=found is not None)
            store.clear_leftovers()
            lines += [("run folder", str(folder.path)), *describe_resume(found, earlier)]
            for damaged in found.damaged if found else []:
                lines.append(("set aside", str(store.set_aside(damaged))))
            print(table(lines), flush=True)
        barrier(device)
        return train(trainer, store.root.parent, request)


@contextmanager
def open_trainer(
    config: Config, corpus: Corpus, device: torch.device, precision: str | None = None
) -> Iterator["Trainer"]:
    """This rank's trainer inside megatron-core's groups. The default process group must exist."""
    from nemo_optim.training.models.gpt import build_model
    from nemo_optim.training.trainer import Trainer

    dtype = pick_dtype(precision or config.trainer.precision, device)
    scaler = _build_scaler(config.scaler, dtype, device)
    with model_parallel(config, device):
        model = build_model(config.model, find_architecture(config.model, corpus.vocab_size), dtype, device)
        model.register_forward_pre_hook(note_progress)
        trainer = Trainer(config, corpus, model, scaler)
        yield trainer
        trainer.finish()


def _build_scaler(settings: ScalerConfig, dtype: torch.dtype, device: torch.device) -> GradScaler | None:
    try:
        scaler = GradScaler(device.type, **asdict(settings))
    except ValueError as error:
        message = str(error)
        for key in asdict(settings):
            message = re.sub(rf"\b{key}\b", f"scaler.{key}", message)
        raise ConfigError(message) from None
    if dtype == torch.float16:
        return scaler
    if settings != ScalerConfig():
        warn(f"scaler.* has no effect in {DTYPE_NAMES[dtype]}: only trainer.precision=16 scales the loss.")
    return None
