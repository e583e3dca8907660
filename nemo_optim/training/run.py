"""One run from start to finish: build its parts, say what they are, and train."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch

from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.config import Config, ScalerConfig
from nemo_optim.training.data import Corpus
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch import model_parallel, pick_device, pick_dtype
from nemo_optim.training.quiet import import_quietly, plain_warnings
from nemo_optim.training.report import Reporter, create_run_folder, warn

if TYPE_CHECKING:
    from nemo_optim.training.loop import Trainer

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def run(config: Config, corpus: Corpus) -> None:
    """Train. The run folder is made only once every part has accepted its settings."""
    with open_trainer(config, corpus) as trainer, plain_warnings():
        folder = create_run_folder(config)
        for label, text in {**_describe(trainer), "run folder": str(folder)}.items():
            print(f"{label:<11} {text}", flush=True)
        steps, start, skipped = config.trainer.max_steps, time.perf_counter(), 0
        reporter = Reporter(folder, steps, config.trainer.log_every_n_steps, trainer.scaler is not None)
        with closing(reporter):
            for record in trainer.steps():
                reporter.add(record)
                skipped += record.skipped
        print(f"finished {steps} steps ({skipped} skipped) in {time.perf_counter() - start:.1f} s: {folder}")


@contextmanager
def open_trainer(config: Config, corpus: Corpus) -> Iterator["Trainer"]:
    """A trainer inside its process groups."""
    device = pick_device()
    dtype = pick_dtype(config.trainer.precision, device)
    scaler = _build_scaler(config.scaler, dtype, device)
    import_quietly()
    from nemo_optim.training.loop import Trainer
    from nemo_optim.training.model import build_model

    with model_parallel(device, config.model.seed):
        yield Trainer(config, corpus, build_model(config.model, corpus.vocab_size, dtype, device), scaler)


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
        place = f"cpu, {torch.get_num_threads()} threads"
    clip = f"gradients clipped at {optimizer.max_norm:g}" if optimizer.max_norm else "no clipping"
    scale = "" if trainer.scaler is None else f", loss scale from {trainer.scaler.get_scale():g}"
    return {
        "optimizer": f"{trainer.config.optim['name']}, {clip}",
        "back end": f"{optimizer.backend} on {place}",
        "precision": _DTYPE_NAMES[dtype] + scale,
        "model": f"{sum(param.numel() for param in params):,} parameters, {shape.num_layers} layers of width "
        f"{shape.hidden_size}, {shape.global_batch_size} x {shape.seq_length} tokens a step",
        "data": f"{corpus.name}: {len(corpus.train):,} bytes to train on, {len(corpus.val):,} to validate",
    }
