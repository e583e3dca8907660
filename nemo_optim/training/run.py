"""One run from start to finish: build its parts, say what they are, and train."""

import math
import os
import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.checkpoints.changes import saved_precision
from nemo_optim.training.checkpoints.resume import Found, find_checkpoint, from_first_rank
from nemo_optim.training.checkpoints.store import Store
from nemo_optim.training.config import Config, ModelConfig, ScalerConfig, max_seconds
from nemo_optim.training.console import warn
from nemo_optim.training.data import Corpus
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.groups import barrier, model_parallel, pick_device, pick_dtype, process_group
from nemo_optim.training.pretrained.kept_tokenizer import keep_tokenizer
from nemo_optim.training.pretrained.source import find_architecture
from nemo_optim.training.quiet import import_quietly, plain_warnings
from nemo_optim.training.reports.wandb_log import check_wandb
from nemo_optim.training.run_folder import RunFolder
from nemo_optim.training.stopping import StopRequest
from nemo_optim.training.world import World

if TYPE_CHECKING:
    from nemo_optim.training.loop import Trainer

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def run(config: Config, corpus: Corpus, world: World) -> int:
    """Train as one rank of `world`. Returns the signal that stopped the run early, or 0."""
    request = StopRequest(max_seconds(config.trainer))
    if config.model.tensor_model_parallel_size > 1:
        # megatron-core relies on this to start a collective before the product that should hide it.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    device = pick_device(world)
    with closing(RunFolder(Path(config.exp_manager.explicit_log_dir or "").expanduser())) as folder:
        if world.rank == 0:
            folder.lock_if_present()
            check_wandb(config.exp_manager)
        import_quietly()
        with plain_warnings(), process_group(config, world, device):
            return run_in_group(config, corpus, device, folder, request)


def run_in_group(
    config: Config, corpus: Corpus, device: torch.device, folder: RunFolder, request: StopRequest
) -> int:
    """Nothing in the run folder changes until every part has accepted its settings and its saved state."""
    from nemo_optim.training.checkpoints.state import restore
    from nemo_optim.training.drive import train
    from nemo_optim.training.pretrained.start import start_from

    first = dist.get_rank() == 0
    path = from_first_rank(folder.path.absolute())
    store = Store(folder.path if first else path)
    found = find_checkpoint(store, config, corpus)
    corpus = found.corpus if found else corpus
    if found and found.step >= config.trainer.max_steps:
        if first:
            _say_finished(found, folder.path)
        return 0
    with open_trainer(config, corpus, device, found and saved_precision(found.manifest)) as trainer:
        if found:
            restore(trainer, found.folder, found.manifest)
        elif config.model.init_from is not None:
            start_from(trainer, config.model.init_from)
        lines = list(_describe(trainer).items())  # Every rank takes part in counting the parameters.
        if first:
            earlier = folder.claim(config, resuming=found is not None)
            keep_tokenizer(config.data.tokenizer, folder.path, resuming=found is not None)
            store.clear_leftovers()
            lines += [("run folder", str(folder.path)), *_describe_resume(found, earlier)]
            for damaged in found.damaged if found else []:
                lines.append(("set aside", str(store.set_aside(damaged))))
            print(*(f"{label:<11} {text}" for label, text in lines), sep="\n", flush=True)
        barrier(device)
        return train(trainer, store.root.parent, request)


@contextmanager
def open_trainer(
    config: Config, corpus: Corpus, device: torch.device, precision: str | None = None
) -> Iterator["Trainer"]:
    """This rank's trainer inside megatron-core's groups. The default process group must exist."""
    from nemo_optim.training.loop import Trainer
    from nemo_optim.training.model import build_model

    dtype = pick_dtype(precision or config.trainer.precision, device)
    scaler = _build_scaler(config.scaler, dtype, device)
    with model_parallel(config, device):
        model = build_model(config.model, find_architecture(config.model, corpus.vocab_size), dtype, device)
        trainer = Trainer(config, corpus, model, scaler)
        yield trainer
        trainer.finish()


def _say_finished(found: Found, folder: Path) -> None:
    print(f"this run has already finished its {found.step} steps: {folder}")
    if found.changes:
        print(f"these changes had no effect: {'; '.join(found.changes)}")
    print(
        "To go on, raise trainer.max_steps and give that folder as exp_manager.explicit_log_dir. For a new "
        "run, give another folder, or none and exp_manager.resume_if_exists=false.",
        flush=True,
    )


def _describe_resume(found: Found | None, earlier: Path | None) -> list[tuple[str, str]]:
    if found:
        return [("resumed", f"after step {found.step}"), *(("changed", change) for change in found.changes)]
    return [("restarted", f"there is no checkpoint; the earlier metrics are in {earlier}")] if earlier else []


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
        warn(f"scaler.* has no effect in {_DTYPE_NAMES[dtype]}: only trainer.precision=16 scales the loss.")
    return None


def _describe(trainer: "Trainer") -> dict[str, str]:
    shape, corpus, optimizer = trainer.config.model, trainer.corpus, trainer.optimizer
    params = list(trainer.model.parameters())
    device, dtype = params[0].device, params[0].dtype
    if device.type == "cuda":
        place = f"{device} ({torch.cuda.get_device_name(device)})"
    else:
        threads, each = torch.get_num_threads(), " a rank" if dist.get_world_size() > 1 else ""
        place = f"cpu, {threads} thread{'s' if threads > 1 else ''}{each}"
    clip = f"gradients clipped at {optimizer.max_norm:g}" if optimizer.max_norm else "no clipping"
    scale = "" if trainer.scaler is None else f", loss scale from {trainer.scaler.get_scale():g}"
    origin = f"{shape.init_from}, " if shape.init_from else ""
    return {
        "optimizer": f"{trainer.config.optim['name']}, {clip}",
        "back end": f"{optimizer.backend} on {place}",
        "layout": _describe_layout(shape),
        "precision": _DTYPE_NAMES[dtype] + scale,
        "model": f"{origin}{_count_parameters(trainer):,} parameters, {shape.num_layers} layers of width "
        f"{shape.hidden_size}, {shape.global_batch_size} x {shape.seq_length} tokens a step",
        "data": corpus.summary,
    }


def _describe_layout(shape: ModelConfig) -> str:
    ranks = dist.get_world_size()
    tensor, pipeline = shape.tensor_model_parallel_size, shape.pipeline_model_parallel_size
    data = ranks // (tensor * pipeline)
    passes = shape.global_batch_size // (data * shape.micro_batch_size)
    batches = f"{passes} micro-batch{'es' if passes > 1 else ''} of {shape.micro_batch_size} a step"
    if ranks == 1:
        return f"1 rank, {batches}"
    sequence = " with sequence parallelism" if shape.sequence_parallel else ""
    sizes = f"tensor {tensor}{sequence} x pipeline {pipeline} x data {data}"
    return f"{ranks} ranks over {dist.get_backend()}: {sizes}, {batches}"


def _count_parameters(trainer: "Trainer") -> int:
    """Collective. Of the whole model, each counted once."""
    from nemo_optim.training.checkpoints.places import find_places

    own = {place.name: math.prod(place.whole) for place in find_places(trainer.model).values()}
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return sum(ChainMap(*parts).values())
