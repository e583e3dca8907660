"""One run from start to finish: build its parts, say what they are, and train."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from nemo_optim.parallel.model import ModelParallelism
from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.config import Config, ModelConfig, ScalerConfig
from nemo_optim.training.data import Corpus
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.groups import model_parallel, pick_device, pick_dtype, process_group
from nemo_optim.training.quiet import import_quietly, plain_warnings
from nemo_optim.training.report import Reporter, create_run_folder, warn
from nemo_optim.training.world import World

if TYPE_CHECKING:
    from nemo_optim.training.loop import Trainer

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def run(config: Config, corpus: Corpus, world: World) -> None:
    """Train as one rank of `world`. Rank 0 makes the run folder once every part has accepted its settings."""
    if config.model.tensor_model_parallel_size > 1:
        # megatron-core relies on this to start a collective before the product that should hide it.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    device = pick_device(world)
    import_quietly()
    with (
        plain_warnings(),
        process_group(config, world, device),
        open_trainer(config, corpus, device) as trainer,
    ):
        description = _describe(trainer)  # Every rank takes part in counting the parameters.
        if world.rank == 0:
            _train_and_report(trainer, description)
        else:
            for _ in trainer.steps():
                pass


@contextmanager
def open_trainer(config: Config, corpus: Corpus, device: torch.device) -> Iterator["Trainer"]:
    """This rank's trainer inside megatron-core's groups. The default process group must exist."""
    from nemo_optim.training.loop import Trainer
    from nemo_optim.training.model import build_model

    dtype = pick_dtype(config.trainer.precision, device)
    scaler = _build_scaler(config.scaler, dtype, device)
    with model_parallel(config, device):
        trainer = Trainer(config, corpus, build_model(config.model, corpus.vocab_size, dtype, device), scaler)
        yield trainer
        trainer.finish()


def _train_and_report(trainer: "Trainer", description: dict[str, str]) -> None:
    config = trainer.config
    folder = create_run_folder(config)
    for label, text in {**description, "run folder": str(folder)}.items():
        print(f"{label:<11} {text}", flush=True)
    steps, start, skipped = config.trainer.max_steps, time.perf_counter(), 0
    reporter = Reporter(folder, steps, config.trainer.log_every_n_steps, trainer.scaler is not None)
    with closing(reporter):
        for record in trainer.steps():
            reporter.add(record)
            skipped += record.skipped
    seconds = time.perf_counter() - start
    print(f"finished {steps} steps ({skipped} skipped) in {seconds:.1f} s: {folder}", flush=True)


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
    return {
        "optimizer": f"{trainer.config.optim['name']}, {clip}",
        "back end": f"{optimizer.backend} on {place}",
        "layout": _describe_layout(shape),
        "precision": _DTYPE_NAMES[dtype] + scale,
        "model": f"{_count_parameters(params):,} parameters, {shape.num_layers} layers of width "
        f"{shape.hidden_size}, {shape.global_batch_size} x {shape.seq_length} tokens a step",
        "data": f"{corpus.name}: {len(corpus.train):,} bytes to train on, {len(corpus.val):,} to validate",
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


def _count_parameters(params: list[torch.Tensor]) -> int:
    """Of the whole model, each counted once."""
    scope = ModelParallelism().replicated_scope(params)
    own = sum(param.numel() for param, counted in zip(params, scope.counted, strict=True) if counted)
    total = torch.tensor(own, device=params[0].device)
    scope.all_reduce(total)
    return int(total)
